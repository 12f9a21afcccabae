"""Calls that replicas put off, to be made on the source once all shards are known.

There is one queue for logging and metrics alike, because a logged metric is read when it is logged.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dp_patch._common.arguments import Arguments, map_arguments, tensors_among
from dp_patch._replicas.running import RunningReplica
from dp_patch._replicas.state.batch import Batch


def frozen(value: Any) -> Any:
    """``value`` with copies of its tensors, which hold no graph and miss later in-place edits."""
    return map_arguments(lambda tensor: tensor.detach().clone(), value)


@dataclass(eq=False)
class DeferredCall:
    """One call on one replica.

    Attributes:
        planner: turns the calls to the same ``target`` and ``topic`` into actions.
        arguments: safe from later in-place edits.
        tensors: the very tensors that the call returned or was given, by which they are recognised.
        values: what those held at the time.
    """

    planner: "Planner"
    target: Any
    topic: str
    method: Any
    arguments: Arguments
    tensors: list[Tensor] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)
    rank: int = 0
    position: int = 0

    def remember(self, value: Any) -> None:
        self.tensors = tensors_among(value)
        self.values = frozen(self.tensors)


class Replay:
    """What the actions of one ``DataParallel`` call share."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._whole: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of a result: what it held, and the whole's

    def offer(self, call: DeferredCall, result: Any) -> None:
        """Note the whole batch's ``result`` for a call that returned its shard's."""
        results = tensors_among(result)
        if len(results) == len(call.tensors):
            for tensor, value, whole in zip(call.tensors, call.values, results, strict=True):
                self._whole[id(tensor)] = value, whole

    def whole(self, tensor: Tensor, value: Tensor) -> Tensor | None:
        """The whole batch's version of a tensor that held ``value``, if it is another call's unchanged result."""
        if id(tensor) not in self._whole:
            return None
        returned, whole = self._whole[id(tensor)]
        is_unchanged = returned.shape == value.shape and torch.allclose(returned, value, rtol=0, atol=0, equal_nan=True)
        return whole if is_unchanged else None


Calls = Sequence[DeferredCall]
Action = tuple[Calls, Callable[[], object]]  # with the calls that it stands for
Planner = Callable[[Sequence[Calls], Replay], Iterable[Action]]  # gets each replica's calls


def defer(replica: RunningReplica, call: DeferredCall) -> None:
    call.rank = replica.rank
    call.position = len(deferred_by(replica))
    replica.defer(_replay, call)


def deferred_by(replica: RunningReplica) -> Calls:
    return replica.deferred.get(_replay, [])


def _replay(calls: Sequence[Calls], batch: Batch) -> None:
    groups: dict[tuple[Planner, int, str], list[list[DeferredCall]]] = {}
    for own in calls:
        for call in own:
            groups.setdefault((call.planner, id(call.target), call.topic), [[] for _ in calls])[call.rank].append(call)
    replay = Replay(batch)
    ordered: list[tuple[float, Callable[[], object]]] = []
    for (planner, _, _), group in groups.items():
        # Device 0's order decides. What it has no part in stays behind the action before, or else comes last.
        position = -1 if group[0] else math.inf
        for covered, action in planner(group, replay):
            position = max([position, *(call.position for call in covered if call.rank == 0)])
            ordered.append((position, action))
    for _, action in sorted(ordered, key=lambda entry: entry[0]):
        action()
