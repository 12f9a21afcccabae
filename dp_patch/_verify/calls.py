"""What is to be compared: a call, and how to run it on one device and on all."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dp_patch import _torch
from dp_patch._choice import choose
from dp_patch._common import options
from dp_patch._common.arguments import tensors_among
from dp_patch._common.placement import Placement
from dp_patch._exact.arguments import on_device_0
from dp_patch._replicas.run import jobs
from dp_patch._wrapper import without_wrapper
from dp_patch._wrapper.forward import exactly_by_mode, is_written_for_replicas, run_forward, set_driver, way_inside
from dp_patch._wrapper.machine import devices_in_use, exists, fitted, listed_placement

Run = Callable[[Any, Any, Any], Any]  # (a copy of the model, args, kwargs) -> output


@dataclass(frozen=True)
class Call:
    """One call of a model.

    Attributes:
        is_exact: on all devices it is meant to run as an exact call.
        name: of the method.
        is_wrapped_by_us: the user has given ``model.module``.
    """

    model: nn.Module
    args: Any
    kwargs: Any
    devices: Sequence[torch.device]
    on_one_device: Run
    on_all_devices: Run
    is_exact: bool
    dim: int
    name: str = "forward"
    is_wrapped_by_us: bool = False


@dataclass
class Visits:
    """The ways to several devices that one run has come to.

    Attributes:
        stays_on_one_device: it must take none of them.
        devices_of_the_functional: those that it has asked of ``torch.nn.parallel.data_parallel``.
        has_reached_our_forward: the forward of a subclass has called ``DataParallel``'s.
    """

    stays_on_one_device: bool = False
    devices_of_the_functional: Sequence[torch.device] = ()
    has_reached_our_forward: bool = False


visits: ContextVar[Visits | None] = ContextVar("visits", default=None)


def stays_on_one_device() -> bool:
    """Whether this is the run to compare with, in which no call of a module may be shared out."""
    return (current := visits.get()) is not None and current.stays_on_one_device


def call_of(model: nn.Module, args: Any, kwargs: Any) -> Call:
    """The forward of a wrapper, or of a model with wrappers in it.

    Any other model runs as the option ``devices`` would run it, or else is wrapped for all devices.
    """
    if not (wrappers := wrappers_in(model)):
        if placement := without_wrapper.placement_for(model):
            run = functools.partial(without_wrapper.run, placement, type(model).__call__)
            return call_by(run, model, "forward", args, kwargs, placement, is_exact=True)
        return dataclasses.replace(call_of(_wrapped_for_all_devices(model), args, kwargs), is_wrapped_by_us=True)
    exactly = _way_of(model, args, kwargs, exactly_by_mode() if options.current else False)
    adds_code = has_own_forward(wrappers[0]) or any(vars(model)[name] for name in _torch.HOOKS)
    on_all = functools.partial(_on_all_devices, exactly)
    return _call_with_wrappers(model, args, kwargs, exactly, _as_it_is, on_all, adds_code)


def call_inside(wrapper: Any, args: Any, kwargs: Any, exactly: bool | None) -> Call:
    """A call that has come past the wrapper's hooks and its own forward, as :func:`run_forward` gets it."""
    exactly = _way_of(wrapper, args, kwargs, exactly)
    on_all = functools.partial(run_forward, exactly=exactly)
    return _call_with_wrappers(wrapper, args, kwargs, exactly, _by_plain_forward, on_all, adds_code=False)


def _way_of(model: Any, args: Any, kwargs: Any, exactly: bool | None) -> bool | None:
    """A copy does not know what the default has learned of the model, so ask for it."""
    if exactly is None and isinstance(model, _torch.DataParallel) and len(devices_in_use(model)) > 1:
        placement = fitted(listed_placement(model), model.module)
        return False if choose.is_for_shards(model.module, args, kwargs, placement) else None
    return exactly


def _call_with_wrappers(
    model: nn.Module, args: Any, kwargs: Any, exactly: bool | None, on_one: Run, on_all: Run, adds_code: bool
) -> Call:
    wrappers = wrappers_in(model)
    devices = max(map(devices_in_use, wrappers), key=len)
    is_exact = exactly is not False and not any(map(is_written_for_replicas, wrappers))
    if model is wrappers[0] and not (adds_code or is_written_for_replicas(model)):
        on_one = functools.partial(_without_wrapper, is_exact)
    return Call(model, args, kwargs, devices, _alone(on_one), on_all, is_exact, wrappers[0].dim if devices else 0)


