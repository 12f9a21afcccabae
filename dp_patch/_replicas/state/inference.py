"""Keeping tensors that were cached under ``inference_mode`` from breaking later training."""

from collections import deque
from collections.abc import Callable
from itertools import count, islice
from typing import Any

from torch import nn

from dp_patch import _torch
from dp_patch._common.values import fields_of, identical, is_atomic, is_container, is_dict, is_tensor, put, rebuild
from dp_patch._common.walk import Budget, TooLarge

_OBJECT_DEPTH = 2  # an object further in is more likely a framework's than a cache
_NEWEST = 1024


def clone_inference_tensors(value: Any, *, only_newest: bool = False) -> Any:
    """``value`` with ordinary tensors for its inference tensors. What is mutable is edited in place.

    With ``only_newest``, it looks only at the end of each long container.
    """
    try:
        return _Cloner(_NEWEST if only_newest else None).visit(value, depth=0)
    except TooLarge:
        return value


class _Cloner:
    def __init__(self, newest: int | None) -> None:
        self._newest = newest
        self._budget = Budget()
        self._done: dict[int, tuple[Any, Any]] = {}

    def visit(self, value: Any, depth: int) -> Any:
        if is_atomic(value):
            return value
        if id(value) not in self._done:
            self._budget.spend(1, depth)
            self._done[id(value)] = value, value  # for a value that contains itself
            self._done[id(value)] = value, self._cloned(value, depth)
        return self._done[id(value)][1]

    def _cloned(self, value: Any, depth: int) -> Any:
        if is_tensor(value):
            if not _torch.is_from_inference(value):
                return value
            with _torch.outside_inference_mode(grad=False):
                copy = value.clone()
                return nn.Parameter(copy, value.requires_grad) if isinstance(value, nn.Parameter) else copy
        if issubclass(type(value), tuple):
            items = [self.visit(item, depth + 1) for item in value]
            return value if identical(items, value) else rebuild(value, items)
        entries: dict[Any, Any]
        write: Callable[[Any, Any, Any], None]
        if is_container(value) or type(value) is deque:
            pairs = reversed(dict.items(value)) if is_dict(value) else zip(count(len(value) - 1, -1), reversed(value))
            entries = dict(islice(pairs, self._newest))
            write = put
        elif depth < _OBJECT_DEPTH and not issubclass(type(value), nn.Module):
            entries = fields_of(value)
            write = object.__setattr__
        else:
            return value
        for key, item in entries.items():
            if (clone := self.visit(item, depth + 1)) is not item:
                write(value, key, clone)
        return value
