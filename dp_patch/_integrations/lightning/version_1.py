"""Lightning 1.9 has ``strategy="dp"``. With several GPUs, its steps take the same way as those of 2.x."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from dp_patch._integrations.common.shards import Arguments
from dp_patch._integrations.common.steps import delivering
from dp_patch._integrations.lightning import run
from dp_patch._patching import Patches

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
        "optimizer_step": _optimizer_step,
        "teardown": _teardown,
    }
    for name, replacement in replacements.items():
        patches.wrap(kind, name, _partial(_with_several_gpus, replacement))
    patches.wrap(package.Trainer, "_call_lightning_module_hook", _partial(_call_hook, kind))


def _with_several_gpus(replacement: Wrapped, wrapped: Wrapped, strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
    if run.has_several_gpus(strategy):
        return replacement(wrapped, strategy, *args, **kwargs)
    return wrapped(strategy, *args, **kwargs)


def _has_custom_wrapper(strategy: Any) -> bool:
    """A subclass of the strategy may have brought its own ``DataParallel``, to scatter its own kind of batch."""
    wrapper = next((module for module in strategy.model.modules() if isinstance(module, nn.DataParallel)), None)
    return type(wrapper) is not nn.DataParallel or wrapper.dim != 0


def _step(is_overridden: Wrapped, method: str, wrapped: Wrapped, strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
    if run.is_manual(strategy, method):
        args = strategy.lightning_module.transfer_batch_to_device(args, strategy.root_device, 0)
    elif _has_custom_wrapper(strategy):
        return wrapped(strategy, *args, **kwargs)
    arguments = Arguments(args, kwargs)
    if to_double := getattr(strategy.model, "_move_float_tensors_to_double", None):  # precision=64
        arguments = to_double(arguments)
    # These hooks are documented to get one value per device.
    spread = method != "predict_step" and is_overridden(f"{method}_end", strategy.lightning_module)
    return run.run_step(strategy, method, arguments, spread)


def _batch_to_device(base: Any, wrapped: Wrapped, strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
    return (wrapped if _has_custom_wrapper(strategy) else base.batch_to_device)(strategy, *args, **kwargs)


def _training_step_end(wrapped: Wrapped, strategy: Any, /, output: Any) -> Any:
    return _with_scalar_loss(strategy, output)


def _call_hook(kind: type, wrapped: Wrapped, trainer: Any, /, hook_name: str, *args: Any, **kwargs: Any) -> Any:
    output = wrapped(trainer, hook_name, *args, **kwargs)
    if hook_name == "training_step_end" and isinstance(trainer.strategy, kind):
        return _with_scalar_loss(trainer.strategy, output) if run.has_several_gpus(trainer.strategy) else output
    return output


def _with_scalar_loss(strategy: Any, output: Any) -> Any:
    """A ``training_step_end`` that was written for one device passes the loss on without reducing it."""
    loss = output.get("loss") if isinstance(output, dict) else output
    if run.is_manual(strategy, "training_step") or not isinstance(loss, Tensor) or loss.ndim == 0:
        return output
    return {**output, "loss": loss.mean()} if isinstance(output, dict) else loss.mean()


@contextlib.contextmanager
def _block_backward_sync(wrapped: Wrapped, strategy: Any, /) -> Iterator[None]:
    with wrapped(strategy), run.steps_of(strategy).no_sync():
        yield


def _optimizer_step(
    wrapped: Wrapped, strategy: Any, /, optimizer: Any, opt_idx: int, closure: Wrapped, *args: Any, **kwargs: Any
) -> Any:
    return wrapped(strategy, optimizer, opt_idx, delivering(closure, strategy.lightning_module), *args, **kwargs)


def _teardown(wrapped: Wrapped, strategy: Any, /) -> None:
    wrapped(strategy)
    run.finish(strategy)
