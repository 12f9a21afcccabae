"""From the replicas to the source. Every write is planned before any is made, so an error changes nothing."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from dp_patch import _torch
from dp_patch._common.walk import tensors_in
from dp_patch._replicas.bind_weights import refreeze
from dp_patch._replicas.replica import Changes
from dp_patch._replicas.replica_set import ReplicaSet, Step
from dp_patch._replicas.running import RunningReplica, run_deferred
from dp_patch._replicas.state.batch import Batch
from dp_patch._replicas.write_back import buffers, handles, shared, structure, weight_edits
from dp_patch._replicas.write_back.attributes import AttributeWrites
from dp_patch._replicas.write_back.translation import BackTranslator


def record_baseline(replica_set: ReplicaSet) -> None:
    """The replicas are ready to run. Whatever differs from now on is a write."""
    for replica in replica_set.replicas:
        replica.record_baseline()
    record_tensors(replica_set)
    replica_set.is_ready = True


def record_tensors(replica_set: ReplicaSet) -> None:
    buffers.record(replica_set)
    structure.record(replica_set)
    weight_edits.record(replica_set)
    replica_set.shared_before = shared.before_first_call(replica_set)


def write_back(replica_set: ReplicaSet, running: Sequence[RunningReplica], outputs: Any) -> None:
    batch, changes = running[0].batch, [own.changes for own in running]
    with replica_set.locked():
        refreeze(replica_set)
        new_members, plans = _plans(replica_set, batch, changes)
        _take_all([*new_members.plan(), *(step for plan in plans for step in plan())])
        if any(own.handles for own in running):
            handles.watch_tensor_hooks(running, functools.partial(_after_this_backward, weakref.ref(replica_set)))
            handles.redirect_to_source(running, new_members.rehooked)
        shared.after_first_call(replica_set, batch, {own.thread for own in running})
        _finish(replica_set, batch, changes)
    if replica_set.transport.closes:
        replica_set.transport.close_after(tensors_in(outputs).values())
    run_deferred(running)
    weight_edits.warn_if_they_differ(replica_set, running)  # outside the lock, since it may wait for the devices


def drop_writes(replica_set: ReplicaSet) -> None:
    """After an error. In-place edits of tensors remain."""
    with replica_set.lock:
        refreeze(replica_set)
        replica_set.snapshot.tracker.look_at_everything_again()
    for replica in replica_set.replicas:
        replica.undo(replica.changes())


def _plans(
    replica_set: ReplicaSet, batch: Batch, changes: Sequence[Changes]
) -> tuple[structure.StructureWrites, list[Callable[[], list[Step]]]]:
    """Attributes come last, since a module's bookkeeping moves with its members and buffers."""
    translators = [BackTranslator(replica_set, replica) for replica in replica_set.replicas[: batch.replicas]]
    new_members = structure.StructureWrites(replica_set, translators[0], changes)
    buffer_writes = buffers.BufferWrites(replica_set, batch, translators, changes)
    attribute_writes = AttributeWrites(replica_set, batch, translators, new_members, buffer_writes)
    return new_members, [buffer_writes.plan, functools.partial(attribute_writes.plan, changes)]


def _take_all(steps: Sequence[Step]) -> None:
    """Ctrl-C waits until the source is whole again."""
    taken = 0
    try:
        for step in steps:
            step()
            taken += 1
    except KeyboardInterrupt:
        _take_all(steps[taken:])
        raise


def _finish(replica_set: ReplicaSet, batch: Batch, changes: Sequence[Changes]) -> None:
    """Let go of the values from before the call. Through their graphs they could hold every earlier call's."""
    replica_set.runs += 1
    replica_set.last_batch.append(batch)
    replica_set.shared_before = {}
    for replica, own in zip(replica_set.replicas, changes, strict=False):
        replica.accept(own)
    for sent in (*replica_set.attributes.values(), *replica_set.buffers.values()):
        sent.forget_call()


def _after_this_backward(reference: Callable[[], ReplicaSet | None]) -> None:
    replica_set, backward = reference(), _torch.current_backward()
    if replica_set is not None and backward >= 0 and replica_set.awaited_backward != backward:
        replica_set.awaited_backward = backward
        _torch.after_backward(functools.partial(_write_back_after_backward, replica_set))


def _write_back_after_backward(replica_set: ReplicaSet) -> None:
    """For what tensor hooks have set, as Grad-CAM's do. The rules have been applied to the forward's writes already."""
    late, batch = dataclasses.replace(replica_set, attributes={}, buffers={}), replica_set.batch
    with late.locked():
        if batch is not None and not replica_set.is_cleared:
            changes = [replica.changes() for replica in late.replicas[: batch.replicas]]
            _take_all([step for plan in _plans(late, batch, changes)[1] for step in plan()])
            for replica, own in zip(late.replicas, changes, strict=False):
                replica.accept(own)
