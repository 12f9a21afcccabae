"""One call of an operator, and the means by which a rule shares it out."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dp_patch._sharded import movement, randomness
from dp_patch._sharded.partition import Partition
from dp_patch._sharded.parts import Parts
from dp_patch._sharded.scope import Scope
from dp_patch._sharded.tensor import Sharded, from_parts, parts_of

# For each axis of an operand: the axis of the result that its rows go to, or None if the operator looks across it.
Axes = Sequence[int | None]
Key = str | int  # a parameter's name, or an argument's position

EVERYWHERE: Axes = ()  # every device needs all of this operand
SUMMED = -1  # the operator adds up along this axis, so each part gives a term of the result


class NoRule(Exception):
    """The rule does not cover these arguments, so the operator gets whole tensors."""

    def __init__(self, *, copies: bool = False) -> None:
        self.copies = copies  # though it can give a view, for these arguments it does not


@dataclass(frozen=True, slots=True)
class Rule:
    """What is known about an operator.

    Attributes:
        apply: runs it on the parts, or raises :class:`NoRule`.
        positions: of its parameters. A call with any other keyword counts as one of an unknown operator.
        is_costly: it is worth splitting plain operands for.
        is_view: its result may share memory with its first operand.
        writes: the parameters that it edits in place. It only reads the others.
        writes_if: it edits them only when this parameter is set.
    """

    apply: Callable[["Operation"], Any]
    positions: Mapping[Key, int]
    is_costly: bool = False
    is_view: bool = False
    writes: tuple[Key, ...] = ()
    writes_if: str | None = None


class PerPart(list[Any]):
    """An argument that has a value of its own for each part."""


class Sharing(NamedTuple):
    """How one call is shared out: along which axis of the result, and into which parts."""

    axis: int
    partition: Partition


class Operation:
    """A rule reads and replaces arguments by name, and then runs the operator on each part.

    Attributes:
        target: the operand that is edited in place.
        draws: the operator draws random numbers.
        terms: how many multiply-adds go into each element of the result.
        has_started: parts may have been edited, so it is too late to start again with whole tensors.
    """

    __slots__ = ("args", "draws", "function", "has_started", "kwargs", "partition", "rule", "scope", "target", "terms")

    def __init__(self, function: Any, rule: Rule, args: Sequence[Any], kwargs: dict[str, Any], scope: Scope) -> None:
        self.function, self.rule, self.scope = function, rule, scope
        self.args, self.kwargs = list(args), dict(kwargs)
        self.draws = self.has_started = False
        self.terms = 0
        self.partition: Partition | None = None
        self.target: Any = self.get(0) if rule.writes == (0,) and self.written() else None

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

    def written(self) -> list[Any]:
        rule = self.rule
        if rule.writes_if is not None and not self.get(rule.writes_if):
            return []
        return [self.get(key) for key in rule.writes]

    def spread(self, key: Key = 0) -> Parts:
        """The parts of an operand without which the rule does not apply."""
        parts = parts_of(self.get(key))
        if parts is None:
            raise NoRule
        return parts

    def share(self, axes: Mapping[Key, Axes], *, broadcasts: bool = False) -> Any:
        """Run on the parts, and put the results together. ``axes`` must list every tensor among the arguments."""
        sharing = self._follow_first(axes) or self.align(axes, broadcasts=broadcasts)
        return self.assemble(self.each(sharing.partition), sharing)

    def _follow_first(self, axes: Mapping[Key, Axes]) -> Sharing | None:
        """:meth:`align` for a layer, in fewer steps: the input is spread already, and all else goes everywhere."""
        parts, own = parts_of(self.args[0]) if self.args else None, axes.get(0)
        if parts is None or not own or own[parts.axis] is None or sum(map(bool, axes.values())) > 1:
            return None
        partition = parts.partition
        if self.rule.is_costly and not partition.is_balanced:
            return None
        for key, others in axes.items():
            if not others and isinstance(value := self.get(key), Tensor):
                self.set(key, self.copies(value, partition))
        self.args[0] = PerPart(parts.use())
        return Sharing(own[parts.axis], partition)  # type: ignore[arg-type]

    def align(self, axes: Mapping[Key, Axes], *, broadcasts: bool = False, optional: bool = False) -> Sharing:
        """Choose how to share out the call, and replace each operand by what the parts need of it."""
        operands = {key: (value, own) for key, own in axes.items() if isinstance(value := self.get(key), Tensor)}
        sharing = self.choose(list(operands.values()), optional=optional)
        for key, (tensor, own) in operands.items():
            self.set(key, self.distribute(tensor, own, sharing, broadcasts=broadcasts))
        return sharing

    def choose(self, operands: Sequence[tuple[Tensor, Axes]], *, optional: bool = False) -> Sharing:
        """Follow the largest spread operand, so that the least has to move. A costly operator may split a plain one."""
        lead: Parts | None = None
        axis: int | None = None
        for tensor, axes in operands:
            if self.target is not None and tensor is not self.target:
                continue
            if axes and (parts := parts_of(tensor)) and (lead is None or _outweighs(parts, lead)):
                lead, axis = parts, axes[parts.axis]
        if lead is not None and axis is not None:
            return Sharing(axis, self.scope.balanced(lead.partition) if self.rule.is_costly else lead.partition)
        if not self.rule.is_costly:
            raise NoRule
        options = [
            ((tensor, own), axis)
            for tensor, axes in operands
            for own, axis in enumerate(axes)
            if axis is not None and axis != SUMMED
        ]
        choice = self.scope.choose_split([candidate for candidate, _ in options], optional)
        if choice is None:
            raise NoRule
        return Sharing(options[choice[0]][1], choice[1])

    def distribute(self, tensor: Tensor, axes: Axes, sharing: Sharing, *, broadcasts: bool = False) -> PerPart:
        if sharing.axis in axes:
            axis = axes.index(sharing.axis)
            if tensor.shape[axis] == sharing.partition.total:
                return self.rows(tensor, axis, sharing.partition)
            if not (broadcasts and tensor.shape[axis] == 1):
                raise NoRule
        return self.copies(tensor, sharing.partition)

    def rows(self, tensor: Tensor, axis: int, partition: Partition) -> PerPart:
        """Each part's rows of an operand."""
        parts = parts_of(tensor)
        if parts is None or parts.axis != axis or parts.partition.device_0 != partition.device_0:
            return PerPart(self.scope.cut(self._plain(tensor, partition), axis, partition))
        if parts.partition is partition:
            return PerPart(parts.use())
        return PerPart(movement.repartitioned(parts.use(), axis, parts.partition, partition))

    def copies(self, tensor: Tensor, partition: Partition) -> PerPart:
        """All of an operand for each part."""
        if tensor.is_cpu and not (tensor.ndim and tensor.numel()):  # a number, or a placeholder
            return PerPart(repeat(tensor, len(partition.ranks)))
        by_rank = self.scope.copies(self._plain(tensor, partition), partition)
        return PerPart(map(by_rank.__getitem__, partition.ranks))

    def gathered(self, tensor: Tensor) -> Tensor:
        """A plain tensor to read in place of an operand."""
        parts = parts_of(tensor)
        if parts is None:
            return tensor
        self.scope.note_gather(self.function, parts.nbytes)
        return parts.gather()

    def _plain(self, tensor: Tensor, partition: Partition) -> Tensor:
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            raise NoRule
        if tensor.device == partition.device_0:
            return self.gathered(tensor)
        if not (tensor.is_cpu and self.scope.moves_host_tensors):
            raise NoRule  # and torch has its own error for the devices
        return tensor.to(partition.device_0)

    def each(self, partition: Partition) -> list[Any]:
        """The operator's result for each part."""
        count = len(partition.sizes)
        columns = [value if type(value) is PerPart else _column(value, count) for value in self.args]
        named = {name: _column(value, count) for name, value in self.kwargs.items()} if self.kwargs else None
        function, self.partition = self.function, partition
        if self.target is not None:
            self._begin_edit()
        if columns and not (named or self.draws):
            return list(map(function, *columns))
        rows = enumerate(zip(*columns, strict=True) if columns else repeat((), count))
        shape = getattr(columns[0][0], "shape", None) if self.draws and columns else None
        with randomness.independent_draws(partition, shape) if self.draws else _AS_IS:
            return [function(*row, **{name: own[index] for name, own in (named or {}).items()}) for index, row in rows]

    def _begin_edit(self) -> None:
        parts = self.target._parts
        operands = (own[0] for own in (*self.args, *self.kwargs.values()) if type(own) is PerPart)
        # The rows that it leaves out would keep their old history, where on one device the whole base gets a new one.
        if parts.is_some_rows and torch.is_grad_enabled() and any(getattr(o, "requires_grad", 0) for o in operands):
            raise NoRule
        self.has_started = True

    def assemble(self, results: Sequence[Any], sharing: Sharing) -> Any:
        """One result from the parts'."""
        first = results[0]
        if isinstance(first, tuple):
            return type(first)([self.assemble(column, sharing) for column in zip(*results, strict=True)])
        if first is None:
            return None
        if sharing.axis == SUMMED:
            return movement.stacked(results, sharing.partition.device_0).sum(0, dtype=first.dtype)
        if self.target is not None:
            return self.target
        if first.shape[sharing.axis] != sharing.partition.sizes[0]:
            raise NoRule
        return from_parts(results, sharing.axis, sharing.partition)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run another operator in the same surroundings, for rules that build on others."""
        return Sharded.run_function(function, (), args, kwargs, self.scope)


_AS_IS = contextlib.nullcontext()


def _outweighs(parts: Parts, lead: Parts) -> bool:
    """Of two that are as large, the newer shows how the layers want the rows, and a residual is moved only once."""
    size, lead_size = parts.shape.numel(), lead.shape.numel()
    return size > lead_size or (size == lead_size and parts.axis != lead.axis and parts.made_at > lead.made_at)


def _column(value: Any, count: int) -> Sequence[Any]:
    if type(value) is PerPart:
        return value
    if isinstance(value, Tensor):  # the rule has not said what each part needs of it
        raise NoRule
    return (value,) * count
