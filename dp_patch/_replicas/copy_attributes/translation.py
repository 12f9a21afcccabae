"""From the source to the replicas: references to the model, in attributes, hooks and attributes of tensors."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import compress, count
from typing import Any

from torch import Tensor

from dp_patch._common.values import TooLarge, compound_mask, is_atomic, is_mutable, warn_too_large
from dp_patch._replicas import references
from dp_patch._replicas.replica import Tree
from dp_patch._replicas.replica_set import Context, Given
from dp_patch._replicas.state.edits import Stamp
from dp_patch._replicas.state.rules import AUTO
from dp_patch._replicas.tables import all_values
from dp_patch._replicas.tracker import Key, Slot


class Translation:
    """Makes values point at each replica's own modules and tensors."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._anchors: list[dict[int, Any]] = [{} for _ in context.trees]
        self.tracer = context.snapshot.tracer(context.snapshot.survey.dead_ends)

    def anchor(self, container: object, key: Key) -> None:
        """Let references to the source's ``container`` lead to the copy that each replica has under ``key``."""
        for anchors, tree in zip(self._anchors, self._context.trees, strict=True):
            anchors[id(container)] = dict.get(tree.spaces[key[0]], key[1])

    def translate(self, values: Sequence[Any], slot: Slot | None, key: Key) -> tuple[list[Any], list[Any]]:
        """Each replica's value with its references translated, and the mutable objects that were newly copied.

        Args:
            values: one for each replica.
            slot: what the survey knows about them. None if they are the replicas' own.
            key: where they belong.
        """
        context = self._context
        translated, copies = [], []
        tracer = self.tracer if slot else context.snapshot.tracer()
        for tree, anchors, value in zip(context.trees, self._anchors, values, strict=True):
            tree.translator = tree.translator or references.Translator(_counterparts(context, tree, anchors))
            try:
                tracer.trace(value, may_be_helper=slot is None)
            except TooLarge:
                warn_too_large(context.site(key), "references in it are not translated")
                return list(values), []
            earlier = len(tree.translator.writable)
            translated.append(tree.translator.translate(value, tracer))
            copies += tree.translator.writable[earlier:]
        return translated, copies

    def translate_hooks(self, hooks: Sequence[tuple[int, int, Any]]) -> None:
        context, slot = self._context, Slot(data=False, refers=True)
        for place, hook_id, hook in hooks:
            key = place % len(context.sources), "forward hook"
            translated, copies = self.translate([hook] * len(context.trees), slot, key)
            for tree, own in zip(context.trees, translated, strict=True):
                if hook_id in tree.hook_tables[place]:
                    tree.hook_tables[place][hook_id] = own
            if copies or not context.is_noted(key):
                given = context.attributes.setdefault(key, Given(AUTO, hook, [], refers=True))
                given.copies += [Stamp(copy, deep=False) for copy in copies]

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
            deque(map(dict.update, map(vars, map(row.__getitem__, places)), attributes), maxlen=0)
        for place, own in zip(places, attributes, strict=True) if any(compound_mask(all_values(attributes))) else ():
            for name, value in list(own.items()):
                if not is_atomic(value) and not is_mutable(value):
                    for row, carried in zip(rows, self._carry(value, name, move), strict=True):
                        vars(row[place])[name] = carried

    def _carry(self, value: Any, name: str, move: Callable[[Any], list[Any]]) -> list[Any]:
        try:
            return self.translate(move(value), Slot(data=True, refers=True), (0, name))[0]
        except TooLarge:
            return [value] * len(self._context.trees)


def _counterparts(context: Context, tree: Tree, anchors: dict[int, Any]) -> Callable[[object], Any]:
    """Finds a replica's stand-in for a member of the source. It must not refer to the tree, which will own it."""
    snapshot, aliased = context.snapshot, context.aliased
    lookups = (
        (snapshot.survey.outline.index, tree.modules),
        (snapshot.parameter_layout.place_of, tree.parameters),
        (snapshot.buffer_layout.place_of, tree.buffers),
    )

    def counterpart(member: object) -> Any:
        for places, members in lookups:
            if id(member) in places:
                aliased.add(id(member))
                return members[places[id(member)]]
        return anchors.get(id(member), member)

    return counterpart
