"""Keeping track of the source: what it holds now, and which attributes replicas cannot simply share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain, compress
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._common.values import MISSING, compound_mask, is_atomic, is_container, is_mutable, is_tensor
from dp_patch._common.walk import TooLarge, visit, warn_too_large
from dp_patch._replicas import references
from dp_patch._replicas.layout import ModuleLayout, TableLayout, attributes_of, table_of
from dp_patch._replicas.state import module_data
from dp_patch._replicas.state.declarations import rules_for
from dp_patch._replicas.state.rules import AUTO, Rule
from dp_patch._replicas.state.stored_value import StoredValue
from dp_patch._replicas.tables import Table, all_values, changed_keys, changed_values, differing_names
from dp_patch._sharded.tensor import has_stand_in, whole_of

REGISTRIES = (_torch.CHILDREN, _torch.PARAMETERS, _torch.BUFFERS)
TABLES = (*REGISTRIES, *_torch.HOOKS)
# Every replica has its own of these. They are never sent or copied back as attributes.
BOOKKEEPING = frozenset(
    {*TABLES, _torch.NON_PERSISTENT, _torch.FORMER_PARAMETERS, _torch.IS_REPLICA, *_torch.FLAT_WEIGHTS}
)

Key = tuple[int, str]  # a module's position in the layout, and a name

_FORGOTTEN: Any = object()


@dataclass
class Needs:
    """An attribute that each replica needs its own version of."""

    data: bool  # it holds tensors, devices or per-device values, or has a rule
    refers: bool  # it leads to the model


@dataclass
class Snapshot:
    """The source at the start of one call."""

    tracker: "SourceTracker"
    attributes: list[Table]
    needs: list[tuple[int, str, Needs]]
    stored: dict[Key, StoredValue]
    parameters: list[Tensor]
    buffers: list[Tensor]
    parameter_layout: TableLayout
    buffer_layout: TableLayout
    hooks: list[tuple[int, Table]]  # the filled tables, by their position in a replica's `hook_tables`
    non_persistent: list[tuple[int, set[str]]]
    private_containers: frozenset[int]
    helpers: frozenset[int]

    def is_member(self, value: object) -> bool:
        key = id(value)
        return (
            key in self.tracker.module_layout.index
            or key in self.parameter_layout.place_of
            or key in self.buffer_layout.place_of
        )

    def can_share_everything(self) -> bool:
        """Whether no attribute, buffer or hook needs a version for each replica, now or in the last call."""
        tracker = self.tracker
        if self.needs or self.stored or self.hooks or tracker.ruled_buffers or tracker.dead_ends or tracker.knows_hooks:
            return False
        return not any(map(vars, chain(self.parameters, self.buffers)))

    def origin_of(self, key: Key) -> Any:
        """The source's own object for an attribute of which each replica has a copy."""
        origin = self.stored[key].origin if key in self.stored else MISSING
        return self.attributes[key[0]].get(key[1], MISSING) if origin is MISSING else origin

    def tracer(self, known: dict[int, Any] | None = None, *, skips_searched: bool = False) -> references.Tracer:
        """For the ways from values to the model."""

        def is_end(node: object) -> bool:
            return self.is_member(node) or id(node) in self.private_containers

        searched = self.tracker.searched if skips_searched else None
        if searched:
            members = self.tracker.module_layout.index, self.parameter_layout.place_of, self.buffer_layout.place_of
            searched.forget_holders_of(*members, self.private_containers, self.helpers)
        return references.Tracer(is_end if self.private_containers else self.is_member, self.helpers, known, searched)


