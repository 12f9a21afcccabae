"""Each replica's version of an attribute or buffer: its own value from the last call, or a copy of the source's."""

import functools
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch

from dp_patch import _torch
from dp_patch._common.values import MISSING, Path, is_container, is_mutable, is_tensor
from dp_patch._common.walk import TooLarge, tensors_in, visit, warn_too_large
from dp_patch._replicas.copy_attributes.distribute import Cut, Distributor, find_cuts
from dp_patch._replicas.copy_attributes.translation import Translation
from dp_patch._replicas.replica_set import ReplicaSet, SentValue
from dp_patch._replicas.state import module_data, rules
from dp_patch._replicas.state.batch import Batch
from dp_patch._replicas.state.edits import EditDetector
from dp_patch._replicas.state.hidden import is_bound_to_a_device
from dp_patch._replicas.state.stored_tensor import StoredTensor
from dp_patch._replicas.state.stored_value import NEVER_UNSET, Ownership, StoredValue
from dp_patch._replicas.tracker import Key, Needs
from dp_patch._transport.copies import bytes_in

_OWN = Needs(data=True, refers=False)


class AttributeSender:
    """Gives each replica its version of everything that the tracker has marked."""

    def __init__(self, replica_set: ReplicaSet) -> None:
        self._replica_set = replica_set
        self._moved: dict[int, list[Any]] = {}
        self._copied: dict[int, list[Any]] = {}
        # A value that many layers share is looked at once.
        self._watched: dict[int, tuple[EditDetector | None, int]] = {}
        self._hooks = replica_set.snapshot.tracker.referring_hooks(replica_set.snapshot)
        self._buffers: dict[int, SentValue] = {}  # a buffer that is registered twice is given once
        self._translation = Translation(replica_set)

    @functools.cached_property
    def _distributors(self) -> list[Distributor]:
        devices, is_member = self._replica_set.devices, self._replica_set.snapshot.is_member
        return [Distributor(devices[0], device, rank, is_member, tuple(devices)) for rank, device in enumerate(devices)]

    def send_all(self) -> None:
        replica_set, snapshot = self._replica_set, self._replica_set.snapshot
        for entry in snapshot.tracker.ruled_buffers:
            self._send_buffer((snapshot.buffer_layout.owners[entry], snapshot.buffer_layout.names[entry]))
        for position, name, needs in snapshot.needs:
            replica_set.attributes[position, name] = self._send(
                (position, name), snapshot.attributes[position][name], needs
            )
        for (position, name), stored in snapshot.stored.items():
            shown = snapshot.attributes[position].get(name, MISSING)
            replica_set.attributes[position, name] = self._send((position, name), shown, _OWN, stored)
        # Private containers go first, because hooks and closures that hold them must find the replica's.
        for key, sent in sorted(replica_set.attributes.items(), key=lambda item: not item[1].rule.private):
            self._deliver(key, sent)
            if sent.rule.private:
                self._translation.add_private_container(snapshot.origin_of(key), key)
        self._translation.translate_hooks(self._hooks)
        self._translation.copy_tensor_attributes(
            snapshot.parameters, [t.parameters for t in replica_set.replicas], self._move
        )
        self._translation.copy_tensor_attributes(
            snapshot.buffers, [t.buffers for t in replica_set.replicas], self._move
        )
        snapshot.tracker.dead_ends = self._translation.tracer.dead_ends()

    def send_again(self, wanted: Callable[[SentValue], bool]) -> None:
        replica_set = self._replica_set
        for key in [key for key, sent in replica_set.buffers.items() if wanted(sent)]:
            self._send_buffer(key)
        for key, earlier in list(replica_set.attributes.items()):
            if wanted(earlier) and earlier.needs and not any(key in presets for presets in replica_set.presets):
                value = replica_set.snapshot.attributes[key[0]].get(key[1], MISSING)
                replica_set.attributes[key] = sent = self._send(
                    key, value, earlier.needs, replica_set.snapshot.stored.get(key)
                )
                self._deliver(key, sent)

    def _send_buffer(self, key: Key) -> None:
        replica_set = self._replica_set
        buffer = replica_set.source_buffers.get(key)
        if buffer is None or replica_set.rule(key).shared:
            return
        twin = self._buffers.get(id(buffer))
        if twin is None:
            alias = buffer.view_as(buffer) if torch.is_grad_enabled() and buffer.requires_grad else buffer.detach()
            twin = self._buffers[id(buffer)] = self._send_fresh(key, alias)
            twin.source, twin.moved = buffer, None
            twin.own_detectors = [EditDetector(value) for value in twin.values]
        replica_set.buffers[key] = twin
        place = replica_set.snapshot.buffer_layout.place_of.get(id(buffer))
        for replica, value in zip(replica_set.replicas, twin.values, strict=True):
            replica.tables[_torch.BUFFERS][key[0]][key[1]] = value
            if place is not None:
                replica.buffers[place] = value

    def _send(self, key: Key, value: Any, needs: Needs, stored: StoredValue | None = None) -> SentValue:
        try:
            if stored:
                sent = self._send_stored(key, value, stored)
            elif needs.data:
                sent = self._send_fresh(key, value)
            else:
                sent = SentValue(self._replica_set.rule(key), value, [value] * len(self._distributors))
        except TooLarge:
            warn_too_large(self._replica_set.site(key), "all replicas share it as it is")
            return SentValue(rules.RULES["stock"], value, [value] * len(self._distributors))
        sent.needs, sent.refers = needs, (sent.refers or needs.refers) and not sent.rule.shared
        return sent

    def _send_stored(self, key: Key, shown: Any, stored: StoredValue) -> SentValue:
        """The replicas' own values, unless something calls for starting from the merged one."""
        replica_set, rule = self._replica_set, self._replica_set.rule(key)
        if rule.reduce or rule.shared or not stored.catch_up_with(shown) or self._is_split_differently(stored):
            sent = self._send_fresh(key, shown, stored)
            sent.refers = True
            return sent
        sent = SentValue(rule, shown, [], refers=stored.refers, stored=stored, tensors=stored.tensors)
        sent.depends_on_batch = any(entry.axis is not None for entry in stored.recent)
        own = len(stored.parts)
        for rank, device in enumerate(replica_set.devices):
            in_place = rank < own and stored.devices[rank] == device
            sent.values.append(stored.parts[rank] if in_place else self._catch_up(sent, stored, rank))
            sent.becomes_own |= not in_place
        if stored.refers and any(map(is_mutable, sent.values)):
            sent.becomes_own = True  # translation copies them, so edits would be lost otherwise
        elif len(replica_set.devices) < own:
            # Those who sit out must catch up. Short batches are rare, so this may wait for the device.
            objects = stored.ownership.objects
            sent.own_detectors = [EditDetector(value, bits=True, objects=objects) for value in sent.values]
        return sent

    def _catch_up(self, sent: SentValue, stored: StoredValue, rank: int) -> Any:
        """A copy of the value that this replica or else device 0 had, with the shards that it had before it sat out."""
        model = rank if rank < len(stored.parts) else 0
        if rank != model and stored.unset_as is not NEVER_UNSET and is_bound_to_a_device(stored.parts[model]):
            return stored.unset_as  # it cannot be moved, so let the replica build its own
        earlier = {key: own.parts[rank] for key, own in stored.tensors.items() if model < rank < len(own.parts)}
        device = self._replica_set.devices[rank]
        distributor = Distributor(stored.devices[model], device, rank, self._replica_set.snapshot.is_member)
        ownership = Ownership(stored.ownership.objects if model < rank else set(), stored.ownership.shared)
        value = distributor.copy(stored.parts[model], {}, rank > 0, earlier, ownership)
        if rank == 0:  # tensors go by device 0's tensors, which are new ones here
            pairs = zip(tensors_in(stored.parts[0]).values(), tensors_in(value).values(), strict=True)
            sent.tensors = {id(new): stored.tensors[id(old)] for old, new in pairs if id(old) in stored.tensors}
        return value

    def _is_split_differently(self, stored: StoredValue) -> bool:
        """Whether these are the rows of a batch of the same size, divided another way."""
        batch = self._replica_set.batch
        earlier = {entry.batch.weights for entry in stored.recent if entry.axis is not None}
        return batch is not None and any(batch.split_of(sum(sizes)) not in (None, sizes) for sizes in earlier)

    def _send_fresh(self, key: Key, value: Any, outdated: StoredValue | None = None) -> SentValue:
        """Versions of a value that the source holds whole. If the replicas had their own, they get their own again."""
        replica_set, rule = self._replica_set, self._replica_set.rule(key)
        sent = SentValue(rule, value, [value] * len(self._distributors))
        if rule.shared or value is MISSING:
            return sent
        if rule.reduce:
            rules.check_reducible(rule, replica_set.site(key), value)
        axes = None if rule.reduce else module_data.batch_axes_of(replica_set.sources[key[0]], key[1])
        sent.depends_on_batch = rule.dim is not None or axes is not None
        batch = replica_set.batch if sent.depends_on_batch else None
        cuts = find_cuts(value, rule, axes, batch, replica_set.site(key)) if batch else {}
        if cuts or rule.private or outdated:
            if outdated and not rule.private:
                sent.values = self._copy_stored(value, cuts, outdated)
            else:
                sent.values = [own.copy(value, cuts, rule.private) for own in self._distributors]
            if rule.private and not rule.reduce and not is_container(value):
                sent.values = [d.copy_object(item) for d, item in zip(self._distributors, sent.values, strict=True)]
            sent.becomes_own = not rule.reduce
        else:
            sent.values = self._move(value)
            if id(value) not in self._watched:
                leaves = chain.from_iterable(visit(own, tuples_only=True).values() for own in sent.values)
                moved = list(filter(self._was_moved, leaves))
                # Writes through `.data` show only in the bits. Those are worth a host sync in the first call alone.
                is_new = not replica_set.is_noted(key) and not rule.declared
                detector = EditDetector(moved, bits=is_new) if moved else None
                self._watched[id(value)] = detector, bytes_in(moved) // len(sent.values)
            sent.moved, sent.moved_bytes = self._watched[id(value)]
        if batch:
            sent.tensors = _stored_tensors_of(value, sent.values, cuts, batch)
        return sent

    def _copy_stored(self, shown: Any, cuts: dict[Path, Cut], stored: StoredValue) -> list[Any]:
        if not (is_mutable(shown) and id(shown) in self._copied):  # a container under two names stays one
            # The user may have put in another of the source's containers.
            ownership = Ownership(stored.ownership.objects, self._shared_attributes | stored.ownership.shared)
            ownership.shared.discard(id(shown))
            self._copied[id(shown)] = [own.copy(shown, cuts, False, ownership=ownership) for own in self._distributors]
        values = list(self._copied[id(shown)])
        for rank, device in enumerate(self._replica_set.devices) if stored.unset_as is not NEVER_UNSET else ():
            if rank and is_bound_to_a_device(values[rank], other_than=device):
                values[rank] = stored.unset_as  # it cannot be moved, so let the replica build its own
        return values

    @functools.cached_property
    def _shared_attributes(self) -> set[int]:
        return self._replica_set.snapshot.tracker.shared_ids()

    def _move(self, value: Any) -> list[Any]:
        if id(value) not in self._moved:  # a table that many layers share is sent once, and stays shared
            self._moved[id(value)] = [distributor.move(value) for distributor in self._distributors]
        return list(self._moved[id(value)])

    def _was_moved(self, item: Any) -> bool:
        replica_set = self._replica_set
        return is_tensor(item) and item.device in replica_set.devices and not replica_set.snapshot.is_member(item)

    def _deliver(self, key: Key, sent: SentValue) -> None:
        if sent.refers:
            is_own = sent.rule.private or sent.becomes_own or sent.needs is _OWN
            sent.values, copies = self._translation.translate(sent.values, None if is_own else sent.needs, key)
            if not is_own:
                sent.copies = [EditDetector(copy, deep=False) for copy in copies]
        for replica, value in zip(self._replica_set.replicas, sent.values, strict=True):
            replica.assign(*key, value)
        sent.is_moved = any(value is not sent.source for value in sent.values)
        sent.values = []  # every reference counts in telling who holds the replicas


def _stored_tensors_of(value: Any, values: list[Any], cuts: dict[Path, Cut], batch: Batch) -> dict[int, StoredTensor]:
    """A tensor that was cut stands behind its parts. One that was not has no batch axis, however long it is."""
    tensors, rows = {}, [tensors_in(own) for own in values]
    for path, tensor in tensors_in(value).items():
        entry = StoredTensor([row[path] for row in rows], cuts[path].axis if path in cuts else None, batch)
        if path in cuts:
            entry.show(tensor)
        tensors[id(entry.parts[0])] = entry
    return tensors
