"""What is to be compared: a call, and how to run it on one device and on all."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dp_patch import _torch
from dp_patch._common import options
from dp_patch._common.arguments import tensors_among
from dp_patch._exact.arguments import bring_to_device_0
from dp_patch._replicas.run import jobs
from dp_patch._wrapper.forward import is_written_for_replicas, run_forward

Run = Callable[[Any, Any, Any], Any]  # (a copy of the model, args, kwargs) -> output


@dataclass(frozen=True)
class Call:
    """One call of a model.

    Attributes:
        name: of the method.
        is_exact: on all devices it runs as an exact call.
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


def call_of(model: nn.Module, args: Any, kwargs: Any, exactly: bool | None = None) -> Call:
    """The forward of a wrapper, or of a model with wrappers in it. A framework has decided ``exactly`` already."""
    wrappers = wrappers_in(model)
    ids = max((wrapper.device_ids for wrapper in wrappers), key=len)
    devices = _torch.devices_of(ids) if ids else []
    wants_exact = options.current is not None and options.value_of("mode") == "exact" if exactly is None else exactly
    is_exact = wants_exact and not any(map(is_written_for_replicas, wrappers))
    # Stock's scatter moves all CPU tensors, also on one device. An exact call leaves some where they are.
    needs_scatter = not is_exact and any(tensor.is_cpu for tensor in tensors_among((args, kwargs)))
    is_bare = model is wrappers[0] and not (needs_scatter or has_own_forward(model) or is_written_for_replicas(model))
    on_all = _forward if exactly is None else functools.partial(run_forward, exactly=exactly)
    return Call(
        model,
        args,
        kwargs,
        devices,
        _bare if is_bare else _on_first_device,
        on_all,
        is_exact,
        wrappers[0].dim if ids else 0,
    )


def wrappers_in(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, _torch.DataParallel)]


def wrapped_for_all_devices(model: nn.Module) -> Any:
    """The model's own device comes first. The wrapper is built around a stand-in, since it may move its module."""
    first = next((weight.device.index for weight in model.parameters() if not weight.is_cpu), 0)
    wrapper = _torch.DataParallel(nn.Identity(), sorted(_torch.all_device_ids() or (), key=lambda own: own != first))
    wrapper.module = model
    return wrapper


def has_own_forward(wrapper: Any) -> bool:
    subclasses = type(wrapper).__mro__[: type(wrapper).__mro__.index(_torch.DataParallel)]
    return any("forward" in vars(owner) for owner in (wrapper, *subclasses))


def _forward(model: Any, args: Any, kwargs: Any) -> Any:
    for wrapper in wrappers_in(model) if options.current is None else ():
        if not is_written_for_replicas(wrapper):
            wrapper.parallel_apply = functools.partial(_stock_apply, wrapper)
    return model(*args, **kwargs)


def _stock_apply(wrapper: Any, replicas: Sequence[nn.Module], args: Any, kwargs: Any) -> Any:
    """With dp_patch disabled, stock's threads must be told about the comparison."""
    return _torch.DataParallel.parallel_apply(wrapper, jobs.observed(replicas), args, kwargs)


def _on_first_device(model: Any, args: Any, kwargs: Any) -> Any:
    for wrapper in wrappers_in(model):
        wrapper.device_ids = wrapper.device_ids[:1]
    return model(*args, **kwargs)


def _bare(wrapper: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = bring_to_device_0((args, kwargs), wrapper.src_device_obj)
    return wrapper.module(*args, **kwargs)
