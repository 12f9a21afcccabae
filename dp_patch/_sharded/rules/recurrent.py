"""Recurrent layers and cells, which torch hands over as single functions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dp_patch._sharded.operation import EVERYWHERE, NoRule, Operation, PerPart, Sharing
from dp_patch._sharded.partition import Partition
from dp_patch._sharded.table import rule


def _states(value: Any) -> list[Tensor]:
    """An LSTM has two, and the others one."""
    return [value] if isinstance(value, Tensor) else list(value)


def _per_part(value: Any, distribute: Callable[[Tensor], Sequence[Tensor]]) -> PerPart:
    if isinstance(value, Tensor):
        return PerPart(distribute(value))
    return PerPart(map(list, zip(*map(distribute, value), strict=True)))


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", "input hx w_ih w_hh b_ih b_hh", is_costly=True)
def _cell(operation: Operation) -> Any:
    state = operation.get("hx")
    operation.terms = sum(operation.get(name).numel() for name in ("w_ih", "w_hh")) // _states(state)[0].shape[-1]
    sharing = operation.choose([(tensor, (0, None)) for tensor in (operation.get(0), *_states(state))])
    for key in ("input", "hx"):
        operation.set(key, _per_part(operation.get(key), lambda own: operation.distribute(own, (0, None), sharing)))
    for name in ("w_ih", "w_hh", "b_ih", "b_hh"):
        if (weight := operation.get(name)) is not None:
            operation.set(name, operation.distribute(weight, EVERYWHERE, sharing))
    return operation.assemble(operation.each(sharing.partition), sharing)


@rule("lstm gru rnn_tanh rnn_relu", "input", is_costly=True)
def _layers(operation: Operation) -> Any:
    if len(operation.args) != 9:
        raise NoRule
    if isinstance(operation.args[3], list | tuple):
        return _packed(operation)
    steps, state, weights, _, _, dropout, train, bidirectional, batch_first = operation.args
    _describe(operation, state, weights, dropout and train, bidirectional)
    axis = int(not batch_first)
    sharing = operation.choose([(steps, [axis if own == axis else None for own in range(3)])])
    by_sample = Sharing(1, sharing.partition)
    operation.args[:3] = (
        operation.rows(steps, axis, sharing.partition),
        _per_part(state, lambda own: operation.distribute(own, (None, 1, None), by_sample)),
        _per_part(weights, lambda own: operation.copies(own, sharing.partition)),
    )
    outputs, *states = zip(*operation.each(sharing.partition), strict=True)
    return operation.assemble(outputs, sharing), *(operation.assemble(own, by_sample) for own in states)


def _describe(operation: Operation, state: Any, weights: Sequence[Tensor], draws: Any, bidirectional: bool) -> None:
    operation.draws = bool(draws)
    operation.terms = sum(map(Tensor.numel, weights)) // (_states(state)[0].shape[-1] * (1 + bidirectional))


def _packed(operation: Operation) -> Any:
    """Packed rows mix samples and steps, and the samples are sorted by length. So they are dealt out in turn."""
    data, counts, state, weights, _, _, dropout, train, bidirectional = operation.args
    _describe(operation, state, weights, dropout and train, bidirectional)
    data, states = operation.gathered(data), list(map(operation.gathered, _states(state)))
    partition: Partition = operation.choose([(states[0], (None, 1, None))]).partition
    ways, places = len(partition.places), partition.places
    if not counts.is_cpu or counts[0] != partition.total or counts.sum() != len(data):
        raise NoRule
    sample_of_row = torch.arange(len(data), device="cpu") - (counts.cumsum(0) - counts).repeat_interleave(counts)
    rows = [(sample_of_row % ways == way).nonzero()[:, 0] for way in range(ways)]
    own_counts = [(counts - way + ways - 1) // ways for way in range(ways)]

    def dealt(tensor: Tensor) -> list[Tensor]:
        return [tensor[:, way::ways].contiguous().to(device) for way, device in enumerate(places)]

    operation.args[:4] = (
        PerPart(data[own].to(device) for own, device in zip(rows, places, strict=True)),
        PerPart(own[own > 0] for own in own_counts),
        _per_part(states[0] if isinstance(state, Tensor) else states, dealt),
        _per_part(weights, lambda own: operation.copies(own, partition)),
    )
    outputs, *finals = zip(*operation.each(partition), strict=True)
    samples = torch.cat([torch.arange(way, partition.total, ways, device="cpu") for way in range(ways)])
    return (
        torch.cat([own.to(partition.device_0) for own in outputs])[torch.cat(rows).argsort()],
        *(torch.cat([own.to(partition.device_0) for own in final], 1)[:, samples.argsort()] for final in finals),
    )
