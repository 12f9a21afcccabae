"""Running the replicas side by side."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dp_patch._replicas.replica_set import ReplicaSet
from dp_patch._replicas.run import diagnosis, faults
from dp_patch._replicas.run.jobs import Outcome, run_jobs
from dp_patch._replicas.run.seeds import give_own_seeds
from dp_patch._replicas.running import RunningReplica
from dp_patch._replicas.state.batch import Batch, Shard


def run(
    replica_set: ReplicaSet, function: Callable[..., Any] | None, shards: Sequence[Shard], batch: Batch
) -> tuple[list[Any], list[RunningReplica]]:
    """Each replica's output, and what else it has left."""
    running, calls = start(replica_set, batch), [replica.modules[0] for replica in replica_set.replicas]
    if function is not None:
        calls = [functools.partial(function, call) for call in calls]
    try:
        return run_calls(calls, shards, replica_set.devices, running, [replica_set]), running
    finally:
        calls.clear()  # the frames of a traceback would hold the replicas


def start(replica_set: ReplicaSet, batch: Batch) -> list[RunningReplica]:
    sources, tables = replica_set.module_layout.modules(), replica_set.snapshot.tracker.hook_tables()
    pairs = zip(replica_set.replicas[: batch.replicas], replica_set.devices, strict=False)
    return [RunningReplica(rank, device, batch, own, sources, tables) for rank, (own, device) in enumerate(pairs)]


def run_calls(
    calls: Sequence[Callable[..., Any]],
    shards: Sequence[Shard],
    devices: Sequence[torch.device],
    running: Sequence[RunningReplica | None],
    sets: Sequence[ReplicaSet],
    first_runs_here: bool | None = None,
) -> list[Any]:
    """A hand-written loop may mix the replicas of several ``sets`` with other callables.

    By default they run on other threads, unless there is only one.
    """
    if first_runs_here is None:
        first_runs_here = len(calls) == 1
    generators = None
    if sets:
        give_own_seeds([*sets[0].devices, *devices])  # these calls may be only the later ones of their set
        if faults.Generators.are_due(sets[0]):
            generators = faults.Generators(sets[0], devices)
    try:
        outcomes = run_jobs(calls, shards, devices, running, first_runs_here)
    except BaseException:
        for replica_set in sets:
            replica_set.abandon()
        raise
    outputs = _outputs_of(outcomes, sets)
    if generators:
        generators.check()
    return outputs


def _outputs_of(outcomes: list[Outcome], sets: Sequence[ReplicaSet]) -> list[Any]:
    """Or the first failure, with a note on its usual causes."""
    failure = next((outcome for outcome in outcomes if outcome.error is not None), None)
    if failure is None or failure.error is None:
        return [outcome.output for outcome in outcomes]
    try:
        if sets and len(outcomes) > 1:  # a lone replica had the whole batch, on device 0
            diagnosis.annotate(failure.error)
        raise failure.error
    finally:
        outcomes.clear()
        del failure  # or the exception would hold itself, through this frame
