"""The replicas that are kept for one source between calls. It hangs on the source, and dies with it."""

import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import nn

from dp_patch import _record, _torch
from dp_patch._common import options, warnings
from dp_patch._common.lock import LOCK
from dp_patch._common.placement import Placement, check_devices
from dp_patch._patching import without_our_wrapper
from dp_patch._replicas.replica import Replica
from dp_patch._replicas.replica_set import ReplicaSet
from dp_patch._replicas.state import module_data
from dp_patch._replicas.state.batch import Batch
from dp_patch._replicas.state.materialize import materialize
from dp_patch._replicas.tracker import Snapshot, SourceTracker
from dp_patch._replicas.write_back import drop_writes, shared
from dp_patch._transport import held

_IDLE_REPLICAS_PER_DEVICE = 4
# A training loop holds the last step's graph, and with it perhaps its replicas, until the next forward is done.
_AWAITED_SETS = 2

_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


class Pool:
    """The idle replicas of one source."""

    def __init__(self, source: nn.Module, record: _record.Record) -> None:
        self.source = weakref.ref(source, functools.partial(_on_death, weakref.ref(self)))
        self.record = record
        self.last_batch: deque[Batch] = deque(maxlen=1)  # of the last call that was written back
        self._ran_inference = False
        self._tracker: SourceTracker | None = None
        self._idle: dict[int, list[Replica]] = {}
        self._borrowed: weakref.WeakSet[ReplicaSet] = weakref.WeakSet()
        self._awaited: deque[ReplicaSet] = deque()
        _pools.add(self)

    @contextlib.contextmanager
    def borrow(self, source: nn.Module, batch: Batch, placement: Placement) -> Iterator[ReplicaSet]:
        """An empty replica for each shard. They return after the block, or else when the last holder lets go."""
        devices = list(placement.devices[: batch.replicas])
        replica_set = self.take(source, devices, batch, torch.is_grad_enabled(), placement.no_sync)
        if replica_set is None:
            _refuse_as_stock(source, devices)
        try:
            yield replica_set
        except BaseException as error:
            self.record.channel.explain_failure(error)
            if not (replica_set.is_ready and replica_set.is_reusable):
                replica_set.abandon()
            else:
                drop_writes(replica_set)
            raise
        finally:
            self.await_return(replica_set)
            self.give_back(just_used=replica_set)
        release_if_disabled()

    def take(
        self, source: nn.Module, devices: list[torch.device], batch: Batch | None, with_grad: bool, no_sync: bool
    ) -> ReplicaSet | None:
        """None for a module that cannot be replicated as it stands."""
        with warnings.Postponed(), self.record.lock:
            if self._borrowed:
                self.give_back()
            snapshot = self._snapshot(source)
            if not _is_replicable(snapshot, devices[0]):
                return None
            self.record.note_call(snapshot.tracker.module_layout.index, devices, is_exact=False)
            idle = [self._idle.get(rank) for rank in range(len(devices))]
            self.record.log.cache_hits += all(idle)
            replicas = [own.pop() if own else Replica(snapshot.tracker.module_layout) for own in idle]
            if self._ran_inference and not torch.is_inference_mode_enabled():
                shared.clone_inference_tensors_in(snapshot.tracker.shared.values())
            self._ran_inference = torch.is_inference_mode_enabled()
            transport = self.record.channel.open(snapshot.parameters, devices, with_grad, no_sync)
            return ReplicaSet(
                snapshot, replicas, devices, self.record.log, transport, batch, self.last_batch, self.record.lock
            )

    def await_return(self, replica_set: ReplicaSet) -> None:
        """From now on, :meth:`give_back` takes these replicas as soon as nobody holds them."""
        with self.record.lock:
            self._borrowed.add(replica_set)
            self._awaited.append(replica_set)
            if len(self._awaited) > _AWAITED_SETS:
                _give_up(self._awaited.popleft())

    def give_back(self, just_used: ReplicaSet | None = None) -> None:
        """Empty the replicas that nobody holds any more, and keep them for later calls."""
        with self.record.lock:
            for replica_set in list(self._borrowed):
                if replica_set not in self._borrowed:  # a finalizer has got here first
                    continue
                if not replica_set.is_reusable:
                    self._stop_awaiting(replica_set)
                    if not replica_set.held_by_user:
                        self._borrowed.discard(replica_set)
                elif not any(map(Replica.is_held, replica_set.replicas)):
                    self._clear(replica_set, may_have_changed=replica_set is not just_used)

    def release(self) -> None:
        """Free the replicas."""
        with self.record.lock:
            self.give_back()
            for replica_set in self._borrowed:
                if replica_set.runs:
                    replica_set.tie_to_replicas(False)
            self.forget()

    def forget(self) -> None:
        self._forget_structure()
        while self._awaited:
            _give_up(self._awaited.pop())

    def _snapshot(self, source: nn.Module) -> Snapshot:
        # A tracker that is interrupted has noted changes without having looked at them, so it is not put back.
        tracker, self._tracker = self._tracker, None
        snapshot = tracker.snapshot() if tracker else None
        while snapshot is None:
            tracker = SourceTracker(source, self._forget_structure)
            self._idle = {}
            snapshot = tracker.snapshot()
        self._tracker = tracker
        return snapshot

    def _clear(self, replica_set: ReplicaSet, may_have_changed: bool) -> None:
        self._borrowed.discard(replica_set)
        self._stop_awaiting(replica_set)
        for replica in replica_set.replicas if may_have_changed else ():
            replica.changes()  # made by their holder, or during backward
        replica_set.tie_to_replicas(False)
        replica_set.is_cleared = True
        replica_set.attributes.clear()  # they refer to the replicas, and would be counted in the next call
        for rank, replica in enumerate(replica_set.replicas if replica_set.is_reusable else ()):
            idle = self._idle.setdefault(rank, [])
            is_current = replica_set.snapshot.tracker is self._tracker
            if replica.clear() and is_current and len(idle) < _IDLE_REPLICAS_PER_DEVICE:
                idle.append(replica)

    def _stop_awaiting(self, replica_set: ReplicaSet) -> None:
        if replica_set in self._awaited:
            self._awaited.remove(replica_set)

    def _forget_structure(self, dead: Any = None) -> None:
        self._tracker, self._idle = None, {}


