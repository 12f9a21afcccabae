"""What dp_patch remembers about a module, kept where ``state_dict`` and pickle cannot see it."""

import contextlib
import copy
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from dp_patch import _torch
from dp_patch._common.lock import LOCK
from dp_patch._common.marks import Marks
from dp_patch._common.values import MISSING, is_tensor
from dp_patch._common.walk import tensors_in
from dp_patch._replicas.state.axes import Axes
from dp_patch._replicas.state.hidden import hidden_in
from dp_patch._replicas.state.rules import Rule
from dp_patch._replicas.state.stored import StoredValue

# Raised whenever a rule may have changed for some attribute, so that trackers look again.
revision = 0


def announce_change() -> None:
    global revision
    revision += 1


class ModuleData(Marks):
    """What is known of one module, in the same place as its marks. It may lead back to the module, and dies with it.

    Args:
        names: the set whose place it takes. Of another module's data, it takes over the rules and the axes.

    Attributes:
        inherited: the rules of its ancestors, which may lie outside the wrapper.
        stored: the replicas' own values.
        written: the names to which replicas have written anything but a constant.
        pool, choices: for a source, its idle replicas, and what the default has found out about it.
    """

    pool: Any = None
    choices: Any = None
    owner: "weakref.ref[nn.Module] | None" = None

    def __init__(self, names: Any = ()) -> None:
        super().__init__(names)
        self.declared: dict[str, Rule] = dict(getattr(names, "declared", ()))
        self.inherited: dict[str, Rule] = dict(getattr(names, "inherited", ()))
        self.axes: dict[str, Axes] = copy.deepcopy(getattr(names, "axes", {}))
        self.stored: dict[str, StoredValue] = {}
        self.written: set[str] = set()

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModuleData":
        """It is copied before the module's own attributes, so here we can see to it that they lose their graphs."""
        duplicate = ModuleData(self)
        if self.owner is None or (owner := self.owner()) is None:
            return duplicate
        for value in map(vars(owner).get, self.written):
            for tensor in (*tensors_in(value).values(), *hidden_in(value)):
                if is_tensor(tensor) and not tensor.is_leaf and id(tensor) not in memo:
                    memo[id(tensor)] = copy.deepcopy(tensor.detach(), memo)
        if id(owner) in memo and stored_of(owner):
            duplicate.stored = dict(_copies_of_stored(owner, memo))
            with_stored[id(memo[id(owner)])] = memo[id(owner)]
        return duplicate


_NOTHING_KNOWN = ModuleData()


# The modules for which replicas have stored values, by id.
with_stored: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()


def modules_with_stored() -> list[nn.Module]:
    """``values()`` would raise if another model's thread added one meanwhile."""
    return [module for reference in with_stored.valuerefs() if (module := reference()) is not None]


def _copies_of_stored(module: nn.Module, memo: dict[int, Any]) -> Iterator[tuple[str, StoredValue]]:
    """A deep copy must know what the replicas have made, or they would share it. It finds these values in ``memo``."""
    state: Any = vars(module)
    with contextlib.suppress(Exception):  # a parametrized module refuses this, and copies all
        state = module.__getstate__()
    for name, stored in stored_of(module).items() if isinstance(state, dict) else ():
        known = len(memo)
        try:
            if state.get(name, MISSING) is vars(module)[name]:
                yield name, stored.for_copy(copy.deepcopy(state[name], memo), memo)
        except Exception:  # its own `__deepcopy__` may leave this out, and else the error comes again
            for half_made in list(memo)[known:]:
                del memo[half_made]


def find_data(module: nn.Module) -> ModuleData:
    """For reading only."""
    data = vars(module).get(_torch.NON_PERSISTENT)
    return data if type(data) is ModuleData else _NOTHING_KNOWN


def own_data(module: nn.Module) -> ModuleData:
    """It is made if the module has none, or shares another's, as after ``copy.copy``."""
    with LOCK:  # a module may be part of several models
        data = find_data(module)
        if data is _NOTHING_KNOWN or (data.owner and data.owner() is not module):
            data = vars(module)[_torch.NON_PERSISTENT] = ModuleData(vars(module).get(_torch.NON_PERSISTENT, ()))
        data.owner = weakref.ref(module)
    return data


def stored_of(module: nn.Module) -> dict[str, StoredValue]:
    """The replicas' values behind what the module shows. Those that the user has replaced are dropped."""
    if with_stored.get(id(module)) is not module:
        return {}
    stored = own_data(module).stored
    for name, own in stored.copy().items():
        if not own.is_behind(vars(module).get(name, MISSING)):
            stored.pop(name, None)
    return stored.copy()  # another model that has this module may write to it meanwhile


def stored_in(positions: Mapping[int, int]) -> dict[tuple[int, str], StoredValue]:
    """Those of a whole model, whose modules' ``positions`` go by their ids. By the position and the name."""
    modules = [module for module in modules_with_stored() if id(module) in positions]
    return {(positions[id(module)], name): own for module in modules for name, own in stored_of(module).items()}


def note_write(module: nn.Module, name: str, stored: StoredValue | None) -> None:
    data = own_data(module)
    data.written.add(name)
    if stored is None:
        data.stored.pop(name, None)
    else:
        data.stored[name] = stored
        if with_stored.get(id(module)) is not module:
            with_stored[id(module)] = module


def axes_of(module: nn.Module, name: str) -> Axes:
    axes = own_data(module).axes
    return axes.get(name) or axes.setdefault(name, Axes())


def batch_axes_of(module: nn.Module, name: str) -> Axes | None:
    """What was learned about an attribute, if it is known to have a batch axis."""
    axes = find_data(module).axes.get(name)
    return axes if axes and axes.known else None
