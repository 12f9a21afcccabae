"""Joining outputs. Where stock's gather works, it does the work."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import comm
from torch.nn.utils.rnn import PackedSequence

from dp_patch import _torch
from dp_patch._common.placement import Placement
from dp_patch._common.values import fields_of, is_atomic, is_tensor, rebuild
from dp_patch._common.walk import zip_items
from dp_patch._common.warnings import EXACT_REMEDY, add_note
from dp_patch._patching import without_our_wrapper
from dp_patch._replicas.scatter import needs_only_copying
from dp_patch._replicas.state.batch import PerReplica
from dp_patch._replicas.state.compare import equal_constants


def gather(outputs: PerReplica, placement: Placement) -> Any:
    target = placement.devices[0].index if placement.output_device is None else placement.output_device
    if type(target) is int and target >= 0 and needs_only_copying(outputs):
        with contextlib.suppress(RuntimeError, IndexError):  # `join` explains it
            return comm.gather(outputs, placement.dim, target)
    stock = without_our_wrapper(_torch.parallel_module("scatter_gather").gather)
    return join(stock, outputs, target, placement.dim)


def join(wrapped: Callable[..., Any], /, outputs: Any, target_device: Any, dim: int = 0) -> Any:
    """What stands for torch's ``gather``."""
    if not isinstance(outputs, list | tuple) or not outputs:
        return wrapped(outputs, target_device, dim)
    return _join(outputs, "the output", functools.partial(_join_leaves, wrapped, target_device, dim))


def _join(parts: PerReplica, place: str, join_leaves: Callable[[PerReplica, str], Any]) -> Any:
    """``place`` names these values in an error."""
    first = parts[0]
    if is_tensor(first) or first is None or type(first) is PackedSequence:
        return join_leaves(parts, place)
    if equal_constants(parts) and (is_atomic(first) or not isinstance(first, tuple)):
        return first
    columns = zip_items(parts)
    items = {key: _join(column, f"{place}[{key!r}]", join_leaves) for key, column in (columns or {}).items()}
    is_dataclass = dataclasses.is_dataclass(first) and all(type(part) is type(first) for part in parts)
    if is_dataclass and (columns is not None or not isinstance(first, dict)):
        result = rebuild(first, list(items.values())) if items else copy.copy(first)
        for name, value in fields_of(first).items():
            if name in items and first[name] is value:  # one that is also a dict has its values in both places
                joined = items[name]
            else:
                joined = _join([getattr(part, name) for part in parts], f"{place}.{name}", join_leaves)
            object.__setattr__(result, name, joined)
        return result
    if columns is None:
        return join_leaves(parts, place)
    if not isinstance(first, dict):
        return getattr(type(first), "_make", type(first))(items.values())
    try:
        return type(first)(pair for pair in items.items())
    except TypeError:  # such as a defaultdict
        return rebuild(first, list(items.values()))


def _join_leaves(stock: Callable[..., Any], target_device: Any, dim: int, parts: PerReplica, place: str) -> Any:
    first = parts[0]
    try:
        if all(is_tensor(part) and part.is_cpu for part in parts):
            return torch.cat(list(parts), dim) if first.ndim else torch.stack(list(parts))
        if is_atomic(first) and first is not None:  # stock would make a string of the name of an iterator
            raise TypeError(f"The replicas returned different values, {first!r:.40} and {parts[-1]!r:.40}.")
        return stock(parts, target_device, dim)
    except Exception as error:
        add_note(error, f"dp_patch: {place}, a {type(first).__name__}, cannot be joined. {EXACT_REMEDY}")
        raise
