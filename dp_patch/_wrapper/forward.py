"""What replaces ``DataParallel.forward`` and ``data_parallel``: it picks the way in which a call is run."""

import weakref
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, TypeAlias

from torch import nn

from dp_patch import _torch
from dp_patch._common import options
from dp_patch._common.placement import Placement, check_devices
from dp_patch._common.values import identical
from dp_patch._exact.arguments import bring_to_device_0
from dp_patch._exact.call import call as exact_call
from dp_patch._exact.model import Model
from dp_patch._exact.scope import current_mode
from dp_patch._patching import without_our_wrapper
from dp_patch._replicas import by_steps
from dp_patch._replicas.call import call as call_on_replicas
from dp_patch._replicas.pool import pool_of
from dp_patch._replicas.replica_dicts import is_replica
from dp_patch._replicas.running import current_replica
from dp_patch._wrapper.no_sync import is_inside_no_sync

Wrapper: TypeAlias = "nn.DataParallel[Any]"

_STEPS = ("scatter", "replicate", "parallel_apply", "gather")
_FUNCTIONS = ("scatter_kwargs", "replicate", "parallel_apply", "gather")
_last_stock_steps: list[Any] = []

# For the wrappers that a framework calls: what does so in place of the forward. None may refer to its wrapper.
Driver = Callable[[Wrapper, tuple[Any, ...], dict[str, Any]], Any]
drivers: weakref.WeakKeyDictionary[nn.Module, Driver] = weakref.WeakKeyDictionary()
# For `--verify`: it gets what `run_forward` is about to do.
observer: Callable[[Wrapper, tuple[Any, ...], dict[str, Any], bool], None] | None = None


@_torch.hidden_from_compiler
def forward(wrapped: Callable[..., Any], wrapper: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    if wrapper.device_ids and is_replica(wrapper):
        return wrapper.module(*args, **kwargs)  # nested: the outer wrapper has split the batch already
    if len(wrapper.device_ids) < 2:
        return wrapped(wrapper, *args, **kwargs)
    with _torch.profiled("DataParallel.forward"):
        if drivers and wrapper in drivers:
            return drivers[wrapper](wrapper, args, kwargs)
        return run_forward(wrapper, args, kwargs, exactly=_wants_exact())


def run_forward(wrapper: Wrapper, args: tuple[Any, ...], kwargs: dict[str, Any], *, exactly: bool) -> Any:
    if observer is not None:
        observer(wrapper, args, kwargs, exactly)
    if exactly and not is_written_for_replicas(wrapper):
        return _forward_exactly(wrapper.module, args, kwargs, placement_of(wrapper))
    if _has_stock_steps(wrapper):
        return call_on_replicas(wrapper.module, None, args, kwargs, placement_of(wrapper))
    return by_steps.forward(wrapper, args, kwargs, is_inside_no_sync(wrapper))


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
    placement = Placement(tuple(_torch.devices_of(ids)), dim, output_device)
    return _forward_exactly(module, args, module_kwargs or {}, placement)


def replicate(wrapped: Callable[..., Any], wrapper: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """The wrapper's method, for subclasses with a forward of their own."""
    request = by_steps.Request(None, getattr(wrapper, "dim", 0), is_inside_no_sync(wrapper))
    return by_steps.with_request(request, wrapped, wrapper, *args, **kwargs)


@_torch.hidden_from_compiler
def call_method(module: nn.Module, method: Callable[..., Any], args: Any, kwargs: Any, placement: Placement) -> Any:
    """Any function that uses ``module``, as an exact call. Where that cannot be, it runs as it is.

    It gets its arguments where its caller has put them, and returns on device 0.
    """
    if current_replica() is not None or current_mode() is not None:
        return method(*args, **kwargs)
    model = Model.of(module)
    if not any(weight.device == placement.devices[0] for weight in model.weights()):
        return method(*args, **kwargs)
    return _call_exactly(model, method, args, kwargs, placement._replace(output_device=None))


def placement_of(wrapper: Wrapper) -> Placement:
    devices = tuple(_torch.devices_of(wrapper.device_ids, wrapper.src_device_obj.type))
    return Placement(devices, wrapper.dim, wrapper.output_device, is_inside_no_sync(wrapper))


def steps_are_exact() -> bool:
    """For frameworks' steps, and the wrapper's other methods."""
    return options.current is not None and options.value_of("mode") != "replicas"


def is_written_for_replicas(wrapper: Wrapper) -> bool:
    """Whether a subclass or the instance has a step of its own."""
    if type(wrapper) is _torch.DataParallel and vars(wrapper).keys().isdisjoint(_STEPS):
        return False
    subclasses = takewhile(lambda kind: kind is not _torch.DataParallel, type(wrapper).__mro__)
    stock = vars(_torch.DataParallel)
    return any(
        own.get(name, stock[name]) is not stock[name] for own in map(vars, (wrapper, *subclasses)) for name in _STEPS
    )


def _has_stock_steps(wrapper: Wrapper) -> bool:
    """Whether nobody, other libraries included, expects to see them called."""
    steps = [vars(_torch.DataParallel)[name] for name in _STEPS]
    steps += map(vars(_torch.parallel_module("data_parallel")).get, _FUNCTIONS)
    steps.append(_torch.parallel_module("scatter_gather").scatter)
    if not identical(steps, _last_stock_steps):
        if not all(_torch.is_stock(without_our_wrapper(step)) for step in steps):
            return False
        _last_stock_steps[:] = steps
    return not is_written_for_replicas(wrapper)


def _wants_exact() -> bool:
    return current_replica() is None and (options.value_of("mode") == "exact" or current_mode() is not None)


def _forward_exactly(module: nn.Module, args: Any, kwargs: Any, placement: Placement) -> Any:
    device_0, outer = placement.devices[0], current_mode()
    stays = _torch.output_device_of(placement.output_device, device_0) == device_0
    if outer is not None and outer.scope.splitter.devices[0] == device_0 and stays:
        return module(*args, **kwargs)  # nested: the outer call shares this out too
    model = Model.of(module)
    check_devices(model.weights(), device_0)
    args, kwargs = bring_to_device_0((args, kwargs), device_0)
    return _call_exactly(model, module, args, kwargs, placement)


def _call_exactly(model: Model, function: Callable[..., Any], args: Any, kwargs: Any, placement: Placement) -> Any:
    pool = pool_of(model.source)
    pool.note_exact_call(model.modules, placement.devices)
    return exact_call(model, pool.channel, function, args, kwargs, placement)
