"""Operators that act on the last axes: convolutions, pooling, padding and resampling."""

import math

from dp_patch._sharded.operands import Operand, find
from dp_patch._sharded.operation import EVERYWHERE, Key, Operation
from dp_patch._sharded.partition import Partition
from dp_patch._sharded.plans import Assemble, Listed, NoRule, Plan
from dp_patch._sharded.rules.helpers import AUTOCAST_PRODUCT, WEIGHT_AND_BIAS
from dp_patch._sharded.table import Apply, define, leading, ndim_of, rule, with_numbers


@rule("conv1d conv2d conv3d", "input weight bias stride padding dilation groups", **AUTOCAST_PRODUCT)
@rule(
    "conv_transpose1d conv_transpose2d conv_transpose3d",
    "input weight bias stride padding output_padding groups dilation",
    **AUTOCAST_PRODUCT,
)
@rule("convolution", "input weight bias stride padding dilation transposed output_padding groups", **AUTOCAST_PRODUCT)
def _convolution(operation: Operation) -> Plan:
    ndim = operation.get(0).ndim
    weight = operation.get("weight")
    groups = operation.get("groups", 1)
    if operation.get("transposed", "transpose" in operation.function.__name__):
        inputs_per_group = weight.shape[0] // groups
        outputs = weight.shape[1] * groups
    else:
        outputs, inputs_per_group = weight.shape[:2]
    operation.terms = math.prod(weight.shape[2:]) * inputs_per_group
    if ndim != weight.ndim:  # it has no batch axis
        raise NoRule
    if weight.layout and weight.layout.axis == 0 and (by_group := weight.layout.partition.resized(groups)):
        return _by_groups(operation, by_group, outputs)
    return operation.share({0: leading(ndim, 1), **WEIGHT_AND_BIAS})


def _by_groups(operation: Operation, groups: Partition, channels: int) -> Plan:
    """StyleGAN gives each sample kernels of its own by folding the batch into the groups."""

    def in_groups(length: int) -> Partition:
        partition = groups.resized(length)
        if partition is None or length % groups.total:
            raise NoRule
        return partition

    for key, axis in (("input", 1), ("weight", 0), ("bias", 0)):
        if (tensor := operation.get(key)) is not None:
            operation.set(key, operation.rows(tensor, axis, in_groups(tensor.shape[axis])))
    operation.set("groups", Listed(groups.sizes))
    return operation.on_parts(groups, Assemble(1, in_groups(channels)))


def _last(count: int, matching: Key = 0, whole: Key = 0) -> Apply:
    """The rule for an operator that looks across the last ``count`` axes of its input.

    Args:
        matching: another operand that has the input's rows.
        whole: one that every part needs.
    """

    def apply(operation: Operation) -> Plan:
        ndim = ndim_of(operation.get(0))
        return operation.share({whole: EVERYWHERE} | dict.fromkeys((0, matching), leading(ndim, ndim - count)))

    return apply


_POOLS = "avg_pool{0}d max_pool{0}d lp_pool{0}d adaptive_avg_pool{0}d adaptive_max_pool{0}d"
_POOL_OPTIONS = (
    "kernel_size stride padding dilation ceil_mode count_include_pad divisor_override output_size return_indices"
)
for _count in (1, 2, 3):
    _names = f"{_POOLS} max_pool{{0}}d_with_indices adaptive_max_pool{{0}}d_with_indices".format(_count)
    define(_names, f"input * {_POOL_OPTIONS}", _last(_count))
    define(f"F.max_unpool{_count}d", "", _last(_count, matching="indices"))
define("pixel_shuffle pixel_unshuffle", "input * upscale_factor downscale_factor", _last(3))
define("F.unfold", "", _last(3))
define("F.fold", "", _last(2))
define("tril triu", "input diagonal", _last(2), in_place=True)
define("det logdet inverse matrix_exp linalg.det linalg.inv linalg.cholesky linalg.matrix_exp", "input", _last(2))
define("torch.stft Tensor.stft", "", _last(1, whole="window"))
define("bucketize", "input boundaries * out_int32 right", _last(0, whole=1))
define("isin", "elements test_elements * assume_unique invert", _last(0, whole=1))


@rule("F.interpolate F.local_response_norm channel_shuffle native_channel_shuffle F.grid_sample", "input groups")
@rule("group_norm", "input num_groups weight bias eps cudnn_enabled")
def _each_sample(operation: Operation) -> Plan:
    axes = leading(operation.get(0).ndim, 1)
    return operation.share({0: axes, "grid": axes, **WEIGHT_AND_BIAS})


@rule("F.pad constant_pad_nd", "input pad mode value")
def _pad(operation: Operation) -> Plan:
    ndim = operation.get(0).ndim
    amounts = operation.get("pad")
    if find(amounts, Operand):
        return with_numbers(operation)
    touched = {ndim - 1 - place // 2 for place, amount in enumerate(amounts) if amount}
    if operation.get("mode", "constant") in ("reflect", "replicate", "circular"):
        touched.update(range(ndim - len(amounts) // 2, ndim))
    return operation.share({0: [None if axis in touched else axis for axis in range(ndim)]})
