"""Translating references between the source and one replica, in both directions. ``references`` does the copying."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from dp_patch import _torch
from dp_patch._common.values import is_atomic
from dp_patch._common.walk import TooLarge, warn_too_large
from dp_patch._replicas.references import Tracer, Translator
from dp_patch._replicas.replica import Replica
from dp_patch._replicas.replica_set import ReplicaSet
from dp_patch._replicas.tables import Key


def translator_for(replica_set: ReplicaSet, replica: Replica) -> Translator:
    """From the source to this replica. It lasts for the call, so that what is one object on the source stays one."""
    if replica.translator is None:
        state = replica_set.snapshot
        counterparts = replica.counterparts
        aliased = replica_set.aliased
        members = chain(state.buffer_layout.place_of, state.parameter_layout.place_of, state.tracker.layout.index)
        counterparts.update(zip(members, chain(replica.buffers, replica.parameters, replica.modules), strict=True))

        def counterpart(member: object) -> Any:
            """It must hold neither the replica, which will own it, nor the set."""
            aliased.add(id(member))
            return counterparts.get(id(member), member)

        replica.translator = Translator(counterpart)
    return replica.translator


def leads_to_model(replica_set: ReplicaSet, tracer: Tracer, value: Any, key: Key, may_be_helper: bool) -> bool:
    try:
        return tracer.trace(value, may_be_helper=may_be_helper)
    except TooLarge:
        warn_too_large(replica_set.site(key), "references in it are not translated")
        return False


def to_source(replica_set: ReplicaSet, replica: Replica, value: Any, key: Key) -> Any:
    """What a replica has written, as the source can hold it. A tensor that ``vmap`` has batched becomes None."""
    is_plain = type(value) is Tensor and not _torch.has_outlived_transform(value)
    if (is_plain and replica_set.source_of(replica, value) is value) or is_atomic(value):  # as most are
        return value

    def replacement(node: Any) -> Any:
        return replica_set.source_of(replica, unwrapped(node))

    tracer = Tracer(lambda node: replacement(node) is not node, searched=replica_set.tracker.own_searched)
    if not leads_to_model(replica_set, tracer, value, key, may_be_helper=True):
        return value
    replica.is_reusable &= replica.index.keys().isdisjoint(tracer.route)
    replica_set.aliased.update(id(replica_set.source_of(replica, node)) for node in tracer.route.values())
    return Translator(replacement).translate(value, tracer)


def original_of(replica_set: ReplicaSet, replica: Replica, value: Any) -> Any:
    """The source's object for which the replica was given ``value``."""
    made = replica.translator.made.values() if replica.translator else ()
    return next((original for original, copy in made if copy is value), replica_set.source_of(replica, value))


def unwrapped(value: Any) -> Any:
    """``value``, or if a transform has wrapped it, the tensor that it stands for. None if there is no such tensor."""
    return _torch.without_transforms(value) if type(value) is Tensor else value


def is_dropped_for_vmap(replica_set: ReplicaSet, key: Key, values: Sequence[Any]) -> bool:
    """Whether one of the replicas' values is a tensor that ``vmap`` has batched. Then ``explain`` is told."""
    is_batched = any(value is not None and unwrapped(value) is None for value in values)
    if is_batched:
        replica_set.note(key, "stock", "stored inside vmap, and has no value outside it, so the write is dropped")
    return is_batched
