"""The table of rules, and the words in which they are written."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from dp_patch._sharded.operands import Function, Operand, replace
from dp_patch._sharded.operation import Axes, Key, Operation, Rule
from dp_patch._sharded.plans import NoRule, OperatorCall, Plan

Apply = Callable[[Operation], Plan]

RULES: dict[object, Rule] = {}
# Functions that take their arguments as given, since they are about the spread tensor itself and not its values.
# They get the `OperatorCall` first.
HANDLERS: dict[object, Function] = {}
# The names that were given a rule, but that this torch lacks. Older releases lack some; a test finds the misspelt.
UNKNOWN_NAMES: list[str] = []

_NAMESPACES: dict[str, Any] = {
    "torch": torch,
    "Tensor": Tensor,
    "F": torch.nn.functional,
    "special": torch.special,
    "linalg": torch.linalg,
    "fft": torch.fft,
}


def functions_named(name: str) -> Iterator[Any]:
    """The functions and methods of this name that this torch has. ``"F.pad"`` looks in one place only."""
    namespace, _, name = name.rpartition(".")
    for owner in [_NAMESPACES[namespace]] if namespace else (torch, Tensor, torch.nn.functional):
        found = getattr(owner, name, None)
        if inspect.isdatadescriptor(found):
            yield found.__get__  # type: ignore[union-attr]
        elif callable(found) and not isinstance(found, type):
            yield found


def define(names: str, parameters: str, apply: Apply, *, in_place: bool = False, **traits: Any) -> None:
    """Give each of these operators a rule.

    Args:
        names: separated by spaces. One that this torch lacks is passed over.
        parameters: their names in order, then ``*``, then those that only come as keywords. A function that is
            written in Python is asked for its own.
        apply: the rule.
        in_place: it also serves the variants whose names end in an underscore.
        **traits: fields of :class:`Rule`.
    """
    for name in names.split():
        if not (functions := list(functions_named(name))):
            UNKNOWN_NAMES.append(name)
        for function in functions:
            RULES[function] = rule_for(function, parameters, apply, traits)
        for function in functions_named(f"{name}_") if in_place else ():
            RULES[function] = rule_for(function, parameters, apply, {**traits, "writes": (0,)})


def rule(names: str, parameters: str = "input", **traits: Any) -> Callable[[Apply], Apply]:
    """:func:`define`, as a decorator."""

    def register(apply: Apply) -> Apply:
        define(names, parameters, apply, **traits)
        return apply

    return register


def rule_for(function: Any, parameters: str, apply: Apply, traits: dict[str, Any]) -> Rule:
    positions = _own_positions(function) or _positions(parameters)
    if "inplace" in positions:
        traits = {"writes": (0,), "writes_if": "inplace", **traits}
    return Rule(apply, positions, **traits)


_KEYWORD_ONLY = 1000


@functools.cache
def _positions(parameters: str) -> dict[Key, int]:
    positional, _, keywords = parameters.partition("*")
    positions: dict[Key, int] = {name: position for position, name in enumerate(positional.split())}
    return positions | dict.fromkeys(keywords.split(), _KEYWORD_ONLY)


def _own_positions(function: Any) -> dict[Key, int] | None:
    if type(function) is not FunctionType or function.__code__.co_flags & inspect.CO_VARARGS:
        return None
    code = function.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return {name: position for position, name in enumerate(names) if name != "out"}


def no_rule(operation: Operation) -> Plan:
    """For an operator of which we only know what it reads and writes."""
    raise NoRule


@functools.cache
def leading(ndim: int, count: int) -> Axes:
    """The first ``count`` axes stay where they are, and the operator looks across the others."""
    return tuple(axis if axis < count else None for axis in range(ndim))


@functools.cache
def all_but(ndim: int, *dims: int) -> Axes:
    return tuple(None if axis in dims or axis - ndim in dims else axis for axis in range(ndim))


@functools.cache
def broadcast(ndim: int, result_ndim: int) -> Axes:
    return tuple(range(result_ndim - ndim, result_ndim))


def ndim_of(value: object) -> int:
    return value.ndim if type(value) is Operand else 0


def dims_of(dim: Any, ndim: int) -> tuple[int, ...]:
    """One axis or several, counted from the front."""
    axes = dim if isinstance(dim, list | tuple) else (dim,)
    if not all(type(axis) is int and -ndim <= axis < ndim for axis in axes):
        raise NoRule
    return tuple(axis % ndim for axis in axes)


def with_numbers(operation: Operation, numbers: Sequence[Operand] = ()) -> Plan:
    """For a call that has tensors in place of integers: read them, and plan anew. By default, all after the first."""
    arguments = operation.args, operation.kwargs
    numbers = numbers or list(filter(is_number, operation.operands[1:]))
    if not numbers:
        raise NoRule

    def plan(call: OperatorCall) -> Any:
        args, kwargs = replace(
            arguments, Operand, lambda operand: int(call[operand]) if operand in numbers else call[operand]
        )
        return call.dispatch(call.function, *args, **kwargs)

    return plan


def with_whole_samples(operation: Operation) -> Plan | None:
    """For a call that uses ``batch[i]``: gather that batch for good, and plan anew.

    A sample stays on its device only while it is asked no more than its shape and the like.
    """
    samples = [operand for operand in operation.operands if operand.layout and operand.layout.partition.is_one_sample]
    if not samples or operation.rule.is_query:
        return None
    arguments = operation.args, operation.kwargs

    def plan(call: OperatorCall) -> Any:
        for sample in call[samples]:
            call.make_whole(sample)
        args, kwargs = call[arguments]
        return call.dispatch(call.function, *args, **kwargs)

    return plan


def is_number(value: object) -> bool:
    """Whether this is a tensor that serves as an integer."""
    return type(value) is Operand and not value.ndim and value.dtype in (torch.int64, torch.int32)
