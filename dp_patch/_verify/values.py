"""Keeping what a run has computed, and measuring how far two runs are apart."""

import dataclasses
import math
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
import wrapt
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from dp_patch import _torch
from dp_patch._common.values import fields_of, is_array, is_atomic, is_container, is_tensor, items_of, keys_of
from dp_patch._transport.fingerprint import form_of

# As a share of a tensor's scale. Some hundred roundings for the wide types, and four for the narrow ones.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

_SCALE_OVER_QUARTILE = 30  # so that a few huge entries, such as masked logits, do not set the scale
_DEEPEST, _DEEPEST_OBJECT = 8, 2


def flattened(place: str, value: Any, depth: int = 0, objects: int = 0) -> Iterator[tuple[str, Any]]:
    """The numbers, strings and tensors in a value, and its containers' lengths, by place. Tensors go to the host."""
    if is_tensor(value):
        if not (value.is_meta or value.is_nested or value.is_quantized or _torch.is_uninitialized(type(value))):
            yield place, value.detach().to("cpu", copy=True).to_dense()
    elif is_array(value):
        is_numeric = value.dtype.kind in "biufc"
        yield place, torch.tensor(value.tolist()) if is_numeric else value.tolist()
    elif is_atomic(value):
        yield place, re.sub(r"^cuda:\d+$", "cuda", value) if type(value) is str else value
    elif depth < _DEEPEST and is_container(value):
        yield f"len({place})", len(value)
        for key, item in zip(keys_of(value), items_of(value), strict=True):
            # The text of another key may have its address in it.
            label = repr(key) if is_atomic(key) or type(key) is tuple else f"<{type(key).__name__}>"
            yield from flattened(f"{place}[{label}]", item, depth + 1, objects)
    elif depth < _DEEPEST and _is_record(value) and (objects < _DEEPEST_OBJECT or dataclasses.is_dataclass(value)):
        for name, item in fields_of(value).items():
            yield from flattened(f"{place}.{name}", item, depth + 1, objects + 1)


def _is_record(value: Any) -> bool:
    """A proxy shows the copy something that is not its own, such as a trainer."""
    return not (callable(value) or issubclass(type(value), (ModuleType, RemovableHandle, wrapt.ObjectProxy)))


class Gap(NamedTuple):
    """How far a value is from one device's.

    Attributes:
        size: the largest difference of an entry. Infinite if the values are of another kind or shape.
        excess: the same among the entries whose difference is not within the tolerance of their own size.
        scale: of the entries on one device.
    """

    size: float
    excess: float
    scale: float
    tolerance: float
    description: str

    def is_difference(self, smallest_scale: float) -> bool:
        return self.excess > self.tolerance * max(self.scale, smallest_scale)


def gap_between(value: Any, expected: Any, least_tolerance: float) -> Gap:
    if type(value) is float and type(expected) is float:
        value, expected = torch.tensor(value), torch.tensor(expected)  # which likely came from float32
    if not (is_tensor(value) and is_tensor(expected) and form_of(value) == form_of(expected)):
        size = 0.0 if not is_tensor(value) and type(value) is type(expected) and value == expected else math.inf
        return Gap(size, size, 0.0, 0.0, f"is {_show(value)}, and on one device {_show(expected)}")
    tolerance = max(least_tolerance, TOLERANCES.get(expected.real.dtype, 0.25)) if _is_inexact(expected) else 0.0
    wide = torch.complex128 if expected.is_complex() else torch.float64
    value, expected = value.to(wide), expected.to(wide)
    differs = (value != expected) & ~(value.isnan() & expected.isnan())
    sizes = (value - expected)[differs].abs().nan_to_num(math.inf, math.inf)
    entries = expected[differs].abs().nan_to_num(0, 0)
    size, scale = _largest(sizes), largest_entry(expected)
    if len(nonzero := entries[entries > 0]) > _SCALE_OVER_QUARTILE:
        scale = min(scale, _SCALE_OVER_QUARTILE * float(nonzero.kthvalue(len(nonzero) // 4).values))
    elif len(nonzero):
        scale = min(scale, _SCALE_OVER_QUARTILE * max(_largest(nonzero), 1.0))
    description = f"differs by up to {size:.3g}, where entries reach {scale:.3g}"
    return Gap(size, _largest(sizes[sizes > tolerance * entries]), scale, tolerance, description)


def largest_entry(tensor: Tensor) -> float:
    """Of those that are finite."""
    return _largest(tensor.abs().nan_to_num(0, 0))


def _largest(tensor: Tensor) -> float:
    return float(tensor.max()) if tensor.numel() else 0.0


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _show(value: Any) -> str:
    if is_tensor(value):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {tuple(value.shape)}"
    return f"{value!r:.60}"
