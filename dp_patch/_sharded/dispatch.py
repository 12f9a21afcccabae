"""Running an operator that may have spread operands: by its rule if that applies, and otherwise on whole tensors.

There are three levels of knowledge, and each is exact. A rule runs on the parts. An operator whose rule does not
apply reads gathered copies. An unknown one might edit or keep whatever it gets, so its operands become whole for good.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._sharded import native
from dp_patch._sharded.operation import NoRule, Operation, Rule
from dp_patch._sharded.parts import Parts, note_edits
from dp_patch._sharded.scope import OUTSIDE, Scope
from dp_patch._sharded.table import HANDLERS, RULES
from dp_patch._sharded.tensor import Sharded, map_operands, operands_in, parts_of

_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}
_ORDINARY = frozenset({Sharded, Tensor, nn.Parameter})


def run(function: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any], scope: Scope = OUTSIDE) -> Any:
    if _torch.APPLY_IS_NATIVE and _torch.is_in_unseen_function():
        native.guard_gradients(operands_in((args, kwargs)), native.UNSEEN_FUNCTION)
        return run_unknown(function, args, kwargs, scope)
    rule = RULES.get(function)
    if rule is None:
        handler = HANDLERS.get(function)
        return handler(scope, *args, **kwargs) if handler else run_unknown(function, args, kwargs, scope)
    if kwargs and not kwargs.keys() <= rule.positions.keys():
        kwargs = _in_known_words(kwargs, rule)
        if not kwargs.keys() <= rule.positions.keys():
            return run_unknown(function, args, kwargs, scope)
    spread: list[Parts] = []
    if _collect(args, spread) or (kwargs and _collect(kwargs.values(), spread)):
        plain_args, plain_kwargs = map_operands(_plain_if_whole, (args, kwargs))
        return _as_given(run(function, types, plain_args, plain_kwargs, scope), args)
    if not (spread or rule.is_costly or rule.writes):
        return function(*args, **kwargs)
    if _torch.is_transforming():
        scope.note_transform()
        return run_unknown(function, args, kwargs, scope)
    if not _ORDINARY.issuperset(types) and any(_torch.overrides_torch_function(k) for k in types if k is not Sharded):
        return run_unknown(function, args, kwargs, scope)

    operation = Operation(function, rule, args, kwargs, scope)
    written = operation.written() if rule.writes else ()
    outside_graph = [parts for parts in spread if not parts.is_in_graph]
    result = _run_known(operation, args, kwargs, written, by_rule=bool(spread) or rule.is_costly)
    if written:
        _note_write(operation, written)
    elif outside_graph and not _needs_gradient(result):
        for parts in outside_graph:
            parts.is_in_graph = False
    if operation.terms:
        first = result[0] if isinstance(result, tuple) else result
        scope.note_work(operation.terms * first.numel(), operation.partition)
    return result


def _run_known(
    operation: Operation, args: Sequence[Any], kwargs: dict[str, Any], written: Sequence[Any], by_rule: bool
) -> Any:
    function, scope, is_view = operation.function, operation.scope, operation.rule.is_view
    if not by_rule:
        return function(*args, **kwargs)
    first = operation.get(0)
    try:
        return operation.rule.apply(operation)
    except NoRule as refusal:
        is_view &= not refusal.copies
    except (RuntimeError, IndexError, TypeError, ValueError, AttributeError, AssertionError) as error:
        # Whole tensors give one device's result, or its error with the shapes that the user knows.
        if operation.has_started or isinstance(error, torch.cuda.OutOfMemoryError):
            raise
    operation.partition = None
    for tensor in operands_in([*written, first if is_view else None]):
        make_whole(tensor, function, scope)
    copies: dict[int, Tensor] = {}

    def readable(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = operation.gathered(_plain_if_whole(tensor))
        return copies[id(tensor)]

    plain_args, plain_kwargs = map_operands(readable, (args, kwargs))
    return _as_given(function(*plain_args, **plain_kwargs), args)


def _note_write(operation: Operation, written: Sequence[Any]) -> None:
    tensors = [_plain_if_whole(tensor) for tensor in operands_in(written)]
    plain = [tensor for tensor in tensors if type(tensor) is not Sharded]
    operation.scope.note_write(plain)
    note_edits(plain)
    parts = parts_of(operation.target)
    if parts and torch.is_grad_enabled() and parts.requires_grad:
        parts.is_in_graph = False  # its history starts anew, and earlier uses lead to the old one


def _needs_gradient(result: Any) -> bool:
    if type(result) is Sharded:
        return result._parts.requires_grad
    return (
        any(map(_needs_gradient, result))
        if isinstance(result, list | tuple)
        else getattr(result, "requires_grad", False)
    )


def run_unknown(function: Any, args: Sequence[Any], kwargs: dict[str, Any], scope: Scope) -> Any:
    plain_args, plain_kwargs = map_operands(lambda tensor: make_whole(tensor, function, scope), (args, kwargs))
    try:
        return _as_given(function(*plain_args, **plain_kwargs), (args, kwargs))
    finally:
        scope.note_write(operands_in((plain_args, plain_kwargs)))


def make_whole(tensor: Any, operator: object, scope: Scope) -> Any:
    """Like ``whole_of``, and on the record."""
    if type(tensor) is not Sharded:
        return tensor
    if nbytes := tensor._parts.make_whole():
        scope.note_gather(operator, nbytes)
    return tensor._parts.whole


def _in_known_words(kwargs: dict[str, Any], rule: Rule) -> dict[str, Any]:
    def known(name: str) -> str:
        synonym = _SYNONYMS.get(name, name)
        return synonym if name not in rule.positions and synonym in rule.positions and synonym not in kwargs else name

    return {known(name): value for name, value in kwargs.items() if name != "out" or value is not None}


def _collect(values: Any, spread: list[Parts]) -> bool:
    """Add the parts of the spread operands to the list. True as soon as one is found that has become whole."""
    for value in values:
        if type(value) is Sharded:
            if value._parts.whole is not None:
                return True
            spread.append(value._parts)
        elif isinstance(value, list | tuple) and _collect(value, spread):
            return True
    return False


def _plain_if_whole(tensor: Tensor) -> Tensor:
    whole = tensor._parts.whole if type(tensor) is Sharded else None
    return tensor if whole is None else whole


def _as_given(result: Any, arguments: Any) -> Any:
    """An operator that returns an operand must return the object that the caller holds."""
    given = {id(own._parts.whole): own for own in operands_in(arguments) if type(own) is Sharded and not parts_of(own)}
    if not given or (isinstance(result, tuple) and not any(id(own) in given for own in operands_in(result))):
        return result
    restored = map_operands(lambda tensor: given.get(id(tensor), tensor), result)
    return type(result)(restored) if isinstance(result, tuple) else restored


Sharded.run_function = staticmethod(run)
Sharded.run_native = staticmethod(native.run)
