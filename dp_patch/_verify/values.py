"""Keeping what a run has computed, and measuring how far two runs are apart."""

import dataclasses
import functools
import logging
import math
import re
from collections import deque
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
import wrapt
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from dp_patch import _torch
from dp_patch._common.values import fields_of, is_array, is_atomic, is_container, is_tensor, items_of, keys_of
from dp_patch._replicas.state.hidden import hidden_in
from dp_patch._transport.fingerprint import form_of

# As a share of a tensor's scale. Some hundred roundings for the wide types, and four for the narrow ones.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

_SCALE_OVER_QUARTILE = 30  # so that a few huge entries, such as masked logits, do not set the scale
_DEEPEST, _DEEPEST_OBJECT = 16, 5
# These show the copy something that is not its own. A proxy stands for a trainer or the like.
_FOREIGN = (ModuleType, type, nn.Module, RemovableHandle, wrapt.ObjectProxy, logging.Logger, MethodType)


class _Opaque:
    def __repr__(self) -> str:
        return "something that cannot be looked into"


OPAQUE = _Opaque()


def leaves_of(place: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The numbers, strings and tensors in a value, and its containers' lengths, by place.

    ``OPAQUE`` stands for what may hold results that cannot be read, such as a generator.
    """
    return _leaves_of(place, value, 0, 0, set())


def _leaves_of(place: str, value: Any, depth: int, objects: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if is_array(value) and value.dtype.kind not in "biufc":
        yield from _leaves_of(place, value.tolist(), depth + 1, objects, seen)
    elif is_tensor(value) and value.is_nested:
        yield from _leaves_of(place, value.unbind(), depth + 1, objects, seen)
    elif is_tensor(value) or is_array(value) or is_atomic(value):
        yield place, value
    elif issubclass(kind, _FOREIGN) or id(value) in seen:
        return
    elif depth >= _DEEPEST or objects >= _DEEPEST_OBJECT or hasattr(kind, "__next__"):
        yield place, OPAQUE
    elif issubclass(kind, (FunctionType, functools.partial)):
        for number, tensor in enumerate(filter(is_tensor, hidden_in(value))):
            yield f"{place} (its tensor {number})", tensor
    else:
        items = _items_by_label(value)
        if items is not None:
            yield f"len({place})", len(value)
        else:
            seen.add(id(value))
            items = {f".{name}": item for name, item in fields_of(value).items()}
            objects += not dataclasses.is_dataclass(kind)
            if not items and hasattr(kind, "__len__"):  # a collection in native code
                yield place, OPAQUE
        for label, item in items.items():
            yield from _leaves_of(place + label, item, depth + 1, objects, seen)


def _items_by_label(value: Any) -> dict[str, Any] | None:
    """The items of a container. None for any other value."""
    if issubclass(type(value), (set, frozenset)):
        value = sorted(filter(is_atomic, value), key=repr)
    elif issubclass(type(value), (deque, bytearray)):
        value = list(value)
    elif not is_container(value):
        return None
    # The text of another key may have its address in it.
    labels = (
        repr(key) if is_atomic(key) or (type(key) is tuple and all(map(is_atomic, key))) else f"<key {number}>"
        for number, key in enumerate(keys_of(value))
    )
    return {f"[{label}]": item for label, item in zip(labels, items_of(value), strict=True)}


def flattened(place: str, value: Any) -> Iterator[tuple[str, Any]]:
    """:func:`leaves_of`, as they are now. Tensors and arrays become plain tensors on the host."""
    for where, leaf in leaves_of(place, value):
        if is_array(leaf):
            yield where, torch.tensor(leaf.tolist(), device="cpu") if leaf.ndim == 0 else torch.from_numpy(leaf.copy())
        elif not is_tensor(leaf):
            yield where, re.sub(r"^cuda:\d+$", "cuda", leaf) if type(leaf) is str else leaf
        elif not (leaf.is_meta or _torch.is_uninitialized(type(leaf))):
            yield where, (leaf.dequantize() if leaf.is_quantized else leaf).detach().to("cpu", copy=True).to_dense()


class Gap(NamedTuple):
    """How far a value is from one device's.

    Attributes:
        size: the largest difference of an entry. Infinite if the values are of another kind or shape.
        excess: the same among the entries whose difference is not within the tolerance of their own size.
        share: of the entries that differ by more than the tolerance of the scale.
        scale: of the entries on one device.
    """

    size: float
    excess: float
    share: float
    scale: float
    tolerance: float
    description: str

    def is_difference(self, smallest_scale: float = 0.0) -> bool:
        return self.excess > self.tolerance * max(self.scale, smallest_scale)


def gap_between(value: Any, expected: Any, least_tolerance: float) -> Gap:
    if type(value) is type(expected) and type(value) in (float, complex):
        dtype = torch.float64 if type(value) is float else torch.complex128
        value, expected = (torch.tensor(number, dtype=dtype, device="cpu") for number in (value, expected))
        least_tolerance = max(least_tolerance, TOLERANCES[torch.float32])  # which they likely came from
    if not (is_tensor(value) and is_tensor(expected) and form_of(value) == form_of(expected)):
        size = 0.0 if not is_tensor(value) and type(value) is type(expected) and value == expected else math.inf
        return Gap(size, size, 1.0, 0.0, 0.0, f"is {_show(value)}, and on one device {_show(expected)}")
    if _is_inexact(expected):
        tolerance, least_size = max(least_tolerance, TOLERANCES.get(expected.real.dtype, 0.25)), 0.0
        value, expected = _wide(value), _wide(expected)
    else:
        tolerance, least_size = 0.0, 1.0  # float64 cannot tell large integers apart
    differs = (value != expected) & ~(value.isnan() & expected.isnan())
    value, expected = _wide(value), _wide(expected)
    sizes = (value - expected)[differs].abs().nan_to_num(math.inf, math.inf).clamp(least_size)
    entries = expected[differs].abs().nan_to_num(0, 0)
    size, scale = _largest(sizes), largest_entry(expected)
    if len(nonzero := entries[entries > 0]) > _SCALE_OVER_QUARTILE:
        scale = min(scale, _SCALE_OVER_QUARTILE * float(nonzero.kthvalue(len(nonzero) // 4).values))
    elif len(nonzero):
        scale = min(scale, _SCALE_OVER_QUARTILE * max(_largest(nonzero), 1.0))
    description = f"differs by up to {size:.3g}, where entries reach {scale:.3g}"
    share = int((sizes > tolerance * scale).sum()) / max(expected.numel(), 1)
    return Gap(size, _largest(sizes[sizes > tolerance * entries]), share, scale, tolerance, description)


def largest_entry(tensor: Tensor) -> float:
    """The largest magnitude among the finite entries."""
    return _largest(_wide(tensor).abs().nan_to_num(0, 0))


def has_no_numbers(value: Any) -> bool:
    """Whether all its entries are NaN or infinite."""
    if is_tensor(value):
        return _is_inexact(value) and value.numel() > 0 and not _wide(value).isfinite().any()
    return type(value) is float and not math.isfinite(value)


def has_nan(value: Any) -> bool:
    return is_tensor(value) and _is_inexact(value) and bool(_wide(value).isnan().any())


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _largest(tensor: Tensor) -> float:
    return float(tensor.max()) if tensor.numel() else 0.0


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _show(value: Any) -> str:
    if is_tensor(value):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {tuple(value.shape)}"
    return f"{value!r:.60}"
