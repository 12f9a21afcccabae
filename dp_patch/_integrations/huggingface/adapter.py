"""The Hugging Face ``Trainer`` on several GPUs in one process: its model calls and its generation are exact calls."""

import contextlib
import copy
import enum
import functools
import importlib
import traceback
import weakref
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from dp_patch import _torch
from dp_patch._common.arguments import Arguments
from dp_patch._common.options import value_of
from dp_patch._common.snapshot import Snapshot
from dp_patch._common.warnings import Site, add_note, warn_once
from dp_patch._integrations.huggingface import gpu_count, one_loss, wrapped_model
from dp_patch._patching import AnyFunction, Patches
from dp_patch._sharded.native import is_refusal
from dp_patch._sharded.tensor import whole_of
from dp_patch._torch import DataParallel
from dp_patch._wrapper import forward, machine, methods, ways
from dp_patch._wrapper.no_sync import no_sync

# They correct for a loss with an entry per device. Which of them there are depends on the version.
_SCALING = ("compute_loss", "get_batch_samples", "_get_num_items_in_batch")
_STEPS = ("training_step", "prediction_step")
_ONE_SHARD = "where what looks across the batch sees one shard"


class _Way(enum.Enum):
    """How a trainer calls its model."""

    EXACT = enum.auto()
    FOR_KERNELS = enum.auto()  # on replicas, whose losses are made into one
    STOCK = enum.auto()  # on replicas, with the trainer's own arithmetic


@dataclass
class _TrainerState:
    """One trainer's state. It does not refer to the trainer.

    Attributes:
        has_fallen_back: a native kernel has refused an exact call, so it stays on replicas.
        untried: the kinds of step that have not run yet. Each ``train()`` starts anew, perhaps with another model.
    """

    way: _Way = _Way.STOCK
    has_fallen_back: bool = False
    is_in_step: bool = False
    untried: set[str] = field(default_factory=lambda: set(_STEPS))


_states: weakref.WeakKeyDictionary[Any, _TrainerState] = weakref.WeakKeyDictionary()
_watched: set[tuple[type, str]] = set()
_partial = functools.cache(functools.partial)  # `Patches` keeps one wrapper for each replacement that it has seen


def apply(package: ModuleType, patches: Patches) -> None:
    if seq2seq := vars(package).get("Seq2SeqTrainer"):
        patches.wrap(seq2seq, "prediction_step", _generating_step)
        return
    trainer = package.Trainer
    patches.wrap(trainer, "_wrap_model", _partial(_wrap_model, patches))
    patches.wrap(trainer, "compute_loss_context_manager", _loss_context)
    wrapped_model.apply(trainer, patches)
    _watch_subclasses(trainer, patches)


def _watch(kind: type, name: str, replacement: AnyFunction, patches: Patches) -> None:
    """Wrap the method that this class runs under that name. A subclass's own need not call the stock one."""
    owner = next((base for base in kind.__mro__ if name in vars(base)), None)
    if owner is not None and (owner, name) not in _watched:
        _watched.add((owner, name))
        patches.on_undo(functools.partial(_watched.discard, (owner, name)))
        patches.wrap(owner, name, replacement)


def _watch_subclasses(trainer: Any, patches: Patches) -> None:
    """Wrap the ``__init__`` of each subclass that there is, or that is yet to be defined."""

    def watch(kind: Any) -> None:
        if kind.__init__ is not trainer.__init__:
            _watch(kind, "__init__", _initialize, patches)
        for subclass in kind.__subclasses__():
            watch(subclass)

    def init_subclass(kind: Any, /, **options: Any) -> None:
        super(trainer, kind).__init_subclass__(**options)
        watch(kind)

    patches.set(trainer, "__init_subclass__", classmethod(init_subclass))
    watch(trainer)


