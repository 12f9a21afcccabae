"""From the source to the replicas: the attributes, buffers and hooks that they cannot simply share.

Each replica gets its own value from the last call, or else a copy of the source's. Then references are translated.
"""

import functools
from collections.abc import Callable
from itertools import chain, compress
from typing import Any

import torch

from dp_patch import _torch
from dp_patch._common.values import MISSING, Path, compound_mask, is_container, is_mutable, is_tensor
from dp_patch._common.walk import TooLarge, tensors_in, visit, warn_too_large
from dp_patch._replicas.copy_attributes.distribute import Cut, Distributor, find_cuts
from dp_patch._replicas.filing import translate_hook
from dp_patch._replicas.references import Tracer, Translator
from dp_patch._replicas.replica import Replica
from dp_patch._replicas.replica_set import ReplicaSet, SentValue
from dp_patch._replicas.state import module_data, rules
from dp_patch._replicas.state.edits import EditDetector
from dp_patch._replicas.state.hidden import is_bound_to_a_device
from dp_patch._replicas.state.stored import NEVER_UNSET, Ownership, StoredTensor, StoredValue
from dp_patch._replicas.tables import Key, all_values
from dp_patch._replicas.tracker import HOOK, Needs
from dp_patch._transport.copies import bytes_in

_STORED = Needs(data=True, refers=False)  # of a value that the replicas have written


def copy_attributes(replica_set: ReplicaSet) -> None:
    state = replica_set.snapshot
    has_tensor_attributes = any(map(vars, state.tensors))
    if not (state.needs or state.stored or state.hooks or state.tracker.ruled_buffers or has_tensor_attributes):
        state.tracker.forget_ways()  # they would keep alive what a removed hook has held
        return
    with replica_set.locked(), _torch.outside_inference_mode(grad=replica_set.transport.differentiable):
        _Sender(replica_set).send_all()


def copy_again(replica_set: ReplicaSet, is_outdated: Callable[[SentValue], bool]) -> None:
    """For replicas that were made before their batch was known, or that run again."""
    with replica_set.locked(), _torch.outside_inference_mode(grad=torch.is_grad_enabled()):
        _Sender(replica_set).send_again(is_outdated)


