"""Joining outputs. Where stock's gather works, it does the work."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from dp_patch._common.values import fields_of, is_atomic, is_tensor, rebuild
from dp_patch._common.warnings import EXACT_REMEDY, add_note
from dp_patch._replicas.state.merge import equal_constants


def gather(wrapped: Callable[..., Any], /, outputs: Any, target_device: Any, dim: int = 0) -> Any:
    if not isinstance(outputs, list | tuple) or not outputs:
        return wrapped(outputs, target_device, dim)
    return _Gatherer(lambda parts: wrapped(parts, target_device, dim), dim).join(outputs, "the output")


class _Gatherer:
    def __init__(self, stock: Callable[[Sequence[Any]], Any], dim: int) -> None:
        self._stock, self._dim = stock, dim

    def join(self, parts: Sequence[Any], place: str) -> Any:
        first = parts[0]
        if is_tensor(first) or first is None:
            return self._join_leaves(parts, place)
        if equal_constants(parts) and (is_atomic(first) or not isinstance(first, tuple)):
            return first
        if any(type(part) is not type(first) for part in parts) or type(first) is PackedSequence:
            return self._join_leaves(parts, place)
        if dataclasses.is_dataclass(first):
            return self._join_dataclass(parts, place)
        if isinstance(first, dict) and all(part.keys() == first.keys() for part in parts):
            items = self._join_items(parts, place)
            try:
                return type(first)(pair for pair in items.items())
            except TypeError:  # such as a defaultdict
                return rebuild(first, list(items.values()))
        if isinstance(first, list | tuple) and all(len(part) == len(first) for part in parts):
            joined = [self.join(column, f"{place}[{index}]") for index, column in enumerate(zip(*parts, strict=True))]
            return getattr(type(first), "_make", type(first))(joined)
        return self._join_leaves(parts, place)

    def _join_items(self, parts: Sequence[Any], place: str) -> dict[Any, Any]:
        return {key: self.join([part[key] for part in parts], f"{place}[{key!r}]") for key in parts[0]}

    def _join_dataclass(self, parts: Sequence[Any], place: str) -> Any:
        """One that is also a dict has its values in both places."""
        first = parts[0]
        if isinstance(first, dict) and any(part.keys() != first.keys() for part in parts):
            return self._join_leaves(parts, place)
        items = self._join_items(parts, place) if isinstance(first, dict) else {}
        result = rebuild(first, list(items.values())) if items else copy.copy(first)
        for name, value in fields_of(first).items():
            is_item = name in items and first[name] is value
            joined = items[name] if is_item else self.join([getattr(part, name) for part in parts], f"{place}.{name}")
            object.__setattr__(result, name, joined)
        return result

    def _join_leaves(self, parts: Sequence[Any], place: str) -> Any:
        first = parts[0]
        try:
            if all(is_tensor(part) and part.is_cpu for part in parts):
                return torch.cat(list(parts), self._dim) if first.ndim else torch.stack(list(parts))
            if is_atomic(first) and first is not None:  # stock would make a string of the name of an iterator
                raise TypeError(f"The replicas returned different values, {first!r:.40} and {parts[-1]!r:.40}.")
            return self._stock(parts)
        except Exception as error:
            add_note(error, f"dp_patch: {place}, a {type(first).__name__}, cannot be joined. {EXACT_REMEDY}")
            raise
