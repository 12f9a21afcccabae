"""What replaces ``DataParallel.forward`` and ``data_parallel``. It runs a call in the way that ``ways`` names."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from torch import nn

from dp_patch import _torch
from dp_patch._choice import choose
from dp_patch._common import options
from dp_patch._common.arguments import Arguments, map_arguments
from dp_patch._common.placement import Placement, check_devices
from dp_patch._common.values import MISSING
from dp_patch._exact import shortcut
from dp_patch._exact.arguments import on_device_0
from dp_patch._exact.call import call as exact_call
from dp_patch._exact.model import Model
from dp_patch._exact.scope import current_mode
from dp_patch._patching import AnyFunction
from dp_patch._replicas import by_steps
from dp_patch._replicas.call import call as call_on_replicas
from dp_patch._replicas.replica_dicts import is_replica
from dp_patch._replicas.state import module_data
from dp_patch._wrapper import machine, one_device, ways
from dp_patch._wrapper.construction import needing_a_module
from dp_patch._wrapper.no_sync import is_inside_no_sync
from dp_patch._wrapper.ways import Way

Wrapper: TypeAlias = "nn.DataParallel[Any]"

# What a framework runs in place of a wrapper's forward. It must not refer to that wrapper.
# An attribute of the wrapper would end up in its pickles.
drivers: weakref.WeakKeyDictionary[nn.Module, Callable[[Wrapper, Arguments], Any]] = weakref.WeakKeyDictionary()


def forward(wrapped: AnyFunction, wrapper: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    if _torch.is_exporting_strictly() and not one_device.has_own_scatter(wrapper):
        return wrapper.module(*args, **kwargs)  # the compiler reads this, and could not follow the rest
    return _forward(wrapped, wrapper, args, kwargs)


@_torch.hidden_from_compiler
def _forward(wrapped: AnyFunction, wrapper: Wrapper, args: Any, kwargs: Any) -> Any:
    model = wrapper.module
    if not isinstance(model, nn.Module):
        with needing_a_module(model):
            return wrapped(wrapper, *args, **kwargs)
    if wrapper.device_ids and is_replica(wrapper):
        return model(*args, **kwargs)  # nested: the outer wrapper has split the batch already
    if len(wrapper.device_ids) < 2 and not _torch.is_recorded(model) and _suits_stock(wrapper, model):
        return wrapped(wrapper, *args, **kwargs)
    arguments = Arguments(args, kwargs)
    with _torch.profiled("DataParallel.forward"):
        if drivers and wrapper in drivers:
            return drivers[wrapper](wrapper, arguments)
        return run_forward(wrapper, arguments, ways.of_call())


def run_forward(wrapper: Wrapper, arguments: Arguments, way: Way) -> Any:
    model = wrapper.module
    if _torch.is_recorded(model):
        return one_device.record(wrapper, arguments)
    form = None if way == "replicas" else _form_of(wrapper, model, arguments, way)
    if form and (output := shortcut.call(model, model, arguments, form, wrapper.src_device_obj)) is not MISSING:
        return output
    listed = machine.listed_placement(wrapper)._replace(form=form)
    placement = machine.fitted(listed, model)
    if placement is not listed:
        machine.warn_of_changes(listed, placement, model)
    if len(placement.devices) < 2:
        return one_device.call(wrapper, arguments, placement)
    if ways.goes_by_steps(way, wrapper):
        with contextlib.nullcontext(wrapper) if placement is listed else machine.wrapper_for(wrapper, placement) as own:
            return by_steps.forward(own, *arguments, placement.no_sync)
    return run_on_devices(model, arguments, placement, way)


def _form_of(wrapper: Wrapper, model: nn.Module, arguments: Arguments, way: Way) -> Hashable | None:
    """The call's key for the shortcut, if it may take that."""
    if not wrapper.device_ids or ways.has_own_steps(wrapper):
        return None
    device_0 = wrapper.src_device_obj
    if _torch.output_index_of(wrapper.output_device, device_0) != device_0.index:
        return None
    settings = way, options.value_of("shares"), module_data.revision, len(wrapper.device_ids), wrapper.dim
    hooks = way == "auto" and _torch.hooks_registered()  # the default has to see whether a new one is for shards
    return shortcut.form_of(model, arguments, device_0, hooks, *settings)


