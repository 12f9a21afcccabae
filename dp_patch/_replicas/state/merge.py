"""Joining the replicas' values into the one that a single device would hold."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dp_patch._common.values import (
    MISSING,
    Path,
    compound_mask,
    fields_of,
    identical,
    is_atomic,
    is_container,
    is_mutable,
    is_tensor,
    items_of,
    keys_of,
    rebuild,
    refill,
)
from dp_patch._common.walk import Budget, TooLarge, have_same_keys, zip_leaves
from dp_patch._replicas.state.batch import Batch
from dp_patch._replicas.state.compare import OBJECT_DEPTH
from dp_patch._replicas.state.edits import NEWEST, ContentWatch
from dp_patch._replicas.state.stored_tensor import StoredTensor
from dp_patch._replicas.state.stored_value import MergedContainer, StoredValue


class Call(NamedTuple):
    """What the merges of one call have in common.

    Attributes:
        shown: the new tensors and containers by the id of device 0's, so that one that is stored twice is shown as one.
        shared: for a lone replica, the ids of the source's attributes that all replicas would share.
    """

    batch: Batch
    devices: Sequence[torch.device]
    shown: dict[int, Any]
    shared: Collection[int]


class Merger:
    """Merges one attribute, and fills in ``stored``. What the source has shown so far is kept where it can be.

    Attributes:
        steps: the edits that bring those earlier objects up to date.
        means, firsts: the replicas' values for which it shows their mean, and device 0's.
    """

    def __init__(
        self,
        stored: StoredValue,
        known: Mapping[int, StoredTensor],
        earlier: StoredValue | None,
        call: Call,
        judge: Callable[[Path, Sequence[Tensor]], int | None],
    ) -> None:
        self._stored, self._known, self._earlier, self._call, self._judge = stored, known, earlier, call, judge
        self._budget = Budget()
        self._open: set[int] = set()
        self._met: list[Any] = []  # the containers and tensors so far
        self._plain: dict[tuple[int, ...], Any] = {}  # results without tensors, which may occur many times over
        self.steps: list[Callable[[], object]] = []
        self.means: list[Sequence[Tensor]] = []
        self.firsts: list[Sequence[Any]] = []

    def merge(self, parts: Sequence[Any], old: Any = MISSING, path: Path = ()) -> Any:
        """``old`` is what the source has shown in this place, if the replicas went on from that."""
        first = parts[0]
        if id(first) in self._open or self._is_shared(parts):
            return first
        if all(map(is_tensor, parts)):
            return self._merge_tensors(parts, path)
        if is_container(first) and have_same_keys(parts):
            return self._merge_containers(parts, old, path)
        self.firsts.append(parts)
        self._note_object(parts)
        return first

    def _is_shared(self, parts: Sequence[Any]) -> bool:
        first = parts[0]
        if len(parts) > 1 and first is not parts[1]:
            return False
        is_shared = (
            identical(parts[1:], parts[:-1]) if len(parts) > 1 else is_mutable(first) and self._is_sources(first)
        )
        if is_shared and is_mutable(first):
            self._stored.ownership.shared.add(id(first))
        return is_shared

    def _is_sources(self, container: Any) -> bool:
        """A lone replica has no others to compare with."""
        earlier = self._earlier.ownership.shared if self._earlier else ()
        return id(container) in earlier or id(container) in self._call.shared

    def _note_object(self, parts: Sequence[Any], depth: int = 0) -> None:
        """It is not merged, but it and the objects in it have to be copied for each replica after an edit."""
        first, objects = parts[0], self._stored.ownership.objects
        if is_atomic(first) or is_tensor(first) or id(first) in objects:
            return
        objects.add(id(first))
        if depth < OBJECT_DEPTH and not (callable(first) or is_container(first)):
            known = self._earlier.ownership.objects if self._earlier else ()  # for a lone replica
            with contextlib.suppress(TooLarge):
                for leaves in zip_leaves(list(map(fields_of, parts))):
                    if not self._is_shared(leaves) and (len(parts) > 1 or id(leaves[0]) in known):
                        self._note_object(leaves, depth + 1)

    def _merge_containers(self, parts: Sequence[Any], old: Any, path: Path) -> Any:
        first, stored, identity = parts[0], self._stored, tuple(map(id, parts))
        if identity in self._plain:
            return self._plain[identity]
        keys = keys_of(first)
        rows = [items_of(first), *(_items_for(keys, part) for part in parts[1:])]
        earlier = self._earlier.containers.get(id(first)) if self._earlier and type(old) is type(first) else None
        is_same = type(old) is type(first) and (not path or earlier is not None)
        olds = dict(zip(keys_of(old), items_of(old), strict=True)) if is_same else {}
        # Of a long container that has only grown, the earlier items are merged already.
        done = earlier.length if earlier and earlier.is_start_of(rows) and len(old) == earlier.length else 0
        if self._earlier and done:
            stored.ownership.objects.update(self._earlier.ownership.objects)
            stored.ownership.shared.update(self._earlier.ownership.shared)
        self._met += parts
        outer, met, inner = stored.tensors, len(stored.recent), len(self._met)
        stored.tensors = dict(earlier.tensors) if earlier and done else {}
        items = items_of(old) if done else []
        if any(any(compound_mask(row[done:])) for row in rows):
            self._budget.spend(len(first) - done, len(path), on=first)
            self._open.add(id(first))
            for key, *column in zip(keys[done:], *(row[done:] for row in rows), strict=True):
                items.append(self.merge(column, olds.get(key, MISSING), (*path, key)))
            self._open.remove(id(first))
        else:
            self.firsts.append([row[done:] for row in rows])
            items += rows[0][done:]
        watch = None
        if len(first) > NEWEST:
            watch = ((earlier and done and earlier.inner) or ContentWatch()).extended(self._met[inner:])
        if earlier and earlier.inner and done:
            self._met += earlier.inner.watched() if path else ()  # for a long container around this one
        stored.containers[id(first)] = MergedContainer(first, rows if watch else [], watch, stored.tensors)
        stored.tensors = outer
        outer.update(stored.containers[id(first)].tensors)
        result = rebuild(first, items)
        if is_same and is_mutable(old):
            self.steps.append(functools.partial(refill, old, result))
            result = old
        elif is_same and identical(items, items_of(old)):
            result = old
        if is_mutable(first) and not path:
            result = result if is_same else self._call.shown.get(id(first), result)
            self._call.shown[id(first)] = result
        if len(stored.recent) == met:
            self._plain[identity] = result
        return result

    def _merge_tensors(self, parts: Sequence[Tensor], path: Path) -> Tensor:
        call, known = self._call, self._known.get(id(parts[0]))
        if known is None:
            entry = StoredTensor(parts, self._judge(path, parts), call.batch)
        else:
            if known.axis is not None or not parts[0].ndim:
                # Replicas that sat out keep their share. Those that joined later have only a copy of device 0's.
                parts = [*parts[: len(known.parts)], *known.parts[len(parts) :]]
            entry = known if identical(parts, known.parts) else StoredTensor(parts, known.axis, known.batch)
        shown = entry.still_shown()
        if shown is not None:
            self.steps.append(entry.receive_edits)
        else:
            entry = StoredTensor(parts, entry.axis, entry.batch) if entry is known else entry
            if id(parts[0]) not in call.shown or entry.axis is None:
                call.shown[id(parts[0])] = entry.merged(call.devices)
            shown = call.shown[id(parts[0])]
        entry.show(shown, self._stored.on_death)
        self._stored.tensors[id(parts[0])] = entry
        self._stored.recent.append(entry)
        self._met.append(parts[0])
        if entry.is_mean:
            self.means.append(parts)
        elif shown is parts[0] and len(parts) > 1:
            self.firsts.append(parts)
        return shown


def _items_for(keys: Sequence[Any], container: Any) -> list[Any]:
    return list(map(container.__getitem__, keys)) if issubclass(type(container), dict) else list(container)
