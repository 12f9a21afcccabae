"""Edits of parameters in a forward. Only device 0's reach the source, so the user must hear if the others differ."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress, count
from operator import ne

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._common.warnings import exact_remedy, warn_once
from dp_patch._replicas.replica_set import ReplicaSet
from dp_patch._replicas.running import RunningReplica
from dp_patch._replicas.tracker import Key
from dp_patch._transport.fingerprint import can_fingerprint, form_of, same_bits

_ROUNDING_STEPS = 4
_NUMBERS_AT_ONCE = 1 << 22  # which bounds the memory that a comparison takes on device 0


def record(replica_set: ReplicaSet) -> None:
    """Note the parameters' versions. Those of copies that have just been sent are 0, and need not be read."""
    are_fresh = not (replica_set.transport.kept or replica_set.held_by_user)
    replica_set.parameter_versions = [
        [0] * len(replica.parameters) if rank and are_fresh else _torch.versions(replica.parameters)
        for rank, replica in enumerate(replica_set.replicas)
    ]


def warn_if_they_differ(replica_set: ReplicaSet, running: Sequence[RunningReplica]) -> None:
    """Compare the copies of the parameters that were edited for the first time. That waits for the devices.

    An edit that only some devices make counts apart from one that all make, since it is bound to be another.
    """
    edited = list(map(_edited_places, running, replica_set.parameter_versions))
    if len(running) < 2 or not any(edited):
        return
    layout, compared = replica_set.snapshot.parameter_layout, replica_set.snapshot.tracker.compared_edits
    new: dict[tuple[Key, bool], int] = {}
    for place, editors in sorted(Counter(place for places in edited for place in places).items()):
        key = layout.owners[layout.first_entries[place]], layout.names[layout.first_entries[place]]
        if (edit := (key, editors == len(running))) not in compared and not replica_set.rule(key).declared:
            new[edit] = place
    for (key, _), place in new.items():
        if not _agree([own.replica.parameters[place].detach() for own in running]):
            _warn(replica_set, key)
            break
    compared.update(new)  # only now: a filter that makes an error of the warning must refuse the edit every time


def _edited_places(running: RunningReplica, versions_before: list[int]) -> set[int]:
    parameters = running.replica.parameters
    versions = _torch.versions(parameters)
    places = set() if versions == versions_before else set(compress(count(), map(ne, versions, versions_before)))
    if running.data_aliases or running.data_replaced:
        edited = {key for key, aliases in running.data_aliases.items() if any(_torch.versions(aliases))}
        places.update(compress(count(), map((edited | running.data_replaced).__contains__, map(id, parameters))))
    return places


def _agree(copies: Sequence[Tensor]) -> bool:
    """Whether they are equal but for rounding, which in a sum depends on the kind of device and on alignment."""
    if same_bits(copies):
        return True
    first = copies[0]
    if not (first.is_floating_point() and all(map(can_fingerprint, copies)) and len(set(map(form_of, copies))) == 1):
        return False
    relative = _ROUNDING_STEPS * torch.finfo(first.dtype).eps
    for piece, *others in zip(*(copy.flatten().split(_NUMBERS_AT_ONCE) for copy in copies), strict=True):
        # For numbers near zero. Sums of 16-bit numbers are taken in 32 bits.
        absolute = min(relative, torch.finfo(torch.float32).eps) * piece.nan_to_num(0, 0, 0).abs().max().item()
        if not all(torch.allclose(other.to(piece.device), piece, relative, absolute, True) for other in others):
            return False
    return True


def _warn(replica_set: ReplicaSet, key: Key) -> None:
    weight = replica_set.site(key)
    replica_set.note(key, "first", "a parameter that was edited differently on each device; device 0's edit is kept")
    problem = f"edits {weight} in place, with different results on different devices. Only device 0's edit is kept"
    topic = f"edit of {weight.owner.__name__}.{weight.name}"
    warn_once(replica_set.module_layout.site(0, "forward"), problem, exact_remedy(), topic=topic)
