"""Running the replicas side by side."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from dp_patch._replicas.replica_set import ReplicaSet
from dp_patch._replicas.run.jobs import Forwards, note_usual_causes
from dp_patch._replicas.run.seeds import seeded
from dp_patch._replicas.running import RunningReplica
from dp_patch._replicas.state.batch import Batch, Devices, Shard


def run(
    replica_set: ReplicaSet, function: Callable[..., Any] | None, shards: Sequence[Shard], batch: Batch
) -> tuple[list[Any], list[RunningReplica]]:
    """Each replica's output, and what else it has left."""
    running = start(replica_set, batch)
    calls = [replica.modules[0] for replica in replica_set.replicas]
    if function is not None:
        calls = [functools.partial(function, call) for call in calls]
    try:
        return run_calls(calls, shards, replica_set.devices, running, [replica_set]), running
    finally:
        calls.clear()  # the frames of a traceback would hold the replicas


def start(replica_set: ReplicaSet, batch: Batch) -> list[RunningReplica]:
    sources = replica_set.module_layout.modules()
    tables = replica_set.tracker.hook_tables
    return [
        RunningReplica(rank, replica_set.devices[rank], batch, replica, sources, tables)
        for rank, replica in enumerate(replica_set.active)
    ]


def run_calls(
    calls: Sequence[Callable[..., Any]],
    shards: Sequence[Shard],
    devices: Devices,
    running: Sequence[RunningReplica | None],
    sets: Sequence[ReplicaSet],
    first_runs_here: bool | None = None,
) -> list[Any]:
    """The outputs, or else the first failure. A hand-written loop may mix several ``sets`` with other callables.

    By default they run on other threads, unless there is only one.
    """
    if first_runs_here is None:
        first_runs_here = len(calls) == 1
    forwards = Forwards(devices)
    with seeded(sets[0], devices) if sets else contextlib.nullcontext():
        try:
            forwards.run_all(calls, shards, running, first_runs_here)
        except BaseException:  # Ctrl-C, while they may still be running
            for replica_set in sets:
                replica_set.abandon()
            raise
        if not forwards.errors:
            return forwards.outputs
        error = forwards.errors[min(forwards.errors)]
        if sets and len(calls) > 1:  # a lone replica had the whole batch, on device 0
            note_usual_causes(error)
        try:
            raise error
        finally:
            # The exception holds this frame, and must hold neither itself nor the outputs.
            forwards.errors.clear()
            forwards.outputs.clear()
            del error
