"""The shape and strides that a spread tensor would have on one device.

They decide whether ``reshape`` or ``contiguous`` gives a view or a copy. The parts' own strides cannot: a part with
one row counts as contiguous in more ways than the whole does.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._sharded.partition import Partition, Tensors

Strides = tuple[int, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Layout:
    """All that a rule may know of a spread tensor. Get one from :func:`layout_of`, so that equal ones are one."""

    shape: torch.Size
    strides: Strides
    dtype: torch.dtype
    axis: int
    partition: Partition

    def meta_tensor(self) -> Tensor:
        return meta_tensor(self.shape, self.strides, self.dtype)


layout_of = functools.lru_cache(maxsize=8192)(Layout)


def layout_of_parts(parts: Tensors, axis: int, partition: Partition) -> Layout:
    """The layout of a new tensor that has these parts."""
    longest = parts[partition.longest]
    return _layout_like(longest.shape, longest.stride(), longest.dtype, axis, partition)


@functools.lru_cache(maxsize=8192)
def _layout_like(shape: torch.Size, strides: Strides, dtype: torch.dtype, axis: int, partition: Partition) -> Layout:
    with _torch.outside_selective_checkpoints():
        part = meta_tensor(shape, strides)
    shape = with_length(shape, axis, partition.total)
    strides = contiguous_strides(shape) if part.is_contiguous() else dense_strides_like(shape, part)
    return layout_of(shape, strides, dtype, axis, partition)


@functools.lru_cache(maxsize=4096)
def contiguous_strides(shape: Sequence[int]) -> Strides:
    return strides_in_order(shape, range(len(shape) - 1, -1, -1))


def strides_in_order(shape: Sequence[int], innermost_first: Sequence[int]) -> Strides:
    strides = [0] * len(shape)
    step = 1
    for axis in innermost_first:
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def memory_order(tensor: Tensor) -> list[int]:
    """Its axes, from the outermost in memory."""
    ranking = list(zip(tensor.stride(), tensor.shape, strict=True))
    return sorted(range(tensor.ndim), key=ranking.__getitem__)[::-1]


def dense_strides_like(shape: Sequence[int], part: Tensor) -> Strides:
    """Strides without gaps, in the order of the part's."""
    return strides_in_order(shape, memory_order(part)[::-1])


@functools.lru_cache(maxsize=4096)
def without_gaps(shape: Sequence[int], strides: Strides) -> Strides:
    """The strides of a copy."""
    with _torch.outside_selective_checkpoints():
        return tuple(torch.empty_like(meta_tensor(shape, strides)).stride())


def meta_tensor(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor without memory, on which torch itself works out what a view would look like."""
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


@functools.lru_cache(maxsize=4096)
def with_length(shape: Sequence[int], axis: int, length: int) -> torch.Size:
    return torch.Size((*shape[:axis], length, *shape[axis + 1 :]))


def laid_out_alike(parts: Tensors, model: int) -> Tensors:
    """An operator's new parts, all with their axes in the memory order of part ``model``.

    A kernel may choose another order for a part of another size. Then what is contiguous as a whole would not be so
    in every part.
    """
    like = parts[model]
    if like.is_contiguous():
        return parts if all(map(Tensor.is_contiguous, parts)) else [part.contiguous() for part in parts]
    order = memory_order(like)
    if not _is_dense_in(order, like):
        return parts
    return [
        part
        if _is_dense_in(order, part)
        else part.new_empty_strided(part.shape, dense_strides_like(part.shape, like)).copy_(part)
        for part in parts
    ]


def _is_dense_in(order: Sequence[int], tensor: Tensor) -> bool:
    """Whether it has no gaps, and its axes lie in this order. No operator runs, which a checkpoint might count."""
    axes = zip(tensor.shape, tensor.stride(), strides_in_order(tensor.shape, order[::-1]), strict=True)
    return not tensor.numel() or all(length == 1 or stride == dense for length, stride, dense in axes)
