"""One replica of a module tree. Between calls it holds no tensors, and can serve any device."""

import contextlib
import functools
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from itertools import chain, compress, count
from operator import is_not, itemgetter
from typing import Any, NamedTuple

from torch import Tensor, nn

from dp_patch import _python, _torch
from dp_patch._common.values import MISSING, compound_mask, identical
from dp_patch._common.walk import TooLarge, map_tensors
from dp_patch._replicas.layout import ModuleLayout, TableLayout, table_of
from dp_patch._replicas.references import Translator
from dp_patch._replicas.replica_dicts import Parameters, ReplicaDict
from dp_patch._replicas.state.compare import equal_constants
from dp_patch._replicas.tables import Table, TableWatch, changed_values, differing_names
from dp_patch._replicas.tracker import REGISTRIES, TABLES, Snapshot

_OWN = (*REGISTRIES, *_torch.HOOKS, _torch.NON_PERSISTENT, _torch.IS_REPLICA, _torch.FORMER_PARAMETERS)
_TABLES = frozenset(TABLES)
_NO_TABLES = TableWatch(())


class Changes(NamedTuple):
    """What was written to a replica since its baseline."""

    attributes: dict[int, list[str]]  # the names, by module
    tables: list[tuple[str, int, Table]]  # the kind, the module, and the earlier contents


