"""Normalization layers. Batch norm gets the whole batch's statistics from each part's mean and variance."""

import math
from typing import Any

import torch
from torch import Tensor

from dp_patch._sharded import movement
from dp_patch._sharded.operation import EVERYWHERE, Key, NoRule, Operation, PerPart
from dp_patch._sharded.rules.reductions import moments
from dp_patch._sharded.table import all_but, leading, rule
from dp_patch._sharded.tensor import from_parts, parts_of

_AFFINE: dict[Key, Any] = {"weight": EVERYWHERE, "bias": EVERYWHERE}
_RUNNING = ("running_mean", "running_var")


@rule("layer_norm", "input normalized_shape weight bias eps cudnn_enable")
@rule("rms_norm", "input normalized_shape weight eps")
def _layer_norm(operation: Operation) -> Any:
    ndim = operation.get(0).ndim
    return operation.share({0: leading(ndim, ndim - len(operation.get("normalized_shape"))), **_AFFINE})


@rule("group_norm", "input num_groups weight bias eps cudnn_enabled")
def _group_norm(operation: Operation) -> Any:
    return operation.share({0: leading(operation.get(0).ndim, 1), **_AFFINE})


@rule("prelu", "input weight")
def _prelu(operation: Operation) -> Any:
    return operation.share({0: all_but(operation.get(0).ndim, 1), "weight": EVERYWHERE})


def _running_statistics(operation: Operation) -> list[Any]:
    running = [operation.get(name) for name in _RUNNING]
    if any(map(parts_of, running)) or (running[0] is None) != (running[1] is None):
        raise NoRule
    return running


@rule("F.instance_norm", writes=_RUNNING, writes_if="use_input_stats")
def _instance_norm(operation: Operation) -> Any:
    axes = {0: leading(operation.get(0).ndim, 1), **_AFFINE}
    running = _running_statistics(operation)
    if running[0] is None or not operation.get("use_input_stats"):
        return operation.share(axes | dict.fromkeys(_RUNNING, EVERYWHERE))
    sharing = operation.align(axes)
    partition = sharing.partition
    updated = [PerPart(own.to(device, copy=True) for device in partition.places) for own in running]
    for name, copies in zip(_RUNNING, updated, strict=True):
        operation.set(name, copies)
    result = operation.assemble(operation.each(partition), sharing)
    for own, copies in zip(running, updated, strict=True):
        shares = [copy * (size / partition.total) for copy, size in zip(copies, partition.sizes, strict=True)]
        own.data.copy_(movement.stacked(shares, partition.device_0).sum(0))
    return result


@rule("F.batch_norm", writes=_RUNNING, writes_if="training")
def _batch_norm(operation: Operation) -> Any:
    parts = operation.spread()
    ndim, partition = len(parts.shape), parts.partition
    if not operation.get("training"):
        return operation.share({0: all_but(ndim, 1), **_AFFINE, **dict.fromkeys(_RUNNING, EVERYWHERE)})
    running = _running_statistics(operation)
    weight, bias = (own if own is None else operation.gathered(own) for own in map(operation.get, _AFFINE))
    per_channel = [own for own in (weight, bias, *running) if own is not None]
    if parts.axis == 1 or any(own.shape != parts.shape[1:2] or own.device != partition.device_0 for own in per_channel):
        raise NoRule
    dtype = parts.tensors[0].dtype
    if not dtype.is_floating_point or any(own.dtype not in (dtype, _widened(dtype)) for own in per_channel):
        raise NoRule
    if not parts.shape.numel() or operation.get("eps") <= 0:
        raise NoRule

    dims = [0, *range(2, ndim)]
    variance, mean = moments(parts.use(), partition, dims)
    if running[0] is not None:
        count = math.prod(parts.shape[dim] for dim in dims)
        _update(running, (mean, variance * (count / (count - 1))), operation.get("momentum"))
    scale = (variance + operation.get("eps")).rsqrt()
    scale = scale if weight is None else scale * weight.view_as(scale)
    shift = -mean * scale if bias is None else bias.view_as(scale) - mean * scale
    pairs = map(Tensor.unbind, operation.copies(torch.stack([shift, scale]), partition))
    results = [torch.addcmul(pair[0], part, pair[1]).to(dtype) for part, pair in zip(parts.tensors, pairs, strict=True)]
    return from_parts(results, parts.axis, partition)


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _update(running: list[Tensor], batch: tuple[Tensor, Tensor], momentum: float) -> None:
    """Past the version counter, as torch's kernel does it: an earlier graph may have saved these."""
    for own, new in zip(running, batch, strict=True):
        own.data.mul_(1 - momentum).add_(new.detach().flatten(), alpha=momentum)
