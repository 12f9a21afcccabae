"""The replicas of one call, with what its verbs have in common."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from dp_patch import _python
from dp_patch._common.call_log import CallLog
from dp_patch._common.warnings import Postponed, Site
from dp_patch._replicas.layout import ModuleLayout
from dp_patch._replicas.replica import Replica
from dp_patch._replicas.replica_dicts import ReplicaDict
from dp_patch._replicas.state.batch import Batch
from dp_patch._replicas.state.edits import EditDetector
from dp_patch._replicas.state.rules import AUTO, Rule
from dp_patch._replicas.state.stored_tensor import StoredTensor
from dp_patch._replicas.state.stored_value import StoredValue
from dp_patch._replicas.tables import TableWatch
from dp_patch._replicas.tracker import Key, Needs, Snapshot
from dp_patch._transport.channel import Transport

# A write to the source. All are planned before any is made, so that an error leaves the source as it was.
Step = Callable[[], object]


@dataclass
class SentValue:
    """What each replica got for one attribute or buffer.

    Attributes:
        source: the source's value, merged if the replicas got it afresh.
        becomes_own: the replicas keep these values, as if they had written them.
        stored: the replicas went on from these values of their own.
        tensors: what the tensors that they were given stand for, by the id of device 0's.
        moved: tensors that were only moved. Writes to those are lost.
        copies: mutable objects that were only translated. Writes to those are lost too.
    """

    rule: Rule
    source: Any
    values: list[Any]
    needs: Needs | None = None
    refers: bool = False
    is_moved: bool = False
    becomes_own: bool = False
    depends_on_batch: bool = False
    stored: StoredValue | None = None
    tensors: dict[int, StoredTensor] = field(default_factory=dict)
    moved: EditDetector | None = None
    moved_bytes: int = 0
    copies: list[EditDetector] = field(default_factory=list)
    own_detectors: list[EditDetector] = field(default_factory=list)

    def forget_call(self) -> None:
        self.source, self.values, self.tensors, self.moved, self.own_detectors = None, [], {}, None, []
        self.stored = None


@dataclass(eq=False)
class ReplicaSet:
    """One call: the source as it was, the replicas, and what they were given.

    Attributes:
        held_by_user: other code can get at the replicas outside their forward, so they must be checked for its writes.
        sources: the source's modules, inside :meth:`locked` only, so that held replicas do not keep them alive.
        runs: how many forwards were written back. Hand-written loops may run the same replicas again and again.
        is_wanted: the caller may run them again.
        aliased: the ids of source tensors that an attribute refers to.
        known_axes: where a judged call has shown that what the forward writes has the batch, so nothing is guessed.
    """

    snapshot: Snapshot
    replicas: list[Replica]
    devices: list[torch.device]
    log: CallLog
    transport: Transport
    batch: Batch | None
    last_batch: deque[Batch]  # the pool's
    lock: _python.Lock  # the record's
    held_by_user: bool = False
    is_ready: bool = False
    is_wanted: bool = False
    is_cleared: bool = False
    runs: int = 0
    awaited_backward: int = -1
    shared_before: dict[Key, Any] = field(default_factory=dict)  # the tensors in shared containers
    sources: list[Any] = field(default_factory=list)
    attributes: dict[Key, SentValue] = field(default_factory=dict)
    buffers: dict[Key, SentValue] = field(default_factory=dict)
    aliased: set[int] = field(default_factory=set)
    known_axes: dict[Key, dict[Any, int | None]] = field(default_factory=dict)
    frozen: list[int] = field(default_factory=list)  # places among the parameters
    parameter_versions: list[list[int]] = field(default_factory=list)
    buffer_versions: list[list[int]] = field(default_factory=list)
    buffer_extents: list[Any] = field(default_factory=list)  # on device 0
    tensor_attributes: TableWatch | None = None  # on device 0
    non_persistent: dict[int, set[str]] = field(default_factory=dict)  # on device 0, where there are any
    # What a subclass has set on each replica before the forward, with the value it replaced.
    presets: list[dict[Key, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.presets = self.presets or [{} for _ in self.replicas]

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """For work on the source. Warnings wait until it is done."""
        with Postponed(), self.lock:
            try:
                self.sources = self.module_layout.modules()
                yield
            finally:
                self.sources = []

    @property
    def is_reusable(self) -> bool:
        return all(map(attrgetter("is_reusable"), self.replicas))

    def abandon(self) -> None:
        """The replicas are in an unknown state, and may still be running. They are never used again."""
        for replica in self.replicas:
            replica.is_reusable = False

    def tie_to_replicas(self, is_tied: bool) -> None:
        """Whoever holds the replicas may run them at any time, so they keep us alive."""
        for replica in self.replicas:
            if type(replica.dicts[0]) is ReplicaDict:
                replica.dicts[0].replica_set = self if is_tied else None

    @property
    def module_layout(self) -> ModuleLayout:
        return self.snapshot.tracker.module_layout

    @functools.cached_property
    def source_buffers(self) -> dict[Key, Tensor | None]:
        layout = self.snapshot.buffer_layout
        entries = map([*self.snapshot.buffers, None].__getitem__, layout.places)
        return dict(zip(zip(layout.owners, layout.names, strict=True), entries, strict=True))

    def rule(self, key: Key) -> Rule:
        return self.snapshot.tracker.rules[key[0]].get(key[1], AUTO)

    def site(self, key: Key) -> Site:
        return self.module_layout.site(*key)

    def is_noted(self, key: Key) -> bool:
        return (self.module_layout.paths[key[0]], key[1]) in self.log.rows

    def note(self, key: Key, rule: str, reason: str, *, keep_earlier: bool = False) -> None:
        row = self.module_layout.paths[key[0]], key[1]
        if not (keep_earlier and row in self.log.rows):
            self.log.rows[row] = rule, reason
