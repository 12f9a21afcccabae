"""Operators that act on the last axes: convolutions, pooling, padding and resampling."""

import functools
import math
from typing import Any

from dp_patch._sharded.operation import EVERYWHERE, Key, NoRule, Operation, PerPart, Sharing
from dp_patch._sharded.partition import Partition
from dp_patch._sharded.table import define, leading, no_rule, rule
from dp_patch._sharded.tensor import parts_of


def _convolution(operation: Operation, transposed: bool) -> Any:
    ndim, kernel = operation.get(0).ndim, operation.get("weight").shape
    operation.terms = math.prod(kernel[2:]) * (kernel[0] // operation.get("groups", 1) if transposed else kernel[1])
    if ndim != len(kernel):  # it has no batch axis
        raise NoRule
    groups, kernels = operation.get("groups", 1), parts_of(operation.get("weight"))
    if kernels and kernels.axis == 0 and (by_group := kernels.partition.resized(groups)):
        return _by_groups(operation, by_group, kernel[1] * groups if transposed else kernel[0])
    return operation.share({0: leading(ndim, 1), "weight": EVERYWHERE, "bias": EVERYWHERE})


def _by_groups(operation: Operation, groups: Partition, channels: int) -> Any:
    """StyleGAN gives each sample kernels of its own by folding the batch into the groups."""

    def in_groups(length: int) -> Partition:
        partition = groups.resized(length)
        if partition is None or length % groups.total:
            raise NoRule
        return partition

    for key, axis in (("input", 1), ("weight", 0), ("bias", 0)):
        if (tensor := operation.get(key)) is not None:
            operation.set(key, operation.rows(tensor, axis, in_groups(tensor.shape[axis])))
    operation.set("groups", PerPart(groups.sizes))
    return operation.assemble(operation.each(groups), Sharing(1, in_groups(channels)))


def _on_last(operation: Operation, count: int, also: str | None = None) -> Any:
    ndim = operation.get(0).ndim
    keys: list[Key] = [0, also] if also else [0]
    return operation.share(dict.fromkeys(keys, leading(ndim, ndim - count)))


def _last(count: int, also: str | None = None) -> Any:
    return functools.partial(_on_last, count=count, also=also)


define(
    "conv1d conv2d conv3d",
    "input weight bias stride padding dilation groups",
    functools.partial(_convolution, transposed=False),
    is_costly=True,
)
define(
    "conv_transpose1d conv_transpose2d conv_transpose3d",
    "input weight bias stride padding output_padding groups dilation",
    functools.partial(_convolution, transposed=True),
    is_costly=True,
)

_POOLS = "avg_pool{0}d max_pool{0}d lp_pool{0}d adaptive_avg_pool{0}d adaptive_max_pool{0}d"
_POOL_OPTIONS = (
    "kernel_size stride padding dilation ceil_mode count_include_pad divisor_override output_size return_indices"
)
for _count in (1, 2, 3):
    _names = f"{_POOLS} max_pool{{0}}d_with_indices adaptive_max_pool{{0}}d_with_indices".format(_count)
    define(_names, f"input * {_POOL_OPTIONS}", _last(_count))
    define(f"F.max_unpool{_count}d", "", _last(_count, also="indices"))
define("pixel_shuffle pixel_unshuffle", "input * upscale_factor downscale_factor", _last(3))
define("F.unfold", "", _last(3))
define("F.fold", "", _last(2))
define("tril triu", "input diagonal", _last(2), in_place=True)
define(
    "diag_embed", "input", lambda operation: _on_last(operation, 1) if len(operation.args) == 1 else no_rule(operation)
)
define("det logdet inverse matrix_exp linalg.det linalg.inv linalg.cholesky linalg.matrix_exp", "input", _last(2))


@rule("F.interpolate F.local_response_norm channel_shuffle native_channel_shuffle", "input groups")
def _each_sample(operation: Operation) -> Any:
    return operation.share({0: leading(operation.get(0).ndim, 1)})


@rule("F.pad constant_pad_nd", "input pad mode value")
def _pad(operation: Operation) -> Any:
    ndim, amounts = operation.get(0).ndim, operation.get("pad")
    touched = {ndim - 1 - place // 2 for place, amount in enumerate(amounts) if amount}
    if operation.get("mode", "constant") in ("reflect", "replicate", "circular"):
        touched.update(range(ndim - len(amounts) // 2, ndim))
    return operation.share({0: [None if axis in touched else axis for axis in range(ndim)]})


@rule("F.grid_sample")
def _grid_sample(operation: Operation) -> Any:
    return operation.share({key: leading(operation.get(key).ndim, 1) for key in ("input", "grid")})


@rule("F.affine_grid")
def _affine_grid(operation: Operation) -> Any:
    size = list(operation.get("size"))
    sharing = operation.align({0: leading(operation.get(0).ndim, 1)})
    if size[0] != sharing.partition.total:
        raise NoRule
    operation.set("size", PerPart([rows, *size[1:]] for rows in sharing.partition.sizes))
    return operation.assemble(operation.each(sharing.partition), sharing)


@rule("torch.stft Tensor.stft")
def _stft(operation: Operation) -> Any:
    if operation.get(0).ndim != 2:
        raise NoRule
    return operation.share({0: (0, None), "window": EVERYWHERE})


@rule("bucketize", "input boundaries * out_int32 right")
def _bucketize(operation: Operation) -> Any:
    ndim = operation.get(0).ndim
    return operation.share({0: leading(ndim, ndim), "boundaries": EVERYWHERE})
