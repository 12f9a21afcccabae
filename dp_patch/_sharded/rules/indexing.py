"""``tensor[index]``, reading and writing, and the operators that pick rows by number or by mask."""

import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._sharded import geometry
from dp_patch._sharded.operands import Operand, find
from dp_patch._sharded.operation import EVERYWHERE, Axes, Operation
from dp_patch._sharded.partition import MOST_PARTS_PER_DEVICE, Partition
from dp_patch._sharded.plans import (
    Assemble,
    Listed,
    NoRule,
    OnParts,
    OperatorCall,
    OwnParts,
    PerPart,
    Plan,
    Sharing,
)
from dp_patch._sharded.rules.along_dim import along
from dp_patch._sharded.rules.helpers import in_pieces
from dp_patch._sharded.rules.pointwise import pointwise
from dp_patch._sharded.rules.routing import Route
from dp_patch._sharded.rules.views import View, one_sample, rearranged
from dp_patch._sharded.table import all_but, broadcast, dims_of, is_number, leading, ndim_of, rule, with_numbers
from dp_patch._sharded.tensor import from_parts

_ALL = slice(None)
_INDEX_TYPES = (torch.int64, torch.int32, torch.bool)
_MOST_PICKS = 16  # of each row, for which the rows are exchanged. Beyond that, gathering them moves far less.