def _give_up(replica_set: ReplicaSet) -> None:
    """We stop waiting for these replicas.

    If a graph calls into a replica that stores a tensor of that graph, neither is ever freed: the garbage collector
    cannot see through autograd. Once backward has run, the replica can do without the history.
    """
    if replica_set.runs and not replica_set.is_wanted and replica_set.transport.route.was_taken:
        for replica in replica_set.replicas:
            replica.drop_histories()
        replica_set.tie_to_replicas(False)


def _on_death(pool: "weakref.ref[Pool]", source: object) -> None:
    """Break the cycle from the pool through the source's attributes and back."""
    if (orphan := pool()) is not None:
        orphan.forget()
        orphan.record.channel.free_copies()


def _refuse_as_stock(source: nn.Module, devices: list[torch.device]) -> NoReturn:
    check_devices(_torch.weights_of(source), devices[0])
    without_our_wrapper(_torch.parallel_module("replicate").replicate)(source, devices, not torch.is_grad_enabled())
    raise RuntimeError(f"{type(source).__name__} cannot be replicated. Call it once before you wrap it.")


def _is_replicable(snapshot: Snapshot, device_0: torch.device) -> bool:
    tensors, module_layout = snapshot.parameters + snapshot.buffers, snapshot.tracker.module_layout
    if any(map(_torch.is_uninitialized, set(map(type, tensors)))):
        return False
    return set(map(attrgetter("device"), tensors)) <= {device_0} and not (
        module_layout.scripted and module_layout.mixes_script_and_python
    )


def pool_of(source: nn.Module) -> Pool:
    """For a call that is about to start."""
    record = _record.record_of(source)
    with LOCK:
        holder = module_data.holder_of(source)
        if holder.pool is None:
            holder.pool = Pool(source, record)
        return holder.pool  # type: ignore[no-any-return]


def find_pool(record: _record.Record) -> Pool | None:
    with LOCK:
        return next((pool for pool in _pools if pool.record is record), None)


def release(record: _record.Record, *, left_device: bool = False) -> None:
    """Deliver a model's held gradients, leave plain values on it, and free all that the devices keep of it."""
    with record.lock:
        record.release()
        if pool := find_pool(record):
            pool.release()
        source = record.source()
        materialize(_torch.modules_of(source) if source is not None else (), detach=left_device)


def release_with(records: list[_record.Record], modules: Iterable[nn.Module]) -> None:
    """Release these models. Also leave plain values on those modules that are in none of them, and so have no lock."""
    others = {id(module): module for module in modules}
    for record in records:
        release(record)
        if (source := record.source()) is not None:
            for key in _torch.modules_by_id(source):
                others.pop(key, None)
    materialize(others.values())


def release_all() -> None:
    records = _record.all_records()
    for record in records:
        with record.lock:
            record.channel.held = held.HeldGradients()  # graphs from before must not hold anything any more
    held.deliver_all()
    release_with(records, module_data.modules_with_stored())


def release_if_disabled() -> None:
    """After a call, during which another thread may have called ``disable()``."""
    if options.current is None:
        with warnings.Postponed():
            release_all()
