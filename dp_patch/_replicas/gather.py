"""Joining outputs. Where stock's gather works, it does the work."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from dp_patch import _torch
from dp_patch._common.placement import Placement
from dp_patch._common.values import fields_of, is_atomic, is_tensor, rebuild
from dp_patch._common.walk import zip_items
from dp_patch._common.warnings import add_note, exact_remedy
from dp_patch._patching import without_our_wrapper
from dp_patch._replicas.scatter import needs_only_copying
from dp_patch._replicas.state.compare import equal_constants


def gather(outputs: Sequence[Any], placement: Placement) -> Any:
    target = placement.devices[0].index if placement.output_device is None else placement.output_device
    if type(target) is int and target >= 0 and needs_only_copying(outputs):
        with contextlib.suppress(RuntimeError, IndexError):  # `join` explains it
            return _torch.gather(outputs, placement.dim, target)
    stock = without_our_wrapper(_torch.parallel_module("scatter_gather").gather)
    return join(stock, outputs, target, placement.dim)


def join(wrapped: Callable[..., Any], /, outputs: Any, target_device: Any, dim: int = 0) -> Any:
    """What stands for torch's ``gather``."""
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
        columns = zip_items(parts)
        items = {key: self.join(column, f"{place}[{key!r}]") for key, column in (columns or {}).items()}
        if dataclasses.is_dataclass(first) and (columns is not None or not isinstance(first, dict)):
            return self._join_dataclass(parts, items, place)
        if columns is None:
            return self._join_leaves(parts, place)
        if not isinstance(first, dict):
            return getattr(type(first), "_make", type(first))(items.values())
        try:
            return type(first)(pair for pair in items.items())
        except TypeError:  # such as a defaultdict
            return rebuild(first, list(items.values()))

    def _join_dataclass(self, parts: Sequence[Any], items: dict[Any, Any], place: str) -> Any:
        """One that is also a dict has its values in both places."""
        first = parts[0]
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
            add_note(error, f"dp_patch: {place}, a {type(first).__name__}, cannot be joined. {exact_remedy()}")
            raise
