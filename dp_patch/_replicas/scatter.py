"""Splitting arguments without losing a row. torch still does the copying."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import comm

from dp_patch import _torch
from dp_patch._common import options
from dp_patch._common.arguments import Arguments
from dp_patch._common.placement import Placement, check_devices
from dp_patch._common.values import Path, has_axis, is_tensor, lengths_on
from dp_patch._common.walk import TooLarge, map_leaves, tensors_in, zip_leaves
from dp_patch._common.warnings import EXACT_REMEDY, add_note, warn_once
from dp_patch._patching import without_our_wrapper
from dp_patch._replicas.replica_set import ReplicaSet
from dp_patch._replicas.state.batch import Batch, PerReplica, Shard
from dp_patch._replicas.state.compare import equal_constants
from dp_patch._transport.faults import check_copies


def scatter(source: nn.Module, arguments: Arguments, placement: Placement) -> tuple[list[Shard], Batch]:
    """Each replica's arguments, and how they were divided."""
    args, kwargs = arguments
    devices = placement.devices
    dim = placement.dim
    check_copies(*devices, _torch.output_device_of(placement.output_device, devices[0]))
    stock = without_our_wrapper(_torch.parallel_module("scatter_gather").scatter)
    try:
        if not kwargs and (rows := _common_rows(args, dim)):  # the usual call, in which nothing needs putting right
            targets = [device.index for device in devices[: _count_shards(rows, len(devices))]]
            columns = [
                comm.scatter(own, targets, dim=dim) if needs_only_copying([own]) else stock(own, targets, dim)
                for own in args
            ]
            sizes = tuple([part.shape[dim] for part in columns[0]])
            return [(own, {}) for own in zip(*columns, strict=True)], Batch(dim, len(sizes), (sizes,))
        describe = functools.partial(describe_argument, source)
        shards = split(stock, (args, kwargs), devices, dim, describe) if args or kwargs else [((), {})]
    except Exception:
        check_devices(_torch.weights_of(source), devices[0])  # which stock does first
        raise
    return shards, Batch.of(shards, dim)


def warn_if_nothing_was_split(replica_set: ReplicaSet, shards: PerReplica, outputs: PerReplica) -> None:
    """A subclass may have split something other than tensors, or have told the replicas apart by attributes."""
    if replica_set.batch.splits or len(shards) < 2 or any(replica_set.presets) or outputs[0] is None:
        return
    with contextlib.suppress(TooLarge):
        alike = (equal_constants(own) or (is_tensor(own[0]) and not own[0].ndim) for own in zip_leaves(shards))
        if options.is_like_stock() and all(alike):
            problem = f"ran on {len(shards)} devices, each with the same arguments, since none of them could be split"
            remedy = f"The outputs are repeated that often. {EXACT_REMEDY}"
            warn_once(replica_set.site(), problem, remedy, topic="unsplit")


def needs_only_copying(tensors: Sequence[Any]) -> bool:
    """Then torch's autograd function would only call ``comm``, and take twice as long as that."""
    return all(
        type(own) is Tensor and own.ndim and not (own.requires_grad or own.is_cpu or own.is_complex())
        for own in tensors
    )


def _common_rows(args: Sequence[Any], dim: int) -> int:
    """The length of these, if all are plain tensors of one length. Otherwise 0."""
    is_plain = all(type(own) is Tensor and has_axis(own, dim) for own in args)
    lengths = set(lengths_on(dim, args) if is_plain else ())
    return lengths.pop() if len(lengths) == 1 else 0


class _Scalar:
    """Hides a 0-dim tensor from torch, which passes on what it does not know."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def split(
    stock: Callable[..., Any], value: Any, targets: PerReplica, dim: int, describe: Callable[[Path], str]
) -> list[Any]:
    """``stock(value, targets, dim)``, with what torch would refuse or cut wrongly put right first."""
    tensors = {path: tensor for path, tensor in tensors_in(value).items() if not tensor.is_nested}
    rows = {path: tensor.shape[dim] for path, tensor in tensors.items() if has_axis(tensor, dim)}
    shards, replaced = _plan({path: tensors[path] for path in rows if rows[path]}, len(targets), dim, describe)
    scalars = {path: _Scalar(tensor) for path, tensor in tensors.items() if not tensor.ndim}
    if replaced or scalars:
        value = map_leaves(value, (replaced | scalars).get)
    try:
        result: list[Any] = stock(value, targets[:shards] if shards < len(targets) else targets, dim)
    except Exception as error:
        odd = [describe(path) for path in tensors_in(value) if path not in rows]
        problem = f"{', '.join(odd)} cannot be split along dim {dim}" if odd else "the arguments cannot be split"
        add_note(error, f"dp_patch: {problem} for replicas. {EXACT_REMEDY}")
        raise
    if not scalars:
        return result
    devices = _torch.devices_of(targets)
    return list(
        map_leaves(result, lambda path, item: item.tensor.to(devices[path[0]]) if type(item) is _Scalar else item)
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
    tables = {path for path in full if (is_short or rows[path] == devices) and is_repeated(tensors[path], devices, dim)}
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


def is_repeated(tensor: Tensor, times: int, dim: int) -> bool:
    """Whether it is one table, once for each device. It waits for the device."""
    if tensor.shape[dim] % times:
        return False
    first, *others = tensor.detach().chunk(times, dim)
    return all(torch.equal(first, other) for other in others)


def _count_shards(rows: int, devices: int) -> int:
    shard = -(-rows // max(devices, 1))
    return -(-rows // shard)


def describe_item(path: Path) -> str:
    return "inputs" + "".join(f"[{key!r}]" for key in path)


def describe_argument(source: nn.Module | None, path: Path) -> str:
    is_keyword, first, *rest = path
    inner = "".join(f"[{key!r}]" for key in rest)
    if is_keyword:
        return f"`{first}{inner}`"
    with contextlib.suppress(AttributeError, TypeError, ValueError, IndexError):
        parameter = list(inspect.signature(source.forward).parameters.values())[first]  # type: ignore[union-attr]
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            return f"`{parameter.name}{inner}` (args[{first}])"
    return f"args[{first}]{inner}"
