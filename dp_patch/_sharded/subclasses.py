"""Batches of a tensor subclass, such as one that carries metadata. The subclass goes on seeing every operator.

Its ``__torch_function__`` runs first, as on one device. When that calls the operator, we run it on the parts. When it
then gives the result its class, the result becomes a :class:`Cover` that derives from that class.
"""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dp_patch import _sharded, _torch
from dp_patch._common.values import subclass_made_for
from dp_patch._sharded.operands import map_operands, with_originals
from dp_patch._sharded.plans import OperatorCall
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
    parts_of,
    put_over,
    uncovered,
    whole_of,
)


class _NeedsRealTensors(Exception):
    """A subclass has handed a stand-in to native code."""


def run_for_subclasses(call: OperatorCall, types: Any) -> Any:
    """Run an operator whose operands include a :class:`Cover`, or a tensor with its own ``__torch_function__``."""
    scope = call.scope
    classes = [kind for kind in dict.fromkeys(map(_shown_by, types)) if _sees_operators(kind)]
    rule = RULES.get(call.function)
    if not classes or call.function in HANDLERS or (rule and rule.is_query):
        return _run_stripped(call, uncovered)
    operands = call.operands()
    may_be_shared = has_stand_in(operands) or (rule and scope.splitter and (rule.is_costly or rule.is_random))
    is_in_weights = any(type(tensor) in classes and scope.is_weight(tensor) for tensor in operands)
    if may_be_shared and not is_in_weights and all(map(_cover_for, classes)) and scope.opaque.isdisjoint(classes):
        generator = scope.splitter and _torch.generator_of(scope.splitter.devices[0])
        state = generator and generator.get_state()
        try:
            return _ask(classes, call)
        except _NeedsRealTensors:  # start again, with the same draws
            _note_opaque(classes, call)
            if generator:
                generator.set_state(state)  # type: ignore[arg-type]
    return _sharded.dispatch.run_unknown(call)


def _ask(classes: list[Any], call: OperatorCall) -> Any:
    """Offer the operator to each class in turn, as torch does."""
    with _InsideSubclass(call.scope) as mode:
        for kind in classes:
            result = kind.__torch_function__(call.function, tuple(classes), *call.arguments)
            if result is not NotImplemented:
                break
    if not mode.has_run and result is not NotImplemented:
        _note_opaque(classes, call)
        call.scope.note_write([tensor for tensor in call.operands() if not is_stand_in(tensor)], by_unknown_code=True)
    return result


def _note_opaque(classes: list[Any], call: OperatorCall) -> None:
    """These have run an operator out of our sight. A class that has a spread instance does not do so with all."""
    if call.scope.splitter:  # which only an exact call remembers
        spread = [_shown_by(type(tensor)) for tensor in call.operands() if is_stand_in(tensor)]
        call.scope.opaque |= set(classes).difference(spread)


class _InsideSubclass(TorchFunctionMode):
    """Gets the operators that a subclass's ``__torch_function__`` calls."""

    has_run = False
    may_have_written = False

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = OperatorCall(func, args, kwargs or {}, self._scope)
        rule = RULES.get(func)
        computes = rule is not None and not rule.is_query
        self.has_run |= rule is None or computes
        self.may_have_written |= rule is None or bool(rule.writes)
        if _torch.subclasses_are_asked():
            return _sharded.dispatch.run_operator(func, types, args, call.kwargs, self._scope)
        # From here on the subclass has turned `__torch_function__` off, to have the operator itself run.
        if rule is None and func not in HANDLERS:
            return _run_stripped(call, uncovered, is_known=False)
        if computes:
            return _run_stripped(call, without_class)
        return _run_stripped(call, uncovered) if has_stand_in(call.operands()) else func(*args, **call.kwargs)


def _run_stripped(call: OperatorCall, strip: Callable[[Tensor], Tensor], *, is_known: bool = True) -> Any:
    """Run an operator on stripped operands. If it returns one of those, the caller gets what it gave."""
    given = call.operands()
    stripped = {id(tensor): strip(tensor) for tensor in given}
    args, kwargs = map_operands(lambda tensor: stripped[id(tensor)], call.arguments)
    if is_known:
        with _torch.asking_subclasses():  # plans call operators on spread tensors
            result = call.dispatch(call.function, *args, **kwargs)
    else:
        result = _sharded.dispatch.run_unknown(OperatorCall(call.function, args, kwargs, call.scope))
    return with_originals(result, {id(stripped[id(tensor)]): tensor for tensor in given})


def _shown_by(kind: type) -> Any:
    """The class that an instance of this one has to the program."""
    return getattr(kind, "_shown_class", Tensor) if issubclass(kind, StandIn) else kind


def _sees_operators(kind: type) -> bool:
    return kind is not Tensor and _torch.overrides_torch_function(kind)


def _class_of(tensor: Tensor) -> Any:
    """The subclass that it is or passes for, if a spread tensor can pass for that too. Otherwise None."""
    kind = _shown_by(type(tensor))
    return kind if _sees_operators(kind) and _cover_for(kind) else None


def without_class(tensor: Tensor) -> Tensor:
    """The same tensor, as rules and plans can take it."""
    return tensor.as_subclass(Tensor) if _class_of(tensor) and not is_stand_in(tensor) else uncovered(tensor)  # type: ignore[no-any-return]


def with_class_of(model: Tensor, tensor: Tensor) -> Tensor:
    """A plain or spread tensor, with the class and the attributes of ``model`` if that is of a subclass."""
    if (kind := _class_of(model)) is None:
        return tensor
    result = _covered(tensor, kind) if parts_of(tensor) else whole_of(tensor).as_subclass(kind)
    vars(result).update(vars(model))
    return result  # type: ignore[no-any-return]


def _covered(tensor: Any, kind: type) -> Any:
    cover = blank_cover(_cover_for(kind), tensor)
    put_over(cover, tensor)
    return cover


def refuse_native_code() -> None:
    """If a subclass has led a stand-in here, start its operator again with whole tensors, unless it is too late."""
    mode = _torch.function_mode_of(_InsideSubclass)
    if mode and not mode.may_have_written:
        raise _NeedsRealTensors


def converted(tensor: StandIn, kind: Any) -> Any:
    """``tensor.as_subclass(kind)``. It stays spread only for a subclass's ``__torch_function__``."""
    beneath = uncovered(tensor)
    if parts_of(beneath) and _torch.function_mode_of(_InsideSubclass):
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
