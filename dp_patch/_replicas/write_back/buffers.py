"""From the replicas to the source: buffers, as updates of the source's own tensor objects."""

import functools
from collections import Counter
from collections.abc import Sequence
from itertools import compress, count
from operator import ne
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._common.values import MISSING, is_tensor
from dp_patch._common.warnings import warn_guess
from dp_patch._replicas.layout import table_of
from dp_patch._replicas.replica import Changes
from dp_patch._replicas.replica_set import ReplicaSet, SentValue, Step
from dp_patch._replicas.state import module_data, rules
from dp_patch._replicas.state.axes import split_advice
from dp_patch._replicas.state.batch import Batch
from dp_patch._replicas.state.inference import clone_inference_tensors
from dp_patch._replicas.tables import differing_names
from dp_patch._replicas.tracker import Key
from dp_patch._replicas.write_back.translation import STORED_IN_VMAP, BackTranslator, unwrapped, was_batched
from dp_patch._transport.fingerprint import same_bits


def record(replica_set: ReplicaSet) -> None:
    """Note what is needed to see later which buffers were edited."""
    if replica_set.snapshot.buffers:
        replica_set.buffer_versions = [_torch.versions(replica.buffers) for replica in replica_set.replicas]
        replica_set.buffer_extents = _extents(replica_set)
    names = replica_set.replicas[0].tables[_torch.NON_PERSISTENT]
    replica_set.non_persistent = {position: names[position].copy() for position in compress(count(), names)}


def _extents(replica_set: ReplicaSet) -> list[Any]:
    """Changes if a buffer of device 0 is resized, or pointed at other memory."""
    buffers = replica_set.replicas[0].buffers
    try:
        extents: list[Any] = list(map(Tensor.data_ptr, buffers))
    except RuntimeError:
        extents = [
            buffer.data_ptr() if buffer.layout is torch.strided else _torch.version(buffer) for buffer in buffers
        ]
    for place in replica_set.snapshot.tracker.resizable_buffers.intersection(range(len(buffers))):
        extents[place] = extents[place], buffers[place].shape, buffers[place].dtype
    return extents


