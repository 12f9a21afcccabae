"""Lightning 1.x has ``strategy="dp"``. Its steps become exact calls, unless they were written for replicas."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from dp_patch import _torch
from dp_patch._common import warnings
from dp_patch._integrations.lightning import run
from dp_patch._patching import Patches
from dp_patch._torch import DataParallel
from dp_patch._wrapper import forward, ways
from dp_patch._wrapper.no_sync import is_inside_no_sync, no_sync

Wrapped = Callable[..., Any]

_partial = functools.cache(functools.partial)  # `Patches` keeps one wrapper for each replacement that it has seen


def apply(package: ModuleType, patches: Patches) -> None:
    kind = package.strategies.DataParallelStrategy
    is_overridden = importlib.import_module(f"{package.__name__}.utilities.model_helpers").is_overridden
    replacements: dict[str, Wrapped] = {
        **{method: _partial(_step, is_overridden, method) for method in run.STEPS},
        "batch_to_device": _partial(_batch_to_device, package.strategies.Strategy),
        "training_step_end": _training_step_end,
        "block_backward_sync": _block_backward_sync,
        "teardown": _teardown,
    }
    for name, replacement in replacements.items():
        patches.wrap(kind, name, _partial(_with_several_gpus, replacement))
    patches.wrap(package.Trainer, "_call_lightning_module_hook", _partial(_call_hook, kind))


def _with_several_gpus(replacement: Wrapped, wrapped: Wrapped, strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
    if run.has_several_gpus(strategy):
        return replacement(wrapped, strategy, *args, **kwargs)
    return wrapped(strategy, *args, **kwargs)


def _wrapper_of(strategy: Any) -> Any:
    modules = _torch.modules_of(strategy.model)
    return next((module for module in modules if isinstance(module, DataParallel)), None)


def _has_own_wrapper(strategy: Any) -> bool:
    """A subclass of the strategy may have brought its own ``DataParallel``, to scatter its own kind of batch."""
    return type(wrapper := _wrapper_of(strategy)) is not DataParallel or wrapper.dim != 0


def _step(is_overridden: Wrapped, method: str, wrapped: Wrapped, strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
    has_step_end = method != "predict_step" and is_overridden(f"{method}_end", strategy.lightning_module)
    is_manual = run.is_manual(strategy, method)
    if ways.of_step(is_for_shards=has_step_end or _has_own_wrapper(strategy), is_manual=is_manual) == "replicas":
        if (wrapper := _wrapper_of(strategy)) is not None:
            forward.drivers[wrapper] = functools.partial(forward.run_forward, way="replicas")
        with (
            no_sync(wrapper) if is_inside_no_sync(strategy) else contextlib.nullcontext(),
            _advising(strategy, f"{method}_end" if has_step_end else None),
        ):
            return wrapped(strategy, *args, **kwargs)
    if is_manual:
        args = strategy.lightning_module.transfer_batch_to_device(args, strategy.root_device, 0)
    if to_double := getattr(type(strategy.model), "_move_float_tensors_to_double", None):  # precision=64
        args, kwargs = to_double((args, kwargs))
    return run.run_step(strategy, method, args, kwargs, "exact")


@contextlib.contextmanager
def _advising(strategy: Any, hook: str | None) -> Iterator[None]:
    """Name what keeps a step on replicas, where that is not the mode."""
    if not (hook or _has_own_wrapper(strategy)):
        yield
        return
    obstacle = f"the hook {hook}" if hook else "the strategy's own DataParallel"
    with warnings.advising(warnings.exact_after(f"remove {obstacle}")):
        warnings.warn_stays_on_replicas(type(strategy.lightning_module), f"of {obstacle}")
        yield


def _batch_to_device(base: Any, wrapped: Wrapped, strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stock leaves that to the scatter."""
    is_scattered = ways.of_step(is_for_shards=_has_own_wrapper(strategy)) == "replicas"
    return (wrapped if is_scattered else base.batch_to_device)(strategy, *args, **kwargs)


def _training_step_end(wrapped: Wrapped, strategy: Any, /, output: Any) -> Any:
    return _with_scalar_loss(strategy, output)


def _call_hook(kind: type, wrapped: Wrapped, trainer: Any, /, hook_name: str, *args: Any, **kwargs: Any) -> Any:
    output = wrapped(trainer, hook_name, *args, **kwargs)
    if hook_name == "training_step_end" and isinstance(trainer.strategy, kind):
        return _with_scalar_loss(trainer.strategy, output) if run.has_several_gpus(trainer.strategy) else output
    return output


def _with_scalar_loss(strategy: Any, output: Any) -> Any:
    """A ``training_step_end`` that was written for one device passes the loss on without reducing it."""
    return output if run.is_manual(strategy, "training_step") else run.with_mean_loss(output)


@contextlib.contextmanager
def _block_backward_sync(wrapped: Wrapped, strategy: Any, /) -> Iterator[None]:
    with wrapped(strategy), no_sync(strategy):
        yield


def _teardown(wrapped: Wrapped, strategy: Any, /) -> None:
    wrapped(strategy)
    run.finish(strategy)
