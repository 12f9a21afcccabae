"""Fabric's ``strategy="dp"``: its forward, marked forward methods, and ``no_backward_sync``."""

import contextlib
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn

from dp_patch._integrations import core
from dp_patch._integrations.steps import call_on_replicas
from dp_patch._patching import Patches

Wrapped = Callable[..., Any]


def apply(package: ModuleType, patches: Patches) -> None:
    module = importlib.import_module(f"{package.__name__}.wrappers")._FabricModule
    patches.wrap(package.Fabric, "no_backward_sync", _no_backward_sync)
    patches.wrap(module, "forward", _forward)
    if hasattr(module, "_redirection_through_forward"):  # from 2.0 on
        patches.wrap(module, "_redirection_through_forward", _redirect)


def _wrapper_of(module: Any) -> Any:
    """The ``DataParallel`` inside what ``fabric.setup`` has returned, if it has several devices."""
    inner = getattr(module, "_forward_module", None)
    inner = getattr(inner, "_orig_mod", inner)  # compiled
    return inner if isinstance(inner, core.DataParallel) and len(inner.device_ids) > 1 else None


def _forward(wrapped: Wrapped, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    # One that the user has put around the model, under another strategy, is called as the user's.
    if (wrapper := _wrapper_of(module)) is not None and wrapper is not module._original_module:
        core.drivers.setdefault(wrapper, _drive_forward)
    return wrapped(module, *args, **kwargs)


def _drive_forward(wrapper: Any, args: Any, kwargs: Any) -> Any:
    return core.run_forward(wrapper, args, kwargs, exactly=core.steps_are_exact())


def _redirect(wrapped: Wrapped, module: Any, /, method_name: str) -> Any:
    """Fabric swaps the source's ``forward`` for a closure over the source, which every replica would call."""
    wrapper = _wrapper_of(module)
    if wrapper is None or wrapper is module._original_module:
        return wrapped(module, method_name)

    def method(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(model, method_name)(*args, **kwargs)

    def drive(wrapper: Any, args: Any, kwargs: Any) -> Any:
        core.drivers[wrapper] = _drive_forward  # the method may call the model
        model, ids, holding = wrapper.module, wrapper.device_ids, core.is_inside_no_sync(wrapper)
        if core.steps_are_exact():
            return core.call_method(model, getattr(model, method_name), args, kwargs, ids, no_sync=holding)
        return call_on_replicas(model, method, args, kwargs, ids, holding)

    def call(*args: Any, **kwargs: Any) -> Any:
        core.drivers[wrapper] = drive
        try:
            return module.forward(*args, **kwargs)  # for its precision and its checks
        finally:
            core.drivers[wrapper] = _drive_forward

    return call


def _no_backward_sync(wrapped: Wrapped, fabric: Any, /, module: Any, enabled: bool = True) -> Any:
    wrapper = _wrapper_of(module)
    if wrapper is None:
        return wrapped(fabric, module, enabled)
    return core.no_sync(wrapper) if enabled else contextlib.nullcontext()
