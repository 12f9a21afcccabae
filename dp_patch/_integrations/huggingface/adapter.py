"""The Hugging Face ``Trainer`` on several GPUs in one process: its model calls and its generation are exact calls."""

import contextlib
import copy
import functools
import importlib
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from dp_patch._common.options import value_of
from dp_patch._common.warnings import Site, advising, warn_once
from dp_patch._integrations.huggingface import wrapped_model
from dp_patch._integrations.huggingface.snapshot import Snapshot
from dp_patch._integrations.proxy import With
from dp_patch._patching import Patches
from dp_patch._sharded.native import is_refusal
from dp_patch._torch import DataParallel
from dp_patch._wrapper.forward import (
    call_method,
    is_written_for_replicas,
    placement_of,
    remove_driver,
    run_forward,
    set_driver,
    steps_are_exact,
)
from dp_patch._wrapper.no_sync import no_sync

Wrapped = Callable[..., Any]

# They correct for a loss with an entry per device. Which of them there are depends on the version.
_COUNTING = ("get_batch_samples", "_get_num_items_in_batch")
_ATTENTION_WITH_RULES = (None, "eager", "sdpa")
_STEPS = ("training_step", "prediction_step")
_DECLARE = "For one device's result, give dp_patch.rowwise() the function or layer that calls the native kernel."


@dataclass
class _Run:
    """How one trainer calls its model. It does not refer to the trainer.

    Attributes:
        is_exact: its model calls are exact calls.
        has_fallen_back: a native kernel has refused an exact call, so it stays on replicas.
        untried: the kinds of step that have not run yet. Each ``train()`` starts anew, perhaps with another model.
        window: the batches of the first optimizer step, and the other arguments with which they were fetched.
        count: if they had to be counted again for replicas, a list of that ``num_items_in_batch``.
    """

    is_exact: bool = False
    has_fallen_back: bool = False
    is_in_step: bool = False
    untried: set[str] = field(default_factory=lambda: set(_STEPS))
    window: tuple[list[Any], Any, Any] | None = None
    count: list[Any] = field(default_factory=list)


_runs: weakref.WeakKeyDictionary[Any, _Run] = weakref.WeakKeyDictionary()
_watched: set[tuple[type, str]] = set()
_partial = functools.cache(functools.partial)  # `Patches` keeps one wrapper for each replacement that it has seen


def apply(package: ModuleType, patches: Patches) -> None:
    if seq2seq := vars(package).get("Seq2SeqTrainer"):
        patches.wrap(seq2seq, "prediction_step", _generating_step)
        return
    trainer = package.Trainer
    patches.wrap(trainer, "_wrap_model", _partial(_wrap_model, patches))
    for method in ("compute_loss", *(name for name in _COUNTING if hasattr(trainer, name))):
        patches.wrap(trainer, method, _with_one_loss)
    if hasattr(trainer, "get_batch_samples"):
        patches.wrap(trainer, "get_batch_samples", _fetch_window)
    wrapped_model.apply(trainer, patches)


