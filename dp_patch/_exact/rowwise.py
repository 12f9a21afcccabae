"""Declaring that a function or a module treats rows independently, and catching its calls."""

import copy
import functools
import inspect
import operator
import sys
import types
import weakref
from typing import Any

import torch
from torch import nn

from dp_patch import _torch
from dp_patch._common.arguments import Arguments
from dp_patch._common.marks import is_marked_rowwise, mark_rowwise
from dp_patch._exact.on_rows import call_on_rows
from dp_patch._exact.scope import current_scope
from dp_patch._patching import Patches
from dp_patch._python import Decorated
from dp_patch._sharded.operands import Function
from dp_patch._sharded.scope import OUTSIDE
from dp_patch._sharded.tensor import live

declared_classes: "weakref.WeakSet[type]" = weakref.WeakSet()
_watched: "weakref.WeakSet[type]" = weakref.WeakSet()  # the classes of module that are declared, or have such instances
_in_force: list[Patches] = []  # while an exact call runs


def rowwise(function: Decorated) -> Decorated:
    """Declare that a function or module treats the rows of its tensors independently. It also serves as a decorator.

    An exact call then runs it on each device's part, instead of gathering the batch for it. Elsewhere nothing changes.
    Rows lie along the first axis, or along the wrapper's ``dim``. Each tensor argument with that many rows is split,
    except for the model's parameters and buffers. The others go whole to every device.

    A module or its class is declared in place, and each part then meets its own device's weights. That survives
    ``deepcopy``, and leaves no trace in pickles. What was compiled stays compiled.

    Args:
        function: a callable, a module, or a subclass of ``torch.nn.Module`` or ``torch.autograd.Function``.

    Raises:
        TypeError: for anything else, and for a TorchScript module.

    Example:
        >>> fused_gelu = dp_patch.rowwise(my_kernels.fused_gelu)
        >>> dp_patch.rowwise(net.mixer)
    """
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        declared_classes.add(function)
        return function
    if issubclass(function if isinstance(function, type) else type(function), nn.Module):
        _declare_module(_torch.model_in(function))
        return function
    if not callable(function):
        raise TypeError(
            f"dp_patch.rowwise() takes a function, a module or an autograd.Function, not a {type(function).__name__}."
        )
    return functools.update_wrapper(_Rowwise(_call, function), function, updated=())  # type: ignore[return-value]


class _Rowwise(functools.partial[Any]):
    """A declared function. It is pickled as the function that it stands for.

    It is a partial, so that replicas follow a method inside it.
    """

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self.args[0], types.FunctionType)
        return types.MethodType(self, instance) if binds else self

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        module: Any = sys.modules.get(self.__module__)
        if name and functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module) is self:
            return name  # as a decorator, it has taken the function's name
        return operator.getitem, (self.args, 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return rowwise(copy.deepcopy(self.args[0], memo))

    def __prepare_scriptable__(self) -> Any:
        return self.args[0]


def _call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if _torch.is_compiling() or (not live and current_scope() is OUTSIDE):
        return function(*args, **kwargs)
    name = getattr(function, "__name__", type(function).__name__)
    module = None
    if type(function) is types.FunctionType and _torch.is_compiled(function):  # a method needs its weights in place
        if isinstance(owner := getattr(inspect.unwrap(function), "__self__", None), nn.Module):
            module = owner
        elif args and isinstance(args[0], nn.Module):
            module = args[0]
            function = types.MethodType(function, module)
            args = args[1:]
    return call_on_rows(function, name, Arguments(args, kwargs), module)


def _declare_module(target: Any) -> None:
    kind = target if isinstance(target, type) else type(target)
    if _torch.is_scripted(kind):
        raise TypeError(
            "dp_patch.rowwise() cannot give a TorchScript module each device's weights. Declare and use the module "
            "that it was made from."
        )
    if target is kind:
        declared_classes.add(kind)
    else:
        mark_rowwise(target)
    if kind not in _watched:
        _watched.add(kind)
        for patches in _in_force:
            _watch(kind, patches)


def watch_modules(patches: Patches) -> None:
    """Catch the calls of declared modules, until these patches are undone at the end of the exact call."""
    patches.on_undo(_in_force.clear)
    _in_force.append(patches)
    for kind in sorted(_watched, key=lambda kind: len(kind.__mro__)):  # so that each inherits its bases' patches
        _watch(kind, patches)


def _watch(kind: type, patches: Patches) -> None:
    """A subclass's own ``forward`` is not the declared one, and so stays as it is."""
    stock_forward = inspect.getattr_static(kind, "forward")
    stock_call = inspect.getattr_static(kind, "__call__")

    @functools.wraps(stock_forward)
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        method = stock_forward.__get__(module, type(module)) if hasattr(stock_forward, "__get__") else stock_forward
        if not _torch.is_compiling() and (kind in declared_classes or is_marked_rowwise(module)):
            return _run_module(module, method, *args, **kwargs)
        return method(*args, **kwargs)

    @functools.wraps(stock_call)
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Catch the calls that do not go through the class's ``forward``."""
        if not _torch.is_compiling() and current_scope() is not OUTSIDE:
            is_marked = is_marked_rowwise(module)
            compiled = _torch.compiled_call_of(module)
            if compiled and (is_marked or (kind in declared_classes and type(module).forward is forward)):
                return _run_module(module, compiled, *args, **kwargs)
            if is_marked and "forward" in vars(module):
                return _call_with_own_forward(module, stock_call, *args, **kwargs)
        return stock_call(module, *args, **kwargs)

    patches.set(kind, "forward", forward)
    patches.set(kind, "__call__", call)


def _call_with_own_forward(module: nn.Module, call: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call an instance that has a ``forward`` of its own, as a compiled one has. Its hooks get the whole batch."""
    attributes = vars(module)
    own = attributes["forward"]
    caught = functools.partial(_run_module, module, own)
    if getattr(own, "func", None) is not _run_module:  # or another thread is here too
        attributes["forward"] = caught
    try:
        return call(module, *args, **kwargs)
    finally:
        if attributes.get("forward") is caught:
            attributes["forward"] = own


def _run_module(module: nn.Module, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
    if current_scope() is OUTSIDE:
        return forward(*args, **kwargs)
    return call_on_rows(forward, type(module).__name__, Arguments(args, kwargs), module)
