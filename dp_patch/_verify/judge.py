"""Deciding which gaps between two runs are differences, and which are rounding or noise."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dp_patch._common.values import MISSING, is_tensor
from dp_patch._verify.trial import KINDS, Trial
from dp_patch._verify.values import TOLERANCES, Gap, gap_between, largest_entry

# A value that should be zero is all rounding. That is likely of one below this, and of a gradient below this share of
# the largest. So their differences need to be further beyond the spread, and are not worth a word if they are not.
_SMALLEST_SCALE, _SMALLEST_GRADIENT = 0.01, 0.1
_TIMES_THE_SPREAD, _TIMES_NEAR_ZERO = 4, 30


class Difference(NamedTuple):
    """One place at which two runs differ."""

    kind: str  # one of `KINDS`
    place: str
    gap: Gap
    is_near_zero: bool


class Judge:
    """Compares with one run on one device, whose arithmetic was no finer than ``precision``."""

    def __init__(self, expected: Trial, precision: torch.dtype) -> None:
        self._expected, self._least = expected, TOLERANCES[precision]
        largest = max((largest_entry(grad) for grad in expected.gradients.values() if is_tensor(grad)), default=0.0)
        self._floors = dict.fromkeys(KINDS, _SMALLEST_SCALE) | {"gradients": _SMALLEST_GRADIENT * largest}

    def differences(self, trial: Trial) -> list[Difference]:
        """The places at which the trial differs by more than the last digits."""
        places = [(kind, place) for kind in KINDS for place in getattr(self._expected, kind) | getattr(trial, kind)]
        return [item for item in self._gaps(trial, places) if item.gap.is_difference()]

    def beyond_spread(self, differences: Sequence[Difference], again: Trial, *, is_capped: bool) -> list[Difference]:
        """The differences that are far larger than those between two runs on one device.

        ``is_capped`` counts none as larger than its value's scale: rounding that leaves no digit can give anything.
        """
        spreads, beyond = self._gaps(again, [(item.kind, item.place) for item in differences]), []
        for item, spread in zip(differences, spreads, strict=True):
            size = min(item.gap.size, item.gap.scale or math.inf) if is_capped else item.gap.size
            if size > (_TIMES_NEAR_ZERO if item.is_near_zero else _TIMES_THE_SPREAD) * spread.gap.size:
                beyond.append(item)
        return beyond

    def describe(self, value: Tensor, expected: Tensor) -> str | None:
        """How a tensor differs from the expected one, in words. None if they agree."""
        gap = gap_between(value, expected, self._least)
        return gap.description if gap.is_difference(_SMALLEST_SCALE) else None

    def unused_weights(self, trial: Trial) -> list[str]:
        """The weights that get zeros where one device gives no gradient."""
        expected = self._expected.gradients
        return [place for place, grad in trial.gradients.items() if is_tensor(grad) and expected.get(place, 0) is None]

    def _gaps(self, trial: Trial, places: Sequence[tuple[str, str]]) -> Iterator[Difference]:
        for kind, place in places:
            one, other = getattr(trial, kind).get(place, MISSING), getattr(self._expected, kind).get(place, MISSING)
            one, other = _with_zeros(one, other) if kind == "gradients" else (one, other)
            # Statistics average away the rounding of narrower activations, so state counts at its own dtype.
            is_strict = kind == "state" and is_tensor(other) and other.numel() > 1
            gap = gap_between(one, other, min(self._least, TOLERANCES[torch.float32]) if is_strict else self._least)
            yield Difference(kind, place, gap, not gap.is_difference(self._floors[kind]))


def _with_zeros(one: Any, other: Any) -> tuple[Any, Any]:
    if one is None and is_tensor(other):
        return torch.zeros_like(other), other
    return (one, torch.zeros_like(one)) if other is None and is_tensor(one) else (one, other)
