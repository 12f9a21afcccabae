"""Telling later whether a value was edited in place."""

import contextlib
from collections import deque
from collections.abc import Iterable
from itertools import compress, islice
from types import CellType
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._state.values import compound_mask, fields_of, identical, is_array, is_container, is_tensor
from dp_patch._transport.fingerprint import fingerprints_by_device

# A stamp is checked on every call. Past this many items, only a container's length counts.
MAX_WATCHED = 10_000


class Stamp:
    """The contents of a value at one moment.

    Args:
        value: looked into through containers and, at the top, an object's attributes.
        bits: also catch writes through ``.data``, at the price of a host sync in :meth:`changed`.
        deep: look below the first level.
    """

    def __init__(self, value: Any, *, bits: bool = False, deep: bool = True) -> None:
        self._value, self._deep = value, deep
        self._objects, self._counts, tensors = self._scan()
        self._bits = fingerprints_by_device(tensors) if bits else None

    def changed(self) -> bool:
        objects, counts, tensors = self._scan()
        if counts != self._counts or not identical(objects, self._objects):
            return True
        return self._bits is not None and not all(map(torch.equal, self._bits, fingerprints_by_device(tensors)))

    def _scan(self) -> tuple[list[Any], list[Any], list[Tensor]]:
        objects: list[Any] = []
        counts: list[Any] = []
        tensors: list[Tensor] = []
        pending, seen = deque([self._value]), set()
        while pending:
            value = pending.popleft()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if is_tensor(value):
                tensors.append(value)
                counts.append((_torch.version(value), value.requires_grad, value.shape, value.dtype, value.device))
            elif is_array(value):
                counts.append(hash(value.tobytes()))
            else:
                length, contents = _contents(value, at_top=value is self._value)
                items = list(islice(contents, max(0, MAX_WATCHED - len(objects))))
                counts.append(length)
                objects += items
                if self._deep:
                    pending += compress(items, compound_mask(items))
        return objects, counts, tensors


def _contents(value: Any, at_top: bool) -> tuple[int, Iterable[Any]]:
    if issubclass(type(value), dict):
        return len(value), (item for pair in dict.items(value) for item in pair)
    if is_container(value) or type(value) in (set, deque):
        return len(value), value
    if type(value) is CellType:
        with contextlib.suppress(ValueError):
            return 1, [value.cell_contents]
    fields = fields_of(value) if at_top and not issubclass(type(value), nn.Module) else {}
    return len(fields), fields.values()
