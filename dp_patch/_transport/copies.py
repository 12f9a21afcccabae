"""Copying tensors from device 0 to the other devices, in coalesced buckets.

These are peer copies in every mode: NCCL cannot start on some machines, and can deadlock while other threads allocate.

torch packs a bucket without gaps, so a copy's address depends on the tensors before it. Compiled kernels are built for
the alignment that they first saw, and cuBLAS chooses kernels by it. :func:`send_aligned` gives a copy the same
alignment whatever it travels with.
"""

from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._transport import packing
from dp_patch._transport.packing import ALIGNMENT, STOCK_BUCKET_BYTES, Devices
from dp_patch._transport.shipment import Shipment

# Each bucket takes its size on device 0 until it has arrived.
_MOST_UNDER_WAY = 8

_nbytes = attrgetter("nbytes")


def send_aligned(
    tensors: Sequence[Tensor], devices: Devices, offsets: Sequence[int] = (), *, overlaps: bool = False
) -> list[list[Tensor]]:
    """Contiguous copies without a graph, for each device after the first. All have arrived on return.

    Args:
        offsets: how many bytes past an aligned address each copy starts. By default as in stock.
        overlaps: a device may pass on one bucket while it receives the next.
    """
    if len(devices) == 1:
        return []
    # With a single receiver, nothing is passed on.
    overlaps = overlaps and len(devices) > 2 and bytes_in(tensors) > packing.ONE_BUCKET_BYTES
    rows = [list(tensors) for _ in devices[1:]]
    under_way: deque[tuple[list[int], Shipment]] = deque()

    def receive(positions: list[int], shipment: Shipment) -> None:
        for row, buffer in zip(rows, shipment.receive()[1:], strict=True):
            for position, copy in zip(positions, shipment.packing.views(buffer), strict=True):
                row[position] = copy

    with _torch.outside_inference_mode(grad=False), _torch.ignoring_subclasses():
        for positions in _stock_buckets(tensors):
            members = [tensors[position] for position in positions]
            first = members[0]
            if first.layout is not torch.strided:
                for row, device in zip(rows, devices[1:], strict=True):
                    row[positions[0]] = first.detach().to(device, copy=True)
                continue
            starts = [offsets[position] for position in positions] if offsets else ()
            places = packing.contiguous_packing(members, starts)
            buffer = _torch.flattened(members) if places.is_plain else places.pack(members, first.dtype)
            under_way.append((positions, Shipment(buffer, places, devices, overlaps=overlaps)))
            if not overlaps or len(under_way) > _MOST_UNDER_WAY:
                receive(*under_way.popleft())
        while under_way:
            receive(*under_way.popleft())
    return rows


def offsets_in_stock(tensors: Sequence[Tensor]) -> list[int]:
    """How many bytes past an aligned address each copy starts if all are sent together."""
    offsets = [0] * len(tensors)
    for positions in _stock_buckets(tensors):
        for earlier, position in pairwise(positions):
            offsets[position] = (offsets[earlier] + tensors[earlier].nbytes) % ALIGNMENT
    return offsets


def _stock_buckets(tensors: Sequence[Tensor]) -> list[list[int]]:
    """The positions that torch sends together. A sparse tensor goes alone, so it is a kind of its own."""
    kinds = [tensor.dtype if tensor.layout is torch.strided else object() for tensor in tensors]
    sizes = [tensor.nbytes if tensor.layout is torch.strided else 0 for tensor in tensors]
    return packing.grouped(kinds, sizes, STOCK_BUCKET_BYTES)


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Like ``tensor.to(device)``, without sending the repeats of an expanded tensor. For values, not for graphs."""
    if tensor.layout is torch.strided and 0 in tensor.stride():
        return without_repeats(tensor).to(device).expand(tensor.shape)
    return tensor.to(device)


def without_repeats(tensor: Tensor) -> Tensor:
    """A view with length 1 along each axis that is expanded."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def with_own_storage(copy: Tensor) -> Tensor:
    """A copy that ``resize_`` can grow without overwriting its neighbours in the bucket."""
    alone = copy.layout is not torch.strided or copy.untyped_storage().nbytes() == copy.nbytes
    return copy if alone else copy.clone()


def bytes_in(tensors: Sequence[Tensor]) -> int:
    try:
        return sum(map(_nbytes, tensors))
    except RuntimeError:  # sparse tensors have no `nbytes`
        return sum((tensor.detach().coalesce().values() if tensor.is_sparse else tensor).nbytes for tensor in tensors)
