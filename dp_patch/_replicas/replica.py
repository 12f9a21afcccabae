"""One replica of a module tree. See Note [The life of a replica] in ``pool``."""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from itertools import chain, compress, count
from operator import is_not
from typing import Any, NamedTuple

from torch import Tensor, nn

from dp_patch import _python, _torch
from dp_patch._common.arguments import map_arguments
from dp_patch._common.values import MISSING, identical
from dp_patch._replicas.layout import ModuleLayout, table_of
from dp_patch._replicas.references import Translator
from dp_patch._replicas.replica_dicts import Parameters, ReplicaDict
from dp_patch._replicas.state.compare import equal_constants
from dp_patch._replicas.tables import Key, Table, TableLayout, TableWatch, changed_values, differing_names
from dp_patch._replicas.tracker import BOOKKEEPING, TABLES, SourceState

# The tables of which each module of a replica has its own, with their types.
_OWN_TABLES: dict[str, type] = {
    _torch.CHILDREN: dict,
    _torch.PARAMETERS: Parameters,
    _torch.BUFFERS: dict,
    **dict.fromkeys(_torch.HOOKS, OrderedDict),
    _torch.NON_PERSISTENT: set,
    _torch.FORMER_PARAMETERS: dict,
}


class Changes(NamedTuple):
    """What was written to a replica since its baseline."""

    attributes: dict[int, list[str]]  # the names, by module
    tables: list[tuple[str, int, Table]]  # the kind, the module, and the earlier contents


