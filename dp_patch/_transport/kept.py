"""Parameter copies that stay on their devices, and are sent again only when they differ from the source.

See Note [A weight's way out and back] in ``_exact.weights``.
"""

import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from dp_patch import _python, _torch
from dp_patch._common.lock import LOCK
from dp_patch._transport.fingerprint import Plan
from dp_patch._transport.packing import ALIGNMENT, ByDevice, Devices
from dp_patch._transport.streams import CurrentStreams

if TYPE_CHECKING:
    from dp_patch._transport.link import Route

_form_of = attrgetter("dtype", "shape", "layout", "device", "__class__")

# Models that share a weight find each other's copies here.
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


class _Comparison:
    """Compares the copies of some weights with their sources. It serves for as long as the same copies are kept."""

    def __init__(self, entries: Iterable[Kept]) -> None:
        rows = zip(*(kept.copies for kept in entries), strict=True)
        # Flat views, where there are such, spare each check a call for each copy.
        self._rows = [[copy.view(-1) if copy.is_contiguous() else copy for copy in row] for row in rows]
        self._plan = Plan(self._rows[0])
        self._of_copies: Tensor | None = None  # their fingerprints on device 0, with a row for each device

    def changed(self, sources: Sequence[Tensor], *, are_exposed: bool) -> list[int]:
        """The ids of the sources that differ. If nobody can have written to the copies, they are read only once."""
        expected = self._plan.fingerprints(sources)
        if are_exposed or self._of_copies is None:
            found = list(map(self._plan.fingerprints, self._rows))  # all are started before the first is waited for
            self._of_copies = torch.stack([own.to(expected.device) for own in found])
        differs = (self._of_copies != expected).any(0).tolist()  # the host sync
        return [id(sources[position]) for position in compress(self._plan.order, differs)]


class KeptCopies:
    """Compares copy and source afresh on every call, so it does not matter who wrote to which, or how.

    For the same reason it does no harm if the id of a dead source has passed to another tensor. The copies are made,
    used and freed on the same streams, so a call on other streams needs another instance.
    """

    def __init__(self, devices: Devices) -> None:
        self._devices = list(devices)
        self._streams = CurrentStreams(devices)
        self._entries: dict[int, Kept] = {}  # by the id of their source
        self._comparison: _Comparison | None = None
        self._are_exposed = False
        self._may_pin = False  # copies were dropped, whose buckets others may keep alive
        self._lock = _python.fork_safe_lock()  # its own, so that no other model waits for this one's devices
        with LOCK:
            _of_all_models.add(self)

    @property
    def is_empty(self) -> bool:
        return not self._entries

    def serves(self, devices: Devices) -> bool:
        return list(devices) == self._devices[: len(devices)] and self._streams.are_current()

    def expose(self) -> None:
        """Take note that the program's own code gets the copies. It may write to them, now or at any later time."""
        self._are_exposed = True

    def check(self, sources: Mapping[int, Tensor]) -> tuple[dict[int, Kept], list[int]]:
        """The copies that are up to date, and the ids of the sources that have changed. It takes one host sync.

        All other copies are dropped. They are never overwritten: a graph may have saved them.
        """
        with self._lock, _torch.outside_inference_mode(grad=False):
            self._adopt(sources.keys() - self._entries.keys())
            most = max((len(kept.copies) for kept in self._entries.values()), default=0)
            self.forget(
                [
                    key
                    for key, kept in self._entries.items()
                    if key not in sources or len(kept.copies) < most or kept.form != _form_of(sources[key])
                ]
            )
            if not self._entries:
                return {}, []
            weights = [sources[key] for key in self._entries]
            self._comparison = self._comparison or _Comparison(self._entries.values())
            changed = self._comparison.changed(weights, are_exposed=self._are_exposed)
            self.forget(changed)
            if self._may_pin:
                self._unpin()
            return dict(self._entries), changed

    def keep(self, sources: Sequence[Tensor], layouts: Iterable[object], rows: ByDevice) -> None:
        """Keep copies that have travelled together, and that the current streams may use."""
        entries = map(Kept, map(_form_of, sources), layouts, zip(*rows, strict=True))
        with self._lock:
            self.forget(list(map(id, sources)))
            self._comparison = None
            self._entries.update(zip(map(id, sources), entries, strict=True))

    def note_linked(self, key: int, linked: Linked) -> None:
        """Let further calls use these, if they are the kept copies."""
        kept = self._entries.get(key)
        if kept is not None and _torch.storage_keys(kept.copies) == _torch.storage_keys(linked.copies[1:]):
            kept.linked = linked

    def forget(self, keys: Collection[int]) -> None:
        with self._lock:
            for key in self._entries.keys() & keys:
                self._comparison = None
                self._may_pin = True
                del self._entries[key]

    def keep_only(self, keys: Collection[int]) -> None:
        with self._lock:
            self.forget(self._entries.keys() - keys)

    def _adopt(self, missing: set[int]) -> None:
        """Share the copies that other models keep of these weights, as heads do of one body. They are checked next."""
        with LOCK:
            others = list(_of_all_models) if missing else []
        for other in others:
            entries = dict(other._entries)  # without its lock, so as not to wait for its devices
            found = missing & entries.keys()
            if found and other._devices == self._devices and other._streams.are_current():
                self._are_exposed = other._are_exposed = True  # either model's code may get them
                self._comparison = None
                self._entries.update((key, entries[key]) for key in found)
                missing -= found

    def _unpin(self) -> None:
        """Clone the copies that are left of a mostly outdated bucket. Each would keep all of that alive."""
        self._may_pin = False
        copies = [kept.copies[0] for kept in self._entries.values()]
        storages = _torch.storage_keys(copies)
        in_use = Counter[int | None]()
        for storage, copy in zip(storages, copies, strict=True):
            in_use[storage] += copy.nbytes + ALIGNMENT
        for storage, (key, kept) in zip(storages, self._entries.items(), strict=True):
            if 2 * in_use[storage] < kept.copies[0].untyped_storage().nbytes():
                self._comparison = None
                self._entries[key] = Kept(kept.form, kept.layout, list(map(_aligned_clone, kept.copies)))


def _aligned_clone(copy: Tensor) -> Tensor:
    """A clone with memory of its own, the same strides and the same offset from alignment."""
    gap = copy.storage_offset() % (ALIGNMENT // copy.element_size())
    return copy.new_empty(gap + copy.numel()).as_strided(copy.shape, copy.stride(), gap).copy_(copy).data
