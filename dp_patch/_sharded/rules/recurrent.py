"""Recurrent layers and cells, which torch hands over as single functions."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from dp_patch._sharded import randomness
from dp_patch._sharded.operands import Operand, find, replace
from dp_patch._sharded.operation import EVERYWHERE, Axes, Key, Operation
from dp_patch._sharded.plans import Assemble, Listed, NoRule, OnParts, OperatorCall, PerPart, Plan, row_by_row
from dp_patch._sharded.rules.helpers import align_lists, in_pieces
from dp_patch._sharded.table import rule


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", "input hx w_ih w_hh b_ih b_hh", is_costly=True)
def _cell(operation: Operation) -> Plan:
    """An LSTM's state is two tensors, and the others' one."""
    gates, width = operation.get("w_hh").shape
    operation.terms = gates * (operation.get(0).shape[-1] + width) // width
    axes: dict[Key, Axes] = dict.fromkeys(("w_ih", "w_hh", "b_ih", "b_hh"), EVERYWHERE)
    return operation.assembled(align_lists(operation, {0: (0, None), "hx": (0, None), **axes}))


@rule("lstm gru rnn_tanh rnn_relu", "input", is_costly=True)
def _layers(operation: Operation) -> Plan:
    if len(operation.args) != 9:
        raise NoRule
    is_packed = isinstance(operation.args[3], list | tuple)  # then the batch sizes come second, and no `batch_first`
    state, weights, _, _, dropout, train, bidirectional, *batch_first = operation.args[2 if is_packed else 1 :]
    first_state = find(state, Operand)[0]
    operation.draws = bool(dropout and train)
    operation.terms = sum(weight.shape.numel() for weight in weights) // (first_state.shape[-1] * (1 + bidirectional))
    if is_packed:
        return _packed(operation, first_state)
    # The final states have the samples on their second axis, whichever axis the steps have them on.
    axis = int(not batch_first[0])
    step_axes = (None, 1, None) if axis else (1, None, None)
    partition = align_lists(operation, {0: step_axes, 1: (None, 1, None), 2: EVERYWHERE}).partition

    def finish(results: list[Any], call: OperatorCall) -> Any:
        outputs, *states = zip(*results, strict=True)
        return Assemble(axis, partition)(outputs, call), *(Assemble(1, partition)(parts, call) for parts in states)

    function = operation.function

    def with_contiguous_state(steps: Tensor, part_of_state: Any, *others: Any) -> Any:
        """cuDNN refuses any other. A part of a state is none if there are several layers or directions."""
        return function(steps, replace(part_of_state, Tensor, Tensor.contiguous), *others)

    operation.function = with_contiguous_state
    return operation.on_parts(partition, row_by_row(finish, (axis, 1, 1)), randomness.draw_in_rnn)


def _packed(operation: Operation, first_state: Operand) -> Plan:
    """Packed rows mix samples and steps, and the samples are sorted by length. So they are divided in turn."""
    packed, batch_sizes, state, weights, *options = operation.args
    gathered_state = dataclasses.replace(first_state, layout=None)
    partition = operation.partition = operation.choose([(gathered_state, (None, 1, None))]).partition
    ways = len(partition.places)
    copies = [operation.copies(weight, partition) for weight in weights]

    def plan(call: OperatorCall) -> Any:
        data = call.gathered(call[packed])
        counts = call[batch_sizes]
        if not counts.is_cpu or counts[0] != partition.total or counts.sum() != len(data):
            raise NoRule
        sample_of_row = torch.arange(len(data), device="cpu") - (counts.cumsum(0) - counts).repeat_interleave(counts)
        # The rows and the samples, each in the order of their parts. The first step has a row for every sample.
        rows, samples = ((own % ways).argsort(stable=True) for own in (sample_of_row, sample_of_row[: partition.total]))
        counts_by_part = [(counts - way + ways - 1) // ways for way in range(ways)]

        def divided(operand: Operand) -> PerPart:
            whole = call.gathered(call[operand])
            return Listed([whole[:, way::ways].contiguous().to(device) for way, device in enumerate(partition.places)])

        def finish(results: list[Any], call: OperatorCall) -> Any:
            outputs, *states = ([part.to(partition.device_0) for part in parts] for parts in zip(*results, strict=True))
            return torch.cat(outputs)[rows.argsort()], *(torch.cat(parts, 1)[:, samples.argsort()] for parts in states)

        args = [
            Listed(in_pieces(data[rows], [int(own.sum()) for own in counts_by_part], partition)),
            Listed([own[own > 0] for own in counts_by_part]),
            replace(state, Operand, divided),
            copies,
            *options,
        ]
        draw = randomness.draw_in_rnn if operation.draws else None
        return OnParts(call.function, partition, args, {}, finish, draw=draw)(call)

    return plan
