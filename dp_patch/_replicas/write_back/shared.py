"""Mutable objects that all replicas share. They may be huge, so they are examined rarely, and only in part."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from dp_patch._common.values import Path, is_tensor
from dp_patch._common.warnings import warn_guess
from dp_patch._replicas.replica_set import ReplicaSet
from dp_patch._replicas.state.batch import Batch
from dp_patch._replicas.state.inference import clone_inference_tensors
from dp_patch._replicas.tracker import Key

_NEWEST_ENTRIES = 1000
_DEPTH = 3

Entries = dict[Path, Any]


def before_first_call(replica_set: ReplicaSet) -> dict[Key, Entries]:
    """The tensors in the shared containers that have not been through a call yet."""
    tracker = replica_set.snapshot.tracker
    values = {id(value): value for value in map(tracker.shared.get, tracker.unchecked)}  # many layers may share one
    entries = {key: dict(_overwritable(value, ())) for key, value in values.items()}
    return {key: entries[id(tracker.shared.get(key))] for key in tracker.unchecked}


def after_first_call(replica_set: ReplicaSet, batch: Batch, threads: set[int]) -> None:
    """Warn about dicts in which the replicas have overwritten each other's shards."""
    tracker, examined = replica_set.snapshot.tracker, set[int]()
    for key, before in replica_set.shared_before.items() if batch.replicas > 1 else ():
        tracker.unchecked.discard(key)
        if key not in tracker.shared:
            continue
        tracker.look_again(*key)
        replica_set.note(key, "shared", "one mutable object for all replicas, as in stock", keep_earlier=True)
        if id(tracker.shared[key]) in examined:
            continue
        examined.add(id(tracker.shared[key]))
        per_replica = {*threads, *range(batch.replicas)}
        per_replica.update(name for device in replica_set.devices for name in (device, device.index, str(device)))
        for path, tensor in _overwritable(tracker.shared[key], ()):
            is_shard = tensor.ndim == 0 or any(size in tensor.shape for sizes in batch.splits for size in sizes)
            if tensor is not before.get(path) and is_shard and not _names_its_replica(path, tensor, per_replica):
                replica_set.note(key, "shared", f"replicas overwrite each other's entry {path[0]!r}")
                problem = (
                    f"is one dict for all replicas, which overwrite each other's entry {path[0]!r}: it keeps one shard"
                )
                warn_guess(
                    replica_set.site(key), problem, replica_set.site(key).advice("holds results by name", '"local"')
                )
                break


def clone_inference_tensors_in(shared: Iterable[Any]) -> None:
    """After calls under inference mode, in which replicas may have cached tensors in shared objects."""
    for value in {id(value): value for value in shared}.values():
        if not callable(value) and not is_tensor(value):
            clone_inference_tensors(value, _NEWEST_ENTRIES)


def _overwritable(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if is_tensor(value) and path and not value.is_nested:
        yield path, value
    elif len(path) < _DEPTH and issubclass(type(value), dict):
        for name, item in list(islice(reversed(dict.items(value)), _NEWEST_ENTRIES >> 4 * len(path))):
            yield from _overwritable(item, (*path, name))
    elif path and len(path) < _DEPTH and type(value) is tuple:
        for item in value[:_DEPTH]:
            yield from _overwritable(item, (*path, None))
    elif path and type(value) is list and value and all(map(is_tensor, value[-_NEWEST_ENTRIES:])):
        # A list to which all replicas append has tensors of several devices, or on the host several tensors.
        devices = {tensor.device for tensor in value[-_NEWEST_ENTRIES:]}
        if len(value) == 1 or (len(devices) == 1 and value[0].device.type != "cpu"):
            yield path, value[-1]


def _names_its_replica(path: Path, tensor: Any, per_replica: set[Any]) -> bool:
    names = [part for name in path for part in (name if type(name) is tuple else (name,))]
    if any(type(name) is str and str(tensor.device) in name for name in names):
        return True
    # A small integer may just as well number a layer, unless it is the tensor's device.
    on_device = tensor.device.index is not None
    return any(
        name in per_replica and not (type(name) is int and on_device and name < 64 and name != tensor.device.index)
        for name in names
    )