class _Sender:
    """Its tables go by the id of the source's value. What many layers share is sent once, and stays shared."""

    def __init__(self, replica_set: ReplicaSet) -> None:
        self._set = replica_set
        self._state = state = replica_set.snapshot
        self._hooks = state.tracker.referring_hooks(state)  # first, since it may find that a dead end is none
        self._tracer = Tracer(state.is_followed, state.helpers, state.tracker.dead_ends, state.tracker.searched)
        self._moved: dict[int, list[Any]] = {}
        self._copied: dict[int, list[Any]] = {}
        self._buffers: dict[int, SentValue] = {}

    @functools.cached_property
    def _distributors(self) -> list[Distributor]:
        devices = self._set.devices
        return [Distributor(devices[0], own, rank, self._state.is_member) for rank, own in enumerate(devices)]

    def send_all(self) -> None:
        state = self._state
        for key in state.tracker.ruled_buffers:
            self._send_buffer(key)
        # Private containers go first, because hooks and closures that hold them must find the replica's.
        for key in sorted([*state.needs, *state.stored], key=lambda key: not self._set.rule(key).private):
            self._send_attribute(key)
        for place, number, hook in self._hooks:
            self._send_hook(place, number, hook)
        self._send_tensor_attributes()
        state.tracker.dead_ends = self._tracer.dead_ends()

    def send_again(self, is_outdated: Callable[[SentValue], bool]) -> None:
        for key, sent in self._set.buffers.items():
            if is_outdated(sent):
                self._send_buffer(key)
        for key, sent in self._set.attributes.items():
            if is_outdated(sent) and not any(key in presets for presets in self._set.presets):
                self._send_attribute(key)

    def _send_buffer(self, key: Key) -> None:
        buffer = self._set.source_buffers.get(key)
        if buffer is None:
            return
        if id(buffer) not in self._buffers:
            alias = buffer.view_as(buffer) if torch.is_grad_enabled() and buffer.requires_grad else buffer.detach()
            sent = self._buffers[id(buffer)] = self._fresh_values(key, alias)
            sent.own_detectors = list(map(EditDetector, sent.values))
        sent = self._set.buffers[key] = self._buffers[id(buffer)]
        place = self._state.buffer_layout.place_of.get(id(buffer))
        for replica, value in zip(self._set.replicas, sent.values, strict=True):
            replica.buffer_tables[key[0]][key[1]] = value
            if place is not None:
                replica.buffers[place] = replica.counterparts[id(buffer)] = value

    def _send_attribute(self, key: Key) -> None:
        replica_set = self._set
        position, name = key
        value = self._state.value_of(key)
        needs = self._state.needs.get(key, _STORED)
        try:
            if key in self._state.stored:
                sent = self._stored_values(key, value, self._state.stored[key])
            elif needs.data:
                sent = self._fresh_values(key, value)
            else:
                sent = self._same_for_all(replica_set.rule(key), value)
        except TooLarge:
            warn_too_large(replica_set.site(key), "all replicas share it as it is")
            sent = self._same_for_all(rules.RULES["stock"], value)
        if (sent.refers or needs.refers) and not sent.rule.shared:
            if sent.rule.private or sent.becomes_own or needs is _STORED:
                # The tracker has not seen the replicas' own values, so nothing that it knows holds for them.
                self._translate(key, sent.values, Tracer(self._state.is_followed, self._state.helpers))
            else:
                self._follow(key, sent)
        elif not (sent.stored or replica_set.is_noted(key)) and any(own is not value for own in sent.values):
            replica_set.note(key, "names device 0, so it is moved on every call", "move")
        for replica, own in zip(replica_set.replicas, sent.values, strict=True):
            replica.assign(position, name, own)
            if sent.rule.private and id(origin := self._state.origin_of(key)) in self._state.private_containers:
                replica.counterparts[id(origin)] = dict.get(replica.dicts[position], name)
        sent.values = []  # every reference counts in telling who holds the replicas
        replica_set.attributes[key] = sent

    def _send_hook(self, place: int, number: int, hook: Any) -> None:
        key = place % len(self._set.sources), HOOK
        sent = self._set.attributes.get(key) or SentValue(rules.AUTO, hook, [])
        sent.values = [hook] * len(self._set.replicas)
        self._follow(key, sent)
        for replica, own in zip(self._set.replicas, sent.values, strict=True):
            if number in replica.hook_tables[place]:  # a module's own replication may have left it out
                replica.hook_tables[place][number] = own
        sent.values = []
        if sent.copies:  # a write to those would be lost
            self._set.attributes[key] = sent

    def _send_tensor_attributes(self) -> None:
        """Give the copies of parameters and buffers the attributes of the source's. Mutable objects stay shared."""
        tables: list[Any] = list(map(vars, self._state.tensors))
        rows = [replica.tensors for replica in self._set.replicas]
        for row in rows:
            for copy, table in compress(zip(row, tables, strict=True), tables):
                vars(copy).update(table)
        if not any(compound_mask(all_values(tables))):  # they are mostly flags
            return
        for place, table in enumerate(tables):
            for name, value in list(table.items()):
                if not is_mutable(value):
                    for row, own in zip(rows, self._carried((0, name), value), strict=True):
                        vars(row[place])[name] = own

    def _carried(self, key: Key, value: Any) -> list[Any]:
        """Each replica's version of an attribute of a tensor."""
        try:
            values = self._move(value)
        except TooLarge:
            return [value] * len(self._set.replicas)
        self._translate(key, values, self._tracer)
        return values

    def _follow(self, key: Key, sent: SentValue) -> None:
        """Translate a value that stays the source's. Writes to the copies would be lost, so they are watched."""
        sent.copies += [EditDetector(copy, deep=False) for copy in self._translate(key, sent.values, self._tracer)]
        if not self._set.is_noted(key):
            self._set.note(key, "refers to the model, so each replica gets its own", "follow")

    def _translate(self, key: Key, values: list[Any], tracer: Tracer) -> list[Any]:
        """Point each of ``values`` at its replica, in place. Returns the mutable objects that were newly copied."""
        copies = []
        for rank, (replica, value) in enumerate(zip(self._set.replicas, values, strict=True)):
            if self._set.tracker.leads_to_model(tracer, value, key, may_be_helper=tracer is not self._tracer):
                translator = self._translator_for(replica)
                earlier = len(translator.writable)
                if key[1] == HOOK:
                    values[rank] = translate_hook(value, tracer, translator, self._set.module_layout, replica)
                else:
                    values[rank] = translator.translate(value, tracer)
                copies += translator.writable[earlier:]
        return copies

    def _translator_for(self, replica: Replica) -> Translator:
        """It lasts for the call, so that what is one object on the source stays one."""
        if replica.translator is None:
            counterparts = replica.counterparts
            aliased = self._set.aliased
            sources = map(id, self._state.tensors + self._set.sources)
            counterparts.update(zip(sources, replica.tensors + replica.modules, strict=True))

            def counterpart(member: object) -> Any:
                """It must hold neither the replica, which will own it, nor the set."""
                aliased.add(id(member))
                return counterparts.get(id(member), member)

            replica.translator = Translator(counterpart)
        return replica.translator

    def _same_for_all(self, rule: rules.Rule, value: Any) -> SentValue:
        return SentValue(rule, value, [value] * len(self._set.replicas))

    def _stored_values(self, key: Key, shown: Any, stored: StoredValue) -> SentValue:
        """The replicas' own values, unless something calls for starting from the merged one."""
        rule = self._set.rule(key)
        devices = self._set.devices
        is_usable = not (rule.reduce or rule.shared) and stored.catch_up_with(shown) and stored.devices[0] == devices[0]
        if not is_usable or stored.is_split_otherwise(self._set.batch):
            sent = self._fresh_values(key, shown, stored)
            sent.refers = True
            return sent
        sent = SentValue(rule, shown, [], refers=stored.refers, stored=stored, tensors=stored.tensors)
        sent.depends_on_batch = any(entry.axis is not None for entry in stored.recent)
        for rank, device in enumerate(devices):
            if rank < len(stored.parts) and stored.devices[rank] == device:
                sent.values.append(stored.parts[rank])
            else:
                sent.values.append(self._catch_up(stored, rank))
                sent.becomes_own = True
        if stored.refers and any(map(is_mutable, sent.values)):
            sent.becomes_own = True  # translation copies them, so edits would be lost otherwise
        elif len(devices) < len(stored.parts):
            # Those who sit out must catch up. Short batches are rare, so this may wait for the device.
            objects = stored.ownership.objects
            sent.own_detectors = [EditDetector(value, bits=True, objects=objects) for value in sent.values]
        return sent

    def _catch_up(self, stored: StoredValue, rank: int) -> Any:
        """For a replica that has no value on its device: a copy of the one that it had elsewhere, or of device 0's."""
        if rank < len(stored.parts):
            distributor = Distributor(stored.devices[rank], self._set.devices[rank], rank, self._state.is_member)
            ownership = Ownership(set(), stored.ownership.shared)
            return distributor.copy(stored.parts[rank], {}, private=True, ownership=ownership)
        if stored.unset_as is not NEVER_UNSET and is_bound_to_a_device(stored.parts[0]):
            return stored.unset_as  # it cannot be moved, so let the replica build its own
        # It gets back the shards that it had before it sat out.
        earlier = {key: entry.parts[rank] for key, entry in stored.tensors.items() if rank < len(entry.parts)}
        distributor = Distributor(stored.devices[0], self._set.devices[rank], rank, self._state.is_member)
        return distributor.copy(stored.parts[0], {}, private=True, ready=earlier, ownership=stored.ownership)

    def _fresh_values(self, key: Key, value: Any, outdated: StoredValue | None = None) -> SentValue:
        """Versions of a value that the source holds whole. If the replicas had their own, they get their own again."""
        replica_set = self._set
        batch = replica_set.batch
        rule = replica_set.rule(key)
        sent = self._same_for_all(rule, value)
        if rule.shared or value is MISSING:
            return sent
        axes = None if rule.reduce else module_data.batch_axes_of(replica_set.sources[key[0]], key[1])
        sent.depends_on_batch = rule.dim is not None or axes is not None
        may_be_cut = sent.depends_on_batch and batch.replicas
        cuts = find_cuts(value, rule, axes, batch, replica_set.site(key)) if may_be_cut else {}
        sent.becomes_own = bool(cuts or rule.private or outdated) and not rule.reduce
        if outdated and not rule.private:
            sent.values = self._copy_stored(value, cuts, outdated)
        elif cuts or rule.private:
            sent.values = [own.copy(value, cuts, rule.private) for own in self._distributors]
            if rule.private and not rule.reduce and not is_container(value):
                sent.values = list(map(Distributor.copy_object, self._distributors, sent.values))
        else:
            is_watched = not rule.declared and id(value) not in self._moved  # under the first of its names
            sent.values = self._move(value)
            if is_watched:
                self._watch_moved(key, sent)
        if may_be_cut:
            # A tensor that was cut stands behind its parts. One that was not has no batch axis, however long it is.
            rows = list(map(tensors_in, sent.values))
            for path, tensor in tensors_in(value).items():
                entry = StoredTensor([row[path] for row in rows], cuts[path].axis if path in cuts else None, batch)
                sent.tensors[id(entry.parts[0])] = entry
                if path in cuts:
                    entry.show(tensor)
        return sent

    def _copy_stored(self, shown: Any, cuts: dict[Path, Cut], stored: StoredValue) -> list[Any]:
        if not (is_mutable(shown) and id(shown) in self._copied):  # a container under two names stays one
            # The user may have put in another of the source's containers.
            ownership = Ownership(stored.ownership.objects, self._shared_attributes | stored.ownership.shared)
            ownership.shared.discard(id(shown))
            self._copied[id(shown)] = [own.copy(shown, cuts, False, ownership=ownership) for own in self._distributors]
        values = list(self._copied[id(shown)])
        for rank, device in enumerate(self._set.devices):
            if rank and stored.unset_as is not NEVER_UNSET and is_bound_to_a_device(values[rank], other_than=device):
                values[rank] = stored.unset_as  # it cannot be moved, so let the replica build its own
        return values

    @functools.cached_property
    def _shared_attributes(self) -> set[int]:
        return self._state.tracker.shared_ids()

    def _move(self, value: Any) -> list[Any]:
        if id(value) not in self._moved:
            self._moved[id(value)] = [distributor.move(value) for distributor in self._distributors]
        return list(self._moved[id(value)])

    def _watch_moved(self, key: Key, sent: SentValue) -> None:
        """Note what ``lost_writes`` has to know of the tensors that were moved."""
        leaves = chain.from_iterable(visit(own, tuples_only=True).values() for own in sent.values)
        moved = [
            leaf
            for leaf in filter(is_tensor, leaves)
            if leaf.device in self._set.devices and not self._state.is_member(leaf)
        ]
        if moved:
            # Writes through `.data` show only in the bits. Those are worth a host sync in the first call alone.
            sent.moved = EditDetector(moved, bits=not self._set.is_noted(key))
            sent.moved_bytes = bytes_in(moved) // len(sent.values)
