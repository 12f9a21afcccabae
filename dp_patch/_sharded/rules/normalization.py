"""Normalization layers."""

from typing import Any

from dp_patch._sharded import movement
from dp_patch._sharded.operands import Operand, find
from dp_patch._sharded.operation import EVERYWHERE, Operation
from dp_patch._sharded.plans import Assemble, Listed, NoRule, OperatorCall, Plan
from dp_patch._sharded.rules import batch_norm
from dp_patch._sharded.rules.helpers import WEIGHT_AND_BIAS
from dp_patch._sharded.rules.reductions import mean_of_parts
from dp_patch._sharded.table import all_but, leading, rule

_RUNNING = ("running_mean", "running_var")
_PER_CHANNEL = WEIGHT_AND_BIAS | dict.fromkeys(_RUNNING, EVERYWHERE)


@rule("layer_norm", "input normalized_shape weight bias eps cudnn_enable")
@rule("rms_norm", "input normalized_shape weight eps")
def _layer_norm(operation: Operation) -> Plan:
    ndim = operation.get(0).ndim
    shape = operation.get("normalized_shape")
    normalized = 1 if type(shape) is int else len(shape)
    return operation.share({0: leading(ndim, ndim - normalized), **WEIGHT_AND_BIAS})


def _running_statistics(operation: Operation) -> list[Operand]:
    """The mean and the variance, or neither."""
    running = find(list(map(operation.get, _RUNNING)), Operand)
    if len(running) == 1 or any(operand.layout for operand in running):
        raise NoRule
    return running


@rule("F.instance_norm", writes=_RUNNING, writes_if="use_input_stats")
def _instance_norm(operation: Operation) -> Plan:
    running = _running_statistics(operation)
    sharing = operation.align({0: leading(operation.get(0).ndim, 1), **_PER_CHANNEL})
    if not running or not operation.get("use_input_stats"):
        return operation.assembled(sharing)
    partition = sharing.partition

    def plan(call: OperatorCall) -> Any:
        """Each part updates a copy of the statistics, and the model gets their mean."""
        means, variances = ([tensor.to(device, copy=True) for device in partition.places] for tensor in call[running])
        on_copies = operation.with_arguments(running_mean=Listed(means), running_var=Listed(variances))
        result = on_copies.assembled(sharing)(call)
        for tensor, copies in zip(call[running], (means, variances), strict=True):
            tensor.data.copy_(mean_of_parts(movement.stacked(copies, partition.device_0), partition))
        return result

    return plan


@rule("F.batch_norm", writes=_RUNNING, writes_if="training")
def _batch_norm(operation: Operation) -> Plan:
    layout = operation.spread()
    if not operation.get("training"):
        return operation.share({0: all_but(len(layout.shape), 1), **_PER_CHANNEL})
    running = _running_statistics(operation)
    affine = list(map(operation.get, WEIGHT_AND_BIAS))
    momentum = operation.get("momentum")
    eps = operation.get("eps")
    # The kernels check less than `F.batch_norm` does, so all that is unusual is left to that.
    if layout.axis == 1 or not layout.dtype.is_floating_point or not layout.shape.numel():
        raise NoRule
    if not (isinstance(momentum, int | float) and isinstance(eps, int | float) and eps > 0):
        raise NoRule
    dtypes = layout.dtype, batch_norm.dtype_of_statistics(layout.dtype)
    for own in find((affine, running), Operand):
        if own.shape != layout.shape[1:2] or own.device != layout.partition.device_0 or own.dtype not in dtypes:
            raise NoRule
    settings = batch_norm.Settings(layout, momentum, eps)
    assemble = Assemble(layout.axis, layout.partition)

    def plan(call: OperatorCall) -> Any:
        tensors = call.tensors
        weights = [operand and call.gathered(tensors[operand.slot]) for operand in affine]
        statistics = [tensors[operand.slot] for operand in running]
        return assemble(batch_norm.normalize(tensors[0]._parts.use(), weights, statistics, settings, call.scope), call)

    return plan
