"""Joining the replicas' values into the one that a single device would hold."""

from collections import deque
from collections.abc import Sequence
from enum import Enum
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from dp_patch._state.axes import can_concatenate
from dp_patch._state.columns import Columns
from dp_patch._state.values import (
    ATOMIC,
    MISSING,
    Budget,
    Path,
    compound_mask,
    fields_of,
    identical,
    is_array,
    is_container,
    is_tensor,
    items_of,
    keys_of,
    moved_to,
    rebuild,
    weighted_mean,
)
from dp_patch._transport.fingerprint import same_bits

_PEEK_DEPTH = 4  # into objects that are not merged, only to tell whether they differ


class Guess(Enum):
    MEAN = "differs between devices, and shows their mean weighted by shard size"
    FIRST = "differs between devices, and shows only device 0's value"


class Merger:
    """Merges one attribute, and notes the guess that this took."""

    def __init__(self, columns: Columns, home: torch.device) -> None:
        self._columns, self._home = columns, home
        self._budget = Budget()
        self._open: set[int] = set()
        self._tensors = 0
        self._barren: dict[tuple[int, ...], Any] = {}  # results without tensors, which may occur many times over
        self.guess: Guess | None = None

    def merge(self, parts: Sequence[Any], path: Path = ()) -> Any:
        first = parts[0]
        if (len(parts) > 1 and identical(parts[1:], parts[:-1])) or id(first) in self._open:
            return first
        if all(map(is_tensor, parts)):
            self._tensors += 1
            return self._merge_tensors(parts, path)
        if not is_container(first) or not _same_layout(parts):
            return self._take_first(parts)
        rows = [items_of(first), *([part[key] for key in keys_of(first)] for part in parts[1:])]
        if not any(any(compound_mask(row)) for row in rows):
            self._take_first(rows)
            return rebuild(first, rows[0])
        identity, tensors = tuple(map(id, parts)), self._tensors
        if identity in self._barren:
            return self._barren[identity]
        self._budget.spend(len(first), len(path), on=first)
        self._open.add(id(first))
        items = [self.merge(column, (*path, key)) for key, *column in zip(keys_of(first), *rows, strict=True)]
        self._open.remove(id(first))
        result = rebuild(first, items)
        if self._tensors == tensors:
            self._barren[identity] = result
        return result

    def _merge_tensors(self, parts: Sequence[Tensor], path: Path) -> Tensor:
        column = self._columns.get(path)
        shards = column.shards(parts) if column else parts
        if column and column.axis is not None and can_concatenate(shards, column.axis):
            return (
                torch.cat([moved_to(shard, self._home) for shard in shards], column.axis) if shards[1:] else shards[0]
            )
        scalars = shards if len(shards) > 1 else parts
        if len(scalars) == 1 or not all(scalar.ndim == 0 and scalar.is_floating_point() for scalar in scalars):
            return self._take_first(parts)  # type: ignore[no-any-return]
        if not same_bits(scalars):
            self.guess = self.guess or Guess.MEAN
        elif not any(scalar.requires_grad for scalar in scalars):
            return scalars[0]
        weights = column.batch.weights if column and column.batch.replicas == len(scalars) else (1,) * len(scalars)
        return weighted_mean([moved_to(scalar, self._home) for scalar in scalars], weights)  # type: ignore[no-any-return]

    def _take_first(self, parts: Sequence[Any]) -> Any:
        if self.guess is not Guess.FIRST and differ(parts):
            self.guess = Guess.FIRST
        return parts[0]


def equal_constants(parts: Sequence[Any], depth: int = 0) -> bool:
    """Whether these are one and the same object, or equal and immutable."""
    first = parts[0]
    if len(parts) > 1 and identical(parts[1:], parts[:-1]):
        return True
    if any(type(part) is not type(first) for part in parts):
        return False
    if type(first) is tuple and depth < _PEEK_DEPTH and _same_layout(parts):
        return all(equal_constants(column, depth + 1) for column in zip(*parts, strict=True))
    constant = type(first) in ATOMIC or first is MISSING or issubclass(type(first), Enum)
    return constant and all(part == first or (part != part and first != first) for part in parts)


def differ(parts: Sequence[Any]) -> bool:
    """Whether the numbers or tensors in these values differ, so that showing the first one loses something."""
    try:
        return _differ(parts, Budget(), depth=0)
    except Exception:  # too large, or a number whose comparison raises
        return True


def _differ(parts: Sequence[Any], budget: Budget, depth: int) -> bool:
    first = parts[0]
    if identical(parts[1:], parts[:-1]) or depth > _PEEK_DEPTH:
        return False
    if all(issubclass(type(part), Number) for part in parts):
        return any(part != first and (part == part or first == first) for part in parts)
    if all(map(is_tensor, parts)):
        return not same_bits(parts)
    if any(type(part) is not type(first) for part in parts):
        return True
    if is_array(first):
        return any(part.shape != first.shape or part.tobytes() != first.tobytes() for part in parts)
    if type(first) in (set, frozenset, torch.Size):
        return any(part != first for part in parts)
    if is_container(first) or type(first) is deque:
        if not _same_layout(parts):
            return True
        rows = [[part[key] for key in first] if isinstance(first, dict) else list(part) for part in parts]
        if not any(any(compound_mask(row)) for row in rows) and all(row == rows[0] for row in rows):
            return False
    else:
        fields = [fields_of(part) for part in parts]
        rows = [[own.get(name) for name in fields[0]] for own in fields]
    budget.spend(len(rows[0]), depth)
    return any(_differ(column, budget, depth + 1) for column in zip(*rows, strict=True))


def _same_layout(parts: Sequence[Any]) -> bool:
    first = parts[0]
    if any(type(part) is not type(first) or len(part) != len(first) for part in parts):
        return False
    return not isinstance(first, dict) or all(part.keys() == first.keys() for part in parts)
