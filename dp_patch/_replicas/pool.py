"""The replicas that are kept for one source between calls. It hangs on the source, and dies with it.

Note [The life of a replica]
State lives on the source. A replica is a set of module objects that is filled for one call, and emptied after it.
So a replica that sat out a call has nothing to catch up on, and a failed call leaves nothing to roll back. Even the
values that each device "keeps" lie on the source between calls, in a ``StoredValue`` behind the merged one.

A module's *position* is its number in ``modules()``, a weight's *place* its number among the distinct parameters or
buffers, and a replica's *rank* its number in ``device_ids``. A *key* is a position and a name.

1. *Idle.* It lies in ``Pool._idle``. Its tables are empty, and it holds no tensor, so it can serve any device. Its
   dicts still show the source's plain attributes, so that an unchanged module costs nothing in the next call.
2. *Borrowed.* :meth:`Pool.take` has the tracker read the source, and puts a replica for each shard into a
   ``ReplicaSet``. If the model has other modules by now, the tracker and all idle replicas are replaced.
3. *Filled*, by ``mirror_source``, ``bind_weights`` and ``copy_attributes``. An error here abandons the set.
4. *Ready.* ``record_baseline`` notes what each dict and table holds, and how many references each has.
5. *Run.* No lock is held. Whatever then differs from the baseline is a write. ``write_back`` makes it on the source,
   and moves the baseline on. After an error, ``drop_writes`` puts the baseline back instead. A hand-written loop may
   repeat this step, and a tensor hook repeats the write-back after its backward.
6. *Awaited.* The call is over, but a checkpoint's graph, the caller or another thread may still hold the replica.
   Only its counts of references show that. It is never changed while they differ from those of step 4.
   :meth:`Pool.give_back` looks at the end of this call, and at the start and the end of later ones.
7. *Returned*, once nobody holds any replica of the set: it is emptied, and is idle again.

A replica is *abandoned* (``Replica.is_reusable`` is false) when the counts cannot be trusted: after Ctrl-C, or when a
forward has added or removed a reference to one of its modules. It is then left to the garbage collector, as in stock.
"""

import contextlib
import functools
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NoReturn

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
from dp_patch._replicas.state.inference import clone_inference_tensors
from dp_patch._replicas.state.materialize import materialize
from dp_patch._replicas.tracker import SourceState, SourceTracker
from dp_patch._replicas.write_back import drop_writes
from dp_patch._transport import held

_IDLE_REPLICAS_PER_DEVICE = 4
# A training loop holds the last step's graph, and with it perhaps its replicas, until the next forward is done.
_AWAITED_SETS = 2


