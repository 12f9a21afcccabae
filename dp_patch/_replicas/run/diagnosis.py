"""Notes on a replica's shape or device error: the attributes that most likely caused it, and the way to avoid all."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from dp_patch import _torch
from dp_patch._common.values import fields_of, is_container, is_tensor
from dp_patch._common.walk import TooLarge, tensors_in, visit
from dp_patch._common.warnings import add_note, exact_remedy
from dp_patch._replicas.replica_set import ReplicaSet
from dp_patch._replicas.state.stored_value import StoredValue
from dp_patch._replicas.tracker import Key

_DEVICE_MISMATCH = re.compile(
    r"same device|different device|on device|on the CPU or on the same|should be the same", re.I
)
_SHAPE_MISMATCH = re.compile(r"size|shape|dimension|broadcast|out of bounds|index out of range in", re.I)
_PRODUCT = re.compile(r"cannot be multiplied \((\d+)x(\d+) and (\d+)x")
_MOST_SUSPECTS = 3


def annotate(error: BaseException, sets: Sequence[ReplicaSet], names_in_code: frozenset[str], replicas: int) -> None:
    """Add the notes to ``error``, which came from one of this many replicas."""
    if not isinstance(error, RuntimeError | ValueError | IndexError | AssertionError) or _torch.is_out_of_memory(error):
        return
    # The message that stock builds has the whole traceback in it. Its source lines must not count.
    message = re.split(rf"\n(?:\S+\.)?{type(error).__name__}: ", str(error))[-1]
    is_about_devices = bool(_DEVICE_MISMATCH.search(message))
    if not (is_about_devices or _SHAPE_MISMATCH.search(message)):
        return
    if not is_about_devices and sets and _is_wrong_width(message, sets[0]):
        return
    numbers = set(map(int, re.findall(r"\d+", message)))
    for replica_set in sets:
        with replica_set.locked():
            suspects = _on_one_device(replica_set) if is_about_devices else _of_another_length(replica_set, numbers)
            _name_suspects(error, replica_set, dict(suspects), names_in_code)
    if sets and replicas > 1:  # a lone one had the whole batch, on device 0
        cause = "runs on a device of its own" if is_about_devices else "gets only a shard of each tensor argument"
        add_note(error, f"dp_patch: each replica {cause}, which may be the cause. {exact_remedy()}")


def _is_wrong_width(message: str, replica_set: ReplicaSet) -> bool:
    """Whether a matrix product got a shard's rows, and failed on two lengths that no split has touched."""
    product = _PRODUCT.search(message)
    if product is None or replica_set.batch is None:
        return False
    sizes = {size for split in replica_set.batch.splits for size in split if size}
    rows, *widths = (any(int(length) % size == 0 for size in sizes) for length in product.groups())
    return rows and not any(widths)


def _name_suspects(
    error: BaseException, replica_set: ReplicaSet, suspects: dict[Key, str], names_in_code: frozenset[str]
) -> None:
    """Those that the failing code mentions are preferred."""
    for key in ([key for key in suspects if key[1] in names_in_code] or list(suspects))[:_MOST_SUSPECTS]:
        replica_set.note(key, "suspect", suspects[key].partition(". ")[0])
        add_note(error, f"dp_patch: {replica_set.site(key)} {suspects[key]}")


def _on_one_device(replica_set: ReplicaSet) -> Iterator[tuple[Key, str]]:
    shares_tensors = False
    for key, value in replica_set.snapshot.tracker.shared.items():
        site = replica_set.site(key)
        try:
            items = list(visit(value if is_container(value) else (value, fields_of(value))).values())
        except TooLarge:
            continue
        if any(issubclass(type(item), nn.Module) and _has_weights(item) for item in items):
            remedy = "Keep it in an nn.ModuleList or nn.ModuleDict."
            yield key, f"holds a layer that is not registered, and so not replicated. {remedy}"
        elif any(is_tensor(item) and item.device in replica_set.devices for item in items):
            shares_tensors = True
            line = site.declare_line('"auto"' if is_tensor(value) else '"local"')
            yield key, f"is shared by all replicas, but holds tensors of one device. To give each its own: {line}"
    for key, sent in replica_set.attributes.items() if shares_tensors else ():
        if sent.refers and key[1].isidentifier():
            line = replica_set.site(key).declare_line('"stock"')
            yield key, f"refers to the model, and so to each replica's own members. To keep it on device 0: {line}"


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), next(module.buffers(), None)) is not None


def _of_another_length(replica_set: ReplicaSet, numbers: set[int]) -> Iterator[tuple[Key, str]]:
    batch = replica_set.batch
    if batch is None or not batch.teaches:
        return
    rows = sum(batch.weights)
    for key, value in _whole_values(replica_set):
        if type(value) is StoredValue:
            earlier = [entry.batch.weights for entry in value.recent if entry.axis is not None]
            if earlier and batch.weights not in earlier and not numbers.isdisjoint(earlier[0]):
                yield (
                    key,
                    (
                        f"holds the shards of an earlier batch of {sum(earlier[0])} rows, and this one has {rows}. "
                        "Reset it when the batch size changes."
                    ),
                )
            continue
        axes = [
            tensor.shape.index(rows)
            for tensor in tensors_in(value).values()
            if not tensor.is_nested and rows in tensor.shape
        ]
        if axes and (rows in numbers or not numbers):
            line = replica_set.site(key).declare_line(f"dp_patch.Split(dim={axes[0]})")
            yield (
                key,
                f"went whole to every replica, though its axis {axes[0]} is as long as the batch. To split it: {line}",
            )


def _whole_values(replica_set: ReplicaSet) -> Iterator[tuple[Key, Any]]:
    for key, sent in replica_set.attributes.items():
        if not sent.becomes_own or sent.rule.private:
            yield key, sent.stored or sent.source
    for key, buffer in replica_set.source_buffers.items():
        if key not in replica_set.buffers or not replica_set.buffers[key].becomes_own:
            yield key, buffer
    yield from replica_set.snapshot.tracker.shared.items()
