"""Joining what a step returned on each shard into what it returns on one device."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dp_patch._integrations.common import nested
from dp_patch._integrations.common.shards import Sizes
from dp_patch._seams import Site, warn_once, weighted_mean


@dataclass
class Joiner:
    """Joins the outputs of one call.

    Attributes:
        sizes: the shards' rows.
        weights: for means. A shard of weight 0 is left out of them.
        per_sample: for each place in the output, whether it has been seen to count or list samples. It
            outlives the call, so that a number or length that equals the shard size by chance misleads nobody.
        loss_at: the places that hold a loss, which is averaged even if it has shape ``(1,)``.
        spread: make a vector of each scalar, with one entry per shard.
    """

    owner: type
    method: str
    home: torch.device
    sizes: Sizes
    weights: Sequence[float]
    per_sample: dict[str, bool]
    loss_at: Sequence[str] = ()
    spread: bool = False

    def join(self, parts: list[Any], place: str = "") -> Any:
        first = parts[0]
        if any(part is None for part in parts):
            if any(part is not None for part in parts):
                self._warn(place, "is None on some devices only, and so it is None", "Decide it by the whole batch.")
            return None
        if all(_is_scalar(part) or (place in self.loss_at and _has_one_element(part)) for part in parts):
            return self._spread(parts) if self.spread else self._join_scalars(parts, place)
        if any(type(part) is not type(first) for part in parts):
            raise self._error(place, "has a different type on each device")
        if isinstance(first, Tensor) or nested.is_array(first):
            return self._join_tensors(parts, place)
        if type(first) in (list, tuple) and self._lists_samples(parts, place):
            return type(first)(item for part in parts for item in nested.moved(part, self.home))
        items = [nested.parts_of(part) or {} for part in parts]
        if any(own.keys() != items[0].keys() for own in items):
            raise self._error(place, "has different keys on each device")
        if items[0]:
            joined = {key: self.join([own[key] for own in items], f"{place}[{key!r}]") for key in items[0]}
            return nested.with_parts(first, joined)
        if isinstance(first, torch.device):
            return first
        if any(part is not first and part != first for part in parts):
            raise self._error(place, f"is a different {type(first).__name__} on each device")
        return first

    def _join_scalars(self, parts: list[Any], place: str) -> Any:
        parts = nested.moved(parts, self.home)
        if any(map(_is_fractional, parts)):
            return weighted_mean(
                *zip(*(pair for pair in zip(parts, self.weights, strict=True) if pair[1]), strict=True)
            )
        if len(parts) == 1:
            return parts[0]
        equal = all(part == parts[0] for part in parts)
        if isinstance(parts[0], bool) or getattr(parts[0], "dtype", None) is torch.bool:
            if not equal:
                self._warn(place, "differs between devices, and shows device 0's value", "Return one value per row.")
            return parts[0]
        looks_counted = isinstance(parts[0], Tensor) or all(
            part and part % size == 0 and (size > 1 or part == 1) for part, size in zip(parts, self.sizes, strict=True)
        )
        if not self._is_per_sample(place, certain=not equal, likely=looks_counted):
            return parts[0]
        self._warn(place, "is an integer that is taken for a count, and added up", "If it is none, return a float.")
        return sum(parts[1:], parts[0])

    def _spread(self, parts: list[Any]) -> Tensor:
        """As stock gathers scalars, but scaled so that the plain mean of uneven shards is the weighted one."""
        vector = torch.cat([torch.as_tensor(part, device=self.home).reshape(1) for part in parts])
        if len(set(self.weights)) == 1 or not vector.is_floating_point():
            return vector
        return vector * vector.new_tensor([weight * len(parts) / sum(self.weights) for weight in self.weights])

    def _join_tensors(self, parts: list[Any], place: str) -> Any:
        if len(parts) == 1:
            return parts[0]
        axes, stackable = nested.batch_axes(parts, self.sizes), nested.can_concatenate(parts, 0)
        ratios = {len(part) / size for part, size in zip(parts, self.sizes, strict=True)}
        flattened = stackable and len(ratios) == 1 and ratios.pop().is_integer()
        if flattened or axes:
            return nested.concatenate(parts, 0 if flattened else axes[0], self.home)
        if not stackable:
            raise self._error(place, f"has the shapes {[tuple(part.shape) for part in parts]} on the devices")
        parts = nested.moved(parts, self.home)
        equal = all(part.shape == parts[0].shape and bool((part == parts[0]).all()) for part in parts)
        if not self._is_per_sample(place, certain=not equal, likely=False):
            return parts[0]
        self._warn(place, "has no batch axis, and is concatenated along dim 0", "Return one row per sample.")
        return nested.concatenate(parts, 0, self.home)

    def _lists_samples(self, parts: list[Any], place: str) -> bool:
        lengths = tuple(map(len, parts))
        if len(set(lengths)) > 1:
            return self._is_per_sample(place, certain=True, likely=True)
        if lengths != self.sizes:
            return self._is_per_sample(place, certain=False, likely=False)
        holds_batches = any(tensor.ndim and len(tensor) == self.sizes[0] for tensor in nested.tensors_of(parts[0]))
        alike = type(parts[0]) is list or all(isinstance(item, str) for item in parts[0])
        return self._is_per_sample(place, certain=False, likely=alike and not holds_batches)

    def _is_per_sample(self, place: str, certain: bool, likely: bool) -> bool:
        key = self.method + place
        if len(self.sizes) > 1:
            self.per_sample[key] = certain or self.per_sample.get(key, likely)
        return self.per_sample.get(key, False)

    def _warn(self, place: str, problem: str, remedy: str) -> None:
        warn_once(Site(self.owner, "", f"{self.method}(){place}"), problem, remedy)

    def _error(self, place: str, problem: str) -> TypeError:
        return TypeError(
            f"The result `{self.owner.__name__}.{self.method}(){place}` {problem}, so the shards cannot be joined. "
            "Return scalars, or tensors, arrays and lists with one row per sample."
        )


def _is_scalar(value: Any) -> bool:
    return value.ndim == 0 if isinstance(value, Tensor) else isinstance(value, numbers.Number)


def _has_one_element(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


def _is_fractional(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return not isinstance(value, numbers.Integral)
