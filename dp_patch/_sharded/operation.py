"""One call of an operator as a rule sees it, and the means by which the rule makes its plan."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from dp_patch._sharded import randomness
from dp_patch._sharded.geometry import Layout
from dp_patch._sharded.operands import Keywords, Operand
from dp_patch._sharded.partition import Partition
from dp_patch._sharded.plans import (
    SUMMED,
    Assemble,
    Draw,
    Finish,
    NoRule,
    OnParts,
    OperatorCall,
    OwnParts,
    PerPart,
    Plan,
    Sharing,
    row_by_row,
)
from dp_patch._sharded.splitting import Splitter
from dp_patch._transport.faults import transfer

# For each axis of an operand: the axis of the result that its rows go to, or None if the operator looks across it.
Axes = Sequence[int | None]
Key = str | int  # a parameter's name, or an argument's position

EVERYWHERE: Axes = ()  # every device needs all of this operand


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Rule:
    """What is known about an operator.

    Attributes:
        apply: returns the plan for a call, or raises :class:`NoRule`.
        positions: of its parameters. A call with any other keyword counts as one of an unknown operator.
        is_costly: it is worth splitting plain operands for.
        picks_weights: it is asked also where nothing is spread, if its first operand comes from the weights.
        autocasts: autocast runs it in its lower precision, so the weights that it gets may have travelled in that.
        is_random: it may draw random numbers, which must not depend on whether its operands are spread.
        is_query: it only asks about its first operand, and never for its values.
        is_view: its result may share memory with its first operand.
        is_blank: its result is there to be written to, perhaps by a native kernel that leaves no trace.
        writes: the parameters that it edits in place. It only reads the others.
        writes_if: it edits them only when this parameter is set.
    """

    apply: Callable[["Operation"], Plan]
    positions: Mapping[Key, int]
    is_costly: bool = False
    picks_weights: bool = False
    autocasts: bool = False
    is_random: bool = False
    is_query: bool = False
    is_view: bool = False
    is_blank: bool = False
    writes: tuple[Key, ...] = ()
    writes_if: str | None = None


def _in_known_words(kwargs: Keywords, rule: Rule) -> dict[str, Any]:
    """The keywords without ``out=None``, and with torch's names in place of NumPy's."""
    kwargs = {name: value for name, value in kwargs.items() if name != "out" or value is not None}
    for name, synonym in ("axis", "dim"), ("keepdims", "keepdim"):
        if name in kwargs and name not in rule.positions and synonym not in kwargs:
            kwargs[synonym] = kwargs.pop(name)
    return kwargs


@dataclasses.dataclass(eq=False)
class Operation:
    """A rule reads the described arguments by name, and replaces them by what each part is to get.

    Attributes:
        operands: all the tensors among the arguments.
        splitter: picks the axis for a plain operand. None outside an exact call, where nothing new is split.
        newest: of spread operands that are split in different ways, the slot of the one that was made last.
        target: the operand that is edited in place.
        draws: the operator draws random numbers. Its operands' shapes alone then decide how it is shared out.
        terms: how many multiply-adds go into each element of the result.
        partition: by which that work is shared out.
        filling: how the rule would like a plain target to be spread, if that is a buffer that the forward has made.
        preparations: plans that run first. Each adds an operand.
    """

    function: Any
    rule: Rule
    args: list[Any]
    kwargs: Keywords
    operands: Sequence[Operand]
    splitter: Splitter | None = None
    newest: int | None = None
    draws: bool = False
    terms: int = 0
    partition: Partition | None = None
    filling: Sharing | None = None

    def __post_init__(self) -> None:
        self.args = list(self.args)
        self.kwargs = _in_known_words(self.kwargs, self.rule)
        self.preparations: list[Plan] = []
        self.target: Operand | None = self.get(0) if self.rule.writes == (0,) and self.written() else None

    @property
    def is_known(self) -> bool:
        """Whether the rule knows all the keywords. One that it does not, such as ``out``, might do anything."""
        return self.kwargs.keys() <= self.rule.positions.keys()

    def get(self, key: Key, default: Any = None) -> Any:
        position = self.rule.positions.get(key, key)
        if type(position) is int and position < len(self.args):
            return self.args[position]
        return self.kwargs.get(self._name(key), default)

    def set(self, key: Key, value: Any) -> None:
        position = self.rule.positions.get(key, key)
        if type(position) is int and position < len(self.args):
            self.args[position] = value
        else:
            self.kwargs[self._name(key)] = value

    def _name(self, key: Key) -> Any:
        if type(key) is str:
            return key
        return next((name for name, position in self.rule.positions.items() if position == key), None)

    def arguments(self) -> Iterator[tuple[Key, Any]]:
        yield from enumerate(self.args)
        yield from self.kwargs.items()

    def with_arguments(self, **arguments: Any) -> "Operation":
        """A copy with some other arguments, for a plan that has to look at values before it knows them."""
        other = copy.copy(self)
        other.args = list(self.args)
        other.kwargs = dict(self.kwargs)
        for name, value in arguments.items():
            other.set(name, value)
        return other

    def written(self) -> list[Any]:
        rule = self.rule
        if rule.writes_if and not self.get(rule.writes_if):
            return []
        return [self.get(key) for key in rule.writes]

    def spread(self, key: Key = 0) -> Layout:
        """The layout of an operand without whose parts the rule does not apply."""
        operand = self.get(key)
        if type(operand) is not Operand or operand.layout is None:
            raise NoRule
        return operand.layout

    def prepared(self, plan: Plan, like: Operand) -> Operand:
        """A new operand, which this plan makes before the rule's own runs."""
        self.preparations.append(plan)
        return dataclasses.replace(like, slot=len(self.operands) + len(self.preparations) - 1)

    def share(self, axes: Mapping[Key, Axes], **how: bool) -> Plan:
        """The plan that runs on the parts and joins their results. ``axes`` must list every tensor argument."""
        return self.assembled(self.align(axes, **how))

    def align(self, axes: Mapping[Key, Axes], *, broadcasts: bool = False, optional: bool = False) -> Sharing:
        """Choose how to share out the call, and replace each operand by what the parts need of it."""
        operands = {key: (value, axes[key]) for key in axes if type(value := self.get(key)) is Operand}
        sharing = self.choose(list(operands.values()), optional=optional)
        for key, (operand, its_axes) in operands.items():
            self.set(key, self.distribute(operand, its_axes, sharing, broadcasts=broadcasts))
        return sharing

    def choose(self, operands: Sequence[tuple[Operand, Axes]], *, optional: bool = False) -> Sharing:
        """Follow the largest spread operand, so that the least has to move. A costly operator may split a plain one.

        Args:
            optional: the operator has little work, so a plain operand is split only along an axis of the batch.
        """
        spread = [pair for pair in operands if pair[1] and pair[0].layout and self.target in (None, pair[0])]
        if spread and not self.draws:
            # Of two that are as large, the newer shows how the layers want the rows, and a residual moves only once.
            lead, axes = max(spread, key=lambda pair: (pair[0].shape.numel(), pair[0].slot == self.newest))
            assert lead.layout
            if (axis := axes[lead.layout.axis]) is not None:
                return Sharing(axis, self._balanced(lead.layout.partition))
        if self.splitter is None or not (self.rule.is_costly or self.draws):
            raise NoRule
        options = [
            ((operand, axis), goes_to)
            for operand, axes in operands
            for axis, goes_to in enumerate(axes)
            if goes_to not in (None, SUMMED) and (not self.draws or self.splitter.may_draw_along(operand, axis))
        ]
        # What is computed from weights alone is a weight too, which each device will want whole.
        optional |= not self.draws and all(operand.is_from_weights for operand in self.operands)
        choice = self.splitter.choose([candidate for candidate, _ in options], optional, self.draws)
        if choice is None:
            raise NoRule
        index, partition = choice
        return Sharing(options[index][1], partition)  # type: ignore[arg-type]

    def _balanced(self, partition: Partition) -> Partition:
        """The partition on which to run, given the leading operand's. Only a costly operator is worth moving rows."""
        if partition.is_balanced or not self.rule.is_costly:
            return partition
        if (splitter := self.splitter) and partition.devices == splitter.devices:
            is_batch = splitter.batch_in(partition.total) or not splitter.lengths
            return splitter.partition_for(partition.total) if is_batch else partition.levelled()
        return partition.partitioner.divide(partition.total)

    def distribute(self, operand: Operand, axes: Axes, sharing: Sharing, *, broadcasts: bool = False) -> PerPart:
        if sharing.axis in axes:
            axis = axes.index(sharing.axis)
            if operand.shape[axis] == sharing.partition.total:
                return self.rows(operand, axis, sharing.partition)
            if not (broadcasts and operand.shape[axis] == 1):
                raise NoRule
        return self.copies(operand, sharing.partition)

    def rows(self, operand: Operand, axis: int, partition: Partition) -> PerPart:
        """Each part's rows of an operand."""
        layout = operand.layout
        if layout and layout.axis == axis and layout.partition is partition:
            return OwnParts(operand.slot)
        return PerPart(lambda call: call.rows(call[operand], axis, partition))

    def copies(self, operand: Operand, partition: Partition) -> PerPart:
        """All of an operand for each part."""
        if operand.is_cpu and not (operand.ndim and operand.shape.numel()):  # a number, or a placeholder
            return PerPart(lambda call: [call[operand]] * len(partition.ranks), is_local=True)
        is_cast = self.rule.autocasts
        if operand.layout or not operand.is_dense or operand.device != partition.device_0:
            return PerPart(lambda call: call.copies(call[operand], partition, is_cast))

        @transfer
        def of_plain_tensor(call: OperatorCall) -> Sequence[Any]:
            """The short way, which every weight takes."""
            return partition.by_part(call.scope.copies(call.tensors[operand.slot], partition, is_cast))

        return PerPart(of_plain_tensor, is_local=True, moves_no_rows=True)

    def on_parts(self, partition: Partition, finish: Finish, draw: Draw = randomness.draw) -> Plan:
        """The plan that runs the operator with its arguments as they stand now."""
        self.partition = partition
        drawing = draw if self.draws else None
        return OnParts(self.function, partition, self.args, self.kwargs, finish, draw=drawing, target=self.target)

    def assembled(self, sharing: Sharing) -> Plan:
        """:meth:`on_parts`, for an operator that returns the parts of its result, or edits those of its target."""
        target = self.target

        def edited(results: list[Any], call: OperatorCall) -> Any:
            return None if results[0] is None else call[target]

        assemble = Assemble(*sharing)
        return self.on_parts(sharing.partition, assemble if target is None else row_by_row(edited, assemble.row_axes))
