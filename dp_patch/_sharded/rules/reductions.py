"""Operators that reduce axes. Across the split axis, each device reduces its part and device 0 combines them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dp_patch._sharded import movement
from dp_patch._sharded.operation import NoRule, Operation, PerPart
from dp_patch._sharded.partition import Partition
from dp_patch._sharded.rules.pointwise import pointwise
from dp_patch._sharded.table import define, dims_of, rule

Across = Callable[[Operation, tuple[int, ...]], Any]


def _reduce(operation: Operation, across: Across | None = None, default: int | None = None) -> Any:
    parts, dim = operation.spread(), operation.get("dim", default)
    ndim = len(parts.shape)
    if dim is not None and not (dims := dims_of(dim, ndim)):
        raise NoRule  # operators disagree on what no axes means
    if dim is None:
        dims = tuple(range(ndim))
    if parts.axis in dims:
        if across is None:
            raise NoRule
        return across(operation, dims)
    lost = 0 if operation.get("keepdim") else sum(own < parts.axis for own in dims)
    return operation.share({0: [parts.axis - lost if axis == parts.axis else None for axis in range(ndim)]})


def _partials(operation: Operation) -> Tensor:
    parts = operation.spread()
    operation.set(0, PerPart(parts.use()))
    return movement.stacked(operation.each(parts.partition), parts.partition.device_0)


def _again(combine: Callable[[Tensor], Tensor]) -> Across:
    def across(operation: Operation, dims: tuple[int, ...]) -> Tensor:
        partials = _partials(operation)
        return combine(partials).to(partials.dtype)

    return across


def widened(tensor: Tensor) -> Tensor:
    """Kernels add up half-precision numbers in single precision, and so must we."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _weighted(partials: Tensor, partition: Partition) -> Tensor:
    """The mean along the first axis, which has an entry for each part."""
    if len(set(partition.sizes)) == 1:
        return widened(partials).mean(0)
    terms = (own * (size / partition.total) for own, size in zip(widened(partials), partition.sizes, strict=True))
    return functools.reduce(torch.add, terms)  # type: ignore[no-any-return]


def _mean(operation: Operation, dims: tuple[int, ...]) -> Tensor:
    partition = operation.spread().partition
    partials = _partials(operation)
    return _weighted(partials, partition).to(partials.dtype)


def moments(tensors: Sequence[Tensor], partition: Partition, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The biased variance and the mean over axes that include the split one, on device 0, with those axes kept."""
    pairs = [torch.stack(torch.var_mean(widened(part), list(dims), correction=0, keepdim=True)) for part in tensors]
    variances, means = movement.stacked(pairs, partition.device_0).unbind(1)
    mean = _weighted(means, partition)
    return _weighted(variances + (means - mean).square(), partition), mean


def _spread_of_values(operation: Operation, dims: tuple[int, ...]) -> Any:
    parts, name = operation.spread(), operation.function.__name__
    dtype, correction = parts.tensors[0].dtype, operation.get("correction")
    if correction is None:
        correction = int(operation.get("unbiased") is not False)
    count = math.prod(parts.shape[dim] for dim in dims)
    if not dtype.is_floating_point or count <= correction:
        raise NoRule
    variance, mean = moments(parts.use(), parts.partition, dims)
    variance = variance * (count / (count - correction))
    if name.startswith("std"):  # whose gradient is 0 where all values are equal
        variance = variance.masked_fill(variance == 0, 1).sqrt().masked_fill(variance == 0, 0)
    results = [(own if operation.get("keepdim") else own.squeeze(dims)).to(dtype) for own in (variance, mean)]
    return tuple(results) if name.endswith("_mean") else results[0]


def _extreme(combine: Callable[[Tensor], Tensor]) -> Across:
    def across(operation: Operation, dims: tuple[int, ...]) -> Tensor:
        if torch.is_grad_enabled() and operation.spread().requires_grad:
            raise NoRule  # equal values share the gradient evenly, whichever parts they are in
        return combine(_partials(operation))

    return across


def _norm(operation: Operation, dims: tuple[int, ...]) -> Tensor:
    order = operation.get("ord", operation.get("p"))
    order = 2 if order in (None, "fro") else order
    if not isinstance(order, int | float) or not 1 <= order < math.inf:
        raise NoRule
    if not (torch.is_grad_enabled() and operation.spread().requires_grad):
        partials = _partials(operation)
        return torch.linalg.vector_norm(partials, order, 0).to(partials.dtype)  # type: ignore[no-any-return]
    # The norm of a part that is all zeros has no second derivative, though the whole's may.
    parts, keepdim = operation.spread(), bool(operation.get("keepdim"))
    operation.set(0, parts.tensors[0].detach())
    dtype = operation.function(*operation.args, **operation.kwargs).dtype  # and torch's errors
    terms = [widened(part) if part.is_complex() else widened(part.to(dtype)) for part in parts.use()]
    powers = [
        (own if order == 2 and not own.is_complex() else own.abs()).pow(order).sum(dims, keepdim) for own in terms
    ]
    total = movement.stacked(powers, parts.partition.device_0).sum(0)
    return total.masked_fill(total == 0, 1).pow(1 / order).masked_fill(total == 0, 0).to(dtype)


def _with(across: Across | None = None, default: int | None = None) -> Callable[[Operation], Any]:
    return functools.partial(_reduce, across=across, default=default)


_USUAL = "input dim keepdim * dtype"
_LARGEST, _SMALLEST = _extreme(lambda own: own.amax(0)), _extreme(lambda own: own.amin(0))

define("sum nansum count_nonzero", _USUAL, _with(_again(lambda own: own.sum(0))))
define("prod", _USUAL, _with(_again(lambda own: own.prod(0))))
define("any", _USUAL, _with(_again(lambda own: own.any(0))))
define("all", _USUAL, _with(_again(lambda own: own.all(0))))
define("mean", _USUAL, _with(_mean))
define("amax", _USUAL, _with(_LARGEST))
define("amin", _USUAL, _with(_SMALLEST))
define("argmax argmin median nanmedian nanmean logsumexp special.logsumexp", _USUAL, _with())
define("aminmax", "input * dim keepdim", _with())
define("mode", _USUAL, _with(default=-1))
define("kthvalue", "input k dim keepdim", _with(default=-1))
define("norm", "input p dim keepdim * dtype", _with(_norm))
define("linalg.vector_norm", "input ord dim keepdim * dtype", _with(_norm))


@rule("linalg.norm", "input ord dim keepdim * dtype")
def _vector_or_matrix_norm(operation: Operation) -> Any:
    is_vector = operation.get("ord") is None or type(operation.get("dim")) is int
    return _reduce(operation, _norm if is_vector else None)


@rule("var std var_mean std_mean", "input dim unbiased keepdim * correction")
def _variance(operation: Operation) -> Any:
    if type(operation.get("dim")) is bool:
        operation.args.insert(1, None)
    return _reduce(operation, _spread_of_values)


@rule("max min", "input dim keepdim * other")
def _max_or_min(operation: Operation) -> Any:
    if isinstance(operation.get("other", operation.get("dim")), Tensor):
        return pointwise(operation)
    across = _LARGEST if operation.function.__name__ == "max" else _SMALLEST
    return _reduce(operation, across if operation.get("dim") is None else None)
