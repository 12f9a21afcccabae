"""From the replicas to the source: buffers, as updates of the source's own tensor objects."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._common.values import MISSING, is_tensor
from dp_patch._replicas.layout import table_of
from dp_patch._replicas.replica import Changes
from dp_patch._replicas.replica_set import ReplicaSet, SentValue
from dp_patch._replicas.state import module_data, rules
from dp_patch._replicas.state.axes import warn_of_axis
from dp_patch._replicas.state.inference import clone_inference_tensors
from dp_patch._replicas.tables import Key, differing_names, filled_copies
from dp_patch._replicas.write_back.translation import is_dropped_for_vmap, unwrapped
from dp_patch._transport.fingerprint import same_bits


def record(replica_set: ReplicaSet) -> None:
    """Note what is needed to see later which buffers were edited."""
    replica_set.buffer_versions = [_torch.versions(replica.buffers) for replica in replica_set.replicas]
    replica_set.buffer_extents = _extents(replica_set)
    replica_set.non_persistent = filled_copies(replica_set.first.tables[_torch.NON_PERSISTENT])


def _extents(replica_set: ReplicaSet) -> list[Any]:
    """Changes if a buffer of device 0 is resized, or pointed at other memory."""
    buffers = replica_set.first.buffers
    try:
        extents: list[Any] = list(map(Tensor.data_ptr, buffers))
    except RuntimeError:  # one is sparse
        extents = [own.data_ptr() if own.layout is torch.strided else _torch.version(own) for own in buffers]
    for place in replica_set.snapshot.resizable_buffers:
        extents[place] = extents[place], buffers[place].shape, buffers[place].dtype
    return extents


class BufferWrites:
    """Plans what the source takes for each buffer that a replica has rebound or resized, or that has a rule."""

    def __init__(self, replica_set: ReplicaSet, changes: Sequence[Changes]) -> None:
        self._set = replica_set
        self._rebound: dict[Key, set[int]] = {}  # with the replicas that have done it
        for rank, own in enumerate(changes):
            for kind, position, before in own.tables:
                if kind == _torch.BUFFERS:
                    for name in differing_names(replica_set.replicas[rank].tables[kind][position], before):
                        self._rebound.setdefault((position, name), set()).add(rank)
        self._reshaped: set[Key] = set()
        earlier = replica_set.buffer_extents
        if (extents := _extents(replica_set)) != earlier:
            places = replica_set.snapshot.buffer_layout.places
            self._reshaped = {key for key, place in places.items() if place >= 0 and extents[place] != earlier[place]}
        self._owners_of_changed = {position for position, _ in (*self._rebound, *self._reshaped)}

    def were_edited(self, position: int, thorough: bool) -> bool:
        """Whether any replica rebound or edited a buffer of this module. Being ``thorough`` waits for the devices."""
        if position in self._owners_of_changed:
            return True
        replica_set = self._set
        for name in replica_set.first.buffer_tables[position]:
            place = replica_set.snapshot.buffer_layout.places.get((position, name), -1)
            if place >= 0:
                copies = [replica.buffers[place] for replica in replica_set.active]
                before = [versions[place] for versions in replica_set.buffer_versions[: len(copies)]]
                # Writes through `.data` leave no other trace than that the replicas now disagree.
                if _torch.versions(copies) != before or (thorough and not same_bits(copies)):
                    return True
        return False

    def plan(self) -> None:
        replica_set = self._set
        for key in dict.fromkeys([*self._rebound, *self._reshaped, *replica_set.buffers]):
            source = replica_set.sources[key[0]]
            old = replica_set.source_buffers.get(key, MISSING)
            if source is None or replica_set.rule(key).shared:
                continue
            if table_of(source, _torch.BUFFERS).get(key[1], MISSING) is not old:
                replica_set.note(key, "changed on the source during the call, which wins")
            elif (new := self._new_value(key, old)) is not old:
                replica_set.plan(self._store, key, old, new)
        self._plan_persistence()

    def _new_value(self, key: Key, old: Any) -> Any:
        replica_set = self._set
        rule = replica_set.rule(key)
        device_0 = replica_set.devices[0]
        values = [replica.buffer_tables[key[0]].get(key[1], MISSING) for replica in replica_set.active]
        if is_dropped_for_vmap(replica_set, key, values):
            return old
        parts = list(map(unwrapped, values))
        first = parts[0]
        if rule.reduce:
            replica_set.note(key, "declared")
            replica_set.buffers.setdefault(key, SentValue(rule, old, []))  # in case they run again
            new = rules.reduce(rule, replica_set.site(key), old, parts, replica_set.batch.weights, device_0)
            if is_tensor(new) and is_tensor(first) and new.is_floating_point() and not first.is_floating_point():
                return new.round().to(first.dtype)
            return new
        if key not in self._rebound and key not in self._reshaped and not _may_be_edited(replica_set.buffers[key]):
            return old
        axis = self._batch_axis(key, rule, old, parts)
        if axis is not None:
            replica_set.note(key, f"a buffer, concatenated along batch axis {axis}")
            return torch.cat([part.to(device_0) for part in parts], axis)
        replica_set.note(key, "a buffer that was assigned; the source takes device 0's", "first")
        if key in self._reshaped:
            return first
        member = replica_set.source_of(replica_set.first, first)
        if member is not first and member is not old:  # it was given another of the model's tensors
            replica_set.aliased.update((id(member), id(old)))
        return member

    def _batch_axis(self, key: Key, rule: rules.Rule, old: Any, parts: list[Any]) -> int | None:
        if key in self._set.known_axes:  # a judged call whose buffer has the batch stays exact
            return None
        if not all(map(is_tensor, parts)) or (parts[0].ndim == 0 and rule.dim is None):
            return None
        site = self._set.site(key)
        axes = module_data.axes_of(self._set.sources[key[0]], key[1])
        was_known = bool(axes.known)
        axes.note_users_value(old)
        axis = axes.judge((), parts, self._set.batch, rule, site)
        if axis is not None and not was_known:
            module_data.announce_change()
        if axis is not None and not rule.declared:
            problem = f'is a buffer whose axis {axis} is as long as a shard. Rule "auto" concatenates it'
            warn_of_axis(site, f"{problem}, which shapes the state_dict", axis)
        return axis

    def _store(self, key: Key, old: Any, new: Any) -> None:
        replica_set = self._set
        table = getattr(replica_set.sources[key[0]], _torch.BUFFERS)
        if is_tensor(new) and not replica_set.snapshot.is_member(new):
            # A buffer off device 0 would make the next call fail.
            new = clone_inference_tensors(new.to(replica_set.devices[0]))
            was_rebound = 0 in self._rebound.get(key, ())
            must_keep_old = was_rebound and (id(old) in replica_set.aliased or self._registrations[id(old)] > 1)
            if is_tensor(old) and not must_keep_old and _torch.can_swap_data(old, new):
                # Graphs have saved the replicas' tensors, which keep the old memory. A copy into it corrupts them.
                old.data = new
                vars(old).update(vars(new))
                new = old
        if new is MISSING:
            table.pop(key[1], None)
            replica_set.source_buffers.pop(key, None)
        else:
            table[key[1]] = replica_set.source_buffers[key] = new

    @functools.cached_property
    def _registrations(self) -> Counter[int]:
        return Counter(map(id, self._set.source_buffers.values()))

    def _plan_persistence(self) -> None:
        replica_set = self._set
        now = replica_set.first.tables[_torch.NON_PERSISTENT]
        for position in filled_copies(now) | replica_set.non_persistent:
            before = replica_set.non_persistent.get(position, set())
            if replica_set.sources[position] is not None and now[position] != before:
                replica_set.plan(_update_set, replica_set.sources[position], before, now[position])


def _may_be_edited(sent: SentValue) -> bool:
    """Shards without a graph may have been edited through ``.data``, and merging them again does no harm."""
    has_graph = any(shard.requires_grad for shard in sent.values)
    return sent.becomes_own and (not has_graph or sent.were_own_values_edited())


def _update_set(module: torch.nn.Module, before: set[str], now: set[str]) -> None:
    names = vars(module)[_torch.NON_PERSISTENT]
    names.difference_update(before - now)
    names.update(now - before)
