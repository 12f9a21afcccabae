"""Operators that reduce axes. Across the split axis, each device reduces its part and device 0 combines them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._sharded import movement
from dp_patch._sharded.operands import Operand, replace
from dp_patch._sharded.operation import Operation
from dp_patch._sharded.partition import Partition
from dp_patch._sharded.plans import (
    Call,
    NoRule,
    OwnParts,
    Plan,
)
from dp_patch._sharded.rules.pointwise import pointwise
from dp_patch._sharded.table import define, dims_of, rule

Across = Callable[[Operation, tuple[int, ...]], Plan]  # the rule where the reduced axes include the split one

_HALVES = (torch.float16, torch.bfloat16)


def _reduce(operation: Operation, across: Across | None = None, default: int | None = None) -> Plan:
    layout, dim = operation.spread(), operation.get("dim", default)
    ndim = len(layout.shape)
    dims = tuple(range(ndim)) if dim is None else dims_of(dim, ndim)
    if not dims:
        raise NoRule  # operators disagree on what no axes means
    if layout.axis in dims:
        if across is None:
            raise NoRule
        return across(operation, dims)
    lost = 0 if operation.get("keepdim") else sum(reduced < layout.axis for reduced in dims)
    return operation.share({0: [layout.axis - lost if axis == layout.axis else None for axis in range(ndim)]})


def _combined(operation: Operation, combine: Callable[[Tensor], Tensor]) -> Plan:
    """Reduce each part. ``combine`` gets those results on device 0, stacked along a new first axis."""
    partition = operation.spread().partition

    def finish(results: list[Any], call: Call) -> Tensor:
        return combine(movement.stacked(results, partition.device_0)).to(results[0].dtype)

    twin = operation.with_arguments()
    twin.set(0, OwnParts(operation.get(0).slot))
    return twin.on_parts(partition, finish)


def _added_up(operation: Operation, combine: Callable[[Tensor], Tensor]) -> Plan:
    """:func:`_combined` for a sum or a mean. In half precision, only the total is rounded, or can overflow."""
    if operation.spread().dtype not in _HALVES or operation.get("dtype") is not None:
        return _combined(operation, combine)
    wide = _combined(operation.with_arguments(dtype=torch.float32), combine)

    def plan(call: Call) -> Any:
        dtype = call.function(call.tensors[0]._parts.tensors[0].new_empty(0)).dtype  # which autocast may choose
        return wide(call).to(dtype)

    return plan


def _again(combine: Callable[[Tensor], Tensor]) -> Across:
    return lambda operation, dims: _combined(operation, combine)


def _is_recorded(call: Call) -> bool:
    """Whether autograd will want the gradient of this reduction."""
    return torch.is_grad_enabled() and call.tensors[0]._parts.requires_grad


def widened(tensor: Tensor) -> Tensor:
    """Kernels add up half-precision numbers in single precision, and so must we."""
    return tensor.float() if tensor.dtype in _HALVES else tensor


def _weighted(partials: Tensor, partition: Partition) -> Tensor:
    """The mean along the first axis, which has an entry for each part."""
    if len(set(partition.sizes)) == 1:
        return widened(partials).mean(0)
    # It divides last, since the parts' shares, once rounded, need not add up to 1.
    terms = (row * size for row, size in zip(widened(partials), partition.sizes, strict=True))
    return functools.reduce(torch.add, terms) / partition.total  # type: ignore[no-any-return]


def _sum(operation: Operation, dims: tuple[int, ...]) -> Plan:
    return _added_up(operation, lambda partials: partials.sum(0))


def _mean(operation: Operation, dims: tuple[int, ...]) -> Plan:
    return _added_up(operation, functools.partial(_weighted, partition=operation.spread().partition))


def moments(tensors: Sequence[Tensor], partition: Partition, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The biased variance and the mean over axes that include the split one, on device 0, with those axes kept."""
    pending = (torch.stack(torch.var_mean(widened(part), list(dims), correction=0, keepdim=True)) for part in tensors)
    pairs = _torch.in_turn(partition.places, pending)
    variances, means = movement.stacked(pairs, partition.device_0).unbind(1)
    # From the first part's, so that equal means give exactly that mean, and a constant has no variance at all.
    first = means[0].detach().nan_to_num(0, 0, 0)
    mean = first + _weighted(means - first, partition)
    return _weighted(variances + (means - mean).square(), partition), mean


