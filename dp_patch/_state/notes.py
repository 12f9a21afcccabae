"""What dp_patch remembers about a module, kept where ``state_dict`` and pickle cannot see it."""

import copy
import weakref
from dataclasses import dataclass, field
from typing import Any, SupportsIndex

from torch import nn

from dp_patch import _torch
from dp_patch._state.axes import Axes
from dp_patch._state.rules import Rule

# Raised whenever a rule may have changed for some attribute, so that caches look again.
revision = 0


def announce_change() -> None:
    global revision
    revision += 1


@dataclass
class Notes:
    declared: dict[str, Rule] = field(default_factory=dict)
    inherited: dict[str, Rule] = field(default_factory=dict)  # from ancestors, which may lie outside the wrapper
    axes: dict[str, Axes] = field(default_factory=dict)

    def __deepcopy__(self, memo: object) -> "Notes":
        return Notes(dict(self.declared), dict(self.inherited), copy.deepcopy(self.axes))


class _Carrier(set[str]):
    """Stands in for a module's set of non-persistent buffers, and pickles as that plain set.

    An attribute of our own would show in ``vars()`` and pickles. A global table would keep alive any model
    that refers to itself, as through a bound method. And this is the one table of a module that no hook
    handle points at, so it can be exchanged.
    """

    __slots__ = ("cache", "notes", "owner")

    def __init__(self, names: Any = ()) -> None:
        super().__init__(names)
        self.notes = Notes()
        self.cache: Any = None
        self.owner: weakref.ref[nn.Module] | None = None

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return set, (list(self),)

    def __deepcopy__(self, memo: object) -> "_Carrier":
        twin = _Carrier(self)
        twin.notes = copy.deepcopy(self.notes)
        return twin

    def __repr__(self) -> str:
        return repr(set(self))


def find_notes(module: nn.Module) -> Notes | None:
    carrier = vars(module).get(_torch.NON_PERSISTENT)
    return carrier.notes if type(carrier) is _Carrier else None


def carrier_of(module: nn.Module) -> _Carrier:
    carrier = vars(module).get(_torch.NON_PERSISTENT, ())
    if type(carrier) is not _Carrier:
        carrier = _Carrier(carrier)
    elif carrier.owner is not None and carrier.owner() is not module:  # `copy.copy` shares it
        carrier = copy.deepcopy(carrier)
    carrier.owner = weakref.ref(module)
    vars(module)[_torch.NON_PERSISTENT] = carrier
    return carrier


def axes_of(module: nn.Module, name: str) -> Axes:
    return carrier_of(module).notes.axes.setdefault(name, Axes())


def batch_axes_of(module: nn.Module, name: str) -> Axes | None:
    """What was learned about an attribute, if it is known to have a batch axis."""
    notes = find_notes(module)
    axes = notes.axes.get(name) if notes else None
    return axes if axes and axes.known else None
