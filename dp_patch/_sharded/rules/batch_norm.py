"""Batch norm in training, with the whole batch's statistics.

It runs on the kernels of ``SyncBatchNorm``, with one exchange through device 0 in each direction. Those have no
derivatives themselves, so a backward that builds a graph gets the same from ordinary operators.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._sharded import movement
from dp_patch._sharded.geometry import Layout
from dp_patch._sharded.partition import Partition
from dp_patch._sharded.rules.reductions import moments, total
from dp_patch._sharded.scope import Scope
from dp_patch._transport.streams import CurrentStreams

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Settings(NamedTuple):
    layout: Layout  # of the input
    momentum: float
    eps: float

    @property
    def count(self) -> int:  # type: ignore[override]
        """How many values each channel has in the whole batch."""
        return self.layout.shape.numel() // self.layout.shape[1]


def dtype_of_statistics(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class _Setup:
    """What the layers of one call share if they have as many values in each channel, and run on the same streams.

    The counts are filled in on the devices, since a copy from the host would wait for those.
    """

    def __init__(self, partition: Partition, count: int, dtype: torch.dtype, streams: CurrentStreams) -> None:
        self.streams = streams
        self._places = partition.places
        self._count = count
        per_row = count // partition.total
        first = partition.sizes[0]
        with _torch.outside_selective_checkpoints():
            self.part_counts = torch.full((len(self._places),), first * per_row, dtype=dtype, device=partition.device_0)
            for index, size in enumerate(partition.sizes):
                if size != first:
                    self.part_counts[index].fill_(size * per_row)

    @functools.cached_property
    def whole_counts(self) -> Sequence[Tensor]:
        """On each part's device. Only backward needs them."""
        return [torch.full((1,), self._count, dtype=torch.int32, device=device) for device in self._places]


def normalize(
    parts: Sequence[Tensor], affine: Sequence[Any], running: Sequence[Tensor], settings: Settings, scope: Scope
) -> Sequence[Tensor]:
    """The parts of the result. ``running`` is the mean and the variance to update, or empty."""
    partition = settings.layout.partition
    scope.note_exchange()
    memory_format = _format_of(parts[partition.longest])
    parts = [part.contiguous(memory_format=memory_format) for part in parts]
    streams = CurrentStreams(partition.devices)
    setup = scope.once(_Setup, partition, settings.count, dtype_of_statistics(settings.layout.dtype), streams)
    return _torch.apply_outside_transforms(_Synchronized, (settings, memory_format, setup), running, *affine, *parts)  # type: ignore[no-any-return]


def _format_of(part: Tensor) -> torch.memory_format:
    """One of the two that the kernels take."""
    channels_last = _CHANNELS_LAST.get(part.ndim)
    if channels_last is None or part.is_contiguous() or not part.is_contiguous(memory_format=channels_last):
        return torch.contiguous_format
    return channels_last


class _Synchronized(_torch.OwnFunction):
    """One node for all devices. The weight and bias travel with the statistics, and get their gradients on device 0."""

    @staticmethod
    def forward(
        ctx: Any, context: Any, running: Sequence[Tensor], weight: Any, bias: Any, *parts: Tensor
    ) -> tuple[Tensor, ...]:
        settings, _, setup = ctx.context = context
        partition = settings.layout.partition
        eps = settings.eps
        ctx.bias_dtype = getattr(bias, "dtype", None)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(weight, *parts)
        with _torch.below_autograd():
            by_part = _collected([torch.batch_norm_stats(part, eps) for part in parts], partition)
            mean, inverse_std = _combine(parts[0], by_part, running, settings, setup.part_counts)
            scale = torch.ones_like(mean) if weight is None else _as(mean.dtype, weight)
            shift = torch.zeros_like(mean) if bias is None else _as(mean.dtype, bias)
            message = torch.stack([scale, shift, mean, inverse_std])
            # Nobody else can reach these few numbers, so they need no check for edits.
            ctx.messages = [message.to(device).unbind() for device in partition.places]
            pairs = zip(parts, ctx.messages, strict=True)
            return tuple([torch.batch_norm_elemt(part, *rows, eps) for part, rows in pairs])  # type: ignore[call-arg]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        weight, *parts = ctx.saved_tensors
        settings, memory_format, setup = ctx.context
        messages = ctx.messages
        if not _torch.keeps_graph():  # the node lives as long as the loss, and torch frees only what was saved
            del ctx.context, ctx.messages
        _, _, weight_needs, bias_needs, input_needs, *_ = ctx.needs_input_grad
        with setup.streams.restored():
            rows = movement.with_zeros_for_missing(gradients, settings.layout.axis, settings.layout.partition)
            if not rows:
                return (None,) * (4 + len(parts))
            if torch.is_grad_enabled() or _torch.is_batched(rows[0]):
                for_weight, for_bias, for_parts = _differentiate_composed(rows, parts, weight, settings)
            else:
                with _torch.below_autograd():
                    rows = [row.contiguous(memory_format=memory_format) for row in rows]
                    for_weight, for_bias, for_parts = _differentiate(
                        rows, parts, messages, settings, setup, input_needs
                    )
        for_weight = _as(weight.dtype, for_weight) if weight_needs else None
        for_bias = _as(ctx.bias_dtype, for_bias) if bias_needs else None
        return None, None, for_weight, for_bias, *for_parts