class _Root(_torch.OwnFunction):
    """The last step of a norm or a standard deviation. As in torch, its gradient uses its result, and is 0 at 0."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, order: float, dtype: torch.dtype) -> Tensor:
        result = total.pow(1 / order).to(dtype)
        ctx.order, ctx.dtype = order, total.dtype
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        result = ctx.saved_tensors[0].to(ctx.dtype)
        slope = result.masked_fill(result == 0, 1).pow(1 - ctx.order) / ctx.order
        return (gradient * slope).masked_fill(result == 0, 0), None, None


def _spread_of_values(operation: Operation, dims: tuple[int, ...]) -> Plan:
    layout, name, keepdim = operation.spread(), operation.function.__name__, operation.get("keepdim")
    dtype, correction = layout.dtype, operation.get("correction")
    if correction is None:
        correction = int(operation.get("unbiased") is not False)
    count = math.prod(layout.shape[dim] for dim in dims)
    if not dtype.is_floating_point or type(correction) is Operand or count <= correction:
        raise NoRule

    def plan(call: Call) -> Any:
        variance, mean = moments(call.tensors[0]._parts.use(), layout.partition, dims)
        variance = variance * (count / (count - correction))
        if not keepdim:
            variance, mean = variance.squeeze(dims), mean.squeeze(dims)
        result = _Root.apply(variance, 2, dtype) if name.startswith("std") else variance.to(dtype)
        return (result, mean.to(dtype)) if name.endswith("_mean") else result

    return plan


def _extreme(combine: Callable[[Tensor], Tensor]) -> Across:
    def across(operation: Operation, dims: tuple[int, ...]) -> Plan:
        combined = _combined(operation, combine)

        def plan(call: Call) -> Any:
            if _is_recorded(call):
                raise NoRule  # equal values share the gradient evenly, whichever parts they are in
            return combined(call)

        return plan

    return across


def _norm(operation: Operation, dims: tuple[int, ...]) -> Plan:
    order = operation.get("ord", operation.get("p"))
    order = 2 if order in (None, "fro") else order
    if not isinstance(order, int | float) or not 1 <= order < math.inf:
        raise NoRule
    of_norms = _combined(operation, lambda norms: torch.linalg.vector_norm(norms, order, 0))
    partition, keepdim = operation.spread().partition, bool(operation.get("keepdim"))

    def plan(call: Call) -> Any:
        if not _is_recorded(call):
            return of_norms(call)
        # The norm of a part that is all zeros has no second derivative, though the whole's may.
        parts = call.tensors[0]._parts.use()
        args, kwargs = replace((operation.args, operation.kwargs), Operand, lambda _: parts[0].detach())
        dtype = call.function(*args, **kwargs).dtype  # and torch's errors
        terms = [widened(part) if part.is_complex() else widened(part.to(dtype)) for part in parts]
        bases = (term if order == 2 and not term.is_complex() else term.abs() for term in terms)
        powers = _torch.in_turn(partition.places, (base.pow(order).sum(dims, keepdim) for base in bases))
        return _Root.apply(movement.stacked(powers, partition.device_0).sum(0), order, dtype)

    return plan


def _with(across: Across | None = None, default: int | None = None) -> Callable[[Operation], Plan]:
    return functools.partial(_reduce, across=across, default=default)


_USUAL = "input dim keepdim * dtype"
_LARGEST, _SMALLEST = _extreme(lambda partials: partials.amax(0)), _extreme(lambda partials: partials.amin(0))

define("sum nansum", _USUAL, _with(_sum))
define("count_nonzero", _USUAL, _with(_again(lambda partials: partials.sum(0))))
define("prod", _USUAL, _with(_again(lambda partials: partials.prod(0))))
define("any", _USUAL, _with(_again(lambda partials: partials.any(0))))
define("all", _USUAL, _with(_again(lambda partials: partials.all(0))))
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
def _vector_or_matrix_norm(operation: Operation) -> Plan:
    is_vector = operation.get("ord") is None or type(operation.get("dim")) is int
    return _reduce(operation, _norm if is_vector else None)


@rule("var std var_mean std_mean", "input dim unbiased keepdim * correction")
def _variance(operation: Operation) -> Plan:
    if type(operation.get("dim")) is bool:
        operation.args.insert(1, None)
    return _reduce(operation, _spread_of_values)


@rule("max min", "input dim keepdim * other")
def _max_or_min(operation: Operation) -> Plan:
    if type(operation.get("other", operation.get("dim"))) is Operand:
        return pointwise(operation)
    across = _LARGEST if operation.function.__name__ == "max" else _SMALLEST
    return _reduce(operation, across if operation.get("dim") is None else None)
