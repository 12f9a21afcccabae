"""From the source to the replicas: references to the model, in attributes, hooks and attributes of tensors."""

from collections.abc import Callable, Sequence
from itertools import compress, count
from typing import Any

from torch import Tensor

from dp_patch._common.values import compound_mask, is_atomic, is_mutable
from dp_patch._common.walk import TooLarge, warn_too_large
from dp_patch._replicas import references
from dp_patch._replicas.copy_attributes.filing import Exchange, translate_hook
from dp_patch._replicas.replica import Replica
from dp_patch._replicas.replica_set import ReplicaSet, SentValue
from dp_patch._replicas.state.edits import EditDetector
from dp_patch._replicas.state.rules import AUTO
from dp_patch._replicas.tables import all_values
from dp_patch._replicas.tracker import Key, Needs


class Translation:
    """Makes values point at each replica's own modules and tensors."""

    def __init__(self, replica_set: ReplicaSet) -> None:
        self._replica_set = replica_set
        self._private_containers: list[dict[int, Any]] = [{} for _ in replica_set.replicas]
        self.tracer = replica_set.snapshot.tracer(replica_set.snapshot.tracker.dead_ends, skips_searched=True)

    def add_private_container(self, container: object, key: Key) -> None:
        """Let references to the source's ``container`` lead to the copy that each replica has under ``key``."""
        for private_containers, replica in zip(self._private_containers, self._replica_set.replicas, strict=True):
            private_containers[id(container)] = dict.get(replica.dicts[key[0]], key[1])

    def translate(
        self, values: Sequence[Any], needs: Needs | None, key: Key, *, is_hook: bool = False
    ) -> tuple[list[Any], list[Any]]:
        """Each replica's value with its references translated, and the mutable objects that were newly copied.

        Args:
            values: one for each replica.
            needs: what the tracker knows about them. None if they are the replicas' own.
            key: where they belong.
            is_hook: they are a forward hook.
        """
        replica_set = self._replica_set
        translated, copies = [], []
        tracer = self.tracer if needs else replica_set.snapshot.tracer()
        for replica, private_containers, value in zip(
            replica_set.replicas, self._private_containers, values, strict=True
        ):
            replica.translator = replica.translator or references.Translator(
                _counterparts(replica_set, replica, private_containers)
            )
            try:
                tracer.trace(value, may_be_helper=needs is None)
            except TooLarge:
                warn_too_large(replica_set.site(key), "references in it are not translated")
                return list(values), []
            earlier = len(replica.translator.writable)
            if is_hook:
                to_source = Exchange(replica.index, replica_set.module_layout.module_at)
                to_replica = Exchange(replica_set.module_layout.index, replica.modules.__getitem__)
                translated.append(translate_hook(value, tracer, replica.translator, to_source, to_replica))
            else:
                translated.append(replica.translator.translate(value, tracer))
            copies += replica.translator.writable[earlier:]
        return translated, copies

    def translate_hooks(self, hooks: Sequence[tuple[int, int, Any]]) -> None:
        replica_set, needs = self._replica_set, Needs(data=False, refers=True)
        for place, hook_id, hook in hooks:
            key = place % len(replica_set.sources), "forward hook"
            translated, copies = self.translate([hook] * len(replica_set.replicas), needs, key, is_hook=True)
            for replica, own in zip(replica_set.replicas, translated, strict=True):
                if hook_id in replica.hook_tables[place]:
                    replica.hook_tables[place][hook_id] = own
            if copies or not replica_set.is_noted(key):
                sent = replica_set.attributes.setdefault(key, SentValue(AUTO, hook, [], refers=True))
                sent.copies += [EditDetector(copy, deep=False) for copy in copies]

    def copy_tensor_attributes(
        self, sources: Sequence[Tensor], rows: Sequence[Sequence[Tensor]], move: Callable[[Any], list[Any]]
    ) -> None:
        """Give the copies in ``rows`` the attributes of ``sources``. Mutable objects among those stay shared."""
        attributes = list(map(vars, sources))
        places = list(compress(count(), attributes))
        if not places:
            return
        attributes = list(map(attributes.__getitem__, places))
        for row in rows:
            for place, own in zip(places, attributes, strict=True):
                vars(row[place]).update(own)
        for place, own in zip(places, attributes, strict=True) if any(compound_mask(all_values(attributes))) else ():
            for name, value in list(own.items()):
                if not is_atomic(value) and not is_mutable(value):
                    for row, carried in zip(rows, self._carry(value, name, move), strict=True):
                        vars(row[place])[name] = carried

    def _carry(self, value: Any, name: str, move: Callable[[Any], list[Any]]) -> list[Any]:
        try:
            return self.translate(move(value), Needs(data=True, refers=True), (0, name))[0]
        except TooLarge:
            return [value] * len(self._replica_set.replicas)


def _counterparts(
    replica_set: ReplicaSet, replica: Replica, private_containers: dict[int, Any]
) -> Callable[[object], Any]:
    """Finds a replica's stand-in for a member of the source. It must not refer to the replica, which will own it."""
    snapshot, aliased = replica_set.snapshot, replica_set.aliased
    lookups = (
        (snapshot.tracker.module_layout.index, replica.modules),
        (snapshot.parameter_layout.place_of, replica.parameters),
        (snapshot.buffer_layout.place_of, replica.buffers),
    )

    def counterpart(member: object) -> Any:
        for places, members in lookups:
            if id(member) in places:
                aliased.add(id(member))
                return members[places[id(member)]]
        return private_containers.get(id(member), member)

    return counterpart
