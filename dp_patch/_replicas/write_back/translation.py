"""Making what a replica has written fit for the source: its references lead back, and no transform wraps it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dp_patch import _torch
from dp_patch._common.values import is_atomic
from dp_patch._replicas.references import Tracer, Translator
from dp_patch._replicas.replica import Replica
from dp_patch._replicas.replica_set import ReplicaSet
from dp_patch._replicas.tables import Key


def to_source(replica_set: ReplicaSet, replica: Replica, value: Any, key: Key) -> Any:
    """What a replica has written, as the source can hold it. A tensor that ``vmap`` has batched becomes None."""
    is_plain = type(value) is Tensor and not _torch.has_outlived_transform(value)
    if (is_plain and replica_set.source_of(replica, value) is value) or is_atomic(value):  # as most are
        return value

    def replacement(node: Any) -> Any:
        return replica_set.source_of(replica, unwrapped(node))

    tracer = Tracer(lambda node: replacement(node) is not node, searched=replica_set.tracker.own_searched)
    if not replica_set.tracker.leads_to_model(tracer, value, key, may_be_helper=True):
        return value
    replica.is_reusable &= replica.index.keys().isdisjoint(tracer.route)
    replica_set.aliased.update(id(replica_set.source_of(replica, node)) for node in tracer.route.values())
    return Translator(replacement).translate(value, tracer)


def unwrapped(value: Any) -> Any:
    """``value``, or if a transform has wrapped it, the tensor that it stands for. None if there is no such tensor."""
    return _torch.without_transforms(value) if type(value) is Tensor else value


def is_dropped_for_vmap(replica_set: ReplicaSet, key: Key, values: Sequence[Any]) -> bool:
    """Whether one of the replicas' values is a tensor that ``vmap`` has batched. Then ``explain`` is told."""
    is_batched = any(value is not None and unwrapped(value) is None for value in values)
    if is_batched:
        replica_set.note(key, "stored inside vmap, and has no value outside it, so the write is dropped", "stock")
    return is_batched
