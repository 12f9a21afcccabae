"""Fabric's ``strategy="dp"``: marked forward methods, and ``no_backward_sync``."""

import contextlib
import importlib
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn

from dp_patch._integrations.common.shards import Arguments
from dp_patch._integrations.common.steps import Steps, delivering
from dp_patch._patching import Patches
from dp_patch._seams import deliver_gradients

Wrapped = Callable[..., Any]

_steps: weakref.WeakKeyDictionary[nn.Module, Steps] = weakref.WeakKeyDictionary()  # by DataParallel


def apply(package: ModuleType, patches: Patches) -> None:
    strategy = package.strategies.DataParallelStrategy
    module = importlib.import_module(f"{package.__name__}.wrappers")._FabricModule
    patches.wrap(package.Fabric, "no_backward_sync", _no_backward_sync)
    patches.wrap(strategy, "optimizer_step", _optimizer_step)
    if hasattr(package.Fabric, "clip_gradients"):  # from 2.0 on
        patches.wrap(package.Fabric, "clip_gradients", _after_delivery)
        patches.wrap(module, "_redirection_through_forward", _redirect)


def _wrapper_of(module: Any) -> "nn.DataParallel[Any] | None":
    """The ``DataParallel`` inside what ``fabric.setup`` has returned, if it has several devices."""
    inner = getattr(module, "_forward_module", None)
    inner = getattr(inner, "_orig_mod", inner)  # compiled
    return inner if isinstance(inner, nn.DataParallel) and len(inner.device_ids) > 1 else None


def _steps_of(wrapper: "nn.DataParallel[Any]") -> Steps:
    if wrapper not in _steps:
        _steps[wrapper] = Steps([torch.device(wrapper.src_device_obj.type, index) for index in wrapper.device_ids])
    return _steps[wrapper]


def _redirect(wrapped: Wrapped, module: Any, /, method_name: str) -> Any:
    """Fabric swaps the source's ``forward`` for a closure over the source, which would get every shard."""
    wrapper = _wrapper_of(module)
    if wrapper is None:
        return wrapped(module, method_name)

    def run(*args: Any, **kwargs: Any) -> Any:
        del wrapper.forward
        return _steps_of(wrapper).run(wrapper.module, method_name, Arguments(args, kwargs))

    def call(*args: Any, **kwargs: Any) -> Any:
        vars(wrapper)["forward"] = torch.compiler.disable(run)
        try:
            return module.forward(*args, **kwargs)  # for its precision and its checks
        finally:
            vars(wrapper).pop("forward", None)

    return call


def _no_backward_sync(wrapped: Wrapped, fabric: Any, /, module: Any, enabled: bool = True) -> Any:
    wrapper = _wrapper_of(module)
    if wrapper is None:
        return wrapped(fabric, module, enabled)
    return _holding(wrapper) if enabled else contextlib.nullcontext()


@contextlib.contextmanager
def _holding(wrapper: Any) -> Iterator[None]:
    with wrapper.no_sync(), _steps_of(wrapper).no_sync():
        yield


def _optimizer_step(wrapped: Wrapped, strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("closure"):
        kwargs["closure"] = delivering(kwargs["closure"], *_steps)
    return _after_delivery(wrapped, strategy, *args, **kwargs)


def _after_delivery(wrapped: Wrapped, /, *args: Any, **kwargs: Any) -> Any:
    for wrapper in list(_steps):
        deliver_gradients(wrapper)
    return wrapped(*args, **kwargs)
