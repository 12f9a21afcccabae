"""The class attribute through which a :class:`Shards` placeholder reads as its merged value.

A fallback in ``__getattr__`` would not do: class defaults win over it, and pickle never asks it.
"""

import operator
import weakref
from typing import Any

from torch import nn

from dp_patch import _torch
from dp_patch._state import shards
from dp_patch._state.shards import Shards
from dp_patch._state.values import MISSING

_installed: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()


class _Merging:
    """For every other instance of the class, it behaves as if it were not there."""

    def __init__(self, kind: type, name: str) -> None:
        self.kind, self.name = kind, name
        self.hidden = vars(kind).get(name, MISSING)
        self._registers_as_usual = getattr(kind, "__getattr__", None) is nn.Module.__getattr__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is not None:
            attributes = instance.__dict__
            if self.name in attributes:
                value = attributes[self.name]
                if type(value) is not Shards:
                    return value
                value = value.read()
                if value is not MISSING:
                    return value
            elif self._registers_as_usual and self.name in attributes.get(_torch.PARAMETERS, ()):
                # Weight norm on one layer puts us on `Linear.weight`. Spare all the others an exception.
                return attributes[_torch.PARAMETERS][self.name]
        return self._class_default(instance, owner or type(instance))

    def __set__(self, instance: Any, value: Any) -> None:
        instance.__dict__[self.name] = value

    def __delete__(self, instance: Any) -> None:
        if instance.__dict__.pop(self.name, self) is self:
            raise AttributeError(f"{type(instance).__name__!r} object has no attribute {self.name!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        """For picklers that store classes by value."""
        return operator.getitem, ((None if self.hidden is MISSING else self.hidden,), 0)

    def _class_default(self, instance: Any, owner: type) -> Any:
        default = _class_attribute(owner.__mro__[owner.__mro__.index(self.kind) :], self.name)
        if default is MISSING:
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self.name!r}")
        bind = getattr(type(default), "__get__", None)
        return bind(default, instance, owner) if bind else default


def _class_attribute(classes: tuple[type, ...], name: str) -> Any:
    for kind in classes:
        value = vars(kind).get(name, MISSING)
        value = value.hidden if type(value) is _Merging else value
        if value is not MISSING:
            return value
    return MISSING


def install(kind: type, name: str) -> bool:
    """Make ``name`` merge on reading. False if a property of the class already governs it."""
    if type(vars(kind).get(name)) is not _Merging:
        if hasattr(type(_class_attribute(kind.__mro__, name)), "__set__"):
            return False
        type.__setattr__(kind, name, _Merging(kind, name))
        _installed.setdefault(kind, set()).add(name)
    return True


def remove_unused() -> None:
    """Restore the classes, except where a placeholder lives on, as in a shallow copy of a module."""
    needed = {(placeholder.site.owner, placeholder.site.name) for placeholder in list(shards.live)}
    for kind, names in list(_installed.items()):
        for name in [name for name in names if (kind, name) not in needed]:
            names.remove(name)
            descriptor = vars(kind).get(name)
            if type(descriptor) is not _Merging:
                continue
            if descriptor.hidden is MISSING:
                type.__delattr__(kind, name)
            else:
                type.__setattr__(kind, name, descriptor.hidden)
