"""The replicas' own values of an attribute, kept beside the merged value that the source *shows*.

The next call hands each replica its own value back, with its shard and its graph, unless the program has edited or
replaced what is shown. Then the replicas' values are *outdated*, and they get new ones, made from the source's.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._common.arguments import moved_to
from dp_patch._common.values import MISSING, identical, weighted_mean
from dp_patch._replicas.state.axes import sizes_along
from dp_patch._replicas.state.batch import Batch, Devices
from dp_patch._replicas.state.edits import ContentWatch, EditDetector
from dp_patch._sharded.partition import partitioner_for
from dp_patch._sharded.tensor import Sharded, from_parts, parts_of, whole_of
from dp_patch._transport.fingerprint import bits_of

NEVER_UNSET: Any = object()


class StoredTensor:
    """One tensor that every replica has stored: the tensors in device order, and the axis that joins them, if any.

    A list that collects results holds tensors from batches of many sizes, and from calls in which replicas sat out.
    So each remembers its own call.

    Attributes:
        batch: of the call that stored them.
        shown: gives what the source shows, or None. It does not keep a spread tensor alive.
    """

    def __init__(self, parts: Sequence[Tensor], axis: int | None, batch: Batch) -> None:
        self.parts = parts
        self.axis = axis
        self.batch = batch
        self.shown: Callable[[], Tensor | None] = lambda: None
        self._marks = _marks_of(parts) if axis is not None or not parts[0].ndim else []

    @property
    def is_mean(self) -> bool:
        parts = self.parts
        return self.axis is None and len(parts) > 1 and all(not own.ndim and own.is_floating_point() for own in parts)

    def show(self, tensor: Tensor, on_death: Callable[[Any], None] | None = None) -> None:
        self.shown = weakref.ref(tensor, on_death) if type(tensor) is Sharded else lambda: tensor

    def merged(self, devices: Devices) -> Tensor:
        """The tensor that one device would hold."""
        parts = self.parts
        axis = self.axis
        if axis is not None and len(parts) > 1 and (sizes := sizes_along(parts, axis)) and _can_spread(parts, devices):
            spread = from_parts(parts, axis, partitioner_for(tuple(devices)).partition(tuple(range(len(parts))), sizes))
            spread._parts.note_stored()
            return spread
        return self._joined(devices[0])

    def still_shown(self) -> Tensor | None:
        """After a call: what the source has shown so far, if that can stand for the parts as they are now."""
        shown = self.shown()
        if shown is None or shown is self.parts[0]:
            return None if self.axis is not None or self.is_mean else shown
        marks = _marks_of(self.parts)
        if [mark[1:] for mark in marks] != [mark[1:] for mark in self._marks]:
            return None
        was_edited = marks != self._marks
        return shown if self._is_alias(shown) or _can_overwrite(whole_of(shown)) or not was_edited else None

    def was_edited(self) -> bool:
        """Before a call: whether the source shows a spread tensor that has become whole, and has other values now."""
        shown = self.shown()
        if type(shown) is not Sharded or parts_of(shown):
            return False
        whole = whole_of(shown)
        known = shown._parts
        if known.was_edited or whole.shape != known.shape or whole.requires_grad != self.parts[0].requires_grad:
            return True
        return known.bits is None or not torch.equal(known.bits, bits_of(whole))

    def receive_edits(self) -> None:
        """After a call: give a copy that the source shows the values of the parts, which may have been edited."""
        shown = self.shown()
        if self._marks:
            self._marks = _marks_of(self.parts)
        if shown is not None and not self._is_alias(shown) and _can_overwrite(whole := whole_of(shown)):
            with torch.no_grad():
                whole.data.copy_(self._joined(whole.device))
            if type(shown) is Sharded:
                shown._parts.bits = bits_of(whole)

    def _is_alias(self, shown: Tensor) -> bool:
        spread = parts_of(shown)
        return shown is self.parts[0] or (spread is not None and spread.tensors[0] is self.parts[0])

    def _joined(self, device_0: torch.device) -> Tensor:
        parts = self.parts
        if self.axis is not None and len(parts) > 1 and sizes_along(parts, self.axis):
            return torch.cat(moved_to(list(parts), device_0), self.axis)
        if not self.is_mean:
            return parts[0]
        weights = self.batch.weights if self.batch.replicas == len(parts) else (1,) * len(parts)
        return weighted_mean(moved_to(list(parts), device_0), weights)  # type: ignore[no-any-return]


def _marks_of(parts: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    """The first of each shows any edit, and the others one that a copy of the values would not carry over."""
    return [(_torch.version(part), part.grad_fn, part.requires_grad, part.shape) for part in parts]


def _can_spread(parts: Sequence[Tensor], devices: Devices) -> bool:
    first = parts[0]
    if len(parts) > len(devices) or first.layout is not torch.strided or first.is_quantized:
        return False
    kind = Tensor, first.dtype, first.requires_grad
    for part, device in zip(parts, devices, strict=False):
        if (type(part), part.dtype, part.requires_grad) != kind or part.device != device or not part.numel():
            return False
    return True


def _can_overwrite(tensor: Tensor) -> bool:
    is_plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_inference())
    return is_plain and 0 not in tensor.stride()


class MergedContainer(NamedTuple):
    """One of device 0's containers, as it was merged.

    Only a long one has ``rows``, which are each replica's items, and ``inner``, which is all that those items hold.
    """

    container: Any
    rows: Sequence[Sequence[Any]]
    inner: ContentWatch | None
    tensors: dict[int, StoredTensor]

    def is_start_of(self, rows: Sequence[Sequence[Any]], shown: int) -> bool:
        """Whether these have the same first items, none of those was edited, and the source shows as many."""
        if self.inner is None or len(self.rows) != len(rows) or len(self.rows[0]) != shown:
            return False
        pairs = zip(self.rows, rows, strict=True)
        return all(identical(old, new[:shown]) for old, new in pairs) and not self.inner.changed()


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

    def __init__(self, parts: list[Any], devices: Devices, refers: bool, merges: int = 1) -> None:
        self.parts = parts
        self.devices = devices
        self.refers = refers
        self.forget_merge()
        self.ownership = Ownership(set(), set())
        self.origin: Any = MISSING
        self.unset_as: Any = NEVER_UNSET
        self.merges = merges
        self.on_death = functools.partial(_outdate, weakref.ref(self))
        self._shown_id = 0
        self._shown: weakref.ref[Any] | None = None  # since its id may pass to another object
        self._detector: EditDetector | None = None

    def forget_merge(self) -> None:
        self.tensors: dict[int, StoredTensor] = {}
        self.recent: list[StoredTensor] = []
        self.containers: dict[int, MergedContainer] = {}

    def describe(self) -> str:
        """For ``explain``."""
        if axes := sorted({entry.axis for entry in self.recent if entry.axis is not None}):
            return f"concatenated along batch axis {', '.join(map(str, axes))} when read"
        if any(entry.is_mean for entry in self.recent):
            return "a scalar on each device; their mean, weighted by shard size"
        return "each device keeps its own; no batch axis, so the source shows device 0's"

    def is_split_otherwise(self, batch: Batch) -> bool:
        """Whether it has the rows of a batch of the same size, divided another way."""
        earlier = {entry.batch.weights for entry in self.recent if entry.axis is not None}
        return any(batch.split_of(sum(sizes)) not in (None, sizes) for sizes in earlier)

    def note_shown(self, shown: Any) -> None:
        self._shown_id = id(shown)
        try:
            self._shown = weakref.ref(shown)
        except TypeError:  # a list, a dict or a number
            self._shown = None
        # Without parts, no replica has values that a write through `.data` could miss, and nothing is to be kept alive.
        has_parts = bool(self.parts)
        objects = self.ownership.objects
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
        copy = StoredValue([], self.devices, self.refers)
        copy.ownership.objects.update(id(memo[key]) for key in self.ownership.objects if key in memo)
        copy.ownership.shared.update(id(memo[key]) for key in self.ownership.shared if key in memo)
        copy.unset_as = self.unset_as
        copy.note_shown(shown)
        return copy

    def outdate(self) -> None:
        self.parts = []
        self._detector = None
        self.forget_merge()


def _outdate(reference: "weakref.ref[StoredValue]", dead: object) -> None:
    if (stored := reference()) is not None:
        stored.outdate()
