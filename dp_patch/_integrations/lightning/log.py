"""``self.log`` on replicas: each value is logged once, for the whole batch, on the calling thread."""

import functools
import inspect
import numbers
import weakref
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from torch import Tensor, nn

from dp_patch._common.arguments import moved_to
from dp_patch._common.values import weighted_mean
from dp_patch._integrations import deferred
from dp_patch._integrations.deferred import Action, Arguments, Calls, DeferredCall, Replay, frozen
from dp_patch._patching import AnyFunction
from dp_patch._replicas.running import current_replica

_signature = functools.cache(inspect.signature)
# By module and name: a `batch_size` that has been seen not to depend on the shard.
_fixed_sizes: weakref.WeakKeyDictionary[nn.Module, dict[str, int]] = weakref.WeakKeyDictionary()


def log(wrapped: AnyFunction, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    running = current_replica()
    if running is None and not _in_step_end(module):
        return wrapped(module, *args, **kwargs)
    options = dict(list(_signature(wrapped).bind(module, *args, **kwargs).arguments.items())[1:])
    value = options["value"]
    if running is None:
        is_spread = isinstance(value, Tensor) and value.ndim == 1 and 1 < len(value) <= module.trainer.num_devices
        return wrapped(module, **options | {"value": value.float().mean()} if is_spread else options)
    if isinstance(value, nn.Module):
        options["value"] = running.source_of(value)
    call = DeferredCall(_plan, running.source_of(module), options["name"], wrapped, frozen(Arguments((), options)))
    call.remember(value)
    deferred.defer(running, call)
    return None


def log_dict(wrapped: AnyFunction, module: Any, /, dictionary: Any, *args: Any, **kwargs: Any) -> Any:
    if current_replica() is None or getattr(module, "_fabric", None) is None:  # 1.8 has no Fabric
        return wrapped(module, dictionary, *args, **kwargs)
    # Under Fabric it would not go through `log`.
    for name, value in dictionary.items():
        module.log(name, value, *args, **kwargs)
    return None


def _in_step_end(module: Any) -> bool:
    """These hooks of Lightning 1.9 get a vector with one entry per device where one device has a scalar."""
    hook = getattr(module, "_current_fx_name", None) or ""
    return hook.endswith("_step_end") and getattr(module.trainer.strategy, "strategy_name", None) == "dp"


def _plan(calls: Sequence[Calls], shared: Replay) -> Iterator[Action]:
    if tuple(map(len, calls)) == shared.batch.weights and len(set(map(len, calls))) > 1:  # a loop over the rows
        columns = [[call] for own in calls for call in own]
    else:
        columns = [list(filter(None, column)) for column in zip_longest(*calls)]
    for column in columns:
        yield column, functools.partial(_log_once, column, shared)


def _log_once(calls: Calls, shared: Replay) -> None:
    first = calls[0]
    module = first.target
    options = dict(first.arguments.kwargs)
    weights = [shared.batch.weights[call.rank] for call in calls]
    sizes: list[Any] = [call.arguments.kwargs.get("batch_size") for call in calls]
    if None not in sizes and not _is_fixed(module, first.topic, sizes := list(map(int, sizes)), weights):
        options["batch_size"] = sum(sizes)
        weights = sizes if any(sizes) else weights
    whole = shared.whole(first.tensors[0], first.values[0]) if isinstance(options["value"], Tensor) else None
    if whole is None:
        values = moved_to([call.arguments.kwargs["value"] for call in calls], module.device)
        whole = _reduce(values, weights, options.get("reduce_fx", "mean"))
    first.method(module, **options | {"value": whole})


def _is_fixed(module: nn.Module, name: str, sizes: list[int], rows: list[int]) -> bool:
    """Whether ``batch_size`` is the loader's, or 1 to weight all batches alike, and not counted on the shard."""
    fixed = _fixed_sizes.setdefault(module, {})
    if len(set(sizes)) > 1:
        fixed.pop(name, None)
    elif sizes != rows and sizes[0] in (1, sum(rows)):
        fixed[name] = sizes[0]
    return fixed.get(name) == sizes[0]


def _reduce(values: list[Any], weights: Sequence[int], reduce_fx: Any) -> Any:
    first = values[0]
    if all(isinstance(value, dict) and value.keys() == first.keys() for value in values):
        return {key: _reduce([value[key] for value in values], weights, reduce_fx) for key in first}
    if len(values) == 1 or not all(map(_is_number, values)):
        # A metric has all the shards already. For anything else, Lightning has its own error.
        return next((value for value in values if not _is_number(value)), first)
    name = reduce_fx.lower() if isinstance(reduce_fx, str) else getattr(reduce_fx, "__name__", "")
    if reduction := {"sum": sum, "max": max, "min": min}.get(name):
        return reduction(values)  # type: ignore[operator]
    # The mean of no rows is NaN.
    return weighted_mean(*zip(*(pair for pair in zip(values, weights, strict=True) if pair[1]), strict=True))


def _is_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Number)
