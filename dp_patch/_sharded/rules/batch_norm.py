"""Batch norm in training, with the whole batch's statistics.

It runs on the kernels of ``SyncBatchNorm``, with one exchange through device 0 in each direction. Those have no
derivatives themselves, so a backward that builds a graph gathers the batch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._sharded import movement
from dp_patch._sharded.geometry import Layout
from dp_patch._sharded.partition import Partition
from dp_patch._sharded.rules.helpers import in_pieces
from dp_patch._sharded.scope import Scope
from dp_patch._transport.streams import CurrentStreams

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Settings(NamedTuple):
    layout: Layout  # of the input
    momentum: float
    eps: float


def dtype_of_statistics(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _counts(partition: Partition, count: int, dtype: torch.dtype, _: CurrentStreams) -> tuple[Tensor, list[Tensor]]:
    """How many values a channel has: in each part, on device 0; and in the whole batch, on each part's device.

    They are filled in on the devices, since a copy from the host would wait for those. The layers of one call share
    them if they run on the same streams.
    """
    per_row = count // partition.total
    with _torch.outside_selective_checkpoints():
        of_parts = [torch.full((), size * per_row, dtype=dtype, device=partition.device_0) for size in partition.sizes]
        of_whole = [torch.full((1,), count, dtype=torch.int32, device=device) for device in partition.places]
        return torch.stack(of_parts), of_whole


def normalize(
    parts: Sequence[Tensor], affine: Sequence[Any], running: Sequence[Tensor], settings: Settings, scope: Scope
) -> Sequence[Tensor]:
    """The parts of the result. ``running`` is the mean and the variance to update, or empty."""
    partition = settings.layout.partition
    scope.note_exchange()
    memory_format = _format_of(parts[partition.longest])
    parts = [part.contiguous(memory_format=memory_format) for part in parts]
    streams = CurrentStreams(partition.devices)
    count = settings.layout.shape.numel() // settings.layout.shape[1]
    counts = scope.once(_counts, partition, count, dtype_of_statistics(settings.layout.dtype), streams)
    context = settings, memory_format, streams, *counts
    return _torch.apply_outside_transforms(_Synchronized, context, running, *affine, *parts)  # type: ignore[no-any-return]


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
        settings, _, _, part_counts, _ = ctx.context = context
        partition = settings.layout.partition
        eps = settings.eps
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(weight, *parts)
        with _torch.below_autograd():
            by_part = _collected([torch.batch_norm_stats(part, eps) for part in parts], partition)
            mean, inverse_std = _combine(parts[0], by_part, running, settings, part_counts)
            scale = torch.ones_like(mean) if weight is None else weight
            shift = torch.zeros_like(mean) if bias is None else bias
            message = torch.stack([scale, shift, mean, inverse_std])  # in the statistics' dtype, which is the widest
            # Nobody else can reach these few numbers, so they need no check for edits.
            ctx.messages = [message.to(device).unbind() for device in partition.places]
            pairs = zip(parts, ctx.messages, strict=True)
            return tuple([torch.batch_norm_elemt(part, *rows, eps) for part, rows in pairs])  # type: ignore[call-arg]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        weight, *parts = ctx.saved_tensors
        settings, memory_format, streams, _, whole_counts = ctx.context
        partition = settings.layout.partition
        messages = ctx.messages
        if not _torch.keeps_graph():  # the node lives as long as the loss, and torch frees only what was saved
            del ctx.context, ctx.messages
        with streams.restored():
            rows = movement.with_zeros_for_missing(gradients, settings.layout.axis, partition)
            if not rows:
                return (None,) * (4 + len(parts))
            if torch.is_grad_enabled() or _torch.is_batched(rows[0]):
                for_weight, for_bias, for_parts = _differentiate_gathered(rows, parts, weight, messages[0], settings)
            else:
                with _torch.below_autograd():
                    rows = [row.contiguous(memory_format=memory_format) for row in rows]
                    for_weight, for_bias, for_parts = _differentiate(rows, parts, messages, partition, whole_counts)
        # Autograd gives each gradient its operand's dtype. It refuses one for a weight or a bias that is None.
        weight_needs, bias_needs = ctx.needs_input_grad[2:4]
        return None, None, for_weight if weight_needs else None, for_bias if bias_needs else None, *for_parts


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
    wide = [tensor.to(counts.dtype) for tensor in running] or torch.zeros_like(by_part[0]).unbind()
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
    partition: Partition,
    counts: Sequence[Tensor],
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The gradients of the weight, the bias and the parts, from those of the result's ``rows``."""
    operands = [
        (row, part, mean, inverse_std, scale)
        for row, part, (scale, _, mean, inverse_std) in zip(rows, parts, messages, strict=True)
    ]
    sums = [torch.batch_norm_backward_reduce(*each, True, False, False)[:2] for each in operands]
    totals = _collected(sums, partition).sum(0)
    for_bias, deviations = totals.unbind()
    local_totals = [totals.to(device).unbind() for device in partition.places]
    for_parts = [
        torch.batch_norm_backward_elemt(*each, *local, count)  # type: ignore[call-arg]
        for each, local, count in zip(operands, local_totals, counts, strict=True)
    ]
    inverse_std = messages[0][3]
    return deviations * inverse_std.to(partition.device_0), for_bias, for_parts


def _differentiate_gathered(
    rows: Sequence[Tensor],
    parts: Sequence[Tensor],
    weight: Tensor | None,
    message: Sequence[Tensor],
    settings: Settings,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Like :func:`_differentiate`, by one device's kernel, which has a derivative itself."""
    axis = settings.layout.axis
    partition = settings.layout.partition
    device_0 = partition.device_0
    gradient, whole = (torch.cat([own.to(device_0) for own in column], axis) for column in (rows, parts))
    ones, _, mean, inverse_std = (row.to(device_0) for row in message)
    scale = ones if weight is None else weight.to(mean.dtype)
    for_whole, for_weight, for_bias = torch.ops.aten.native_batch_norm_backward(
        gradient, whole, scale, None, None, mean, inverse_std, True, settings.eps, [True] * 3
    )
    return for_weight, for_bias, in_pieces(for_whole, partition.sizes, partition, axis)
