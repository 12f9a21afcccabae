"""Splitting arguments without losing a row. torch still does the copying."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dp_patch._state.values import Path, is_tensor, tensors_in, transform


class _Recent(threading.local):
    dim = 0
    shapes: frozenset[torch.Size] = frozenset()  # of the first shards
    prepared = False  # `scatter_kwargs` is calling `scatter`
    forward: Callable[..., Any] | None = None  # that the arguments are meant for


recent = _Recent()


def scatter(wrapped: Callable[..., Any], /, inputs: Any, target_gpus: Sequence[Any], dim: int = 0) -> Any:
    if recent.prepared:
        return wrapped(inputs, target_gpus, dim)
    inputs, shards = _prepare(inputs, len(target_gpus), dim, _describe_item)
    scattered = wrapped(inputs, target_gpus[:shards] if shards < len(target_gpus) else target_gpus, dim)
    if dim or recent.dim:
        recent.dim, recent.shapes = dim, _shapes(scattered[:1])
    return scattered


def scatter_kwargs(
    wrapped: Callable[..., Any], /, inputs: Any, kwargs: Any, target_gpus: Sequence[Any], dim: int = 0
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    (inputs, kwargs), shards = _prepare((inputs, kwargs), len(target_gpus), dim, _describe_argument)
    recent.prepared = True
    try:
        inputs, kwargs = wrapped(
            inputs, kwargs, target_gpus[:shards] if shards < len(target_gpus) else target_gpus, dim
        )
    finally:
        recent.prepared = False
    if dim or recent.dim:
        recent.dim, recent.shapes = dim, _shapes((inputs[:1], kwargs[:1]))
    return inputs, kwargs


def dim_of(first_arguments: Any) -> int:
    """The axis along which a hand-written loop has split these, as far as we can tell."""
    return recent.dim if recent.dim and not recent.shapes.isdisjoint(_shapes(first_arguments)) else 0


def _shapes(value: Any) -> frozenset[torch.Size]:
    return frozenset(tensor.shape for tensor in tensors_in(value).values())


def _prepare(value: Any, devices: int, dim: int, describe: Callable[[Path], str]) -> tuple[Any, int]:
    """The value with lone rows repeated for every shard, and the number of shards."""
    rows = {path: tensor.shape[dim] for path, tensor in tensors_in(value).items() if -tensor.ndim <= dim < tensor.ndim}
    counts = {path: _count_shards(length, devices) for path, length in rows.items() if length}
    if not counts or devices < 2:
        return value, devices
    shards = max(counts.values())
    longer = {path: count for path, count in counts.items() if rows[path] > 1}
    if len(set(longer.values())) > 1:
        listed = "; ".join(f"{describe(path)} has {rows[path]} rows ({count} shards)" for path, count in longer.items())
        raise ValueError(
            f"The arguments split into different numbers of shards on {devices} devices, so rows would be dropped: "
            f"{listed}. Give them all the batch's length along dim {dim}. To send one whole to every device, "
            f"pass it as `tensor.unsqueeze({dim})`, or register it as a buffer."
        )
    if len(longer) in (0, len(counts)):
        return value, shards

    def repeated(path: Path, item: Tensor) -> Any:
        return torch.cat([item] * shards, dim) if is_tensor(item) and rows.get(path) == 1 else item

    return transform(value, repeated), shards


def _count_shards(rows: int, devices: int) -> int:
    shard = -(-rows // max(devices, 1))
    return -(-rows // shard)


def _describe_item(path: Path) -> str:
    return "inputs" + "".join(f"[{key!r}]" for key in path)


def _describe_argument(path: Path) -> str:
    is_keyword, first, *rest = path
    inner = "".join(f"[{key!r}]" for key in rest)
    if is_keyword:
        return f"`{first}{inner}`"
    with contextlib.suppress(TypeError, ValueError, IndexError):
        parameter = list(inspect.signature(recent.forward).parameters.values())[first]  # type: ignore[arg-type]
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            return f"`{parameter.name}{inner}` (args[{first}])"
    return f"args[{first}]{inner}"
