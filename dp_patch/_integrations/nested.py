"""The containers that frameworks pass around: sequences, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

Sizes = tuple[int, ...]


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def parts_of(value: Any) -> dict[Any, Any] | None:
    """A container's items by key, or None for anything else."""
    if isinstance(value, MutableMapping):
        return dict(value)
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def with_parts(template: Any, parts: dict[Any, Any]) -> Any:
    """A container like ``template`` that holds these items."""
    if isinstance(template, list | tuple):
        return getattr(type(template), "_make", type(template))(list(parts.values()))
    result = copy.copy(template)
    for key, item in parts.items():
        if isinstance(result, MutableMapping):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # it may be frozen
    return result


def leaves_of(value: Any) -> Iterator[Any]:
    """Everything in ``value`` that holds nothing else. That includes empty containers."""
    parts = parts_of(value)
    if not parts:
        yield value
    for item in (parts or {}).values():
        yield from leaves_of(item)


def tensors_of(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, Tensor)]


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """``value`` with ``function`` applied to its leaves. Containers in which nothing changes are kept."""
    parts = parts_of(value)
    if not parts:
        return function(value)
    mapped = {key: map_leaves(item, function) for key, item in parts.items()}
    return value if all(mapped[key] is parts[key] for key in parts) else with_parts(value, mapped)


def moved(value: Any, device: torch.device) -> Any:
    """``value`` with its tensors on ``device``. Those on the host stay there."""

    def move(leaf: Any) -> Any:
        return leaf.to(device) if isinstance(leaf, Tensor) and leaf.device.type == device.type else leaf

    return map_leaves(value, move)


def frozen(value: Any) -> Any:
    """``value`` with copies of its tensors, which hold no graph and miss later in-place edits."""
    return map_leaves(value, lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf)


def can_concatenate(parts: list[Any], axis: int) -> bool:
    others = {(*part.shape[:axis], *part.shape[axis + 1 :]) for part in parts}
    return len(others) == 1 and all(part.ndim > axis for part in parts)


def batch_axes(parts: list[Any], sizes: tuple[int, ...]) -> list[int]:
    """The axes along which these shards are as long as ``sizes`` says, and can be joined."""
    joinable = [axis for axis in range(parts[0].ndim) if can_concatenate(parts, axis)]
    return [axis for axis in joinable if tuple(part.shape[axis] for part in parts) == sizes]