def _integer(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise NoRule
    return int(value)


def _entry(operation: Operation, value: Any) -> Any:
    """One entry of an index, as None, Ellipsis, an int, a slice of ints, or an operand on device 0."""
    if value is None or value is Ellipsis:
        return value
    if type(value) is slice:
        return slice(*(bound if bound is None else _integer(bound) for bound in (value.start, value.stop, value.step)))
    if type(value) is list and value and all(type(item) is int for item in value):
        like = Operand(0, torch.Size([len(value)]), torch.int64, _device_0(operation))
        return operation.prepared(lambda call: torch.tensor(value, device=like.device), like)
    if type(value) is not Operand:
        return _integer(value)
    if value.dtype not in _INDEX_TYPES or not value.ndim:
        raise NoRule
    return _on_device_0(operation, value)


def _device_0(operation: Operation) -> torch.device:
    return next(operand.device for operand in operation.operands if operand.layout)


def _on_device_0(operation: Operation, operand: Operand) -> Operand:
    """Indices, and a value that is assigned, may be on the host."""
    if not operand.is_cpu:
        return operand
    moved = dataclasses.replace(operand, device=_device_0(operation))
    return operation.prepared(lambda call: call[operand].to(moved.device), moved)


def _width(entry: Any) -> int:
    """How many axes of the indexed tensor it takes up."""
    if entry is None or entry is Ellipsis:
        return 0
    return entry.ndim if type(entry) is Operand and entry.dtype is torch.bool else 1


def _entries(operation: Operation, index: Any) -> list[Any]:
    """The index with every axis spelled out."""
    entries = [_entry(operation, value) for value in (index if isinstance(index, tuple) else (index,))]
    dots = [position for position, entry in enumerate(entries) if entry is Ellipsis] or [len(entries)]
    spare = operation.get(0).ndim - sum(map(_width, entries))
    if len(dots) > 1 or spare < 0:
        raise NoRule
    entries[dots[0] : dots[0] + 1] = [_ALL] * spare
    return entries


def _with_numbers_in_index(operation: Operation) -> Plan | None:
    """If tensors serve as integers in the index, the plan that reads them and starts anew."""
    numbers = list(filter(is_number, find(operation.get("index"), Operand)))
    return with_numbers(operation, numbers) if numbers else None


def _slicing(operation: Operation, entries: Sequence[Any]) -> tuple[Plan, Operand]:
    """The plan for an index's numbers and slices, which come first as in torch, and a description of its result."""
    tensor = operation.get(0)
    basic = []
    for entry in entries:
        basic += [_ALL] * _width(entry) if type(entry) is Operand else [entry]
    if tensor.layout is None:
        shape = geometry.meta_tensor(tensor.shape, [0] * tensor.ndim)[tuple(basic)].shape
        return lambda call: call[tensor][tuple(basic)], dataclasses.replace(tensor, shape=shape)
    axis = tensor.layout.axis
    total = tensor.layout.partition.total
    position = [position for position, entry in enumerate(basic) if entry is not None][axis]
    rows = basic[position]
    basic[position] = _ALL
    if type(rows) is not slice or rows.step not in (None, 1):
        raise NoRule
    start, stop, _ = rows.indices(total)
    if stop - start != total:
        tensor = operation.prepared(*_view(tensor, lambda whole: whole.narrow(axis, start, max(stop - start, 0))))
    return _view(tensor, operator.itemgetter(tuple(basic)))


def _view(tensor: Operand, step: Any) -> tuple[Plan, Operand]:
    assert tensor.layout
    view = rearranged(tensor.layout, step, tensor.slot)
    assert type(view) is View
    return view, Operand.spread(0, view.layout)


class _Lookup:
    """Indexing by tensors, with nothing else but whole axes in between.

    Attributes:
        entries: an operand or a full slice each.
        first: the axis of the result at which the indices' own axes begin.
        rank: how many of those there are.
        axes: of the indexed tensor.
        is_lone_mask: the only index is a mask. That keeps the order of the rows along its first axis, so each part can
            be masked by itself, though the data decides how many rows it then gives.
    """

    def __init__(self, entries: Sequence[Any]) -> None:
        self.entries: list[Any] = [
            entry if type(entry) is Operand else _ALL for entry in entries if type(entry) is not int
        ]
        positions = [position for position, entry in enumerate(self.entries) if entry is not _ALL]
        self.indices: list[Operand] = [self.entries[position] for position in positions]
        self.has_mask = any(index.dtype is torch.bool for index in self.indices)
        self.rank = max(1 if index.dtype is torch.bool else index.ndim for index in self.indices)
        are_adjacent = positions[-1] - positions[0] < len(positions)
        self.first = positions[0] if are_adjacent else 0
        self.ndim = len(self.entries) - len(self.indices) + self.rank
        kept = iter([*range(self.first), *range(self.first + self.rank, self.ndim)])
        self.axes: list[int | None] = []
        for entry in self.entries:
            self.axes += [next(kept)] if entry is _ALL else [None] * _width(entry)
        self.is_lone_mask = self.has_mask and len(self.indices) == 1
        if self.is_lone_mask:
            self.axes[self.first] = self.first

    def axes_of(self, index: Operand) -> Axes:
        if self.is_lone_mask:
            return self.axes[self.first : self.first + index.ndim]
        return EVERYWHERE if self.has_mask else broadcast(index.ndim, self.first + self.rank)

    def index_with(self, indices: Iterator[PerPart]) -> tuple[Any, ...]:
        """The index, with these in place of its tensors."""
        return tuple(_ALL if entry is _ALL else next(indices) for entry in self.entries)

    def distributed(self, operation: Operation, sharing: Sharing) -> tuple[Any, ...]:
        """The index for each part, where the parts divide the result."""
        return self.index_with(
            operation.distribute(index, self.axes_of(index), sharing, broadcasts=not self.has_mask)
            for index in self.indices
        )

    def routed(self, route: Route) -> tuple[Any, ...]:
        """The index by which each part serves its rows."""
        return self.index_with(route.served(index, index.ndim - self.rank) for index in self.indices)

    def numbers_along(self, axis: int) -> Operand:
        """The index for this axis of the tensor, if it is a list of row numbers along the result's ``first`` axis."""
        if self.has_mask:
            raise NoRule
        numbers: Operand = self.entries[axis]
        if numbers.ndim != self.rank or any(length != 1 for length in numbers.shape[1:]):
            raise NoRule
        return numbers


def _of_any_lengths(axis: int, partition: Partition, results: Sequence[Tensor], call: OperatorCall) -> Tensor:
    """Join parts whose lengths depend on the data. An empty one must not drop out of the graph, so then all gather."""
    sizes = tuple(result.shape[axis] for result in results)
    if 0 in sizes or sum(sizes) < 2:
        return torch.cat([result.to(partition.device_0) for result in results], axis)
    return from_parts(results, axis, partition.partitioner.partition(partition.ranks, sizes))


def _partition_for(operation: Operation, partition: Partition, count: int) -> Partition:
    """The partition for so many new rows, on the devices of this one."""
    splitter = operation.splitter
    if splitter is not None and splitter.devices == partition.devices:
        return splitter.partition_for(count)
    return partition.partitioner.divide(count)


def _rows_by_number(
    operation: Operation, tensor: Operand, lookup: _Lookup, pick: Any = operator.getitem, *, wraps: bool = True
) -> Plan:
    """An index along the split axis. Each row is looked up where it lies, by ``pick(part, index)``.

    Long runs of rows stay on their devices. Rows that are mixed more finely are divided anew.
    """
    assert tensor.layout
    old = tensor.layout.partition
    axis = tensor.layout.axis
    numbers = lookup.numbers_along(axis)
    count = numbers.shape[0]
    picks, spare = divmod(count, old.total)
    is_reordering = 0 < picks <= _MOST_PICKS and not spare  # such as a shuffle, or tokens sorted by their experts

    def in_runs(call: OperatorCall, route: Route, runs: list[int], counts: list[int]) -> Any:
        sharing = Sharing(lookup.first, old.partitioner.partition(tuple(old.ranks[run] for run in runs), tuple(counts)))
        rows = zip(call.rows(route.numbers, 0, sharing.partition), runs, strict=True)
        index = list(lookup.distributed(operation, sharing))
        index[axis] = Listed([part - old.starts[run] for part, run in rows])  # counted from each part's first row
        parts = call[tensor]._parts.use()
        args = Listed([parts[run] for run in runs]), tuple(index)
        return OnParts(pick, sharing.partition, args, {}, Assemble(*sharing))(call)

    def plan(call: OperatorCall) -> Any:
        route = Route(call, numbers, old, wraps=wraps)
        runs, counts = route.runs(MOST_PARTS_PER_DEVICE * len(old.devices))
        # A reordered batch is put back into the batch's shape later, which ragged parts would not survive.
        is_ragged = len(runs) > 1 and any(map(operator.mod, counts, (old.sizes[run] for run in runs)))
        if count > 1 and runs and not (is_reordering and is_ragged):
            return in_runs(call, route, runs, counts)
        if picks and not is_reordering:
            raise NoRule(copies=True)
        served = OnParts(pick, old, [OwnParts(tensor.slot), lookup.routed(route)], {}, lambda results, _: results)(call)
        if count < 2:  # too few to spread
            return served[runs[0] if runs else 0].to(old.device_0)
        new = _partition_for(operation, old, count)
        return Assemble(lookup.first, new)(route.from_owners(served, lookup.first, new), call)

    return plan


def _look_up(operation: Operation, tensor: Operand, lookup: _Lookup) -> Plan:
    if tensor.layout and lookup.axes[tensor.layout.axis] is None:
        return _rows_by_number(operation, tensor, lookup)
    sharing = operation.choose([(tensor, lookup.axes), *((index, lookup.axes_of(index)) for index in lookup.indices)])
    args = operation.distribute(tensor, lookup.axes, sharing), lookup.distributed(operation, sharing)
    is_masked = lookup.is_lone_mask and sharing.axis == lookup.first
    finish = functools.partial(_of_any_lengths, *sharing) if is_masked else Assemble(*sharing)
    return OnParts(operator.getitem, sharing.partition, args, {}, finish)


def _sliced(operation: Operation, entries: Sequence[Any]) -> Operand:
    """The view that is left to do the indexing by tensors on."""
    is_whole = all(entry == _ALL or type(entry) is Operand for entry in entries)
    return operation.get(0) if is_whole else operation.prepared(*_slicing(operation, entries))  # type: ignore[no-any-return]


@rule("Tensor.__getitem__", "input index", is_view=True, picks_weights=True)
def _get_item(operation: Operation) -> Plan:
    if plan := _with_numbers_in_index(operation):
        return plan  # so `experts[number]` becomes a view that each device can make of its own copy
    if not any(operand.layout for operand in operation.operands):
        raise NoRule
    entries = _entries(operation, operation.get("index"))
    if not find(entries, Operand):
        layout = operation.spread()
        row = entries[layout.axis]
        if type(row) is int and entries.count(_ALL) == len(entries) - 1:
            return one_sample(layout, row)
        return _slicing(operation, entries)[0]
    try:
        return _look_up(operation, _sliced(operation, entries), _Lookup(entries))
    except NoRule:
        raise NoRule(copies=True) from None


@rule("Tensor.__setitem__", "input index value", writes=(0,))
def _set_item(operation: Operation) -> Plan:
    if plan := _with_numbers_in_index(operation):
        return plan
    operation.spread()
    value = operation.get("value")
    entries = _entries(operation, operation.get("index"))
    if not isinstance(value, Operand | int | float | complex):
        raise NoRule
    view = operation.target = _sliced(operation, entries)
    return _put(operation, view, entries, value)


@rule("index_put", "input indices values accumulate", in_place=True)
def _index_put(operation: Operation) -> Plan:
    tensor, indices, values = map(operation.get, ("input", "indices", "values"))
    if not tensor.layout or set(map(type, indices)) != {Operand} or (values.is_cpu and values.ndim):
        raise NoRule
    function = operation.function
    accumulates = operation.get("accumulate", False)
    operation.function = lambda part, index, value: function(part, index[: len(indices)], value, accumulates)
    return _put(operation, tensor, _entries(operation, tuple(indices)), values)


def _put(operation: Operation, tensor: Operand, entries: Sequence[Any], value: Any) -> Plan:
    """Call the function with each part of the tensor, and what that needs of the index's tensors and of the value."""
    assert tensor.layout
    own = sharing = Sharing(tensor.layout.axis, tensor.layout.partition)
    lookup = _Lookup(entries) if find(entries, Operand) else None
    index: Any = Ellipsis
    ndim = lookup.ndim if lookup else tensor.ndim
    operation.kwargs = {}
    if type(value) is Operand:
        if value.ndim > ndim:
            raise NoRule
        value = _on_device_0(operation, value)
    if lookup:
        axis = lookup.axes[own.axis]
        if axis is None:
            return _put_by_number(operation, tensor, lookup, value, own)
        if lookup.is_lone_mask and axis == lookup.first and ndim_of(value) >= ndim - axis:
            raise NoRule  # the value has a row for each place where the mask is true
        sharing = Sharing(axis, own.partition)
        index = lookup.distributed(operation, sharing)
    if type(value) is Operand:
        value = operation.distribute(value, broadcast(value.ndim, ndim), sharing, broadcasts=True)
    operation.args = [OwnParts(tensor.slot), index, value]
    return operation.assembled(own)


def _put_by_number(operation: Operation, tensor: Operand, lookup: _Lookup, value: Any, own: Sharing) -> Plan:
    """An index along the split axis. Each row of the value goes to the part that it is written to."""
    numbers = lookup.numbers_along(own.axis)

    def plan(call: OperatorCall) -> Any:
        route = Route(call, numbers, own.partition, wraps=True)
        rows = route.served(value, lookup.first + value.ndim - lookup.ndim) if type(value) is Operand else value
        on_parts = operation.with_arguments()
        on_parts.args = [OwnParts(tensor.slot), lookup.routed(route), rows]
        return on_parts.assembled(own)(call)

    return plan


@rule("index_select", "input dim index")
def _index_select(operation: Operation) -> Plan:
    tensor = operation.get(0)
    index = operation.get("index")
    (dim,) = dims_of(operation.get("dim"), tensor.ndim)
    if not (tensor.layout and tensor.layout.axis == dim):
        return operation.share({"input": all_but(tensor.ndim, dim), "index": (dim,) * index.ndim})
    if index.ndim != 1:
        raise NoRule
    lookup = _Lookup([*[_ALL] * dim, index, *[_ALL] * (tensor.ndim - dim - 1)])
    return _rows_by_number(operation, tensor, lookup, lambda part, own: part.index_select(dim, own[dim]), wraps=False)


@rule("index_add index_copy index_reduce", "input dim index source reduce * alpha include_self", in_place=True)
def _write_rows(operation: Operation) -> Plan:
    tensor, index, source = map(operation.get, ("input", "index", "source"))
    (dim,) = dims_of(operation.get("dim"), tensor.ndim)
    lead = tensor.layout or source.layout
    if not (lead and lead.axis == dim):
        return along(operation, matching="source", whole="index")
    if source.ndim != tensor.ndim or index.shape != (source.shape[dim],):
        raise NoRule
    if tensor.layout:
        partition = lead.partition
    elif operation.splitter and operation.splitter.batch_in(tensor.shape[dim]):
        partition = _partition_for(operation, lead.partition, tensor.shape[dim])
        if operation.target:
            operation.filling = Sharing(dim, partition)
            raise NoRule
    else:
        raise NoRule
    operation.set(0, operation.rows(tensor, dim, partition))

    def plan(call: OperatorCall) -> Any:
        route = Route(call, index, partition, wraps=False)
        on_parts = operation.with_arguments(index=route.served(index, 0), source=route.served(source, dim))
        return on_parts.assembled(Sharing(dim, partition))(call)

    return plan


@rule("where", "condition input other")
def _where(operation: Operation) -> Plan:
    if len(operation.args) + len(operation.kwargs) == 1:  # which is `nonzero`
        raise NoRule
    return pointwise(operation)


@rule("masked_select", "input mask")
def _masked_select(operation: Operation) -> Plan:
    tensor = operation.get(0)
    mask = operation.get("mask")
    if mask.dtype is not torch.bool or mask.device != tensor.device:  # an index could be either
        raise NoRule
    return lambda call: call.dispatch(Tensor.__getitem__, *call.dispatch(torch.broadcast_tensors, *call[tensor, mask]))


@rule("masked_scatter", "input mask source", in_place=True)
def _masked_scatter(operation: Operation) -> Plan:
    """Each part takes as many elements of the source as its rows of the mask have places for."""
    layout = operation.spread()
    partition = layout.partition
    mask = operation.get("mask")
    if torch.broadcast_shapes(mask.shape, layout.shape) != layout.shape:
        raise NoRule
    sharing = operation.align({0: leading(len(layout.shape), 1)})

    def plan(call: OperatorCall) -> Any:
        masks = call.rows(call.dispatch(Tensor.expand, call[mask], layout.shape), 0, partition)
        counts = list(map(int, _torch.in_turn(partition.places, map(Tensor.sum, masks))))
        source = call.gathered(call[operation.get("source")]).reshape(-1)
        pieces = in_pieces(source[: sum(counts)], counts, partition)
        on_parts = operation.with_arguments(mask=Listed(masks), source=Listed(pieces))
        return on_parts.assembled(sharing)(call)

    return plan
