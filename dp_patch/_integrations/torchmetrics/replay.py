"""torchmetrics: turning the calls that each replica made into the calls that one device makes."""

import functools
import numbers
import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._common.values import rebuild, weighted_mean
from dp_patch._common.walk import zip_items
from dp_patch._common.warnings import Site, warn_once
from dp_patch._integrations.deferred import Action, Arguments, DeferredCall, Replay, moved
from dp_patch._replicas.state.axes import sizes_along
from dp_patch._replicas.state.batch import Sizes


class _Unjoinable(Exception):
    pass


def plan(calls: list[list[DeferredCall]], replay: Replay) -> Iterator[Action]:
    """``reset`` and ``compute`` happen once, after every replica's updates before them."""
    marks = [[call for call in own if call.method in ("reset", "compute")] for own in calls]
    if len({tuple(call.method for call in own) for own in marks}) > 1:
        yield _in_turn(calls)
        return
    pending = [iter(own) for own in calls]
    updated = False
    for column in zip(*marks, strict=True):
        before = [list(iter(own.__next__, mark)) for own, mark in zip(pending, column, strict=True)]
        yield from _plan_updates(before, replay)
        updated = column[0].method == "compute" and (updated or any(before))
        yield list(column), functools.partial(_call_once, list(column), column[0].arguments, replay)
        if updated and len(calls) > 1:
            replay.afterwards.append(functools.partial(_warn_unless_logged, column[0], replay))
    yield from _plan_updates(list(map(list, pending)), replay)


def _plan_updates(calls: list[list[DeferredCall]], replay: Replay) -> Iterator[Action]:
    counts = tuple(map(len, calls))
    row_by_row = counts == replay.batch.weights and max(counts) > 1
    if row_by_row or len({tuple(call.method for call in own) for own in calls if own}) > 1:
        yield _in_turn(calls)
    else:
        for column in zip(*filter(None, calls), strict=True):
            yield list(column), functools.partial(_update, list(column), replay)


def _in_turn(calls: list[list[DeferredCall]]) -> Action:
    """Shard after shard, which is one device's order for a loop over the rows."""
    flat = list(chain(*calls))
    return flat, lambda: [call_source(call.target, call.method, call.arguments) for call in flat]


def _update(calls: list[DeferredCall], replay: Replay) -> None:
    metric, sizes = calls[0].target, tuple(replay.batch.weights[call.rank] for call in calls)
    try:
        arguments = _join([call.arguments for call in calls], metric, sizes, replay.batch.dim)
    except _Unjoinable:
        _update_by_shard(calls, sizes)
    else:
        _call_once(calls, arguments, replay)


def _call_once(calls: list[DeferredCall], arguments: Arguments, replay: Replay) -> None:
    result = call_source(calls[0].target, calls[0].method, arguments)
    for call in calls:
        replay.offer(call, result)


def _update_by_shard(calls: list[DeferredCall], sizes: Sizes) -> None:
    """As the processes of DDP would. The state is exact, and the value for the step is the shards' mean."""
    metrics, values = _metrics_in(calls[0].target), []
    for call in calls:
        call_source(call.target, call.method, call.arguments)
        values.append([metric._forward_cache for metric in metrics])
    for metric, own in zip(metrics, zip(*values, strict=True), strict=True) if calls[0].method == "forward" else ():
        if all(isinstance(value, Tensor) and value.shape == own[0].shape for value in own):
            metric._forward_cache = weighted_mean(own, sizes)


def call_source(metric: Any, method: str, arguments: Arguments) -> Any:
    args, kwargs = moved(arguments, device_of(metric))
    return getattr(metric, method)(*args, **kwargs)


def device_of(metric: Any) -> torch.device:
    """Where its arguments belong. A metric with list states may have been left on the host, and take any."""
    devices = (member.device for member in _metrics_in(metric) if member.device.type != "cpu")
    return next(devices, torch.device("cuda"))


def _metrics_in(module: Any) -> list[Any]:
    return [member for member in _torch.modules_of(module) if isinstance(member, sys.modules["torchmetrics"].Metric)]


def _join(shards: list[Arguments], metric: Any, sizes: Sizes, dim: int) -> Arguments:
    if len(shards) == 1:
        return shards[0]
    device_0 = device_of(metric)
    leaves = [[*shard.args, *shard.kwargs.values()] for shard in shards]
    if all(isinstance(leaf, numbers.Number) or getattr(leaf, "ndim", None) == 0 for leaf in chain(*leaves)):
        return _aggregate(moved(shards, device_0), metric, sizes)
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
        return torch.cat(moved(parts, device_0), axis)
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
    package = sys.modules["torchmetrics"]
    innermost = [member for member in _metrics_in(metric) if len(_metrics_in(member)) == 1]
    named = [dict(zip(("value", "weight"), shard.args, strict=False)) | shard.kwargs for shard in shards]
    if any("value" not in own or own.keys() != named[0].keys() for own in named):
        raise _Unjoinable
    values = [own["value"] for own in named]
    for kind, reduce in ((package.SumMetric, sum), (package.MaxMetric, max), (package.MinMetric, min)):
        if all(isinstance(member, kind) for member in innermost):
            return Arguments((reduce(values),), {})
    if not all(isinstance(member, package.MeanMetric | package.CatMetric) for member in innermost):
        raise _Unjoinable
    if "weight" not in named[0]:
        return Arguments((weighted_mean(values, sizes),), {})
    weights = [float(own["weight"]) for own in named]
    if not all(weights):
        raise _Unjoinable
    return Arguments((weighted_mean(values, weights), sum(weights)), {})


def _warn_unless_logged(call: DeferredCall, replay: Replay) -> None:
    if id(call) not in replay.consulted:
        warn_once(
            Site(type(call.target), "", "compute"),
            "was called on a replica after an update, so its result lacks the other devices' rows of this batch",
            "The metric itself has them all: call compute() after the forward or step.",
        )
