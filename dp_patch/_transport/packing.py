"""Which tensors share a bucket, and where each lies in its flat buffer."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import torch
from torch import Tensor

from dp_patch import _torch

Devices = Sequence[torch.device]  # device 0 comes first
ByDevice = Sequence[Sequence[Tensor]]  # a row for each device, with its copies of the same weights
Strides = tuple[int, ...]

ALIGNMENT = 16  # in bytes
STOCK_BUCKET_BYTES = 10 * 1024 * 1024
# Up to this size a model has too little to send for side streams to pay.
ONE_BUCKET_BYTES = 1 << 25
# Each bucket costs host time on every device, so those of a large model grow until there are about this many.
_BUCKETS_PER_MODEL = 8
_MOST_GROWTH = 4
# Nothing runs beside the first bucket on its way out, nor beside its gradients, which return last. So it is smaller.
_FIRST_BUCKET_SHARE = 4

_shape = attrgetter("shape")
_dtype = attrgetter("dtype")


def grouped(kinds: Sequence[Hashable], sizes: Sequence[int], limit: int, first_limit: int = 0) -> list[list[int]]:
    """Group positions into buckets of one kind each, in the order of their first members.

    As in torch, a bucket is full once it has reached the limit. The first of each kind may have a limit of its own.
    """
    buckets: list[list[int]] = []
    filling: dict[Hashable, list[int]] = {}
    room: dict[Hashable, int] = {}
    for position, kind in enumerate(kinds):
        if room.get(kind, 0) <= 0:
            room[kind] = first_limit if first_limit and kind not in room else limit
            filling[kind] = []
            buckets.append(filling[kind])
        filling[kind].append(position)
        room[kind] -= sizes[position]
    return buckets


@functools.lru_cache(maxsize=64)
def buckets_of(kinds: tuple[Hashable, ...], sizes: tuple[int, ...]) -> Sequence[Sequence[int]]:
    """The buckets in which a model's weights and gradients travel while the devices compute."""
    total = sum(sizes)
    limit = min(max(total // _BUCKETS_PER_MODEL, ONE_BUCKET_BYTES), _MOST_GROWTH * ONE_BUCKET_BYTES)
    return grouped(kinds, sizes, limit, ONE_BUCKET_BYTES // _FIRST_BUCKET_SHARE if total > ONE_BUCKET_BYTES else 0)


@dataclass(frozen=True)
class Packing:
    """The places of some tensors in a flat buffer. Each keeps its memory format, such as ``channels_last``.

    Attributes:
        is_plain: the buffer is the tensors' numbers in their logical order, with no gaps.
    """

    shapes: Sequence[torch.Size]
    strides: Sequence[Strides]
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
        if len(tensors) == len(self.shapes):
            return self.pack(list(tensors.values()), dtype)
        buffer = torch.zeros(self.length, dtype=dtype, device=device)
        views = self.views(buffer)
        _torch.copy_each([views[position] for position in tensors], list(tensors.values()))
        return buffer


def packing_of(tensors: Sequence[Tensor], *, aligned_for: torch.dtype | None = None) -> Packing:
    """Without gaps, or so that each tensor starts at an aligned address in a buffer of that dtype."""
    starts = (0,) * len(tensors) if aligned_for else ()
    item_size = aligned_for.itemsize if aligned_for else 1
    return _packing(tuple(map(_shape, tensors)), tuple(map(Tensor.stride, tensors)), starts, item_size)


def contiguous_packing(tensors: Sequence[Tensor], starts: Sequence[int] = ()) -> Packing:
    """As in stock's buckets. Without gaps, or so that each tensor starts that many bytes past an aligned address."""
    return _packing(tuple(map(_shape, tensors)), (), tuple(starts), tensors[0].itemsize)


@functools.lru_cache(maxsize=2048)
def _packing(
    shapes: tuple[torch.Size, ...], strides: tuple[Strides, ...], starts: tuple[int, ...], item_size: int
) -> Packing:
    contiguous = list(map(_contiguous_strides, shapes))
    dense = list(map(_dense_strides, shapes, strides)) or contiguous
    offsets = []
    length = 0
    for position, shape in enumerate(shapes):
        if starts:
            length += (starts[position] - length * item_size) % ALIGNMENT // item_size
        offsets.append(length)
        length += shape.numel()
    is_plain = dense == contiguous and length == sum(map(torch.Size.numel, shapes))
    return Packing(shapes, dense, offsets, length, is_plain)


def _dense_strides(shape: torch.Size, strides: Strides) -> Strides:
    """The same strides if they leave no gaps and repeat nothing, and else contiguous ones."""
    step = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1:
            if stride != step:
                return _contiguous_strides(shape)
            step *= size
    return strides


def _contiguous_strides(shape: torch.Size) -> Strides:
    return tuple(math.prod(filter(None, shape[axis + 1 :])) for axis in range(len(shape)))  # as in torch, 0 counts as 1


def shared_buffer(tensors: Sequence[Tensor]) -> tuple[Tensor, Packing] | None:
    """All of the storage that these tensors share and mostly fill, if they do, and their places in it."""
    first = tensors[0]
    if len(set(_torch.storage_keys(tensors))) > 1 or len(set(map(_dtype, tensors))) > 1:
        return None
    length = first.untyped_storage().nbytes() // first.element_size()
    if length > 2 * sum(map(Tensor.numel, tensors)):
        return None
    shapes = list(map(_shape, tensors))
    strides = list(map(Tensor.stride, tensors))
    offsets = [int(tensor.storage_offset()) for tensor in tensors]
    return first.detach().as_strided((length,), (1,), 0), Packing(shapes, strides, offsets, length, is_plain=False)


def cast_all(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Copies in a lower precision, which lie as if they had been sent in it."""
    places = packing_of(tensors, aligned_for=dtype)
    with _torch.outside_inference_mode(grad=False):
        return places.views(places.pack(tensors, dtype))
