"""Copying tensors from device 0 to the other devices and summing them back, in torch's coalesced buckets.

torch packs a bucket without gaps, so a copy's address depends on the tensors before it. Compiled kernels are built for
the alignment that they first saw, and cuBLAS chooses kernels by it. :func:`send_aligned` gives a copy the same
alignment whatever it travels with.
"""

import functools
import sys
from collections.abc import Iterator, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._transport.packing import ALIGNMENT

BUCKET_BYTES = 10 * 1024 * 1024  # as in stock

_nbytes = attrgetter("nbytes")


def send(tensors: Sequence[Tensor], devices: Sequence[torch.device], bucket: int = BUCKET_BYTES) -> list[list[Tensor]]:
    """Copies without a graph, for each device after the first. They may be slices of shared buckets."""
    if not tensors or len(devices) == 1:
        return [[] for _ in devices[1:]]
    indices = [device.index for device in devices]
    with _torch.outside_inference_mode(grad=False):
        if all(map(Tensor.numel, tensors)) and not any(map(Tensor.is_complex, tensors)):
            rows = _torch.broadcast(tensors, indices, bucket)[1:]
            # Where device 0 is listed twice, a tensor that fills a bucket alone comes back as itself.
            repeated = (index == indices[0] for index in indices[1:])
            return [list(map(Tensor.clone, row)) if again else row for row, again in zip(rows, repeated, strict=True)]
        # The broadcast forgets the shapes of empty tensors. And it sends complex ones as pairs of reals,
        # which can only be viewed as complex again if nothing of odd length precedes them in the bucket.
        real = send([tensor for tensor in tensors if tensor.numel() and not tensor.is_complex()], devices, bucket)
        as_pairs = [
            torch.view_as_real(tensor.resolve_conj()) for tensor in tensors if tensor.numel() and tensor.is_complex()
        ]
        pairs = send(as_pairs, devices, bucket)
        return [_interleave(tensors, *row) for row in zip(real, pairs, devices[1:], strict=True)]


def _interleave(
    tensors: Sequence[Tensor], real: list[Tensor], pairs: list[Tensor], device: torch.device
) -> list[Tensor]:
    reals, complexes = iter(real), (torch.view_as_complex(pair).detach() for pair in pairs)
    return [
        next(complexes if tensor.is_complex() else reals) if tensor.numel() else torch.empty_like(tensor, device=device)
        for tensor in tensors
    ]


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Like ``tensor.to(device)``, without sending the repeats of an expanded tensor. For values, not for graphs."""
    return without_repeats(tensor).to(device).expand(tensor.shape) if 0 in tensor.stride() else tensor.to(device)


def without_repeats(tensor: Tensor) -> Tensor:
    """A view with length 1 along each axis that is expanded."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def add_up(rows: Sequence[Sequence[Tensor]], device_0: torch.device) -> Sequence[Tensor]:
    """Sum each column of gradients on ``device_0``, with torch's coalesced reduction."""
    if len(rows) == 1:
        return rows[0]
    if _torch.warns_of_nccl():
        return _add_up_by_copies(rows, device_0)
    if all(map(Tensor.numel, rows[0])) and not any(map(Tensor.is_complex, rows[0])):
        return _torch.reduce_add(rows, device_0.index)
    # Empty ones would lose their shape. Complex ones go as pairs of reals, in buckets of their own,
    # so that each starts at an even offset.
    sums = list(rows[0])
    for as_pairs in (False, True):
        columns = [column for column, first in enumerate(rows[0]) if first.numel() and first.is_complex() is as_pairs]
        if not columns:
            continue
        real = [[torch.view_as_real(row[c].resolve_conj()) if as_pairs else row[c] for c in columns] for row in rows]
        for column, total in zip(columns, add_up(real, device_0), strict=True):
            sums[column] = torch.view_as_complex(total) if as_pairs else total
    return sums


def _add_up_by_copies(rows: Sequence[Sequence[Tensor]], device_0: torch.device) -> Sequence[Tensor]:
    """The sums that torch gives without NCCL, in the same order, and without its warning."""
    root = max(rank for rank, row in enumerate(rows) if not rank or row[0].device == device_0)  # it may be listed twice
    rows = [rows[root], *rows[:root], *rows[root + 1 :]]
    sums, columns = list(rows[0]), list(zip(*rows, strict=True))
    dense = []
    for position, column in enumerate(columns):
        if torch.is_grad_enabled() or not column[0].numel() or any(share.is_sparse for share in column):
            shares = column if all(share.is_sparse for share in column) else map(Tensor.to_dense, column)
            sums[position] = functools.reduce(torch.add, (share.to(device_0) for share in shares))
        else:
            dense.append(position)
    firsts = [sums[position] for position in dense]
    for bucket in _buckets(firsts, _sizes_of(firsts)):
        members = [[row[dense[place]] for place in bucket] for row in rows]
        total = _torch.flattened(members[0]).to(device_0) + _torch.flattened(members[1]).to(device_0)
        for row in members[2:]:
            total.add_(_torch.flattened(row).to(device_0))
        for place, part in zip(bucket, _torch.unflattened(total, members[0]), strict=True):
            sums[dense[place]] = part.data  # which has a version counter of its own
    return sums


def with_own_storage(copy: Tensor) -> Tensor:
    """A copy that ``resize_`` can grow without overwriting its neighbours in the bucket."""
    alone = copy.layout is not torch.strided or copy.untyped_storage().nbytes() == copy.nbytes
    return copy if alone else copy.clone()


def bytes_in(tensors: Sequence[Tensor]) -> int:
    try:
        return sum(map(_nbytes, tensors))
    except RuntimeError:  # sparse tensors have no `nbytes`
        return sum((tensor.detach().coalesce().values() if tensor.is_sparse else tensor).nbytes for tensor in tensors)


def offsets_in_stock(tensors: Sequence[Tensor]) -> list[int]:
    """How many bytes past an aligned address each copy starts if all are sent together."""
    sizes, offsets = _sizes_of(tensors), [0] * len(tensors)
    if not _has_odd_size(sizes):
        return offsets
    for bucket in _buckets(tensors, sizes):
        filled = 0
        for position in bucket:
            offsets[position] = filled % ALIGNMENT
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
            if sizes[position] and (gap := ((offsets[position] if offsets else 0) - filled) % ALIGNMENT):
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
    """A clone of a dense tensor with memory of its own, the same strides and the same offset from alignment."""
    gap = copy.storage_offset() % (ALIGNMENT // copy.element_size())
    return copy.new_empty(gap + copy.numel()).as_strided(copy.shape, copy.stride(), gap).copy_(copy).data


def _sizes_of(tensors: Sequence[Tensor]) -> list[int]:
    """The bytes that each tensor takes in a bucket. A sparse one takes none."""
    return [tensor.nbytes if tensor.layout is torch.strided else 0 for tensor in tensors]


def _has_odd_size(sizes: Sequence[int]) -> bool:
    return any(size % ALIGNMENT for size in sizes)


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
