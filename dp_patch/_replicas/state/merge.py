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
    is_dict,
    is_mutable,
    is_tensor,
    items_of,
    keys_of,
    rebuild,
    refill,
)
from dp_patch._common.walk import Budget, TooLarge, have_same_keys, zip_leaves
from dp_patch._common.warnings import Site, warn_guess, was_announced
from dp_patch._replicas.state.batch import Batch
from dp_patch._replicas.state.compare import OBJECT_DEPTH, differ
from dp_patch._replicas.state.edits import NEWEST, ContentWatch
from dp_patch._replicas.state.stored import MergedContainer, StoredTensor, StoredValue

# Comparing tensors waits for the devices. So after this many calls without a difference, it is done ever more rarely.
_ALWAYS_COMPARED = 16


class MergeContext(NamedTuple):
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

    Args:
        known: what the tensors that the replicas were given stand for, by the id of device 0's.
        earlier: the stored value from which the replicas went on.
        judge: finds the batch axis of new tensors.

    Attributes:
        steps: the edits that bring those earlier objects up to date.
        means, firsts: the replicas' values for which it shows their mean, and device 0's.
    """

    def __init__(
        self,
        stored: StoredValue,
        known: Mapping[int, StoredTensor],
        earlier: StoredValue | None,
        context: MergeContext,
        judge: Callable[[Path, Sequence[Tensor]], int | None],
    ) -> None:
        self._stored = stored
        self._known = known
        self._earlier = earlier or StoredValue([], (), refers=False)
        self._context = context
        self._judge = judge
        self._budget = Budget()
        self._open: set[int] = set()  # the containers that we are inside of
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
        """Whether all replicas have one and the same object here. A lone replica has no others to compare with."""
        first = parts[0]
        if len(parts) > 1:
            is_shared = identical(parts[1:], parts[:-1])
        else:
            was_shared = id(first) in self._earlier.ownership.shared or id(first) in self._context.shared
            is_shared = was_shared and is_mutable(first)
        if is_shared and is_mutable(first):
            self._stored.ownership.shared.add(id(first))
        return is_shared

    def _note_object(self, parts: Sequence[Any], depth: int = 0) -> None:
        """It is not merged, but it and the objects in it have to be copied for each replica after an edit."""
        first = parts[0]
        objects = self._stored.ownership.objects
        if is_atomic(first) or is_tensor(first) or id(first) in objects:
            return
        objects.add(id(first))
        if depth < OBJECT_DEPTH and not (callable(first) or is_container(first)):
            known = self._earlier.ownership.objects  # for a lone replica
            with contextlib.suppress(TooLarge):
                for leaves in zip_leaves(list(map(fields_of, parts))):
                    if not self._is_shared(leaves) and (len(parts) > 1 or id(leaves[0]) in known):
                        self._note_object(leaves, depth + 1)

    def _merge_containers(self, parts: Sequence[Any], old: Any, path: Path) -> Any:
        first = parts[0]
        identity = tuple(map(id, parts))
        if identity in self._plain:
            return self._plain[identity]
        tensors_so_far = len(self._stored.recent)
        earlier = self._earlier.containers.get(id(first))
        # The program may hold the container that was shown, so it stays the same object where it can.
        is_same = type(old) is type(first) and (not path or earlier is not None)
        items = self._merge_items(parts, old if is_same else (), earlier if is_same else None, path)
        result = rebuild(first, items)
        if is_same and is_mutable(old):
            self.steps.append(functools.partial(refill, old, result))
            result = old
        elif is_same and identical(items, items_of(old)):
            result = old
        if is_mutable(first) and not path:
            if not is_same:
                result = self._context.shown.get(id(first), result)
            self._context.shown[id(first)] = result
        if len(self._stored.recent) == tensors_so_far:
            self._plain[identity] = result
        return result

    def _merge_items(self, parts: Sequence[Any], old: Any, earlier: MergedContainer | None, path: Path) -> list[Any]:
        """Of a long container that has only grown, the earlier items are merged already. It may collect an epoch."""
        stored = self._stored
        first = parts[0]
        keys = keys_of(first)
        rows = [items_of(first), *(_items_for(keys, part) for part in parts[1:])]
        olds = dict(zip(keys_of(old), items_of(old), strict=True))
        self._met += parts
        outer_tensors = stored.tensors
        stored.tensors = {}  # those of this container alone, for the next call
        items = []
        watch = None
        if earlier and earlier.is_start_of(rows, len(old)):
            items = items_of(old)
            watch = earlier.inner
            stored.tensors.update(earlier.tensors)
            stored.ownership.objects.update(self._earlier.ownership.objects)
            stored.ownership.shared.update(self._earlier.ownership.shared)
        new_keys = keys[len(items) :]
        new_rows = [row[len(items) :] for row in rows]
        start = len(self._met)
        if all(map(_are_atomic, new_rows)):
            self.firsts.append(new_rows)
            items += new_rows[0]
        else:
            self._budget.spend(len(new_keys), len(path), on=first)
            self._open.add(id(first))
            for key, *column in zip(new_keys, *new_rows, strict=True):
                items.append(self.merge(column, olds.get(key, MISSING), (*path, key)))
            self._open.remove(id(first))
        inner = None
        if len(first) > NEWEST:
            inner = ContentWatch(self._met[start:], watch)
            self._met[start:] = inner.watched()  # for a long container around this one
        stored.containers[id(first)] = MergedContainer(first, rows if inner else [], inner, stored.tensors)
        outer_tensors.update(stored.tensors)
        stored.tensors = outer_tensors
        return items

    def _merge_tensors(self, parts: Sequence[Tensor], path: Path) -> Tensor:
        context = self._context
        known = self._known.get(id(parts[0]))
        if known is None:
            entry = StoredTensor(parts, self._judge(path, parts), context.batch)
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
            if id(parts[0]) not in context.shown or entry.axis is None:
                context.shown[id(parts[0])] = entry.merged(context.devices)
            shown = context.shown[id(parts[0])]
        entry.show(shown, self._stored.on_death)
        self._stored.tensors[id(parts[0])] = entry
        self._stored.recent.append(entry)
        self._met.append(parts[0])
        if entry.is_mean:
            self.means.append(parts)
        elif shown is parts[0] and len(parts) > 1:
            self.firsts.append(parts)
        return shown


def announce_guesses(site: Site, merger: Merger, stored: StoredValue, rebound: bool) -> None:
    """Warn if what the source shows may not be what one device holds."""
    if was_announced(site):
        return
    for entry in stored.recent:
        first = entry.parts[0]
        if rebound and entry.axis is None and len(entry.parts) > 1 and first.requires_grad and first.is_leaf:
            problem = "holds a tensor that requires a gradient and was made on each device, so each has a part of it"
            warn_guess(site, problem, "Or register it as a parameter before the first call.")
    is_due = stored.merges <= _ALWAYS_COMPARED or stored.merges.bit_count() == 1
    # Comparing plain numbers never waits.
    compared = [own for own in merger.firsts if is_due or _are_atomic(own[0] if type(own[0]) is list else own)]
    if any(map(differ, compared)):
        problem = "differs between devices, and shows only device 0's value"
        if_unread = 'If you never read it on the wrapped module, declare it "auto" to silence this.'
        if_total = site.advice("is a running total, to which the forward adds a count or a sum over its rows", '"sum"')
        warn_guess(site, problem, f"{if_unread} {if_total}")
    elif is_due and any(map(differ, merger.means)):
        problem = "differs between devices, and shows their mean weighted by shard size"
        if_total = 'If it is a running total, to which the forward adds a sum over its rows, declare it "sum".'
        if_mean = site.advice("is a mean over the rows", '"mean"')
        warn_guess(site, problem, f"{if_total} {if_mean}")


def _are_atomic(values: Sequence[Any]) -> bool:
    return not any(compound_mask(values))


def _items_for(keys: Sequence[Any], container: Any) -> list[Any]:
    return list(map(container.__getitem__, keys)) if is_dict(container) else list(container)
