"""From the source to the replicas: the attributes and buffers that cannot simply be shared."""

import functools
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch

from dp_patch import _torch
from dp_patch._common.values import (
    MISSING,
    Path,
    TooLarge,
    is_container,
    is_mutable,
    is_tensor,
    leaves_of,
    tensors_in,
    warn_too_large,
)
from dp_patch._replicas.copy_attributes.distribute import Cut, Distributor, find_cuts
from dp_patch._replicas.copy_attributes.translation import Translation
from dp_patch._replicas.replica_set import Context, Given
from dp_patch._replicas.state import module_data, rules
from dp_patch._replicas.state.batch import Batch
from dp_patch._replicas.state.edits import Stamp
from dp_patch._replicas.state.hidden import is_bound_to_a_device
from dp_patch._replicas.state.stored_tensor import Column
from dp_patch._replicas.state.stored_value import NEVER_UNSET, Stored
from dp_patch._replicas.tracker import Key, Slot
from dp_patch._transport.copies import bytes_in

_OWN = Slot(data=True, refers=False)


class Handout:
    """Gives each replica its version of everything that the survey has marked."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._moved: dict[int, list[Any]] = {}
        self._watched: dict[int, tuple[Stamp | None, int]] = {}  # a value that many layers share is looked at once
        self._hooks = context.snapshot.survey.referring_hooks(context.snapshot)
        self._buffers: dict[int, Given] = {}  # a buffer that is registered twice is given once
        self._translation = Translation(context)

    @functools.cached_property
    def _distributors(self) -> list[Distributor]:
        devices, is_member = self._context.devices, self._context.snapshot.is_member
        return [Distributor(devices[0], device, rank, is_member, tuple(devices)) for rank, device in enumerate(devices)]

    def give_all(self) -> None:
        context, snapshot = self._context, self._context.snapshot
        for entry in snapshot.survey.ruled_buffers:
            self._give_buffer((snapshot.buffer_layout.owners[entry], snapshot.buffer_layout.names[entry]))
        for position, name, slot in snapshot.slots:
            context.attributes[position, name] = self._give((position, name), snapshot.attributes[position][name], slot)
        for (position, name), stored in snapshot.stored.items():
            shown = snapshot.attributes[position].get(name, MISSING)
            context.attributes[position, name] = self._give((position, name), shown, _OWN, stored)
        # Private containers go first, because hooks and closures that hold them must find the replica's.
        for key, given in sorted(context.attributes.items(), key=lambda item: not item[1].rule.private):
            self._deliver(key, given)
            if given.rule.private:
                self._translation.anchor(snapshot.origin_of(key), key)
        self._translation.translate_hooks(self._hooks)
        self._translation.copy_tensor_attributes(snapshot.parameters, [t.parameters for t in context.trees], self._move)
        self._translation.copy_tensor_attributes(snapshot.buffers, [t.buffers for t in context.trees], self._move)
        snapshot.survey.dead_ends = self._translation.tracer.dead_ends()

    def give_again(self, wanted: Callable[[Given], bool]) -> None:
        """For replicas that were made before their batch was known, or that run more than once."""
        context = self._context
        for key in [key for key, given in context.buffers.items() if wanted(given)]:
            self._give_buffer(key)
        for key, earlier in list(context.attributes.items()):
            if wanted(earlier) and earlier.slot and not any(key in presets for presets in context.presets):
                value = context.snapshot.attributes[key[0]].get(key[1], MISSING)
                context.attributes[key] = given = self._give(key, value, earlier.slot, context.snapshot.stored.get(key))
                self._deliver(key, given)

    def _give_buffer(self, key: Key) -> None:
        context = self._context
        buffer = context.source_buffers.get(key)
        if buffer is None or context.rule(key).shared:
            return
        twin = self._buffers.get(id(buffer))
        if twin is None:
            alias = buffer.view_as(buffer) if torch.is_grad_enabled() and buffer.requires_grad else buffer.detach()
            twin = self._buffers[id(buffer)] = self._give_fresh(key, alias)
            twin.source, twin.moved = buffer, None
            twin.own_stamps = [Stamp(value) for value in twin.values]
        context.buffers[key] = twin
        place = context.snapshot.buffer_layout.place_of.get(id(buffer))
        for tree, value in zip(context.trees, twin.values, strict=True):
            tree.tables[_torch.BUFFERS][key[0]][key[1]] = value
            if place is not None:
                tree.buffers[place] = value

    def _give(self, key: Key, value: Any, slot: Slot, stored: Stored | None = None) -> Given:
        try:
            if stored:
                given = self._give_stored(key, value, stored)
            elif slot.data:
                given = self._give_fresh(key, value)
            else:
                given = Given(self._context.rule(key), value, [value] * len(self._distributors))
        except TooLarge:
            warn_too_large(self._context.site(key), "all replicas share it as it is")
            return Given(rules.RULES["stock"], value, [value] * len(self._distributors))
        given.slot, given.refers = slot, (given.refers or slot.refers) and not given.rule.shared
        return given

    def _give_stored(self, key: Key, shown: Any, stored: Stored) -> Given:
        """The replicas' own values, unless something calls for starting from the merged one."""
        context, rule = self._context, self._context.rule(key)
        if rule.reduce or rule.shared or not stored.catch_up_with(shown) or self._is_split_differently(stored):
            given = self._give_fresh(key, shown, stored)
            given.refers = True
            return given
        given = Given(rule, shown, [], refers=stored.refers, stored=stored, columns=stored.columns)
        given.depends_on_batch = any(column.axis is not None for column in stored.recent)
        own = len(stored.parts)
        for rank, device in enumerate(context.devices):
            in_place = rank < own and stored.devices[rank] == device
            given.values.append(stored.parts[rank] if in_place else self._catch_up(given, stored, rank))
            given.becomes_own |= not in_place
        if stored.refers and any(map(is_mutable, given.values)):
            given.becomes_own = True  # translation copies them, so edits would be lost otherwise
        elif len(context.devices) < own:
            given.own_stamps = [Stamp(value) for value in given.values]  # those who sit out must catch up
        return given

    def _catch_up(self, given: Given, stored: Stored, rank: int) -> Any:
        """A copy of the value that this replica or else device 0 had, with the shards that it had before it sat out."""
        model = rank if rank < len(stored.parts) else 0
        if rank != model and stored.unset_as is not NEVER_UNSET and is_bound_to_a_device(stored.parts[model]):
            return stored.unset_as  # it cannot be moved, so let the replica build its own
        earlier = {key: own.parts[rank] for key, own in stored.columns.items() if model < rank < len(own.parts)}
        device = self._context.devices[rank]
        distributor = Distributor(stored.devices[model], device, rank, self._context.snapshot.is_member)
        value = distributor.copy(stored.parts[model], {}, rank > 0, earlier, stored.objects if model < rank else ())
        if rank == 0:  # columns go by device 0's tensors, which are new ones here
            pairs = zip(tensors_in(stored.parts[0]).values(), tensors_in(value).values(), strict=True)
            given.columns = {id(new): stored.columns[id(old)] for old, new in pairs if id(old) in stored.columns}
        return value

    def _is_split_differently(self, stored: Stored) -> bool:
        """Whether these are the rows of a batch of the same size, divided another way."""
        batch = self._context.batch
        earlier = {column.batch.weights for column in stored.recent if column.axis is not None}
        return batch is not None and any(batch.split_of(sum(sizes)) not in (None, sizes) for sizes in earlier)

    def _give_fresh(self, key: Key, value: Any, outdated: Stored | None = None) -> Given:
        """Versions of a value that the source holds whole. If the replicas had their own, they get their own again."""
        context, rule = self._context, self._context.rule(key)
        given = Given(rule, value, [value] * len(self._distributors))
        if rule.shared or value is MISSING:
            return given
        if rule.reduce:
            rules.check_reducible(rule, context.site(key), value)
        axes = None if rule.reduce else module_data.batch_axes_of(context.sources[key[0]], key[1])
        given.depends_on_batch = rule.dim is not None or axes is not None
        batch = context.batch if given.depends_on_batch else None
        cuts = find_cuts(value, rule, axes, batch, context.site(key)) if batch else {}
        if cuts or rule.private or outdated:
            objects = outdated.objects if outdated and not rule.private else ()
            given.values = [own.copy(value, cuts, rule.private, objects=objects) for own in self._distributors]
            if rule.private and not rule.reduce and not is_container(value):
                given.values = [d.copy_object(item) for d, item in zip(self._distributors, given.values, strict=True)]
            given.becomes_own = not rule.reduce
        else:
            given.values = self._move(value)
            if id(value) not in self._watched:
                leaves = chain.from_iterable(leaves_of(own, tuples_only=True).values() for own in given.values)
                moved = list(filter(self._was_moved, leaves))
                # Writes through `.data` show only in the bits. Those are worth a host sync in the first call alone.
                is_new = not context.is_noted(key) and not rule.declared
                stamp = Stamp(moved, bits=is_new) if moved else None
                self._watched[id(value)] = stamp, bytes_in(moved) // len(given.values)
            given.moved, given.moved_bytes = self._watched[id(value)]
        if batch:
            given.columns = _columns_of(value, given.values, cuts, batch)
        return given

    def _move(self, value: Any) -> list[Any]:
        if id(value) not in self._moved:  # a table that many layers share is sent once, and stays shared
            self._moved[id(value)] = [distributor.move(value) for distributor in self._distributors]
        return list(self._moved[id(value)])

    def _was_moved(self, item: Any) -> bool:
        context = self._context
        return is_tensor(item) and item.device in context.devices and not context.snapshot.is_member(item)

    def _deliver(self, key: Key, given: Given) -> None:
        if given.refers:
            is_own = given.rule.private or given.becomes_own or given.slot is _OWN
            given.values, copies = self._translation.translate(given.values, None if is_own else given.slot, key)
            if not is_own:
                given.copies = [Stamp(copy, deep=False) for copy in copies]
        for tree, value in zip(self._context.trees, given.values, strict=True):
            tree.assign(*key, value)
        given.is_moved = any(value is not given.source for value in given.values)
        given.values = []  # every reference counts in telling who holds the replicas


def _columns_of(value: Any, values: list[Any], cuts: dict[Path, Cut], batch: Batch) -> dict[int, Column]:
    """A tensor that was cut stands behind its parts. One that was not has no batch axis, however long it is."""
    columns, rows = {}, [tensors_in(own) for own in values]
    for path, tensor in tensors_in(value).items():
        column = Column([row[path] for row in rows], cuts[path].axis if path in cuts else None, batch)
        if path in cuts:
            column.show(tensor)
        columns[id(column.parts[0])] = column
    return columns
