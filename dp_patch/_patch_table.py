"""Everything that is patched in torch."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from dp_patch import _cache, _call, _conversion, _no_sync, _scatter, _torch, _warnings, _workers
from dp_patch._flow import handles
from dp_patch._patching import Patches, without_our_wrapper
from dp_patch._replicas import parameter

# Class, attribute, replacement.
METHODS: tuple[tuple[type, str, Callable[..., Any]], ...] = (
    (nn.DataParallel, "forward", _call.forward),
    (nn.DataParallel, "replicate", _call.replicate_method),
    (nn.Module, _torch.APPLY, _conversion.apply),
    (nn.Parameter, "__new__", parameter.new_parameter),
    (RemovableHandle, "__init__", handles.create),
    (RemovableHandle, "remove", handles.remove),
)
# Submodule of torch.nn.parallel, function, replacement. Every module that has imported the function is patched too.
FUNCTIONS: tuple[tuple[str, str, Callable[..., Any]], ...] = (
    ("replicate", "replicate", _call.replicate),
    ("parallel_apply", "parallel_apply", _call.parallel_apply),
    ("scatter_gather", "scatter", _scatter.scatter),
    ("scatter_gather", "scatter_kwargs", _scatter.scatter_kwargs),
)

_patches = Patches()


def apply() -> None:
    try:
        for owner, name, replacement in METHODS:
            _patches.wrap(owner, name, replacement)
        if reader := _torch.thread_local_reader():
            _patches.wrap(*reader, _torch.read_thread_local)
        modules = [module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)]
        for submodule, name, replacement in FUNCTIONS:
            _patch_function(_torch.parallel_module(submodule), name, replacement, modules)
    except BaseException:
        _patches.undo()
        raise
    if not hasattr(nn.DataParallel, "no_sync"):
        nn.DataParallel.no_sync = _no_sync.no_sync  # type: ignore[attr-defined]  # it stays: Lightning caches that it exists
    _workers.start()


def undo() -> None:
    with _warnings.Postponed():
        try:
            _cache.release_all()
        finally:
            _patches.undo()
            _no_sync.disarm()
            _workers.stop()


def _patch_function(home: ModuleType, name: str, replacement: Callable[..., Any], modules: list[ModuleType]) -> None:
    in_torch = [
        module for module in (home, _torch.parallel_module("data_parallel"), nn.parallel) if name in vars(module)
    ]
    others = [module for module in modules if _namespace(module).get(name) is getattr(home, name)]
    bindings = {id(module): module for module in (*in_torch, *others)}.values()
    if all(_torch.is_stock(without_our_wrapper(getattr(module, name))) for module in bindings):
        for module in bindings:
            _patches.wrap(module, name, replacement)
    else:  # we do not call what we replace, so on top we would cut the other library off
        _patches.divert(home, name, replacement)


def _namespace(module: ModuleType) -> dict[str, Any]:
    """Without waking modules that load lazily."""
    return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]
