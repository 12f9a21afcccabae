"""From device 0 to the source: children, parameters and hooks that it registered, and attributes on tensors."""

from itertools import compress, count
from typing import Any

from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._common.values import MISSING, is_tensor
from dp_patch._common.warnings import warn_once
from dp_patch._replicas import parameter
from dp_patch._replicas.replica import Changes
from dp_patch._replicas.replica_set import ReplicaSet
from dp_patch._replicas.state.inference import clone_inference_tensors
from dp_patch._replicas.tables import Key, Table, differing_names
from dp_patch._replicas.tracker import BOOKKEEPING, TABLES
from dp_patch._replicas.write_back.translation import to_source


def plan(replica_set: ReplicaSet, changes: Changes) -> None:
    """``changes`` are those of device 0's replica."""
    layout = replica_set.module_layout
    _plan_tensor_attributes(replica_set)
    for place in compress(count(), map(_torch.gradient_hooks_of, replica_set.first.parameters)):
        _plan_gradient_hooks(replica_set, place)
    for position in layout.rebuilt:
        _plan_moved_weights(replica_set, position)
    for kind, position, before in changes.tables:
        if kind != _torch.BUFFERS and replica_set.sources[position] is not None:
            _plan_table(replica_set, kind, position, before)
    for position, module in enumerate(replica_set.first.modules):
        if type(module) is not layout.kinds[position] and position not in layout.rebuilt:  # by a parametrization
            replica_set.plan(object.__setattr__, replica_set.sources[position], "__class__", type(module))


def _plan_table(replica_set: ReplicaSet, kind: str, position: int, before: Table) -> None:
    attributes = vars(replica_set.sources[position])
    table = attributes[kind]
    now = replica_set.first.tables[kind][position]
    for name in differing_names(now, before):
        key = position, name if kind in _torch.REGISTRIES else kind.strip("_").replace("_", " ")
        if replica_set.rule(key).shared or not _is_as_sent(replica_set, table, before, name):
            continue
        if name not in now:
            replica_set.plan(table.pop, name, None)
            continue
        value = _take_over(replica_set, now[name], key)
        if kind in _torch.REGISTRIES or kind in _torch.FORWARD_HOOKS:
            replica_set.note(key, "registered by device 0", "adopt")
        is_registered = kind not in _torch.REGISTRIES or _fits(replica_set, value, key)
        replica_set.plan((table if is_registered else attributes).__setitem__, name, value)
    replica_set.plan(_reorder, table, list(now))


def _is_as_sent(replica_set: ReplicaSet, table: Table, before: Table, name: Any) -> bool:
    """Whether the source's entry is still what the replica was given. Otherwise the source's change wins."""
    given = before.get(name, MISSING)
    member = replica_set.source_of(replica_set.first, given)
    made = replica_set.first.translator.made.values() if replica_set.first.translator else ()
    original = next((original for original, copy in made if copy is given), member)
    return table.get(name, MISSING) is original


def _fits(replica_set: ReplicaSet, member: Any, key: Key) -> bool:
    """Whether a new member can be replicated from now on."""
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


def _take_over(replica_set: ReplicaSet, value: Any, key: Key) -> Any:
    """``value``, made fit to live on the source. New modules are edited in place."""
    if (member := replica_set.source_of(replica_set.first, value)) is not value:
        return member
    if not isinstance(value, nn.Module):
        value = _for_source(replica_set, value, key)
        if is_tensor(value):
            replica_set.adopted.add(id(value))
    elif id(value) not in replica_set.adopted and not replica_set.snapshot.is_member(value):
        replica_set.adopted.add(id(value))
        attributes = vars(value)
        # A deep copy of a replica has these.
        for mark in (_torch.IS_REPLICA, _torch.FORMER_PARAMETERS, *attributes.get(_torch.PARAMETERS, {}).keys()):
            attributes.pop(mark, None)
        for name, own in attributes.items():
            if name in TABLES and isinstance(own, dict):
                own.update({entry: _take_over(replica_set, item, key) for entry, item in own.items()})
            elif name not in BOOKKEEPING:
                attributes[name] = _for_source(replica_set, own, key)
    return value


def _for_source(replica_set: ReplicaSet, value: Any, key: Key) -> Any:
    return clone_inference_tensors(to_source(replica_set, replica_set.first, value, key))


def _plan_moved_weights(replica_set: ReplicaSet, position: int) -> None:
    """An RNN moves its replica's weights into one block for cuDNN. Edits there would miss the source."""
    for own in replica_set.first.parameter_tables[position].values():
        source = replica_set.source_of(replica_set.first, own)
        is_alike = source is not own and (own.shape, own.dtype) == (source.shape, source.dtype)
        if is_alike and _torch.storage_key(own) != _torch.storage_key(source):
            replica_set.plan(source.data.copy_, own.data)


def _plan_gradient_hooks(replica_set: ReplicaSet, place: int) -> None:
    """On the source they see the whole gradient, this call's too, so no replica may apply them as well."""
    source = replica_set.snapshot.parameters[place]
    key = replica_set.snapshot.parameter_layout.first_keys[place]
    if replica_set.rule(key).shared or not source.requires_grad:
        return
    replica_set.note(key, "a gradient hook that device 0 registered", "adopt")
    for number, hook in _torch.gradient_hooks_of(replica_set.first.parameters[place]).items():
        replica_set.plan(_rehook, replica_set, source, number, to_source(replica_set, replica_set.first, hook, key))
    for replica in replica_set.replicas:
        if hooks := _torch.gradient_hooks_of(replica.parameters[place]):
            replica_set.plan(hooks.clear)


def _rehook(replica_set: ReplicaSet, source: Tensor, number: int, hook: Any) -> None:
    replica_set.rehooked[number] = source.register_hook(hook)


def _plan_tensor_attributes(replica_set: ReplicaSet) -> None:
    if changes := replica_set.tensor_attributes.changes():
        state = replica_set.snapshot
        keys = state.parameter_layout.first_keys + state.buffer_layout.first_keys
        copies = replica_set.first.tensors
        for place, before in changes:
            if not replica_set.rule(keys[place]).shared:
                _plan_attributes_of(replica_set, state.tensors[place], copies[place], keys[place], before)


def _plan_attributes_of(replica_set: ReplicaSet, source: Tensor, copy: Tensor, key: Key, before: Table) -> None:
    now = vars(copy)
    for name in differing_names(now, before):
        if name == parameter.DATA_REPLACED:
            replica_set.plan(setattr, source, "data", clone_inference_tensors(copy.data))
        elif name == parameter.WANTS_GRAD and source.is_leaf:
            replica_set.plan(source.requires_grad_, now[name])
        elif name not in parameter.MARKS and _is_as_sent(replica_set, vars(source), before, name):
            reason = "an attribute of a tensor; the source takes device 0's"
            replica_set.note((key[0], f"{key[1]}.{name}"), reason, "first")
            if name in now:
                replica_set.plan(vars(source).__setitem__, name, _for_source(replica_set, now[name], key))
            else:
                replica_set.plan(vars(source).pop, name, None)


def _reorder(table: Table, names: list[Any]) -> None:
    if table.keys() == set(names) and list(table) != names:
        for name in names:
            table[name] = table.pop(name)
