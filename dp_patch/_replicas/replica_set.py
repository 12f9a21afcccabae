"""What the steps of one call have in common."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dp_patch._common.call_log import CallLog
from dp_patch._common.values import TooLarge, is_atomic, warn_too_large
from dp_patch._common.warnings import Site
from dp_patch._replicas import references
from dp_patch._replicas.layout import ModuleLayout
from dp_patch._replicas.replica import Replica
from dp_patch._replicas.state.batch import Batch
from dp_patch._replicas.state.edits import EditDetector
from dp_patch._replicas.state.rules import AUTO, Rule
from dp_patch._replicas.state.stored_tensor import StoredTensor
from dp_patch._replicas.state.stored_value import StoredValue
from dp_patch._replicas.tables import TableWatch
from dp_patch._replicas.tracker import Key, Needs, Snapshot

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


@dataclass
class ReplicaSet:
    """One call: the source as it was, the replicas, and what they were given.

    Attributes:
        sources: the source's modules, inside ``with`` only, so that held replicas do not keep them alive.
        aliased: the ids of source tensors that an attribute refers to.
    """

    snapshot: Snapshot
    replicas: list[Replica]
    devices: list[torch.device]
    log: CallLog
    batch: Batch | None
    sources: list[Any] = field(default_factory=list)
    attributes: dict[Key, SentValue] = field(default_factory=dict)
    buffers: dict[Key, SentValue] = field(default_factory=dict)
    aliased: set[int] = field(default_factory=set)
    frozen: list[int] = field(default_factory=list)  # places among the parameters
    buffer_versions: list[list[int]] = field(default_factory=list)
    buffer_extents: list[Any] = field(default_factory=list)  # on device 0
    tensor_attributes: TableWatch | None = None  # on device 0
    non_persistent: dict[int, set[str]] = field(default_factory=dict)  # on device 0, where there are any
    # What a subclass has set on each replica before the forward, with the value it replaced.
    presets: list[dict[Key, Any]] = field(default_factory=list)

    def __enter__(self) -> None:
        self.sources = self.module_layout.modules()

    def __exit__(self, *exception: object) -> None:
        self.sources = []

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


class BackTranslator:
    """Makes what one replica wrote point at the source."""

    def __init__(self, replica_set: ReplicaSet, replica: Replica) -> None:
        self._replica_set, self._replica = replica_set, replica

    @functools.cached_property
    def _tensors(self) -> dict[int, Tensor]:
        snapshot, replica = self._replica_set.snapshot, self._replica
        return dict(
            zip(map(id, (*replica.parameters, *replica.buffers)), snapshot.parameters + snapshot.buffers, strict=True)
        )

    def is_member(self, value: object) -> bool:
        return id(value) in self._replica.index or id(value) in self._tensors

    def counterpart(self, member: object) -> Any:
        if id(member) in self._replica.index:
            return self._replica_set.sources[self._replica.index[id(member)]]
        return self._tensors[id(member)]

    def original(self, value: Any) -> Any:
        """The source's object for which the replica was given ``value``."""
        if self.is_member(value):
            return self.counterpart(value)
        made = self._replica.translator.made.values() if self._replica.translator else ()
        return next((original for original, copy in made if copy is value), value)

    def restore(self, value: Any, key: Key) -> Any:
        if (type(value) is Tensor and id(value) not in self._tensors) or is_atomic(value):
            return value
        tracer = references.Tracer(self.is_member, searched=self._replica_set.snapshot.tracker.own_searched)
        try:
            if not tracer.trace(value, may_be_helper=True):
                return value
        except TooLarge:
            warn_too_large(self._replica_set.site(key), "references in it are not translated")
            return value
        self._replica.is_reusable &= self._replica.index.keys().isdisjoint(tracer.route)
        self._replica_set.aliased.update(
            id(self._tensors[member]) for member in tracer.route if member in self._tensors
        )
        return references.Translator(self.counterpart).translate(value, tracer)