class SourceTracker:
    """Looks at an attribute when it is assigned, and after that only checks that it is the same object.

    Attributes:
        rules: each module's declared rules.
        shared: the objects that all replicas share, by module and name.
        unchecked: the containers among them that have not been through a call yet.
        dead_ends: the containers that lead nowhere, inside the values that lead to the model, by id.
        searched, own_searched: the long containers in the source's values, and in those of the replicas.
        compared_edits: the parameters whose edits were compared between devices, each with whether all had edited it.
    """

    def __init__(self, root: nn.Module, on_death: Callable[[Any], None]) -> None:
        self.module_layout = ModuleLayout(root, on_death)
        count = len(self.module_layout.paths)
        self.rules: list[Mapping[str, Rule]] = []
        self.shared: dict[Key, Any] = {}
        self.unchecked: set[Key] = set()
        self.dead_ends: dict[int, Any] = {}
        self.own_searched = references.SearchedContainers()
        self.searched = references.SearchedContainers()
        self.compared_edits: set[tuple[Key, bool]] = set()
        self.ruled_buffers: list[int] = []  # entries of the buffer layout
        self.resizable_buffers: set[int] = set()  # places in the buffer layout
        self._copies: list[Table] = [{} for _ in range(count)]
        self._keys: list[tuple[str, ...]] = [()] * count
        self._tables: dict[str, list[Any]] = {}
        self._hook_tables: list[Table] = []
        self._needs: dict[Key, Needs] = {}
        self._helpers: dict[Key, int] = {}
        self._followed: frozenset[int] = frozenset()
        self._hooks: dict[int, tuple[Any, bool]] = {}
        self._parameters = self._buffers = TableLayout([])
        self._revision = -1

    def snapshot(self) -> Snapshot | None:
        """None if the model has another shape by now."""
        modules = self.module_layout.modules()
        if list(map(type, modules)) != self.module_layout.kinds:
            return None
        changes = self._copy_changed_attributes(modules)
        if self.module_layout.children.read(self._registry(modules, _torch.CHILDREN)) is None:
            return None
        earlier = self._parameters, self._buffers
        if has_stand_in(all_values(filter(None, self._tables[_torch.BUFFERS]))):  # native code will send them
            for table in self._tables[_torch.BUFFERS]:
                table.update({name: whole_of(buffer) for name, buffer in table.items()})
        self._parameters, parameters = _read(self._parameters, self._registry(modules, _torch.PARAMETERS))
        self._buffers, buffers = _read(self._buffers, self._registry(modules, _torch.BUFFERS))
        snapshot = Snapshot(
            tracker=self,
            attributes=list(self._copies),
            needs=[],
            stored=self._find_stored(),
            parameters=parameters,
            buffers=buffers,
            parameter_layout=self._parameters,
            buffer_layout=self._buffers,
            hooks=_filled_copies(self._hook_tables),
            non_persistent=_filled_copies(self._tables[_torch.NON_PERSISTENT]),
            private_containers=frozenset(),
            helpers=frozenset(),
        )
        same_members = self._parameters is earlier[0] and self._buffers.has_names_of(earlier[1])
        if self._buffers is not earlier[1]:
            kinds, entries = self.module_layout.kinds, zip(self._buffers.owners, self._buffers.places, strict=True)
            fixed = set(filter(_torch.never_resizes_buffers, set(kinds)))
            self.resizable_buffers = {place for owner, place in entries if kinds[owner] not in fixed}
        if not same_members or self._revision != module_data.revision:
            changes += self._start_afresh(modules)
        if self._needs or self._helpers or self._followed or snapshot.stored or not all(map(self._is_plain, changes)):
            self._inspect(snapshot, modules, changes)
            self._forget_data(snapshot)
        return snapshot

    def referring_hooks(self, snapshot: Snapshot) -> list[tuple[int, int, Any]]:
        """The forward hooks that lead to the model, each with the place of its table and its key in that."""
        found, tracer, known = [], snapshot.tracer(skips_searched=True), {}
        for place, hooks in snapshot.hooks:
            kind, position = divmod(place, len(self._copies))
            for key, hook in hooks.items() if _torch.HOOKS[kind] in _torch.FORWARD_HOOKS else ():
                verdict = self._hooks.get(id(hook)) or (hook, self._refers(tracer, hook, (position, "forward hook")))
                known[id(hook)] = verdict
                found += [(place, key, hook)] * verdict[1]
        self._hooks = known  # we must not keep what removed hooks hold
        self._note_dead_ends(tracer)
        return found

    @property
    def knows_hooks(self) -> bool:
        return bool(self._hooks)

    def shared_ids(self) -> set[int]:
        return set(map(id, self.shared.values()))

    def hook_tables(self) -> list[Table]:
        """The source's hook tables, in the order of a replica's."""
        return self._hook_tables

    def look_at_everything_again(self) -> None:
        self._revision = -1

    def look_again(self, position: int, name: str) -> None:
        if name in self._copies[position]:
            self._copies[position] = {**self._copies[position], name: _FORGOTTEN}

    def _find_stored(self) -> dict[Key, StoredValue]:
        if not module_data.with_stored:
            return {}
        index = self.module_layout.index
        modules = [(index[id(module)], module) for module in module_data.modules_with_stored() if id(module) in index]
        return {(place, name): own for place, module in modules for name, own in module_data.stored_of(module).items()}

    def _copy_changed_attributes(self, modules: list[nn.Module]) -> list[Key]:
        live = list(map(vars, modules))
        for position in self.module_layout.scripted:
            live[position] = attributes_of(modules[position])
        changes: list[Key] = []
        for position in changed_values(live, self._copies).union(changed_keys(live, self._keys)):
            before, now = self._copies[position], live[position].copy()
            self._copies[position], self._keys[position] = now, tuple(now)
            changes += [(position, name) for name in differing_names(now, before)]
        if not self._tables or not BOOKKEEPING.isdisjoint(name for _, name in changes):
            kinds = (*TABLES, _torch.NON_PERSISTENT)
            self._tables = {kind: [copy.get(kind, {}) for copy in self._copies] for kind in kinds}
            self._hook_tables = list(chain.from_iterable(itemgetter(*_torch.HOOKS)(self._tables)))
        return changes

    def _registry(self, modules: list[nn.Module], kind: str) -> list[Table]:
        tables = self._tables[kind]
        for position in self.module_layout.scripted:
            tables = list(tables) if tables is self._tables[kind] else tables
            tables[position] = table_of(modules[position], kind)
        return tables

    def _start_afresh(self, modules: list[nn.Module]) -> list[Key]:
        """Rules or members have changed, and with them any verdict. Returns all attributes worth a look."""
        self._revision = module_data.revision
        self.rules, passed_on = [], list[Mapping[str, Rule]]()
        for module, parent in zip(modules, self.module_layout.parents, strict=True):
            own, inheritance = rules_for(module, passed_on[parent] if parent >= 0 else {})
            self.rules.append(own)
            passed_on.append(inheritance)
        entries = enumerate(zip(self._buffers.owners, self._buffers.names, strict=True))
        self.ruled_buffers = [
            entry
            for entry, (owner, name) in entries
            if name in self.rules[owner] or module_data.batch_axes_of(modules[owner], name)
        ]
        self._hooks = {}
        return [
            (position, name)
            for position, copy in enumerate(self._copies)
            for name in (*compress(copy, compound_mask(copy.values())), *self.rules[position])
            if name not in BOOKKEEPING
        ]

    def _is_plain(self, key: Key) -> bool:
        """Whether it is a number or the like, as it was before, and has no rule."""
        value = self._copies[key[0]].get(key[1])
        return is_atomic(value) and key not in self.shared and key[1] not in self.rules[key[0]]

    def _inspect(self, snapshot: Snapshot, modules: list[nn.Module], changes: list[Key]) -> None:
        pending = dict.fromkeys(key for key in changes if key[1] not in BOOKKEEPING and key not in snapshot.stored)
        for table in (self._helpers, self._needs, self.shared) if snapshot.stored else ():
            for key in snapshot.stored.keys() & table.keys():
                del table[key]
        for position, name in pending:
            value = self._copies[position].get(name)
            self._helpers.pop((position, name), None)
            is_shared = self.rules[position].get(name, AUTO).shared
            if not (is_atomic(value) or is_shared) and references.is_helper(value, snapshot.is_member):
                self._helpers[position, name] = id(value)
        snapshot.helpers = frozenset(self._helpers.values())
        snapshot.private_containers = frozenset(
            self._private_containers(snapshot, [*pending, *self._needs, *snapshot.stored])
        )
        if not self._followed >= snapshot.helpers | snapshot.private_containers:
            # Callables that were shared so far may lead to what is followed from now on.
            self._hooks, self.dead_ends = {}, {}
            pending.update((key, None) for key, value in self.shared.items() if callable(value))
        self._followed = snapshot.helpers | snapshot.private_containers
        tracer, naming = snapshot.tracer(), dict[int, bool]()
        for position, name in pending:
            self._classify(snapshot, tracer, naming, modules[position], (position, name))
        self._note_dead_ends(tracer)
        self.searched.forget(tracer.route)  # this tracer has skipped nothing
        snapshot.needs = [(position, name, needs) for (position, name), needs in self._needs.items()]

    def _private_containers(self, snapshot: Snapshot, keys: list[Key]) -> list[int]:
        """The containers of which each replica gets its own, so that references to them must follow."""
        values = [snapshot.origin_of(key) for key in keys if self.rules[key[0]].get(key[1], AUTO).private]
        return [id(value) for value in values if not (value is MISSING or is_atomic(value) or is_tensor(value))]

    def _classify(
        self, snapshot: Snapshot, tracer: references.Tracer, naming: dict[int, bool], module: nn.Module, key: Key
    ) -> None:
        """``naming`` has, by id, whether the values so far name a device. Many layers may share one."""
        self._needs.pop(key, None)
        earlier, (position, name) = self.shared.pop(key, None), key
        value, rule = self._copies[position].get(name, MISSING), self.rules[position].get(name, AUTO)
        if value is MISSING or (is_atomic(value) and not rule.reduce):
            return
        needs = Needs(data=False, refers=False)
        if not rule.shared:
            if id(value) not in naming:
                naming[id(value)] = _names_a_device(value)
            needs.data = rule.private or rule.dim is not None or naming[id(value)]
            needs.data |= is_container(value) and module_data.batch_axes_of(module, name) is not None
            is_private = rule.private and id(value) in snapshot.private_containers  # it is no end of a way from itself
            needs.refers = self._refers(
                references.Tracer(snapshot.is_member, snapshot.helpers) if is_private else tracer, value, key
            )
        if needs.data or needs.refers:
            self._needs[key] = needs
        else:
            self.shared[key] = value
            if is_mutable(value) and not rule.declared and value is not earlier:
                self.unchecked.add(key)

    def _refers(self, tracer: references.Tracer, value: Any, key: Key) -> bool:
        try:
            return tracer.trace(value)
        except TooLarge:
            warn_too_large(self.module_layout.site(*key), "all replicas share it as it is")
            return False

    def _note_dead_ends(self, tracer: references.Tracer) -> None:
        for key in self.dead_ends.keys() & tracer.route.keys():
            del self.dead_ends[key]
        self.dead_ends.update(tracer.dead_ends())

    def _forget_data(self, snapshot: Snapshot) -> None:
        """Hold no tensors between calls: the source may drop them to free memory."""
        for position, name in (*snapshot.stored, *(key for key, needs in self._needs.items() if needs.data)):
            self._copies[position] = self._copies[position] | {name: _FORGOTTEN}


def _read(layout: TableLayout, tables: list[Table]) -> tuple[TableLayout, list[Tensor]]:
    members = layout.read(tables)
    return (layout, members) if members is not None else _read(TableLayout(tables), tables)


def _filled_copies(tables: list[Any]) -> list[tuple[int, Any]]:
    return [(position, tables[position].copy()) for position in compress(range(len(tables)), tables)]


def _names_a_device(value: Any) -> bool:
    try:
        leaves = visit(value, tuples_only=True).values()
    except TooLarge:
        return False
    return any(is_tensor(leaf) or type(leaf) is torch.device for leaf in leaves)
