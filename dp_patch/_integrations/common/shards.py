"""Dividing a call's arguments by rows, and running any function on the replicas."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dp_patch._integrations.common.nested import is_array, leaves_of, moved, parts_of, tensors_of, with_parts
from dp_patch._seams import Site, warn_once

Sizes = tuple[int, ...]


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def count_rows(arguments: Any) -> int | None:
    """The length that all tensors share, lone rows aside. None if there is none, or if we cannot see all tensors."""
    leaves = list(leaves_of(arguments))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if any(hasattr(leaf, "to") for leaf in leaves if not isinstance(leaf, Tensor)):
        return None
    if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        return None
    lengths = {len(tensor) for tensor in tensors if tensor.ndim}
    longer = lengths - {1} or lengths
    return (longer.pop() or None) if len(longer) == 1 else None


def warn_unsplit(module: nn.Module, method: str) -> None:
    warn_once(
        Site(type(module), "", method),
        "runs on the first device alone when its tensors do not all have the batch's length along dim 0",
        "To use every device, pass tensors with one row per sample, in tuples, lists, dicts or dataclasses.",
    )


def shard_sizes(rows: int, devices: int) -> Sizes:
    """As ``DataParallel`` divides a batch."""
    size = -(-rows // devices)
    return tuple(min(size, rows - start) for start in range(0, rows, size))


def divide(arguments: Arguments, sizes: Sizes, devices: Sequence[torch.device]) -> list[Arguments]:
    """Each device's rows of the arguments. What has no rows goes whole to every device."""
    shards = []
    for rank, size in enumerate(sizes):
        start = sum(sizes[:rank])
        cut = functools.partial(_cut, rows=slice(start, start + size), total=sum(sizes), device=devices[rank])
        shards.append(Arguments(tuple(map(cut, arguments.args)), cut(arguments.kwargs)))
    return shards


def _cut(value: Any, rows: slice, total: int, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return moved(value[rows] if value.ndim and len(value) == total else value, device)
    if (is_array(value) or _lists_samples(value)) and len(value) == total:
        return value[rows]
    parts = parts_of(value)
    if not parts:
        return value
    return with_parts(value, {key: _cut(item, rows, total, device) for key, item in parts.items()})


def _lists_samples(value: Any) -> bool:
    """Whether this looks like what a data loader makes of fields that are not tensors, such as file names."""
    if type(value) is tuple:
        return all(isinstance(item, str) for item in value)
    return type(value) is list and not tensors_of(value)


def run_shards(
    module: nn.Module,
    function: Callable[[Any, Arguments], Any],
    shards: Sequence[Arguments],
    devices: Sequence[torch.device],
    hold_gradients: bool,
) -> list[Any]:
    """``function(replica, shard)`` for each shard, as one ``DataParallel`` call."""
    wrapper = _OneCall(module, function, shards, devices)
    with wrapper.no_sync() if hold_gradients else contextlib.nullcontext():  # type: ignore[operator]
        return wrapper.forward()  # type: ignore[no-any-return]


class _OneCall(nn.DataParallel[Any]):
    """It wraps the module itself, so that the cache and the paths in warnings are the module's."""

    def __init__(
        self,
        module: nn.Module,
        function: Callable[[Any, Arguments], Any],
        shards: Sequence[Arguments],
        devices: Sequence[torch.device],
    ) -> None:
        super().__init__(module, list(devices))
        self._function, self._shards = function, shards

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Any) -> Any:
        # The core reads the shard sizes off these tensors. It would not find them in a dataclass.
        return [(rank, tensors_of(shard)) for rank, shard in enumerate(self._shards)], [{} for _ in self._shards]

    def parallel_apply(self, replicas: Sequence[Any], inputs: Any, kwargs: Any) -> list[Any]:
        methods = [MethodType(self._run, replica) for replica in replicas]
        return super().parallel_apply(methods, inputs, kwargs)

    def gather(self, outputs: Any, output_device: Any) -> Any:
        return outputs

    def _run(self, replica: nn.Module, rank: int, tensors: list[Tensor]) -> Any:
        return self._function(replica, self._shards[rank])
