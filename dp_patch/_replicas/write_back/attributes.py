"""From the replicas to the source: plain attributes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._common.values import MISSING, Path, identical, is_atomic, is_mutable, is_tensor, refill
from dp_patch._common.walk import TooLarge, map_tensors, visit, warn_too_large
from dp_patch._replicas import references
from dp_patch._replicas.layout import attributes_of
from dp_patch._replicas.replica import Changes
from dp_patch._replicas.replica_set import ReplicaSet, SentValue, Step
from dp_patch._replicas.state import advice, module_data, rules
from dp_patch._replicas.state.batch import Batch
from dp_patch._replicas.state.compare import equal_constants
from dp_patch._replicas.state.edits import NEWEST
from dp_patch._replicas.state.hidden import is_bound_to_a_device, is_device_name
from dp_patch._replicas.state.inference import clone_inference_tensors
from dp_patch._replicas.state.materialize import is_materialized_form
from dp_patch._replicas.state.merge import Call, Merger
from dp_patch._replicas.state.stored_value import StoredValue
from dp_patch._replicas.tracker import BOOKKEEPING, REGISTRIES, Key, Needs
from dp_patch._replicas.write_back import lost_writes
from dp_patch._replicas.write_back.buffers import BufferWrites
from dp_patch._replicas.write_back.structure import StructureWrites
from dp_patch._replicas.write_back.translation import STORED_IN_VMAP, BackTranslator, was_batched
from dp_patch._replicas.write_back.views import WeightViews
from dp_patch._sharded.tensor import whole_of


class AttributeWrites:
    """Plans what the source will show for each attribute that a replica wrote, or that has a rule.

    It comes after ``structure`` and ``buffers`` have made their plans, since a module's bookkeeping moves with those.
    """

    def __init__(
        self,
        replica_set: ReplicaSet,
        batch: Batch,
        translators: Sequence[BackTranslator],
        structure: StructureWrites,
        buffers: BufferWrites,
    ) -> None:
        self._replica_set, self._batch, self._translators = replica_set, batch, translators
        self._structure, self._buffers = structure, buffers
        self._replicas = replica_set.replicas[: batch.replicas]
        self._views = WeightViews(replica_set.snapshot, batch)
        self._call = Call(
            batch, replica_set.devices, {}, replica_set.snapshot.tracker.shared_ids() if batch.replicas == 1 else ()
        )
        self._inference = torch.is_inference_mode_enabled()

    def plan(self, changes: Sequence[Changes]) -> list[Step]:
        replica_set = self._replica_set
        writers: dict[Key, set[int]] = {}
        for rank, own in enumerate(changes):
            for position, names in own.attributes.items():
                for name in names:
                    writers.setdefault((position, name), set()).add(rank)
        steps = []
        # With gradients whatever the call's mode: what an earlier call has stored may be merged anew.
        with _torch.outside_inference_mode(grad=True):
            for key in {**replica_set.attributes, **writers}:
                if key[1] not in BOOKKEEPING and replica_set.sources[key[0]] is not None:
                    steps += self._plan_one(key, replica_set.attributes.get(key), writers.get(key, set()))
        return steps

    def _plan_one(self, key: Key, sent: SentValue | None, writers: set[int]) -> list[Step]:
        replica_set, (position, name) = self._replica_set, key
        rule = sent.rule if sent else replica_set.rule(key)
        if rule.shared:
            if writers:
                replica_set.note(key, rule.label, "writes are dropped")
            return []
        if sent and not (writers or rule.reduce or sent.becomes_own or sent.stored):
            lost_writes.review(replica_set, key, sent, len(self._replicas))
            return []

        source, before = replica_set.sources[position], replica_set.snapshot.attributes[position].get(name, MISSING)
        current = attributes_of(source).get(name, MISSING)
        values = [self._value_after(rank, key, rank in writers) for rank in range(len(self._replicas))]
        if any(name in self._replicas[0].tables[kind][position] for kind in REGISTRIES):
            return self._plan_registered(key, values[0])
        parts = [translator.restore(value, key) for translator, value in zip(self._translators, values, strict=True)]
        refers = not identical(parts, values)
        if refers and was_batched(values, parts):
            replica_set.note(key, "stock", STORED_IN_VMAP)
            return []
        old = sent.source if sent else before
        changed_meanwhile = not self._is_same(position, current, before)
        if rule.reduce:
            return self._plan_reduced(
                key, rule, old, parts, current if changed_meanwhile else old, in_place=0 not in writers
            )
        if changed_meanwhile:
            replica_set.note(key, rule.label, "changed on the source during the call, which wins")
            return []
        if sent and sent.stored and not (writers or sent.becomes_own or any(s.changed() for s in sent.own_detectors)):
            parts += sent.stored.parts[len(parts) :]  # those who sat out have missed nothing
        if self._inference:  # what is cached now must be fit for training
            parts = clone_inference_tensors(parts, 16 * NEWEST)
        # What a lone replica has made of its device's name is not for the others.
        is_constant = equal_constants(parts) and not (len(parts) == 1 and is_device_name(parts[0]))
        is_fresh = bool(writers) or not (sent and sent.stored)
        if is_constant or (is_fresh and self._holds_adopted(parts[0])):
            replica_set.note(key, rule.label, "deleted" if parts[0] is MISSING else "one value for all devices")
            return [functools.partial(self._store, key, parts[0])]
        if is_fresh and self._views.occur_in(parts[0]):
            replica_set.note(key, rule.label, "one value for all devices")
            return [functools.partial(self._store_views, key, MISSING if writers else before, parts[0])]
        return self._plan_merged(
            key, rule, sent, before, StoredValue(parts, replica_set.devices, refers), bool(writers)
        )

    def _is_same(self, position: int, current: Any, before: Any) -> bool:
        if current is before or is_materialized_form(current, before):  # by another thread's `release`
            return True
        return position in self._replica_set.module_layout.scripted and equal_constants(
            [current, before]
        )  # boxed anew each time

    def _value_after(self, rank: int, key: Key, written: bool) -> Any:
        presets = self._replica_set.presets[rank]
        if key in presets and not written:
            return presets[key]
        return dict.get(self._replicas[rank].dicts[key[0]], key[1], MISSING)

    def _plan_registered(self, key: Key, value: Any) -> list[Step]:
        """The name is that of a child, a parameter or a buffer on device 0."""
        replica_set, (position, name) = self._replica_set, key
        if value is MISSING or value is self._replicas[0].tables[_torch.PARAMETERS][position].get(name, MISSING):
            return [functools.partial(self._store, key, MISSING)]
        if value is None:
            return [functools.partial(setattr, replica_set.sources[position], name, None)]
        replica_set.note(key, "stock", "a tensor assigned over a parameter lasts for that call only")
        return []

    def _plan_reduced(
        self, key: Key, rule: rules.Rule, old: Any, parts: list[Any], current: Any, in_place: bool
    ) -> list[Step]:
        replica_set, weights = self._replica_set, self._batch.weights
        if current is not old:
            if rule is not rules.RULES["sum"]:
                return []
            # A sum loses nothing by taking in what another thread has added meanwhile.
            parts, weights, in_place = [current, *parts], (0, *weights), False
        value = clone_inference_tensors(
            rules.reduce(rule, replica_set.site(key), old, parts, weights, replica_set.devices[0])
        )
        replica_set.note(key, rule.label, "declared")
        # Replicas that run again are handed the result.
        replica_set.attributes.setdefault(key, SentValue(rule, old, [], Needs(data=True, refers=False)))
        return [functools.partial(self._store_reduced, key, old if in_place else MISSING, value)]

    def _store_reduced(self, key: Key, old: Any, value: Any) -> None:
        """Where the replicas edited the old object in place, the source's is edited in place too."""
        if refill(old, value):
            value = old
        elif _can_overwrite(old, value):
            old.data.copy_(value.detach())
            value = old
        self._store(key, value)

    def _holds_adopted(self, value: Any) -> bool:
        """It is tied to new members of the model, which are device 0's."""
        adopted = self._structure.adopted
        try:
            return bool(adopted) and references.Tracer(lambda node: id(node) in adopted).trace(value)
        except TooLarge:
            return False

    def _store_views(self, key: Key, old: Any, value: Any) -> None:
        """The other devices' views would go stale. So they get copies of device 0's for each call."""
        has_container = any(map(is_mutable, visit(value, tuples_only=True).values()))
        stored = StoredValue([], self._replica_set.devices, refers=True) if has_container else None
        self._store(key, old if refill(old, value) else value, stored)

    def _plan_merged(
        self, key: Key, rule: rules.Rule, sent: SentValue | None, before: Any, stored: StoredValue, rebound: bool
    ) -> list[Step]:
        replica_set, site, parts = self._replica_set, self._replica_set.site(key), stored.parts
        source, earlier = replica_set.sources[key[0]], replica_set.snapshot.stored.get(key)
        if earlier:
            stored.merges, stored.unset_as = earlier.merges + 1, earlier.unset_as
            stored.devices = [*stored.devices[: len(self._replicas)], *earlier.devices[len(self._replicas) :]]
        elif before is None or before is MISSING:
            stored.unset_as = before

        def judge(path: Path, tensors: Sequence[Tensor]) -> int | None:
            axes = module_data.axes_of(source, key[1])
            if path in (known := replica_set.known_axes.get(key, {})):
                return axes.note_known(path, known[path])
            if not earlier and not stored.recent:
                axes.note_users_value(before)
            return axes.judge(path, tensors[: self._batch.replicas], self._batch, rule, site)

        # Replicas that run again have the values of their last run.
        went_on = sent.stored if sent and sent.source is not None else earlier
        known = went_on.tensors if went_on and not (sent and sent.tensors) else sent.tensors if sent else {}
        merger = Merger(stored, known, went_on, self._call, judge)
        try:
            shown = merger.merge(parts, MISSING if rebound else before)
        except TooLarge:
            warn_too_large(site, "it shows device 0's value")
            shown, merger.steps, stored.tensors, stored.recent, stored.containers = parts[0], [], {}, [], {}
        if rebound and not rule.declared and self._must_follow_first(key, stored):
            replica_set.note(key, "first", "its module's buffers or members changed in the same call")
            # A length that goes with device 0's table is as it should be.
            is_length = type(parts[0]) is int
            merger.firsts, merger.means = [] if is_length else [*merger.firsts, *merger.means], []
            stored = StoredValue(parts[:1], stored.devices, stored.refers)
            stored.merges = earlier.merges + 1 if earlier else 1
            shown = Merger(stored, {}, None, self._call._replace(shown={}), lambda path, tensors: None).merge(
                stored.parts
            )
        else:
            replica_set.note(key, rule.label, _describe_merge(stored))
        if not rule.declared:
            advice.announce_leaves(site, stored.recent if rebound else ())
            advice.announce(site, merger.means, merger.firsts, stored.merges)
        if rule.private and not rebound and (origin := replica_set.snapshot.origin_of(key)) is not shown:
            stored.origin = origin
        return [*merger.steps, functools.partial(self._store, key, shown, stored)]

    def _must_follow_first(self, key: Key, stored: StoredValue) -> bool:
        """Whether this is bookkeeping that moves with its module's buffers, which are device 0's."""
        if any(entry.axis is not None or not entry.parts[0].is_leaf for entry in stored.recent):
            return False
        # Hooks come and go without bearing on the tensors that their module stores.
        thorough = not stored.tensors
        changed = (thorough and key[0] in self._structure.restructured) or self._buffers.were_edited(key[0], thorough)
        return changed and not is_bound_to_a_device(stored.parts[0])

    def _store(self, key: Key, value: Any, stored: StoredValue | None = None) -> None:
        (position, name), snapshot = key, self._replica_set.snapshot
        source: nn.Module = self._replica_set.sources[position]
        if position in self._replica_set.module_layout.scripted:
            setattr(source, name, value := map_tensors(value, whole_of))
        else:
            if value is MISSING:
                vars(source).pop(name, None)
            else:
                vars(source)[name] = value
            if stored:
                stored.note_shown(value)
                snapshot.stored[key] = stored
            if snapshot.stored.get(key) or not is_atomic(value):
                module_data.note_write(source, name, stored)
            if not stored:
                snapshot.stored.pop(key, None)
        # For replicas that run again, and so that held ones do not keep the old value alive.
        snapshot.attributes[position] = snapshot.attributes[position] | {name: value}


def _describe_merge(stored: StoredValue) -> str:
    if axes := sorted({entry.axis for entry in stored.recent if entry.axis is not None}):
        return f"concatenated along batch axis {', '.join(map(str, axes))} when read"
    if any(entry.is_mean for entry in stored.recent):
        return "a scalar on each device; their mean, weighted by shard size"
    return "each device keeps its own; no batch axis, so the source shows device 0's"


def _can_overwrite(old: Any, new: Any) -> bool:
    if not (is_tensor(old) and is_tensor(new)) or (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    return old.is_leaf and (old.requires_grad or not new.requires_grad) and not old.is_inference()
