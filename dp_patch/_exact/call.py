"""One exact call, from top to bottom."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._common.warnings import add_note
from dp_patch._exact import arguments, backward, entries, functions
from dp_patch._exact.log import WorkLog
from dp_patch._exact.model import Model
from dp_patch._exact.scope import CallScope
from dp_patch._exact.splitting import Splitter
from dp_patch._exact.weights import UsedWeights, Weights
from dp_patch._sharded.partition import Devices
from dp_patch._sharded.tensor import NO_MEMORY, plain_tensors_of, whole_of
from dp_patch._transport.channel import Channel


@dataclass(frozen=True)
class Setting:
    """What a call takes from its wrapper, and from the earlier calls of its module."""

    model: Model
    devices: Devices
    dim: int
    output_device: torch.device
    channel: Channel
    no_sync: bool
    used_weights: UsedWeights
    moves_arguments: bool  # as stock's forward does. Other methods get them where their caller has put them.


def call(module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any, setting: Setting) -> Any:
    device_0, backward.is_needed = setting.devices[0], True
    if not setting.channel.log.work:  # its first
        functions.rebind_early_names(setting.model.modules.values())
    given = arguments.tensors_among((args, kwargs))
    if setting.moves_arguments:
        args, kwargs = arguments.brought_to_device_0((args, kwargs), given, device_0)
    scope = _scope_for(module, given, setting)
    try:
        output = _run(function, args, kwargs, scope, setting.model)
        results = arguments.tensors_among(output)
        scope.log.warn_if_heavy(scope.weights.bytes_needed * (len(setting.devices) - 1) + _bytes_in(given + results))
    finally:
        scope.weights.remember()
        scope.log.write()
        setting.model.make_buffers_whole()
    _close_window(scope.weights, results)
    return output if setting.output_device == device_0 else arguments.delivered(output, setting.output_device)


def _scope_for(module: nn.Module, given: list[Tensor], setting: Setting) -> CallScope:
    model, devices = setting.model, setting.devices
    return CallScope(
        Splitter(devices, setting.dim, given),
        Weights(model.parameters, model.buffers, devices, setting.channel, setting.no_sync, setting.used_weights),
        WorkLog(module, setting.channel.log, devices),
        moves_host_tensors=any(tensor.is_cpu for tensor in given),
    )


def _run(function: Callable[..., Any], args: Any, kwargs: Any, scope: CallScope, model: Model) -> Any:
    if obstacle := _obstacle_in(model):
        scope.log.warn_unshared("obstacle", *obstacle)
        with scope.active():
            return entries.run_whole("the call", function, args, kwargs)
    try:
        if _torch.is_in_unseen_function():  # as under a reentrant checkpoint, whose outputs get their graph in C++
            with scope.active(), _torch.seen_function():
                output = function(*args, **kwargs)
            return arguments.map_tensors(whole_of, output, in_objects=True)
        with scope.active():
            return function(*args, **kwargs)
    except RuntimeError as error:
        if _torch.REFUSED_POINTER in str(error):
            add_note(error, NO_MEMORY)
        raise


def _close_window(weights: Weights, results: list[Tensor]) -> None:
    if weights.transport is not None and weights.transport.closes:
        weights.transport.close_after(part for result in results for part in plain_tensors_of(result))
    elif weights.transport is None and not weights.no_sync and any(result.requires_grad for result in results):
        weights.channel.held.deliver()  # this call sent no weight, so nothing in its backward would take them along


def _obstacle_in(model: Model) -> tuple[str, str] | None:
    """Why the whole call has to run on device 0, and what to do about it."""
    if _torch.is_tracing():
        return "is being traced, so this exact call runs on one device", "Trace the wrapped module itself."
    if _torch.is_scripted(type(next(iter(model.modules.values())))):
        return (
            "is TorchScript, which an exact call runs on one device",
            'Wrap the module that it was made from, or use mode="replicas".',
        )
    if any(map(_torch.has_old_backward_hook, model.modules.values())):
        return (
            "runs on one device in an exact call, because a module has a hook from register_backward_hook()",
            "Use register_full_backward_hook() instead.",
        )
    return None


def _bytes_in(tensors: list[Tensor]) -> int:
    return sum(tensor.numel() * tensor.dtype.itemsize for tensor in tensors)
