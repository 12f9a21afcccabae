"""The model's attributes, methods and items, through its wrapper."""

import functools
import inspect
import weakref
from collections.abc import MutableMapping
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from dp_patch import _python, _torch
from dp_patch._common.arguments import Arguments
from dp_patch._common.values import MISSING
from dp_patch._patching import AnyFunction
from dp_patch._wrapper import machine, methods, ways

_OF_CONTAINERS = ("__len__", "__getitem__", "__setitem__", "__delitem__")
_FOR_OWN_NAMES = ("named_modules", "apply", "add_module", "register_buffer", "register_parameter")

# Note [A wrapper's alias]
# A walk through the modules comes to the wrapper and then to the model. If it asks each for a name, the wrapper must
# not answer for the model, or a penalty is added twice. So a walk gets an alias: an instance of the wrapper's class
# that shares its `__dict__`, equals it and hashes like it, and has only the wrapper's own names. Hiding the names
# while the walk is at the wrapper would not do, since a walk may first be made into a list.
# Code of ours that goes by identity walks with `Model.of`, which finds the wrapper itself.
_alias_hashes: dict[int, int] = {}  # by the id of each alias that is alive
# For each wrapper: the functions that run its model's methods as exact calls, by the method's function.
_exact_functions: weakref.WeakKeyDictionary[nn.Module, tuple[MutableMapping[Any, Any], ...]] = (
    weakref.WeakKeyDictionary()
)


def get_attribute(wrapper: Any, name: str) -> Any:
    try:
        return nn.Module.__getattr__(wrapper, name)
    except AttributeError:
        model = _model_behind(wrapper, name)
        if model is None or (value := getattr(model, name, MISSING)) is MISSING:
            raise
    is_method = type(value) is MethodType and isinstance(value.__self__, nn.Module)
    return _on_every_device(wrapper, value) if is_method else value


def set_attribute(wrapper: Any, name: str, value: Any) -> None:
    model = _owner_of(wrapper, name)
    if model is None or _is_read_only(model, name):
        nn.Module.__setattr__(wrapper, name, value)
    elif not _is_its_method_already(model, name, value):
        setattr(model, name, value)


def delete_attribute(wrapper: Any, name: str) -> None:
    model = _owner_of(wrapper, name)
    if model is None:
        nn.Module.__delattr__(wrapper, name)
    else:
        delattr(model, name)


def list_attributes(wrapper: Any) -> list[str]:
    names = {name for name in nn.Module.__dir__(wrapper) if name not in _OF_CONTAINERS or hasattr(wrapper, name)}
    if (model := _model_of(wrapper)) is not None:
        shown = (name for name in dir(model) if _model_behind(wrapper, name) is not None)
        # The tracer would compile such a method as the wrapper's own.
        names.update(name for name in shown if not _torch.is_exported_method(type(model), name))
    return sorted(names)


class _NoContainerError(TypeError, AttributeError):
    """``len()`` and indexing must raise the first, as in stock, and ``hasattr`` goes by the second."""


