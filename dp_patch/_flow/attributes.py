"""From the replicas to the source: plain attributes."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn

from dp_patch._flow import one_way
from dp_patch._flow.adoption import Adoption
from dp_patch._flow.buffers import BufferWrites
from dp_patch._flow.context import Context, Given, Restorer, Step
from dp_patch._flow.views import WeightViews
from dp_patch._replicas import references
from dp_patch._replicas.outline import attributes_of
from dp_patch._replicas.survey import BOOKKEEPING, REGISTRIES, Key, Slot
from dp_patch._replicas.tree import Changes
from dp_patch._state import descriptor, notes, rules
from dp_patch._state.batch import Batch
from dp_patch._state.columns import Column, Columns, put_to_sleep
from dp_patch._state.hidden import is_bound_to_a_device
from dp_patch._state.inference import thaw
from dp_patch._state.merge import equal_constants
from dp_patch._state.shards import Shards, judge_columns
from dp_patch._state.values import ATOMIC, MISSING, TooLarge, is_tensor, refill, tensors_in


class AttributeWrites:
    """Plans what the source will show for each attribute that a replica wrote, or that has a rule.

    It comes after ``structure`` and ``buffers`` have made their plans, since a module's bookkeeping moves with those.
    """

    def __init__(
        self,
        context: Context,
        batch: Batch,
        restorers: Sequence[Restorer],
        structure: Adoption,
        buffers: BufferWrites,
    ) -> None:
        self._context, self._batch, self._restorers = context, batch, restorers
        self._structure, self._buffers = structure, buffers
        self._trees = context.trees[: batch.replicas]
        self._views = WeightViews(context.snapshot, batch)

    def plan(self, changes: Sequence[Changes]) -> list[Step]:
        context = self._context
        writers: dict[Key, set[int]] = {}
        for rank, own in enumerate(changes):
            for position, names in own.attributes.items():
                for name in names:
                    writers.setdefault((position, name), set()).add(rank)
        steps = []
        for key in {**context.attributes, **writers}:
            if key[1] not in BOOKKEEPING and context.sources[key[0]] is not None:
                steps += self._plan_one(key, context.attributes.get(key), writers.get(key, set()))
        return steps

    def _plan_one(self, key: Key, given: Given | None, writers: set[int]) -> list[Step]:
        context, (position, name) = self._context, key
        rule = given.rule if given else context.rule(key)
        if rule.shared:
            if writers:
                context.note(key, rule.label, "writes are dropped")
            return []
        if given and not (writers or rule.reduce or given.becomes_own or any(s.changed() for s in given.own_stamps)):
            return self._plan_unwritten(key, given)

        source, before = context.sources[position], context.snapshot.attributes[position].get(name, MISSING)
        current = attributes_of(source).get(name, MISSING)
        values = [self._value_after(rank, key, rank in writers) for rank in range(len(self._trees))]
        if any(name in self._trees[0].tables[kind][position] for kind in REGISTRIES):
            return self._plan_registered(key, values[0])
        parts = [restorer.restore(value, key) for restorer, value in zip(self._restorers, values, strict=True)]
        old = given.source if given else before
        changed_meanwhile = not self._is_same(position, current, before)
        if rule.reduce:
            return self._plan_reduced(
                key, rule, old, parts, current if changed_meanwhile else old, in_place=0 not in writers
            )
        if changed_meanwhile:
            context.note(key, rule.label, "changed on the source during the call, which wins")
            return []
        if equal_constants(parts) or self._only_device_0_will_do(parts[0]):
            context.note(key, rule.label, "deleted" if parts[0] is MISSING else "one value for all devices")
            return [functools.partial(self._store_whole, key, parts[0])]
        refers = any(part is not value for part, value in zip(parts, values, strict=True))
        return self._plan_shards(key, rule, before, parts, refers, rebound=bool(writers))

    def _is_same(self, position: int, current: Any, before: Any) -> bool:
        if current is before or (type(before) is Shards and current is before.settled_as):
            return True
        return position in self._context.outline.scripted and equal_constants([current, before])  # boxed anew each time

    def _value_after(self, rank: int, key: Key, written: bool) -> Any:
        presets = self._context.presets[rank]
        if key in presets and not written:
            return presets[key]
        return dict.get(self._trees[rank].spaces[key[0]], key[1], MISSING)

    def _plan_unwritten(self, key: Key, given: Given) -> list[Step]:
        stored = self._context.snapshot.attributes[key[0]].get(key[1])
        if type(stored) is Shards and not stored.is_whole:
            return [functools.partial(stored.note_call, self._batch)]
        one_way.review(self._context, key, given, len(self._trees))
        return []

    def _plan_registered(self, key: Key, value: Any) -> list[Step]:
        """The name is that of a child, a parameter or a buffer on device 0."""
        context, (position, name) = self._context, key
        if value is MISSING:
            return [functools.partial(self._store, key, MISSING)]
        if value is None:
            return [functools.partial(setattr, context.sources[position], name, None)]
        context.note(key, "stock", "a tensor assigned over a parameter lasts for that call only")
        return []

    def _plan_reduced(
        self, key: Key, rule: rules.Rule, old: Any, parts: list[Any], current: Any, in_place: bool
    ) -> list[Step]:
        context, weights = self._context, self._batch.weights
        if current is not old:
            if rule is not rules.RULES["sum"]:
                return []
            current = current.merged() if type(current) is Shards else current
            # A sum loses nothing by taking in what another thread has added meanwhile.
            parts, weights, in_place = [current, *parts], (0, *weights), False
        value = thaw(rules.reduce(rule, context.site(key), old, parts, weights, context.devices[0]))
        context.note(key, rule.label, "declared")
        # Replicas that run again are handed the result.
        context.attributes.setdefault(key, Given(rule, old, [], Slot(data=True, refers=False)))
        return [functools.partial(self._store_reduced, key, old if in_place else MISSING, value)]

    def _store_reduced(self, key: Key, old: Any, value: Any) -> None:
        """Where the replicas edited the old object in place, the source's is edited in place too."""
        if refill(old, value):
            value = old
        elif _can_overwrite(old, value):
            old.data.copy_(value.detach())
            value = old
        self._store_whole(key, value)

    def _only_device_0_will_do(self, value: Any) -> bool:
        """It is tied to members of the model, from which the other devices' values would drift apart."""
        try:
            if self._structure.adopted and references.trace(value, lambda node: id(node) in self._structure.adopted):
                return True
        except TooLarge:
            return False
        return self._views.occur_in(value)

    def _plan_shards(
        self, key: Key, rule: rules.Rule, before: Any, parts: list[Any], refers: bool, rebound: bool
    ) -> list[Step]:
        context, source = self._context, self._context.sources[key[0]]
        before = before.merged() if type(before) is Shards and before.is_whole else before
        earlier = before if type(before) is Shards else None
        columns = self._find_columns(key, rule, parts, before)
        batched = any(column.axis is not None for column in columns.values())
        follow_first = (
            rebound
            and not (rule.declared or batched)
            and self._members_changed(key[0], thorough=not columns)
            and not is_bound_to_a_device(parts[0])
        )
        if follow_first:
            context.note(key, "first", "its module's buffers or members changed in the same call")
        else:
            context.note(key, rule.label, _describe_merge(columns, parts[0]))

        def store() -> None:
            shards = (
                earlier
                if earlier and not rebound
                else Shards(source, context.site(key), MISSING if rebound else before)
            )
            if earlier:
                put_to_sleep(earlier.columns, earlier.parts, len(parts))
            shards.replace_parts(parts, context.devices, columns)
            shards.refers, shards.follow_first, shards.rule = refers, follow_first, rule
            if earlier or before is None or before is MISSING:
                shards.unset_as = earlier.unset_as if earlier else before
            shards.note_call(self._batch)
            self._store(key, shards if self._can_be_lazy(key) else shards.read())

        return [store]

    def _members_changed(self, position: int, thorough: bool) -> bool:
        # Hooks come and go without bearing on the tensors that their module stores.
        return (thorough and position in self._structure.restructured) or self._buffers.were_edited(position, thorough)

    def _find_columns(self, key: Key, rule: rules.Rule, parts: list[Any], before: Any) -> Columns:
        context, source = self._context, self._context.sources[key[0]]
        given = context.attributes.get(key)
        known = [Column(weakref.ref(tensor), None, self._batch) for tensor in given.whole] if given else []
        if type(before) is not Shards:
            if tensors_in(parts[0]):
                notes.axes_of(source, key[1]).note_users_value(before)
        elif given is None or given.source is before or given.source is None:  # the replicas went on from their parts
            known += before.columns.values()
        return judge_columns(source, context.site(key), rule, parts, self._batch, known)

    def _store_whole(self, key: Key, value: Any) -> None:
        source = self._context.sources[key[0]]
        has_graph = type(value) not in ATOMIC and any(tensor.grad_fn for tensor in tensors_in(value).values())
        if has_graph and self._can_be_lazy(key):
            shards = Shards(source, self._context.site(key))
            shards.parts, shards.is_whole = [value], True
            value = shards
        self._store(key, value)

    def _can_be_lazy(self, key: Key) -> bool:
        context = self._context
        return key[0] not in context.outline.scripted and descriptor.install(type(context.sources[key[0]]), key[1])

    def _store(self, key: Key, value: Any) -> None:
        (position, name), snapshot = key, self._context.snapshot
        source: nn.Module = self._context.sources[position]
        if position in self._context.outline.scripted:
            setattr(source, name, value)
        elif value is MISSING:
            vars(source).pop(name, None)
        else:
            vars(source)[name] = value
        # For replicas that run again, and so that held ones do not keep the old value alive.
        snapshot.attributes[position] = snapshot.attributes[position] | {name: value}


def _describe_merge(columns: Columns, first: Any) -> str:
    if axes := sorted({column.axis for column in columns.values() if column.axis is not None}):
        return f"concatenated along batch axis {', '.join(map(str, axes))} when read"
    if any(tensor.ndim == 0 and tensor.is_floating_point() for tensor in tensors_in(first).values()):
        return "a scalar on each device; their mean, weighted by shard size, when read"
    return "each device keeps its own; no batch axis, so the source shows device 0's"


def _can_overwrite(old: Any, new: Any) -> bool:
    if not (is_tensor(old) and is_tensor(new)) or (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    return old.is_leaf and (old.requires_grad or not new.requires_grad) and not old.is_inference()
