"""One set of replicas, from being dressed for a call until nobody holds it any more."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from dp_patch import _torch
from dp_patch._common import warnings
from dp_patch._common.lock import LOCK
from dp_patch._common.values import MISSING
from dp_patch._replicas import bind_weights
from dp_patch._replicas.copy_attributes.sender import AttributeSender
from dp_patch._replicas.replica import Changes, ReplicaDict
from dp_patch._replicas.replica_set import BackTranslator, ReplicaSet, Step
from dp_patch._replicas.run import diagnosis
from dp_patch._replicas.running import RunningReplica
from dp_patch._replicas.state.batch import Batch
from dp_patch._replicas.write_back import buffers, handles, shared
from dp_patch._replicas.write_back import structure as adoption
from dp_patch._replicas.write_back.attributes import AttributeWrites
from dp_patch._transport.channel import Transport


class Lease:
    """The steps of a call, in order: ``dress``, ``begin``, then ``commit`` or ``roll_back``, and at last ``clear``.

    Attributes:
        held_by_user: other code can get at the replicas outside their forward, so they must be checked for its writes.
        runs: how many forwards were committed. Hand-written loops may run the same replicas again and again.
    """

    def __init__(self, replica_set: ReplicaSet, transport: Transport, dim: int | None, held_by_user: bool) -> None:
        self.replica_set, self.transport, self.dim, self.held_by_user = replica_set, transport, dim, held_by_user
        self.runs = 0
        self.awaited_backward, self.is_cleared = -1, False
        self._last_batch: Batch | None = None
        self.list_dropped = False  # the caller has let go of the list that `replicate` returned
        self._shared_before: dict[Any, Any] = {}
        replica_set.presets = [{} for _ in replica_set.replicas]

    def dress(self) -> None:
        """Refresh the trees from the source, bind the weights, and hand out what cannot be shared."""
        replica_set = self.replica_set
        with warnings.Postponed(), _torch.outside_inference_mode(grad=self.transport.differentiable):
            with LOCK, replica_set:
                for replica in replica_set.replicas:
                    replica.refresh(replica_set.snapshot, replica_set.sources)
                bind_weights.bind(replica_set, self.transport)
                AttributeSender(replica_set).send_all()
            for replica in replica_set.replicas:
                replica.record_baseline()
            self._record()

    def live_with_replicas(self) -> None:
        """Whoever holds the replicas may run them at any time, so they keep us alive."""
        for replica in self.replica_set.replicas:
            if type(replica.dicts[0]) is ReplicaDict:
                replica.dicts[0].lease = self

    def begin(self, batch: Batch) -> list[RunningReplica]:
        replica_set = self.replica_set
        if self.held_by_user:
            self._set_aside_presets()
            again, other_batch = self.runs > 0, self.runs == 0 and batch != replica_set.batch
            replica_set.batch = batch
            if again or other_batch:
                self._give_again(reductions=again)
        self._shared_before = shared.before_first_call(replica_set)
        sources, tables = replica_set.module_layout.modules(), replica_set.snapshot.tracker.hook_tables()
        pairs = zip(replica_set.replicas[: batch.replicas], replica_set.devices, strict=False)
        return [
            RunningReplica(rank, device, batch, replica, sources, tables)
            for rank, (replica, device) in enumerate(pairs)
        ]

    def commit(self, replicas: Sequence[RunningReplica], threads: set[int]) -> None:
        """Write back what the replicas did. If that cannot be done, nothing is."""
        replica_set, batch = self.replica_set, replicas[0].batch
        changes = [replica.replica.changes() for replica in replicas]
        with warnings.Postponed(), LOCK, replica_set:
            bind_weights.refreeze(replica_set)
            translators = [BackTranslator(replica_set, replica.replica) for replica in replicas]
            try:
                structure = adoption.StructureWrites(replica_set, translators[0], changes)
                buffer_writes = buffers.BufferWrites(replica_set, batch, translators, changes)
                steps = [*structure.plan(), *buffer_writes.plan()]
                steps += AttributeWrites(replica_set, batch, translators, structure, buffer_writes).plan(changes)
            except BaseException:
                self._undo(changes)
                raise
            _take_all(steps)
            handles.watch_tensor_hooks(replicas, functools.partial(_after_this_backward, weakref.ref(self)))
            handles.redirect_to_source(replicas, structure.rehooked)
            shared.after_first_call(replica_set, batch, self._shared_before, threads)
            replica_set.log.last_batch = self._last_batch = batch
            self._finish(changes)

    def commit_after_backward(self) -> None:
        """Write back the attributes that were set during a backward, as Grad-CAM's tensor hooks do."""
        with warnings.Postponed(), LOCK:
            self.awaited_backward = -1
            if (batch := self._last_batch) is None or self.is_cleared:
                return
            # The rules have been applied to the forward's writes already.
            replica_set = dataclasses.replace(self.replica_set, attributes={}, buffers={})
            replicas = replica_set.replicas[: batch.replicas]
            changes = [replica.changes() for replica in replicas]
            with replica_set:
                translators = [BackTranslator(replica_set, replica) for replica in replicas]
                structure = adoption.StructureWrites(replica_set, translators[0], changes)
                buffer_writes = buffers.BufferWrites(replica_set, batch, translators, changes)
                attribute_writes = AttributeWrites(replica_set, batch, translators, structure, buffer_writes)
                _take_all([*buffer_writes.plan(), *attribute_writes.plan(changes)])
            for replica, own in zip(replicas, changes, strict=True):
                replica.accept(own)

    def roll_back(self, error: BaseException, names_in_code: frozenset[str]) -> None:
        """Drop what the replicas wrote, and tell the user if an attribute is the likely cause."""
        replica_set = self.replica_set
        with LOCK, replica_set:
            bind_weights.refreeze(replica_set)
            diagnosis.annotate(error, replica_set, names_in_code)
            replica_set.snapshot.tracker.look_at_everything_again()
        self._undo([replica.changes() for replica in replica_set.replicas])

    def abandon(self) -> None:
        """The replicas are in an unknown state, and may still be running. They are never used again."""
        for replica in self.replica_set.replicas:
            replica.is_reusable = False

    @property
    def is_spoilt(self) -> bool:
        return not all(replica.is_reusable for replica in self.replica_set.replicas)

    def is_held(self) -> bool:
        return any(replica.is_held() for replica in self.replica_set.replicas)

    def clear(self, waited: bool) -> list[bool]:
        """Empty the trees, which nobody holds. Returns for each whether it can be used again."""
        if waited or self.held_by_user:
            for replica in self.replica_set.replicas:
                replica.changes()  # made by their holder, or during backward
        self.leave_replicas()
        self.is_cleared = True
        self.replica_set.attributes.clear()  # they refer to the replicas, and would be counted in the next call
        return [not self.is_spoilt and replica.clear() for replica in self.replica_set.replicas]

    def give_up(self) -> None:
        """We stop waiting for these replicas.

        If a graph calls into a replica that stores a tensor of that graph, neither is ever freed: the garbage
        collector cannot see through autograd. Once backward has run, the replica can do without the history.
        """
        if self.runs and self.list_dropped and self.transport.route.was_taken:
            for replica in self.replica_set.replicas:
                replica.drop_histories()
            self.leave_replicas()

    def leave_replicas(self) -> None:
        for replica in self.replica_set.replicas:
            if type(replica.dicts[0]) is ReplicaDict:
                replica.dicts[0].lease = None

    def rank_of(self, module: object) -> int | None:
        return next(
            (rank for rank, replica in enumerate(self.replica_set.replicas) if id(module) in replica.index), None
        )

    def _record(self) -> None:
        buffers.record(self.replica_set)
        adoption.record(self.replica_set)

    def _set_aside_presets(self) -> None:
        """What was set on the replicas since they were made or last ran is not the forward's doing."""
        for replica, presets in zip(self.replica_set.replicas, self.replica_set.presets, strict=True):
            changes = replica.changes()
            for position, names in changes.attributes.items():
                for name in names:
                    presets.setdefault((position, name), replica.baseline[position].get(name, MISSING))
            replica.accept(changes)
        self._record()

    def _give_again(self, reductions: bool) -> None:
        replica_set = self.replica_set
        if any(
            sent.rule.reduce or sent.depends_on_batch
            for sent in (*replica_set.attributes.values(), *replica_set.buffers.values())
        ):
            with LOCK, replica_set, _torch.outside_inference_mode(grad=torch.is_grad_enabled()):
                AttributeSender(replica_set).send_again(
                    lambda sent: bool(sent.rule.reduce) if reductions else sent.depends_on_batch
                )
            for replica in replica_set.replicas:
                replica.accept(replica.changes())
            self._record()

    def _finish(self, changes: Sequence[Changes]) -> None:
        """Let go of the values from before the call. Through their graphs they could hold every earlier call's."""
        replica_set = self.replica_set
        self.runs += 1
        self._shared_before = {}
        for replica, own in zip(replica_set.replicas, changes, strict=False):
            replica.accept(own)
        for table in (replica_set.attributes, replica_set.buffers):
            for sent in table.values():
                sent.forget_call()

    def _undo(self, changes: Sequence[Changes]) -> None:
        for replica, own in zip(self.replica_set.replicas, changes, strict=False):
            replica.undo(own)


