"""The kernels of ``SyncBatchNorm``, which torch has for CUDA alone. They refuse what the real ones would misread."""

from typing import Any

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


def _channels(tensor: Tensor) -> Tensor:
    """A row for each channel, in the type of the statistics."""
    formats = (torch.contiguous_format, *{4: [torch.channels_last], 5: [torch.channels_last_3d]}.get(tensor.ndim, ()))
    _require(any(tensor.is_contiguous(memory_format=each) for each in formats), "a contiguous or channels_last tensor")
    return tensor.transpose(0, 1).flatten(1).to(torch.promote_types(tensor.dtype, torch.float32))


def _like(tensor: Tensor, channels: Tensor) -> Tensor:
    result = torch.empty_like(tensor)
    result.transpose(0, 1).copy_(channels.reshape(result.transpose(0, 1).shape))
    return result


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise RuntimeError(f"This batch norm kernel needs {what}.")


def batch_norm_stats(rows: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    values = _channels(rows)
    return values.mean(1), (values.var(1, unbiased=False) + eps) ** -0.5


def batch_norm_gather_stats_with_counts(
    rows: Tensor,
    means: Tensor,
    inverse_stds: Tensor,
    running_mean: Any,
    running_var: Any,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    _require(counts.dtype == (rows if running_mean is None else running_mean).dtype, "counts in another dtype")
    count = counts.sum()
    mean = counts @ means / count
    squares = counts @ (1 / inverse_stds.square() - eps + (means - mean).square())
    if running_mean is not None:
        running_mean.data.mul_(1 - momentum).add_(momentum * mean)
        running_var.data.mul_(1 - momentum).add_(momentum * squares / (count - 1))
    return mean, (squares / count + eps) ** -0.5


def batch_norm_elemt(
    rows: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, inverse_std: Tensor, eps: float
) -> Tensor:
    return _like(rows, (_channels(rows) - mean[:, None]) * (inverse_std * weight)[:, None] + bias[:, None])


def batch_norm_backward_reduce(
    gradient: Tensor, rows: Tensor, mean: Tensor, inverse_std: Tensor, weight: Tensor, *wanted: bool
) -> tuple[Tensor, ...]:
    slopes = _channels(gradient)
    total, moment = slopes.sum(1), (slopes * (_channels(rows) - mean[:, None])).sum(1)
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
    _require(counts.dtype == torch.int32, "int32 counts")
    shared = total[:, None] + (_channels(rows) - mean[:, None]) * (moment * inverse_std.square())[:, None]
    return _like(rows, (_channels(gradient) - shared / counts.sum()) * (inverse_std * weight)[:, None])
