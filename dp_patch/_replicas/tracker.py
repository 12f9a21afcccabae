"""Keeping track of the source: what it holds now, and which attributes replicas cannot simply share.

An attribute is looked into when it is assigned. After that, only its identity is checked. It is one of these:

- a number, a string or the like, which needs nothing;
- *shared*: all replicas get the source's own object, as in stock;
- in ``needs``: each replica gets a version of its own, since it names device 0, leads to the model or has a rule;
- *stored*: the replicas have values of their own behind it, which ``state.module_data`` keeps.
"""

from collections.abc import Callable, Mapping
from itertools import chain, compress, count
from operator import ne
from typing import Any, NamedTuple

import torch
from torch import nn

from dp_patch import _torch
from dp_patch._common.cache import Cache
from dp_patch._common.values import MISSING, compound_mask, is_atomic, is_container, is_mutable, is_tensor
from dp_patch._common.walk import TooLarge, visit, warn_too_large
from dp_patch._common.warnings import Site
from dp_patch._replicas.layout import ModuleLayout, attributes_of, table_of
from dp_patch._replicas.references import Tracer, is_helper
from dp_patch._replicas.state import module_data
from dp_patch._replicas.state.declarations import rules_for
from dp_patch._replicas.state.rules import AUTO, Rule
from dp_patch._replicas.tables import (
    Key,
    Table,
    TableLayout,
    all_values,
    changed_values,
    differing_names,
    filled_copies,
)
from dp_patch._sharded.tensor import has_stand_in, make_entries_whole

TABLES = (*_torch.REGISTRIES, *_torch.HOOKS)
# Every replica has its own of these. They are never sent or copied back as attributes.
BOOKKEEPING = {*TABLES, _torch.NON_PERSISTENT, _torch.FORMER_PARAMETERS, _torch.IS_REPLICA, *_torch.FLAT_WEIGHTS}

HOOK = "forward hook"  # stands for the name in a hook's key

# Takes a value's place in the tracker's copy of a dict. It is then not kept alive, and looks newly assigned.
_FORGOTTEN = object()


class Needs(NamedTuple):
    """Why each replica needs its own version of an attribute."""

    data: bool  # it holds tensors, devices or per-device values, or has a rule
    refers: bool  # it leads to the model


class SourceState:
    """The source at the start of one call. Another thread's call moves the tracker on, and leaves this as it is.

    Attributes:
        attributes: a copy of each module's dict. One that has not changed is the same object as in the last call.
        tensors: the parameters, and then the buffers.
        hooks: copies of the filled hook tables, by their places in ``hook_tables``.
        helpers: the ids of the attributes that are ordinary objects, and follow the replica.
        private_containers: the ids of those of which a rule gives each replica a copy. References to them follow.
    """

    def __init__(self, tracker: "SourceTracker", parameters: list[Table], buffers: list[Table]) -> None:
        self.tracker = tracker
        self.attributes = list(tracker.attributes)
        self.parameter_layout = tracker.parameter_layout
        self.buffer_layout = tracker.buffer_layout
        self.parameters = self.parameter_layout.members(parameters)
        self.buffers = self.buffer_layout.members(buffers)
        self.tensors = self.parameters + self.buffers
        self.resizable_buffers = tracker.resizable_buffers
        self.hooks = filled_copies(tracker.hook_tables)
        self.non_persistent = filled_copies(tracker.tables[_torch.NON_PERSISTENT])
        self.stored = module_data.stored_in(tracker.layout.index)
        self.needs: dict[Key, Needs] = {}
        self.helpers: set[int] = set()
        self.private_containers: set[int] = set()

    def is_member(self, value: object) -> bool:
        """Whether it is one of the source's modules, parameters or buffers."""
        key = id(value)
        return (
            key in self.tracker.layout.index
            or key in self.parameter_layout.place_of
            or key in self.buffer_layout.place_of
        )

    def is_followed(self, value: object) -> bool:
        return self.is_member(value) or id(value) in self.private_containers

    def value_of(self, key: Key) -> Any:
        """An attribute as it was when the call began, or ``MISSING``."""
        return self.attributes[key[0]].get(key[1], MISSING)

    def origin_of(self, key: Key) -> Any:
        """The source's own object for an attribute of which each replica has a copy."""
        origin = self.stored[key].origin if key in self.stored else MISSING
        return self.value_of(key) if origin is MISSING else origin


