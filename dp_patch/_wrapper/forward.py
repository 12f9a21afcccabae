"""What replaces ``DataParallel.forward`` and ``data_parallel``: it picks the way in which a call is run."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from torch import nn

from dp_patch import _torch
from dp_patch._common import options
from dp_patch._exact import call as exact
from dp_patch._exact.model import Model
from dp_patch._exact.scope import current_mode
from dp_patch._replicas import call
from dp_patch._replicas.pool import pool_of
from dp_patch._replicas.replica import is_replica
from dp_patch._replicas.running import current_replica
from dp_patch._sharded.partition import Devices
from dp_patch._wrapper import no_sync as _no_sync

Wrapper: TypeAlias = "nn.DataParallel[Any]"

_STEPS = ("scatter", "replicate", "parallel_apply", "gather")


# For the wrappers that a framework calls: what does so in place of the forward. None may refer to its wrapper.
Driver = Callable[[Wrapper, tuple[Any, ...], dict[str, Any]], Any]
drivers: weakref.WeakKeyDictionary[nn.Module, Driver] = weakref.WeakKeyDictionary()


@_torch.hidden_from_compiler
def forward(wrapped: Callable[..., Any], wrapper: Wrapper, /, *inputs: Any, **kwargs: Any) -> Any:
    if wrapper.device_ids and is_replica(wrapper):
        return wrapper.module(*inputs, **kwargs)  # nested: the outer wrapper has split the batch already
    if len(wrapper.device_ids) < 2:
        return wrapped(wrapper, *inputs, **kwargs)
    with _torch.profiled("DataParallel.forward"):
        if drivers and wrapper in drivers:
            return drivers[wrapper](wrapper, inputs, kwargs)
        return run_forward(wrapper, inputs, kwargs, exactly=_wants_exact())


def run_forward(wrapper: Wrapper, inputs: tuple[Any, ...], kwargs: dict[str, Any], *, exactly: bool) -> Any:
    if not exactly or is_written_for_replicas(wrapper):
        return call.forward(wrapper, inputs, kwargs)
    module, no_sync = wrapper.module, _no_sync.is_inside(wrapper)
    return _call_exactly(module, inputs, kwargs, wrapper.device_ids, wrapper.output_device, wrapper.dim, no_sync)


@_torch.hidden_from_compiler
def call_method(
    module: nn.Module,
    method: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    device_ids: Sequence[Any],
    *,
    dim: int = 0,
    no_sync: bool = False,
) -> Any:
    """Any function that uses ``module``, as an exact call. Where that cannot be, it runs as it is."""
    if len(device_ids) < 2 or current_replica() is not None or current_mode() is not None:
        return method(*args, **kwargs)
    devices, model = tuple(_torch.devices_of(device_ids)), Model.of(module)
    if not any(weight.device == devices[0] for weight in model.weights()):
        return method(*args, **kwargs)
    return exact.call(module, method, args, kwargs, _setting(module, model, devices, dim, no_sync))


def steps_are_exact() -> bool:
    """For frameworks' steps, and the wrapper's other methods."""
    return options.current is not None and options.value_of("mode") != "replicas"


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
    ids = (_torch.all_device_ids() if device_ids is None else device_ids) if _wants_exact() else None
    if not ids or len(ids) < 2 or is_replica(module):
        return wrapped(module, inputs, device_ids, output_device, dim, module_kwargs)
    args = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
    return _call_exactly(module, args, module_kwargs or {}, ids, output_device, dim, no_sync=False)


def is_written_for_replicas(wrapper: Wrapper) -> bool:
    """Whether a subclass or the instance has a step of its own."""
    return any(
        getattr(getattr(wrapper, name), "__func__", None) is not getattr(_torch.DataParallel, name) for name in _STEPS
    )


def _wants_exact() -> bool:
    return current_replica() is None and (options.value_of("mode") == "exact" or current_mode() is not None)


def _call_exactly(
    module: nn.Module,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    device_ids: Sequence[Any],
    output_device: Any,
    dim: int,
    no_sync: bool,
) -> Any:
    devices = tuple(_torch.devices_of(device_ids))
    output = devices[0] if output_device is None else _torch.output_device_of(output_device)
    outer = current_mode()
    if outer is not None and outer.scope.splitter.devices[0] == devices[0] == output:
        return module(*args, **kwargs)  # nested: the outer call shares this out too
    model = Model.of(module)
    call.check_devices(model.weights(), devices[0])
    setting = _setting(module, model, devices, dim, no_sync)
    return exact.call(module, module, args, kwargs, replace(setting, output_device=output, moves_arguments=True))


def _setting(module: nn.Module, model: Model, devices: Devices, dim: int, no_sync: bool) -> exact.Setting:
    pool = pool_of(module)
    pool.note_exact_call(model, devices)
    return exact.Setting(
        model, devices, dim, devices[0], pool.channel, no_sync, pool.used_weights, moves_arguments=False
    )
