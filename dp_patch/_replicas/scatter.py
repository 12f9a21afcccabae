"""Splitting arguments without losing a row. torch still does the copying."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._common.values import Path, tensors_in, transform
from dp_patch._common.warnings import EXACT_REMEDY, add_note


class _Recent(threading.local):
    dim = 0
    shapes: frozenset[torch.Size] = frozenset()  # of the first shards
    prepared = False  # `scatter_kwargs` is calling `scatter`
    forward: Callable[..., Any] | None = None  # that the arguments are meant for


recent = _Recent()


def scatter(wrapped: Callable[..., Any], /, inputs: Any, target_gpus: Sequence[Any], dim: int = 0) -> Any:
    if recent.prepared:
        return wrapped(inputs, target_gpus, dim)
    scattered = _scatter(lambda value, targets: wrapped(value, targets, dim), inputs, target_gpus, dim, _describe_item)
    if dim or recent.dim:
        recent.dim, recent.shapes = dim, _shapes(scattered[:1])
    return scattered


def scatter_kwargs(
    wrapped: Callable[..., Any], /, inputs: Any, kwargs: Any, target_gpus: Sequence[Any], dim: int = 0
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    try:
        recent.prepared = True
        inputs, kwargs = _scatter(
            lambda value, targets: wrapped(*value, targets, dim), (inputs, kwargs), target_gpus, dim, _describe_argument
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


class _Scalar:
    """Hides a 0-dim tensor from torch, which passes on what it does not know."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def _scatter(
    split: Callable[[Any, Sequence[Any]], Any],
    value: Any,
    targets: Sequence[Any],
    dim: int,
    describe: Callable[[Path], str],
) -> Any:
    """``split(value, targets)``, with what torch would refuse or cut wrongly put right first."""
    tensors = {path: tensor for path, tensor in tensors_in(value).items() if not tensor.is_nested}
    rows = {path: tensor.shape[dim] for path, tensor in tensors.items() if -tensor.ndim <= dim < tensor.ndim}
    shards, replaced = _plan({path: tensors[path] for path in rows if rows[path]}, len(targets), dim, describe)
    scalars = {path: _Scalar(tensor) for path, tensor in tensors.items() if not tensor.ndim}
    if replaced or scalars:
        value = transform(value, (replaced | scalars).get)
    try:
        result = split(value, targets[:shards] if shards < len(targets) else targets)
    except Exception as error:
        odd = [describe(path) for path in tensors_in(value) if path not in rows]
        problem = f"{', '.join(odd)} cannot be split along dim {dim}" if odd else "the arguments cannot be split"
        add_note(error, f"dp_patch: {problem} for replicas. {EXACT_REMEDY}")
        raise
    if not scalars:
        return result
    # `scatter_kwargs` gives the shards of the positional arguments, and those of the keywords.
    rank_at, devices = int(describe is _describe_argument), _torch.devices_of(targets)
    return transform(
        result, lambda path, item: item.tensor.to(devices[path[rank_at]]) if type(item) is _Scalar else item
    )


def _plan(
    tensors: dict[Path, Tensor], devices: int, dim: int, describe: Callable[[Path], str]
) -> tuple[int, dict[Path, Any]]:
    """The number of shards, and the tensors to split in place of those that would give another number."""
    rows = {path: tensor.shape[dim] for path, tensor in tensors.items()}
    counts = {path: _count_shards(length, devices) for path, length in rows.items()}
    if devices < 2 or len(set(counts.values())) < 2:
        return min([devices, *counts.values()]), {}
    full = [path for path, count in counts.items() if count == devices]
    # Beside a lone row, equal rows are taken for a batch unless there is exactly one for each device.
    is_short = any(1 < count < devices for count in counts.values())
    tables = {
        path for path in full if (is_short or rows[path] == devices) and _is_repeated(tensors[path], devices, dim)
    }
    tables = tables if len(tables) == len(full) else set()
    longer = {path: count for path, count in counts.items() if rows[path] > 1 and path not in tables}
    if len(set(longer.values())) > 1:
        listed = "; ".join(f"{describe(path)} has {rows[path]} rows ({count} shards)" for path, count in longer.items())
        raise ValueError(
            f"The arguments split into different numbers of shards on {devices} devices, so rows would be dropped: "
            f"{listed}. Give them all the batch's length along dim {dim}. To send one whole to every device, "
            f"pass it as `tensor.unsqueeze({dim})`, or register it as a buffer. {EXACT_REMEDY}"
        )
    shards = max(longer.values(), default=1)
    repeated = {path: torch.cat([tensors[path]] * shards, dim) for path in rows if rows[path] == 1 and shards > 1}
    return shards, repeated | {path: tensors[path].narrow(dim, 0, rows[path] // devices * shards) for path in tables}


def _is_repeated(tensor: Tensor, times: int, dim: int) -> bool:
    """Whether it is one table, once for each device. Only a short batch asks this, so it may wait for the device."""
    if tensor.shape[dim] % times:
        return False
    first, *others = tensor.detach().chunk(times, dim)
    return all(torch.equal(first, other) for other in others)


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
