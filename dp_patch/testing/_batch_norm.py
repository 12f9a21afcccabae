"""The kernels of ``SyncBatchNorm``, which torch has for CUDA alone."""

import torch
from torch import Tensor

from ._patches import Patches


def install(patches: Patches) -> None:
    libraries = [torch.library.Library("aten", "IMPL")]  # its kernels go when it does
    for kernel in (
        batch_norm_stats,
        batch_norm_gather_stats_with_counts,
        batch_norm_elemt,
        batch_norm_backward_reduce,
        batch_norm_backward_elemt,
    ):
        libraries[0].impl(kernel.__name__, kernel, "CPU")
    patches.callback(libraries.clear)


def _by_channel(tensor: Tensor) -> Tensor:
    """With the channels on the last axis, and in the type of the statistics."""
    return tensor.movedim(1, -1).to(torch.promote_types(tensor.dtype, torch.float32))


def _like(tensor: Tensor, by_channel: Tensor) -> Tensor:
    return torch.empty_like(tensor).copy_(by_channel.movedim(-1, 1))


def batch_norm_stats(rows: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_by_channel(rows).flatten(0, -2), 0, correction=0)
    return mean, (variance + eps) ** -0.5


def batch_norm_gather_stats_with_counts(
    rows: Tensor,
    means: Tensor,
    inverse_stds: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    count = counts.sum()
    mean = counts @ means / count
    squares = counts @ (1 / inverse_stds.square() - eps + (means - mean).square())
    running_mean.data.mul_(1 - momentum).add_(momentum * mean)
    running_var.data.mul_(1 - momentum).add_(momentum * squares / (count - 1))
    return mean, (squares / count + eps) ** -0.5


def batch_norm_elemt(
    rows: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, inverse_std: Tensor, eps: float
) -> Tensor:
    return _like(rows, (_by_channel(rows) - mean) * inverse_std * weight + bias)


def batch_norm_backward_reduce(
    gradient: Tensor, rows: Tensor, mean: Tensor, inverse_std: Tensor, weight: Tensor, *wanted: bool
) -> tuple[Tensor, ...]:
    slopes = _by_channel(gradient)
    total = slopes.sum_to_size(mean.shape)
    moment = (slopes * (_by_channel(rows) - mean)).sum_to_size(mean.shape)
    return total, moment, moment * inverse_std, total.clone()


def batch_norm_backward_elemt(
    gradient: Tensor,
    rows: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor,
    total: Tensor,
    moment: Tensor,
    counts: Tensor,
) -> Tensor:
    shared = total + (_by_channel(rows) - mean) * moment * inverse_std.square()
    return _like(rows, (_by_channel(gradient) - shared / counts.sum()) * inverse_std * weight)