def _after_this_backward(reference: Callable[[], Lease | None]) -> None:
    lease, backward = reference(), _torch.current_backward()
    if lease is not None and backward >= 0 and lease.awaited_backward != backward:
        lease.awaited_backward = backward
        _torch.after_backward(lease.commit_after_backward)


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


live: "weakref.WeakSet[Lease]" = weakref.WeakSet()


def find(modules: Sequence[nn.Module]) -> list[tuple[Lease, list[int]]]:
    """The leases to which these modules, or the owners of these methods, belong, each with their positions."""
    owners = [
        getattr(module, "__self__", module) if not isinstance(module, nn.Module) else module for module in modules
    ]
    with LOCK:
        leases = list(live)
    found = []
    for lease in leases:
        ranks = {position: rank for position, owner in enumerate(owners) if (rank := lease.rank_of(owner)) is not None}
        if sorted(ranks.values()) == list(range(len(ranks))) and ranks:
            found.append((lease, sorted(ranks, key=ranks.__getitem__)))
        elif ranks:
            site = lease.replica_set.module_layout.site(0, "forward")
            problem = f"runs on replicas {list(ranks.values())} of one set, so what it writes is dropped, as in stock"
            warnings.warn_once(site, problem, "Pass parallel_apply the first replicas of a set, each once.")
    return found
