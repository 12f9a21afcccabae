"""Everything that is patched in torch."""

import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch import nn
from torch.utils.hooks import RemovableHandle

from dp_patch import _torch
from dp_patch._common import warnings
from dp_patch._exact import backward, checkpoints, encoders, entries, functions
from dp_patch._exact.scope import current_mode
from dp_patch._patching import Patches, without_our_wrapper
from dp_patch._replicas import by_steps, gather, parameter, pool
from dp_patch._replicas.run import workers
from dp_patch._replicas.running import current_replica
from dp_patch._replicas.state.materialize import join_stored_shards
from dp_patch._replicas.write_back import handles
from dp_patch._sharded import native
from dp_patch._wrapper import attributes, conversion, forward, no_sync
from dp_patch._wrapper.checkpoints import load_state_dict

# Class, attribute, replacement.
METHODS: tuple[tuple[object, str, Callable[..., Any]], ...] = (
    (_torch.DataParallel, "replicate", forward.replicate),
    (nn.Module, _torch.APPLY, conversion.apply),
    (nn.Module, "load_state_dict", load_state_dict),
    (nn.Module, "register_parameter", parameter.register_parameter),
    (nn.Parameter, "__new__", parameter.new_parameter),
    (RemovableHandle, "__init__", handles.create),
    (RemovableHandle, "remove", handles.remove),
    (nn.TransformerEncoder, "forward", encoders.forward),
    (*_torch.checkpoint_entry(), checkpoints.make_hooks),
    *((*entry, checkpoints.save_inputs) for entry in _torch.checkpoint_input_entries()),
    *((*entry, backward.run) for entry in _torch.backward_entries()),
    *((*entry, entries.enter_script) for entry in _torch.script_entries()),
    *((*entry, entries.enter_transform) for entry in _torch.transform_entries()),
)
# Submodule of torch.nn.parallel, function, replacement. Every module that has imported the function is patched too.
FUNCTIONS: tuple[tuple[str, str, Callable[..., Any]], ...] = (
    ("data_parallel", "data_parallel", forward.data_parallel),
    ("replicate", "replicate", by_steps.replicate),
    ("parallel_apply", "parallel_apply", by_steps.parallel_apply),
    ("scatter_gather", "scatter", by_steps.scatter),
    ("scatter_gather", "scatter_kwargs", by_steps.scatter_kwargs),
    ("scatter_gather", "gather", gather.join),
)

_patches = Patches()


def apply() -> None:
    try:
        _patch_forward()
        for owner, name, replacement in METHODS:
            _patches.wrap(owner, name, replacement)
        for name, method in attributes.METHODS.items():
            if name not in vars(_torch.DataParallel):  # or the program has made its own arrangement
                _patches.set(_torch.DataParallel, name, method)
        _patches.set(torch.Tensor, "__setattr__", native.set_attribute)
        _patches.set(owner := _torch.owner_of_apply(), "apply", functions.replacement_for(owner))
        if not _torch.backward_asks_subclasses():
            _patches.divert_function(inspect.unwrap(torch.autograd.backward), backward.start)
        _patch_compiler_when_imported()
        if reader := _torch.thread_local_reader():
            _patches.wrap(*reader, _torch.read_thread_local)
        modules = [module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)]
        for submodule, name, replacement in FUNCTIONS:
            _patch_function(_torch.parallel_module(submodule), name, replacement, modules)
    except BaseException:
        _patches.undo()
        raise
    if not hasattr(_torch.DataParallel, "no_sync"):
        _torch.DataParallel.no_sync = no_sync.no_sync  # type: ignore[attr-defined]  # it stays: Lightning caches that it exists
    workers.start()


def undo() -> None:
    with warnings.Postponed():
        try:
            pool.release_all()
            native.make_all_real()
            backward.is_needed = False
        finally:
            _patches.undo()
            workers.stop()


def _patch_forward() -> None:
    if _torch.is_stock(without_our_wrapper(_torch.DataParallel.forward)):
        _patches.wrap(_torch.DataParallel, "forward", forward.forward)
    else:  # we do not call what we replace, so on top we would cut the other library off
        _patches.divert(_torch.parallel_module("data_parallel"), "forward", forward.forward)


def _patch_compiler_when_imported() -> None:
    """Importing the compiler takes seconds, so we leave that to the programs that use it."""
    is_wanted = [True]

    def patch(compiler: ModuleType) -> None:
        if is_wanted and (switch := _torch.compiler_switch()):
            _patches.wrap(*switch, _enter_compiled_code)

    _patches.on_undo(is_wanted.clear)
    wrapt.register_post_import_hook(patch, _torch.COMPILER)


def _enter_compiled_code(wrapped: Callable[..., Any], callback: Any, /, *args: Any) -> Any:
    if callback and current_replica() is None and current_mode() is None:
        join_stored_shards()  # the compiler cannot trace a spread tensor
    return entries.switch_compiler(wrapped, callback, *args)


def _patch_function(origin: ModuleType, name: str, replacement: Callable[..., Any], modules: list[ModuleType]) -> None:
    in_torch = [
        module for module in (origin, _torch.parallel_module("data_parallel"), nn.parallel) if name in vars(module)
    ]
    others = [module for module in modules if _namespace(module).get(name) is getattr(origin, name)]
    bindings = {id(module): module for module in (*in_torch, *others)}.values()
    if all(_torch.is_stock(without_our_wrapper(getattr(module, name))) for module in bindings):
        for module in bindings:
            _patches.wrap(module, name, replacement)
    else:
        _patches.divert(origin, name, replacement)


def _namespace(module: ModuleType) -> dict[str, Any]:
    """Without waking modules that load lazily."""
    return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]
