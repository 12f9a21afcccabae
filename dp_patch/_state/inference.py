"""Keeping tensors that were cached under ``inference_mode`` from breaking later training."""

from collections import deque
from itertools import compress
from typing import Any

from torch import nn

from dp_patch import _torch
from dp_patch._state.values import (
    Budget,
    TooLarge,
    compound_mask,
    fields_of,
    is_container,
    is_mutable,
    is_tensor,
    items_of,
    keys_of,
    put,
    rebuild,
)

_OBJECT_DEPTH = 2  # an object further in is more likely a framework's than a cache


def thaw(value: Any) -> Any:
    """``value`` with ordinary tensors for its inference tensors. What is mutable is edited in place."""
    try:
        return _thaw(value, Budget(), {}, depth=0)
    except TooLarge:
        return value


def _thaw(value: Any, budget: Budget, done: dict[int, Any], depth: int) -> Any:
    if id(value) in done:
        return done[id(value)][1]
    done[id(value)] = (value, value)
    result = value
    if is_tensor(value):
        if value.is_inference():
            with _torch.outside_inference_mode(grad=False):
                result = value.detach().clone()
                if isinstance(value, nn.Parameter):
                    result = nn.Parameter(result, value.requires_grad)
    elif is_container(value) or type(value) is deque:
        items = items_of(value)
        replaced = _thaw_items(items, budget, done, depth)
        if replaced and is_mutable(value):
            keys = keys_of(value)
            for position, item in replaced.items():
                put(value, keys[position], item)
        elif replaced:
            result = rebuild(value, [replaced.get(position, item) for position, item in enumerate(items)])
    elif depth < _OBJECT_DEPTH and not issubclass(type(value), nn.Module):
        fields = fields_of(value)
        for position, item in _thaw_items(list(fields.values()), budget, done, depth).items():
            object.__setattr__(value, list(fields)[position], item)
    done[id(value)] = (value, result)
    return result


def _thaw_items(items: list[Any], budget: Budget, done: dict[int, Any], depth: int) -> dict[int, Any]:
    positions = list(compress(range(len(items)), compound_mask(items)))
    budget.spend(len(positions), depth)
    thawed = {position: _thaw(items[position], budget, done, depth + 1) for position in positions}
    return {position: item for position, item in thawed.items() if item is not items[position]}
