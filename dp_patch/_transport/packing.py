"""Which tensors share a bucket, and where each lies in its flat buffer."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import torch
from torch import Tensor

from dp_patch import _torch

ALIGNMENT = 16  # in bytes
# Up to this size a model has too little to send for side streams to pay.
ONE_BUCKET_BYTES = 1 << 25
# Each bucket costs host time on every device, so those of a large model grow until there are about this many.
_BUCKETS_PER_MODEL = 8
_MOST_GROWTH = 4
# Nothing runs beside the first bucket on its way out, nor beside its gradients, which return last. So it is smaller.
_FIRST_BUCKET_SHARE = 4

_shape, _dtype = attrgetter("shape"), attrgetter("dtype")


@functools.lru_cache(maxsize=64)
def buckets_of(kinds: tuple[Hashable, ...], sizes: tuple[int, ...]) -> Sequence[Sequence[int]]:
    """Group positions into buckets of one kind each, in the order of their first members."""
    total = sum(sizes)
    limit = min(max(total // _BUCKETS_PER_MODEL, ONE_BUCKET_BYTES), _MOST_GROWTH * ONE_BUCKET_BYTES)
    buckets: list[list[int]] = []
    filling: dict[Hashable, list[int]] = {}
    room: dict[Hashable, int] = {}
    for position, (kind, size) in enumerate(zip(kinds, sizes, strict=True)):
        if kind not in filling or size > room[kind]:
            is_first = kind not in filling and total > ONE_BUCKET_BYTES
            filling[kind], room[kind] = [], ONE_BUCKET_BYTES // _FIRST_BUCKET_SHARE if is_first else limit
            buckets.append(filling[kind])
        filling[kind].append(position)
        room[kind] -= size
    return buckets


@dataclass(frozen=True)
class Packing:
    """The places of some tensors in a flat buffer. Each keeps its memory format, such as ``channels_last``.

    Attributes:
        is_plain: the buffer is the tensors' numbers in their logical order, with no gaps.
    """

    shapes: Sequence[torch.Size]
    strides: Sequence[tuple[int, ...]]
    offsets: Sequence[int]
    length: int
    is_plain: bool

    def views(self, buffer: Tensor) -> list[Tensor]:
        """The tensors in a buffer that starts where its storage does."""
        return _torch.aliases_in(buffer, self.shapes, self.strides, self.offsets)

    def pack(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """A new buffer with all the tensors. Call it without gradients."""
        if self.is_plain and len(tensors) > 1 and set(map(_dtype, tensors)) == {dtype}:
            return _torch.flattened(tensors)
        buffer = torch.empty(self.length, dtype=dtype, device=tensors[0].device)
        _torch.copy_each(self.views(buffer), tensors)
        return buffer

    def pack_some(self, tensors: dict[int, Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
        """A new buffer with these tensors, by their positions, and zeros for the others."""
        buffer = torch.zeros(self.length, dtype=dtype, device=device)
        if tensors:
            _torch.copy_each(list(map(self.views(buffer).__getitem__, tensors)), list(tensors.values()))
        return buffer


def packing_of(tensors: Sequence[Tensor], *, aligned_for: torch.dtype | None = None) -> Packing:
    """Without gaps, or so that each tensor starts at an aligned address in a buffer of that dtype."""
    step = max(1, ALIGNMENT // aligned_for.itemsize) if aligned_for else 1
    return _packing(tuple(map(_shape, tensors)), tuple(map(Tensor.stride, tensors)), step)


@functools.lru_cache(maxsize=1024)
def plain_packing(shapes: tuple[torch.Size, ...]) -> Packing:
    """As in stock's buckets: each tensor contiguous, and no gaps."""
    return _packing(shapes, tuple(_strides_in_order(shape, range(len(shape))) for shape in shapes), 1)


@functools.lru_cache(maxsize=1024)
def _packing(shapes: tuple[torch.Size, ...], strides: tuple[tuple[int, ...], ...], step: int) -> Packing:
    dense, offsets, length, is_plain = [], [], 0, True
    for shape, stride in zip(shapes, strides, strict=True):
        gap = -length % step
        dense.append(_dense_strides(shape, stride))
        offsets.append(length + gap)
        length += gap + shape.numel()
        is_plain = is_plain and not gap and dense[-1] == _strides_in_order(shape, range(len(shape)))
    return Packing(shapes, dense, offsets, length, is_plain)


def _dense_strides(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, ...]:
    """The same strides if they leave no gaps and repeat nothing, and else contiguous ones."""
    packed = _strides_in_order(shape, sorted(range(len(shape)), key=lambda axis: -strides[axis]))
    is_dense = all(size == 1 or old == new for size, old, new in zip(shape, strides, packed, strict=True))
    return strides if is_dense else _strides_in_order(shape, range(len(shape)))


def _strides_in_order(shape: torch.Size, axes: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(axes):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def shared_buffer(tensors: Sequence[Tensor]) -> tuple[Tensor, Packing] | None:
    """All of the storage that these tensors share and mostly fill, if they do, and their places in it."""
    first = tensors[0]
    if len(set(_torch.storage_keys(tensors))) > 1 or len(set(map(_dtype, tensors))) > 1:
        return None
    length = first.untyped_storage().nbytes() // first.element_size()
    if length > 2 * sum(map(Tensor.numel, tensors)):
        return None
    shapes, strides = list(map(_shape, tensors)), list(map(Tensor.stride, tensors))
    offsets = [int(tensor.storage_offset()) for tensor in tensors]
    return first.detach().as_strided((length,), (1,), 0), Packing(shapes, strides, offsets, length, is_plain=False)


def cast_all(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Copies in a lower precision, which lie as if they had been sent in it."""
    places = packing_of(tensors, aligned_for=dtype)
    with _torch.outside_inference_mode(grad=False):
        return places.views(places.pack(tensors, dtype))
