"""Telling later whether a value was edited in place."""

from collections import deque
from collections.abc import Collection, Sequence
from itertools import chain, compress
from types import CellType
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._common.values import (
    MISSING,
    compound_mask,
    fields_of,
    identical,
    is_array,
    is_container,
    is_dict,
    is_mutable,
    is_tensor,
)
from dp_patch._replicas.references import parts_of
from dp_patch._replicas.tables import flat_items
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
        self._bits = bits
        self._deep = deep
        self._objects = objects
        self._weak = weak
        self._marks, kept, tensors = self._scan(value)
        self._kept = kept if keeps_fields else []
        self._old_bits = list(map(bits_of, tensors))

    def changed(self, value: Any = MISSING) -> bool:
        """A weak one has to be given the value."""
        marks, _, tensors = self._scan(value if self._weak else self._value)
        return marks != self._marks or not all(map(torch.equal, self._old_bits, map(bits_of, tensors)))

    def _scan(self, top: Any) -> tuple[list[Any], list[Any], list[Tensor]]:
        """What is compared, what must be kept so that its id stays its own, and the tensors whose bits count."""
        marks: list[Any] = []
        kept: list[Any] = []
        tensors: list[Tensor] = []
        pending = deque([(top, not self._weak)])
        seen: set[int] = set()
        while pending and len(seen) < _MOST_OBJECTS:
            value, keeps = pending.popleft()
            # An edit of a spread tensor in a container is an edit of its parts.
            if id(value) in seen or (value is not top and is_stand_in(value)):
                continue
            seen.add(id(value))
            if is_tensor(value):
                form = value.is_nested or value.shape, value.dtype, value.device
                marks.append((_torch.version(value), value.requires_grad, form))
                if self._bits and value.grad_fn is None and len(tensors) < NEWEST:
                    tensors.append(value)
            elif is_array(value):
                marks.append(hash(value.tobytes()))
            else:
                items = _contents(value, opens=value is top or id(value) in self._objects)
                keeps |= not is_container(value)
                marks.append(list(map(id, items)))
                if keeps:
                    kept += items
                newest = items[-2 * NEWEST :] if self._deep else []  # keys count too
                pending += [(item, keeps) for item in compress(newest, compound_mask(newest))]
        return marks, kept, tensors


class ContentWatch:
    """Any number of lists, dicts and tensors at one moment. It is checked without a Python step for each."""

    def __init__(self, values: Sequence[Any] = (), earlier: "ContentWatch | None" = None) -> None:
        self._lists: list[list[Any]] = [value for value in values if issubclass(type(value), list)]
        self._dicts: list[dict[Any, Any]] = [value for value in values if is_dict(value)]
        self._tensors: list[Tensor] = [value for value in values if is_tensor(value) and not value.is_inference()]
        if earlier:
            self._lists += earlier._lists
            self._dicts += earlier._dicts
            self._tensors += earlier._tensors
        self._marks, self._items = self._scan()

    def watched(self) -> list[Any]:
        return [*self._lists, *self._dicts, *self._tensors]

    def changed(self) -> bool:
        marks, items = self._scan()
        return marks != self._marks or not identical(items, self._items)

    def _scan(self) -> tuple[list[int], list[Any]]:
        marks = [*map(len, self._lists), *map(len, self._dicts), *_torch.versions(self._tensors)]
        return marks, list(chain(*self._lists, *chain.from_iterable(map(dict.items, self._dicts))))


def _contents(value: Any, opens: bool) -> Sequence[Any]:
    if is_dict(value):
        return flat_items(value)
    if is_container(value) or is_mutable(value) or type(value) is CellType:
        return parts_of(value)
    return list(fields_of(value).values()) if opens and not issubclass(type(value), nn.Module) else []