class Replica:
    """The replica modules, in the layout's order.

    Attributes:
        dicts: their ``__dict__``.
        tables: their own tables, by kind.
        baseline: copies of ``dicts``, against which writes are found.
        overridden: the attributes that a module's own replication has set, which we leave alone.
        is_reusable: false once references to its modules were added or removed, since we cannot tell who holds it.
    """

    def __init__(self, module_layout: ModuleLayout) -> None:
        size = len(module_layout.kinds)
        self._module_layout = module_layout
        self.tables: dict[str, list[Any]] = {
            kind: _several(dict, size) for kind in (*REGISTRIES, _torch.FORMER_PARAMETERS)
        }
        self.tables[_torch.PARAMETERS] = _several(Parameters, size)
        self.tables |= {kind: _several(OrderedDict, size) for kind in _torch.HOOKS}
        self.tables[_torch.NON_PERSISTENT] = _several(set, size)
        self.hook_tables: list[Table] = list(chain.from_iterable(self.tables[kind] for kind in _torch.HOOKS))
        self._watched: list[Table] = list(chain.from_iterable(self.tables[kind] for kind in TABLES))
        self._all_tables = [*self._watched, *self.tables[_torch.NON_PERSISTENT]]
        self._own = [self.tables.get(kind) or [True] * size for kind in _OWN]
        self.dicts: list[Table] = _several(ReplicaDict, size)
        for table, own_dict in zip(self.tables[_torch.PARAMETERS], self.dicts, strict=True):
            table.own_dict = weakref.ref(own_dict)
        self.modules: list[Any] = list(map(object.__new__, module_layout.kinds))
        for module, own_dict in zip(self.modules, self.dicts, strict=True):
            object.__setattr__(module, "__dict__", own_dict)
        self.index = dict(zip(map(id, self.modules), count()))
        self.baseline: list[Table] = _several(dict, size)
        self.parameters: Sequence[Tensor] = ()
        self.buffers: list[Tensor] = []
        self.overridden: set[tuple[int, str]] = set()
        self.translator: Translator | None = None
        self.is_reusable = True
        self._mirrored: list[Table | None] = [None] * size  # the version of the source that each dict shows
        self._own_entries: dict[int, Table] = {}  # kept for the dicts that are filled anew in every call
        self._dirty: set[int] = set()  # dicts that hold more than that
        self._unbased: set[int] = set()
        self._not_copied: set[int] = set()  # modules that chose to be their own replica
        self._table_watch = _NO_TABLES
        self._were_tables_edited = False  # since the call began
        self._has_children = False  # they stay registered between calls
        self._holders: list[int] = []
        self._filled: list[Table] = []  # the tables that had anything in them when the call began
        self._watched_too = 0  # how many of those a later watch refers to
        self._with_none: set[int] = set()
        self._layout = TableLayout([])  # of the parameters that the dicts have names for

    @functools.cached_property
    def places_of_hooks(self) -> dict[int, int]:
        """Of its ``hook_tables``, by id."""
        return {id(table): place for place, table in enumerate(self.hook_tables)}

    def mirror(self, snapshot: Snapshot, sources: Sequence[nn.Module]) -> None:
        """Mirror the source's attributes, hooks and children. Only modules that changed cost anything."""
        if self._layout is not snapshot.parameter_layout:
            self._take_layout(snapshot.parameter_layout)
        for position in compress(count(), map(is_not, self._mirrored, snapshot.attributes)):
            self._mirror_module(position, snapshot.attributes[position])
        for position, hooks in snapshot.hooks:
            self.hook_tables[position].update(hooks)
        for position, names in snapshot.non_persistent:
            self.tables[_torch.NON_PERSISTENT][position].update(names)
        for position in self._module_layout.rebuilt:
            self._rebuild(position, sources[position])
        if self._has_children:
            for owner, name, child in self._module_layout.rebuilt_entries:
                self.tables[_torch.CHILDREN][owner][name] = None if child is None else self.modules[child]
        else:
            children = list(map(self.modules.__getitem__, self._module_layout.child_positions))
            self._module_layout.children.fill(self.tables[_torch.CHILDREN], children)

    def bind(self, snapshot: Snapshot, parameters: Sequence[Tensor], buffers: list[Tensor]) -> None:
        self.parameters, self.buffers = parameters, buffers
        self._layout.fill(self.tables[_torch.PARAMETERS], parameters)
        self._show_parameters(self._layout.entries(parameters))
        for position in self._with_none:
            own = self.tables[_torch.PARAMETERS][position]
            self.tables[_torch.FORMER_PARAMETERS][position].update(item for item in own.items() if item[1] is not None)
        snapshot.buffer_layout.fill(self.tables[_torch.BUFFERS], buffers)

    def assign(self, position: int, name: str, value: Any) -> None:
        if (position, name) not in self.overridden:
            if value is MISSING:
                self.dicts[position].pop(name, None)
            else:
                self.dicts[position][name] = value
            self._dirty.add(position)
            self._unbased.add(position)

    def record_baseline(self) -> None:
        """It is ready to run. Anything that differs from now on is somebody else's doing."""
        for position in self._module_layout.rebuilt:
            self._announce_members(position)
        self._take_baseline(tables=True)
        self._filled, self._watched_too = self._table_watch.filled, 0
        self._holders = self._count_holders()

    def changes(self) -> Changes:
        for position in self._module_layout.scripted:
            self._read_script(position)
        written = {
            position: differing_names(self.dicts[position], self.baseline[position])
            for position in changed_values(self.dicts, self.baseline)
        }
        self._dirty.update(written)
        replaced = []
        for position, names in written.items():
            for name in names:
                if name in _TABLES:
                    self._take_back_table(position, name)
                replaced.append(self.baseline[position].get(name))
        tables = []
        for place, before in self._table_watch.changes():
            self._were_tables_edited = True
            number, position = divmod(place, len(self.modules))
            tables.append((TABLES[number], position, before))
            replaced += [before.get(name) for name in differing_names(self._watched[place], before)]
        if any(compound_mask(replaced)):
            ids = set(map(id, replaced))
            self.is_reusable &= self.index.keys().isdisjoint(ids) and ids.isdisjoint(map(id, self._copies()))
        return Changes(written, tables)

    def accept(self, changes: Changes) -> None:
        self._unbased.update(changes.attributes)
        self._take_baseline(tables=bool(changes.tables))

    def undo(self, changes: Changes) -> None:
        restored = [(self.dicts[position], self.baseline[position]) for position in changes.attributes]
        for table, before in [(self.tables[kind][position], old) for kind, position, old in changes.tables] + restored:
            table.clear()
            table.update(before)

    def is_held(self) -> bool:
        """Whether a caller, a running thread or a graph refers to any of its modules or their tables."""
        return self._count_holders() != self._holders

    def drop_histories(self) -> None:
        """Detach the tensors in its attributes. It cannot be used again after that."""
        self.is_reusable = False
        for position in self._dirty:
            own_dict = self.dicts[position]
            self.baseline[position] = {}
            for name in own_dict.keys() - _OWN - self.tables[_torch.PARAMETERS][position].keys():
                with contextlib.suppress(TooLarge):
                    own_dict[name] = map_tensors(
                        own_dict[name], lambda t: t.detach().requires_grad_() if t.grad_fn else t
                    )

    def clear(self) -> bool:
        """Let go of everything that belongs to one call. Returns whether it can serve another."""
        rebuilt = self._module_layout.rebuilt
        for position in rebuilt:
            self.index.pop(id(self.modules[position]), None)
            self.modules[position] = object.__new__(self._module_layout.kinds[position])
            self.dicts[position] = ReplicaDict()
            self.tables[_torch.PARAMETERS][position].own_dict = weakref.ref(self.dicts[position])
            object.__setattr__(self.modules[position], "__dict__", self.dicts[position])
        self._show_parameters([None] * len(self._layout.names))
        for table in filter(None, self.tables[_torch.PARAMETERS]):
            dict.clear(table)
        for position in self._with_none:
            self.tables[_torch.FORMER_PARAMETERS][position].clear()
        for position in self._dirty.union(rebuilt):
            self.dicts[position].clear()
            self.baseline[position], self._mirrored[position] = {}, None
            if position not in self._own_entries:
                self._own_entries[position] = self._make_own_entries(position)
        self._empty_tables()
        if self.translator:
            self.translator.dismantle()
        self.parameters, self.buffers, self.translator, self._table_watch = (), [], None, _NO_TABLES
        self.overridden, self._dirty, self._not_copied = set(), set(), set()
        self._filled, self._watched_too, self._were_tables_edited = [], 0, False
        same_classes = list(map(type, self.modules)) == self._module_layout.kinds
        return same_classes and identical(list(map(vars, self.modules)), self.dicts)

    def _empty_tables(self) -> None:
        self._has_children = not (self._were_tables_edited or self._table_watch is _NO_TABLES)
        tables, children = self._all_tables, self.tables[_torch.CHILDREN]
        if self._has_children:  # then we know which are filled. Those of the children come first.
            tables = [*self._filled[sum(map(bool, children)) :], *self.tables[_torch.NON_PERSISTENT]]
            tables += map(children.__getitem__, self._module_layout.rebuilt)
            for owner, name, _ in self._module_layout.rebuilt_entries:
                children[owner][name] = None
        for table in filter(None, tables):
            table.clear()

    def _take_layout(self, layout: TableLayout) -> None:
        """``_former_parameters`` lacks the empty entries of ``_parameters``. Without any, one table serves as both."""
        self._layout, self._mirrored = layout, [None] * len(self.dicts)
        self._own_entries = {}
        self._with_none = {layout.owners[entry] for entry in layout.empty_entries}
        self.tables[_torch.FORMER_PARAMETERS][:] = [
            {} if position in self._with_none else table
            for position, table in enumerate(self.tables[_torch.PARAMETERS])
        ]

    def _show_parameters(self, entries: Sequence[Any]) -> None:
        """As in stock, they are attributes too."""
        dicts, baseline = self.dicts, self.baseline
        for owner, name, entry in zip(self._layout.owners, self._layout.names, entries, strict=True):
            dicts[owner][name] = baseline[owner][name] = entry

    def _mirror_module(self, position: int, attributes: Table) -> None:
        own_dict = self.dicts[position]
        own_dict.clear()
        own_dict.update(attributes)
        own_dict.update(self._own_entries.get(position) or self._make_own_entries(position))
        self._mirrored[position] = attributes
        self._unbased.add(position)

    def _make_own_entries(self, position: int) -> Table:
        """The tables come last, so that any name added later shows in the sequence of values alone."""
        tables = zip(_OWN, map(itemgetter(position), self._own), strict=True)
        return {**dict.fromkeys(self._layout.names_of(position)), **dict(tables)}

    def _rebuild(self, position: int, source: nn.Module) -> None:
        """Let a module that overrides replication make its replica, and fit that in."""
        self.index.pop(id(self.modules[position]), None)
        self.modules[position] = replica = _torch.replicate_one(source)
        if replica is source:
            self._not_copied.add(position)
            return
        self.index[id(replica)] = position
        made, original = vars(replica), vars(source)
        if position in self._module_layout.scripted:
            for kind in _torch.FORWARD_HOOKS:
                made[kind].update(original[kind])
            return
        self.overridden.update((position, name) for name in differing_names(made, original))
        for kind in _torch.HOOKS:
            if made.get(kind) is not original.get(kind):
                self.tables[kind][position].clear()
                self.tables[kind][position].update(made.get(kind, {}))
        for kind in REGISTRIES:
            self.tables[kind][position].update(item for item in made[kind].items() if item[0] not in original[kind])
        self._mirror_module(position, made)
        object.__setattr__(replica, "__dict__", self.dicts[position])

    def _announce_members(self, position: int) -> None:
        """Assign a rebuilt module's members one by one, as stock does: RNNs and TorchScript take note of that."""
        replica = self.modules[position]
        if position in self._not_copied or not _overrides_setattr(type(replica)):
            return
        members = {name: member for kind in REGISTRIES for name, member in self.tables[kind][position].items()}
        if position in self._module_layout.scripted:
            for name, child in self.tables[_torch.CHILDREN][position].items():
                getattr(replica, _torch.CHILDREN)[name] = child
            members |= {name: value for name, value in self.dicts[position].items() if name not in _OWN}
            members[_torch.FORMER_PARAMETERS] = self.tables[_torch.FORMER_PARAMETERS][position]
        for name, member in members.items():
            if member is not None:
                setattr(replica, name, member)
        self._unbased.add(position)

    def _read_script(self, position: int) -> None:
        replica, own_dict = self.modules[position], self.dicts[position]
        self.tables[_torch.BUFFERS][position].update(table_of(replica, _torch.BUFFERS))
        for name, value in _torch.script_attributes(replica).items():
            if not equal_constants([value, own_dict.get(name)]):
                own_dict[name] = value

    def _take_back_table(self, position: int, kind: str) -> None:
        """A forward has replaced a whole table, as ``del layers[0]`` does. Treat that as edits of ours."""
        own, contents = self.tables[kind][position], dict(dict.get(self.dicts[position], kind, {}))
        own.clear()
        own.update(contents)
        self.dicts[position][kind] = own

    def _take_baseline(self, tables: bool) -> None:
        for position in self._unbased:
            self.baseline[position] = self.dicts[position].copy()
        self._unbased.clear()
        if tables:
            self._table_watch = TableWatch(self._watched)
            if self._filled:
                self._watched_too = len({*map(id, self._filled)} & {*map(id, self._table_watch.filled)})

    def _copies(self) -> list[Any]:
        return [copy for _, copy in self.translator.made.values()] if self.translator else []

    def _count_holders(self) -> list[int]:
        counts = list(map(_python.count_references, chain(self.modules, self._copies())))
        for position in self._not_copied:
            counts[position] = 0
        # A view of a table, or a shallow copy of a module, holds tables alone.
        in_tables = sum(map(_python.count_references, chain(self._filled, self.dicts))) - self._watched_too
        return [*counts, in_tables]


def _several(kind: type, size: int) -> list[Any]:
    return [kind() for _ in range(size)]


def _overrides_setattr(kind: Any) -> bool:
    return kind.__setattr__ is not nn.Module.__setattr__