@_torch.hidden_from_compiler
def data_parallel(
    wrapped: AnyFunction,
    /,
    module: nn.Module,
    inputs: Any,
    device_ids: Sequence[Any] | None = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: dict[str, Any] | None = None,
) -> Any:
    if not isinstance(module, nn.Module):
        with needing_a_module(module):
            return wrapped(module, inputs, device_ids, output_device, dim, module_kwargs)
    way = ways.of_call()
    ids = _torch.all_device_ids() if device_ids is None else device_ids
    if not ids or len(ids) < 2 or is_replica(module) or ways.goes_by_steps(way):
        return wrapped(module, inputs, device_ids, output_device, dim, module_kwargs)
    if not isinstance(inputs, tuple):
        inputs = () if inputs is None else (inputs,)
    placement = Placement(tuple(_torch.devices_of(ids)), dim, output_device)
    return run_on_devices(module, Arguments(inputs, module_kwargs or {}), placement, way)


def run_on_devices(module: nn.Module, arguments: Arguments, placement: Placement, way: Way) -> Any:
    """Where a plain wrapper and ``data_parallel`` reach several devices. ``verify`` wraps this."""
    if way == "replicas":
        return call_on_replicas(module, None, arguments, placement)
    if way == "auto":
        return choose.call(module, arguments, placement)
    device_0 = placement.devices[0]
    outer = current_mode()
    stays = _torch.output_device_of(placement.output_device, device_0) == device_0
    if outer is not None and outer.scope.splitter.devices[0] == device_0 and stays:
        return arguments.pass_to(module)  # nested: the outer call shares this out too
    model = Model.of(module)
    check_devices(model.weights(), device_0)
    with on_device_0(arguments, device_0) as arguments:
        return exact_call(model, module, arguments, placement)


def scatter(wrapped: AnyFunction, wrapper: Wrapper, /, inputs: Any, kwargs: Any, device_ids: Any) -> Any:
    """Replace the wrapper's ``scatter``, for subclasses with a forward or a scatter of their own.

    Such a forward uses as many of its devices as there are shards, so it can do without the last ones.
    """
    if len(device_ids) == 1 and _torch.is_recording():  # stock's would put a call into Python in the program
        inputs, kwargs = map_arguments(one_device.mover_to(_torch.devices_of(device_ids)[0]), (inputs, kwargs or {}))
        return (inputs,), (kwargs,)
    if len(device_ids) > 1 and "src_device_obj" in vars(wrapper):  # a subclass need not have run stock's `__init__`
        devices = _torch.devices_of(device_ids, wrapper.src_device_obj.type)
        count = sum(map(machine.exists, devices))
        if 0 < count < len(devices) and all(map(machine.exists, devices[:count])):
            machine.warn_of_missing(devices, wrapper.module)
            device_ids = device_ids[:count]
    return wrapped(wrapper, inputs, kwargs, device_ids)


def replicate(wrapped: AnyFunction, wrapper: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """Replace the wrapper's ``replicate``, for subclasses with a forward of their own."""
    request = by_steps.Request(None, getattr(wrapper, "dim", 0), is_inside_no_sync(wrapper))
    return by_steps.with_request(request, wrapped, wrapper, *args, **kwargs)


def _suits_stock(wrapper: Wrapper, model: nn.Module) -> bool:
    """Whether a wrapper with at most one device finds that device, with the model on it."""
    if not wrapper.device_ids:
        return True
    device = wrapper.src_device_obj
    weight = _torch.first_weight_of(model)
    is_there = machine.exists(device) if weight is None else weight.device == device
    return is_there and wrapper.device_ids[0] in (device.index, device)
