"""Operators that put tensors together, or repeat one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dp_patch._sharded import geometry, movement
from dp_patch._sharded.operation import Axes, NoRule, Operation, PerPart, Sharing
from dp_patch._sharded.partition import MOST_PARTS_PER_DEVICE, Partition, even_partition, partition_of
from dp_patch._sharded.table import all_but, broadcast, dims_of, rule
from dp_patch._sharded.tensor import from_parts, parts_of, plain_tensors_of


def _side_by_side(operation: Operation, tensors: Sequence[Tensor], axes: Axes) -> Any:
    operands = [(tensor, axes if tensor.ndim == len(axes) else ()) for tensor in tensors]
    sharing = operation.choose(operands)
    columns = [operation.distribute(tensor, own, sharing) for tensor, own in operands]
    operation.set(0, PerPart(map(list, zip(*columns, strict=True))))
    return operation.assemble(operation.each(sharing.partition), sharing)


def _one_after_another(operation: Operation, tensors: Sequence[Tensor], axis: int, lead: Partition) -> Tensor:
    """Along the split axis. The rows stay where they are, so each device holds a part of each operand."""
    # Joining each part to none of the others' rows gives it their common dtype, and their need of a gradient.
    nothing = torch.cat([plain_tensors_of(own)[0].narrow(axis, 0, 0).to(lead.device_0) for own in tensors], axis)
    pieces, ranks, sizes = [], list[int](), list[int]()
    for tensor in (tensor for tensor in tensors if tensor.shape[axis]):
        parts = parts_of(tensor)
        is_aligned = parts is not None and parts.partition.devices == lead.devices
        partition = parts.partition if parts and is_aligned else even_partition(lead.devices, tensor.shape[axis])
        for part, device in zip(operation.rows(tensor, axis, partition), partition.places, strict=True):
            pieces.append(torch.cat([part, nothing.to(device)], axis))
        ranks += partition.ranks
        sizes += partition.sizes
    partition = partition_of(lead.devices, tuple(ranks), tuple(sizes))
    if len(ranks) > MOST_PARTS_PER_DEVICE * len(lead.devices):
        even = even_partition(lead.devices, partition.total)
        pieces, partition = movement.repartitioned(pieces, axis, partition, even), even
    return from_parts(pieces, axis, partition)


@rule("cat concat concatenate", "tensors dim")
def _cat(operation: Operation) -> Any:
    tensors = operation.get(0)
    lead = max(filter(None, map(parts_of, tensors)), key=lambda parts: parts.shape.numel())
    ndim = len(lead.shape)
    (dim,) = dims_of(operation.get("dim", 0), ndim)
    if any(tensor.ndim != ndim and tensor.shape != (0,) for tensor in tensors):
        raise NoRule
    if dim != lead.axis:
        return _side_by_side(operation, tensors, all_but(ndim, dim))
    shape = geometry.with_length(lead.shape, dim, 0)
    if any(tensor.ndim != ndim or geometry.with_length(tensor.shape, dim, 0) != shape for tensor in tensors):
        raise NoRule
    tensors = [own if (parts_of(own) or lead).axis == dim else operation.gathered(own) for own in tensors]
    return _one_after_another(operation, tensors, dim, lead.partition)


@rule("stack", "tensors dim")
def _stack(operation: Operation) -> Any:
    tensors = operation.get(0)
    ndim = tensors[0].ndim
    (dim,) = dims_of(operation.get("dim", 0), ndim + 1)
    if any(tensor.shape != tensors[0].shape for tensor in tensors):
        raise NoRule
    return _side_by_side(operation, tensors, [axis + (axis >= dim) for axis in range(ndim)])


@rule("repeat tile", "input * repeats dims", is_costly=True)
def _repeat(operation: Operation) -> Any:
    tensor = operation.get(0)
    given = operation.args[1:] or list(operation.kwargs.values())
    counts = [int(count) for count in (given[0] if isinstance(given[0], list | tuple) else given)]
    if len(counts) < tensor.ndim and operation.function is not Tensor.repeat:
        counts = [1] * (tensor.ndim - len(counts)) + counts
    if len(counts) < tensor.ndim:
        raise NoRule
    parts = parts_of(tensor)
    if parts is None:
        return _one_for_each_sample(operation, tensor, counts)
    axis = parts.axis + len(counts) - tensor.ndim
    times, counts[axis] = counts[axis], 1
    operation.args, operation.kwargs = [tensor, counts], {}
    once = operation.share({0: broadcast(tensor.ndim, len(counts))})
    return once if times == 1 else operation.call(torch.cat, [once] * times, axis)


def _one_for_each_sample(operation: Operation, tensor: Tensor, counts: list[int]) -> Any:
    """Learned queries or a first image. Each device repeats them for its own rows, so that only one is sent."""
    axis = next((axis for axis, count in enumerate(counts) if count > 1), None)
    if axis is None or not tensor.is_floating_point():
        raise NoRule
    repeats = tensor.detach().new_empty(()).expand(counts[axis])
    samples = operation.choose([(repeats, (axis,))], optional=True).partition
    operation.args = [
        operation.copies(tensor, samples),
        PerPart(geometry.with_length(tuple(counts), axis, n) for n in samples.sizes),
    ]
    operation.kwargs = {}
    results = operation.each(samples)
    partition = samples.resized(samples.total * results[0].shape[axis] // samples.sizes[0])
    if partition is None:
        raise NoRule
    return operation.assemble(results, Sharing(axis, partition))


@rule("repeat_interleave", "input repeats dim * output_size")
def _repeat_interleave(operation: Operation) -> Any:
    parts, repeats = operation.spread(), operation.get("repeats")
    (dim,) = dims_of(operation.get("dim"), len(parts.shape))
    if dim != parts.axis:
        return operation.share({0: all_but(len(parts.shape), dim), "repeats": ()})
    partition = parts.partition.resized(parts.partition.total * repeats) if type(repeats) is int else None
    if partition is None or operation.kwargs.pop("output_size", None) not in (None, partition.total):
        raise NoRule
    operation.set(0, PerPart(parts.use()))
    return operation.assemble(operation.each(partition), Sharing(dim, partition))


@rule("hstack vstack", "tensors")
def _stack_along(operation: Operation) -> Any:
    tensors = operation.get(0)
    if any(tensor.ndim < 2 for tensor in tensors):
        raise NoRule
    return operation.call(torch.cat, tensors, int(operation.function is torch.hstack))