def _as(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _collected(pairs: Sequence[tuple[Tensor, ...]], partition: Partition) -> Tensor:
    """Each part's two rows of statistics on device 0, in one copy for each. The shape is (parts, 2, channels)."""
    pieces: list[Tensor] = []
    for pair, rank in zip(pairs, partition.ranks, strict=True):
        pieces += [torch.cat(pair).to(partition.device_0)] if rank else pair
    return torch.cat(pieces).view(len(pairs), 2, -1)


def _combine(
    like: Tensor, by_part: Tensor, running: Sequence[Tensor], settings: Settings, counts: Tensor
) -> tuple[Tensor, Tensor]:
    """The whole batch's mean and inverse deviation from the parts'. It updates the running ones."""
    partition = settings.layout.partition
    # The kernel counts in the running statistics' dtype, or else in the input's, and half overflows at 65,504.
    wide = [_as(counts.dtype, tensor) for tensor in running] or torch.zeros_like(by_part[0]).unbind()
    # Of the input, it reads only the dtype and the device.
    like = like.new_empty(0, device=partition.device_0) if partition.ranks[0] else like
    means, inverse_stds = by_part.unbind(1)
    result = torch.batch_norm_gather_stats_with_counts(
        like, means, inverse_stds, *wide, settings.momentum, settings.eps, counts
    )  # type: ignore[call-arg]
    for tensor, updated in zip(running, wide, strict=False):
        if updated is not tensor:
            tensor.data.copy_(updated)
    return result


def _differentiate(
    rows: Sequence[Tensor],
    parts: Sequence[Tensor],
    messages: Sequence[Sequence[Tensor]],
    settings: Settings,
    setup: _Setup,
    for_input: bool,
) -> tuple[Any, Any, Sequence[Tensor | None]]:
    """The gradients of the weight, the bias and the parts, from those of the result's ``rows``."""
    partition = settings.layout.partition
    operands = [
        (row, part, mean, inverse_std, scale)
        for row, part, (scale, _, mean, inverse_std) in zip(rows, parts, messages, strict=True)
    ]
    sums = [torch.batch_norm_backward_reduce(*each, True, False, False)[:2] for each in operands]
    totals = _collected(sums, partition).sum(0)
    for_bias, deviations = totals.unbind()
    for_parts: list[Tensor | None] = [None] * len(parts)
    if for_input:
        local_totals = [
            totals.to(device).unbind() if rank else (for_bias, deviations)
            for rank, device in zip(partition.ranks, partition.places, strict=True)
        ]
        for_parts = [
            torch.batch_norm_backward_elemt(*each, *local, count)  # type: ignore[call-arg]
            for each, local, count in zip(operands, local_totals, setup.whole_counts, strict=True)
        ]
    inverse_std = messages[0][3]
    return deviations * inverse_std.to(partition.device_0), for_bias, for_parts


def _differentiate_composed(
    rows: Sequence[Tensor], parts: Sequence[Tensor], weight: Tensor | None, settings: Settings
) -> tuple[Any, Any, Sequence[Tensor | None]]:
    """Like :func:`_differentiate`, in operators that have derivatives themselves."""
    partition = settings.layout.partition
    dims = [0, *range(2, parts[0].ndim)]
    variance, mean = moments(parts, partition, dims)
    inverse_std = (variance + settings.eps).rsqrt()
    scale = inverse_std if weight is None else inverse_std * weight.view_as(mean)
    normalized = [(part - mean.to(part.device)) * inverse_std.to(part.device) for part in parts]
    rows = [row.to(mean.dtype) for row in rows]
    for_bias = total(rows, partition, dims)
    for_weight = total(map(torch.mul, rows, normalized), partition, dims)
    for_parts = []
    for row, values, device in zip(rows, normalized, partition.places, strict=True):
        through_statistics = (for_bias.to(device) + values * for_weight.to(device)) / settings.count
        for_parts.append((row - through_statistics) * scale.to(device))  # autograd gives it the part's dtype
    return for_weight.reshape(-1), for_bias.reshape(-1), for_parts  # batched gradients have no `flatten`
