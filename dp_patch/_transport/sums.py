"""Adding up the devices' gradients, on the current streams."""

import functools
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._transport import packing

# One device's gradients, each under a number for its weight. A weight that has none there is left out.
Row = dict[int, Tensor]

_is_sparse = attrgetter("is_sparse")
_kind_of = attrgetter("device", "dtype")


def add_up(rows: Sequence[Row], device_0: torch.device) -> Row:
    """Each weight's total on device 0, by peer copies and in the order of the rows. The first row is device 0's."""
    totals = dict(rows[0])
    keys = sorted(set[int]().union(*rows[1:]))
    columns = {key: [row[key] for row in rows if key in row] for key in keys}
    # A sum that gets a graph, or has a batch axis, cannot be a slice of a bucket.
    can_pack = keys and not torch.is_grad_enabled() and not _torch.is_batched(columns[keys[0]][0])
    packed = []
    for key, shares in columns.items():
        if can_pack and len(shares) > 1 and not any(map(_is_sparse, shares)):
            packed.append(key)
        else:
            alike = shares if all(map(_is_sparse, shares)) else map(Tensor.to_dense, shares)
            totals[key] = functools.reduce(torch.add, (share.to(device_0) for share in alike))
    kinds = [tuple(map(_kind_of, columns[key])) for key in packed]
    for positions in packing.grouped(kinds, [columns[key][0].nbytes for key in packed], packing.STOCK_BUCKET_BYTES):
        bucket = [packed[position] for position in positions]
        first, *others = zip(*(columns[key] for key in bucket), strict=True)  # by device
        widest = functools.reduce(torch.promote_types, (share.dtype for share in columns[bucket[0]]))
        total = _torch.flattened(first).to(device_0, widest, copy=True)
        for members in others:
            total.add_(_torch.flattened(members).to(device_0))
        totals.update(zip(bucket, packing.contiguous_packing(first).views(total), strict=True))
    return totals


def reduce_add(rows: Sequence[Row], device_0: torch.device) -> Row:
    """Like :func:`add_up`, with the bits of stock's collective, which uses NCCL. Each row must have every weight."""
    totals = dict(rows[0])
    keys = [key for key, share in totals.items() if share.numel()]  # an empty one would lose its shape
    if keys and len(rows) > 1:
        sums = _torch.reduce_add([[_as_real(row[key]) for key in keys] for row in rows], device_0.index)
        for key, total in zip(keys, sums, strict=True):
            # A clone, since pairs of reals that start at an odd place in their bucket cannot be viewed as complex.
            totals[key] = torch.view_as_complex(total.clone()) if totals[key].is_complex() else total
    return totals


def _as_real(gradient: Tensor) -> Tensor:
    return torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient


def add_into(totals: Row, row: Row) -> None:
    """Add a row of the same device to ``totals``, in the memory of those where that is possible."""
    keys = list(totals.keys() & row)
    sums = [totals[key] for key in keys]
    shares = [row[key] for key in keys]
    if torch.is_grad_enabled() or any(map(_is_sparse, sums + shares)):
        # torch adds a sparse tensor to a dense one, and not the other way round.
        sums = [share + total if total.is_sparse else total + share for total, share in zip(sums, shares, strict=True)]
    elif keys:
        _torch.add_in_place(sums, shares)
    totals.update(row)
    totals.update(zip(keys, sums, strict=True))
