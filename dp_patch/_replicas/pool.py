"""Everything that is kept for one source between calls. It hangs on the source, and dies with it."""

import functools
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from dp_patch import _torch
from dp_patch._common import warnings
from dp_patch._common.call_log import CallLog
from dp_patch._common.lock import LOCK
from dp_patch._exact.model import Model
from dp_patch._exact.weights import UsedWeights
from dp_patch._replicas import lease as _lease
from dp_patch._replicas.lease import Lease
from dp_patch._replicas.replica import Replica
from dp_patch._replicas.replica_set import ReplicaSet
from dp_patch._replicas.state import module_data
from dp_patch._replicas.state.batch import Batch
from dp_patch._replicas.state.materialize import materialize
from dp_patch._replicas.tracker import Snapshot, SourceTracker
from dp_patch._replicas.write_back import shared
from dp_patch._transport import held
from dp_patch._transport.channel import Channel
from dp_patch._transport.held import HeldGradients

_IDLE_REPLICAS_PER_DEVICE = 4
# A training loop holds the last step's graph, and with it perhaps its replicas, until the next forward is done.
_AWAITED_LEASES = 2

live: "weakref.WeakSet[Pool]" = weakref.WeakSet()
_kept_logs: list[CallLog] | None = None


@dataclass(frozen=True)
class Request:
    """What is known about a call when its replicas are made."""

    batch: Batch | None = None
    dim: int | None = None
    no_sync: bool = False
    held_by_user: bool = True


class Pool:
    def __init__(self, root: nn.Module) -> None:
        self.root = weakref.ref(root, functools.partial(_on_death, weakref.ref(self)))
        self.log = CallLog(type(root).__name__)
        self.channel = Channel(self.log)
        self.members: dict[int, int] = {}  # the ids of the modules, as of the last call
        self.devices: Sequence[torch.device] = ()  # of the last call
        self.used_weights: UsedWeights = {}
        self._ran_inference = False
        self._tracker: SourceTracker | None = None
        self._idle: dict[int, list[Replica]] = {}
        self._lent: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._awaited: deque[Lease] = deque()
        live.add(self)
        if _kept_logs is not None:
            _kept_logs.append(self.log)

    def lend(self, root: nn.Module, devices: list[torch.device], detach: bool, request: Request) -> Lease | None:
        """Replicas that are ready to run, or None for a module that cannot be replicated as it stands."""
        with warnings.Postponed(), LOCK:
            if self._lent:
                self.reclaim()
            snapshot = self._snapshot(root)
            if not _is_replicable(snapshot, devices[0]):
                return None
            self.devices = devices
            idle = [self._idle.get(rank) for rank in range(len(devices))]
            self.log.calls += 1
            self.log.cache_hits += all(idle)
            replicas = [own.pop() if own else Replica(snapshot.tracker.module_layout) for own in idle]
            replica_set = ReplicaSet(snapshot, replicas, devices, self.log, request.batch)
            if self._ran_inference and not torch.is_inference_mode_enabled():
                shared.clone_inference_tensors_in_shared(replica_set)
            self._ran_inference = torch.is_inference_mode_enabled()
            transport = self.channel.open(snapshot.parameters, torch.is_grad_enabled() and not detach, request.no_sync)
            lease = Lease(replica_set, transport, request.dim, request.held_by_user)
        lease.dress()
        return lease

    def note_exact_call(self, model: Model, devices: Sequence[torch.device]) -> None:
        with LOCK:
            self.members, self.devices = dict.fromkeys(model.modules, 0), devices
            self.log.calls += 1
            self.log.exact_calls += 1

    def await_return(self, lease: Lease) -> None:
        """From now on, ``lease`` is taken back as soon as nobody holds its replicas."""
        if lease.held_by_user:
            lease.live_with_replicas()
        with LOCK:
            self._lent.add(lease)
            self._awaited.append(lease)
            if len(self._awaited) > _AWAITED_LEASES:
                self._awaited.popleft().give_up()
            _lease.live.add(lease)

    def reclaim(self, just_used: Lease | None = None) -> None:
        with LOCK:
            for lease in list(self._lent):
                if lease not in self._lent:  # a finalizer has got here first
                    continue
                if lease.is_spoilt:
                    self._stop_awaiting(lease)
                    if not lease.held_by_user:
                        self._lent.discard(lease)
                elif not lease.is_held():
                    self._take_back(lease, waited=lease is not just_used)

    def release(self, *, left_device: bool = False) -> None:
        """Deliver held gradients, leave plain values on the source, and free the replicas."""
        with LOCK:
            self.channel.held.deliver()
            self.reclaim()
            for lease in self._lent:
                if lease.runs:
                    lease.leave_replicas()
            self._forget()
            self.members = {}
            root = self.root()
            materialize(root.modules() if root is not None else (), detach=left_device)

    def dissolve(self) -> None:
        """The source has died. Break the cycle from here through its attributes and back."""
        self._forget()

    def _snapshot(self, root: nn.Module) -> Snapshot:
        # A tracker that is interrupted has noted changes without having looked at them, so it is not put back.
        tracker, self._tracker = self._tracker, None
        snapshot = tracker.snapshot() if tracker else None
        while snapshot is None:
            tracker = SourceTracker(root, self._forget_structure)
            self._idle, self.members = {}, tracker.module_layout.index
            snapshot = tracker.snapshot()
        self._tracker = tracker
        return snapshot

    def _take_back(self, lease: Lease, waited: bool) -> None:
        self._lent.discard(lease)
        _lease.live.discard(lease)
        self._stop_awaiting(lease)
        for rank, (replica, reusable) in enumerate(zip(lease.replica_set.replicas, lease.clear(waited), strict=True)):
            idle = self._idle.setdefault(rank, [])
            if (
                reusable
                and lease.replica_set.snapshot.tracker is self._tracker
                and len(idle) < _IDLE_REPLICAS_PER_DEVICE
            ):
                idle.append(replica)

    def _stop_awaiting(self, lease: Lease) -> None:
        if lease in self._awaited:
            self._awaited.remove(lease)

    def _forget_structure(self, dead: Any = None) -> None:
        self._tracker, self._idle = None, {}

    def _forget(self) -> None:
        self._forget_structure()
        while self._awaited:
            self._awaited.pop().give_up()
        self.channel.free_copies()


