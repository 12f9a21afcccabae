"""From a replica to the source: references to the model, and tensors that were stored inside a transform."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dp_patch import _torch
from dp_patch._common.values import is_atomic
from dp_patch._common.walk import TooLarge, warn_too_large
from dp_patch._replicas import references
from dp_patch._replicas.replica import Replica
from dp_patch._replicas.replica_set import ReplicaSet
from dp_patch._replicas.tracker import Key

STORED_IN_VMAP = "stored inside vmap, and has no value outside it, so the write is dropped"


class BackTranslator:
    """Makes what one replica wrote point at the source."""

    def __init__(self, replica_set: ReplicaSet, replica: Replica) -> None:
        self._replica_set, self._replica = replica_set, replica

    @functools.cached_property
    def _tensors(self) -> dict[int, Tensor]:
        snapshot, replica = self._replica_set.snapshot, self._replica
        return dict(
            zip(map(id, (*replica.parameters, *replica.buffers)), snapshot.parameters + snapshot.buffers, strict=True)
        )

    def is_member(self, value: object) -> bool:
        return id(value) in self._replica.index or id(value) in self._tensors

    def counterpart(self, member: object) -> Any:
        if id(member) in self._replica.index:
            return self._replica_set.sources[self._replica.index[id(member)]]
        return self._tensors[id(member)]

    def original(self, value: Any) -> Any:
        """The source's object for which the replica was given ``value``."""
        if self.is_member(value):
            return self.counterpart(value)
        made = self._replica.translator.made.values() if self._replica.translator else ()
        return next((original for original, copy in made if copy is value), value)

    def restore(self, value: Any, key: Key) -> Any:
        """``value`` as the source can hold it. A tensor that ``vmap`` has batched becomes None."""
        if type(value) is Tensor:
            if id(value) not in self._tensors and not _torch.has_outlived_transform(value):
                return value
        elif is_atomic(value):
            return value
        tracer = references.Tracer(self._must_be_replaced, searched=self._replica_set.snapshot.tracker.own_searched)
        try:
            if not tracer.trace(value, may_be_helper=True):
                return value
        except TooLarge:
            warn_too_large(self._replica_set.site(key), "references in it are not translated")
            return value
        self._replica.is_reusable &= self._replica.index.keys().isdisjoint(tracer.route)
        self._replica_set.aliased.update(
            id(self._tensors[member]) for member in tracer.route if member in self._tensors
        )
        return references.Translator(self._replacement).translate(value, tracer)

    def _must_be_replaced(self, value: object) -> bool:
        return self.is_member(value) or (type(value) is Tensor and _torch.has_outlived_transform(value))

    def _replacement(self, value: Any) -> Any:
        value = unwrapped(value)
        return self.counterpart(value) if self.is_member(value) else value


def unwrapped(value: Any) -> Any:
    """``value``, or if a transform has wrapped it, the tensor that it stands for. None if there is no such tensor."""
    return _torch.without_transforms(value) if type(value) is Tensor else value


def was_batched(values: Sequence[Any], results: Sequence[Any]) -> bool:
    """Whether unwrapping or restoring found one of the replicas' values to be a tensor that ``vmap`` has batched."""
    return any(result is None and type(value) is Tensor for value, result in zip(values, results, strict=True))
