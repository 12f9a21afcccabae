"""Batches of a tensor subclass, such as one that carries metadata. The subclass goes on seeing every operator.

Its ``__torch_function__`` runs first, as on one device. When that calls the operator, we run it on the parts. When it
then gives the result its class, the result becomes a :class:`Cover` that derives from that class.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dp_patch import _sharded, _torch
from dp_patch._common.values import subclass_made_for
from dp_patch._sharded.scope import Scope
from dp_patch._sharded.table import HANDLERS, RULES
from dp_patch._sharded.tensor import (
    Cover,
    PassesForShownClass,
    StandIn,
    attributes_of,
    blank_cover,
    has_stand_in,
    is_stand_in,
    map_operands,
    operands_in,
    parts_of,
    put_over,
    uncovered,
    whole_of,
    with_originals,
)


class _Opaque(Exception):
    """A subclass needs a real tensor."""


def run(function: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any], scope: Scope) -> Any:
    """Run an operator whose operands include a :class:`Cover`, or a tensor with its own ``__torch_function__``."""
    shown = dict.fromkeys(
        getattr(kind, "_shown_class", Tensor) if issubclass(kind, StandIn) else kind for kind in types
    )
    classes = [kind for kind in shown if kind is not Tensor and _torch.overrides_torch_function(kind)]
    rule = RULES.get(function)
    if not classes or function in HANDLERS or (rule and rule.is_query):
        return _run_stripped(_dispatch, uncovered, function, (args, kwargs), scope)
    operands = operands_in((args, kwargs))
    may_be_shared = has_stand_in(operands) or (rule and scope.splitter and (rule.is_costly or rule.is_random))
    is_in_weights = any(type(tensor) in classes and scope.is_weight(tensor) for tensor in operands)
    if may_be_shared and not is_in_weights and all(_cover_for(kind) and kind not in scope.opaque for kind in classes):
        generator = scope.splitter and _torch.generator_of(scope.splitter.devices[0])
        state = generator and generator.get_state()
        try:
            return _ask(classes, function, args, kwargs, scope)
        except _Opaque:
            _note_opaque(classes, operands, scope)
            if generator:
                generator.set_state(state)  # type: ignore[arg-type]
    return _sharded.dispatch.run_unknown(function, args, kwargs, scope)


def _ask(classes: list[Any], function: Any, args: Sequence[Any], kwargs: dict[str, Any], scope: Scope) -> Any:
    """Offer the operator to each class in turn, as torch does."""
    with _Beneath(scope) as mode:
        answers = (kind.__torch_function__(function, tuple(classes), args, kwargs) for kind in classes)
        result = next((answer for answer in answers if answer is not NotImplemented), NotImplemented)
    if not mode.has_run and result is not NotImplemented:
        operands = operands_in((args, kwargs))
        _note_opaque(classes, operands, scope)
        scope.note_unknown([tensor for tensor in operands if not is_stand_in(tensor)])
    return result


def _note_opaque(classes: list[Any], operands: Sequence[Tensor], scope: Scope) -> None:
    """These have run an operator out of our sight. A class that has a spread instance does not do so with all."""
    spread = {getattr(type(tensor), "_shown_class", None) for tensor in operands}
    scope.note_opaque(set(classes) - spread)


class _Beneath(TorchFunctionMode):
    """Gets the operators that a subclass's ``__torch_function__`` calls."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self._scope, self.has_run, self.may_have_written = scope, False, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rule, kwargs = RULES.get(func), kwargs or {}
        computes = rule is not None and not rule.is_query
        self.has_run |= rule is None or computes
        self.may_have_written |= rule is None or bool(rule.writes)
        if _torch.subclasses_are_asked():
            return _sharded.dispatch.run(func, types, args, kwargs, self._scope)
        if rule is None and func not in HANDLERS:
            return _run_stripped(_sharded.dispatch.run_unknown, uncovered, func, (args, kwargs), self._scope)
        if not (computes or has_stand_in(operands_in((args, kwargs)))):
            return func(*args, **kwargs)
        return _run_stripped(_dispatch, without_class if computes else uncovered, func, (args, kwargs), self._scope)


