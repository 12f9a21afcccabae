"""A rowwise module as each part meets it: a shallow copy that holds that device's weights.

The module itself will not do. Native and compiled code read ``self.weight`` where no mode sees it, and other threads
may be using the module meanwhile. The copies last for one call.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from dp_patch import _python, _torch
from dp_patch._common.values import MISSING, identical, is_atomic, is_container, is_mutable, is_tensor
from dp_patch._common.walk import TooLarge, map_leaves
from dp_patch._exact.part_values import PartValues
from dp_patch._sharded.tensor import is_stand_in

_SHARED = frozenset({*_torch.HOOKS, _torch.NON_PERSISTENT})


def members_to_copy(module: nn.Module) -> list[nn.Module] | None:
    """The modules of its tree. None if some weights do not exist yet, or are kept by TorchScript."""
    members = []
    for member in _torch.modules_of(module):
        if _torch.is_lazy(member):
            return None
        if not _torch.is_scripted(type(member)):
            members.append(member)
        elif _torch.weights_of(member):
            return None
    return members


class ModuleCopies:
    """One part's copy of each of these modules."""

    def __init__(self, members: Sequence[nn.Module], values: PartValues, index: int) -> None:
        self._values = values
        self._index = index
        self._open: set[int] = set()  # the values that `local` is inside of, which may refer to themselves
        self.by_id = {id(member): object.__new__(type(member)) for member in members}
        for member, copy in zip(members, self.by_id.values(), strict=True):
            for name, value in list(vars(member).items()):
                if name in _torch.REGISTRIES:
                    value = type(value)(zip(value, map(self.local, value.values()), strict=True))
                elif name not in _SHARED:
                    value = self.local(value)
                vars(copy)[name] = value
        self.tables = _tables_of(self.by_id.values())
        self._before = list(map(dict, self.tables))

    def local(self, value: Any) -> Any:
        """The value as this part gets it."""
        if is_atomic(value) or id(value) in self._open:
            return value
        if id(value) in self.by_id:
            return self.by_id[id(value)]
        if is_tensor(value):
            if value.device != self._values.partition.device_0:
                return value
            # A spread one has been stored by an earlier forward, and is split as an argument is.
            return self._values.for_parts(value, is_argument=is_stand_in(value))[self._index]
        self._open.add(id(value))
        result = self._redirected(value)
        self._open.remove(id(value))
        return result

    def _redirected(self, value: Any) -> Any:
        """What refers to the modules has to refer to their copies. A compiled module's forward is such a closure."""
        if type(value) is MethodType and id(value.__self__) in self.by_id:
            return MethodType(value.__func__, self.local(value.__self__))
        if isinstance(value, functools.partial):
            old = value.func, value.args
            function, args = new = self.local(old)
            return value if new is old else functools.partial(function, *args, **value.keywords)
        if type(value) is FunctionType and value.__closure__:
            closure = tuple(map(self._local_cell, value.__closure__))
            return value if identical(closure, value.__closure__) else _python.copy_of_function(value, closure)
        with contextlib.suppress(TooLarge):
            if is_container(value) and is_mutable(value):  # it may collect results, so it stays shared if it can
                return map_leaves(value, lambda path, item: self.local(item) if self._is_member(item) else item)
            if is_container(value):
                return map_leaves(value, lambda path, item: self.local(item), tuples_only=True)
        return value

    def _local_cell(self, cell: CellType) -> CellType:
        with contextlib.suppress(ValueError):  # it is empty
            old = cell.cell_contents
            if callable(old) and (new := self.local(old)) is not old:
                return CellType(new)
        return cell

    def _is_member(self, value: Any) -> bool:
        return id(value) in self.by_id or (is_tensor(value) and self._values.scope.is_weight(value))

    def written(self) -> Iterator[tuple[int, str]]:
        """The place among ``tables`` and the name of each entry that the forward has set or deleted."""
        for place, (before, table) in enumerate(zip(self._before, self.tables, strict=True)):
            for name in before | table:
                if before.get(name, MISSING) is not table.get(name, MISSING) and name not in _torch.FLAT_WEIGHTS:
                    yield place, name


def write_back(members: Sequence[nn.Module], parts: Sequence[ModuleCopies], values: PartValues) -> None:
    """Give the modules what the parts have written to their copies. If any write is refused, none is made."""
    for member in members:
        values.note_whole([part.by_id[id(member)] for part in parts], member)
    writes = {
        (place, name): values.joined([part.tables[place].get(name, MISSING) for part in parts], name)
        for writer in parts
        for place, name in writer.written()
    }
    tables = _tables_of(members)
    for (place, name), value in writes.items():
        if value is MISSING:
            tables[place].pop(name, None)
        else:
            tables[place][name] = value


def _tables_of(modules: Iterable[nn.Module]) -> list[dict[str, Any]]:
    return [
        table
        for attributes in map(vars, modules)
        for table in (attributes, *map(attributes.__getitem__, _torch.REGISTRIES))
    ]
