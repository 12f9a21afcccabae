"""The Hugging Face ``Trainer`` on several GPUs in one process: its model calls and its generation are exact calls."""

import contextlib
import functools
import importlib
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from dp_patch._common.options import value_of
from dp_patch._integrations.proxy import With
from dp_patch._patching import Patches
from dp_patch._torch import DataParallel
from dp_patch._wrapper.forward import (
    call_method,
    drivers,
    is_written_for_replicas,
    placement_of,
    run_forward,
    steps_are_exact,
)
from dp_patch._wrapper.no_sync import no_sync

Wrapped = Callable[..., Any]

# They correct for a loss with an entry per device. Which of them there are depends on the version.
_COUNTING = ("get_batch_samples", "_get_num_items_in_batch")
_ATTENTION_WITH_RULES = (None, "eager", "sdpa")

_exact_trainers: weakref.WeakSet[Any] = weakref.WeakSet()  # whose latest wrapper runs exact calls


def apply(package: ModuleType, patches: Patches) -> None:
    if seq2seq := vars(package).get("Seq2SeqTrainer"):
        patches.wrap(seq2seq, "prediction_step", _generating_step)
        return
    trainer = package.Trainer
    patches.wrap(trainer, "_wrap_model", _wrap_model)
    for method in ("compute_loss", *(name for name in _COUNTING if hasattr(trainer, name))):
        patches.wrap(trainer, method, _with_one_loss)


def _wrap_model(wrapped: Wrapped, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    model = wrapped(trainer, *args, **kwargs)
    _exact_trainers.discard(trainer)
    if not isinstance(model, DataParallel) or len(model.device_ids) < 2:
        return model
    # A wrapper that the user has passed in may be called by the user too, so it follows the mode as any other does.
    is_users = model is trainer.model
    exactly = not is_written_for_replicas(model) and (
        value_of("mode") == "exact" or (steps_are_exact() and not is_users and not _uses_own_kernels(trainer))
    )
    if exactly:
        _exact_trainers.add(trainer)
    if not is_users:
        drivers[model] = functools.partial(_drive, trainer.accelerator, exactly)
        if trainer.accelerator.scaler is not None and trainer.optimizer is not None:
            # Version 4 leaves this out for a wrapped model, and so never unscales its gradients.
            trainer.optimizer = trainer.accelerator.prepare(trainer.optimizer)
    return model


def _uses_own_kernels(trainer: Any) -> bool:
    """Such as FlashAttention and Liger, for which an exact call would gather the batch in every layer."""
    modules = list(trainer.model.modules())
    attentions = (getattr(vars(module).get("config"), "_attn_implementation", None) for module in modules)
    return (
        getattr(trainer.args, "use_liger_kernel", False)
        or any(attention not in _ATTENTION_WITH_RULES for attention in attentions)
        or any(str(getattr(module.forward, "__module__", "")).startswith("liger_kernel") for module in modules)
    )


def _drive(accelerator: Any, exactly: bool, wrapper: Any, args: Any, kwargs: Any) -> Any:
    syncs = accelerator.sync_gradients or accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
    with no_sync(wrapper) if torch.is_grad_enabled() and not syncs else contextlib.nullcontext():
        if not accelerator.native_amp:
            return run_forward(wrapper, args, kwargs, exactly=exactly)
        # The trainer leaves mixed precision to accelerate, to which it never shows a wrapped model.
        with accelerator.autocast():
            output = run_forward(wrapper, args, kwargs, exactly=exactly)
        return importlib.import_module("accelerate.utils").convert_to_fp32(output)


def _with_one_loss(wrapped: Wrapped, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Only the body of transformers' own method sees one GPU. All that it calls gets the real trainer."""
    if trainer in _exact_trainers:
        trainer = With(trainer, args=With(trainer.args, n_gpu=1))
    return wrapped(trainer, *args, **kwargs)


def _generating_step(wrapped: Wrapped, trainer: Any, /, model: Any, *args: Any, **kwargs: Any) -> Any:
    """It calls ``generate`` on the bare model."""
    if trainer not in _exact_trainers or not isinstance(model, DataParallel):
        return wrapped(trainer, model, *args, **kwargs)
    return call_method(model.module, functools.partial(wrapped, trainer, model), args, kwargs, placement_of(model))
