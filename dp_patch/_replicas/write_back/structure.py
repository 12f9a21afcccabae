"""From device 0 to the source: children, parameters and hooks that it registered, and attributes on tensors."""

import functools
from collections.abc import Iterator, Sequence
from itertools import chain, compress, count
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from dp_patch import _torch
from dp_patch._common.values import MISSING, is_tensor
from dp_patch._common.warnings import warn_once
from dp_patch._replicas import parameter
from dp_patch._replicas.replica import Changes
from dp_patch._replicas.replica_set import ReplicaSet, Step
from dp_patch._replicas.state.inference import clone_inference_tensors
from dp_patch._replicas.tables import Table, TableWatch, differing_names
from dp_patch._replicas.tracker import BOOKKEEPING, REGISTRIES, TABLES, Key
from dp_patch._replicas.write_back.translation import BackTranslator

_NOUNS = {_torch.CHILDREN: "child", _torch.PARAMETERS: "parameter"}


def record(replica_set: ReplicaSet) -> None:
    first = replica_set.replicas[0]
    replica_set.tensor_attributes = TableWatch(list(map(vars, chain(first.parameters, first.buffers))))


class StructureWrites:
    """Plans the changes to the source's structure.

    Attributes:
        adopted: the ids of the new modules and parameters.
        rehooked: the source's handles for adopted gradient hooks, by the ids of device 0's.
        restructured: the modules whose tables any replica has changed.
    """

    def __init__(self, replica_set: ReplicaSet, translator: BackTranslator, changes: Sequence[Changes]) -> None:
        self._replica_set, self._translator, self._changes = replica_set, translator, changes
        self.adopted: set[int] = set()
        self.rehooked: dict[int, RemovableHandle] = {}
        self.restructured = {position for own in changes for kind, position, _ in own.tables if kind != _torch.BUFFERS}

    def plan(self) -> list[Step]:
        replica_set, replica = self._replica_set, self._replica_set.replicas[0]
        steps = [*self._plan_tensor_attributes(), *self._plan_gradient_hooks(), *self._plan_moved_weights()]
        for kind, position, before in self._changes[0].tables:
            if kind != _torch.BUFFERS and replica_set.sources[position] is not None:
                steps += self._plan_table(kind, position, before, replica.tables[kind][position])
        kinds = list(map(type, replica.modules))
        for position in range(len(kinds)) if kinds != replica_set.module_layout.kinds else ():
            # A parametrization changes the class of its module.
            if (
                kinds[position] is not replica_set.module_layout.kinds[position]
                and position not in replica_set.module_layout.rebuilt
            ):
                steps.append(
                    functools.partial(object.__setattr__, replica_set.sources[position], "__class__", kinds[position])
                )
        return steps

    def _plan_table(self, kind: str, position: int, before: Table, now: Table) -> Iterator[Step]:
        replica_set = self._replica_set
        table = vars(replica_set.sources[position])[kind]
        for name in differing_names(now, before):
            key = position, name if kind in REGISTRIES else kind.strip("_").replace("_", " ")
            if replica_set.rule(key).shared or table.get(name, MISSING) is not self._translator.original(
                before.get(name, MISSING)
            ):
                continue
            if name not in now:
                yield functools.partial(table.pop, name, None)
                continue
            value = self._take_over(now[name], key)
            if kind in REGISTRIES or kind in _torch.FORWARD_HOOKS:
                replica_set.note(key, "adopt", f"a {_NOUNS.get(kind, 'hook')} that device 0 registered")
            if kind in REGISTRIES and not self._fits(value, key):
                yield functools.partial(vars(replica_set.sources[position]).__setitem__, name, value)
            else:
                yield functools.partial(table.__setitem__, name, value)
        yield functools.partial(_reorder, table, list(now))

    def _fits(self, member: Any, key: Key) -> bool:
        """Whether a new member can be replicated from now on."""
        replica_set = self._replica_set
        tensors = _torch.weights_of(member) if isinstance(member, nn.Module) else [member] * is_tensor(member)
        new = [tensor for tensor in tensors if not replica_set.snapshot.is_member(tensor)]
        if any(tensor.device != replica_set.devices[0] for tensor in new):
            problem = f"was created in a forward with tensors that are not on {replica_set.devices[0]}"
            warn_once(
                replica_set.site(key),
                f"{problem}, so it is kept as a shared plain attribute",
                "Create it on the input's device.",
            )
            return False
        if len(self._changes) > 1 and any(tensor.requires_grad and tensor.is_leaf for tensor in new):
            problem = "was created in a forward, so in that call each device used its own weights. Device 0's are kept"
            warn_once(replica_set.site(key), problem, "To avoid that, call the module once before wrapping it.")
        return True

    def _take_over(self, value: Any, key: Key) -> Any:
        """``value``, made fit to live on the source. New modules are edited in place."""
        if self._translator.is_member(value):
            return self._translator.counterpart(value)
        if not isinstance(value, nn.Module):
            value = clone_inference_tensors(self._translator.restore(value, key))
            if is_tensor(value):
                self.adopted.add(id(value))
        elif id(value) not in self.adopted and not self._replica_set.snapshot.is_member(value):
            self.adopted.add(id(value))
            attributes = vars(value)
            # A deep copy of a replica has these.
            for mark in (_torch.IS_REPLICA, _torch.FORMER_PARAMETERS, *attributes.get(_torch.PARAMETERS, {}).keys()):
                attributes.pop(mark, None)
            for table in filter(lambda table: isinstance(table, dict), map(attributes.get, TABLES)):
                table.update({name: self._take_over(item, key) for name, item in table.items()})  # type: ignore[union-attr]
            for name in attributes.keys() - BOOKKEEPING:
                attributes[name] = clone_inference_tensors(self._translator.restore(attributes[name], key))
        return value

    def _plan_moved_weights(self) -> Iterator[Step]:
        """An RNN moves its replica's weights into one block for cuDNN. Edits there would miss the source."""
        replica_set, replica = self._replica_set, self._replica_set.replicas[0]
        for position in replica_set.module_layout.rebuilt:
            for own in filter(self._translator.is_member, replica.tables[_torch.PARAMETERS][position].values()):
                source = self._translator.counterpart(own)
                is_alike = (own.shape, own.dtype) == (source.shape, source.dtype)
                if is_alike and _torch.storage_key(own) != _torch.storage_key(source):
                    yield functools.partial(source.data.copy_, own.data)

    def _plan_gradient_hooks(self) -> Iterator[Step]:
        replica_set, layout = self._replica_set, self._replica_set.snapshot.parameter_layout
        tables = list(map(_torch.gradient_hooks_of, replica_set.replicas[0].parameters))
        for place in compress(count(), tables):
            key = layout.owners[layout.first_entries[place]], layout.names[layout.first_entries[place]]
            if not replica_set.rule(key).shared and replica_set.snapshot.parameters[place].requires_grad:
                replica_set.note(key, "adopt", "a gradient hook that device 0 registered")
                hooks = {number: self._translator.restore(hook, key) for number, hook in tables[place].items()}
                yield functools.partial(self._move_gradient_hooks, place, hooks)

    def _move_gradient_hooks(self, place: int, hooks: dict[int, Any]) -> None:
        """On the source they see the whole gradient, this call's too, so no replica may apply them as well."""
        for replica in self._replica_set.replicas:
            (_torch.gradient_hooks_of(replica.parameters[place]) or {}).clear()
        source = self._replica_set.snapshot.parameters[place]
        self.rehooked.update((number, source.register_hook(hook)) for number, hook in hooks.items())

    def _plan_tensor_attributes(self) -> Iterator[Step]:
        replica_set, replica, snapshot = self._replica_set, self._replica_set.replicas[0], self._replica_set.snapshot
        assert replica_set.tensor_attributes
        for place, before in replica_set.tensor_attributes.changes():
            is_parameter = place < len(replica.parameters)
            layout = snapshot.parameter_layout if is_parameter else snapshot.buffer_layout
            place -= 0 if is_parameter else len(replica.parameters)
            copy = (replica.parameters if is_parameter else replica.buffers)[place]
            source = (snapshot.parameters if is_parameter else snapshot.buffers)[place]
            entry = layout.first_entries[place]
            key = layout.owners[entry], layout.names[entry]
            if not replica_set.rule(key).shared:
                yield from self._plan_tensor(key, copy, source, before)

    def _plan_tensor(self, key: Key, copy: Tensor, source: Tensor, before: Table) -> Iterator[Step]:
        now = vars(copy)
        for name in differing_names(now, before):
            if name == parameter.DATA_REPLACED:
                yield functools.partial(setattr, source, "data", clone_inference_tensors(copy.data))
            elif name == parameter.WANTS_GRAD and source.is_leaf:
                yield functools.partial(source.requires_grad_, now[name])
            elif name in parameter.MARKS:
                continue
            elif vars(source).get(name, MISSING) is self._translator.original(before.get(name, MISSING)):
                self._replica_set.note(
                    (key[0], f"{key[1]}.{name}"), "first", "an attribute of a tensor; the source takes device 0's"
                )
                if name in now:
                    yield functools.partial(
                        vars(source).__setitem__,
                        name,
                        clone_inference_tensors(self._translator.restore(now[name], key)),
                    )
                else:
                    yield functools.partial(vars(source).pop, name, None)


def _reorder(table: Table, names: list[Any]) -> None:
    if table.keys() == set(names) and list(table) != names:
        for name in names:
            table[name] = table.pop(name)
