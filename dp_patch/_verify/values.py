"""Keeping what a run has computed, and measuring how far two runs are apart."""

import dataclasses
import math
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
import wrapt
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from dp_patch._common.values import fields_of, is_array, is_atomic, is_container, is_tensor, items_of, keys_of

# Of the largest entry. Some hundred roundings for the wide types, and some ten for the narrow ones.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}

_DEEPEST, _DEEPEST_OBJECT = 8, 2


def flattened(place: str, value: Any, depth: int = 0, objects: int = 0) -> Iterator[tuple[str, Any]]:
    """The numbers, strings and tensors in a value, and its containers' lengths, by place. Tensors go to the host."""
    if is_tensor(value):
        if not (value.is_meta or value.is_nested or value.is_quantized or isinstance(value, nn.UninitializedParameter)):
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
        scale: the largest entry on one device.
        tolerance: for its dtype, as a share of the scale.
    """

    size: float
    scale: float
    tolerance: float
    description: str


def gap_between(value: Any, expected: Any) -> Gap:
    if type(value) is float and type(expected) is float:
        value, expected = torch.tensor(value), torch.tensor(expected)  # which likely came from float32
    if not (
        is_tensor(value) and is_tensor(expected) and (value.shape, value.dtype) == (expected.shape, expected.dtype)
    ):
        is_same = not is_tensor(value) and type(value) is type(expected) and value == expected
        return Gap(0.0 if is_same else math.inf, 0.0, 0.0, f"is {_show(value)}, and on one device {_show(expected)}")
    tolerance = TOLERANCES.get(expected.real.dtype, 0.25) if _is_inexact(expected) else 0.0
    wide = torch.complex128 if expected.is_complex() else torch.float64
    value, expected = value.to(wide), expected.to(wide)
    equal = (value == expected) | (value.isnan() & expected.isnan())
    size = _largest((value - expected).abs().nan_to_num(math.inf, math.inf).masked_fill(equal, 0))
    scale = largest_entry(expected)
    return Gap(size, scale, tolerance, f"differs by up to {size:.3g}, where its largest entry is {scale:.3g}")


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