class Pool:
    """The idle replicas of one source, by their place in ``device_ids``, and the sets that have not returned yet."""

    def __init__(self, source: nn.Module, record: _record.Record) -> None:
        self.source = weakref.ref(source, functools.partial(_on_death, weakref.ref(self)))
        self.record = record
        self.last_batch: deque[Batch] = deque(maxlen=1)  # of the last call that was written back
        self._ran_inference = False
        self._tracker: SourceTracker | None = None
        self._idle: defaultdict[int, list[Replica]] = defaultdict(list)
        self._borrowed: weakref.WeakSet[ReplicaSet] = weakref.WeakSet()
        self._awaited: list[ReplicaSet] = []  # the newest of those, which we keep alive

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
            drop_writes(replica_set, error)
            raise
        finally:
            self.await_return(replica_set)
            self.give_back(just_used=replica_set)
        release_if_disabled()

    def take(
        self, source: nn.Module, devices: list[torch.device], batch: Batch, with_grad: bool, no_sync: bool
    ) -> ReplicaSet | None:
        """None for a module that cannot be replicated as it stands."""
        record = self.record
        with warnings.Postponed(), record.lock:
            if self._borrowed:
                self.give_back()
            state = self._read(source)
            if not _is_replicable(state, devices[0]):
                return None
            record.note_call(state.tracker.layout.index, devices, is_exact=False)
            idle = [self._idle[rank] for rank in range(len(devices))]
            record.log.cache_hits += all(idle)
            replicas = [own.pop() if own else Replica(state.tracker.layout) for own in idle]
            if self._ran_inference and not torch.is_inference_mode_enabled():
                # The last calls may have cached tensors in the objects that replicas share.
                for shared in {id(value): value for value in state.tracker.shared.values()}.values():
                    if not callable(shared):
                        clone_inference_tensors(shared, only_newest=True)
            self._ran_inference = torch.is_inference_mode_enabled()
            transport = record.channel.open(state.parameters, devices, with_grad, no_sync)
            return ReplicaSet(record, state, replicas, devices, transport, batch, self.last_batch)

    def await_return(self, replica_set: ReplicaSet) -> None:
        """From now on, :meth:`give_back` takes these replicas as soon as nobody holds them."""
        with self.record.lock:
            self._borrowed.add(replica_set)
            self._awaited.append(replica_set)
            if len(self._awaited) > _AWAITED_SETS:
                _give_up(self._awaited.pop(0))

    def give_back(self, just_used: ReplicaSet | None = None) -> None:
        """Empty the replicas that nobody holds any more, and keep them for later calls."""
        with self.record.lock:
            for replica_set in list(self._borrowed):
                if replica_set not in self._borrowed:  # a finalizer has got here first
                    continue
                is_reusable = replica_set.is_reusable
                if is_reusable and any(map(Replica.is_held, replica_set.replicas)):
                    continue
                if replica_set in self._awaited:
                    self._awaited.remove(replica_set)
                if is_reusable or not replica_set.held_by_user:  # otherwise `release` still has to untie it
                    self._borrowed.discard(replica_set)
                if is_reusable:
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

    def _read(self, source: nn.Module) -> SourceState:
        # A tracker that is interrupted has noted changes without having looked at them, so it is not put back.
        tracker = self._tracker
        self._tracker = None
        while tracker is None or (state := tracker.read_source()) is None:
            tracker = SourceTracker(source, self._forget_structure)
            self._idle.clear()
        self._tracker = tracker
        return state

    def _clear(self, replica_set: ReplicaSet, may_have_changed: bool) -> None:
        if may_have_changed:  # by their holder, or during backward. Looking marks the dicts that must be emptied.
            for replica in replica_set.replicas:
                replica.changes()
        replica_set.tie_to_replicas(False)
        replica_set.is_cleared = True
        replica_set.attributes.clear()  # they refer to the replicas, and would be counted in the next call
        if replica_set.is_reusable:
            for rank, replica in enumerate(replica_set.replicas):
                idle = self._idle[rank]
                if replica.clear() and replica_set.tracker is self._tracker and len(idle) < _IDLE_REPLICAS_PER_DEVICE:
                    idle.append(replica)

    def _forget_structure(self, dead: object = None) -> None:
        self._tracker = None
        self._idle.clear()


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


def _is_replicable(state: SourceState, device_0: torch.device) -> bool:
    tensors = state.tensors
    if state.tracker.layout.mixes_script_and_python or any(map(_torch.is_uninitialized, set(map(type, tensors)))):
        return False
    return set(map(attrgetter("device"), tensors)) <= {device_0}


def pool_of(source: nn.Module) -> Pool:
    """For a call that is about to start."""
    record = _record.record_of(source)
    with LOCK:
        data = module_data.own_data(source)
        if data.pool is None:
            data.pool = Pool(source, record)
        return data.pool  # type: ignore[no-any-return]


def find_pool(record: _record.Record) -> Pool | None:
    pool = getattr(getattr(record.source(), _torch.NON_PERSISTENT, None), "pool", None)
    return pool if pool and pool.record is record else None  # a shallow copy shares it until its first call on replicas


def release(record: _record.Record, *, left_device: bool = False) -> None:
    """Deliver a model's held gradients, leave plain values on it, and free all that the devices keep of it."""
    with record.lock:
        record.release()
        if pool := find_pool(record):
            pool.release()
        if (source := record.source()) is not None:
            materialize(_torch.modules_of(source), detach=left_device)


def release_with(records: list[_record.Record], modules: Iterable[nn.Module]) -> None:
    """Release these models. Also leave plain values on those modules that are in none of them, and so have no lock."""
    released: set[int] = set()
    for record in records:
        release(record)
        if (source := record.source()) is not None:
            released.update(_torch.modules_by_id(source))
    materialize(module for module in modules if id(module) not in released)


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
