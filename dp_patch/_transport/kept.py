"""Parameter copies that stay on their devices, and are sent again only when they differ from the source."""

import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from dp_patch import _python, _torch
from dp_patch._common.lock import LOCK
from dp_patch._transport.copies import aligned_clone
from dp_patch._transport.fingerprint import Plan
from dp_patch._transport.streams import CurrentStreams

if TYPE_CHECKING:
    from dp_patch._transport.link import Route

_OUTDATED = 0  # in a shipment, in place of an id

_form_of = attrgetter("dtype", "shape", "layout", "device", "__class__")
_dtype = attrgetter("dtype")

_of_all_models: "weakref.WeakSet[KeptCopies]" = weakref.WeakSet()


class Linked(NamedTuple):
    """A weight's copies with their place in a call's graph, device 0's first, and the weight's version then."""

    route: "Route"
    version: int
    copies: Sequence[Tensor]


@dataclass(eq=False, slots=True)
class Kept:
    """The copies of one weight.

    Attributes:
        form: the source's, when they were made.
        layout: how the sender has laid them out in memory. A call that wants another layout sends them again.
        copies: for each device after the first. They may be in a lower precision than the source.
    """

    form: object
    layout: object
    copies: Sequence[Tensor]
    linked: Linked | None = None


@dataclass
class _Comparison:
    """What can be reused for as long as the same copies are kept.

    Attributes:
        plan, source_plan: read the copies, and the sources in their own precision.
        blocks: each device's copies, as the plan reads them. None if reading has to rearrange them.
        stamp: the sources' fingerprints when the copies were last found to match, if nobody can have written to those.
    """

    entries: list[Kept]
    plan: Plan
    source_plan: Plan
    blocks: list[list[Sequence[Tensor]]] | None = None
    stamp: Tensor | None = None


