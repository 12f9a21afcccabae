"""Keeping what a run has computed, and measuring how far two runs are apart."""

import functools
import logging
import math
import re
from collections import deque
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
import wrapt
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from dp_patch import _torch
from dp_patch._common.values import fields_of, is_array, is_atomic, is_container, is_tensor
from dp_patch._replicas.state.hidden import hidden_in

TOLERANCE = 1e-4  # as a share of an entry, and of the typical entry: some hundred roundings of float32
_ZERO = 1e-11  # what float64's rounding makes of a value that should be zero
_DEEPEST = 12
# These show the copy something that is not its own. A proxy stands for a trainer or the like.
_FOREIGN = (ModuleType, type, nn.Module, RemovableHandle, wrapt.ObjectProxy, logging.Logger, MethodType)

OPAQUE = "something that cannot be looked into"


def leaves_of(place: str, value: Any, depth: int = 0, seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """The numbers, strings and tensors in a value, each with its place, such as ``output['logits'][0]``.

    ``OPAQUE`` stands for what may hold results that cannot be read, such as a generator.

    Args:
        seen: the ids of the objects that have been entered. Containers are entered wherever they are met.
    """
    kind = type(value)
    seen = set() if seen is None else seen
    if is_array(value):
        value = torch.from_numpy(value.copy()) if value.ndim and value.dtype.kind in "bifc" else value.tolist()
    elif is_tensor(value) and value.is_nested:
        value = value.unbind()
    if is_tensor(value) or is_atomic(value):
        yield place, value
    elif depth >= _DEEPEST or hasattr(kind, "__next__"):
        yield place, OPAQUE
    elif not issubclass(kind, _FOREIGN) and id(value) not in seen:
        if not is_container(value):
            seen.add(id(value))
        for label, item in _items_of(value).items():
            yield from leaves_of(place + label, item, depth + 1, seen)


def _items_of(value: Any) -> dict[str, Any]:
    """What a container or an object holds, by the labels that lead there."""
    if isinstance(value, FunctionType | functools.partial):
        value = list(filter(is_tensor, hidden_in(value)))
    elif isinstance(value, set | frozenset):
        value = sorted(filter(is_atomic, value), key=repr)
    if isinstance(value, dict):  # the text of another key may have its address in it
        return {f"[{key if is_atomic(key) else number!r}]": item for number, (key, item) in enumerate(value.items())}
    if isinstance(value, list | tuple | deque | bytearray):
        return {f"[{number}]": item for number, item in enumerate(value)}
    fields = {f".{name}": item for name, item in fields_of(value).items()}
    is_native_collection = not fields and hasattr(value, "__len__")
    return {"": OPAQUE} if is_native_collection else fields


def frozen_leaves(place: str, value: Any) -> Iterator[tuple[str, Any]]:
    """:func:`leaves_of`, as they are now. Tensors and floats become plain tensors on the host."""
    for where, leaf in leaves_of(place, value):
        if type(leaf) is float:
            yield where, torch.tensor(leaf, dtype=torch.float64, device="cpu")
        elif type(leaf) is str and re.fullmatch(r"cuda:\d+", leaf):
            yield where, "cuda"
        elif not is_tensor(leaf):
            yield where, leaf
        elif not (leaf.is_meta or _torch.is_uninitialized(type(leaf))):
            tensor = leaf.dequantize() if leaf.is_quantized else leaf
            yield where, tensor.detach().to("cpu", copy=True).to_dense()


def gap_between(value: Any, expected: Any, tolerance: float = TOLERANCE) -> float:
    """The largest difference among the entries that are not close. Infinite for anything but floats that differs."""
    if not _are_alike(value, expected):
        is_equal = not is_tensor(value) and type(value) is type(expected) and value == expected
        return 0.0 if is_equal else math.inf
    if not is_inexact(expected):
        return 0.0 if torch.equal(value, expected) else math.inf
    value = _wide(value)
    expected = _wide(expected)
    # A low one of the entries that differ at all, so that huge ones, such as masked logits, do not set the scale.
    sizes = expected[(value != expected) & (expected != 0)].abs().nan_to_num(0, 0)
    typical = float(sizes.kthvalue(len(sizes) // 4 + 1).values) if len(sizes) else 0.0
    is_close = torch.isclose(value, expected, tolerance, tolerance * (typical + _ZERO / TOLERANCE), equal_nan=True)
    if is_close.all():
        return 0.0
    return float((value - expected)[~is_close].abs().nan_to_num(math.inf, math.inf).max())


def describe_gap(value: Any, expected: Any) -> str:
    if not _are_alike(value, expected):
        return f"is {_show(value)}, and on one device {_show(expected)}"
    gap = gap_between(_wide(value), _wide(expected))
    return f"differs by up to {gap:.3g}, where entries reach {largest_entry(expected):.3g}"


def largest_entry(value: Any) -> float:
    """The largest magnitude among a tensor's finite entries."""
    return float(_wide(value).abs().nan_to_num(0, 0).max()) if is_tensor(value) and value.numel() else 0.0


def has_no_numbers(value: Any) -> bool:
    """Whether all its entries are NaN or infinite."""
    return is_inexact(value) and value.numel() > 0 and not _wide(value).isfinite().any()


def is_inexact(value: Any) -> bool:
    return is_tensor(value) and (value.is_floating_point() or value.is_complex())


def _are_alike(value: Any, expected: Any) -> bool:
    return is_tensor(value) and is_tensor(expected) and (value.shape, value.dtype) == (expected.shape, expected.dtype)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _show(value: Any) -> str:
    if is_tensor(value):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {tuple(value.shape)}"
    return f"{value!r:.60}"
