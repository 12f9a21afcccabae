"""Deciding which gaps between two runs are differences, and which are rounding or noise."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dp_patch._common.values import MISSING, is_tensor
from dp_patch._verify.calls import Call
from dp_patch._verify.trial import Trial
from dp_patch._verify.values import TOLERANCES, Gap, gap_between, largest_entry

# A value that should be zero is all rounding. So a scale counts as at least this, and a gradient's as at least this
# share of the largest gradient's.
_SMALLEST_SCALE, _SMALLEST_GRADIENT = 0.01, 0.1
_TIMES_THE_SPREAD = 10
_CUDNN_LAYERS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
    nn.RNNBase,
)


class Difference(NamedTuple):
    """One place at which two runs differ."""

    kind: str  # a field of `Trial`
    place: str
    gap: Gap


class Judge:
    """Compares with one run on one device, whose arithmetic was no finer than ``precision``."""

    def __init__(self, expected: Trial, precision: torch.dtype) -> None:
        self._expected, self._least = expected, TOLERANCES[precision]
        largest = max((largest_entry(own) for own in expected.gradients.values() if is_tensor(own)), default=0.0)
        self._floors = {"outputs": _SMALLEST_SCALE, "state": _SMALLEST_SCALE, "gradients": _SMALLEST_GRADIENT * largest}

    def differences(self, trial: Trial, *, strict: bool = False) -> list[Difference]:
        """``strict`` takes state at its own dtype: statistics average away the rounding of narrower activations."""
        return [own for own in self._gaps(trial, strict) if own.gap.is_difference(self._floors[own.kind])]

    def beyond_spread(self, differences: list[Difference], again: Trial) -> list[Difference]:
        """Those that are far larger than between two runs on one device."""
        spread = {own[:2]: own.gap.size for own in self._gaps(again, strict=False)}
        return [own for own in differences if own.gap.size > _TIMES_THE_SPREAD * spread.get(own[:2], 0.0)]

    def describe(self, value: Tensor, expected: Tensor) -> str | None:
        """None if they agree."""
        gap = gap_between(value, expected, self._least)
        return gap.description if gap.is_difference(_SMALLEST_SCALE) else None

    def unused_weights(self, trial: Trial) -> list[str]:
        """Those that get zeros where one device gives no gradient."""
        expected = self._expected.gradients
        return [place for place, own in trial.gradients.items() if is_tensor(own) and expected.get(place, 0) is None]

    def _gaps(self, trial: Trial, strict: bool) -> Iterator[Difference]:
        for kind in self._floors:
            values, expected = getattr(trial, kind), getattr(self._expected, kind)
            for place in {**expected, **values}:
                one, other = values.get(place, MISSING), expected.get(place, MISSING)
                one, other = _with_zeros(one, other) if kind == "gradients" else (one, other)
                is_strict = strict and kind == "state" and is_tensor(other) and other.numel() > 1
                yield Difference(kind, place, gap_between(one, other, 0.0 if is_strict else self._least))


def _with_zeros(one: Any, other: Any) -> tuple[Any, Any]:
    if one is None and is_tensor(other):
        return torch.zeros_like(other), other
    return (one, torch.zeros_like(one)) if other is None and is_tensor(one) else (one, other)


def precision_of(call: Call, dtypes: set[torch.dtype]) -> torch.dtype:
    """The coarsest dtype in a run's arithmetic."""
    used = {weight.dtype for weight in call.model.parameters()} | (dtypes & {torch.float16, torch.bfloat16})
    if _may_use_tf32(call):
        used.add(torch.float16)  # which has as many digits
    return max(used & TOLERANCES.keys(), key=TOLERANCES.__getitem__, default=torch.float64)


def _may_use_tf32(call: Call) -> bool:
    if torch.version.cuda is None or torch.cuda.get_device_capability(call.devices[0]) < (8, 0):
        return False
    uses_cudnn = any(isinstance(module, _CUDNN_LAYERS) for module in call.model.modules())
    try:
        return bool(torch.backends.cuda.matmul.allow_tf32 or (uses_cudnn and torch.backends.cudnn.allow_tf32))
    except RuntimeError:  # the program has chosen a precision by torch's newer settings
        return True
