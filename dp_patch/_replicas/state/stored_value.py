"""The replicas' own values of one attribute, kept beside the merged value that the source shows."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from dp_patch._common.values import MISSING, identical
from dp_patch._replicas.state.edits import ContentWatch, EditDetector
from dp_patch._replicas.state.stored_tensor import StoredTensor
from dp_patch._sharded.tensor import Sharded

NEVER_UNSET: Any = object()


class MergedContainer(NamedTuple):
    """One of device 0's containers, as it was merged.

    Only a long one has ``rows``, which are each replica's items, and ``inner``, which is all that those items hold.
    """

    container: Any
    rows: Sequence[Sequence[Any]]
    inner: ContentWatch | None
    tensors: dict[int, StoredTensor]

    @property
    def length(self) -> int:
        return len(self.rows[0]) if self.rows else 0

    def is_start_of(self, rows: Sequence[Sequence[Any]]) -> bool:
        """Whether these have the same first items, and none of those was edited."""
        pairs = zip(self.rows, rows, strict=False)
        has_grown = len(self.rows) == len(rows) and all(identical(old, new[: len(old)]) for old, new in pairs)
        return has_grown and not (self.inner and self.inner.changed())


class Ownership(NamedTuple):
    """What in a stored value is each replica's own. Containers are by default, and other objects are not.

    Attributes:
        objects: the ids of the objects of which each replica has its own.
        shared: the ids of the containers that are one and the same for all replicas.
    """

    objects: set[int]
    shared: set[int]


class StoredValue:
    """It does not keep the shown value alive. If a spread tensor in that dies, it lets go of everything.

    Attributes:
        parts: each replica's value, in which references to the model point at the source. Empty once they are outdated.
        tensors: the tensors in them, by the id of device 0's.
        recent: those that the last merge has met. It skips the earlier items of a long list.
        containers: the containers in them, by the id of device 0's.
        refers: some part refers to the model, and must be translated for its replica.
        origin: the source's own object, of which each replica got a copy, where the source no longer shows it.
        unset_as: ``None`` or ``MISSING``, if that is what the source had before the replicas wrote, and starting again
            from there would lose no edit of the user's.
        merges: how often this name has been merged.
    """

    def __init__(self, parts: list[Any], devices: Sequence[torch.device], refers: bool) -> None:
        self.parts, self.devices, self.refers = parts, devices, refers
        self.tensors: dict[int, StoredTensor] = {}
        self.recent: list[StoredTensor] = []
        self.containers: dict[int, MergedContainer] = {}
        self.ownership = Ownership(set(), set())
        self.origin: Any = MISSING
        self.unset_as: Any = NEVER_UNSET
        self.merges = 1
        self.on_death = functools.partial(_outdate, weakref.ref(self))
        self._shown_id = 0
        self._shown: weakref.ref[Any] | None = None  # since its id may pass to another object
        self._detector: EditDetector | None = None

    def note_shown(self, shown: Any) -> None:
        self._shown_id = id(shown)
        try:
            self._shown = weakref.ref(shown)
        except TypeError:  # a list, a dict or a number
            self._shown = None
        # Without parts, no replica has values that a write through `.data` could miss, and nothing is to be kept alive.
        has_parts, objects = bool(self.parts), self.ownership.objects
        if type(shown) is Sharded:
            self._detector = None
        else:
            self._detector = EditDetector(shown, bits=has_parts, objects=objects, weak=True, keeps_fields=has_parts)

    def is_behind(self, value: Any) -> bool:
        """Whether the source still has the object that was shown, edited or not."""
        return id(value) == self._shown_id and (self._shown is None or self._shown() is value)

    def catch_up_with(self, shown: Any) -> bool:
        """Whether the parts can still stand for what the source shows. If the user has edited that, they cannot."""
        if (self._detector and self._detector.changed(shown)) or any(map(StoredTensor.was_edited, self.recent)):
            self.outdate()
            self.unset_as = NEVER_UNSET
        return bool(self.parts)

    def for_copy(self, shown: Any, memo: dict[int, Any]) -> "StoredValue":
        """For ``shown`` in a deep copy of the module, which has the merged value alone."""
        twin = StoredValue([], self.devices, self.refers)
        twin.ownership.objects.update(id(memo[key]) for key in self.ownership.objects if key in memo)
        twin.ownership.shared.update(id(memo[key]) for key in self.ownership.shared if key in memo)
        twin.unset_as = self.unset_as
        twin.note_shown(shown)
        return twin

    def outdate(self) -> None:
        self.parts, self.tensors, self.recent, self.containers, self._detector = [], {}, [], {}, None


def _outdate(reference: "weakref.ref[StoredValue]", dead: object) -> None:
    if (stored := reference()) is not None:
        stored.outdate()
