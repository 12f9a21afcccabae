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
from dp_patch._replicas.replica_set import Context, Restorer, Step
from dp_patch._replicas.state.inference import thaw
from dp_patch._replicas.tables import Table, TableWatch, differing_names
from dp_patch._replicas.tracker import BOOKKEEPING, REGISTRIES, TABLES, Key

_NOUNS = {_torch.CHILDREN: "child", _torch.PARAMETERS: "parameter"}


def record(context: Context) -> None:
    first = context.trees[0]
    context.tensor_attributes = TableWatch(list(map(vars, chain(first.parameters, first.buffers))))


class Adoption:
    """Plans the changes to the source's structure.

    Attributes:
        adopted: the ids of the new modules and parameters.
        rehooked: the source's handles for adopted gradient hooks, by the ids of device 0's.
        restructured: the modules whose tables any replica has changed.
    """

    def __init__(self, context: Context, restorer: Restorer, changes: Sequence[Changes]) -> None:
        self._context, self._restorer, self._changes = context, restorer, changes
        self.adopted: set[int] = set()
        self.rehooked: dict[int, RemovableHandle] = {}
        self.restructured = {position for own in changes for kind, position, _ in own.tables if kind != _torch.BUFFERS}

    def plan(self) -> list[Step]:
        context, tree = self._context, self._context.trees[0]
        steps = [*self._plan_tensor_attributes(), *self._plan_gradient_hooks(), *self._plan_moved_weights()]
        for kind, position, before in self._changes[0].tables:
            if kind != _torch.BUFFERS and context.sources[position] is not None:
                steps += self._plan_table(kind, position, before, tree.tables[kind][position])
        kinds = list(map(type, tree.modules))
        for position in range(len(kinds)) if kinds != context.outline.kinds else ():
            # A parametrization changes the class of its module.
            if kinds[position] is not context.outline.kinds[position] and position not in context.outline.rebuilt:
                steps.append(
                    functools.partial(object.__setattr__, context.sources[position], "__class__", kinds[position])
                )
        return steps

    def _plan_table(self, kind: str, position: int, before: Table, now: Table) -> Iterator[Step]:
        context = self._context
        table = vars(context.sources[position])[kind]
        for name in differing_names(now, before):
            key = position, name if kind in REGISTRIES else kind.strip("_").replace("_", " ")
            if context.rule(key).shared or table.get(name, MISSING) is not self._restorer.original(
                before.get(name, MISSING)
            ):
                continue
            if name not in now:
                yield functools.partial(table.pop, name, None)
                continue
            value = self._take_over(now[name], key)
            if kind in REGISTRIES or kind in _torch.FORWARD_HOOKS:
                context.note(key, "adopt", f"a {_NOUNS.get(kind, 'hook')} that device 0 registered")
            if kind in REGISTRIES and not self._fits(value, key):
                yield functools.partial(vars(context.sources[position]).__setitem__, name, value)
            else:
                yield functools.partial(table.__setitem__, name, value)
        yield functools.partial(_reorder, table, list(now))

    def _fits(self, member: Any, key: Key) -> bool:
        """Whether a new member can be replicated from now on."""
        context = self._context
        tensors = (
            [*member.parameters(), *member.buffers()] if isinstance(member, nn.Module) else [member] * is_tensor(member)
        )
        new = [tensor for tensor in tensors if not context.snapshot.is_member(tensor)]
        if any(tensor.device != context.devices[0] for tensor in new):
            problem = f"was created in a forward with tensors that are not on {context.devices[0]}"
            warn_once(
                context.site(key),
                f"{problem}, so it is kept as a shared plain attribute",
                "Create it on the input's device.",
            )
            return False
        if len(self._changes) > 1 and any(tensor.requires_grad and tensor.is_leaf for tensor in new):
            problem = "was created in a forward, so in that call each device used its own weights. Device 0's are kept"
            warn_once(context.site(key), problem, "To avoid that, call the module once before wrapping it.")
        return True

    def _take_over(self, value: Any, key: Key) -> Any:
        """``value``, made fit to live on the source. New modules are edited in place."""
        if self._restorer.is_member(value):
            return self._restorer.counterpart(value)
        if not isinstance(value, nn.Module):
            value = thaw(self._restorer.restore(value, key))
            if is_tensor(value):
                self.adopted.add(id(value))
        elif id(value) not in self.adopted and not self._context.snapshot.is_member(value):
            self.adopted.add(id(value))
            attributes = vars(value)
            # A deep copy of a replica has these.
            for mark in (_torch.IS_REPLICA, _torch.FORMER_PARAMETERS, *attributes.get(_torch.PARAMETERS, {}).keys()):
                attributes.pop(mark, None)
            for table in filter(lambda table: isinstance(table, dict), map(attributes.get, TABLES)):
                table.update({name: self._take_over(item, key) for name, item in table.items()})  # type: ignore[union-attr]
            for name in attributes.keys() - BOOKKEEPING:
                attributes[name] = thaw(self._restorer.restore(attributes[name], key))
        return value

    def _plan_moved_weights(self) -> Iterator[Step]:
        """An RNN moves its replica's weights into one block for cuDNN. Edits there would miss the source."""
        context, tree = self._context, self._context.trees[0]
        for position in context.outline.rebuilt:
            for own in filter(self._restorer.is_member, tree.tables[_torch.PARAMETERS][position].values()):
                source = self._restorer.counterpart(own)
                is_alike = (own.shape, own.dtype) == (source.shape, source.dtype)
                if is_alike and _torch.storage_key(own) != _torch.storage_key(source):
                    yield functools.partial(source.data.copy_, own.data)

    def _plan_gradient_hooks(self) -> Iterator[Step]:
        context, layout = self._context, self._context.snapshot.parameter_layout
        tables = list(map(_torch.gradient_hooks_of, context.trees[0].parameters))
        for place in compress(count(), tables):
            key = layout.owners[layout.first_entries[place]], layout.names[layout.first_entries[place]]
            if not context.rule(key).shared and context.snapshot.parameters[place].requires_grad:
                context.note(key, "adopt", "a gradient hook that device 0 registered")
                hooks = {number: self._restorer.restore(hook, key) for number, hook in tables[place].items()}
                yield functools.partial(self._move_gradient_hooks, place, hooks)

    def _move_gradient_hooks(self, place: int, hooks: dict[int, Any]) -> None:
        """On the source they see the whole gradient, this call's too, so no replica may apply them as well."""
        for tree in self._context.trees:
            (_torch.gradient_hooks_of(tree.parameters[place]) or {}).clear()
        source = self._context.snapshot.parameters[place]
        self.rehooked.update((number, source.register_hook(hook)) for number, hook in hooks.items())

    def _plan_tensor_attributes(self) -> Iterator[Step]:
        context, tree, snapshot = self._context, self._context.trees[0], self._context.snapshot
        assert context.tensor_attributes
        for place, before in context.tensor_attributes.changes():
            is_parameter = place < len(tree.parameters)
            layout = snapshot.parameter_layout if is_parameter else snapshot.buffer_layout
            place -= 0 if is_parameter else len(tree.parameters)
            replica = (tree.parameters if is_parameter else tree.buffers)[place]
            source = (snapshot.parameters if is_parameter else snapshot.buffers)[place]
            entry = layout.first_entries[place]
            key = layout.owners[entry], layout.names[entry]
            if not context.rule(key).shared:
                yield from self._plan_tensor(key, replica, source, before)

    def _plan_tensor(self, key: Key, replica: Tensor, source: Tensor, before: Table) -> Iterator[Step]:
        now = vars(replica)
        for name in differing_names(now, before):
            if name == parameter.DATA_REPLACED:
                yield functools.partial(setattr, source, "data", thaw(replica.data))
            elif name == parameter.WANTS_GRAD and source.is_leaf:
                yield functools.partial(source.requires_grad_, now[name])
            elif name in parameter.MARKS:
                continue
            elif vars(source).get(name, MISSING) is self._restorer.original(before.get(name, MISSING)):
                self._context.note(
                    (key[0], f"{key[1]}.{name}"), "first", "an attribute of a tensor; the source takes device 0's"
                )
                if name in now:
                    yield functools.partial(
                        vars(source).__setitem__, name, thaw(self._restorer.restore(now[name], key))
                    )
                else:
                    yield functools.partial(vars(source).pop, name, None)


def _reorder(table: Table, names: list[Any]) -> None:
    if table.keys() == set(names) and list(table) != names:
        for name in names:
            table[name] = table.pop(name)
