"""``tensor[index]``, reading and writing, and the operators that pick rows by number or by mask."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dp_patch._sharded.operation import Axes, NoRule, Operation, PerPart, Sharing
from dp_patch._sharded.partition import MOST_PARTS_PER_DEVICE, Partition, partition_of
from dp_patch._sharded.rules.views import Call, rearranged
from dp_patch._sharded.table import all_but, broadcast, dims_of, rule
from dp_patch._sharded.tensor import from_parts, parts_of

_ALL = slice(None)
_INDEX_TYPES = (torch.int64, torch.int32, torch.bool)


@dataclass(frozen=True)
class _Slicing:
    """An index without tensors. Slices are given as triples, which can be hashed."""

    entries: tuple[Any, ...]

    def __call__(self, tensor: Tensor) -> Tensor:
        return tensor[tuple(slice(*entry) if type(entry) is tuple else entry for entry in self.entries)]


def _entry(value: Any) -> Any:
    if value is None or value is Ellipsis or type(value) is int:
        return value
    if type(value) is slice:
        return slice(*(own if own is None else operator.index(own) for own in (value.start, value.stop, value.step)))
    if type(value) is list and value and all(type(item) is int for item in value):
        return torch.tensor(value, device="cpu")
    if isinstance(value, Tensor):
        if value.dtype not in _INDEX_TYPES or (value.ndim == 0 and value.dtype is torch.bool):
            raise NoRule
        return value if value.ndim else int(value)
    if isinstance(value, bool) or getattr(value, "ndim", 0) > 0:
        raise NoRule
    return operator.index(value)


def _width(entry: Any) -> int:
    """How many axes of the indexed tensor it takes up."""
    if entry is None or entry is Ellipsis:
        return 0
    return entry.ndim if isinstance(entry, Tensor) and entry.dtype is torch.bool else 1


def _entries(index: Any, ndim: int) -> list[Any]:
    """The index with every axis spelled out."""
    entries = list(map(_entry, index if isinstance(index, tuple) else (index,)))
    dots = [position for position, entry in enumerate(entries) if entry is Ellipsis] or [len(entries)]
    spare = ndim - sum(map(_width, entries))
    if len(dots) > 1 or spare < 0:
        raise NoRule
    entries[dots[0] : dots[0] + 1] = [_ALL] * spare
    return entries


def _sliced(tensor: Tensor, entries: Sequence[Any]) -> Tensor:
    """The view that is left to do the indexing by tensors on. As in torch, numbers and slices come first."""
    basic = [own for entry in entries for own in ([_ALL] * _width(entry) if isinstance(entry, Tensor) else [entry])]
    parts = parts_of(tensor)
    if parts is None:
        return tensor[tuple(basic)]
    position = [position for position, entry in enumerate(basic) if entry is not None][parts.axis]
    rows = basic[position]
    if type(rows) is not slice or rows.step not in (None, 1):
        raise NoRule
    start, stop, _ = rows.indices(parts.partition.total)
    if stop - start != parts.partition.total:
        parts = rearranged(parts, Call(Tensor.narrow, (parts.axis, start, max(stop - start, 0))))._parts
    basic[position] = _ALL
    triples = tuple((own.start, own.stop, own.step) if type(own) is slice else own for own in basic)
    return rearranged(parts, _Slicing(triples))  # type: ignore[no-any-return]


class _Lookup:
    """Indexing by tensors, with nothing else but whole axes in between.

    Attributes:
        entries: a tensor or a full slice each.
        first: the axis of the result at which the indices' own axes begin.
        rank: how many of those there are.
        axes: of the indexed tensor.
    """

    def __init__(self, entries: Sequence[Any]) -> None:
        self.entries: list[Any] = [own if isinstance(own, Tensor) else _ALL for own in entries if type(own) is not int]
        self.positions = [position for position, entry in enumerate(self.entries) if entry is not _ALL]
        self.indices: list[Tensor] = [self.entries[position] for position in self.positions]
        self.rank = max(1 if index.dtype is torch.bool else index.ndim for index in self.indices)
        self.first = self.positions[0] if self.positions[-1] - self.positions[0] < len(self.positions) else 0
        self.ndim = len(self.entries) - len(self.indices) + self.rank
        kept = iter([*range(self.first), *range(self.first + self.rank, self.ndim)])
        self.axes: Axes = [own for e in self.entries for own in ([next(kept)] if e is _ALL else [None] * _width(e))]

    def axes_of(self, index: Tensor) -> Axes:
        return () if index.dtype is torch.bool else broadcast(index.ndim, self.first + self.rank)

    def per_part(self, indices: Sequence[Sequence[Tensor]]) -> PerPart:
        rows = (dict(zip(self.positions, row, strict=True)) for row in zip(*indices, strict=True))
        return PerPart(tuple(row.get(position, _ALL) for position in range(len(self.entries))) for row in rows)

    def lone_mask(self, tensor: Tensor) -> tuple[Tensor, Partition] | None:
        """The index, if it is a mask whose first axis is the one that is split, with the partition to follow."""
        mask = self.indices[0]
        if len(self.indices) > 1 or mask.dtype is not torch.bool:
            return None
        parts, axis = (parts_of(tensor), self.first) if parts_of(tensor) else (parts_of(mask), 0)
        if parts is None or parts.axis != axis or mask.shape != tensor.shape[self.first : self.first + mask.ndim]:
            return None
        return mask, parts.partition


def _at_home(index: Tensor, partition: Partition) -> Tensor:
    """Indices may be on the host."""
    return index.to(partition.device_0) if index.is_cpu else index


def _distribute_indices(operation: Operation, lookup: _Lookup, sharing: Sharing) -> PerPart:
    indices = [_at_home(index, sharing.partition) for index in lookup.indices]
    if (
        any(index.dtype is torch.bool for index in indices)
        and lookup.first <= sharing.axis < lookup.first + lookup.rank
    ):
        raise NoRule
    return lookup.per_part(
        [operation.distribute(own, lookup.axes_of(own), sharing, broadcasts=True) for own in indices]
    )


def _of_any_lengths(results: Sequence[Tensor], axis: int, partition: Partition) -> Tensor:
    """For parts whose lengths depend on the data. An empty part must not drop out of the graph, so then all join."""
    sizes = tuple(result.shape[axis] for result in results)
    if 0 in sizes or sum(sizes) < 2:
        return torch.cat([result.to(partition.device_0) for result in results], axis)
    return from_parts(results, axis, partition_of(partition.devices, partition.ranks, sizes))


def _rows_by_number(operation: Operation, tensor: Tensor, lookup: _Lookup) -> Tensor:
    """An index along the split axis. Each run of rows that one device holds is looked up there. It takes a sync."""
    parts = parts_of(tensor)
    assert parts is not None
    old = parts.partition
    if any(index.dtype is torch.bool for index in lookup.indices):
        raise NoRule
    numbers = _at_home(operation.gathered(lookup.entries[parts.axis]), old)
    if numbers.ndim != lookup.rank or numbers.numel() != len(numbers) or len(numbers) < 2:
        raise NoRule
    numbers = torch.where(numbers < 0, numbers + old.total, numbers)
    owners = torch.bucketize(numbers.flatten().cpu(), torch.tensor([*old.starts, old.total], device="cpu"), right=True)
    runs, counts = (own.tolist() for own in (owners - 1).unique_consecutive(return_counts=True))
    if len(runs) > MOST_PARTS_PER_DEVICE * len(old.devices) or not 0 <= min(runs) <= max(runs) < len(old.sizes):
        raise NoRule
    sharing = Sharing(lookup.first, partition_of(old.devices, tuple(old.ranks[run] for run in runs), tuple(counts)))
    own_numbers = [
        own - old.starts[run] for own, run in zip(operation.rows(numbers, 0, sharing.partition), runs, strict=True)
    ]
    indices = [
        own_numbers
        if position == parts.axis
        else operation.distribute(_at_home(index, old), lookup.axes_of(index), sharing, broadcasts=True)
        for position, index in zip(lookup.positions, lookup.indices, strict=True)
    ]
    tensors = parts.use()
    return from_parts(
        [tensors[run][index] for run, index in zip(runs, lookup.per_part(indices), strict=True)], *sharing
    )


def _look_up(operation: Operation, tensor: Tensor, lookup: _Lookup) -> Tensor:
    if found := lookup.lone_mask(tensor):
        mask, partition = found
        rows = operation.rows(tensor, lookup.first, partition)
        indices = lookup.per_part([operation.rows(_at_home(mask, partition), 0, partition)])
        return _of_any_lengths(list(map(operator.getitem, rows, indices)), lookup.first, partition)
    parts = parts_of(tensor)
    if parts and lookup.axes[parts.axis] is None:
        return _rows_by_number(operation, tensor, lookup)
    sharing = operation.choose([(tensor, lookup.axes), *((index, lookup.axes_of(index)) for index in lookup.indices)])
    rows, indices = operation.distribute(tensor, lookup.axes, sharing), _distribute_indices(operation, lookup, sharing)
    return operation.assemble(list(map(operator.getitem, rows, indices)), sharing)  # type: ignore[no-any-return]


@rule("Tensor.__getitem__", "input index", is_view=True)
def _get_item(operation: Operation) -> Any:
    tensor = operation.get(0)
    entries = _entries(operation.get("index"), tensor.ndim)
    if not any(isinstance(entry, Tensor) for entry in entries):
        return _sliced(tensor, entries)
    try:
        return _look_up(operation, _sliced(tensor, entries), _Lookup(entries))
    except NoRule:
        raise NoRule(copies=True) from None


@rule("Tensor.__setitem__", "input index value", writes=(0,))
def _set_item(operation: Operation) -> None:
    value, edited = operation.get("value"), operation.get(0)
    operation.spread()
    entries = _entries(operation.get("index"), edited.ndim)
    if not isinstance(value, Tensor | int | float | complex):
        raise NoRule
    view = _sliced(edited, entries)
    parts = parts_of(view)
    assert parts is not None
    index: Any = Ellipsis
    sharing, ndim = Sharing(parts.axis, parts.partition), view.ndim
    if any(isinstance(entry, Tensor) for entry in entries):
        lookup = _Lookup(entries)
        ndim = lookup.ndim
        if found := lookup.lone_mask(view):
            if isinstance(value, Tensor) and value.ndim >= ndim - lookup.first:
                raise NoRule  # it has a row for each place where the mask is true
            sharing = Sharing(lookup.first, parts.partition)
            index = lookup.per_part([operation.rows(_at_home(found[0], sharing.partition), 0, sharing.partition)])
        elif (axis := lookup.axes[parts.axis]) is None:
            raise NoRule
        else:
            sharing = Sharing(axis, parts.partition)
            index = _distribute_indices(operation, lookup, sharing)
    if isinstance(value, Tensor):
        if value.ndim > ndim:
            raise NoRule
        value = operation.distribute(
            _at_home(value, sharing.partition), broadcast(value.ndim, ndim), sharing, broadcasts=True
        )
    operation.args, operation.target = [PerPart(parts.use()), index, value], view
    operation.each(sharing.partition)
    operation.target = edited


@rule("index_select", "input dim index")
def _index_select(operation: Operation) -> Any:
    tensor, index = operation.get(0), operation.get("index")
    (dim,) = dims_of(operation.get("dim"), tensor.ndim)
    parts = parts_of(tensor)
    if parts and parts.axis == dim:
        if index.ndim != 1 or index.dtype is torch.bool or bool((index < 0).any()):
            raise NoRule
        return _rows_by_number(operation, tensor, _Lookup([*[_ALL] * dim, index, *[_ALL] * (tensor.ndim - dim - 1)]))
    return operation.share({"input": all_but(tensor.ndim, dim), "index": (dim,) * index.ndim})


@rule("masked_select", "input mask")
def _masked_select(operation: Operation) -> Any:
    tensor, mask = operation.call(torch.broadcast_tensors, operation.get(0), operation.get("mask"))
    if mask.dtype is not torch.bool or (parts_of(tensor) or operation.spread("mask")).axis:
        raise NoRule
    return _look_up(operation, tensor, _Lookup([mask]))


@rule("masked_scatter", "input mask source", in_place=True)
def _masked_scatter(operation: Operation) -> Any:
    """Each part takes as many elements of the source as its rows of the mask have places for."""
    parts, mask = operation.spread(), operation.get("mask")
    if parts.axis or torch.broadcast_shapes(mask.shape, parts.shape) != parts.shape:
        raise NoRule
    source = operation.gathered(operation.get("source")).reshape(-1)
    masks = operation.rows(operation.call(Tensor.expand, mask, parts.shape), 0, parts.partition)
    counts = [int(own.sum()) for own in masks]
    pieces = source[: sum(counts)].split_with_sizes(counts)
    operation.set("source", PerPart(piece.to(own.device) for piece, own in zip(pieces, masks, strict=True)))
    operation.set("mask", masks)
    return operation.share({"input": all_but(len(parts.shape))})
