"""Operators that reduce axes. Across the split axis, each device reduces its part and device 0 combines them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._sharded import movement
from dp_patch._sharded.operands import Operand
from dp_patch._sharded.operation import Operation
from dp_patch._sharded.partition import Partition
from dp_patch._sharded.plans import NoRule, OperatorCall, OwnParts, Plan
from dp_patch._sharded.rules.pointwise import pointwise
from dp_patch._sharded.table import define, dims_of, rule

Across = Callable[[Operation, tuple[int, ...]], Plan]  # the rule where the reduced axes include the split one

_HALVES = (torch.float16, torch.bfloat16)


def _reduce(operation: Operation, across: Across | None = None, default: int | None = None) -> Plan:
    layout = operation.spread()
    dim = operation.get("dim", default)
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

    def finish(results: list[Any], call: OperatorCall) -> Tensor:
        return combine(movement.stacked(results, partition.device_0)).to(results[0].dtype)

    operation.set(0, OwnParts(operation.get(0).slot))
    return operation.on_parts(partition, finish)


def _added_up(operation: Operation, combine: Callable[[Tensor], Tensor]) -> Plan:
    """:func:`_combined` for a sum or a mean. In half precision, only the total is rounded, or can overflow."""
    if operation.spread().dtype not in _HALVES or operation.get("dtype") is not None:
        return _combined(operation, combine)
    wide = _combined(operation.with_arguments(dtype=torch.float32), combine)

    def plan(call: OperatorCall) -> Any:
        dtype = call.function(call.tensors[0]._parts.tensors[0].new_empty(0)).dtype  # which autocast may choose
        return wide(call).to(dtype)

    return plan


def _again(reduce: Callable[[Tensor, int], Tensor]) -> Across:
    """For a reduction whose result ``reduce`` finds among those of the parts."""

    def across(operation: Operation, dims: tuple[int, ...]) -> Plan:
        combined = _combined(operation, lambda partials: reduce(partials, 0))

        def plan(call: OperatorCall) -> Any:
            if torch.is_grad_enabled() and call.tensors[0]._parts.requires_grad:
                raise NoRule  # equal extremes share the gradient evenly, whichever parts they are in
            return combined(call)

        return plan

    return across


def widened(tensor: Tensor) -> Tensor:
    """Kernels add up half-precision numbers in single precision, and so must we."""
    return tensor.float() if tensor.dtype in _HALVES else tensor


def mean_of_parts(partials: Tensor, partition: Partition) -> Tensor:
    """The mean along the first axis, which has an entry for each part."""
    if len(set(partition.sizes)) == 1:
        return widened(partials).mean(0)
    # It divides last, since the parts' shares, once rounded, need not add up to 1.
    terms = (row * size for row, size in zip(widened(partials), partition.sizes, strict=True))
    return functools.reduce(torch.add, terms) / partition.total  # type: ignore[no-any-return]


def _sum(operation: Operation, dims: tuple[int, ...]) -> Plan:
    return _added_up(operation, lambda partials: partials.sum(0))


def _mean(operation: Operation, dims: tuple[int, ...]) -> Plan:
    return _added_up(operation, functools.partial(mean_of_parts, partition=operation.spread().partition))


def moments(tensors: Sequence[Tensor], partition: Partition, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The biased variance and the mean over axes that include the split one, on device 0, with those axes kept."""
    pending = (torch.stack(torch.var_mean(widened(part), list(dims), correction=0, keepdim=True)) for part in tensors)
    pairs = _torch.in_turn(partition.places, pending)
    variances, means = movement.stacked(pairs, partition.device_0).unbind(1)
    # From the first part's, so that equal means give exactly that mean, and a constant has no variance at all.
    first = means[0].detach().nan_to_num(0, 0, 0)
    mean = first + mean_of_parts(means - first, partition)
    return mean_of_parts(variances + (means - mean).square(), partition), mean


class _Root(_torch.OwnFunction):
    """The last step of a standard deviation. As in torch, its gradient uses its result, and is 0 at 0."""

    @staticmethod
    def forward(ctx: Any, square: Tensor, dtype: torch.dtype) -> Tensor:
        result = square.sqrt().to(dtype)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        result = widened(ctx.saved_tensors[0])
        is_zero = result == 0
        return (gradient / (2 * result.masked_fill(is_zero, 1))).masked_fill(is_zero, 0), None


def _spread_of_values(operation: Operation, dims: tuple[int, ...]) -> Plan:
    layout = operation.spread()
    name = operation.function.__name__
    correction = operation.get("correction")
    if correction is None:
        correction = int(operation.get("unbiased") is not False)
    count = math.prod(layout.shape[dim] for dim in dims)
    if not layout.dtype.is_floating_point or type(correction) is Operand or count <= correction:
        raise NoRule
    squeezed = () if operation.get("keepdim") else dims

    def plan(call: OperatorCall) -> Any:
        biased, mean = moments(call.tensors[0]._parts.use(), layout.partition, dims)
        variance = biased.squeeze(squeezed) * (count / (count - correction))
        result = _Root.apply(variance, layout.dtype) if name.startswith("std") else variance.to(layout.dtype)
        return (result, mean.squeeze(squeezed).to(layout.dtype)) if name.endswith("_mean") else result

    return plan


def _with(across: Across | None = None, default: int | None = None) -> Callable[[Operation], Plan]:
    return functools.partial(_reduce, across=across, default=default)


_USUAL = "input dim keepdim * dtype"

define("sum nansum", _USUAL, _with(_sum))
define("count_nonzero", _USUAL, _with(_again(torch.sum)))
define("any", _USUAL, _with(_again(torch.any)))
define("all", _USUAL, _with(_again(torch.all)))
define("mean", _USUAL, _with(_mean))
define("amax", _USUAL, _with(_again(torch.amax)))
define("amin", _USUAL, _with(_again(torch.amin)))
define("prod argmax argmin median nanmedian nanmean logsumexp special.logsumexp", _USUAL, _reduce)
define("aminmax", "input * dim keepdim", _reduce)
define("mode", _USUAL, _with(default=-1))
define("kthvalue", "input k dim keepdim", _with(default=-1))
define("norm", "input p dim keepdim * dtype", _reduce)
define("linalg.vector_norm linalg.norm", "input ord dim keepdim * dtype", _reduce)
define("var std var_mean std_mean", "input dim unbiased keepdim * correction", _with(_spread_of_values))


@rule("max min", "input dim keepdim * other")
def _max_or_min(operation: Operation) -> Plan:
    if type(operation.get("other", operation.get("dim"))) is Operand:
        return pointwise(operation)
    across = _again(torch.amax if operation.function.__name__ == "max" else torch.amin)
    return _reduce(operation, across if operation.get("dim") is None else None)