def _run_stripped(
    run: Callable[..., Any], strip: Callable[[Tensor], Tensor], function: Any, arguments: Any, scope: Scope
) -> Any:
    """Run an operator on stripped operands. If it returns one of those, the caller gets what it gave."""
    given = {id(tensor): tensor for tensor in operands_in(arguments)}
    stripped = {key: strip(tensor) for key, tensor in given.items()}
    result = run(function, *map_operands(lambda tensor: stripped[id(tensor)], arguments), scope)
    return with_originals(result, {id(stripped[key]): tensor for key, tensor in given.items()})


def _dispatch(function: Any, args: Any, kwargs: Any, scope: Scope) -> Any:
    with _torch.asking_subclasses():  # plans call operators on spread tensors
        return _sharded.dispatch.run(function, (), args, kwargs, scope)


def class_of(tensor: Tensor) -> Any:
    """The subclass that it is or passes for, if a spread tensor can pass for that too. Otherwise None."""
    kind = getattr(type(tensor), "_shown_class", type(tensor))
    return kind if kind is not Tensor and _torch.overrides_torch_function(kind) and _cover_for(kind) else None


def without_class(tensor: Tensor) -> Tensor:
    """The same tensor, as rules and plans can take it."""
    return tensor.as_subclass(Tensor) if class_of(tensor) and not is_stand_in(tensor) else uncovered(tensor)  # type: ignore[no-any-return]


def dressed_like(model: Tensor, tensor: Tensor) -> Tensor:
    """A plain or spread tensor, with the class and the attributes of ``model`` if that is of a subclass."""
    if (kind := class_of(model)) is None:
        return tensor
    dressed = _covered(tensor, kind) if parts_of(tensor) else whole_of(tensor).as_subclass(kind)
    vars(dressed).update(vars(model))
    return dressed  # type: ignore[no-any-return]


def _covered(tensor: Any, kind: type) -> Any:
    put_over(cover := blank_cover(_cover_for(kind), tensor), tensor)
    return cover


def _mode() -> _Beneath | None:
    return next((mode for mode in _torch.function_modes() if type(mode) is _Beneath), None)


def refuse_native_code() -> None:
    """If a subclass has led a stand-in here, start its operator again with whole tensors, unless it is too late."""
    if (mode := _mode()) and not mode.may_have_written:
        raise _Opaque


def converted(tensor: StandIn, kind: Any) -> Any:
    """``tensor.as_subclass(kind)``. It stays spread only for a subclass's ``__torch_function__``."""
    beneath = uncovered(tensor)
    if parts_of(beneath) and _mode():
        if kind is Tensor:
            return beneath
        if _cover_for(kind):
            return _covered(beneath, kind)
    return whole_of(beneath).as_subclass(getattr(kind, "_shown_class", kind))


def _cover_for(kind: Any) -> Any:
    """The class of a spread tensor that is to pass for one of this class. None if there can be none."""
    if issubclass(kind, StandIn):
        return kind if hasattr(kind, "_shown_class") else None
    if made := subclass_made_for(kind, "_shown_class"):
        return made
    is_fit = issubclass(kind, Tensor) and not issubclass(kind, nn.Parameter) and not _torch.has_own_dispatch(kind)
    if not (is_fit and inspect.ismethod(kind.__torch_function__)):
        return None

    def in_own_class(cover: Cover, whole: Tensor) -> Tensor:
        with _torch.natively(), _torch.keeping_history():
            real = whole.as_subclass(kind)
        vars(real).update(attributes_of(cover))
        return real  # type: ignore[no-any-return]

    # The subclass comes first, so that its methods win. These must stay ours.
    ours = ("__torch_function__", "__deepcopy__", "__reduce_ex__", "as_subclass")
    namespace = {name: vars(StandIn)[name] for name in ours} | {
        "__slots__": ("_sharded_beneath",),  # some subclasses copy their whole `__dict__` to an operator's result
        "__module__": __name__,
        "__new__": lambda _, *args, **kwargs: kind(*map(whole_of, args), **kwargs),
        "_shown_class": kind,
        "_in_own_class": in_own_class,
    }
    try:
        metaclass = type("Metaclass", (PassesForShownClass, type(kind)), {})
        return metaclass(kind.__name__, (kind, Cover), namespace)
    except TypeError:  # it cannot be derived from
        return None
