"""Keeping tensors that were cached under ``inference_mode`` from breaking later training."""

from collections import deque
from itertools import compress, count, islice
from typing import Any

from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._common.values import compound_mask, fields_of, is_container, is_tensor, put, rebuild
from dp_patch._common.walk import Budget, TooLarge

_OBJECT_DEPTH = 2  # an object further in is more likely a framework's than a cache


def clone_inference_tensors(value: Any, newest: int | None = None) -> Any:
    """``value`` with ordinary tensors for its inference tensors. What is mutable is edited in place.

    Args:
        value: anything.
        newest: look at only this many items, from the end, of each mutable container.
    """
    try:
        return _Cloner(newest).visit(value, depth=0)
    except TooLarge:
        return value


class _Cloner:
    def __init__(self, newest: int | None) -> None:
        self._newest, self._budget = newest, Budget()
        self._done: dict[int, tuple[Any, Any]] = {}

    def visit(self, value: Any, depth: int) -> Any:
        if id(value) not in self._done:
            self._done[id(value)] = value, value
            self._done[id(value)] = value, self._cloned(value, depth)
        return self._done[id(value)][1]

    def _cloned(self, value: Any, depth: int) -> Any:
        if is_tensor(value):
            return _ordinary(value) if _torch.is_from_inference(value) else value
        if issubclass(type(value), tuple):
            replaced = self._replacements(dict(enumerate(value)), depth)
            return (
                rebuild(value, [replaced.get(place, item) for place, item in enumerate(value)]) if replaced else value
            )
        if is_container(value) or type(value) is deque:
            is_dict = issubclass(type(value), dict)
            items = reversed(dict.items(value)) if is_dict else zip(count(len(value) - 1, -1), reversed(value))
            for key, item in self._replacements(dict(islice(items, self._newest)), depth).items():
                put(value, key, item)
        elif depth < _OBJECT_DEPTH and not issubclass(type(value), nn.Module):
            for name, item in self._replacements(fields_of(value), depth).items():
                object.__setattr__(value, name, item)
        return value

    def _replacements(self, items: dict[Any, Any], depth: int) -> dict[Any, Any]:
        keys = list(compress(items, compound_mask(items.values())))
        self._budget.spend(len(keys), depth)
        cloned = {key: self.visit(items[key], depth + 1) for key in keys}
        return {key: item for key, item in cloned.items() if item is not items[key]}


def _ordinary(tensor: Tensor) -> Tensor:
    with _torch.outside_inference_mode(grad=False):
        copy = tensor.clone()
        return nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy
