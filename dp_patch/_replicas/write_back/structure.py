"""From device 0 to the source: children, parameters and hooks that it registered, and attributes on tensors."""

from collections.abc import Sequence
from itertools import compress, count
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from dp_patch import _torch
from dp_patch._common.values import MISSING, is_tensor
from dp_patch._common.warnings import warn_once
from dp_patch._replicas import parameter
from dp_patch._replicas.replica import Changes
from dp_patch._replicas.replica_set import ReplicaSet
from dp_patch._replicas.state.inference import clone_inference_tensors
from dp_patch._replicas.tables import Key, Table, differing_names
from dp_patch._replicas.tracker import BOOKKEEPING, REGISTRIES, TABLES
from dp_patch._replicas.translation import original_of, to_source

_NOUNS = {_torch.CHILDREN: "child", _torch.PARAMETERS: "parameter"}


class StructureWrites:
    """Plans the changes to the source's structure.

    Attributes:
        adopted: the ids of the new modules and parameters.
        rehooked: the source's handles for adopted gradient hooks, by the ids of device 0's.
        restructured: the modules whose tables any replica has changed.
    """

    def __init__(self, replica_set: ReplicaSet, changes: Sequence[Changes]) -> None:
        self._set = replica_set
        self._replica = replica_set.replicas[0]
        self._tables = changes[0].tables
        self.adopted: set[int] = set()
        self.rehooked: dict[int, RemovableHandle] = {}
        self.restructured = {position for own in changes for kind, position, _ in own.tables if kind != _torch.BUFFERS}

    def plan(self) -> None:
        replica_set = self._set
        layout = replica_set.module_layout
        for place, before in replica_set.tensor_attributes.changes():
            self._plan_tensor_attributes(place, before)
        for place in compress(count(), map(_torch.gradient_hooks_of, self._replica.parameters)):
            self._plan_gradient_hooks(place)
        for position in layout.rebuilt:
            self._plan_moved_weights(position)
        for kind, position, before in self._tables:
            if kind != _torch.BUFFERS and replica_set.sources[position] is not None:
                self._plan_table(kind, position, before)
        for position, module in enumerate(self._replica.modules):
            if type(module) is not layout.kinds[position] and position not in layout.rebuilt:  # by a parametrization
                replica_set.plan(object.__setattr__, replica_set.sources[position], "__class__", type(module))

    def _plan_table(self, kind: str, position: int, before: Table) -> None:
        replica_set = self._set
        attributes = vars(replica_set.sources[position])
        table = attributes[kind]
        now = self._replica.tables[kind][position]
        for name in differing_names(now, before):
            key = position, name if kind in REGISTRIES else kind.strip("_").replace("_", " ")
            if replica_set.rule(key).shared or not self._is_as_sent(table, before, name):
                continue
            if name not in now:
                replica_set.plan(table.pop, name, None)
                continue
            value = self._take_over(now[name], key)
            if kind in REGISTRIES or kind in _torch.FORWARD_HOOKS:
                replica_set.note(key, "adopt", f"a {_NOUNS.get(kind, 'hook')} that device 0 registered")
            is_registered = kind not in REGISTRIES or self._fits(value, key)
            replica_set.plan((table if is_registered else attributes).__setitem__, name, value)
        replica_set.plan(_reorder, table, list(now))

    def _is_as_sent(self, table: Table, before: Table, name: Any) -> bool:
        """Whether the source's entry is still what the replica was given. Otherwise the source's change wins."""
        return table.get(name, MISSING) is original_of(self._set, self._replica, before.get(name, MISSING))

    def _fits(self, member: Any, key: Key) -> bool:
        """Whether a new member can be replicated from now on."""
        replica_set = self._set
        tensors = _torch.weights_of(member) if isinstance(member, nn.Module) else filter(is_tensor, [member])
        new = [tensor for tensor in tensors if not replica_set.snapshot.is_member(tensor)]
        if any(tensor.device != replica_set.devices[0] for tensor in new):
            problem = "was created in a forward with tensors off device 0, so it is kept as a shared plain attribute"
            warn_once(replica_set.site(key), problem, "Create it on the input's device.")
            return False
        if replica_set.batch.replicas > 1 and any(tensor.requires_grad and tensor.is_leaf for tensor in new):
            problem = "was created in a forward, so in that call each device used its own weights. Device 0's are kept"
            warn_once(replica_set.site(key), problem, "To avoid that, call the module once before wrapping it.")
        return True

    def _take_over(self, value: Any, key: Key) -> Any:
        """``value``, made fit to live on the source. New modules are edited in place."""
        if (member := self._set.source_of(self._replica, value)) is not value:
            return member
        if not isinstance(value, nn.Module):
            value = self._for_source(value, key)
            if is_tensor(value):
                self.adopted.add(id(value))
        elif id(value) not in self.adopted and not self._set.snapshot.is_member(value):
            self.adopted.add(id(value))
            attributes = vars(value)
            # A deep copy of a replica has these.
            for mark in (_torch.IS_REPLICA, _torch.FORMER_PARAMETERS, *attributes.get(_torch.PARAMETERS, {}).keys()):
                attributes.pop(mark, None)
            for name, own in attributes.items():
                if name in TABLES and isinstance(own, dict):
                    own.update({entry: self._take_over(item, key) for entry, item in own.items()})
                elif name not in BOOKKEEPING:
                    attributes[name] = self._for_source(own, key)
        return value

    def _for_source(self, value: Any, key: Key) -> Any:
        return clone_inference_tensors(to_source(self._set, self._replica, value, key))

    def _plan_moved_weights(self, position: int) -> None:
        """An RNN moves its replica's weights into one block for cuDNN. Edits there would miss the source."""
        for own in self._replica.tables[_torch.PARAMETERS][position].values():
            source = self._set.source_of(self._replica, own)
            is_alike = source is not own and (own.shape, own.dtype) == (source.shape, source.dtype)
            if is_alike and _torch.storage_key(own) != _torch.storage_key(source):
                self._set.plan(source.data.copy_, own.data)

    def _plan_gradient_hooks(self, place: int) -> None:
        """On the source they see the whole gradient, this call's too, so no replica may apply them as well."""
        replica_set = self._set
        source = replica_set.snapshot.parameters[place]
        key = replica_set.snapshot.parameter_layout.first_keys[place]
        if replica_set.rule(key).shared or not source.requires_grad:
            return
        replica_set.note(key, "adopt", "a gradient hook that device 0 registered")
        for number, hook in _torch.gradient_hooks_of(self._replica.parameters[place]).items():
            replica_set.plan(self._rehook, source, number, to_source(replica_set, self._replica, hook, key))
        for replica in replica_set.replicas:
            if hooks := _torch.gradient_hooks_of(replica.parameters[place]):
                replica_set.plan(hooks.clear)

    def _rehook(self, source: Tensor, number: int, hook: Any) -> None:
        self.rehooked[number] = source.register_hook(hook)

    def _plan_tensor_attributes(self, place: int, before: Table) -> None:
        """``place`` counts the parameters, and then the buffers."""
        replica_set = self._set
        state = replica_set.snapshot
        if place < len(state.parameters):
            copy = self._replica.parameters[place]
            source = state.parameters[place]
            key = state.parameter_layout.first_keys[place]
        else:
            place -= len(state.parameters)
            copy = self._replica.buffers[place]
            source = state.buffers[place]
            key = state.buffer_layout.first_keys[place]
        if replica_set.rule(key).shared:
            return
        now = vars(copy)
        for name in differing_names(now, before):
            if name == parameter.DATA_REPLACED:
                replica_set.plan(setattr, source, "data", clone_inference_tensors(copy.data))
            elif name == parameter.WANTS_GRAD and source.is_leaf:
                replica_set.plan(source.requires_grad_, now[name])
            elif name not in parameter.MARKS and self._is_as_sent(vars(source), before, name):
                reason = "an attribute of a tensor; the source takes device 0's"
                replica_set.note((key[0], f"{key[1]}.{name}"), "first", reason)
                if name in now:
                    replica_set.plan(vars(source).__setitem__, name, self._for_source(now[name], key))
                else:
                    replica_set.plan(vars(source).pop, name, None)


def _reorder(table: Table, names: list[Any]) -> None:
    if table.keys() == set(names) and list(table) != names:
        for name in names:
            table[name] = table.pop(name)
