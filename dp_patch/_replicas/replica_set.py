"""The replicas of one call, with what its verbs have in common. See Note [The life of a replica] in ``pool``."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from dp_patch._common.values import is_tensor
from dp_patch._common.warnings import Postponed
from dp_patch._record import Record
from dp_patch._replicas.replica import Replica
from dp_patch._replicas.state.batch import Batch
from dp_patch._replicas.state.edits import EditDetector
from dp_patch._replicas.state.rules import Rule
from dp_patch._replicas.state.stored import StoredTensor, StoredValue
from dp_patch._replicas.tables import Key, TableWatch
from dp_patch._replicas.tracker import SourceState
from dp_patch._transport.channel import Transport


@dataclass
class SentValue:
    """What each replica got for one attribute or buffer.

    Attributes:
        source: the source's value, merged if the replicas got it afresh.
        refers: the values must be translated, to point at their replicas.
        becomes_own: the replicas keep these values, as if they had written them.
        stored: the replicas went on from these values of their own.
        tensors: what the tensors that they were given stand for, by the id of device 0's.
        moved: for tensors that were only moved. Writes to those are lost.
        copies: for mutable objects that were only translated. Writes to those are lost too.
        own_detectors: for ``values``, where we must know whether the forward has edited them.
    """

    rule: Rule
    source: Any
    values: list[Any]
    refers: bool = False
    becomes_own: bool = False
    depends_on_batch: bool = False
    stored: StoredValue | None = None
    tensors: dict[int, StoredTensor] = field(default_factory=dict)
    moved: EditDetector | None = None
    moved_bytes: int = 0
    copies: list[EditDetector] = field(default_factory=list)
    own_detectors: list[EditDetector] = field(default_factory=list)

    def were_own_values_edited(self) -> bool:
        return any(map(EditDetector.changed, self.own_detectors))

    def forget_call(self) -> None:
        self.source = self.moved = self.stored = None
        self.values = []
        self.tensors = {}
        self.own_detectors = []


class ReplicaSet:
    """One call: the source as it was, the replicas, and what they were given.

    Attributes:
        first: device 0's replica.
        batch: of the forward that runs or comes next. It has no replicas until a hand-written loop has shown it.
        last_batch: the pool's.
        sources: the source's modules, inside :meth:`locked` only, so that held replicas do not keep them alive.
        steps: the writes to the source that are planned, and not yet made.
        adopted: the ids of the new modules and parameters among those.
        rehooked: the source's handles for the gradient hooks among those, by the ids of device 0's.
    """

    def __init__(
        self,
        record: Record,
        snapshot: SourceState,
        replicas: list[Replica],
        devices: list[torch.device],
        transport: Transport,
        batch: Batch,
        last_batch: deque[Batch],
    ) -> None:
        self.log = record.log
        self.lock = record.lock
        self.snapshot = snapshot
        self.tracker = snapshot.tracker
        self.module_layout = snapshot.tracker.layout
        self.rule = snapshot.tracker.rule
        self.site = snapshot.tracker.site
        self.replicas = replicas
        self.first = replicas[0]
        self.devices = devices
        self.transport = transport
        self.batch = batch
        self.last_batch = last_batch
        self.sources: list[Any]
        self._forget_plan()

        # Where it is in its life.
        self.is_ready = False  # the baseline is recorded
        self.runs = 0  # the forwards that were written back. A hand-written loop may run it again and again.
        self.held_by_user = False  # `replicate` has handed it out
        self.is_wanted = False  # the caller still has the list that it got
        self.is_cleared = False
        self.awaited_backward = -1  # after which its tensor hooks' writes are fetched

        # What the replicas were given.
        self.attributes: dict[Key, SentValue] = {}
        self.buffers: dict[Key, SentValue] = {}  # those with a rule or a batch axis
        self.source_buffers = dict(snapshot.buffer_layout.entries(snapshot.buffers))
        self.frozen: list[int] = []  # places among the parameters
        self.aliased: set[int] = set()  # the ids of the source's tensors to which an attribute refers
        # What a subclass has set on each replica before the forward, with the value that it replaced.
        self.presets: list[dict[Key, Any]] = [{} for _ in replicas]
        # Where a judged call has shown that what the forward writes has the batch, so that nothing is guessed.
        self.known_axes: dict[Key, dict[Any, int | None]] = {}

        # The baseline of the tensors, which `write_back.record_tensors` fills in.
        self.parameter_versions: list[list[int]] = []
        self.buffer_versions: list[list[int]] = []
        self.buffer_extents: list[Any] = []  # on device 0, like the next two
        self.tensor_attributes = TableWatch()
        self.non_persistent: dict[int, set[str]] = {}
        self.shared_before: dict[int, dict[Any, torch.Tensor]] = {}  # the tensors in new shared dicts, by their ids

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """For work on the source. Warnings wait until it is done."""
        with Postponed(), self.lock:
            try:
                self.sources = self.module_layout.modules()
                yield
            finally:
                self._forget_plan()

    def _forget_plan(self) -> None:
        self.sources = []
        self.steps: list[Callable[[], object]] = []
        self.adopted: set[int] = set()
        self.rehooked: dict[int, RemovableHandle] = {}

    @property
    def active(self) -> list[Replica]:
        """The replicas that have a shard. A hand-written loop may leave out the last ones."""
        return self.replicas[: self.batch.replicas]

    @property
    def is_reusable(self) -> bool:
        return all(replica.is_reusable for replica in self.replicas)

    def abandon(self) -> None:
        """The replicas are in an unknown state, and may still be running. They are never used again."""
        for replica in self.replicas:
            replica.is_reusable = False

    def tie_to_replicas(self, is_tied: bool) -> None:
        """Whoever holds the replicas may run them at any time, so they keep us alive."""
        for replica in self.replicas:
            replica.dicts[0].replica_set = self if is_tied else None  # type: ignore[attr-defined]

    def source_of(self, replica: Replica, value: Any) -> Any:
        """The source's member for one of this replica's. Any other value is returned as it is."""
        if id(value) in replica.index:
            return self.sources[replica.index[id(value)]]
        if not is_tensor(value):
            return value
        if replica.source_tensors is None:
            replica.source_tensors = dict(zip(map(id, replica.tensors), self.snapshot.tensors, strict=True))
        return replica.source_tensors.get(id(value), value)

    def plan(self, write: Callable[..., object], *args: Any) -> None:
        """Have ``write(*args)`` called once all writes are planned, so that an error leaves the source as it was."""
        self.steps.append(functools.partial(write, *args))

    def is_noted(self, key: Key) -> bool:
        return (self.module_layout.paths[key[0]], key[1]) in self.log.rows

    def note(self, key: Key, reason: str, label: str = "") -> None:
        """What ``explain`` says about this name. By default, the ``label`` is that of its rule."""
        self.log.rows[self.module_layout.paths[key[0]], key[1]] = label or self.rule(key).label, reason


def mirror_source(replica_set: ReplicaSet) -> None:
    """Give each replica the source's attributes, hooks and children, as they are when the call starts."""
    with replica_set.locked():
        for replica in replica_set.replicas:
            replica.mirror(replica_set.snapshot, replica_set.sources)
