"""A rowwise module as each part meets it: a shallow copy that holds that device's weights.

Native and compiled code read ``self.weight`` where no mode sees it. And other threads may be using the module itself.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._common.values import MISSING, is_atomic, is_container, is_mutable, is_tensor, rebuild
from dp_patch._common.walk import TooLarge, map_leaves, zip_items
from dp_patch._exact.common_tensors import CommonTensors, are_equal, refusal
from dp_patch._sharded.partition import Partition
from dp_patch._sharded.scope import Scope
from dp_patch._sharded.tensor import from_parts, is_stand_in

_TABLES = (_torch.PARAMETERS, _torch.BUFFERS, _torch.CHILDREN)
_SHARED = frozenset({*_torch.HOOKS, _torch.NON_PERSISTENT})


def can_have_twins(module: nn.Module) -> bool:
    """Not for weights that do not exist yet, or that TorchScript keeps."""
    return not any(
        (isinstance(member, nn.modules.lazy.LazyModuleMixin) and member.has_uninitialized_params())
        or (_torch.is_scripted(type(member)) and bool(_torch.weights_of(member)))
        for member in _torch.modules_of(module)
    )


class Twins:
    """One twin for each part. What they write in the forward reaches the module by :meth:`write_back`."""

    def __init__(
        self,
        module: nn.Module,
        scope: Scope,
        axis: int,
        partition: Partition,
        common: CommonTensors,
        rows_of: Callable[[Tensor], Sequence[Tensor]],
    ) -> None:
        self._scope, self._axis, self._partition = scope, axis, partition
        self._common, self._rows_of = common, rows_of
        self._modules = {
            path: member for path, member in _torch.named_modules(module) if not _torch.is_scripted(type(member))
        }
        self._twins = {
            id(member): [object.__new__(type(member)) for _ in partition.ranks] for member in self._modules.values()
        }
        for member in self._modules.values():
            for index, twin in enumerate(self._twins[id(member)]):
                vars(twin).update(self._attributes_for(member, index))
        self._before = [[dict(table) for table in tables] for _, _, tables in self._tables()]

    def local(self, value: Any, index: int, seen: frozenset[int] = frozenset()) -> Any:
        """The value as this part gets it. Methods and closures, which compiled modules hold, follow the twin."""
        if is_atomic(value) or id(value) in seen:
            return value
        if id(value) in self._twins:
            return self._twins[id(value)][index]
        if is_stand_in(value):  # an earlier forward has stored it, and it is split as an argument is
            return self._rows_of(value)[index]
        if is_tensor(value):
            return self._common.copies_of(value)[index] if value.device == self._partition.device_0 else value
        inner = functools.partial(self.local, index=index, seen=seen | {id(value)})
        if type(value) is MethodType:
            owner = inner(value.__self__) if id(value.__self__) in self._twins else value.__self__
            return value if owner is value.__self__ else MethodType(value.__func__, owner)
        if isinstance(value, functools.partial):
            given = value.func, value.args
            function, args = local = inner(given)
            return value if local is given else functools.partial(function, *args, **value.keywords)
        if type(value) is FunctionType and value.__closure__:
            return _with_closure(value, lambda content: inner(content) if callable(content) else content)
        if is_container(value):
            # A list or dict may collect results, so it stays shared unless it holds members of the module.
            leaf = (lambda item: inner(item) if self._is_member(item) else item) if is_mutable(value) else inner
            with contextlib.suppress(TooLarge):
                return map_leaves(value, lambda path, item: leaf(item), tuples_only=not is_mutable(value))
        return value

    def write_back(self, name: str, wholes: dict[int, Tensor]) -> None:
        """Pass on what the parts agree on, and join what has their rows. Anything else is refused.

        Args:
            wholes: the call's arguments and results, by the id of their first part.
        """
        originals: dict[int, Any] = wholes | self._common.originals()
        originals |= {id(self._twins[id(member)][0]): member for member in self._modules.values()}
        writes = []
        for (path, table, tables), before in zip(self._tables(), self._before, strict=True):
            for key in dict.fromkeys(key for part in (*before, *tables) for key in part):
                values = [part.get(key, MISSING) for part in tables]
                is_written = any(new is not old.get(key, MISSING) for new, old in zip(values, before, strict=True))
                if is_written and key not in _torch.FLAT_WEIGHTS:
                    place = f"{path}.{key}".lstrip(".")
                    writes.append((table, key, self._joined(values, originals, name, place)))
        for table, key, value in writes:
            if value is MISSING:
                table.pop(key, None)
            else:
                table[key] = value

    def _attributes_for(self, module: nn.Module, index: int) -> Iterator[tuple[str, Any]]:
        for name, value in list(vars(module).items()):
            if name in _TABLES:
                yield name, type(value)((key, self.local(member, index)) for key, member in value.items())
            else:
                yield name, value if name in _SHARED else self.local(value, index)

    def _is_member(self, value: Any) -> bool:
        return id(value) in self._twins or (is_tensor(value) and self._scope.is_weight(value))

    def _tables(self) -> Iterator[tuple[str, dict[str, Any], list[dict[str, Any]]]]:
        """Each module's path with each of its tables, and its twins' own."""
        for path, module in self._modules.items():
            twins = [twin.__dict__ for twin in self._twins[id(module)]]
            yield path, vars(module), twins
            for kind in _TABLES:
                yield path, vars(module)[kind], [twin[kind] for twin in twins]

    def _joined(self, values: Sequence[Any], originals: dict[int, Any], name: str, place: str) -> Any:
        first, axis, partition = values[0], self._axis, self._partition
        if id(first) in originals:
            return originals[id(first)]
        if all(map(is_tensor, values)):
            if [value.shape[axis : axis + 1] for value in values] == [(size,) for size in partition.sizes]:
                if tuple(value.device for value in values) == partition.places:
                    return from_parts(values, axis, partition)
                return torch.cat([value.to(first.device) for value in values], axis)
            if are_equal(values):
                return first
        elif (columns := zip_items(values)) is not None:
            return rebuild(first, [self._joined(column, originals, name, place) for column in columns.values()])
        elif all(value is first or (value == first) is True for value in values):
            return first
        raise refusal(name, f"set `{place}`")


def _with_closure(function: FunctionType, convert: Callable[[Any], Any]) -> FunctionType:
    """The function, or a copy of it if ``convert`` changes anything that it closes over."""

    def converted(cell: CellType) -> CellType:
        try:
            old = cell.cell_contents
        except ValueError:  # it is empty
            return cell
        return cell if (new := convert(old)) is old else CellType(new)

    closure = tuple(map(converted, function.__closure__ or ()))
    if all(new is old for new, old in zip(closure, function.__closure__ or (), strict=True)):
        return function
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, closure)
    twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, function.__dict__
    return twin
