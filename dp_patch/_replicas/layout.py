"""The shape of a module tree, flattened: which modules there are, and where their tensors are registered."""

import bisect
import functools
import weakref
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any

from torch import nn

from dp_patch import _torch
from dp_patch._common.snapshot import ClassState, classes_with_state
from dp_patch._common.warnings import Site
from dp_patch._replicas.tables import Table, all_values

_set_if_absent = dict.setdefault


def table_of(module: nn.Module, kind: str) -> Table:
    """A module's own table, or a copy where TorchScript keeps it in C++."""
    table = getattr(module, kind, {})
    return table if isinstance(table, dict) else dict(table.items())


def attributes_of(module: nn.Module) -> Table:
    """A module's plain attributes: its ``__dict__``, or a copy where TorchScript keeps them in C++."""
    return _torch.script_attributes(module) if _torch.is_scripted(type(module)) else vars(module)


class TableLayout:
    """Where the children, the parameters or the buffers of a model are registered. It holds none of them.

    Attributes:
        owners, names: the module and the name of each entry.
        places: for each entry, its place among the distinct members, or -1 for ``None``.
        place_of: those places by ``id``.
    """

    def __init__(self, tables: Sequence[Table]) -> None:
        self._lengths = list(map(len, tables))
        self.owners = list(chain.from_iterable(map(repeat, range(len(tables)), self._lengths)))
        self.names = list(chain.from_iterable(tables))
        self._ids = list(map(id, all_values(tables)))
        first_entries: dict[int, int] = {}
        for entry, key in enumerate(self._ids):
            if key != id(None):
                first_entries.setdefault(key, entry)
        self.first_entries = list(first_entries.values())
        self.place_of = {key: place for place, key in enumerate(first_entries)}
        self.places = list(map(self.place_of.get, self._ids, repeat(-1)))
        self._has_repeats = len(self.places) > len(self.place_of)
        self.empty_entries = [entry for entry, place in enumerate(self.places) if place < 0]

    def read(self, tables: Sequence[Table]) -> list[Any] | None:
        """The distinct members, or None if the tables no longer fit this layout."""
        if list(map(len, tables)) != self._lengths:
            return None
        if not self.names:
            return []
        filled = list(filter(None, tables))
        entries = all_values(filled)
        if list(map(id, entries)) != self._ids or list(chain.from_iterable(filled)) != self.names:
            return None
        return list(map(entries.__getitem__, self.first_entries)) if self._has_repeats else entries

    def entries(self, members: Sequence[Any]) -> Sequence[Any]:
        """For each entry, its stand-in among those for the distinct members."""
        return list(map([*members, None].__getitem__, self.places)) if self._has_repeats else members

    def fill(self, tables: Sequence[Table], members: Sequence[Any]) -> None:
        """Register stand-ins for the distinct members in a replica's empty tables, past any code of theirs."""
        for owner, name, entry in zip(self.owners, self.names, self.entries(members), strict=True):
            _set_if_absent(tables[owner], name, entry)

    def names_of(self, owner: int) -> list[str]:
        start = bisect.bisect_left(self.owners, owner)
        return self.names[start : start + self._lengths[owner]]

    def has_names_of(self, other: "TableLayout") -> bool:
        return self.names == other.names and self.owners == other.owners


class ModuleLayout:
    """The modules of a model, each once, in the order of ``modules()``. It refers to them weakly.

    Attributes:
        rebuilt: the modules that override replication, and so are replicated afresh on every call.
        scripted: those of them that are TorchScript.
    """

    def __init__(self, root: nn.Module, on_death: Callable[[Any], None]) -> None:
        modules: list[nn.Module] = []
        self.paths: list[str] = []
        self.parents: list[int] = []
        self.index: dict[int, int] = {}
        pending = [(root, "", -1)]
        while pending:
            module, path, parent = pending.pop()
            if module is not None and id(module) not in self.index:
                self.index[id(module)] = position = len(modules)
                modules.append(module)
                self.paths.append(path)
                self.parents.append(parent)
                children = reversed(table_of(module, _torch.CHILDREN).items())
                pending += [(child, _torch.dotted(path, name), position) for name, child in children]
        self._references = [weakref.ref(module, on_death) for module in modules]
        self.kinds = list(map(type, modules))
        overriding = set(filter(_torch.overrides_replication, set(self.kinds)))
        self.rebuilt = [position for position, kind in enumerate(self.kinds) if kind in overriding]
        self.scripted = {position for position in self.rebuilt if _torch.is_scripted(self.kinds[position])}
        self.children = TableLayout([table_of(module, _torch.CHILDREN) for module in modules])
        self.child_positions = list(map(self.index.__getitem__, self.children.place_of))

    @property
    def mixes_script_and_python(self) -> bool:
        """Whether a TorchScript module has a Python child, which cannot be replicated."""
        return any(
            parent in self.scripted and position not in self.scripted for position, parent in enumerate(self.parents)
        )

    @functools.cached_property
    def rebuilt_entries(self) -> list[tuple[int, str, int | None]]:
        """The entries of ``children`` that a ``rebuilt`` module has or is: each one's owner, name and child."""
        layout, rebuilt = self.children, set(self.rebuilt)
        entries = zip(layout.owners, layout.names, layout.entries(self.child_positions), strict=True)
        return [(owner, name, child) for owner, name, child in entries if owner in rebuilt or child in rebuilt]

    @functools.cached_property
    def classes_with_state(self) -> list[ClassState]:
        return classes_with_state(self.kinds)

    def modules(self) -> list[Any]:
        """The modules, with None for any that has died."""
        return [reference() for reference in self._references]

    def module_at(self, position: int) -> Any:
        return self._references[position]()

    def site(self, position: int, name: str) -> Site:
        return Site(self.kinds[position], self.paths[position], name)
