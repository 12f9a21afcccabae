"""Fabric's ``strategy="dp"``: its forward, marked forward methods, and ``no_backward_sync``."""

import contextlib
import importlib
from types import ModuleType
from typing import Any

from dp_patch._common.arguments import Arguments
from dp_patch._integrations import lightning_devices
from dp_patch._patching import AnyFunction, Patches
from dp_patch._torch import DataParallel
from dp_patch._wrapper import forward, machine, methods, ways
from dp_patch._wrapper.no_sync import no_sync


def apply(package: ModuleType, patches: Patches) -> None:
    module = importlib.import_module(f"{package.__name__}.wrappers")._FabricModule
    lightning_devices.apply(importlib.import_module(f"{package.__name__}.connector")._Connector, patches)
    patches.wrap(package.Fabric, "no_backward_sync", _no_backward_sync)
    patches.wrap(module, "forward", _forward)
    if hasattr(module, "_redirection_through_forward"):  # from 2.0 on
        patches.wrap(module, "_redirection_through_forward", _redirect)


def _wrapper_of(module: Any) -> Any:
    """The ``DataParallel`` inside what ``fabric.setup`` has returned, if it has several devices."""
    inner = getattr(module, "_forward_module", None)
    inner = getattr(inner, "_orig_mod", inner)  # compiled
    return inner if isinstance(inner, DataParallel) and len(inner.device_ids) > 1 else None


def _forward(wrapped: AnyFunction, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    # One that the user has put around the model, under another strategy, is called as the user's.
    wrapper = _wrapper_of(module)
    if wrapper is not None and wrapper is not module._original_module:
        forward.drivers.setdefault(wrapper, _drive_forward)
    return wrapped(module, *args, **kwargs)


def _drive_forward(wrapper: Any, arguments: Arguments) -> Any:
    return forward.run_forward(wrapper, arguments, ways.of_step())


def _redirect(wrapped: AnyFunction, module: Any, /, method_name: str) -> Any:
    """Fabric swaps the source's ``forward`` for a closure over the source, which every replica would call."""
    wrapper = _wrapper_of(module)
    if wrapper is None or wrapper is module._original_module:
        return wrapped(module, method_name)

    def drive(wrapper: Any, arguments: Arguments) -> Any:
        forward.drivers[wrapper] = _drive_forward  # the method may call the model
        placement = machine.placement_for_method(wrapper)
        return methods.run_step(wrapper.module, arguments, placement, ways.of_step(), name=method_name)

    def call(*args: Any, **kwargs: Any) -> Any:
        forward.drivers[wrapper] = drive
        try:
            return module.forward(*args, **kwargs)  # for its precision and its checks
        finally:
            forward.drivers[wrapper] = _drive_forward

    return call


def _no_backward_sync(wrapped: AnyFunction, fabric: Any, /, module: Any, enabled: bool = True) -> Any:
    wrapper = _wrapper_of(module)
    if wrapper is None:
        return wrapped(fabric, module, enabled)
    return no_sync(wrapper) if enabled else contextlib.nullcontext()
