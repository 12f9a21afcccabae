"""Operators that put tensors together, or repeat one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dp_patch._sharded import geometry, movement
from dp_patch._sharded.operands import Operand
from dp_patch._sharded.operation import Operation
from dp_patch._sharded.partition import MOST_PARTS_PER_DEVICE, Partition
from dp_patch._sharded.plans import Assemble, Listed, NoRule, OperatorCall, OwnParts, Plan, Sharing
from dp_patch._sharded.rules.helpers import align_lists
from dp_patch._sharded.table import all_but, broadcast, dims_of, rule, with_numbers
from dp_patch._sharded.tensor import from_parts, plain_tensors_of


def _one_after_another(operands: Sequence[Operand], axis: int, lead: Partition) -> Plan:
    """Along the split axis. The rows stay where they are, so each device holds a part of each operand."""

    def partition_for(operand: Operand) -> Partition:
        layout = operand.layout
        if layout and layout.axis == axis and layout.partition.devices == lead.devices:
            return layout.partition
        return lead.partitioner.divide(operand.shape[axis])

    filled = [(operand, partition_for(operand)) for operand in operands if operand.shape[axis]]
    ranks = tuple(rank for _, partition in filled for rank in partition.ranks)
    sizes = tuple(size for _, partition in filled for size in partition.sizes)
    joined = lead.partitioner.partition(ranks, sizes)
    has_too_many = len(ranks) > MOST_PARTS_PER_DEVICE * len(lead.devices)
    final = lead.partitioner.divide(joined.total) if has_too_many else joined
    # Joining each part to none of the others' rows gives it their common dtype, and their need of a gradient.
    empty_shape = geometry.with_length(operands[0].shape, axis, 0)

    def plan(call: OperatorCall) -> Any:
        examples = [plain_tensors_of(tensor)[0] for tensor in call[operands]]
        nothing = torch.cat(
            [example.narrow(axis, 0, 0).reshape(empty_shape).to(lead.device_0) for example in examples], axis
        )
        pieces = [
            torch.cat([part, nothing.to(device)], axis)
            for operand, partition in filled
            for part, device in zip(call.rows(call[operand], axis, partition), partition.places, strict=True)
        ]
        if has_too_many:
            pieces = movement.repartitioned(pieces, axis, joined, final)
        return from_parts(pieces, axis, final)

    return plan


@rule("cat concat concatenate", "tensors dim")
def _cat(operation: Operation) -> Plan:
    operands = operation.get(0)
    lead = max((operand.layout for operand in operands if operand.layout), key=lambda layout: layout.shape.numel())
    ndim = len(lead.shape)
    (dim,) = dims_of(operation.get("dim", 0), ndim)
    if dim != lead.axis:
        return operation.assembled(align_lists(operation, {0: all_but(ndim, dim)}))
    shape = geometry.with_length(lead.shape, dim, 0)
    if any(operand.ndim != ndim or geometry.with_length(operand.shape, dim, 0) != shape for operand in operands):
        raise NoRule
    return _one_after_another(operands, dim, lead.partition)


@rule("stack", "tensors dim")
def _stack(operation: Operation) -> Plan:
    ndim = operation.operands[0].ndim
    (dim,) = dims_of(operation.get("dim", 0), ndim + 1)
    return operation.assembled(align_lists(operation, {0: [axis + (axis >= dim) for axis in range(ndim)]}))


@rule("repeat tile", "input * repeats dims", is_costly=True)
def _repeat(operation: Operation) -> Plan:
    if len(operation.operands) > 1:
        return with_numbers(operation)
    tensor = operation.get(0)
    given = operation.args[1:] or [value for value in operation.kwargs.values() if value is not tensor]
    counts = [int(count) for count in (given[0] if isinstance(given[0], list | tuple) else given)]
    missing = tensor.ndim - len(counts)
    if missing > 0 and operation.function is Tensor.repeat:  # only `tile` fills them in
        raise NoRule
    counts = [1] * missing + counts
    if tensor.layout is None or _is_table_for_each_sample(operation, tensor, counts):
        return _one_for_each_sample(operation, tensor, counts)
    axis = tensor.layout.axis + len(counts) - tensor.ndim
    times = counts[axis]
    counts[axis] = 1
    if times < 1:
        raise NoRule
    operation.args = [tensor, counts]
    operation.kwargs = {}
    once = operation.share({0: broadcast(tensor.ndim, len(counts))})
    return once if times == 1 else lambda call: call.dispatch(torch.cat, [once(call)] * times, axis)


def _is_table_for_each_sample(operation: Operation, tensor: Operand, counts: list[int]) -> bool:
    """Such as a grid of positions, which a product has split along an axis that is not the batch's."""
    lengths = operation.splitter.lengths if operation.splitter else ()
    is_single = len(counts) > tensor.ndim or tensor.shape[0] == 1
    is_by_sample = operation.spread().partition.total in lengths
    return is_single and counts[0] in lengths and not is_by_sample and tensor.dtype.is_floating_point


def _one_for_each_sample(operation: Operation, tensor: Operand, counts: list[int]) -> Plan:
    """Learned queries or a first image. Each device repeats them for its own rows, so that only one is sent."""
    axis = next((axis for axis, count in enumerate(counts) if count > 1), None)
    if axis is None or not tensor.dtype.is_floating_point:
        raise NoRule
    repeats = Operand(tensor.slot, torch.Size([counts[axis]]), tensor.dtype, tensor.device)
    samples = operation.choose([(repeats, (axis,))], optional=True).partition
    padded_shape = [1] * (len(counts) - tensor.ndim) + list(tensor.shape)
    partition = samples.resized(samples.total * padded_shape[axis])
    if partition is None:
        raise NoRule
    by_part = Listed([geometry.with_length(tuple(counts), axis, size) for size in samples.sizes])
    operation.args = [operation.copies(tensor, samples), by_part]
    operation.kwargs = {}
    return operation.on_parts(samples, Assemble(axis, partition))


@rule("repeat_interleave", "input repeats dim * output_size")
def _repeat_interleave(operation: Operation) -> Plan:
    layout = operation.spread()
    repeats = operation.get("repeats")
    (dim,) = dims_of(operation.get("dim"), len(layout.shape))
    if dim != layout.axis:
        return operation.share({0: all_but(len(layout.shape), dim), "repeats": ()})
    partition = layout.partition.resized(layout.partition.total * repeats) if type(repeats) is int else None
    if partition is None or operation.kwargs.pop("output_size", None) not in (None, partition.total):
        raise NoRule
    operation.set(0, OwnParts(operation.get(0).slot))
    return operation.assembled(Sharing(dim, partition))
