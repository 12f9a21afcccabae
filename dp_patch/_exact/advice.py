"""Whether replicas may be offered to a model that an exact call serves badly. In doubt they are not."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._common.values import fields_of, is_atomic, is_container, is_tensor, items_of
from dp_patch._common.walk import Budget, TooLarge
from dp_patch._exact.scope import paused
from dp_patch._sharded.splitting import Splitter
from dp_patch._sharded.tensor import plain_tensors_of

_INDEX_TYPES = (torch.int32, torch.int64)
_TRY_REPLICAS = 'Or, if no row depends on another, use mode="replicas".'


def offer_of_replicas(source: nn.Module, arguments: Any, output: Any, splitter: Splitter) -> str:
    """A sentence to append to a warning, with a space before it, or nothing if replicas might not run this call.

    Ask at the end of the call, with its ``(args, kwargs)``, and only for a warning: it may wait for the devices.
    """
    is_wrapped = any(
        isinstance(outer, _torch.DataParallel) and outer.module is source for outer in _torch.running_modules()
    )
    if not is_wrapped or _torch.is_transforming() or _torch.is_recording():  # or else the mode does not decide
        return ""
    with paused(), contextlib.suppress(TooLarge):
        given = _contents_of(arguments)[3:]  # past the pair and its two halves
        dim, device_count = splitter.dim, len(splitter.devices)
        rows = _rows_of(given, dim)
        if rows and _can_join(output, rows, dim) and not _is_tied_to_batch(source, given, rows, device_count):
            return f" {_TRY_REPLICAS}"
    return ""


def _rows_of(given: list[Any], dim: int) -> int:
    """The length of the arguments, if scatter reaches all their tensors and those are one batch. Otherwise 0."""
    if not all(is_tensor(value) or is_atomic(value) or is_container(value) for value in given):
        return 0
    tensors = [value for value in given if is_tensor(value) and (value.is_nested or value.ndim)]
    if not tensors or not all(_has_axis(tensor, dim) for tensor in tensors):
        return 0
    rows = tensors[0].shape[dim]
    # One with two such axes may be an adjacency matrix.
    return rows if all(tensor.shape[dim] == rows and tensor.shape.count(rows) == 1 for tensor in tensors) else 0


def _can_join(output: Any, rows: int, dim: int) -> bool:
    """Whether gather would give the caller the same shapes. Of a scalar loss it would make a vector."""
    return all(
        _has_axis(value, dim) and value.shape[dim] == rows
        if is_tensor(value)
        else value is None or is_container(value) or dataclasses.is_dataclass(type(value))
        for value in _contents_of(output, in_dataclasses=True)
    )


def _is_tied_to_batch(source: nn.Module, given: list[Any], rows: int, device_count: int) -> bool:
    """Whether anything that replicas would get whole has the batch's length, or may name rows by their numbers."""
    shard = -(-rows // device_count)
    smallest = rows % shard or shard
    state = list(_state_of(source))
    whole = [*(value for value in given if not is_tensor(value)), *state]
    return (
        smallest < 2  # batch norm refuses a lone row
        or any(_is_as_long_as(value, rows) for value in whole)
        or any(_may_index_other_shards(value, rows, smallest) for value in (*given, *state) if is_tensor(value))
    )


def _has_axis(tensor: Tensor, dim: int) -> bool:
    return not tensor.is_nested and tensor.layout is torch.strided and -tensor.ndim <= dim < tensor.ndim


def _is_as_long_as(value: Any, rows: int) -> bool:
    if is_tensor(value):
        return (
            value.is_nested
            or isinstance(value, nn.UninitializedParameter | nn.UninitializedBuffer)
            or rows in value.shape
        )
    return len(value) == rows if is_container(value) else type(value) is int and value == rows


def _may_index_other_shards(tensor: Tensor, rows: int, shard: int) -> bool:
    """Whether its values could be numbers of rows, as a graph's edges are, and some lie beyond a shard."""
    if tensor.dtype not in _INDEX_TYPES or not tensor.ndim or not tensor.numel() or tensor.is_meta:
        return False
    if tensor.layout is not torch.strided:
        return True
    return shard <= max(int(part.max()) for part in plain_tensors_of(tensor)) <= rows


def _state_of(source: nn.Module) -> Iterator[Any]:
    """What the modules hold, and the constants, closures and globals of their forwards."""
    modules = list(source.modules())
    forwards = [inspect.getattr_static(kind, "forward") for kind in set(map(type, modules))]
    held = [*source.parameters(), *source.buffers(), *(value for module in modules for value in vars(module).values())]
    for forward in (inspect.unwrap(own) for own in forwards if type(own) is FunctionType):
        if type(forward) is FunctionType:
            held += [*forward.__code__.co_consts, *map(forward.__globals__.get, forward.__code__.co_names)]
            for cell in forward.__closure__ or ():
                with contextlib.suppress(ValueError):  # it is empty
                    held.append(cell.cell_contents)
    for value in held:
        for item in _contents_of(value):
            yield item
            if not callable(item) and not inspect.ismodule(item):  # such as a graph
                yield from filter(is_tensor, fields_of(item).values())


def _contents_of(value: Any, *, in_dataclasses: bool = False) -> list[Any]:
    """The value and all that lies in its containers, level by level."""
    found, level, budget, depth = [], [value], Budget(), 0
    while level:
        found += level
        budget.spend(len(level), depth)
        inner = [item for member in level if is_container(member) for item in items_of(member)]
        if in_dataclasses:
            inner += [
                field
                for member in level
                if dataclasses.is_dataclass(type(member))
                for field in fields_of(member).values()
            ]
        level, depth = inner, depth + 1
    return found
