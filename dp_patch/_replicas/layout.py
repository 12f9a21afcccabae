"""The shape of a module tree, flattened. A module's place in this order is its *position*."""

import weakref
from collections.abc import Callable
from itertools import count
from typing import Any

from torch import nn

from dp_patch import _torch
from dp_patch._common.snapshot import classes_with_state
from dp_patch._replicas.tables import Table, TableLayout


def table_of(module: nn.Module, kind: str) -> Table:
    """A module's own table, or a copy where TorchScript keeps it in C++."""
    table = getattr(module, kind, {})
    return table if isinstance(table, dict) else dict(table.items())


def attributes_of(module: nn.Module) -> Table:
    """A module's plain attributes: its ``__dict__``, or a copy where TorchScript keeps them in C++."""
    return _torch.script_attributes(module) if _torch.is_scripted(type(module)) else vars(module)


class ModuleLayout:
    """The modules of a model, each once, in the order of ``modules()``. It refers to them weakly.

    Attributes:
        index: their positions, by id.
        child_positions: for each place in ``children``, that module's position.
        parents: by a module's position, that of the one before it on its path. A name may have a dot in it.
        rebuilt: the modules that override replication, and so are replicated afresh on every call.
        scripted: those of them that are TorchScript.
        mixes_script_and_python: one of these has a Python child, so the model cannot be replicated.
    """

    def __init__(self, root: nn.Module, on_death: Callable[[Any], None]) -> None:
        self.paths, modules = zip(*_torch.named_modules(root), strict=True)
        self._references = [weakref.ref(module, on_death) for module in modules]
        self.index = dict(zip(map(id, modules), count()))
        self.kinds = list(map(type, modules))
        self.classes_with_state = classes_with_state(self.kinds)
        self.children = TableLayout([table_of(module, _torch.CHILDREN) for module in modules])
        self.child_positions = [self.index[key] for key in self.children.place_of]
        self.parents = {
            child: owner
            for (owner, name), child in self.children.entries(self.child_positions)
            if child and self.paths[child] == _torch.dotted(self.paths[owner], name)
        }
        self.rebuilt = [position for position, kind in enumerate(self.kinds) if _torch.overrides_replication(kind)]
        self.scripted = {position for position in self.rebuilt if _torch.is_scripted(self.kinds[position])}
        self.mixes_script_and_python = any(
            owner in self.scripted and child not in self.scripted
            for (owner, _), child in self.children.entries(self.child_positions)
        )

    def modules(self) -> list[Any]:
        """The modules, with None for any that has died."""
        return [reference() for reference in self._references]

    def module_at(self, position: int) -> Any:
        return self._references[position]()