def _wrap_model(patches: Patches, wrapped: Wrapped, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    model = wrapped(trainer, *args, **kwargs)
    if not isinstance(model, DataParallel) or len(model.device_ids) < 2:
        _runs.pop(trainer, None)
        return model
    run = _runs.setdefault(trainer, _Run())
    # A wrapper that the user has passed in is the trainer's only during its steps, which must then be ours to see.
    is_users = model is trainer.model
    is_driven = not is_users or vars(trainer).keys().isdisjoint(_STEPS)
    prefers_exact = steps_are_exact() and is_driven and not run.has_fallen_back and not _uses_own_kernels(trainer)
    run.is_exact = not is_written_for_replicas(model) and (value_of("mode") == "exact" or prefers_exact)
    if kwargs.get("training", args[1] if len(args) > 1 else True):
        run.untried.add("training_step")
    _watch_steps(type(trainer), patches)
    if not is_users:
        set_driver(model, functools.partial(_drive, trainer.accelerator, run))
        if trainer.accelerator.scaler is not None and trainer.optimizer is not None:
            # Version 4 leaves this out for a wrapped model, and so never unscales its gradients.
            trainer.optimizer = trainer.accelerator.prepare(trainer.optimizer)
    return model


def _watch_steps(kind: type, patches: Patches) -> None:
    """Wrap the steps that this class runs. A subclass's own need not call the stock ones."""
    for name in _STEPS:
        owner = next(base for base in kind.__mro__ if name in vars(base))
        if (owner, name) not in _watched:
            _watched.add((owner, name))
            patches.on_undo(functools.partial(_watched.discard, (owner, name)))
            patches.wrap(owner, name, _partial(_step, name))


def _step(name: str, wrapped: Wrapped, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    run = _runs.get(trainer)
    if run is None or run.is_in_step:
        return wrapped(trainer, *args, **kwargs)
    may_fall_back = name in run.untried and run.is_exact and value_of("mode") == "auto"
    run.untried.discard(name)
    step = functools.partial(wrapped, trainer)
    with _inside_step(trainer, run):
        if may_fall_back:
            return _first_step(name, step, trainer, run, args, kwargs)
        return _later_step(name, step, run, args, kwargs)


@contextlib.contextmanager
def _inside_step(trainer: Any, run: _Run) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, run, "is_in_step", False)
        run.is_in_step = True
        if isinstance(wrapper := trainer.model, DataParallel) and vars(trainer).keys().isdisjoint(_STEPS):
            stack.callback(remove_driver, wrapper)
            set_driver(wrapper, functools.partial(_drive, trainer.accelerator, run))
        yield


def _first_step(name: str, step: Wrapped, trainer: Any, run: _Run, args: Any, kwargs: Any) -> Any:
    """Try exact calls. If a native kernel is refused their tensors, take the step back and repeat it on replicas."""
    model = trainer.model.module if isinstance(trainer.model, DataParallel) else trainer.model
    snapshot, window = Snapshot(model), run.window
    try:  # on copies of the inputs, from which a step may pop the labels
        return step(*map(_copy_of_inputs, args), **{key: _copy_of_inputs(value) for key, value in kwargs.items()})
    except Exception as error:
        if not is_refusal(error):
            raise
    snapshot.restore()
    del snapshot
    run.is_exact, run.has_fallen_back = False, True
    if window is not None and name == "training_step":
        batches, other_args, other_kwargs = window
        run.count = [trainer.get_batch_samples(iter(batches), *other_args, **other_kwargs)[1]]
    result = _later_step(name, step, run, args, kwargs)
    warn_once(
        Site(type(model), "", "forward"),
        "calls a native kernel that cannot take the tensors of an exact call. So the Trainer has repeated its step on "
        "replicas and stays there, where a loss or a batch norm sees one shard",
        _DECLARE,
        topic="native kernel",
    )
    return result


def _later_step(name: str, step: Wrapped, run: _Run, args: Any, kwargs: Any) -> Any:
    if not run.has_fallen_back or run.is_exact:
        return step(*args, **kwargs)
    if run.count and name == "training_step":
        if "num_items_in_batch" in kwargs:
            kwargs = {**kwargs, "num_items_in_batch": run.count[0]}
        elif len(args) > 2:
            args = (*args[:2], *run.count, *args[3:])
    with advising(_DECLARE):
        return step(*args, **kwargs)


def _copy_of_inputs(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, MutableMapping) else value


def _fetch_window(wrapped: Wrapped, trainer: Any, /, epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
    """``get_batch_samples``, whose count has another form for replicas."""
    result = wrapped(trainer, epoch_iterator, *args, **kwargs)
    if (run := _runs.get(trainer)) is not None:
        run.count = []
        run.window = (list(result[0]), args, kwargs) if run.is_exact and "training_step" in run.untried else None
    return result


def _is_exact(trainer: Any) -> bool:
    return trainer in _runs and _runs[trainer].is_exact


def _uses_own_kernels(trainer: Any) -> bool:
    """Such as FlashAttention and Liger, for which an exact call would gather the batch in every layer."""
    modules = list(trainer.model.modules())
    attentions = (getattr(vars(module).get("config"), "_attn_implementation", None) for module in modules)
    return (
        getattr(trainer.args, "use_liger_kernel", False)
        or any(attention not in _ATTENTION_WITH_RULES for attention in attentions)
        or any(str(getattr(module.forward, "__module__", "")).startswith("liger_kernel") for module in modules)
    )


def _drive(accelerator: Any, run: _Run, wrapper: Any, args: Any, kwargs: Any) -> Any:
    syncs = accelerator.sync_gradients or accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
    with no_sync(wrapper) if torch.is_grad_enabled() and not syncs else contextlib.nullcontext():
        if not accelerator.native_amp:
            return run_forward(wrapper, args, kwargs, exactly=run.is_exact)
        # The trainer leaves mixed precision to accelerate, to which it never shows a wrapped model.
        with accelerator.autocast():
            output = run_forward(wrapper, args, kwargs, exactly=run.is_exact)
        return importlib.import_module("accelerate.utils").convert_to_fp32(output)


def _with_one_loss(wrapped: Wrapped, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Only the body of transformers' own method sees one GPU. All that it calls gets the real trainer."""
    if _is_exact(trainer):
        trainer = With(trainer, args=With(trainer.args, n_gpu=1))
    return wrapped(trainer, *args, **kwargs)


def _generating_step(wrapped: Wrapped, trainer: Any, /, model: Any, *args: Any, **kwargs: Any) -> Any:
    """It calls ``generate`` on the bare model."""
    if not _is_exact(trainer) or not isinstance(model, DataParallel):
        return wrapped(trainer, model, *args, **kwargs)
    return call_method(model.module, functools.partial(wrapped, trainer, model), args, kwargs, placement_of(model))
