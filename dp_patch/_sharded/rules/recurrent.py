"""Recurrent layers and cells, which torch hands over as single functions."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dp_patch._sharded import randomness
from dp_patch._sharded.operands import Operand, find, replace
from dp_patch._sharded.operation import Operation
from dp_patch._sharded.plans import (
    Assemble,
    Call,
    Listed,
    NoRule,
    OnParts,
    PerPart,
    Plan,
    Sharing,
    row_by_row,
)
from dp_patch._sharded.table import rule


def _each(operands: Any, distribute: Callable[[Operand], PerPart]) -> Any:
    """For a state or a list of weights. An LSTM's state is two tensors, and the others' one."""
    return replace(operands, Operand, distribute)


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", "input hx w_ih w_hh b_ih b_hh", is_costly=True)
def _cell(operation: Operation) -> Plan:
    states = find(operation.get("hx"), Operand)
    operation.terms = sum(operation.get(name).shape.numel() for name in ("w_ih", "w_hh")) // states[0].shape[-1]
    sharing = operation.choose([(operand, (0, None)) for operand in (operation.get(0), *states)])
    for key in ("input", "hx"):
        operation.set(key, _each(operation.get(key), lambda rows: operation.distribute(rows, (0, None), sharing)))
    for name in ("w_ih", "w_hh", "b_ih", "b_hh"):
        if (weight := operation.get(name)) is not None:
            operation.set(name, operation.copies(weight, sharing.partition))
    return operation.assembled(sharing)


@rule("lstm gru rnn_tanh rnn_relu", "input", is_costly=True)
def _layers(operation: Operation) -> Plan:
    if len(operation.args) != 9:
        raise NoRule
    if isinstance(operation.args[3], list | tuple):
        return _packed(operation)
    steps, state, weights, _, _, dropout, train, bidirectional, batch_first = operation.args
    _note_work(operation, state, weights, dropout and train, bidirectional)
    axis = int(not batch_first)
    sharing = operation.choose([(steps, (0, None, None) if batch_first else (None, 1, None))])
    by_sample = Sharing(1, sharing.partition)
    operation.args[:3] = (
        operation.rows(steps, axis, sharing.partition),
        _each(state, lambda operand: operation.distribute(operand, (None, 1, None), by_sample)),
        _each(weights, lambda weight: operation.copies(weight, sharing.partition)),
    )

    def finish(results: list[Any], call: Call) -> Any:
        outputs, *states = zip(*results, strict=True)
        return Assemble(*sharing)(outputs, call), *(Assemble(*by_sample)(parts, call) for parts in states)

    operation.function = functools.partial(_with_contiguous_state, operation.function)
    return operation.on_parts(sharing.partition, row_by_row(finish, (axis, 1, 1)), randomness.draw_in_rnn)


def _with_contiguous_state(function: Any, steps: Tensor, state: Any, *others: Any) -> Any:
    """cuDNN refuses any other. A part of a state is none if there are several layers or directions."""
    packed = state.contiguous() if isinstance(state, Tensor) else [own.contiguous() for own in state]
    return function(steps, packed, *others)


def _note_work(operation: Operation, state: Any, weights: Sequence[Operand], draws: Any, bidirectional: bool) -> None:
    operation.draws = bool(draws)
    width = find(state, Operand)[0].shape[-1] * (1 + bidirectional)
    operation.terms = sum(weight.shape.numel() for weight in weights) // width


def _packed(operation: Operation) -> Plan:
    """Packed rows mix samples and steps, and the samples are sorted by length. So they are dealt out in turn."""
    packed, batch_sizes, state, weights, *options = operation.args
    _note_work(operation, state, weights, options[2] and options[3], options[4])
    gathered_state = dataclasses.replace(find(state, Operand)[0], layout=None)
    partition = operation.partition = operation.choose([(gathered_state, (None, 1, None))]).partition
    ways, places, device_0 = len(partition.places), partition.places, partition.device_0
    copies = _each(weights, lambda weight: operation.copies(weight, partition))

    def plan(call: Call) -> Any:
        data, counts = call.gathered(call[packed]), call[batch_sizes]
        if not counts.is_cpu or counts[0] != partition.total or counts.sum() != len(data):
            raise NoRule
        sample_of_row = torch.arange(len(data), device="cpu") - (counts.cumsum(0) - counts).repeat_interleave(counts)
        rows = [(sample_of_row % ways == way).nonzero()[:, 0] for way in range(ways)]
        counts_by_way = [(counts - way + ways - 1) // ways for way in range(ways)]

        def dealt(operand: Operand) -> PerPart:
            whole = call.gathered(call[operand])
            return Listed([whole[:, way::ways].contiguous().to(device) for way, device in enumerate(places)])

        def finish(results: list[Any], call: Call) -> Any:
            outputs, *finals = ([part.to(device_0) for part in parts] for parts in zip(*results, strict=True))
            samples = torch.cat([torch.arange(way, partition.total, ways, device="cpu") for way in range(ways)])
            return torch.cat(outputs)[torch.cat(rows).argsort()], *(
                torch.cat(parts, 1)[:, samples.argsort()] for parts in finals
            )

        args = [
            Listed([data[numbers].to(device) for numbers, device in zip(rows, places, strict=True)]),
            Listed([sizes[sizes > 0] for sizes in counts_by_way]),
            _each(state, dealt),
            copies,
            *options,
        ]
        draw = randomness.draw_in_rnn if operation.draws else None
        return OnParts(call.function, partition, args, {}, finish, draw=draw)(call)

    return plan
