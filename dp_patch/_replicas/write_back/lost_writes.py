"""Warnings of lost writes: to copies of attributes, to copies of parameters, and to one entry of a shared dict."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress, count, islice
from operator import ne
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._common.values import Path, is_dict, is_tensor
from dp_patch._common.warnings import EXACT_REMEDY, warn_guess, warn_once
from dp_patch._replicas.replica_set import ReplicaSet, SentValue
from dp_patch._replicas.running import RunningReplica
from dp_patch._replicas.tables import Key
from dp_patch._transport.fingerprint import same_bits

_LARGE_MOVE = 16 * 2**20
_NEWEST_ENTRIES = 1000  # of a shared dict, which may be huge. Each level further in gets a sixteenth.
_DEPTH = 3
_ROUNDING_STEPS = 4


def record(replica_set: ReplicaSet) -> None:
    """Note the parameters' versions, and the tensors in the shared dicts that have not been through a call yet."""
    # Copies that have just been sent have version 0, which need not be read.
    are_fresh = not (replica_set.transport.kept or replica_set.held_by_user)
    replica_set.parameter_versions = [
        [0] * len(replica.parameters) if rank and are_fresh else _torch.versions(replica.parameters)
        for rank, replica in enumerate(replica_set.replicas)
    ]
    tracker = replica_set.tracker
    values = {id(value): value for value in map(tracker.shared.get, list(tracker.unchecked))}
    replica_set.shared_before = {key: dict(_overwritable(value, ())) for key, value in values.items()}


def check_copies(replica_set: ReplicaSet, key: Key, sent: SentValue) -> None:
    """For an attribute or a hook that no replica has assigned, and of which they got only copies."""
    site = replica_set.site(key)
    if any(detector.changed() for detector in sent.copies):
        replica_set.note(key, "refers to the model and is copied; writes to the copy were lost", "follow")
        problem = "refers to the model, so each replica gets a translated copy of it, and a write to that copy was lost"
        advice = 'Keep what it writes in an attribute declared "local" or "stock".'
        if key[1].isidentifier():  # a hook has no name to declare
            advice = site.advice("runs no layer in the forward", '"stock"')
        warn_guess(site, problem, advice)
    if sent.moved and replica_set.batch.replicas > 1:
        stock = site.advice("is only read, and your code moves what it needs", '"stock"')
        if sent.moved.changed():
            replica_set.note(key, "moved on every call; only device 0's in-place writes are kept", "move")
            problem = (
                'is moved to each device and was written in place there. Rule "auto" keeps only device 0\'s writes'
            )
            warn_guess(site, problem, f'If the forward adds a sum over its rows to it, declare it "sum". {stock}')
        if sent.moved_bytes > _LARGE_MOVE:
            problem = f'is a plain tensor of {sent.moved_bytes >> 20} MB, which rule "auto" moves to every device'
            warn_guess(site, problem, stock)


def check_parameters(replica_set: ReplicaSet, running: Sequence[RunningReplica]) -> None:
    """Compare the copies of the parameters that were edited for the first time. That waits for the devices.

    An edit that only some devices make counts apart from one that all make, since it is bound to be another.
    """
    if len(running) < 2:
        return
    editors: Counter[int] = Counter()
    for own, versions in zip(running, replica_set.parameter_versions, strict=False):
        editors.update(_edited_places(own, versions))
    for place in sorted(editors):
        key = replica_set.snapshot.parameter_layout.first_keys[place]
        edit = key, editors[place] == len(running)
        if edit in replica_set.tracker.compared_edits or replica_set.rule(key).declared:
            continue
        if not _agree([own.replica.parameters[place].detach() for own in running]):
            replica_set.note(key, "a parameter that was edited differently on each device; device 0's is kept", "first")
            problem = f"edits {replica_set.site(key)} in place, with different results on different devices"
            warn_once(replica_set.site(), f"{problem}. Only device 0's edit is kept", EXACT_REMEDY, topic="edit")
        # Only now: a filter that makes an error of the warning must refuse the edit every time.
        replica_set.tracker.compared_edits.add(edit)


