"""The C++ collectives below `torch.nn.parallel.comm`, with the same aliasing as the real ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch._utils import _flatten_dense_tensors, _reorder_tensors_as, _take_tensors, _unflatten_dense_tensors
from torch.nn.parallel import _functions

from ._patches import Patches


def install(patches: Patches) -> None:
    for collective in (_broadcast, _broadcast_coalesced, _scatter, _gather):
        patches.set(torch._C, collective.__name__, collective)
    patches.replace(_functions, "_get_stream", torch.cuda.default_stream)
    # Without NCCL, torch reduces gradients by `to` and `add`.
    patches.replace(torch.cuda.nccl, "is_available", lambda tensors: False)


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.cuda(device) for device in devices]


@torch.no_grad()
def _broadcast_coalesced(tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int) -> list[list[Tensor]]:
    if any(tensor.device != torch.device("cuda", devices[0]) for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
    buckets = list(_take_tensors(tensors, buffer_size))
    copies = [list(tensors)]
    for device in devices[1:]:
        # Unlike a view, `.data` has its own version counter.
        arrived = [tensor.data for bucket in buckets for tensor in _send(bucket, device)]
        copies.append(list(_reorder_tensors_as(arrived, tensors)))
    return copies


def _send(bucket: Sequence[Tensor], device: int) -> Any:
    """Dense tensors arrive as slices of one flat buffer."""
    if bucket[0].is_sparse:
        return [tensor.cuda(device) for tensor in bucket]
    return _unflatten_dense_tensors(_flatten_dense_tensors(bucket).cuda(device), bucket)


def _scatter(
    tensor: Tensor, devices: Sequence[int], chunk_sizes: Sequence[int] | None, dim: int, streams: Any
) -> list[Tensor]:
    chunks = tensor.chunk(len(devices), dim) if chunk_sizes is None else tensor.split_with_sizes(chunk_sizes, dim)
    return [chunk.cuda(device) for chunk, device in zip(chunks, devices, strict=chunk_sizes is not None)]


def _gather(tensors: Sequence[Tensor], dim: int, destination: int) -> Tensor:
    shape = list(tensors[0].shape)
    shape[dim] = sum(tensor.size(dim) for tensor in tensors)
    formats = set(map(suggest_memory_format, tensors))
    out = torch.empty(
        shape,
        dtype=tensors[0].dtype,
        device="cpu" if destination == -1 else torch.device("cuda", destination),
        memory_format=formats.pop() if len(formats) == 1 else torch.contiguous_format,
    )
    start = 0
    for index, tensor in enumerate(tensors):
        if not tensor.is_cuda:
            raise RuntimeError(f"Expected all input tensors to be CUDA tensors, but tensor at index {index} is not")
        rows = out.narrow(dim, start, tensor.size(dim))
        if tensor.shape != rows.shape:
            raise RuntimeError(
                f"Input tensor at index {index} has invalid shape {list(tensor.shape)}, but expected {list(rows.shape)}"
            )
        rows.copy_(tensor)
        start += tensor.size(dim)
    return out
