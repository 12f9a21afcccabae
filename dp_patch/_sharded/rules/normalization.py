"""Normalization layers."""

from typing import Any

import torch
import torch.nn.functional as F

from dp_patch._sharded import movement
from dp_patch._sharded.operands import Operand, find
from dp_patch._sharded.operation import EVERYWHERE, Key, Operation
from dp_patch._sharded.plans import (
    Assemble,
    Call,
    Listed,
    NoRule,
    Plan,
)
from dp_patch._sharded.rules import batch_norm
from dp_patch._sharded.table import all_but, leading, rule

_AFFINE: dict[Key, Any] = {"weight": EVERYWHERE, "bias": EVERYWHERE}
_RUNNING = ("running_mean", "running_var")


@rule("layer_norm", "input normalized_shape weight bias eps cudnn_enable")
@rule("rms_norm", "input normalized_shape weight eps")
def _layer_norm(operation: Operation) -> Plan:
    ndim, shape = operation.get(0).ndim, operation.get("normalized_shape")
    sharing = operation.align({0: leading(ndim, ndim - (1 if type(shape) is int else len(shape))), **_AFFINE})
    if operation.function is F.layer_norm:  # which only passes these on
        names = ("input", "normalized_shape", "weight", "bias", "eps")
        operation.function, operation.args, operation.kwargs = torch.layer_norm, list(map(operation.get, names)), {}
    return operation.assembled(sharing)


@rule("group_norm", "input num_groups weight bias eps cudnn_enabled")
def _group_norm(operation: Operation) -> Plan:
    return operation.share({0: leading(operation.get(0).ndim, 1), **_AFFINE})


@rule("prelu", "input weight")
def _prelu(operation: Operation) -> Plan:
    return operation.share({0: all_but(operation.get(0).ndim, 1), "weight": EVERYWHERE})


def _running_statistics(operation: Operation) -> list[Any]:
    running = [operation.get(name) for name in _RUNNING]
    if any(operand and operand.layout for operand in running) or (running[0] is None) != (running[1] is None):
        raise NoRule
    return running


@rule("F.instance_norm", writes=_RUNNING, writes_if="use_input_stats")
def _instance_norm(operation: Operation) -> Plan:
    axes = {0: leading(operation.get(0).ndim, 1), **_AFFINE}
    running = _running_statistics(operation)
    if running[0] is None or not operation.get("use_input_stats"):
        return operation.share(axes | dict.fromkeys(_RUNNING, EVERYWHERE))
    sharing = operation.align(axes)
    partition = sharing.partition

    def plan(call: Call) -> Any:
        """Each part updates a copy of the statistics, and the model gets their mean."""
        updated = [[tensor.to(device, copy=True) for device in partition.places] for tensor in call[running]]
        result = operation.with_arguments(**dict(zip(_RUNNING, map(Listed, updated), strict=True))).assembled(sharing)(
            call
        )
        for tensor, copies in zip(call[running], updated, strict=True):
            shares = [copy * (size / partition.total) for copy, size in zip(copies, partition.sizes, strict=True)]
            tensor.data.copy_(movement.stacked(shares, partition.device_0).sum(0))
        return result

    return plan


@rule("F.batch_norm", writes=_RUNNING, writes_if="training")
def _batch_norm(operation: Operation) -> Plan:
    layout = operation.spread()
    if not operation.get("training"):
        return operation.share({0: all_but(len(layout.shape), 1), **_AFFINE, **dict.fromkeys(_RUNNING, EVERYWHERE)})
    running, affine = _running_statistics(operation), list(map(operation.get, _AFFINE))
    per_channel, device_0 = find((affine, running), Operand), layout.partition.device_0
    momentum, eps, dtypes = (
        operation.get("momentum"),
        operation.get("eps"),
        (layout.dtype, batch_norm.widened(layout.dtype)),
    )
    if layout.axis == 1 or not layout.dtype.is_floating_point or not layout.shape.numel():
        raise NoRule
    if any(it.shape != layout.shape[1:2] or it.device != device_0 or it.dtype not in dtypes for it in per_channel):
        raise NoRule
    if not (isinstance(momentum, int | float) and isinstance(eps, int | float) and eps > 0):
        raise NoRule
    settings, assemble = batch_norm.Settings(layout, momentum, eps), Assemble(layout.axis, layout.partition)

    def plan(call: Call) -> Any:
        tensors = call.tensors
        weights = [operand and call.gathered(tensors[operand.slot]) for operand in affine]
        statistics = [tensors[operand.slot] for operand in running if operand]
        return assemble(batch_norm.normalize(tensors[0]._parts.use(), weights, statistics, settings, call.scope), call)

    return plan
