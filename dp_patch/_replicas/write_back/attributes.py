"""From the replicas to the source: plain attributes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._common.arguments import map_arguments
from dp_patch._common.values import MISSING, Path, has_axis, identical, is_atomic, is_mutable, is_tensor, refill
from dp_patch._common.walk import TooLarge, tensors_in, visit, warn_too_large
from dp_patch._replicas.layout import attributes_of
from dp_patch._replicas.references import Tracer
from dp_patch._replicas.replica import Changes
from dp_patch._replicas.replica_set import ReplicaSet, SentValue
from dp_patch._replicas.state import module_data, rules
from dp_patch._replicas.state.compare import equal_constants
from dp_patch._replicas.state.hidden import is_bound_to_a_device, is_device_name
from dp_patch._replicas.state.inference import clone_inference_tensors
from dp_patch._replicas.state.merge import MergeContext, Merger, announce_guesses
from dp_patch._replicas.state.stored import StoredValue
from dp_patch._replicas.tables import Key
from dp_patch._replicas.tracker import BOOKKEEPING
from dp_patch._replicas.write_back import lost_writes
from dp_patch._replicas.write_back.buffers import BufferWrites
from dp_patch._replicas.write_back.translation import is_dropped_for_vmap, to_source
from dp_patch._sharded.tensor import whole_of


class AttributeWrites:
    """Plans what the source will show for each attribute that a replica wrote, or that has a rule.

    It comes after the plans for structure and buffers, since a module's bookkeeping moves with those.
    """

    def __init__(self, replica_set: ReplicaSet, changes: Sequence[Changes], buffers: BufferWrites) -> None:
        self._set = replica_set
        self._changes = changes
        self._restructured = {position for own in changes for _, position, _ in own.tables}
        self._buffers = buffers
        self._replicas = replica_set.active
        shared = replica_set.tracker.shared_ids() if len(self._replicas) == 1 else ()
        self._context = MergeContext(replica_set.batch, replica_set.devices, {}, shared)
        self._inference = torch.is_inference_mode_enabled()

    def plan(self) -> None:
        writers: dict[Key, set[int]] = {key: set() for key in self._set.attributes}
        for rank, own in enumerate(self._changes):
            for position, names in own.attributes.items():
                for name in names:
                    writers.setdefault((position, name), set()).add(rank)
        # With gradients whatever the call's mode: what an earlier call has stored may be merged anew.
        with _torch.outside_inference_mode(grad=True):
            for key, ranks in writers.items():
                if key[1] not in BOOKKEEPING and self._set.sources[key[0]] is not None:
                    self._plan_one(key, ranks)

    def _plan_one(self, key: Key, writers: set[int]) -> None:
        """``writers`` are the replicas that have assigned or deleted it."""
        replica_set = self._set
        position, name = key
        sent = replica_set.attributes.get(key)
        rule = sent.rule if sent else replica_set.rule(key)
        if rule.shared:
            if writers:
                replica_set.note(key, "writes are dropped", "stock")
            return
        if sent and not (writers or rule.reduce or sent.becomes_own or sent.stored):
            lost_writes.check_copies(replica_set, key, sent)
            return

        values = []
        for rank, replica in enumerate(self._replicas):
            presets = {} if rank in writers else replica_set.presets[rank]
            values.append(presets.get(key, dict.get(replica.dicts[position], name, MISSING)))
        if any(name in self._replicas[0].tables[kind][position] for kind in _torch.REGISTRIES):
            self._plan_registered(key, values[0])
            return
        parts = [to_source(replica_set, replica, own, key) for replica, own in zip(self._replicas, values, strict=True)]
        refers = not identical(parts, values)
        if refers and is_dropped_for_vmap(replica_set, key, values):
            return

        before = replica_set.snapshot.value_of(key)
        current = attributes_of(replica_set.sources[position]).get(name, MISSING)
        is_as_sent = self._is_same(key, current, before)
        if rule.reduce:
            old = sent.source if sent else before
            self._plan_reduced(key, rule, old, parts, old if is_as_sent else current, in_place=0 not in writers)
        elif is_as_sent:
            self._plan_auto(key, rule, before, StoredValue(parts, replica_set.devices, refers), bool(writers))
        else:
            replica_set.note(key, "changed on the source during the call, which wins")

    def _is_same(self, key: Key, current: Any, before: Any) -> bool:
        """Whether the source still has the value with which the call began."""
        if current is before:
            return True
        if key[0] in self._set.module_layout.scripted:  # TorchScript boxes its numbers anew each time
            return equal_constants([current, before])
        # Another thread's `release` may have made it plain meanwhile.
        stored = self._set.snapshot.stored.get(key)
        return stored.is_behind(current) if stored else current is whole_of(before)

    def _plan_registered(self, key: Key, value: Any) -> None:
        """The name is that of a child, a parameter or a buffer on device 0."""
        position, name = key
        if value is MISSING or value is self._replicas[0].parameter_tables[position].get(name, MISSING):
            self._set.plan(self._store, key, MISSING)
        elif value is None:
            self._set.plan(setattr, self._set.sources[position], name, None)
        else:
            self._set.note(key, "a tensor assigned over a parameter lasts for that call only", "stock")

    def _plan_reduced(
        self, key: Key, rule: rules.Rule, old: Any, parts: list[Any], current: Any, in_place: bool
    ) -> None:
        replica_set = self._set
        weights = replica_set.batch.weights
        if current is not old:
            if rule is not rules.RULES["sum"]:
                return
            # A sum loses nothing by taking in what another thread has added meanwhile.
            parts = [current, *parts]
            weights = (0, *weights)
            in_place = False
        value = rules.reduce(rule, replica_set.site(key), old, parts, weights, replica_set.devices[0])
        replica_set.note(key, "declared")
        # Replicas that run again are handed the result.
        replica_set.attributes.setdefault(key, SentValue(rule, old, []))
        replica_set.plan(self._store_reduced, key, old if in_place else MISSING, clone_inference_tensors(value))

    def _store_reduced(self, key: Key, old: Any, value: Any) -> None:
        """Where the replicas edited the old object in place, the source's is edited in place too."""
        if refill(old, value):
            value = old
        elif _can_overwrite(old, value):
            old.data.copy_(value.detach())
            value = old
        self._store(key, value)

    def _plan_auto(self, key: Key, rule: rules.Rule, before: Any, stored: StoredValue, rebound: bool) -> None:
        """Either the source takes one value for all devices, or the replicas keep theirs and it shows them merged."""
        replica_set = self._set
        sent = replica_set.attributes.get(key)
        is_fresh = True
        if sent and sent.stored and not rebound:  # they went on from their own values
            is_fresh = False
            if not (sent.becomes_own or sent.were_own_values_edited()):
                stored.parts += sent.stored.parts[len(stored.parts) :]  # those who sat out have missed nothing
        if self._inference:  # what is cached now must be fit for training
            clone_inference_tensors(stored.parts, only_newest=True)
        first = stored.parts[0]
        # What a lone replica has made of its device's name is not for the others.
        is_constant = equal_constants(stored.parts) and not (len(stored.parts) == 1 and is_device_name(first))
        if is_constant or (is_fresh and self._holds_adopted(key, first)):
            replica_set.note(key, "deleted" if first is MISSING else "one value for all devices")
            replica_set.plan(self._store, key, first)
        elif is_fresh and any(map(self._is_view_of_a_weight, tensors_in(first).values())):
            replica_set.note(key, "one value for all devices")
            replica_set.plan(self._store_views, key, MISSING if rebound else before, first)
        else:
            self._plan_merged(key, rule, before, stored, rebound)

    def _holds_adopted(self, key: Key, value: Any) -> bool:
        """It is tied to new members of the model, which are device 0's."""
        adopted = self._set.adopted
        return bool(adopted) and self._set.tracker.leads_to_model(Tracer(lambda node: id(node) in adopted), value, key)

    def _is_view_of_a_weight(self, tensor: Tensor) -> bool:
        if (tensor.grad_fn is not None and not _torch.is_view(tensor)) or self._set.snapshot.is_member(tensor):
            return False
        weight = self._weights.get(_torch.storage_key(tensor))
        # Two kinds of view are per-sample after all: a learned initial state that was expanded
        # to the length of the shard, and the shard of a weight that was passed as an argument.
        if weight is None or 0 in tensor.stride():
            return False
        dim = self._set.batch.dim
        if tensor.ndim != weight.ndim or not has_axis(tensor, dim):
            return True
        sizes = self._set.batch.split_of(weight.shape[dim]) or ()
        return len(sizes) < 2 or tensor.shape[dim] != sizes[0]

    @functools.cached_property
    def _weights(self) -> dict[int | None, Tensor]:
        """By their memory."""
        weights = self._set.snapshot.tensors
        return {key: weight for key, weight in zip(_torch.storage_keys(weights), weights, strict=True) if key}

    def _store_views(self, key: Key, old: Any, value: Any) -> None:
        """The other devices' views would go stale with their weights. So each call gives them copies of device 0's."""
        has_container = any(map(is_mutable, visit(value, tuples_only=True).values()))
        stored = StoredValue([], self._set.devices, refers=True) if has_container else None
        self._store(key, old if refill(old, value) else value, stored)

    def _plan_merged(self, key: Key, rule: rules.Rule, before: Any, stored: StoredValue, rebound: bool) -> None:
        replica_set = self._set
        batch = replica_set.batch
        site = replica_set.site(key)
        earlier = replica_set.snapshot.stored.get(key)
        if earlier:
            stored.merges = earlier.merges + 1
            stored.unset_as = earlier.unset_as
            stored.devices = [*stored.devices[: batch.replicas], *earlier.devices[batch.replicas :]]
        elif before is None or before is MISSING:
            stored.unset_as = before

        def judge(path: Path, tensors: Sequence[Tensor]) -> int | None:
            axes = module_data.axes_of(replica_set.sources[key[0]], key[1])
            if path in (known := replica_set.known_axes.get(key, {})):
                return axes.note_known(path, known[path])
            if not earlier and not stored.recent:
                axes.note_users_value(before)
            return axes.judge(path, tensors[: batch.replicas], batch, rule, site)

        # What the replicas went on from. Those that run again were sent nothing, and have the values of their last run.
        sent = replica_set.attributes.get(key)
        went_on = sent.stored if sent and sent.source is not None else earlier
        known = {}
        if sent and sent.tensors:
            known = sent.tensors
        elif went_on:
            known = went_on.tensors
        merger = Merger(stored, known, went_on, self._context, judge)
        try:
            shown = merger.merge(stored.parts, MISSING if rebound else before)
            replica_set.steps += merger.steps
        except TooLarge:
            warn_too_large(site, "it shows device 0's value")
            shown = stored.parts[0]
            stored.forget_merge()

        if rebound and not rule.declared and self._must_follow_first(key, stored):
            replica_set.note(key, "its module's buffers or members changed in the same call", "first")
            is_length = type(stored.parts[0]) is int  # one that goes with device 0's table is as it should be
            merger.firsts = [] if is_length else merger.firsts + merger.means
            merger.means = []
            stored = StoredValue(stored.parts[:1], stored.devices, stored.refers, stored.merges)
            shown = Merger(stored, {}, None, self._context._replace(shown={}), lambda *_: None).merge(stored.parts)
        else:
            replica_set.note(key, stored.describe())
        if not rule.declared:
            announce_guesses(site, merger, stored, rebound)
        if rule.private and not rebound and (origin := replica_set.snapshot.origin_of(key)) is not shown:
            stored.origin = origin
        replica_set.plan(self._store, key, shown, stored)

    def _must_follow_first(self, key: Key, stored: StoredValue) -> bool:
        """Whether this is bookkeeping that moves with its module's buffers, which are device 0's."""
        if any(entry.axis is not None or not entry.parts[0].is_leaf for entry in stored.recent):
            return False
        # Hooks come and go without bearing on the tensors that their module stores.
        thorough = not stored.tensors
        changed = (thorough and key[0] in self._restructured) or self._buffers.were_edited(key[0], thorough)
        return changed and not is_bound_to_a_device(stored.parts[0])

    def _store(self, key: Key, value: Any, stored: StoredValue | None = None) -> None:
        position, name = key
        state = self._set.snapshot
        source = self._set.sources[position]
        if position in self._set.module_layout.scripted:
            value = map_arguments(whole_of, value)
            setattr(source, name, value)
        else:
            if value is MISSING:
                vars(source).pop(name, None)
            else:
                vars(source)[name] = value
            had_stored = state.stored.pop(key, None)
            if stored:
                stored.note_shown(value)
                state.stored[key] = stored
            if stored or had_stored or not is_atomic(value):
                module_data.note_write(source, name, stored)
        # For replicas that run again, and so that held ones do not keep the old value alive.
        state.attributes[position] = state.attributes[position] | {name: value}


def _can_overwrite(old: Any, new: Any) -> bool:
    if not (is_tensor(old) and is_tensor(new)) or (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    return old.is_leaf and (old.requires_grad or not new.requires_grad) and not old.is_inference()
