"""What replaces ``DataParallel.forward`` and ``data_parallel``: it picks the way in which a call is run."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from itertools import takewhile
from typing import Any, TypeAlias

from torch import nn

from dp_patch import _torch
from dp_patch._choice import choose
from dp_patch._common import options
from dp_patch._common.arguments import map_arguments
from dp_patch._common.placement import Placement, check_devices
from dp_patch._common.values import MISSING, identical
from dp_patch._common.warnings import EXACT_REMEDY, advising, exact_remedy
from dp_patch._exact import shortcut
from dp_patch._exact.arguments import on_device_0
from dp_patch._exact.call import call as exact_call
from dp_patch._exact.device_count import DeviceCount
from dp_patch._exact.model import Model
from dp_patch._exact.scope import current_mode
from dp_patch._patching import without_our_wrapper
from dp_patch._replicas import by_steps
from dp_patch._replicas.call import call as call_on_replicas
from dp_patch._replicas.replica_dicts import is_replica
from dp_patch._replicas.running import current_replica
from dp_patch._replicas.state import module_data
from dp_patch._wrapper import machine, one_device
from dp_patch._wrapper.construction import needing_a_module
from dp_patch._wrapper.no_sync import is_inside_no_sync

Wrapper: TypeAlias = "nn.DataParallel[Any]"

_STEPS = ("scatter", "replicate", "parallel_apply", "gather")
_FUNCTIONS = ("scatter_kwargs", "replicate", "parallel_apply", "gather")
_last_stock_steps: list[Any] = []

# What a framework runs in place of a wrapper's forward. It must not refer to that wrapper.
Driver = Callable[[Wrapper, tuple[Any, ...], dict[str, Any]], Any]
# Gets the arguments of `run_forward` before each call.
Observer = Callable[[Wrapper, tuple[Any, ...], dict[str, Any], bool | None], None]
_drivers: weakref.WeakKeyDictionary[nn.Module, Driver] = weakref.WeakKeyDictionary()
_observers: list[Observer] = []


def set_driver(wrapper: Wrapper, driver: Driver) -> None:
    _drivers[wrapper] = driver


def remove_driver(wrapper: Wrapper) -> None:
    _drivers.pop(wrapper, None)


def has_driver(wrapper: Wrapper) -> bool:
    return wrapper in _drivers


def add_observer(observer: Observer) -> None:
    _observers.append(observer)


def forward(wrapped: Callable[..., Any], wrapper: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    if _torch.is_exporting_strictly() and not one_device.has_own_scatter(wrapper):
        return wrapper.module(*args, **kwargs)  # the compiler reads this, and could not follow the rest
    return _forward(wrapped, wrapper, args, kwargs)


@_torch.hidden_from_compiler
def _forward(wrapped: Callable[..., Any], wrapper: Wrapper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    model = wrapper.module
    if not isinstance(model, nn.Module):
        with needing_a_module(model):
            return wrapped(wrapper, *args, **kwargs)
    if wrapper.device_ids and is_replica(wrapper):
        return model(*args, **kwargs)  # nested: the outer wrapper has split the batch already
    if len(wrapper.device_ids) < 2 and not _torch.is_recorded(model) and _suits_stock(wrapper, model):
        return wrapped(wrapper, *args, **kwargs)
    with _torch.profiled("DataParallel.forward"):
        if _drivers and wrapper in _drivers:
            return _drivers[wrapper](wrapper, args, kwargs)
        return run_forward(wrapper, args, kwargs, exactly=way_inside(exactly_by_mode()))


def run_forward(wrapper: Wrapper, args: tuple[Any, ...], kwargs: dict[str, Any], *, exactly: bool | None) -> Any:
    """With ``exactly=None``, the default chooses the way."""
    model = wrapper.module
    if _torch.is_recorded(model):
        return one_device.record(wrapper, args, kwargs)
    form = None if exactly is False else _form_of(wrapper, model, args, kwargs, exactly)
    if form and (output := shortcut.call(model, model, args, kwargs, form, wrapper.src_device_obj)) is not MISSING:
        return output
    listed = machine.listed_placement(wrapper)._replace(form=form)
    placement = machine.fitted(listed, model)
    if placement is not listed:
        machine.warn_of_changes(listed, placement, model)
    if len(placement.devices) < 2:
        return one_device.call(wrapper, args, kwargs, placement)
    for observer in _observers:
        observer(wrapper, args, kwargs, exactly)
    if exactly and not is_written_for_replicas(wrapper):
        return _forward_exactly(model, args, kwargs, placement)
    if _are_steps_stock() and not is_written_for_replicas(wrapper):
        if exactly is None:
            return choose.call(model, args, kwargs, placement)
        return call_on_replicas(model, None, args, kwargs, placement)
    with (
        advising(exact_remedy() if is_written_for_replicas(wrapper) else EXACT_REMEDY),
        contextlib.nullcontext(wrapper) if placement is listed else machine.wrapper_for(wrapper, placement) as fitting,
    ):
        return by_steps.forward(fitting, args, kwargs, placement.no_sync)


def _form_of(wrapper: Wrapper, model: nn.Module, args: Any, kwargs: Any, exactly: bool | None) -> Hashable | None:
    if _observers or not wrapper.device_ids or is_written_for_replicas(wrapper):
        return None
    device_0 = wrapper.src_device_obj
    if _torch.output_index_of(wrapper.output_device, device_0) != device_0.index:
        return None
    settings = exactly, options.value_of("shares"), module_data.revision, len(wrapper.device_ids), wrapper.dim
    hooks = exactly is None and _torch.hooks_registered()  # the default has to see whether a new one is for shards
    return shortcut.form_of(model, args, kwargs, device_0, hooks, *settings)


@_torch.hidden_from_compiler
def data_parallel(
    wrapped: Callable[..., Any],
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
    exactly, ids = way_inside(exactly_by_mode()), _torch.all_device_ids() if device_ids is None else device_ids
    on_replicas = exactly is False or (exactly is None and not _are_steps_stock())
    if on_replicas or not ids or len(ids) < 2 or is_replica(module):
        with advising(EXACT_REMEDY):
            return wrapped(module, inputs, device_ids, output_device, dim, module_kwargs)
    placement = Placement(tuple(_torch.devices_of(ids)), dim, output_device)
    run = _forward_exactly if exactly else choose.call
    return run(module, as_arguments(inputs), module_kwargs or {}, placement)


def as_arguments(inputs: Any) -> tuple[Any, ...]:
    """The positional arguments that ``data_parallel`` makes of its ``inputs``."""
    return inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)


def scatter(wrapped: Callable[..., Any], wrapper: Wrapper, /, inputs: Any, kwargs: Any, device_ids: Any) -> Any:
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


def replicate(wrapped: Callable[..., Any], wrapper: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """Replace the wrapper's ``replicate``, for subclasses with a forward of their own."""
    request = by_steps.Request(None, getattr(wrapper, "dim", 0), is_inside_no_sync(wrapper))
    return by_steps.with_request(request, wrapped, wrapper, *args, **kwargs)


