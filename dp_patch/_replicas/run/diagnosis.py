"""Naming the attribute that most likely made a replica fail."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from dp_patch._common.values import fields_of, is_container, is_tensor
from dp_patch._common.walk import TooLarge, tensors_in, visit
from dp_patch._common.warnings import add_note
from dp_patch._replicas.replica_set import ReplicaSet
from dp_patch._replicas.state.stored_value import StoredValue
from dp_patch._replicas.tracker import Key

_DEVICE_MISMATCH = re.compile(
    r"same device|different device|on device|on the CPU or on the same|should be the same", re.I
)
_SHAPE_MISMATCH = re.compile(r"size|shape|dimension|broadcast", re.I)
_MOST_SUSPECTS = 3


def annotate(error: BaseException, replica_set: ReplicaSet, names_in_code: frozenset[str]) -> None:
    """Add a note to ``error`` for each suspect, those that the failing code mentions being preferred."""
    if not isinstance(error, RuntimeError | ValueError | IndexError | AssertionError):
        return
    # The message that stock builds has the whole traceback in it. Its source lines must not count.
    message = re.split(rf"\n(?:\S+\.)?{type(error).__name__}: ", str(error))[-1]
    if _DEVICE_MISMATCH.search(message):
        suspects = dict(_on_one_device(replica_set))
    elif _SHAPE_MISMATCH.search(message):
        suspects = dict(_of_another_length(replica_set, set(map(int, re.findall(r"\d+", message)))))
    else:
        return
    for key in ([key for key in suspects if key[1] in names_in_code] or list(suspects))[:_MOST_SUSPECTS]:
        replica_set.note(key, "suspect", suspects[key].partition(". ")[0])
        add_note(error, f"dp_patch: {replica_set.site(key)} {suspects[key]}")


def _on_one_device(replica_set: ReplicaSet) -> Iterator[tuple[Key, str]]:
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
            line = site.declare_line('"auto"' if is_tensor(value) else '"local"')
            yield key, f"is shared by all replicas, but holds tensors of one device. To give each its own: {line}"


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
