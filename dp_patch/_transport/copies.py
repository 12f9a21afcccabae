"""Copying tensors from device 0 to the other devices and summing them back, in coalesced buckets.

Only :func:`broadcast` and :func:`reduce_add` reach NCCL, and only ``mode="replicas"`` calls them, for stock's bits. All
else is peer copies: NCCL cannot start on some machines, and can deadlock while other backward threads allocate.

torch packs a bucket without gaps, so a copy's address depends on the tensors before it. Compiled kernels are built for
the alignment that they first saw, and cuBLAS chooses kernels by it. :func:`send_aligned` gives a copy the same
alignment whatever it travels with.
"""

import functools
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._transport import packing
from dp_patch._transport.packing import ALIGNMENT
from dp_patch._transport.shipment import Shipment

BUCKET_BYTES = 10 * 1024 * 1024  # as in stock
# Each takes its size on device 0 until it has arrived.
_MOST_UNDER_WAY = 8

# From tensors, devices and a bucket's size to copies without a graph, for each device after the first.
Send = Callable[[Sequence[Tensor], Sequence[torch.device], int], list[list[Tensor]]]

_nbytes = attrgetter("nbytes")
_shape = attrgetter("shape")
_is_sparse = attrgetter("is_sparse")


def send(
    tensors: Sequence[Tensor], devices: Sequence[torch.device], bucket: int, *, may_overlap: bool = False
) -> list[list[Tensor]]:
    """A :data:`Send` by peer copies, which lie in memory as those of :func:`broadcast` do.

    Args:
        may_overlap: a device may pass on one bucket while it receives the next. All have arrived on return.
    """
    if len(devices) == 1:
        return []
    sizes = _sizes_of(tensors)
    overlaps = may_overlap and len(devices) > 2 and sum(sizes) > packing.ONE_BUCKET_BYTES
    rows: list[dict[int, Tensor]] = [{} for _ in devices[1:]]
    under_way: deque[tuple[list[int], Shipment]] = deque()

    def receive(positions: list[int], shipment: Shipment) -> None:
        for row, buffer in zip(rows, shipment.receive()[1:], strict=True):
            row.update(zip(positions, shipment.packing.views(buffer), strict=True))

    with _torch.outside_inference_mode(grad=False), _torch.ignoring_subclasses():
        for positions in _buckets(tensors, sizes, bucket):
            members = list(map(tensors.__getitem__, positions))
            if members[0].layout is not torch.strided:
                for row, device in zip(rows, devices[1:], strict=True):
                    row[positions[0]] = members[0].detach().to(device, copy=True)
                continue
            places = packing.plain_packing(tuple(map(_shape, members)))
            under_way.append((positions, Shipment(_torch.flattened(members), places, devices, overlaps=overlaps)))
            if not overlaps or len(under_way) > _MOST_UNDER_WAY:
                receive(*under_way.popleft())
        while under_way:
            receive(*under_way.popleft())
    return [list(map(row.__getitem__, range(len(tensors)))) for row in rows]


def broadcast(tensors: Sequence[Tensor], devices: Sequence[torch.device], bucket: int) -> list[list[Tensor]]:
    """A :data:`Send` by stock's collective."""
    # It would forget the shapes of empty tensors. And it sends complex ones as pairs of reals, which cannot be viewed
    # as complex again behind a tensor of odd length.
    is_fit = all(map(Tensor.numel, tensors)) and not any(map(Tensor.is_complex, tensors))
    if not (is_fit and tensors and len(set(devices)) == len(devices) > 1):
        return send(tensors, devices, bucket)
    with _torch.outside_inference_mode(grad=False):
        return _torch.broadcast(tensors, [device.index for device in devices], bucket)[1:]


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Like ``tensor.to(device)``, without sending the repeats of an expanded tensor. For values, not for graphs."""
    return without_repeats(tensor).to(device).expand(tensor.shape) if 0 in tensor.stride() else tensor.to(device)


def without_repeats(tensor: Tensor) -> Tensor:
    """A view with length 1 along each axis that is expanded."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def reduce_add(rows: Sequence[Sequence[Tensor]], device_0: torch.device) -> Sequence[Tensor]:
    """Like :func:`add_up`, by stock's collective, whose order of addition may be another."""
    if len(rows) == 1 or _torch.warns_of_nccl():
        return add_up(rows, device_0)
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
        for column, total in zip(columns, reduce_add(real, device_0), strict=True):
            sums[column] = torch.view_as_complex(total) if as_pairs else total
    return sums


def add_up(rows: Sequence[Sequence[Tensor]], device_0: torch.device) -> Sequence[Tensor]:
    """Sum each column of gradients on ``device_0`` by peer copies, in the order that torch has without NCCL."""
    if len(rows) == 1:
        return rows[0]
    root = max(rank for rank, row in enumerate(rows) if not rank or row[0].device == device_0)  # it may be listed twice
    rows = [rows[root], *rows[:root], *rows[root + 1 :]]
    sums = list(rows[0])
    # A sum that gets a graph, or has a batch axis, cannot be a slice of a bucket.
    can_pack = not torch.is_grad_enabled() and not _torch.is_batched(sums[0])
    dense = []
    for position, column in enumerate(zip(*rows, strict=True)):
        if can_pack and not any(map(_is_sparse, column)):
            dense.append(position)
        else:
            shares = column if all(map(_is_sparse, column)) else map(Tensor.to_dense, column)
            sums[position] = functools.reduce(torch.add, (share.to(device_0) for share in shares))
    firsts = list(map(sums.__getitem__, dense))
    for bucket in _buckets(firsts, _sizes_of(firsts)):
        positions = list(map(dense.__getitem__, bucket))
        members = [list(map(row.__getitem__, positions)) for row in rows]
        total = _torch.flattened(members[0]).to(device_0) + _torch.flattened(members[1]).to(device_0)
        for row in members[2:]:
            total.add_(_torch.flattened(row).to(device_0))
        places = packing.plain_packing(tuple(map(_shape, members[0])))
        for position, part in zip(positions, places.views(total), strict=True):
            sums[position] = part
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
    tensors: Sequence[Tensor], devices: Sequence[torch.device], offsets: Sequence[int] = (), send: Send = send
) -> list[list[Tensor]]:
    """Like ``send``, but each copy starts at its offset from an aligned address. By default that is 0."""
    sizes = _sizes_of(tensors)
    if not any(offsets) and not _has_odd_size(sizes):
        return send(tensors, devices, BUCKET_BYTES)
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


def _buckets(tensors: Sequence[Tensor], sizes: Sequence[int], limit: int = BUCKET_BYTES) -> Iterator[list[int]]:
    """The positions that torch sends together: those of one dtype, up to the limit. A sparse one goes alone."""
    members: dict[torch.dtype, list[int]] = {}
    room: dict[torch.dtype, int] = {}
    for position, tensor in enumerate(tensors):
        if not sizes[position] and tensor.layout is not torch.strided:
            yield [position]
            continue
        dtype = tensor.dtype
        members.setdefault(dtype, []).append(position)
        room[dtype] = room.get(dtype, limit) - sizes[position]
        if room[dtype] <= 0:
            del room[dtype]
            yield members.pop(dtype)
    yield from members.values()
