"""Giving a copy the same alignment whatever it travels with.

torch packs a bucket without gaps, so a copy's address depends on the tensors before it. Compiled kernels are built for
the alignment that they first saw, and cuBLAS chooses kernels by it.
"""

import sys
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dp_patch._transport.copies import BUCKET_BYTES, send

_ALIGNMENT = 16


def offsets_in_stock(tensors: Sequence[Tensor]) -> list[int]:
    """How many bytes past an aligned address each copy starts if all are sent together."""
    sizes, offsets = _sizes_of(tensors), [0] * len(tensors)
    for bucket in _buckets(tensors, sizes) if _has_odd_size(sizes) else ():
        filled = 0
        for position in bucket:
            offsets[position] = filled % _ALIGNMENT
            filled += sizes[position]
    return offsets


def send_aligned(
    tensors: Sequence[Tensor], devices: Sequence[torch.device], offsets: Sequence[int] = ()
) -> list[list[Tensor]]:
    """Like ``send``, but each copy starts at its offset from an aligned address. By default that is 0."""
    sizes = _sizes_of(tensors)
    if not any(offsets) and not _has_odd_size(sizes):
        return send(tensors, devices)
    rows = [list(tensors) for _ in devices[1:]]
    for bucket in _buckets(tensors, sizes):
        packed, places, filled = list[Tensor](), [], 0
        for position in bucket:
            tensor = tensors[position]
            if sizes[position] and (gap := ((offsets[position] if offsets else 0) - filled) % _ALIGNMENT):
                packed.append(torch.empty(gap // tensor.element_size(), dtype=tensor.dtype, device=tensor.device))
                filled += gap
            places.append(len(packed))
            packed.append(tensor)
            filled += sizes[position]
        for row, copies in zip(rows, send(packed, devices, sys.maxsize), strict=True):
            for position, place in zip(bucket, places, strict=True):
                row[position] = copies[place]
    return rows


def aligned_clone(copy: Tensor) -> Tensor:
    """With memory of its own, at the same offset from an aligned address."""
    gap = copy.storage_offset() % (_ALIGNMENT // copy.element_size())
    return copy.new_empty(gap + copy.numel())[gap:].view(copy.shape).copy_(copy).data


def _sizes_of(tensors: Sequence[Tensor]) -> list[int]:
    """Sparse tensors take no room in a bucket."""
    return [tensor.nbytes if tensor.layout is torch.strided else 0 for tensor in tensors]


def _has_odd_size(sizes: Sequence[int]) -> bool:
    return any(size % _ALIGNMENT for size in sizes)


def _buckets(tensors: Sequence[Tensor], sizes: Sequence[int]) -> Iterator[list[int]]:
    """The positions that torch sends together: those of one dtype, until they have reached the limit."""
    members: dict[torch.dtype, list[int]] = {}
    room: dict[torch.dtype, int] = {}
    for position, tensor in enumerate(tensors):
        members.setdefault(tensor.dtype, []).append(position)
        room[tensor.dtype] = room.get(tensor.dtype, BUCKET_BYTES) - sizes[position]
        if room[tensor.dtype] <= 0:
            del room[tensor.dtype]
            yield members.pop(tensor.dtype)
    yield from members.values()
