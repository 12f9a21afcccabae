"""Lightning 1.x has ``strategy="dp"``. Its steps become exact calls, unless they were written for replicas."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from dp_patch import _torch
from dp_patch._common import warnings
from dp_patch._common.arguments import Arguments
from dp_patch._integrations.lightning import run
from dp_patch._patching import AnyFunction, Patches
from dp_patch._torch import DataParallel
from dp_patch._wrapper import forward, ways
from dp_patch._wrapper.no_sync import is_inside_no_sync, no_sync

_partial = functools.cache(functools.partial)  # `Patches` keeps one wrapper for each replacement that it has seen


def apply(package: ModuleType, patches: Patches) -> None:
    kind = package.strategies.DataParallelStrategy
    is_overridden = importlib.import_module(f"{package.__name__}.utilities.model_helpers").is_overridden
    replacements: dict[str, AnyFunction] = {
        **{method: _partial(_step, is_overridden, method) for method in run.STEPS},
        "batch_to_device": _partial(_batch_to_device, package.strategies.Strategy),
        "training_step_end": _training_step_end,
        "block_backward_sync": _block_backward_sync,
        "teardown": _teardown,
    }
    for name, replacement in replacements.items():
        patches.wrap(kind, name, _partial(_with_several_gpus, replacement))
    patches.wrap(package.Trainer, "_call_lightning_module_hook", _partial(_call_hook, kind))


def _with_several_gpus(
    replacement: AnyFunction, wrapped: AnyFunction, strategy: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if run.has_several_gpus(strategy):
        return replacement(wrapped, strategy, *args, **kwargs)
    return wrapped(strategy, *args, **kwargs)


def _wrapper_of(strategy: Any) -> Any:
    modules = _torch.modules_of(strategy.model)
    return next((module for module in modules if isinstance(module, DataParallel)), None)


def _has_own_wrapper(strategy: Any) -> bool:
    """A subclass of the strategy may have brought its own ``DataParallel``, to scatter its own kind of batch."""
    return type(wrapper := _wrapper_of(strategy)) is not DataParallel or wrapper.dim != 0


def _step(
    is_overridden: AnyFunction, method: str, wrapped: AnyFunction, strategy: Any, /, *args: Any, **kwargs: Any
) -> Any:
    has_step_end = method != "predict_step" and is_overridden(f"{method}_end", strategy.lightning_module)
    is_manual = run.is_manual(strategy, method)
    is_for_shards = has_step_end or _has_own_wrapper(strategy)
    if ways.of_step(is_for_shards=is_for_shards, is_manual=is_manual) == "replicas":
        if (wrapper := _wrapper_of(strategy)) is not None:
            forward.drivers[wrapper] = functools.partial(forward.run_forward, way="replicas")
        if is_for_shards:
            obstacle = f"the hook {method}_end" if has_step_end else "the strategy's own DataParallel"
            warnings.warn_stays_on_replicas(type(strategy.lightning_module), f"of {obstacle}")
        with no_sync(wrapper) if is_inside_no_sync(strategy) else contextlib.nullcontext():
            return wrapped(strategy, *args, **kwargs)
    if is_manual:
        args = strategy.lightning_module.transfer_batch_to_device(args, strategy.root_device, 0)
    if to_double := getattr(type(strategy.model), "_move_float_tensors_to_double", None):  # precision=64
        args, kwargs = to_double((args, kwargs))
    return run.run_step(strategy, method, Arguments(args, kwargs), "exact")


def _batch_to_device(base: Any, wrapped: AnyFunction, strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stock leaves that to the scatter."""
    is_scattered = ways.of_step(is_for_shards=_has_own_wrapper(strategy)) == "replicas"
    return (wrapped if is_scattered else base.batch_to_device)(strategy, *args, **kwargs)


def _call_hook(kind: type, wrapped: AnyFunction, trainer: Any, /, hook_name: str, *args: Any, **kwargs: Any) -> Any:
    output = wrapped(trainer, hook_name, *args, **kwargs)
    strategy = trainer.strategy
    if hook_name == "training_step_end" and isinstance(strategy, kind) and run.has_several_gpus(strategy):
        return _training_step_end(wrapped, strategy, output)
    return output


def _training_step_end(wrapped: AnyFunction, strategy: Any, /, output: Any) -> Any:
    """For the strategy's, and after the module's: one that was written for one device does not reduce the loss."""
    return output if run.is_manual(strategy, "training_step") else run.with_mean_loss(output)


@contextlib.contextmanager
def _block_backward_sync(wrapped: AnyFunction, strategy: Any, /) -> Iterator[None]:
    with wrapped(strategy), no_sync(strategy):
        yield


def _teardown(wrapped: AnyFunction, strategy: Any, /) -> None:
    wrapped(strategy)
    run.finish(strategy)