def _agree(copies: Sequence[Tensor]) -> bool:
    """Whether they are equal but for rounding, which in a sum depends on the kind of device and on alignment."""
    if same_bits(copies):
        return True
    first = copies[0]
    try:
        relative = _ROUNDING_STEPS * torch.finfo(first.dtype).eps
        return all(torch.allclose(copy.cpu(), first.cpu(), relative) for copy in copies[1:])
    except (TypeError, RuntimeError):  # integers, sparse tensors, or another shape or dtype
        return False


def _edited_places(running: RunningReplica, versions_before: list[int]) -> set[int]:
    parameters = running.replica.parameters
    places = set(compress(count(), map(ne, _torch.versions(parameters), versions_before)))
    edited = running.data_replaced | {key for key, own in running.data_aliases.items() if any(_torch.versions(own))}
    if edited:
        places.update(place for place, parameter in enumerate(parameters) if id(parameter) in edited)
    return places


def check_shared_dicts(replica_set: ReplicaSet) -> None:
    """After a container's first call on several replicas: have they overwritten each other's shards in it?"""
    tracker = replica_set.tracker
    earlier = replica_set.shared_before
    replica_set.shared_before = {}
    if replica_set.batch.replicas < 2:
        return
    sizes = {size for split in replica_set.batch.splits for size in split}
    for key in [key for key in tracker.unchecked if id(tracker.shared.get(key)) in earlier]:
        tracker.unchecked.remove(key)
        if key not in tracker.shared:
            continue
        tracker.look_again(*key)  # the call may have put a layer into it
        if not replica_set.is_noted(key):
            replica_set.note(key, "one mutable object for all replicas, as in stock", "shared")
        before = earlier.pop(id(tracker.shared[key]), None)  # many layers may share one, which is looked at once
        if before is None:
            continue
        for path, tensor in _overwritable(tracker.shared[key], ()):
            is_shard = tensor.ndim == 0 or sizes.intersection(tensor.shape)
            if is_shard and tensor is not before.get(path) and not _names_its_replica(path, tensor, replica_set):
                replica_set.note(key, f"replicas overwrite each other's entry {path[0]!r}", "shared")
                site = replica_set.site(key)
                problem = f"is one dict for all replicas, which overwrite each other's entry {path[0]!r}"
                warn_guess(site, f"{problem}: it keeps one shard", site.advice("holds results by name", '"local"'))
                break


def _overwritable(value: Any, path: Path) -> Iterator[tuple[Path, Tensor]]:
    """The newest tensors in a dict, with the keys that lead to them."""
    if is_dict(value) and len(path) < _DEPTH:
        for name, item in list(islice(reversed(dict.items(value)), _NEWEST_ENTRIES >> 4 * len(path))):
            yield from _overwritable(item, (*path, *name) if type(name) is tuple and name else (*path, name))
    elif path:
        items = value[-_NEWEST_ENTRIES:] if type(value) in (list, tuple) else [value]
        tensors = [item for item in items if is_tensor(item) and not item.is_nested]
        # A list to which all replicas append has tensors of several devices, or on the host several tensors.
        places = {id(tensor) if tensor.is_cpu else tensor.device for tensor in tensors}
        if tensors and (len(places) == 1 or type(value) is tuple):
            yield path, tensors[-1]


def _names_its_replica(path: Path, tensor: Tensor, replica_set: ReplicaSet) -> bool:
    """Whether a key is a thread or a device. A number may be a layer's, unless it is the tensor's device."""
    devices = replica_set.devices if tensor.is_cpu else [tensor.device]
    names = {*replica_set.devices, *(own.index for own in devices), *(own.ident for own in threading.enumerate())}
    texts = [name for name in path if type(name) is str]
    return not names.isdisjoint(path) or any(str(device) in text for text in texts for device in devices)