class _ContainerMethod:
    """A special method that a wrapper has only if its model does. Python looks for those on the type."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        if wrapper is None:
            return self
        if (inherited := getattr(super(_torch.DataParallel, wrapper), self._name, None)) is not None:
            return inherited  # from a later base of a subclass
        model = _model_of(wrapper)
        if hasattr(type(model), self._name) and (method := getattr(model, self._name, None)) is not None:
            return method
        raise _NoContainerError(f"{type(wrapper).__name__} has no {self._name}, since its model has none")


def _is_true(wrapper: Any) -> bool:
    """Without this, ``if model:`` would ask for the length."""
    inherited = getattr(super(_torch.DataParallel, wrapper), "__bool__", None)
    return True if inherited is None else bool(inherited())


def _alias_of(wrapper: Any) -> Any:
    """See Note [A wrapper's alias]."""
    alias = object.__new__(type(wrapper))
    object.__setattr__(alias, "__dict__", vars(wrapper))
    _alias_hashes[id(alias)] = _hash(wrapper)
    weakref.finalize(alias, _alias_hashes.pop, id(alias)).atexit = False
    return alias


def _is_equal(wrapper: Any, other: object) -> Any:
    if isinstance(other, _torch.DataParallel) and vars(other) is vars(wrapper):
        return True
    return super(_torch.DataParallel, wrapper).__eq__(other)


def _hash(wrapper: Any) -> int:
    if id(wrapper) in _alias_hashes:
        return _alias_hashes[id(wrapper)]
    return int(super(_torch.DataParallel, wrapper).__hash__())


def _through_alias(name: str) -> AnyFunction:
    """Make a ``Module`` method that sees only the wrapper's own names. See Note [A wrapper's alias].

    Those that register a name need it too, or they would refuse one of the model's as taken.
    """

    @functools.wraps(getattr(nn.Module, name))
    def method(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        alias = wrapper if _torch.is_compiling() else _alias_of(wrapper)  # the compiler could not make one
        result = getattr(super(_torch.DataParallel, alias), name)(*args, **kwargs)
        return wrapper if result is alias else result

    return method


def _model_behind(wrapper: Any, name: str) -> Any:
    """The model, unless the name is one that it must not answer for the wrapper."""
    if (name.startswith("__") and name.endswith("__")) or name.startswith(_torch.OWN_MARKS):
        return None
    # A property of a subclass gets here if it raises an AttributeError.
    return None if hasattr(type(wrapper), name) else _model_of(wrapper)


def _model_of(wrapper: Any) -> Any:
    """The model, or None for an alias and for a wrapper that has none yet."""
    return None if id(wrapper) in _alias_hashes else vars(wrapper).get(_torch.CHILDREN, {}).get("module")


def _owner_of(wrapper: Any, name: str) -> Any:
    """The model, if a write to this name is meant for it."""
    model = _model_behind(wrapper, name)
    attributes = vars(wrapper)
    if model is None or name in attributes or _torch.IS_REPLICA in attributes:
        return None
    is_registered = any(name in attributes[table] for table in _torch.REGISTRIES)
    is_the_models = inspect.getattr_static(model, name, MISSING) is not MISSING or hasattr(model, name)
    return model if is_the_models and not is_registered and not _is_assigning_itself(wrapper) else None


def _is_assigning_itself(wrapper: Any) -> bool:
    """Whether the write comes from one of its own methods, such as ``__init__``. So a subclass comes by its names.

    Only the caller's frame tells ``setattr(self, name, value)`` there from the same write outside. The alternative is
    to wrap every method of the user's class.
    """
    frames = (frame for frame in _python.callers() if frame.f_globals is not globals())
    frame = next((frame for frame in frames if frame.f_code.co_name not in ("__setattr__", "__delattr__")), None)
    if frame is None or _python.first_argument(frame) is not wrapper:
        return False
    # Its name does not tell, since a script's `train(model)` is no method. A decorator may hide one from the class.
    members = (member for kind in type(wrapper).__mro__ for member in vars(kind).values())
    functions = filter(inspect.isfunction, (own.fset if type(own) is property else own for own in members))
    codes = (getattr(inspect.unwrap(function), "__code__", None) for function in functions)
    return frame.f_code.co_varnames[0] == "self" or frame.f_code in codes


def _is_its_method_already(model: nn.Module, name: str, value: Any) -> bool:
    """Whether this assignment changes nothing, as ``dp.generate = dp.module.generate`` in a program for stock."""
    return type(value) is MethodType and name not in vars(model) and value == getattr(model, name)


def _is_read_only(model: nn.Module, name: str) -> bool:
    """Whether it is a property without a setter, such as ``device``, which programs for stock put on the wrapper."""
    attribute = inspect.getattr_static(type(model), name, None)
    return isinstance(attribute, property) and attribute.fset is None


def _on_every_device(wrapper: Any, method: MethodType) -> Any:
    """The model's method as an exact call, where the wrapper and the mode allow that."""
    if len(wrapper.device_ids) < 2 or ways.of_step(is_for_shards=ways.has_own_steps(wrapper)) != "exact":
        return method

    # Bound to the module, so that a copy of it takes that module's copy, and a pickle needs nothing of ours.
    function = method.__func__
    # A closure may lead back to the wrapper, which the table must not keep alive.
    is_closure = type(function) is not FunctionType or not set(function.__code__.co_freevars) <= {"__class__"}
    functions = _exact_functions.setdefault(wrapper, ({}, weakref.WeakValueDictionary()))[is_closure]
    call = functions.get(function) or functions.setdefault(function, _as_exact_call(function, wrapper))
    return MethodType(call, method.__self__)


def _as_exact_call(function: AnyFunction, wrapper: Any) -> AnyFunction:
    reference = weakref.ref(wrapper)
    listed = machine.listed_placement(wrapper)._replace(no_sync=False)

    @functools.wraps(function)
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        method = MethodType(function, module)
        alive = reference()
        if not ways.steps_are_exact():  # any more
            return method(*args, **kwargs)
        placement = listed
        if alive is not None and (alive.module is module or id(module) in _torch.modules_by_id(alive.module)):
            module = alive.module
            placement = machine.listed_placement(alive)
        return methods.call_exactly(
            module, method, Arguments(args, kwargs), machine.fitted_for_method(placement, module)
        )

    return call


METHODS = {
    "__getattr__": get_attribute,
    "__setattr__": set_attribute,
    "__delattr__": delete_attribute,
    "__dir__": list_attributes,
    # No `__iter__`: programs tell a model from a list of models by that. A loop falls back on `__getitem__`.
    **{name: _ContainerMethod(name) for name in _OF_CONTAINERS},
    "__bool__": _is_true,
    "__eq__": _is_equal,
    "__hash__": _hash,
    **{name: _through_alias(name) for name in _FOR_OWN_NAMES},
}