def _initialize(wrapped: AnyFunction, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    """TRL's trainers, among others, refuse several GPUs here, since they cannot take a loss for each."""
    with gpu_count.read_as_one(ways.steps_are_exact()):
        wrapped(trainer, *args, **kwargs)
    # TRL's GRPO and RLOO size their sampler for one GPU and their loader for all, and so would skip prompts.
    arguments: Any = getattr(trainer, "args", None)
    steps = getattr(arguments, "steps_per_generation", None)
    if steps and ways.steps_are_exact() and arguments.train_batch_size > arguments.per_device_train_batch_size:
        arguments.generation_batch_size = arguments.train_batch_size * steps


def _wrap_model(patches: Patches, wrapped: AnyFunction, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    with gpu_count.read_as_one(False):  # a subclass may evaluate while it is made
        model = wrapped(trainer, *args, **kwargs)
    if not isinstance(model, DataParallel) or len(model.device_ids) < 2:
        _states.pop(trainer, None)
        return model
    state = _states.setdefault(trainer, _TrainerState())
    state.way = _way_for(trainer, model, state)
    if kwargs.get("training", args[1] if len(args) > 1 else True):
        state.untried.add("training_step")
    for name in _STEPS:
        _watch(type(trainer), name, _partial(_step, name), patches)
    for name in _SCALING:
        _watch(type(trainer), name, _with_one_loss, patches)
    if model is not trainer.model:
        forward.drivers[model] = functools.partial(_drive, trainer.accelerator, state)
        if trainer.accelerator.scaler is not None and trainer.optimizer is not None:
            # Version 4 leaves this out for a wrapped model, and so never unscales its gradients.
            trainer.optimizer = trainer.accelerator.prepare(trainer.optimizer)
    return model


def _way_for(trainer: Any, wrapper: Any, state: _TrainerState) -> _Way:
    if ways.of_step(is_for_shards=ways.has_own_steps(wrapper)) == "replicas":
        return _Way.STOCK
    if value_of("mode") == "exact":
        return _Way.EXACT
    # A wrapper that the user has passed in is the trainer's only during its steps, which must then be ours to see.
    if wrapper is trainer.model and not vars(trainer).keys().isdisjoint(_STEPS):
        return _Way.STOCK
    if state.has_fallen_back:
        return _Way.FOR_KERNELS
    if _uses_liger(trainer):
        problem = f"uses Liger's kernels. So the Trainer runs it on replicas, {_ONE_SHARD}"
        remedy = 'For one device\'s result, declare their layers with dp_patch.rowwise(), and use mode="exact".'
        warn_once(Site(type(wrapper.module)), problem, remedy, topic="Liger")
        return _Way.FOR_KERNELS
    return _Way.EXACT


def _uses_liger(trainer: Any) -> bool:
    if getattr(trainer.args, "use_liger_kernel", False):
        return True
    origins = (getattr(module.forward, "__module__", "") for module in _torch.modules_of(trainer.model))
    return any(str(origin).startswith("liger_kernel") for origin in origins)


def _step(name: str, wrapped: AnyFunction, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    state = _states.get(trainer)
    if state is None or state.is_in_step:
        return wrapped(trainer, *args, **kwargs)
    may_fall_back = name in state.untried and state.way is _Way.EXACT and value_of("mode") == "auto"
    state.untried.discard(name)
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, state, "is_in_step", False)
        state.is_in_step = True
        if isinstance(wrapper := trainer.model, DataParallel) and vars(trainer).keys().isdisjoint(_STEPS):
            stack.callback(forward.drivers.pop, wrapper, None)
            forward.drivers[wrapper] = functools.partial(_drive, trainer.accelerator, state)
        if may_fall_back:
            return _first_step(functools.partial(wrapped, trainer), trainer, state, Arguments(args, kwargs))
        return wrapped(trainer, *args, **kwargs)


def _snapshot_of(model: Any, device_0: torch.device) -> Snapshot:
    """Nobody looks on during the step, so all is kept that it may edit, short of the parameters' values."""
    snapshot = Snapshot(device_0, _torch.modules_of(model))
    kept = [tensor for tensor in map(whole_of, snapshot.tensors.values()) if not tensor.requires_grad]
    # On the host, because a quantized model keeps all its weights in buffers.
    snapshot.keep([tensor for tensor in kept if type(tensor) is torch.Tensor], "cpu")
    snapshot.keep_gradients()
    return snapshot


def _first_step(step: AnyFunction, trainer: Any, state: _TrainerState, arguments: Arguments) -> Any:
    """Try exact calls. If a native kernel is refused their tensors, take the step back and repeat it on replicas."""
    args, kwargs = arguments
    model = _torch.model_in(trainer.model)
    snapshot = _snapshot_of(model, trainer.args.device)
    try:  # on copies of the inputs, from which a step may pop the labels
        return step(*map(_copy_of_inputs, args), **{key: _copy_of_inputs(value) for key, value in kwargs.items()})
    except Exception as error:
        if not is_refusal(error):
            raise
        refusal = error
    traceback.clear_frames(refusal.__traceback__)  # they hold the step's activations
    snapshot.restore()
    del snapshot
    state.way = _Way.FOR_KERNELS
    try:
        result = arguments.pass_to(step)
    except Exception as error:
        state.way = _Way.EXACT
        add_note(
            refusal, f"dp_patch has tried the step on replicas too, where it raised {type(error).__name__}: {error}"
        )
        raise refusal from refusal.__cause__
    state.has_fallen_back = True
    problem = (
        "calls a native kernel that cannot take the tensors of an exact call. So the Trainer has repeated its step on "
        f"replicas and stays there, {_ONE_SHARD}"
    )
    remedy = "For one device's result, give dp_patch.rowwise() the function or layer that calls the native kernel."
    warn_once(Site(type(model)), problem, remedy, topic="native kernel")
    return result


def _copy_of_inputs(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, MutableMapping) else value


def _way_of(trainer: Any) -> _Way:
    return _states[trainer].way if trainer in _states else _Way.STOCK


def _drive(accelerator: Any, state: _TrainerState, wrapper: Any, arguments: Arguments) -> Any:
    syncs = accelerator.sync_gradients or accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
    with no_sync(wrapper) if torch.is_grad_enabled() and not syncs else contextlib.nullcontext():
        if not accelerator.native_amp:
            return _call_model(state.way, wrapper, arguments)
        # The trainer leaves mixed precision to accelerate, to which it never shows a wrapped model.
        with accelerator.autocast():
            output = _call_model(state.way, wrapper, arguments)
        return importlib.import_module("accelerate.utils").convert_to_fp32(output)


def _call_model(way: _Way, wrapper: Any, arguments: Arguments) -> Any:
    if way is _Way.FOR_KERNELS:
        return one_loss.call_on_replicas(wrapper, arguments)
    return forward.run_forward(wrapper, arguments, "exact" if way is _Way.EXACT else "replicas")


def _with_one_loss(wrapped: AnyFunction, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    with gpu_count.read_as_one(_way_of(trainer) is not _Way.STOCK):
        return wrapped(trainer, *args, **kwargs)


@contextlib.contextmanager
def _loss_context(wrapped: AnyFunction, trainer: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """For a loss that a step computes by itself, or by a ``compute_loss`` that was assigned to the instance."""
    with gpu_count.read_as_one(_way_of(trainer) is not _Way.STOCK), wrapped(trainer, *args, **kwargs) as entered:
        yield entered


def _generating_step(wrapped: AnyFunction, trainer: Any, /, model: Any, *args: Any, **kwargs: Any) -> Any:
    """It calls ``generate`` on the bare model."""
    if _way_of(trainer) is not _Way.EXACT or not isinstance(model, DataParallel):
        return wrapped(trainer, model, *args, **kwargs)
    step = functools.partial(wrapped, trainer, model)
    return methods.call_exactly(model.module, step, Arguments(args, kwargs), machine.placement_for_method(model))
