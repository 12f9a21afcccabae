"""Moving rows between devices. Gradients flow back the same way, and nothing is saved for them.

Note [Hidden edits]
An edit through ``.data`` goes past the version counter. So on one device a graph that has saved the tensor raises no
error, and backward computes with the new values. Here the graph has saved copies, which have to get those values too.
Three kinds of copy exist, and whoever has made them calls :func:`repeat_edit` when it is told of a write that has left
the version as it was: ``weights`` for the model's weights, ``copies`` for other plain tensors, and ``parts`` for the
parts of a tensor that has become whole. A gathered copy of a tensor that is still spread cannot follow, so there the
edit is refused.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._sharded import geometry
from dp_patch._sharded.partition import Devices, Partition, Tensors
from dp_patch._transport.copies import moved
from dp_patch._transport.streams import CurrentStreams


def cut(tensor: Tensor, axis: int, partition: Partition) -> Tensors:
    """A plain tensor's rows on the partition's devices. They must not be edited, and do not keep it alive."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Cut.apply(tensor, axis, partition)  # type: ignore[no-any-return]
    return _cut_values(tensor, axis, partition)


def _cut_values(tensor: Tensor, axis: int, partition: Partition) -> tuple[Tensor, ...]:
    return tuple(map(moved, tensor.detach().split_with_sizes(partition.sizes, axis), partition.places))


class _Cut(_torch.OwnFunction):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: int, partition: Partition) -> tuple[Tensor, ...]:
        ctx.axis = axis
        ctx.device = tensor.device
        ctx.partition = partition
        ctx.streams = CurrentStreams(partition.devices)
        ctx.set_materialize_grads(False)
        return tuple(map(Tensor.detach, _cut_values(tensor, axis, partition)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, None, None]:
        with ctx.streams.restored():
            parts = with_zeros_for_missing(gradients, ctx.axis, ctx.partition)
            total = torch.cat([part.to(ctx.device) for part in parts], ctx.axis) if parts else None
        return total, None, None


def copied_rows(tensor: Tensor, axis: int, partition: Partition) -> Tensors:
    """Like :func:`cut`, but each part has memory of its own, and may be edited."""
    rows = zip(tensor.split_with_sizes(partition.sizes, axis), partition.places, strict=True)
    return [part.to(device, copy=True) for part, device in rows]


def repeat_edit(edited: Tensor, copy: Tensor) -> None:
    """Give a copy the values of the edited tensor, and leave its version alone. See Note [Hidden edits]."""
    is_alias = copy.device == edited.device and _torch.storage_key(copy) == _torch.storage_key(edited)
    if copy.shape == edited.shape and not is_alias:
        copy.data.copy_(edited)


def with_zeros_for_missing(parts: Sequence[Tensor | None], axis: int, partition: Partition) -> list[Tensor]:
    """The parts of a gradient that some devices have no share in. Empty if none has."""
    like = next((part for part in parts if part is not None), None)
    if like is None:
        return []
    return [
        like.new_zeros(geometry.with_length(like.shape, axis, size), device=device) if part is None else part
        for part, size, device in zip(parts, partition.sizes, partition.places, strict=True)
    ]


def joined_values(parts: Tensors, axis: int, strides: Sequence[int], device: torch.device | None) -> Tensor:
    """The parts in one new tensor without a graph, by default on the first one's device."""
    sizes = [part.shape[axis] for part in parts]
    shape = geometry.with_length(parts[0].shape, axis, sum(sizes))
    with torch.no_grad():
        whole = parts[0].new_empty_strided(shape, strides, device=device)
        for rows, part in zip(whole.split_with_sizes(sizes, axis), parts, strict=True):
            rows.copy_(part)
    return whole


def with_history_of(values: Tensor, parts: Tensors, axis: int, partition: Partition) -> Tensor:
    """A tensor on the memory of ``values``, whose gradient goes to the parts that they were joined from."""
    if torch.is_grad_enabled() and any(part.requires_grad for part in parts):
        return Join.apply([values], axis, partition, *parts)  # type: ignore[no-any-return]
    return values


class Join(_torch.OwnFunction):
    """The node of :func:`with_history_of`."""

    @staticmethod
    def forward(ctx: Any, values: list[Tensor], axis: int, partition: Partition, *parts: Tensor) -> Tensor:
        ctx.axis = axis
        ctx.partition = partition
        ctx.set_materialize_grads(False)
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        rows = gradient.to_dense().split_with_sizes(ctx.partition.sizes, ctx.axis)
        return None, None, None, *map(Tensor.to, rows, ctx.partition.places)


def repartitioned(parts: Tensors, axis: int, old: Partition, new: Partition) -> list[Tensor]:
    """The same rows in other parts. Only those that change device are sent."""
    result = []
    for start, size, device in zip(new.starts, new.sizes, new.places, strict=True):
        pieces = [
            (parts[index] if count == old.sizes[index] else parts[index].narrow(axis, first, count)).to(device)
            for index, first, count in old.overlaps(start, size)
        ]
        result.append(pieces[0] if len(pieces) == 1 else _cat_in_layout(pieces, axis, parts[old.longest]))
    return result


def along_other_axis(parts: Tensors, old_axis: int, axis: int, partition: Partition) -> list[Tensor]:
    """The same tensor, split along another axis. Each device sends each other one the block that that needs."""
    blocks = zip(*(part.split_with_sizes(partition.sizes, axis) for part in parts), strict=True)
    return [
        torch.cat([block.to(device) for block in column], old_axis)
        for column, device in zip(blocks, partition.places, strict=True)
    ]


def exchanged(parts: Tensors, axis: int, counts: Sequence[Sequence[int]], places: Devices) -> list[Tensor]:
    """Part ``i`` sends its next ``counts[i][j]`` rows to ``places[j]``. Returns what has arrived at each place."""
    like = max(parts, key=Tensor.numel)
    pieces = [part.split_with_sizes(its_counts, axis) for part, its_counts in zip(parts, counts, strict=True)]
    result = []
    for column, device in zip(zip(*pieces, strict=True), places, strict=True):
        # A place that gets no rows gets an empty piece, so that it has the same history as the others.
        sent = [piece for piece in column if piece.shape[axis]] or [min(column, key=lambda own: own.device != device)]
        arrived = [piece.to(device) for piece in sent]
        result.append(arrived[0] if len(arrived) == 1 else _cat_in_layout(arrived, axis, like))
    return result


def _cat_in_layout(pieces: Tensors, axis: int, like: Tensor) -> Tensor:
    """Concatenate, with the axes in the memory order of ``like``."""
    if like.is_contiguous():
        return torch.cat(list(pieces), axis)
    order = geometry.memory_order(like)
    joined = torch.cat([piece.permute(order) for piece in pieces], order.index(axis))
    return joined.permute([order.index(dim) for dim in range(like.ndim)])


def stacked(partials: Tensors, device: torch.device) -> Tensor:
    """Each device's partial result, along a new first axis."""
    return torch.stack([partial.to(device) for partial in partials])