class SourceTracker:
    """What is known about a source, for as long as it has the same modules.

    Attributes:
        attributes: a copy of each module's dict, as of the last call. A copy is replaced, and never edited.
        tables: the source's own tables, by kind.
        hook_tables: those for hooks, in the order of a replica's.
        rules: each module's declared rules.
        ruled_buffers: the buffers that have a rule or a batch axis, and so are sent like attributes.
        resizable_buffers: the places of the buffers that a forward might resize.
        shared: the objects that all replicas share.
        unchecked: the containers among them that have not been through a call yet.
        dead_ends: by id, the containers that lead nowhere, inside values that lead to the model. No call enters them.
        searched, own_searched: for the long containers in the source's values, and in those of the replicas.
        compared_edits: the parameters whose edits were compared between devices, each with whether all had edited it.
    """

    def __init__(self, root: nn.Module, on_death: Callable[[Any], None]) -> None:
        self.layout = ModuleLayout(root, on_death)
        self.parameter_layout = TableLayout([])
        self.buffer_layout = TableLayout([])
        self.attributes: list[Table] = [{} for _ in self.layout.kinds]
        self.tables: dict[str, list[Any]] = {}
        self.hook_tables: list[Table] = []
        self.rules: list[Mapping[str, Rule]] = []
        self.ruled_buffers: list[Key] = []
        self.resizable_buffers: set[int] = set()
        self.shared: dict[Key, Any] = {}
        self.unchecked: set[Key] = set()
        self.dead_ends: dict[int, Any] = {}
        self.searched = Cache(256)
        self.own_searched = Cache(256)
        self.compared_edits: set[tuple[Key, bool]] = set()
        self._names: list[tuple[str, ...]] = []  # in each dict of `attributes`
        self._needs: dict[Key, Needs] = {}
        self._helpers: dict[Key, int] = {}
        self._followed: set[int] = set()  # the helpers and the private containers of the last call
        self._hooks: dict[int, tuple[Any, bool]] = {}  # by id: a forward hook, and whether it leads to the model
        self._revision: int | None = None  # of `module_data`, when everything was last looked at

    def read_source(self) -> SourceState | None:
        """None if the model has other modules by now."""
        modules = self.layout.modules()
        if list(map(type, modules)) != self.layout.kinds:
            return None
        changes = self._copy_changed_attributes(modules)
        children, parameters, buffers = (self._registry(modules, kind) for kind in _torch.REGISTRIES)
        if not self.layout.children.fits(children):
            return None
        self._update_layouts(parameters, buffers)
        state = SourceState(self, parameters, buffers)
        if self._revision != module_data.revision:
            changes += self._start_afresh(modules)
        self._inspect(state, modules, changes)
        # Hold no tensors between calls: the source may drop them to free memory.
        for key in chain(state.stored, (key for key, needs in state.needs.items() if needs.data)):
            self.look_again(*key)
        return state

    def referring_hooks(self, state: SourceState) -> list[tuple[int, int, Any]]:
        """The forward hooks that lead to the model, each with the place of its table and its key in that."""
        tracer = Tracer(state.is_followed, state.helpers, searched=self.searched)
        verdicts = {}  # anew, since we must not keep what removed hooks hold
        found = []
        for place, hooks in state.hooks.items():
            kind, position = divmod(place, len(self.attributes))
            if _torch.HOOKS[kind] in _torch.FORWARD_HOOKS:
                for number, hook in hooks.items():
                    verdict = self._hooks.get(id(hook)) or (hook, self.leads_to_model(tracer, hook, (position, HOOK)))
                    verdicts[id(hook)] = verdict
                    if verdict[1]:
                        found.append((place, number, hook))
        self._hooks = verdicts
        self._revive(tracer)
        return found

    def leads_to_model(self, tracer: Tracer, value: Any, key: Key, may_be_helper: bool = False) -> bool:
        """``tracer.trace``, with a warning if the value is too large for it."""
        try:
            return tracer.trace(value, may_be_helper=may_be_helper)
        except TooLarge:
            warn_too_large(self.site(key), "references in it are not translated")
            return False

    def rule(self, key: Key) -> Rule:
        return self.rules[key[0]].get(key[1], AUTO)

    def site(self, key: Key = (0, "forward")) -> Site:
        return Site(self.layout.kinds[key[0]], self.layout.paths[key[0]], key[1])

    def shared_ids(self) -> set[int]:
        return set(map(id, self.shared.values()))

    def forget_ways(self) -> None:
        """Forget which hooks lead to the model, and which containers do not."""
        self._hooks = {}
        self.dead_ends = {}

    def look_at_everything_again(self) -> None:
        self._revision = None

    def look_again(self, position: int, name: str) -> None:
        """At the next call, treat this attribute as newly assigned."""
        self.attributes[position] = self.attributes[position] | {name: _FORGOTTEN}

    def _copy_changed_attributes(self, modules: list[nn.Module]) -> list[Key]:
        """Returns the attributes that were set or deleted since the last call."""
        live = list(map(vars, modules))
        for position in self.layout.scripted:
            live[position] = attributes_of(modules[position])
        names = list(map(tuple, live))
        renamed = compress(count(), map(ne, names, self._names))
        changes: list[Key] = []
        for position in changed_values(live, self.attributes).union(renamed):
            now = live[position].copy()
            changes += [(position, name) for name in differing_names(now, self.attributes[position])]
            self.attributes[position] = now
        self._names = names
        if not self.tables or any(name in BOOKKEEPING for _, name in changes):
            kinds = (*TABLES, _torch.NON_PERSISTENT)
            self.tables = {kind: [copy.get(kind, {}) for copy in self.attributes] for kind in kinds}
            self.hook_tables = [table for kind in _torch.HOOKS for table in self.tables[kind]]
        return changes

    def _registry(self, modules: list[nn.Module], kind: str) -> list[Table]:
        """Each module's table of this kind. Those of TorchScript are copies, and so are read anew."""
        tables = list(self.tables[kind])
        for position in self.layout.scripted:
            tables[position] = table_of(modules[position], kind)
        return tables

    def _update_layouts(self, parameters: list[Table], buffers: list[Table]) -> None:
        """A new member may be what an old attribute holds. But a buffer is often replaced, and that must stay cheap."""
        if not self.parameter_layout.fits(parameters):
            self.parameter_layout = TableLayout(parameters)
            self.look_at_everything_again()
        if has_stand_in(all_values(filter(None, buffers))):  # an exact call has left it, and native code will send it
            make_entries_whole(buffers)
        if not self.buffer_layout.fits(buffers):
            layout = TableLayout(buffers)
            if layout.places.keys() != self.buffer_layout.places.keys():
                self.look_at_everything_again()
            self.buffer_layout = layout
            self.resizable_buffers = {
                place
                for (position, _), place in layout.places.items()
                if place >= 0 and not _torch.never_resizes_buffers(self.layout.kinds[position])
            }

    def _start_afresh(self, modules: list[nn.Module]) -> list[Key]:
        """Rules or members have changed, and with them any verdict. Returns all attributes worth a look."""
        self._revision = module_data.revision
        self._hooks = {}
        rules = []
        passed_on: dict[int, Mapping[str, Rule]] = {-1: {}}  # to its descendants, by a module's position
        for position, module in enumerate(modules):
            own, passed_on[position] = rules_for(module, passed_on[self.layout.parents.get(position, -1)])
            rules.append(own)
        self.rules = rules
        self.ruled_buffers = [
            (position, name)
            for position, name in self.buffer_layout.places
            if (name in rules[position] or module_data.batch_axes_of(modules[position], name))
            and not self.rule((position, name)).shared
        ]
        return [
            (position, name)
            for position, copy in enumerate(self.attributes)
            for name in (*compress(copy, compound_mask(copy.values())), *rules[position])
        ]

    def _inspect(self, state: SourceState, modules: list[nn.Module], changes: list[Key]) -> None:
        """Classify the attributes that have changed. First find what is followed, since others may lead to that."""
        pending = dict.fromkeys(key for key in changes if key[1] not in BOOKKEEPING and key not in state.stored)
        for table in (self._helpers, self._needs, self.shared):  # what is stored now is none of these
            for key in state.stored.keys() & table:
                del table[key]
        for key in pending:
            value = state.value_of(key)
            self._helpers.pop(key, None)
            if is_helper(value, state.is_member) and not self.rule(key).shared:
                self._helpers[key] = id(value)
        state.helpers.update(self._helpers.values())
        for key in chain(pending, self._needs, state.stored):
            if self.rule(key).private:
                origin = state.origin_of(key)
                if not (origin is MISSING or is_atomic(origin) or is_tensor(origin)):
                    state.private_containers.add(id(origin))
        followed = state.helpers | state.private_containers
        if not followed <= self._followed:  # callables that were shared so far may lead to the new ones
            self.forget_ways()
            pending.update((key, None) for key, value in self.shared.items() if callable(value))
        self._followed = followed
        ends = followed, self.parameter_layout.place_of, self.buffer_layout.place_of
        for container, (_, _, inside) in list(self.searched.items()):
            if not all(map(inside.isdisjoint, ends)):  # something in it has joined the model
                del self.searched[container]
        tracer = Tracer(state.is_followed, state.helpers)
        naming: dict[int, bool] = {}
        for key in pending:
            self._classify(state, tracer, naming, modules[key[0]], key)
        self._revive(tracer)
        state.needs = dict(self._needs)

    def _classify(
        self, state: SourceState, tracer: Tracer, naming: dict[int, bool], module: nn.Module, key: Key
    ) -> None:
        """Enter an attribute in ``_needs``, in ``shared``, or in neither.

        ``naming`` has, by id, whether the values so far name a device. Many layers may share one.
        """
        self._needs.pop(key, None)
        earlier = self.shared.pop(key, None)
        value = state.value_of(key)
        rule = self.rule(key)
        if value is MISSING or (is_atomic(value) and not rule.reduce):
            return
        if not rule.shared:
            if id(value) not in naming:
                naming[id(value)] = _names_a_device(value)
            has_rows = rule.dim is not None or (is_container(value) and module_data.batch_axes_of(module, key[1]))
            if rule.private and id(value) in state.private_containers:  # it does not count as leading to itself
                tracer = Tracer(state.is_member, state.helpers)
            has_data = bool(rule.private or has_rows or naming[id(value)])
            needs = Needs(has_data, self.leads_to_model(tracer, value, key))
            if any(needs):
                self._needs[key] = needs
                return
        self.shared[key] = value
        if is_mutable(value) and not rule.declared and value is not earlier:
            self.unchecked.add(key)

    def _revive(self, tracer: Tracer) -> None:
        """A container that led nowhere before may have been found to lead to the model."""
        for key in tracer.route:
            self.dead_ends.pop(key, None)
            self.searched.pop(key, None)


def _names_a_device(value: Any) -> bool:
    try:
        leaves = visit(value, tuples_only=True).values()
    except TooLarge:
        return False
    return any(is_tensor(leaf) or type(leaf) is torch.device for leaf in leaves)
