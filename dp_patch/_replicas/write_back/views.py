"""Recognising stored views of weights. On the other devices they would go stale, since those weights are copies."""

import functools
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._common.values import is_tensor
from dp_patch._common.walk import tensors_in
from dp_patch._replicas.state.batch import Batch
from dp_patch._replicas.tracker import Snapshot


class WeightViews:
    def __init__(self, snapshot: Snapshot, batch: Batch) -> None:
        self._snapshot, self._batch = snapshot, batch

    def occur_in(self, value: Any) -> bool:
        """Whether device 0's value holds a tensor that shares memory with a parameter or buffer."""
        return any(map(self._is_view, ([value] if is_tensor(value) else tensors_in(value).values())))

    def _is_view(self, tensor: Tensor) -> bool:
        if tensor.grad_fn is not None and not _torch.is_view(tensor):
            return False
        address = _address_of(tensor)
        weight = self._weights.get(address) if address and not self._snapshot.is_member(tensor) else None
        # Two kinds of view are per-sample after all: a learned initial state that was expanded
        # to the length of the shard, and the shard of a weight that was passed as an argument.
        return weight is not None and 0 not in tensor.stride() and not self._is_shard_of(tensor, weight)

    def _is_shard_of(self, tensor: Tensor, weight: Tensor) -> bool:
        dim = self._batch.dim
        if tensor.ndim != weight.ndim or not -tensor.ndim <= dim < tensor.ndim:
            return False
        sizes = self._batch.split_of(weight.shape[dim])
        return sizes is not None and len(sizes) > 1 and tensor.shape[dim] == sizes[0]

    @functools.cached_property
    def _weights(self) -> dict[int, Tensor]:
        return {_address_of(weight): weight for weight in self._snapshot.parameters + self._snapshot.buffers}


def _address_of(tensor: Tensor) -> int:
    """0 for a tensor without plain memory."""
    try:
        return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided and not tensor.is_nested else 0
    except (RuntimeError, NotImplementedError):
        return 0
