"""torchmetrics: turning the calls that each replica made into the calls that one device makes."""

import functools
import numbers
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torchmetrics import CatMetric, MaxMetric, MeanMetric, Metric, MinMetric, SumMetric

from dp_patch import _torch
from dp_patch._common.arguments import moved_to
from dp_patch._common.values import rebuild, weighted_mean
from dp_patch._common.walk import zip_items
from dp_patch._integrations.deferred import Action, Arguments, Calls, Replay
from dp_patch._replicas.state.axes import sizes_along
from dp_patch._replicas.state.batch import Sizes


class _Unjoinable(Exception):
    pass


def plan(calls: Sequence[Calls], replay: Replay) -> Iterator[Action]:
    """``reset`` and ``compute`` happen once, after every replica's updates before them."""
    marks = [[call for call in own if call.method in ("reset", "compute")] for own in calls]
    if len({tuple(call.method for call in own) for own in marks}) > 1:
        yield _in_turn(calls)
        return
    pending = [iter(own) for own in calls]
    for column in zip(*marks, strict=True):
        before = [list(iter(own.__next__, mark)) for own, mark in zip(pending, column, strict=True)]
        yield from _plan_updates(before, replay)
        yield column, functools.partial(_call_once, column, column[0].arguments, replay)
    yield from _plan_updates(list(map(list, pending)), replay)


def _plan_updates(calls: Sequence[Calls], replay: Replay) -> Iterator[Action]:
    counts = tuple(map(len, calls))
    row_by_row = counts == replay.batch.weights and max(counts) > 1
    if row_by_row or len({tuple(call.method for call in own) for own in calls if own}) > 1:
        yield _in_turn(calls)
    else:
        for column in zip(*filter(None, calls), strict=True):
            yield column, functools.partial(_update, column, replay)


def _in_turn(calls: Sequence[Calls]) -> Action:
    """Shard after shard, which is one device's order for a loop over the rows."""
    flat = list(chain(*calls))
    return flat, lambda: [call_source(call.target, call.method, call.arguments) for call in flat]


def _update(calls: Calls, replay: Replay) -> None:
    sizes = tuple(replay.batch.weights[call.rank] for call in calls)
    try:
        arguments = _join([call.arguments for call in calls], calls[0].target, sizes, replay.batch.dim)
    except _Unjoinable:
        _update_by_shard(calls, sizes)
    else:
        _call_once(calls, arguments, replay)


def _call_once(calls: Calls, arguments: Arguments, replay: Replay) -> None:
    result = call_source(calls[0].target, calls[0].method, arguments)
    for call in calls:
        replay.offer(call, result)


def _update_by_shard(calls: Calls, sizes: Sizes) -> None:
    """As the processes of DDP would. The state is exact, and the value for the step is the shards' mean."""
    metrics = metrics_in(calls[0].target)
    values = []
    for call in calls:
        call_source(call.target, call.method, call.arguments)
        values.append([metric._forward_cache for metric in metrics])
    if calls[0].method != "forward":
        return
    for metric, *own in zip(metrics, *values, strict=True):
        if all(isinstance(value, Tensor) and value.shape == own[0].shape for value in own):
            metric._forward_cache = weighted_mean(own, sizes)


def call_source(metric: Any, method: str, arguments: Arguments) -> Any:
    args, kwargs = moved_to(arguments, device_of(metric))
    return getattr(metric, method)(*args, **kwargs)


def device_of(metric: Any) -> torch.device:
    """Where its arguments belong. A metric with list states may have been left on the host, and take any."""
    devices = (member.device for member in metrics_in(metric) if member.device.type != "cpu")
    return next(devices, torch.device("cuda"))


def metrics_in(module: Any) -> list[Any]:
    return [member for member in _torch.modules_of(module) if isinstance(member, Metric)]


def _join(shards: list[Arguments], metric: Any, sizes: Sizes, dim: int) -> Arguments:
    if len(shards) == 1:
        return shards[0]
    device_0 = device_of(metric)
    leaves = [[*shard.args, *shard.kwargs.values()] for shard in shards]
    if all(isinstance(leaf, numbers.Number) or getattr(leaf, "ndim", None) == 0 for leaf in chain(*leaves)):
        return _aggregate(moved_to(shards, device_0), metric, sizes)
    lengths: set[Sizes] = set()
    joined: Arguments = _concatenate(shards, sizes, dim, device_0, lengths)
    # Flattened or masked rows will do, unless each may be a single sample without its batch axis.
    if len(lengths) != 1 or (max(sizes) == 1 and lengths != {sizes}):
        raise _Unjoinable
    return joined


def _concatenate(parts: list[Any], sizes: Sizes, dim: int, device_0: torch.device, lengths: set[Sizes]) -> Any:
    """``lengths`` gains those of everything that is concatenated."""
    first = parts[0]
    if any(type(part) is not type(first) for part in parts):
        raise _Unjoinable
    if isinstance(first, Tensor):
        axis = dim % first.ndim if first.ndim and sizes_along(parts, dim % first.ndim) == sizes else 0
        if (own_sizes := sizes_along(parts, axis)) is None:
            raise _Unjoinable
        lengths.add(own_sizes)
        return torch.cat(moved_to(parts, device_0), axis)
    if type(first) is list and tuple(map(len, parts)) == sizes:
        lengths.add(sizes)
        return list(chain(*parts))
    if type(first) in (dict, tuple, Arguments):
        if columns := zip_items(parts):
            return rebuild(first, [_concatenate(list(own), sizes, dim, device_0, lengths) for own in columns.values()])
        if not any(parts):
            return first
    elif isinstance(first, bool | str | None) and len(set(parts)) == 1:
        return first
    raise _Unjoinable


def _aggregate(shards: list[Arguments], metric: Any, sizes: Sizes) -> Arguments:
    """A shard's scalar is read as what the metric takes of it: its sum for a ``SumMetric``, and so on."""
    innermost = [member for member in metrics_in(metric) if len(metrics_in(member)) == 1]
    named = [dict(zip(("value", "weight"), shard.args, strict=False)) | shard.kwargs for shard in shards]
    if any("value" not in own or own.keys() != named[0].keys() for own in named):
        raise _Unjoinable
    values = [own["value"] for own in named]
    for kind, reduce in ((SumMetric, sum), (MaxMetric, max), (MinMetric, min)):
        if all(isinstance(member, kind) for member in innermost):
            return Arguments((reduce(values),), {})
    if not all(isinstance(member, MeanMetric | CatMetric) for member in innermost):
        raise _Unjoinable
    if "weight" not in named[0]:
        return Arguments((weighted_mean(values, sizes),), {})
    weights = [float(own["weight"]) for own in named]
    if not all(weights):
        raise _Unjoinable
    return Arguments((weighted_mean(values, weights), sum(weights)), {})