class BufferWrites:
    def __init__(
        self, replica_set: ReplicaSet, batch: Batch, translators: Sequence[BackTranslator], changes: Sequence[Changes]
    ) -> None:
        self._replica_set, self._batch, self._translators = replica_set, batch, translators
        self._replicas = replica_set.replicas[: batch.replicas]
        self._rebound: dict[Key, set[int]] = {}
        for rank, (replica, own) in enumerate(zip(self._replicas, changes, strict=True)):
            for kind, position, before in own.tables:
                for name in differing_names(replica.tables[kind][position], before) if kind == _torch.BUFFERS else ():
                    self._rebound.setdefault((position, name), set()).add(rank)
        self._reshaped: set[Key] = set()
        if replica_set.snapshot.buffers and (extents := _extents(replica_set)) != replica_set.buffer_extents:
            layout, places = (
                replica_set.snapshot.buffer_layout,
                set(compress(count(), map(ne, extents, replica_set.buffer_extents))),
            )
            entries = zip(layout.owners, layout.names, layout.places, strict=True)
            self._reshaped = {(owner, name) for owner, name, place in entries if place in places}

    def were_edited(self, position: int, thorough: bool) -> bool:
        """Whether any replica rebound or edited a buffer of this module."""
        if position in self._owners_of_changed:
            return True
        places = self._places_by_owner.get(position, ()) if self._replicas[0].tables[_torch.BUFFERS][position] else ()
        for replica, versions in zip(self._replicas, self._replica_set.buffer_versions, strict=False):
            if any(_torch.version(replica.buffers[place]) != versions[place] for place in places):
                return True
        # Writes through `.data` leave no other trace than that the replicas now disagree.
        return thorough and not all(
            same_bits([replica.buffers[place] for replica in self._replicas]) for place in places
        )

    @functools.cached_property
    def _owners_of_changed(self) -> set[int]:
        return {owner for owner, _ in (*self._rebound, *self._reshaped)}

    @functools.cached_property
    def _places_by_owner(self) -> dict[int, list[int]]:
        layout, places = self._replica_set.snapshot.buffer_layout, dict[int, list[int]]()
        for owner, place in zip(layout.owners, layout.places, strict=True):
            places.setdefault(owner, []).extend([place] if place >= 0 else [])
        return places

    def plan(self) -> list[Step]:
        replica_set = self._replica_set
        steps: list[Step] = []
        for key in dict.fromkeys([*self._rebound, *self._reshaped, *replica_set.buffers]):
            source, old = replica_set.sources[key[0]], replica_set.source_buffers.get(key, MISSING)
            if source is None or replica_set.rule(key).shared:
                continue
            if table_of(source, _torch.BUFFERS).get(key[1], MISSING) is not old:
                replica_set.note(key, "auto", "changed on the source during the call, which wins")
                continue
            new = self._new_value(key, old)
            if new is not old:
                steps.append(functools.partial(self._store, key, old, new))
        return steps + self._plan_persistence()

    def _new_value(self, key: Key, old: Any) -> Any:
        replica_set, rule, sent = self._replica_set, self._replica_set.rule(key), self._replica_set.buffers.get(key)
        values = [replica.tables[_torch.BUFFERS][key[0]].get(key[1], MISSING) for replica in self._replicas]
        parts, device_0 = list(map(unwrapped, values)), replica_set.devices[0]
        if was_batched(values, parts):
            replica_set.note(key, "stock", STORED_IN_VMAP)
            return old
        if rule.reduce:
            replica_set.note(key, rule.label, "declared")
            replica_set.buffers.setdefault(key, SentValue(rule, old, []))  # in case they run again
            new = rules.reduce(rule, replica_set.site(key), old, parts, self._batch.weights, device_0)
            rounded = (
                is_tensor(new) and new.is_floating_point() and is_tensor(parts[0]) and not parts[0].is_floating_point()
            )
            return new.round().to(parts[0].dtype) if rounded else new
        if sent and key not in self._rebound and key not in self._reshaped and not _may_be_edited(sent):
            return old
        axis = self._batch_axis(key, rule, old, parts)
        if axis is not None:
            replica_set.note(key, rule.label, f"a buffer, concatenated along batch axis {axis}")
            return torch.cat([part.to(device_0) for part in parts], axis)
        replica_set.note(key, "first", "a buffer that was assigned; the source takes device 0's")
        if key not in self._reshaped and self._translators[0].is_member(parts[0]):
            member = self._translators[0].counterpart(parts[0])
            if member is not old:
                replica_set.aliased.update((id(member), id(old)))
            return member
        return parts[0]

    def _batch_axis(self, key: Key, rule: rules.Rule, old: Any, parts: list[Any]) -> int | None:
        if key in self._replica_set.known_axes:  # a judged call whose buffer has the batch stays exact
            return None
        if not all(map(is_tensor, parts)) or (parts[0].ndim == 0 and rule.dim is None):
            return None
        site, axes = self._replica_set.site(key), module_data.axes_of(self._replica_set.sources[key[0]], key[1])
        was_known = bool(axes.known)
        axes.note_users_value(old)
        axis = axes.judge((), parts, self._batch, rule, site)
        if axis is not None and not was_known:
            module_data.announce_change()
        if axis is not None and not rule.declared:
            problem = (
                f'is a buffer whose axis {axis} is as long as a shard. Rule "auto" concatenates it, which shapes the '
                "state_dict"
            )
            warn_guess(site, problem, split_advice(site, "has a row for each sample", axis))
        return axis

    def _store(self, key: Key, old: Any, new: Any) -> None:
        replica_set, (position, name) = self._replica_set, key
        table = getattr(replica_set.sources[position], _torch.BUFFERS)
        if is_tensor(new) and not replica_set.snapshot.is_member(new):
            # A buffer off device 0 would make the next call fail.
            new = clone_inference_tensors(new.to(replica_set.devices[0]))
            in_place = 0 not in self._rebound.get(key, ())
            if is_tensor(old) and (in_place or not self._is_aliased(old)) and _torch.can_swap_data(old, new):
                # Graphs have saved the replicas' tensors, which keep the old memory. A copy into it corrupts them.
                old.data = new
                vars(old).update(vars(new))
                new = old
        if new is MISSING:
            table.pop(name, None)
            replica_set.source_buffers.pop(key, None)
        else:
            table[name] = replica_set.source_buffers[key] = new

    def _is_aliased(self, buffer: Tensor) -> bool:
        return id(buffer) in self._replica_set.aliased or self._registrations[id(buffer)] > 1

    @functools.cached_property
    def _registrations(self) -> Counter[int]:
        return Counter(map(id, self._replica_set.source_buffers.values()))

    def _plan_persistence(self) -> list[Step]:
        replica_set, now = self._replica_set, self._replicas[0].tables[_torch.NON_PERSISTENT]
        steps: list[Step] = []
        for position in {*compress(count(), now), *replica_set.non_persistent}:
            before = replica_set.non_persistent.get(position, set())
            if replica_set.sources[position] is not None and now[position] != before:
                steps.append(functools.partial(_update_set, replica_set.sources[position], before, now[position]))
        return steps


def _may_be_edited(sent: SentValue) -> bool:
    """Shards without a graph may have been edited through ``.data``, and merging them again does no harm."""
    has_graph = any(shard.requires_grad for shard in sent.values)
    return sent.becomes_own and (not has_graph or any(detector.changed() for detector in sent.own_detectors))


def _update_set(module: torch.nn.Module, before: set[str], now: set[str]) -> None:
    names = vars(module)[_torch.NON_PERSISTENT]
    names.difference_update(before - now)
    names.update(now - before)
