"""Copying tensors from device 0 to the other devices and summing them back, in torch's coalesced buckets."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from dp_patch import _torch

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
        as_pairs = [torch.view_as_real(own.resolve_conj()) for own in tensors if own.numel() and own.is_complex()]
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
    if all(map(Tensor.numel, rows[0])) and not any(map(Tensor.is_complex, rows[0])):
        return _torch.reduce_add(rows, device_0.index)
    # Empty ones would lose their shape. Complex ones go as pairs of reals, in buckets of their own,
    # so that each starts at an even offset.
    sums = list(rows[0])
    for as_pairs in (False, True):
        columns = [column for column, first in enumerate(rows[0]) if first.numel() and first.is_complex() is as_pairs]
        real = [[torch.view_as_real(row[c].resolve_conj()) if as_pairs else row[c] for c in columns] for row in rows]
        for column, total in zip(columns, add_up(real, device_0) if columns else (), strict=True):
            sums[column] = torch.view_as_complex(total) if as_pairs else total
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
