"""The Hugging Face ``Trainer`` on several GPUs in one process.

Its own arithmetic assumes that every device has got an equal share of the labels. Here the wrapper returns what
the model returns on one device instead, and the ``Trainer`` computes its loss as it does on one device.
"""

import functools
import importlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch._integrations.common.nested import map_leaves
from dp_patch._integrations.common.outputs import Joiner
from dp_patch._integrations.common.shards import (
    Arguments,
    Sizes,
    count_rows,
    divide,
    run_shards,
    shard_sizes,
    warn_unsplit,
)
from dp_patch._patching import Patches
from dp_patch._seams import deliver_gradients

Wrapped = Callable[..., Any]

_IGNORED_LABEL = -100


@dataclass
class _Setting:
    """What a wrapper needs to know of its trainer."""

    accelerator: Any
    shifts_labels: bool
    per_sample: dict[str, bool] = field(default_factory=dict)


_settings: weakref.WeakKeyDictionary[nn.Module, _Setting] = weakref.WeakKeyDictionary()  # by wrapper
_trainers: weakref.WeakSet[Any] = weakref.WeakSet()  # whose latest wrapper is ours


def apply(package: ModuleType, patches: Patches) -> None:
    trainer = package.Trainer
    patches.on_undo(_restore_wrappers)
    patches.wrap(trainer, "_wrap_model", _wrap_model)
    counting = "_get_num_items_in_batch" if hasattr(trainer, "_get_num_items_in_batch") else "get_batch_samples"
    for method in (counting, "prediction_step", "compute_loss"):
        patches.wrap(trainer, method, _as_on_one_device)
    patches.wrap(trainer, "training_step", _training_step)
    if hasattr(package, "Accelerator"):  # without accelerate, no Trainer can be made
        patches.wrap(package.Accelerator, "unscale_gradients", _after_delivery)  # clipping starts with it
        patches.wrap(importlib.import_module("accelerate.optimizer").AcceleratedOptimizer, "step", _after_delivery)


def _wrap_model(wrapped: Wrapped, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    model = wrapped(trainer, *args, **kwargs)
    _trainers.discard(trainer)
    if type(model) in (nn.DataParallel, DataParallel) and model is not trainer.model and len(model.device_ids) > 1:
        model.__class__ = DataParallel
        _settings[model] = _Setting(trainer.accelerator, getattr(trainer, "_loss_shifts_labels", False))
        _trainers.add(trainer)
    return model


def _restore_wrappers() -> None:
    for wrapper in list(_settings):
        wrapper.__class__ = nn.DataParallel
    _settings.clear()
    _trainers.clear()


def _as_on_one_device(wrapped: Wrapped, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if trainer not in _trainers:
        return wrapped(trainer, *args, **kwargs)
    count, trainer.args._n_gpu = trainer.args.n_gpu, 1
    try:
        return wrapped(trainer, *args, **kwargs)
    finally:
        trainer.args._n_gpu = count


def _training_step(wrapped: Wrapped, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With several GPUs the trainer takes the mean of the loss, and programs rely on that for per-sample losses."""
    if trainer not in _trainers:
        return wrapped(trainer, *args, **kwargs)
    attributes, compute_loss = vars(trainer), trainer.compute_loss
    was_own = "compute_loss" in attributes

    @functools.wraps(compute_loss)
    def mean_loss(*args: Any, **kwargs: Any) -> Any:
        loss = compute_loss(*args, **kwargs)
        return loss.mean() if isinstance(loss, Tensor) and loss.ndim else loss

    attributes["compute_loss"] = mean_loss
    try:
        return _as_on_one_device(wrapped, trainer, *args, **kwargs)
    finally:
        if was_own:
            attributes["compute_loss"] = compute_loss
        else:
            del attributes["compute_loss"]


def _after_delivery(wrapped: Wrapped, /, *args: Any, **kwargs: Any) -> Any:
    for wrapper in list(_settings):
        deliver_gradients(wrapper)
    return wrapped(*args, **kwargs)


class DataParallel(nn.DataParallel[Any]):
    """The class of the trainer's wrapper while dp_patch is enabled."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return object.__new__, (nn.DataParallel,), self.__getstate__()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        accelerator = _settings[self].accelerator
        if not accelerator.native_amp:
            return self._forward(args, kwargs)
        # The trainer leaves mixed precision to accelerate, to which it never shows a wrapped model.
        with accelerator.autocast():
            return importlib.import_module("accelerate.utils").convert_to_fp32(self._forward(args, kwargs))

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        setting, arguments = _settings[self], Arguments(args, kwargs)
        rows = count_rows(arguments)
        if rows is None:
            warn_unsplit(self.module, "forward")
            return self.module(*args, **kwargs)
        devices = [torch.device(self.src_device_obj.type, index) for index in self.device_ids]
        sizes = shard_sizes(rows, len(devices))
        shards, weights = divide(arguments, sizes, devices), _count_labels(kwargs, sizes, setting.shifts_labels)
        # Not every model that accepts this divides by it. With each shard's share, the weighted mean is right for both.
        for shard, weight in zip(shards, weights, strict=True):
            if weight and shard.kwargs.get("num_items_in_batch") is not None:
                shard.kwargs["num_items_in_batch"] = shard.kwargs["num_items_in_batch"] * (weight / sum(weights))
        outputs = run_shards(self.module, _call, shards, devices, _is_accumulating(setting.accelerator))
        joiner = Joiner(type(self.module), "forward", devices[0], sizes, weights, setting.per_sample, ["['loss']"])
        return joiner.join(outputs)


def _call(replica: nn.Module, shard: Arguments) -> Any:
    cache = importlib.import_module("transformers.cache_utils").Cache
    # A shard's keys and values are of no use for the batch, and the trainer never reads them.
    return map_leaves(replica(*shard.args, **shard.kwargs), lambda leaf: None if isinstance(leaf, cache) else leaf)


def _count_labels(inputs: dict[str, Any], sizes: Sizes, shifted: bool) -> Sizes:
    """How much each shard contributes to a mean over the batch's labels."""
    labels = inputs.get("shift_labels", inputs.get("labels"))
    if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.shape[:1] != (sum(sizes),):
        return sizes
    if shifted and labels.ndim > 1 and "shift_labels" not in inputs:
        labels = labels[..., 1:]
    counts = torch.stack([shard.sum() for shard in (labels != _IGNORED_LABEL).split(list(sizes))]).tolist()
    return tuple(counts) if any(counts) else sizes


def _is_accumulating(accelerator: Any) -> bool:
    syncs = accelerator.sync_gradients or accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
    return torch.is_grad_enabled() and not syncs
