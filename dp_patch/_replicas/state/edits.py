"""Telling later whether a value was edited in place."""

import contextlib
from collections import deque
from collections.abc import Collection, Sequence
from itertools import chain, compress
from types import CellType
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._common.values import MISSING, compound_mask, fields_of, identical, is_array, is_container, is_tensor
from dp_patch._sharded.tensor import is_stand_in
from dp_patch._transport.fingerprint import bits_of

# It is checked on every call. Of a longer container, it looks inside only this many items, from the end.
NEWEST = 64
_MOST_OBJECTS = 10_000


class EditDetector:
    """The contents of a value at one moment.

    Args:
        value: looked into through containers and, at the top, an object's attributes.
        bits: also catch writes through ``.data`` to tensors without a graph, at the price of a host sync.
        deep: look below the first level.
        objects: the ids of other objects to look into.
        weak: keep neither the value nor the items of its containers alive. Somebody else must, or their ids recur.
        keeps_fields: a weak one still keeps the attributes of objects alive.
    """

    def __init__(
        self,
        value: Any,
        *,
        bits: bool = False,
        deep: bool = True,
        objects: Collection[int] = (),
        weak: bool = False,
        keeps_fields: bool = True,
    ) -> None:
        self._value = MISSING if weak else value
        self._bits, self._deep, self._objects, self._weak = bits, deep, objects, weak
        self._marks, kept, tensors = self._scan(value)
        self._kept = kept if keeps_fields else []
        self._old_bits = list(map(bits_of, tensors))

    def changed(self, value: Any = MISSING) -> bool:
        """A weak one has to be given the value."""
        marks, _, tensors = self._scan(value if self._weak else self._value)
        return marks != self._marks or not all(map(torch.equal, self._old_bits, map(bits_of, tensors)))

    def _scan(self, top: Any) -> tuple[list[Any], list[Any], list[Tensor]]:
        if is_tensor(top):
            return [_mark_of(top)], [], [top] * (self._bits and top.grad_fn is None)
        marks: list[Any] = []
        kept: list[Any] = []
        tensors: list[Tensor] = []
        pending, seen = deque([(top, not self._weak)]), set[int]()
        while pending and len(seen) < _MOST_OBJECTS:
            value, keeps = pending.popleft()
            if id(value) in seen or is_stand_in(value):  # an edit of a spread tensor is an edit of its parts
                continue
            seen.add(id(value))
            if is_tensor(value):
                marks.append(_mark_of(value))
                tensors += [value] * (self._bits and value.grad_fn is None and len(tensors) < NEWEST)
            elif is_array(value):
                marks.append(hash(value.tobytes()))
            else:
                items = _contents(value, opens=value is top or id(value) in self._objects)
                keeps |= not is_container(value)
                marks.append(list(map(id, items)))
                kept += items if keeps else ()
                newest = items[-2 * NEWEST :] if self._deep else []  # keys count too
                pending += [(item, keeps) for item in compress(newest, compound_mask(newest))]
        return marks, kept, tensors


class ContentWatch:
    """Any number of lists, dicts and tensors at one moment. It is checked without a Python step for each."""

    def __init__(self) -> None:
        self._lists: list[list[Any]] = []
        self._dicts: list[dict[Any, Any]] = []
        self._tensors: list[Tensor] = []
        self._marks: list[int] = []
        self._items: list[Any] = []

    def extended(self, values: Sequence[Any]) -> "ContentWatch":
        """A watch for these too, which starts now."""
        watch = ContentWatch()
        watch._lists = self._lists + [value for value in values if issubclass(type(value), list)]
        watch._dicts = self._dicts + [value for value in values if issubclass(type(value), dict)]
        watch._tensors = self._tensors + [value for value in values if is_tensor(value) and not value.is_inference()]
        watch._marks, watch._items = watch._scan()
        return watch

    def watched(self) -> list[Any]:
        return [*self._lists, *self._dicts, *self._tensors]

    def changed(self) -> bool:
        marks, items = self._scan()
        return marks != self._marks or not identical(items, self._items)

    def _scan(self) -> tuple[list[int], list[Any]]:
        marks = [*map(len, self._lists), *map(len, self._dicts), *_torch.versions(self._tensors)]
        return marks, list(chain(*self._lists, *self._dicts, *map(dict.values, self._dicts)))


def _mark_of(tensor: Tensor) -> tuple[Any, ...]:
    return _torch.version(tensor), tensor.requires_grad, tensor.is_nested or tensor.shape, tensor.dtype, tensor.device


def _contents(value: Any, opens: bool) -> list[Any]:
    if issubclass(type(value), dict):
        return list(chain.from_iterable(dict.items(value)))
    if is_container(value) or type(value) is set or type(value) is deque:
        return list(value)
    if type(value) is CellType:
        with contextlib.suppress(ValueError):
            return [value.cell_contents]
    return list(fields_of(value).values()) if opens and not issubclass(type(value), nn.Module) else []
