"""The walk through a call's arguments and outputs.

Unlike the one in ``walk``, it enters dataclasses and meets each object once, so what was one object stays one.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from itertools import compress
from operator import is_not
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from dp_patch._common.values import (
    MISSING,
    fields_of,
    identical,
    is_atomic,
    is_bulk_without_tensors,
    is_container,
    is_dict,
    is_mutable,
    is_tensor,
    items_of,
    keys_of,
    put,
    rebuild,
)

_DEEPEST = 16
_PATIENCE = 256  # a glance ends after this many items running that are no tensors


class Arguments(NamedTuple):
    """Those of one call."""

    args: Any
    kwargs: Any

    def values(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    def pass_to(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.kwargs)


def map_arguments(function: Callable[[Tensor], Tensor], value: Any, *, in_objects: bool = False) -> Any:
    """Apply ``function`` to the tensors in containers and dataclasses, and with ``in_objects`` in other objects too.

    A container or object in which nothing changes is kept.
    """
    return _Walk(function, in_objects).visit(value, 0)


def replace_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """:func:`map_arguments`, but it edits lists, dicts and dataclasses in place, since others may hold them."""
    return _Walk(function, in_place=True).visit(value, 0)


def map_and_list(function: Callable[[Tensor], Tensor], value: Any) -> tuple[Any, list[tuple[Any, Any]]]:
    """:func:`map_arguments`, with a list of each tensor and container that it has replaced, and its replacement."""
    walk = _Walk(function)
    return walk.visit(value, 0), [pair for pair in walk.done.values() if pair[0] is not pair[1]]


@dataclasses.dataclass
class _Walk:
    function: Callable[[Tensor], Tensor]
    in_objects: bool = False
    in_place: bool = False
    done: dict[int, tuple[Any, Any]] = dataclasses.field(default_factory=dict)  # by id: each object, and its result

    def visit(self, item: Any, depth: int) -> Any:
        if is_atomic(item) or depth > _DEEPEST:
            return item
        if id(item) not in self.done:
            self.done[id(item)] = item, item  # for a value that contains itself
            self.done[id(item)] = item, self._convert(item, depth + 1)
        return self.done[id(item)][1]

    def _convert(self, item: Any, depth: int) -> Any:
        if is_tensor(item):
            return self.function(item)
        if type(item) is PackedSequence:  # whose batch sizes belong on the host
            data = self.visit(item.data, depth)
            orders = [self.visit(order, depth) for order in item[2:]]
            return item if data is item.data else PackedSequence(data, item.batch_sizes, *orders)
        result = item
        if is_container(item):
            if is_bulk_without_tensors(item, in_objects=self.in_objects):
                return item
            old = items_of(item)
            new = [self.visit(member, depth) for member in old]
            if self.in_place and is_mutable(item):
                for key, member in compress(zip(keys_of(item), new, strict=True), map(is_not, old, new)):
                    put(item, key, member)
            elif not identical(old, new):
                result = rebuild(item, new)
        if dataclasses.is_dataclass(type(item)) or (self.in_objects and _is_data_object(item)):
            for name, field in fields_of(item).items():
                if (converted := self.visit(field, depth)) is not field:
                    result = copy.copy(item) if result is item and not self.in_place else result
                    object.__setattr__(result, name, converted)
        return result


def _is_data_object(value: object) -> bool:
    """Functions, classes and modules, torch's as well as Python's, are not entered."""
    return not callable(value) and not issubclass(type(value), ModuleType)


def moved_to(value: Any, device: torch.device) -> Any:
    """``value`` with its tensors on ``device``. Those on another kind of device, such as the host, stay there."""
    return map_arguments(lambda tensor: tensor.to(device) if tensor.device.type == device.type else tensor, value)


def tensors_among(value: Any, *, in_objects: bool = False) -> list[Tensor]:
    found: list[Tensor] = []
    map_arguments(lambda tensor: found.append(tensor) or tensor, value, in_objects=in_objects)  # type: ignore[func-returns-value]
    return found


class Glance(NamedTuple):
    """The tensors in a value, as far as they are quickly found. It serves guesses, whatever the value's size."""

    tensors: list[Tensor]
    is_complete: bool


def glance_at(value: Any) -> Glance:
    found: dict[int, Tensor] = {}
    pending: list[Iterator[Any]] = [iter([value])]
    patience = _PATIENCE
    while pending and patience:
        item = next(pending[-1], MISSING)
        if item is MISSING:
            pending.pop()
        elif is_tensor(item) and id(item) not in found:
            found[id(item)] = item
            patience = _PATIENCE
        else:
            patience -= 1
            if is_container(item):
                pending.append(iter(item.values() if is_dict(item) else item))
            elif dataclasses.is_dataclass(type(item)):
                pending.append(iter(fields_of(item).values()))
    return Glance(list(found.values()), is_complete=not pending)
