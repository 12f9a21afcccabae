"""Plans, which rules return, and the means with which they run on one call's tensors."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from dp_patch import _sharded, _torch
from dp_patch._common.values import identical
from dp_patch._sharded import geometry, movement
from dp_patch._sharded.operands import Function, Keywords, Operand, find, is_dense, replace
from dp_patch._sharded.partition import Partition, Tensors
from dp_patch._sharded.parts import IN_GRAPH, USED, Parts
from dp_patch._sharded.scope import Scope
from dp_patch._sharded.tensor import parts_of, wrap
from dp_patch._transport.faults import transfer

SUMMED = -1  # in place of an axis of the result: the operator adds up along the split, so each part gives a term


class NoRule(Exception):
    """The rule does not cover these arguments, so the operator gets whole tensors. Nothing else says that."""

    def __init__(self, *, copies: bool = False) -> None:
        self.copies = copies  # though it can give a view, for these arguments it does not


class Sharing(NamedTuple):
    """How one call is shared out: along which axis of the result, and into which parts."""

    axis: int
    partition: Partition


@dataclass(eq=False, slots=True)
class OperatorCall:
    """One call of an operator. A plan gets its tensors by ``call[operand]``.

    Attributes:
        tensors: those among the arguments, by their slots.
        has_started: something may have been edited, so it is too late to start again with whole tensors.
    """

    function: Any
    args: Sequence[Any]
    kwargs: Keywords
    scope: Scope
    tensors: list[Any] = field(default_factory=list)
    has_started: bool = False

    @property
    def arguments(self) -> tuple[Sequence[Any], dict[str, Any]]:
        return self.args, self.kwargs

    def operands(self) -> list[Tensor]:
        """The tensors among the arguments, also of a call that has no plan, and so no slots."""
        return find(self.arguments, Tensor)

    def __getitem__(self, described: Any) -> Any:
        if type(described) is Operand:
            return self.tensors[described.slot]
        return replace(described, Operand, self.__getitem__)

    def dispatch(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Run another operator in the same scope, for plans that build on others."""
        return _sharded.dispatch.run_operator(function, (), args, kwargs, self.scope)

    @transfer
    def rows(self, tensor: Tensor, axis: int, partition: Partition) -> Tensors:
        """Each part's rows of a tensor."""
        parts = parts_of(tensor)
        if parts is None or parts.axis != axis or parts.partition.device_0 != partition.device_0:
            return self.scope.cut(self._plain(tensor, partition), axis, partition)
        if parts.partition is partition:
            return parts.use()
        return parts.note_copies(movement.repartitioned(parts.use(), axis, parts.partition, partition))

    @transfer
    def copies(self, tensor: Tensor, partition: Partition, is_cast: bool) -> Tensors:
        """All of a tensor for each part."""
        return partition.by_part(self.scope.copies(self._plain(tensor, partition), partition, is_cast))

    @transfer
    def gathered(self, tensor: Any) -> Any:
        """A plain tensor to read in place of a spread one. Any other value is returned as it is."""
        parts = parts_of(tensor)
        if parts is None:
            return tensor
        self.scope.log.add_gather(self.function, parts.nbytes)
        return parts.note_copies([parts.gather()])[0]

    def make_whole(self, tensor: Tensor) -> Any:
        return _sharded.dispatch.make_whole(tensor, self.function, self.scope)

    def _plain(self, tensor: Tensor, partition: Partition) -> Tensor:
        if not is_dense(tensor):
            raise NoRule
        if tensor.device == partition.device_0:
            return self.gathered(tensor)  # type: ignore[no-any-return]
        if not (tensor.is_cpu and self.scope.moves_host_tensors):
            raise NoRule  # and torch has its own error for the devices
        self.scope.note_host_move()
        return tensor.to(partition.device_0)


# It holds no tensor, and runs for every call whose arguments have the same description.
Plan = Callable[[OperatorCall], Any]
Finish = Callable[[list[Any], OperatorCall], Any]  # makes the result from those of the parts
# Computes the parts' pending results for an operator that draws random numbers, as `randomness.draw` does.
Draw = Callable[[Partition, Iterator[Any]], list[Any]]
Marked = TypeVar("Marked", Plan, Finish)
# The axis on which each result has the rows, or one axis for all. None if a row may depend on others or on its place.
RowAxes = tuple[int, ...] | None


def row_by_row(plan: Marked, axes: RowAxes) -> Marked:
    """Mark a plan or a :data:`Finish` that leaves each row to itself. Without this mark, none is taken to do so."""
    plan.row_axes = axes  # type: ignore[attr-defined]
    return plan


def row_axes_of(plan: Plan | Finish) -> RowAxes:
    return getattr(plan, "row_axes", None)


def first_operand(call: OperatorCall) -> Any:
    """The plan of an operator that has nothing to do."""
    return call.tensors[0]


@dataclass(eq=False)
class PerPart:
    """An argument that has a value of its own for each part.

    Attributes:
        values: works them out for one call, or sends them.
        is_local: they tell a part nothing of the other parts, or of its place among them.
        moves_no_rows: they are made without reading a spread operand.
    """

    values: Callable[[OperatorCall], Sequence[Any]]
    is_local: bool = False
    moves_no_rows: bool = False


class Listed(PerPart):
    """Values that are known already."""

    def __init__(self, items: Sequence[Any]) -> None:
        super().__init__(lambda call: items, all(item is items[0] for item in items), moves_no_rows=True)
        self.items = items


class OwnParts(PerPart):
    """The parts of a spread operand, where they lie."""

    def __init__(self, slot: int) -> None:
        super().__init__(lambda call: call.tensors[slot]._parts.use(), is_local=True, moves_no_rows=True)
        self.slot = slot


