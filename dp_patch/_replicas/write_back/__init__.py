"""From the replicas to the source. Every write is planned before any is made, so an error changes nothing."""

import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from dp_patch import _torch
from dp_patch._common.walk import tensors_in
from dp_patch._replicas.bind_weights import refreeze
from dp_patch._replicas.replica import Changes
from dp_patch._replicas.replica_set import ReplicaSet
from dp_patch._replicas.running import RunningReplica, run_deferred
from dp_patch._replicas.write_back import buffers, handles, lost_writes, structure
from dp_patch._replicas.write_back.attributes import AttributeWrites


def record_baseline(replica_set: ReplicaSet) -> None:
    """The replicas are ready to run. Whatever differs from now on is a write."""
    for replica in replica_set.replicas:
        replica.record_baseline()
    record_tensors(replica_set)
    replica_set.is_ready = True


def record_tensors(replica_set: ReplicaSet) -> None:
    """The part of the baseline that a hand-written loop renews before each forward."""
    replica_set.tensor_attributes.start(list(map(vars, replica_set.first.tensors)))
    for replica in replica_set.replicas:
        replica.source_tensors = None
    buffers.record(replica_set)
    lost_writes.record(replica_set)


def write_back(replica_set: ReplicaSet, running: Sequence[RunningReplica], outputs: Any) -> None:
    changes = [own.changes for own in running]
    with replica_set.locked():
        refreeze(replica_set)
        structure.plan(replica_set, changes[0])
        _write(replica_set, changes)
        if any(own.handles for own in running):
            handles.watch_tensor_hooks(running, functools.partial(_after_this_backward, weakref.ref(replica_set)))
            handles.redirect_to_source(running, replica_set.rehooked)
        lost_writes.check_shared_dicts(replica_set)
        replica_set.runs += 1
        replica_set.last_batch.append(replica_set.batch)
        # Through their graphs, the values from before the call could hold every earlier call's.
        for sent in chain(replica_set.attributes.values(), replica_set.buffers.values()):
            sent.forget_call()
    if replica_set.transport.closes:
        replica_set.transport.close_after(tensors_in(outputs).values())
    run_deferred(running)
    lost_writes.check_parameters(replica_set, running)  # outside the lock, since it may wait for the devices


def drop_writes(replica_set: ReplicaSet, error: BaseException) -> None:
    """After an error. In-place edits of tensors remain."""
    replica_set.transport.channel.explain_failure(error)
    if not (replica_set.is_ready and replica_set.is_reusable):
        replica_set.abandon()
        return
    with replica_set.lock:
        refreeze(replica_set)
        replica_set.tracker.look_at_everything_again()
    for replica in replica_set.replicas:
        replica.undo(replica.changes())


def _write(replica_set: ReplicaSet, changes: Sequence[Changes]) -> None:
    """Plan the other writes, and make them all. Attributes come last, since bookkeeping moves with its buffers."""
    buffer_writes = buffers.BufferWrites(replica_set, changes)
    buffer_writes.plan()
    AttributeWrites(replica_set, changes, buffer_writes).plan()
    _take_all(replica_set.steps)
    for replica, own in zip(replica_set.active, changes, strict=True):
        replica.accept(own)


def _take_all(steps: Sequence[Callable[[], object]]) -> None:
    """Ctrl-C waits until the source is whole again."""
    taken = 0
    try:
        for step in steps:
            step()
            taken += 1
    except KeyboardInterrupt:
        _take_all(steps[taken:])
        raise


def _after_this_backward(reference: Callable[[], ReplicaSet | None]) -> None:
    replica_set = reference()
    backward = _torch.current_backward()
    if replica_set is not None and backward >= 0 and replica_set.awaited_backward != backward:
        replica_set.awaited_backward = backward
        _torch.after_backward(functools.partial(_write_back_after_backward, replica_set))


def _write_back_after_backward(replica_set: ReplicaSet) -> None:
    """For what tensor hooks have set, as Grad-CAM's do. The rules have been applied to the forward's writes already."""
    late = copy.copy(replica_set)
    late.attributes = {}
    late.buffers = {}
    late.steps = []  # the copy would add to the same list
    with late.locked():
        if not replica_set.is_cleared:
            _write(late, [replica.changes() for replica in late.active])