@_torch.hidden_from_compiler
def call_method(module: nn.Module, method: Callable[..., Any], args: Any, kwargs: Any, placement: Placement) -> Any:
    """Run any function that uses ``module`` as an exact call. Where that cannot be, it runs as it is.

    It gets its arguments where its caller has put them, and returns on device 0.
    """
    is_nested = current_replica() is not None or current_mode() is not None
    if is_nested or len(placement.devices) < 2 or _torch.is_recorded(module):
        return method(*args, **kwargs)
    model = Model.of(module)
    if not any(weight.device == placement.devices[0] for weight in model.weights()):
        return method(*args, **kwargs)
    chosen = DeviceCount(model, args, kwargs, placement, method=getattr(method, "__name__", "forward"))
    return exact_call(model, method, args, kwargs, placement._replace(output_device=None), chosen)


def placement_of(wrapper: Wrapper) -> Placement:
    """Where a method of the wrapper's model runs."""
    return machine.fitted_for_method(machine.listed_placement(wrapper), wrapper.module)


def steps_are_exact() -> bool:
    """Whether frameworks' steps, and methods of the model other than ``forward``, run as exact calls."""
    return options.current is not None and options.value_of("mode") != "replicas"


def is_written_for_replicas(wrapper: Wrapper) -> bool:
    """Whether a subclass or the instance has a step of its own."""
    if type(wrapper) is _torch.DataParallel and vars(wrapper).keys().isdisjoint(_STEPS):
        return False
    subclasses = takewhile(lambda kind: kind is not _torch.DataParallel, type(wrapper).__mro__)
    stock = vars(_torch.DataParallel)
    return any(
        namespace.get(name, stock[name]) is not stock[name]
        for namespace in map(vars, (wrapper, *subclasses))
        for name in _STEPS
    )


def _suits_stock(wrapper: Wrapper, model: nn.Module) -> bool:
    """Whether a wrapper with at most one device finds that device, with the model on it."""
    if not wrapper.device_ids:
        return True
    device, weight = wrapper.src_device_obj, _torch.first_weight_of(model)
    is_there = machine.exists(device) if weight is None else weight.device == device
    return is_there and wrapper.device_ids[0] in (device.index, device)


def _are_steps_stock() -> bool:
    """Whether scatter, replicate, parallel_apply and gather are all torch's, so nobody expects to see them called."""
    steps = [vars(_torch.DataParallel)[name] for name in _STEPS]
    steps += map(vars(_torch.parallel_module("data_parallel")).get, _FUNCTIONS)
    steps.append(_torch.parallel_module("scatter_gather").scatter)
    if not identical(steps, _last_stock_steps):
        if not all(_torch.is_stock(without_our_wrapper(step)) for step in steps):
            return False
        _last_stock_steps[:] = steps
    return True


def way_inside(exactly: bool | None) -> bool | None:
    """A call inside another goes the same way. Any other goes as given."""
    if current_replica() is not None:
        return False
    return True if current_mode() is not None else exactly


def exactly_by_mode() -> bool | None:
    return {"exact": True, "replicas": False}.get(options.value_of("mode"))


def _forward_exactly(module: nn.Module, args: Any, kwargs: Any, placement: Placement) -> Any:
    device_0, outer = placement.devices[0], current_mode()
    stays = _torch.output_device_of(placement.output_device, device_0) == device_0
    if outer is not None and outer.scope.splitter.devices[0] == device_0 and stays:
        return module(*args, **kwargs)  # nested: the outer call shares this out too
    model = Model.of(module)
    check_devices(model.weights(), device_0)
    with on_device_0(args, kwargs, device_0) as (args, kwargs):
        return exact_call(model, module, args, kwargs, placement)
