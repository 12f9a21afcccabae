"""The shape and strides that a spread tensor would have on one device.

They decide whether ``reshape`` or ``contiguous`` gives a view or a copy. The parts' own strides cannot: a part with
one row counts as contiguous in more ways than the whole does.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

Strides = tuple[int, ...]


@functools.lru_cache(maxsize=4096)
def contiguous_strides(shape: Sequence[int]) -> Strides:
    return strides_in_order(shape, range(len(shape) - 1, -1, -1))


@functools.lru_cache(maxsize=4096)
def contiguous_whole(part: torch.Size, axis: int, length: int) -> tuple[torch.Size, Strides]:
    """The shape and strides of a contiguous tensor that has a part of this shape."""
    shape = with_length(part, axis, length)
    return shape, contiguous_strides(shape)


def strides_in_order(shape: Sequence[int], innermost_first: Sequence[int]) -> Strides:
    strides, step = [0] * len(shape), 1
    for axis in innermost_first:
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def dense_strides_like(shape: Sequence[int], part: Tensor) -> Strides:
    """Strides without gaps, in the order of the part's."""
    ranking = list(zip(part.stride(), part.shape, strict=True))
    return strides_in_order(shape, sorted(range(len(shape)), key=ranking.__getitem__))


@functools.lru_cache(maxsize=4096)
def without_gaps(shape: Sequence[int], strides: Strides) -> Strides:
    """The strides of a copy."""
    return tuple(torch.empty_like(meta_tensor(shape, strides)).stride())


def meta_tensor(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor without memory, on which torch itself works out what a view would look like."""
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


@functools.lru_cache(maxsize=4096)
def with_length(shape: Sequence[int], axis: int, length: int) -> torch.Size:
    return torch.Size((*shape[:axis], length, *shape[axis + 1 :]))