class Replica:
    """The replica modules. All its lists go by their positions in the layout.

    Attributes:
        dicts: their ``__dict__``.
        tables: their own tables, by kind.
        parameter_tables, buffer_tables, hook_tables: some of those again. The hooks' come kind after kind.
        baseline: copies of ``dicts``, against which writes are found.
        parameters, buffers: its copies, by their places in the source's layouts.
        counterparts: what stands for each member and private container of the source here, by its id.
        source_tensors: the way back, for parameters and buffers. Both are filled in when they are needed.
        translator: has the copies of closures, containers and the like that point at this replica.
        is_reusable: false once references to its modules were added or removed, since we cannot tell who holds it.
    """

    def __init__(self, layout: ModuleLayout) -> None:
        self._layout = layout
        self.tables: dict[str, list[Any]] = {kind: [make() for _ in layout.kinds] for kind, make in _OWN_TABLES.items()}
        self.parameter_tables = self.tables[_torch.PARAMETERS]
        self.buffer_tables = self.tables[_torch.BUFFERS]
        self.hook_tables = self._tables_of(*_torch.HOOKS)
        self._watched = self._tables_of(*TABLES)
        self._unwatched = self._tables_of(_torch.NON_PERSISTENT, _torch.FORMER_PARAMETERS)
        self.dicts: list[Table] = [ReplicaDict() for _ in layout.kinds]
        self.baseline: list[Table] = [{} for _ in layout.kinds]
        self.modules = list(map(self._blank_module, range(len(layout.kinds))))
        self.index = dict(zip(map(id, self.modules), count()))
        self.is_reusable = True
        self._parameter_layout = TableLayout([])
        self._mirrored: list[Table | None] = []  # the version of the source's attributes that each dict shows
        self._forget_call()

    def _forget_call(self) -> None:
        self.parameters: Sequence[Tensor] = ()
        self.buffers: list[Tensor] = []
        self.counterparts: dict[int, Any] = {}
        self.source_tensors: dict[int, Tensor] | None = None
        self.translator: Translator | None = None
        self._dirty = set(self._layout.rebuilt)  # the dicts that hold more than a version of the source's
        self._overridden: set[Key] = set()  # what a module's own replication has set, which we leave alone
        self._table_watch = TableWatch()
        self._filled: list[Table] = []  # the tables that had anything in them when the forward began
        self._holders: list[int] = []  # the counts of references then
        self._edited: set[int] = set()  # the places of the watched tables that have changed since

    @property
    def tensors(self) -> list[Tensor]:
        """In the order of ``SourceState.tensors``."""
        return [*self.parameters, *self.buffers]

    @functools.cached_property
    def places_of_hooks(self) -> dict[int, int]:
        """Of its ``hook_tables``, by id."""
        return dict(zip(map(id, self.hook_tables), count()))

    def mirror(self, state: SourceState, sources: Sequence[nn.Module]) -> None:
        """Take on the source's attributes, hooks and children. A dict that shows the current version stays as it is."""
        if self._parameter_layout is not state.parameter_layout:  # the dicts have the parameters' names
            self._parameter_layout = state.parameter_layout
            self._mirrored = [None] * len(sources)
        for position in compress(count(), map(is_not, self._mirrored, state.attributes)):
            self._mirror_module(position, state.attributes[position])
        for place, hooks in state.hooks.items():
            self.hook_tables[place].update(hooks)
        for position, names in state.non_persistent.items():
            self.tables[_torch.NON_PERSISTENT][position].update(names)
        for position in self._layout.rebuilt:
            self._rebuild(position, sources[position])
        children = list(map(self.modules.__getitem__, self._layout.child_positions))
        self._layout.children.register(children, self.tables[_torch.CHILDREN])

    def bind(self, state: SourceState, parameters: Sequence[Tensor], buffers: list[Tensor]) -> None:
        """As in stock, the parameters are also attributes, and are listed in ``_former_parameters``."""
        self.parameters = parameters
        self.buffers = buffers
        state.buffer_layout.register(buffers, self.buffer_tables)
        own = self.parameter_tables
        former = self.tables[_torch.FORMER_PARAMETERS]
        for (position, name), parameter in state.parameter_layout.entries(parameters):
            own[position].setdefault(name, parameter)  # which passes by `Parameters.__setitem__`
            self.dicts[position][name] = self.baseline[position][name] = parameter
            if parameter is not None:
                former[position][name] = parameter

    def assign(self, position: int, name: str, value: Any) -> None:
        """Set or delete an attribute, which does not count as a write."""
        if (position, name) in self._overridden:
            return
        self._dirty.add(position)
        for table in (self.dicts[position], self.baseline[position]):
            if value is MISSING:
                table.pop(name, None)
            else:
                table[name] = value

    def record_baseline(self) -> None:
        """It is ready to run. Anything that differs from now on is somebody else's doing."""
        for position in self._layout.rebuilt:
            self._announce_members(position)
        self._filled = [*self._table_watch.start(self._watched), *filter(None, self._unwatched)]
        self._holders = self._count_holders()

    def changes(self) -> Changes:
        for position in self._layout.scripted:
            self._read_script(position)
        changes = Changes({}, [])
        replaced = []
        for position in changed_values(self.dicts, self.baseline):
            self._dirty.add(position)
            changes.attributes[position] = differing_names(self.dicts[position], self.baseline[position])
            for name in changes.attributes[position]:
                replaced.append(self.baseline[position].get(name))
                if name in TABLES:
                    self._take_back_table(position, name)
        for place, before in self._table_watch.changes():
            self._edited.add(place)
            number, position = divmod(place, len(self.modules))
            changes.tables.append((TABLES[number], position, before))
            replaced += map(before.get, differing_names(self._watched[place], before))
        if replaced:  # a reference that is gone could hide a new holder's from the count
            self.is_reusable &= set(map(id, replaced)).isdisjoint(chain(self.index, map(id, self._copies())))
        return changes

    def accept(self, changes: Changes) -> None:
        """Make these changes part of the baseline."""
        for position in changes.attributes:
            self.baseline[position] = self.dicts[position].copy()
        if changes.tables:
            self._table_watch.start(self._watched)

    def undo(self, changes: Changes) -> None:
        for kind, position, before in changes.tables:
            _replace_contents(self.tables[kind][position], before)
        for position in changes.attributes:
            _replace_contents(self.dicts[position], self.baseline[position])

    def is_held(self) -> bool:
        """Whether a caller, a running thread or a graph refers to any of its modules or their tables."""
        return self._count_holders() != self._holders

    def drop_histories(self) -> None:
        """Detach the tensors in its attributes. It cannot be used again after that."""
        self.is_reusable = False
        for position in self._dirty:
            own_dict = self.dicts[position]
            self.baseline[position] = {}
            for name in own_dict.keys() - _OWN_TABLES.keys() - self.parameter_tables[position].keys():
                own_dict[name] = map_arguments(_without_history, own_dict[name])

    def clear(self) -> bool:
        """Let go of everything that belongs to one call. Returns whether it can serve another."""
        for position in self._layout.rebuilt:
            self.index.pop(id(self.modules[position]), None)
            self.dicts[position] = ReplicaDict()
            self.modules[position] = self._blank_module(position)
        for position, name in self._parameter_layout.places:
            self.dicts[position][name] = self.baseline[position][name] = None
        for position in self._dirty:
            self.dicts[position].clear()
            self.baseline[position] = {}
            self._mirrored[position] = None
        for table in filter(None, self.parameter_tables):
            dict.clear(table)  # their own method would take the names out of the dicts
        for table in filter(None, chain(self._filled, self._unwatched, map(self._watched.__getitem__, self._edited))):
            table.clear()
        if self.translator:
            self.translator.dismantle()
        self._forget_call()
        same_classes = list(map(type, self.modules)) == self._layout.kinds
        return same_classes and identical(list(map(vars, self.modules)), self.dicts)

    def _tables_of(self, *kinds: str) -> list[Table]:
        return [table for kind in kinds for table in self.tables[kind]]

    def _blank_module(self, position: int) -> Any:
        module: Any = object.__new__(self._layout.kinds[position])
        object.__setattr__(module, "__dict__", self.dicts[position])
        self.parameter_tables[position].own_dict = weakref.ref(self.dicts[position])
        return module

    def _mirror_module(self, position: int, attributes: Table) -> None:
        """Our own entries come last. So a name that replaces another shows in the sequence of values alone."""
        own_dict = self.dicts[position]
        own_dict.clear()
        own_dict.update(attributes)
        own_dict.update(dict.fromkeys(attributes.get(_torch.PARAMETERS, ())))
        for kind, tables in self.tables.items():
            own_dict[kind] = tables[position]
        own_dict[_torch.IS_REPLICA] = True
        self.baseline[position] = own_dict.copy()
        self._mirrored[position] = attributes

    def _rebuild(self, position: int, source: nn.Module) -> None:
        """Let a module that overrides replication make its replica, and fit that in."""
        self.index.pop(id(self.modules[position]), None)
        self.modules[position] = replica = _torch.replicate_one(source)
        if replica is source:  # it has chosen to be its own replica, and so stays out of the index
            return
        self.index[id(replica)] = position
        made = vars(replica)
        original = vars(source)
        if position in self._layout.scripted:
            for kind in _torch.FORWARD_HOOKS:
                made[kind].update(original[kind])
            return
        self._overridden.update((position, name) for name in differing_names(made, original))
        for kind in _torch.HOOKS:
            if made.get(kind) is not original.get(kind):
                _replace_contents(self.tables[kind][position], made.get(kind, {}))
        for kind in _torch.REGISTRIES:
            self.tables[kind][position].update(item for item in made[kind].items() if item[0] not in original[kind])
        self._mirror_module(position, made | {_torch.PARAMETERS: original[_torch.PARAMETERS]})
        object.__setattr__(replica, "__dict__", self.dicts[position])

    def _announce_members(self, position: int) -> None:
        """Assign a rebuilt module's members one by one, as stock does: RNNs and TorchScript take note of that."""
        replica = self.modules[position]
        if id(replica) not in self.index or type(replica).__setattr__ is nn.Module.__setattr__:  # type: ignore[comparison-overlap]
            return
        members = {name: member for kind in _torch.REGISTRIES for name, member in self.tables[kind][position].items()}
        if position in self._layout.scripted:
            for name, child in self.tables[_torch.CHILDREN][position].items():
                getattr(replica, _torch.CHILDREN)[name] = child
            members |= {name: value for name, value in self.dicts[position].items() if name not in BOOKKEEPING}
            members[_torch.FORMER_PARAMETERS] = self.tables[_torch.FORMER_PARAMETERS][position]
        for name, member in members.items():
            if member is not None:
                setattr(replica, name, member)
        self.baseline[position] = self.dicts[position].copy()

    def _read_script(self, position: int) -> None:
        """Bring what a TorchScript module has written in C++ into our tables."""
        replica = self.modules[position]
        own_dict = self.dicts[position]
        self.buffer_tables[position].update(table_of(replica, _torch.BUFFERS))
        for name, value in _torch.script_attributes(replica).items():
            if not equal_constants([value, own_dict.get(name)]):
                own_dict[name] = value

    def _take_back_table(self, position: int, kind: str) -> None:
        """A forward has replaced a whole table, as ``del layers[0]`` does. Treat that as edits of ours."""
        own = self.tables[kind][position]
        _replace_contents(own, dict(dict.get(self.dicts[position], kind, {})))
        self.dicts[position][kind] = own

    def _copies(self) -> list[Any]:
        return [copy for _, copy in self.translator.made.values()] if self.translator else []

    def _count_holders(self) -> list[int]:
        counts = list(map(_python.count_references, chain(self.modules, self._copies())))
        for position in self._layout.rebuilt:
            if id(self.modules[position]) not in self.index:  # the source's own, which anybody may hold
                counts[position] = 0
        # A view of a table, or a shallow copy of a module, holds tables alone.
        return [*counts, sum(map(_python.count_references, chain(self._filled, self.dicts)))]


def _replace_contents(table: Table, contents: Table) -> None:
    table.clear()
    table.update(contents)


def _without_history(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_() if tensor.grad_fn else tensor