def call_by(
    run: Run, model: nn.Module, name: str, args: Any, kwargs: Any, placement: Placement, *, is_exact: bool
) -> Call:
    """A call of a model without a wrapper. ``run`` makes it on the placement's devices, for any copy of the model."""

    def on_one_device(twin: nn.Module, args: Any, kwargs: Any) -> Any:
        if name != "forward":  # a step gets its arguments where the framework has put them
            return getattr(twin, name)(*args, **kwargs)
        with on_device_0(args, kwargs, placement.devices[0], moves_all=not is_exact) as (args, kwargs):
            return twin(*args, **kwargs)

    return Call(model, args, kwargs, placement.devices, _alone(on_one_device), run, is_exact, placement.dim, name)


def for_the_functional(call: Call, devices: Sequence[torch.device]) -> Call:
    """The call of a model that has turned out to use ``data_parallel``, and so needs no wrapper of ours."""
    if not call.is_wrapped_by_us:
        return call
    on_all = functools.partial(_without_wrapper, call.is_exact)
    return dataclasses.replace(call, devices=devices, on_all_devices=on_all)


def idle_devices(call: Call) -> list[torch.device]:
    """The devices that the model's wrappers list and the machine has, if the model lies on none of them."""
    wrappers = [wrapper for wrapper in wrappers_in(call.model) if wrapper.device_ids]
    devices = [device for wrapper in wrappers for device in listed_placement(wrapper).devices if exists(device)]
    return devices if set(devices).isdisjoint(call.devices) else []


def may_divide_unseen(call: Call) -> bool:
    """Whether a wrapper may run its replicas by means that a trial cannot watch."""
    wrappers = wrappers_in(call.model)
    return any(map(is_written_for_replicas, wrappers)) or (not options.current and any(map(has_own_forward, wrappers)))


def rows_of(call: Call) -> int | None:
    """The longest batch axis among the arguments."""
    tensors = [tensor for tensor in tensors_among((call.args, call.kwargs)) if -tensor.ndim <= call.dim < tensor.ndim]
    if any(tensor.is_nested for tensor in tensors):
        return None
    return max((tensor.shape[call.dim] for tensor in tensors), default=None)


def wrappers_in(model: nn.Module) -> list[Any]:
    return [module for module in _torch.modules_of(model) if isinstance(module, _torch.DataParallel)]


def has_own_forward(wrapper: Any) -> bool:
    subclasses = type(wrapper).__mro__[: type(wrapper).__mro__.index(_torch.DataParallel)]
    return any("forward" in vars(owner) for owner in (wrapper, *subclasses))


def _wrapped_for_all_devices(model: nn.Module) -> Any:
    """A wrapper over all devices, with the model's own first.

    It is built around a stand-in, since it may move its module.
    """
    first = next((weight.device.index for weight in _torch.parameters_of(model) if not weight.is_cpu), 0)
    wrapper = _torch.DataParallel(
        nn.Identity(), sorted(_torch.all_device_ids() or (), key=lambda index: index != first)
    )
    wrapper.module = model
    return wrapper


def _on_all_devices(exactly: bool | None, model: Any, args: Any, kwargs: Any) -> Any:
    for wrapper in wrappers_in(model):
        if options.current is None and not is_written_for_replicas(wrapper):
            wrapper.parallel_apply = functools.partial(_stock_apply, wrapper)
        elif options.current is not None:
            set_driver(wrapper, functools.partial(_noted_forward, exactly))
    return model(*args, **kwargs)


def _stock_apply(wrapper: Any, replicas: Sequence[nn.Module], args: Any, kwargs: Any) -> Any:
    """Stock's ``parallel_apply``, with its threads told about the comparison. For when dp_patch is disabled."""
    return _torch.DataParallel.parallel_apply(wrapper, jobs.observed(replicas), args, kwargs)


def _noted_forward(exactly: bool | None, wrapper: Any, args: Any, kwargs: Any) -> Any:
    if current := visits.get():
        current.has_reached_our_forward = True
    return run_forward(wrapper, args, kwargs, exactly=way_inside(exactly))


def _alone(run: Run) -> Run:
    """Make ``run`` keep every wrapper in the model, and the functional form, on its first device."""

    def run_alone(model: Any, args: Any, kwargs: Any) -> Any:
        if current := visits.get():
            current.stays_on_one_device = True
        for wrapper in wrappers_in(model):
            wrapper.device_ids = wrapper.device_ids[:1]
        return run(model, args, kwargs)

    return run_alone


def _as_it_is(model: Any, args: Any, kwargs: Any) -> Any:
    return model(*args, **kwargs)


def _by_plain_forward(wrapper: Any, args: Any, kwargs: Any) -> Any:
    return _torch.DataParallel.forward(wrapper, *args, **kwargs)


def _without_wrapper(is_exact: bool, wrapper: Any, args: Any, kwargs: Any) -> Any:
    """Stock's scatter moves all CPU tensors, also on one device. An exact call leaves some where they are."""
    with on_device_0(args, kwargs, devices_in_use(wrapper)[0], moves_all=not is_exact) as (args, kwargs):
        return wrapper.module(*args, **kwargs)