def _on_death(pool: "weakref.ref[Pool]", root: object) -> None:
    if (orphan := pool()) is not None:
        orphan.dissolve()


def _is_replicable(snapshot: Snapshot, device_0: torch.device) -> bool:
    tensors, module_layout = snapshot.parameters + snapshot.buffers, snapshot.tracker.module_layout
    if any(map(_torch.is_uninitialized, set(map(type, tensors)))):
        return False
    return set(map(attrgetter("device"), tensors)) <= {device_0} and not (
        module_layout.scripted and module_layout.mixes_script_and_python
    )


def pool_of(root: nn.Module) -> Pool:
    """For a call that is about to start."""
    warnings.stop_postponing()
    with LOCK:
        holder = module_data.holder_of(root)
        if holder.pool is None:
            holder.pool = Pool(root)
        return holder.pool  # type: ignore[no-any-return]


def all_pools() -> list[Pool]:
    with LOCK:
        return list(live)


def pools_around(model: nn.Module) -> list[Pool]:
    """The pools of the sources that lie inside ``model``, or that it lies inside of."""
    inside = set(map(id, model.modules()))
    roots = [(pool, pool.root()) for pool in all_pools()]
    return [
        pool
        for pool, root in roots
        if root is not None
        and (id(root) in inside or (id(model) in pool.members and any(m is model for m in root.modules())))
    ]


def release_all() -> None:
    with LOCK:
        held.deliver_all()
        for pool in list(live):
            pool.release()
            pool.channel.held = HeldGradients()  # graphs from before must not hold anything any more
        materialize(list(module_data.with_stored.values()))  # also those that have left their tree


def keep_logs() -> list[CallLog]:
    """A list to which the log of every source is added from now on, so that it outlives the source."""
    global _kept_logs
    if _kept_logs is None:
        _kept_logs = [pool.log for pool in all_pools()]
    return _kept_logs
