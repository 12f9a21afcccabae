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
from dp_patch._common.call_log import Journal
from dp_patch._common.lock import LOCK
from dp_patch._exact.model import Model
from dp_patch._exact.weights import Habits
from dp_patch._replicas import lease as _lease
from dp_patch._replicas.lease import Lease
from dp_patch._replicas.replica import Tree
from dp_patch._replicas.replica_set import Context
from dp_patch._replicas.state import module_data
from dp_patch._replicas.state.batch import Batch
from dp_patch._replicas.state.materialize import settle
from dp_patch._replicas.tracker import Snapshot, Survey
from dp_patch._replicas.write_back import shared
from dp_patch._transport import held
from dp_patch._transport.channel import Channel
from dp_patch._transport.held import HeldGradients

_IDLE_TREES_PER_DEVICE = 4
# A training loop holds the last step's graph, and with it perhaps its replicas, until the next forward is done.
_AWAITED_LEASES = 2

live: "weakref.WeakSet[Cache]" = weakref.WeakSet()
_kept_journals: list[Journal] | None = None


@dataclass(frozen=True)
class Request:
    """What is known about a call when its replicas are made."""

    batch: Batch | None = None
    dim: int | None = None
    no_sync: bool = False
    exposed: bool = True


class Cache:
    def __init__(self, root: nn.Module) -> None:
        self.root = weakref.ref(root, functools.partial(_on_death, weakref.ref(self)))
        self.journal = Journal(type(root).__name__)
        self.channel = Channel(self.journal)
        self.members: dict[int, int] = {}  # the ids of the modules, as of the last call
        self.devices: Sequence[torch.device] = ()  # of the last call
        self.habits: Habits = {}
        self._ran_inference = False
        self._survey: Survey | None = None
        self._idle: dict[int, list[Tree]] = {}
        self._lent: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._awaited: deque[Lease] = deque()
        live.add(self)
        if _kept_journals is not None:
            _kept_journals.append(self.journal)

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
            self.journal.calls += 1
            self.journal.cache_hits += all(idle)
            trees = [own.pop() if own else Tree(snapshot.survey.outline) for own in idle]
            context = Context(snapshot, trees, devices, self.journal, request.batch)
            if self._ran_inference and not torch.is_inference_mode_enabled():
                shared.thaw_all(context)
            self._ran_inference = torch.is_inference_mode_enabled()
            transport = self.channel.open(snapshot.parameters, torch.is_grad_enabled() and not detach, request.no_sync)
            lease = Lease(context, transport, request.dim, request.exposed)
        lease.dress()
        return lease

    def note_exact_call(self, model: Model, devices: Sequence[torch.device]) -> None:
        with LOCK:
            self.members, self.devices = dict.fromkeys(model.modules, 0), devices
            self.journal.calls += 1
            self.journal.exact_calls += 1

    def await_return(self, lease: Lease) -> None:
        """From now on, ``lease`` is taken back as soon as nobody holds its replicas."""
        if lease.exposed:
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
                if lease.is_tangled:
                    self._stop_awaiting(lease)
                    if not lease.exposed:
                        self._lent.discard(lease)
                elif not lease.is_held():
                    self._take_back(lease, waited=lease is not just_used)

    def release(self, *, left_device: bool = False) -> None:
        """Deliver held gradients, settle the state onto the source, and free the replicas."""
        with LOCK:
            self.channel.held.deliver()
            self.reclaim()
            for lease in self._lent:
                if lease.runs:
                    lease.leave_replicas()
            self._forget()
            self.members = {}
            root = self.root()
            settle(root.modules() if root is not None else (), detach=left_device)

    def dissolve(self) -> None:
        """The source has died. Break the cycle from here through its attributes and back."""
        self._forget()

    def _snapshot(self, root: nn.Module) -> Snapshot:
        # A survey that is interrupted has noted changes without having looked at them, so it is not put back.
        survey, self._survey = self._survey, None
        snapshot = survey.snapshot() if survey else None
        while snapshot is None:
            survey = Survey(root, self._forget_structure)
            self._idle, self.members = {}, survey.outline.index
            snapshot = survey.snapshot()
        self._survey = survey
        return snapshot

    def _take_back(self, lease: Lease, waited: bool) -> None:
        self._lent.discard(lease)
        _lease.live.discard(lease)
        self._stop_awaiting(lease)
        for rank, (tree, reusable) in enumerate(zip(lease.context.trees, lease.strip(waited), strict=True)):
            idle = self._idle.setdefault(rank, [])
            if reusable and lease.context.snapshot.survey is self._survey and len(idle) < _IDLE_TREES_PER_DEVICE:
                idle.append(tree)

    def _stop_awaiting(self, lease: Lease) -> None:
        if lease in self._awaited:
            self._awaited.remove(lease)

    def _forget_structure(self, dead: Any = None) -> None:
        self._survey, self._idle = None, {}

    def _forget(self) -> None:
        self._forget_structure()
        while self._awaited:
            self._awaited.pop().give_up()
        self.channel.free_copies()


def _on_death(cache: "weakref.ref[Cache]", root: object) -> None:
    if (orphan := cache()) is not None:
        orphan.dissolve()


def _is_replicable(snapshot: Snapshot, home: torch.device) -> bool:
    tensors, outline = snapshot.parameters + snapshot.buffers, snapshot.survey.outline
    if any(map(_torch.is_uninitialized, set(map(type, tensors)))):
        return False
    return set(map(attrgetter("device"), tensors)) <= {home} and not (
        outline.scripted and outline.mixes_script_and_python
    )


def cache_of(root: nn.Module) -> Cache:
    """For a call that is about to start."""
    warnings.stop_postponing()
    with LOCK:
        carrier = module_data.carrier_of(root)
        if carrier.cache is None:
            carrier.cache = Cache(root)
        return carrier.cache  # type: ignore[no-any-return]


def all_caches() -> list[Cache]:
    with LOCK:
        return list(live)


def caches_around(model: nn.Module) -> list[Cache]:
    """The caches of the sources that lie inside ``model``, or that it lies inside of."""
    inside = set(map(id, model.modules()))
    roots = [(cache, cache.root()) for cache in all_caches()]
    return [
        cache
        for cache, root in roots
        if root is not None
        and (id(root) in inside or (id(model) in cache.members and any(m is model for m in root.modules())))
    ]


def release_all() -> None:
    with LOCK:
        held.deliver_all()
        for cache in list(live):
            cache.release()
            cache.channel.held = HeldGradients()  # graphs from before must not hold anything any more
        settle(list(module_data.with_stored.values()))  # also those that have left their tree


def keep_journals() -> list[Journal]:
    """A list to which the journal of every source is added from now on, so that it outlives the source."""
    global _kept_journals
    if _kept_journals is None:
        _kept_journals = [cache.journal for cache in all_caches()]
    return _kept_journals