class KeptCopies:
    """Compares copy and source afresh on every call, so it does not matter who wrote to which, or how.

    For the same reason it does no harm if the id of a dead source has passed to another tensor. The copies are made,
    used and freed on the same streams, so a call on other streams needs another instance.
    """

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices, self._streams = list(devices), CurrentStreams(devices)
        self._entries: dict[int, Kept] = {}  # by the id of their source
        self._shipments: list[dict[int, int]] = []  # for copies that share buckets: their bytes, by their source's id
        self._comparison: _Comparison | None = None
        self._are_exposed = False
        self._lock = _python.fork_safe_lock()  # its own, so that no other model waits for this one's devices
        with LOCK:
            _of_all_models.add(self)

    @property
    def is_empty(self) -> bool:
        return not self._entries

    def serves(self, devices: Sequence[torch.device]) -> bool:
        return list(devices) == self._devices[: len(devices)] and self._streams.are_current()

    def expose(self) -> None:
        """Take note that the program's own code gets the copies. It may write to them, now or at any later time."""
        self._are_exposed = True

    def check(self, sources: Mapping[int, Tensor]) -> tuple[dict[int, Kept], list[int]]:
        """The copies that are up to date, and the ids of the sources that have changed. It takes one host sync.

        All other copies are dropped. They are never overwritten: a graph may have saved them.
        """
        with LOCK:
            others = [other for other in _of_all_models if other is not self]
        with self._lock, _torch.outside_inference_mode(grad=False):
            self._adopt(sources.keys() - self._entries.keys(), others)
            reach = max((len(kept.copies) for kept in self._entries.values()), default=0)
            self.forget(
                [
                    key
                    for key, kept in self._entries.items()
                    if key not in sources or len(kept.copies) < reach or kept.form != _form_of(sources[key])
                ]
            )
            self._unpin()
            changed = self._changed_among(list(self._entries), sources) if self._entries else []
            if changed:
                self.forget(changed)
                self._unpin()
            return dict(self._entries), changed

    def keep(self, sources: Sequence[Tensor], layouts: Iterable[object], rows: Sequence[Sequence[Tensor]]) -> None:
        """Keep copies that have travelled together, and that the current streams may use."""
        entries = map(Kept, map(_form_of, sources), layouts, zip(*rows, strict=True))
        with self._lock:
            self.forget(list(map(id, sources)))
            self._comparison = None
            self._entries.update(zip(map(id, sources), entries, strict=True))
            self._shipments.append({id(source): copy.nbytes for source, copy in zip(sources, rows[0], strict=True)})

    def note_linked(self, key: int, linked: Linked) -> None:
        """Let further calls use these, if they are the kept copies."""
        kept = self._entries.get(key)
        if kept is not None and _torch.storage_keys(kept.copies) == _torch.storage_keys(linked.copies[1:]):
            kept.linked = linked

    def forget(self, keys: Collection[int]) -> None:
        with self._lock:
            gone = self._entries.keys() & keys
            if not gone:
                return
            self._comparison = None
            for key in gone:
                del self._entries[key]
            for shipment in self._shipments:
                shipment[_OUTDATED] = shipment.get(_OUTDATED, 0) + sum(map(shipment.pop, gone & shipment.keys()))
            self._shipments = [shipment for shipment in self._shipments if len(shipment) > 1]

    def keep_only(self, keys: Collection[int]) -> None:
        with self._lock:
            self.forget(self._entries.keys() - keys)

    def _adopt(self, missing: set[int], others: Iterable["KeptCopies"]) -> None:
        """Share the copies that other models keep of these weights, as heads do of one body. They are checked next."""
        for other in others if missing else ():
            entries = dict(other._entries)  # without its lock, so as not to wait for its devices
            found = missing & entries.keys()
            if found and other._devices == self._devices and other._streams == self._streams:
                self._are_exposed = other._are_exposed = True  # either model's code may get them
                self._comparison = None
                self._entries.update((key, entries[key]) for key in found)
                missing -= found

    def _changed_among(self, keys: list[int], sources: Mapping[int, Tensor]) -> list[int]:
        comparison, weights = self._comparison, list(map(sources.__getitem__, keys))
        if comparison is None:
            entries = list(self._entries.values())
            copies = [kept.copies[0] for kept in entries]
            plan, is_cast = Plan(copies), list(map(_dtype, copies)) != list(map(_dtype, weights))
            comparison = self._comparison = _Comparison(entries, plan, Plan(weights) if is_cast else plan)
        plan, earlier = comparison.source_plan, comparison.stamp
        stamp = None if self._are_exposed else plan.fingerprints(weights)
        if earlier is not None and stamp is not None:
            differs = stamp != earlier
        else:
            plan = comparison.plan
            expected = stamp if stamp is not None and plan is comparison.source_plan else plan.fingerprints(weights)
            found = [fingerprints.to(expected.device) for fingerprints in _fingerprints_of_copies(comparison)]
            differs = (torch.stack(found) != expected).any(0)
        changed = {keys[position] for position in compress(plan.order, differs.tolist())}  # the host sync
        if not changed:  # or a Ctrl-C before they are forgotten would leave stale copies with a stamp that fits
            comparison.stamp = stamp
        return list(changed)

    def _unpin(self) -> None:
        """Clone the copies that are left of a mostly outdated shipment. Each would keep its whole bucket alive."""
        shipments, self._shipments = self._shipments, []
        for shipment in shipments:
            if 2 * shipment.get(_OUTDATED, 0) <= sum(shipment.values()):
                self._shipments.append(shipment)
                continue
            self._comparison = None
            for key in shipment.keys() & self._entries.keys():
                kept = self._entries[key]
                self._entries[key] = Kept(kept.form, kept.layout, list(map(aligned_clone, kept.copies)))


def _fingerprints_of_copies(comparison: _Comparison) -> list[Tensor]:
    plan = comparison.plan
    if comparison.blocks is None:
        rows = list(zip(*(kept.copies for kept in comparison.entries), strict=True))
        if not plan.order or not all(map(Tensor.is_contiguous, rows[0])):
            return list(map(plan.fingerprints, rows))
        comparison.blocks = [list(plan.blocks(row)) for row in rows]
    return [plan.fingerprints_of(blocks, blocks[0][0].device) for blocks in comparison.blocks]