def _column(argument: Any, count: int) -> PerPart:
    """What each of so many parts gets for this argument."""
    if isinstance(argument, PerPart):
        return argument
    if find(argument, Operand):  # the rule has not said what each part needs of it
        raise NoRule
    if not find(argument, PerPart):
        return Listed((argument,) * count)
    columns = [_column(item, count) for item in argument]

    def zipped(call: OperatorCall) -> list[Any]:
        """For a list or tuple whose items differ from part to part."""
        return list(map(type(argument), zip(*[column.values(call) for column in columns], strict=True)))

    return PerPart(zipped, all(column.is_local for column in columns))


class OnParts:
    """The usual plan: call the function once for each part, and make one result of theirs.

    Args:
        args, kwargs: the same for all parts, except where they hold a :class:`PerPart`.
        draw: given if the function draws random numbers.
        target: the spread operand that it edits in place.

    Attributes:
        moves_no_rows: it uses spread operands only where they lie, and so knows best what state they are then in.
    """

    def __init__(
        self,
        function: Function,
        partition: Partition,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        finish: Finish,
        *,
        draw: Draw | None = None,
        target: Operand | None = None,
    ) -> None:
        self._function, args = _without_keywords(function, args, kwargs)
        columns = [_column(argument, len(partition.sizes)) for argument in args]
        # A column has each part's value of one argument. This runs for every operator, so they are sorted out here.
        self._columns: list[Sequence[Any]] = [()] * len(columns)
        self._own: list[tuple[int, int]] = []  # the places of spread operands, with their slots
        self._fetched: list[tuple[int, Callable[[OperatorCall], Sequence[Any]]]] = []
        for place, column in enumerate(columns):
            if type(column) is Listed:
                self._columns[place] = column.items
            elif type(column) is OwnParts:
                self._own.append((place, column.slot))
            else:
                self._fetched.append((place, column.values))
        self.moves_no_rows = all(column.moves_no_rows for column in columns)
        self.row_axes = row_axes_of(finish) if all(column.is_local for column in columns) else None
        self._partition = partition
        self._finish = finish
        self._draw = draw
        self._target = target

    def __call__(self, call: OperatorCall) -> Any:
        columns = self._columns.copy()
        tensors = call.tensors
        for place, slot in self._own:
            columns[place] = tensors[slot]._parts.tensors
        for place, values in self._fetched:
            columns[place] = values(call)
        if self._target is not None:
            _begin_edit(call, call[self._target]._parts, columns)
        pending = map(self._function, *columns)  # it is lazy, so that each part can run with its device current
        if self._draw is None:
            results = _torch.in_turn(self._partition.places, pending)
        else:
            results = self._draw(self._partition, pending)
        first = results[0]
        for _, slot in self._own:
            parts = tensors[slot]._parts
            if first is parts.tensors[0] and self._target is None:  # as from a conversion to the dtype that it has
                return tensors[slot]
            if parts.state is not IN_GRAPH or parts.base:
                may_need_gradient = type(first) is not Tensor or first.requires_grad
                parts.use(IN_GRAPH if may_need_gradient else USED)
        return self._finish(results, call)


def _without_keywords(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Sequence[Any]]:
    """The same call with positional arguments alone, as ``map`` needs it."""
    varying = {name: value for name, value in kwargs.items() if find(value, (PerPart, Operand))}
    if fixed := {name: kwargs[name] for name in kwargs.keys() - varying}:
        function = functools.partial(function, **fixed)
    if not varying:
        return function, args
    count = len(args)

    def with_keywords(*row: Any) -> Any:
        return function(*row[:count], **dict(zip(varying, row[count:], strict=True)))

    return with_keywords, (*args, *varying.values())


def _begin_edit(call: OperatorCall, edited: Parts, columns: Sequence[Sequence[Any]]) -> None:
    """Refuse an in-place edit that autograd would see otherwise on parts than on one device."""
    # The rows that it leaves out would keep their old history, where on one device the whole base gets a new one.
    is_recorded = edited.is_some_rows and torch.is_grad_enabled()
    if is_recorded and any(getattr(column[0], "requires_grad", False) for column in columns):
        raise NoRule
    # Where a product has saved a reshaped copy of the whole, it has saved a part with one row itself.
    if 1 in edited.partition.sizes:
        while edited.base:
            edited = edited.base
        if edited.state is IN_GRAPH:
            raise NoRule
    call.has_started = True


@dataclass(eq=False)
class Assemble:
    """The usual :data:`Finish`: a spread tensor of the parts' results, or a tuple of such."""

    axis: int
    partition: Partition
    _last: tuple[Any, Any] = None, None  # how the parts looked when they last needed no copy, and their layout

    @property
    def row_axes(self) -> RowAxes:
        return None if self.axis == SUMMED else (self.axis,)

    def __call__(self, results: Sequence[Any], call: OperatorCall) -> Any:
        first = results[0]
        axis = self.axis
        partition = self.partition
        if isinstance(first, tuple):
            return type(first)([self(column, call) for column in zip(*results, strict=True)])
        if first is None:
            return None
        if axis == SUMMED:
            return movement.stacked(results, partition.device_0).sum(0, dtype=first.dtype)
        looks = first.shape, first.dtype, *map(Tensor.stride, results)
        known_looks, layout = self._last
        if looks == known_looks:
            return wrap(Parts(results, layout))
        if first.shape[axis] != partition.sizes[0]:
            raise NoRule
        parts = geometry.laid_out_alike(results, partition.longest)
        layout = geometry.layout_of_parts(parts, axis, partition)
        if identical(parts, results):
            self._last = looks, layout
        return wrap(Parts(parts, layout))
