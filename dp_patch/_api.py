"""The public functions that need torch."""

import contextlib
from typing import Any

from torch import nn

from dp_patch import _torch
from dp_patch._common import warnings
from dp_patch._common.arguments import Arguments
from dp_patch._common.values import MISSING
from dp_patch._common.walk import TooLarge
from dp_patch._common.warnings import Site
from dp_patch._exact.rowwise import rowwise
from dp_patch._record import records_around
from dp_patch._replicas import pool
from dp_patch._replicas.copy_attributes.distribute import Distributor, find_cuts
from dp_patch._replicas.state import module_data
from dp_patch._replicas.state.declarations import declare, unmatched
from dp_patch._replicas.state.rules import AUTO, Split
from dp_patch._verify.calls import call_of
from dp_patch._verify.check import check
from dp_patch._verify.report import Verdict
from dp_patch._wrapper.report import Report, Row

__all__ = ["Split", "declare", "explain", "per_device", "release", "rowwise", "verify"]


def per_device(module: nn.Module, name: str) -> list[Any]:
    """The replicas' own values of an attribute, in device order.

    Where they have none of their own, as for a buffer, this is what each gets at its next call.
    A replica that lacks the attribute gives ``None``. A module that was never replicated gives one value.

    Args:
        module: the module that owns the attribute, or a ``DataParallel`` around it.
        name: the attribute's name.

    Example:
        >>> [len(shard) for shard in dp_patch.per_device(net, "features")]
        [6, 6]
    """
    _require_module("per_device", module)
    if isinstance(module, _torch.DataParallel) and name not in vars(module):
        module = module.module
    record = next((record for record in records_around(module) if id(module) in record.members), None)
    with record.lock if record else contextlib.nullcontext():
        stored = module_data.stored_of(module).get(name)
        if stored and stored.catch_up_with(vars(module).get(name, MISSING)):
            return [None if part is MISSING else part for part in stored.parts]
    value = getattr(module, name)
    idle = record and pool.find_pool(record)
    if record is None or not (idle and idle.last_batch):
        return [value]
    site = Site(type(module), "", name)
    devices = record.devices
    cuts = find_cuts(value, AUTO, module_data.batch_axes_of(module, name), idle.last_batch[0], site)
    with _torch.outside_inference_mode(grad=True), contextlib.suppress(TooLarge):
        replicas = [Distributor(devices[0], device, rank, lambda _: False) for rank, device in enumerate(devices)]
        return [replica.copy(value, cuts, private=False) if cuts else replica.move(value) for replica in replicas]
    return [value] * len(devices)


def explain(model: nn.Module) -> Report:
    """What dp_patch did for a model: each attribute that was written or translated, cache hits, and bytes.

    Args:
        model: a ``DataParallel``, the module that it wraps, or a module that contains either.

    Example:
        >>> print(dp_patch.explain(model))
    """
    _require_module("explain", model)
    model = _torch.model_in(model)
    paths = {id(module): path for path, module in _torch.named_modules(model)}
    logs = [(paths.get(id(record.source()), ""), record.log) for record in records_around(model)]
    idle = [
        Row(path, name, rule.label, "declared, but has matched nothing so far") for path, name, rule in unmatched(model)
    ]
    return Report(type(model).__name__, sorted(logs, key=lambda entry: entry[0]), idle)


def release(model: nn.Module) -> None:
    """Leave plain values on the source, deliver held gradients, and free the replicas. The model stays usable.

    Args:
        model: a ``DataParallel``, the module that it wraps, or a module that contains either.
    """
    _require_module("release", model)
    with warnings.Postponed():
        pool.release_with(records_around(model), _torch.modules_of(model))


def verify(model: nn.Module, /, *args: Any, **kwargs: Any) -> Verdict:
    """Run ``model(*args, **kwargs)`` on copies, on one device and on all, and compare outputs, gradients and state.

    The model, its gradients and the random generators are left as they were.

    Args:
        model: a ``DataParallel``, or a module that contains one. Any other module runs as the option
            ``devices`` would run it, or else is wrapped for all devices.

    Returns:
        A report, which is true if they agree. Otherwise it names the first module that differs, and the remedy.

    Example:
        >>> report = dp_patch.verify(model, images)
        >>> assert report, report
    """
    _require_module("verify", model)
    return check(call_of(model, Arguments(args, kwargs)))


def _require_module(function: str, value: object) -> None:
    if not isinstance(value, nn.Module):
        raise TypeError(
            f"dp_patch.{function}() takes a torch.nn.Module, not a {type(value).__name__}. Pass the model itself."
        )
