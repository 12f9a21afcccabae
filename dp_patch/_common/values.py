"""Looking at and rebuilding single values and containers, without running their code.

Values include tensors, dead weak proxies and objects whose operators raise. So everything here
asks ``type(value)`` and compares by identity, never with ``isinstance``, ``==`` or ``bool``.
"""

import contextlib
import copy
import dataclasses
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from itertools import chain, compress
from operator import is_, methodcaller, not_
from types import MemberDescriptorType
from typing import Any, TypeGuard

import torch
from torch import Tensor

Path = tuple[Any, ...]

# By id, since a metaclass can make a class unhashable.
_ATOMIC = frozenset(
    map(id, (type(None), bool, int, float, complex, str, bytes, range, type, torch.dtype, torch.layout, torch.Size))
)
_CONTAINERS = (tuple, list, dict)
_MUTABLE = (list, dict, set, deque)
_PLAIN_DATA = frozenset({type(None), bool, int, float, str, *_CONTAINERS})
_BULK_LENGTH = 32
_BULK_LEVELS = 8


class _Missing:
    def __repr__(self) -> str:
        return "<not set>"


MISSING: Any = _Missing()


def is_atomic(value: object) -> bool:
    """Whether this is a number, a string or the like, which holds nothing else and never changes."""
    return id(type(value)) in _ATOMIC


def is_tensor(value: object) -> TypeGuard[Tensor]:
    return issubclass(type(value), Tensor)


def is_container(value: object) -> bool:
    return issubclass(type(value), _CONTAINERS) and type(value) is not torch.Size


def is_mutable(value: object) -> bool:
    return issubclass(type(value), _MUTABLE)


def is_dict(value: object) -> bool:
    return issubclass(type(value), dict)


def has_axis(tensor: Tensor, axis: int) -> bool:
    return not tensor.is_nested and -tensor.ndim <= axis < tensor.ndim


def lengths_on(axis: int, tensors: Iterable[Tensor]) -> list[int]:
    """Of those tensors that have this axis."""
    return [tensor.shape[axis] for tensor in tensors if has_axis(tensor, axis)]


def subclass_made_for(kind: type, mark: str) -> type | None:
    """The subclass whose attribute ``mark`` is this class. A cache would keep both alive, with all they close over."""
    subclasses: list[type] = type.__subclasses__(kind)
    return next((made for made in subclasses if vars(made).get(mark) is kind), None)


def is_array(value: object) -> bool:
    """NumPy's arrays and scalars, recognised without importing it."""
    return type(value).__module__ == "numpy" and hasattr(type(value), "shape")


def keys_of(container: Any) -> Sequence[Any]:
    return list(container) if is_dict(container) else range(len(container))


def items_of(container: Any) -> list[Any]:
    return list(container.values() if is_dict(container) else container)


def compound_mask(values: Iterable[object]) -> Iterable[bool]:
    """For each value, whether it needs a closer look. Runs at C speed, so a huge list of numbers is cheap."""
    return map(not_, map(_ATOMIC.__contains__, map(id, map(type, values))))


def is_bulk_without_tensors(container: Any, *, in_objects: bool = False) -> bool:
    """Whether this is a long container that a search for tensors can pass over. In doubt it is not.

    It looks at the types of a whole level at a time, at C speed, so a huge list of numbers or of dicts is cheap.
    """
    if len(container) <= _BULK_LENGTH:
        return False
    level = [container]
    for _ in range(_BULK_LEVELS):
        try:
            kinds = set(map(type, level))
        except TypeError:  # a metaclass has made one unhashable
            return False
        if any(issubclass(kind, Tensor) or dataclasses.is_dataclass(kind) for kind in kinds):
            return False
        if in_objects and not kinds <= _PLAIN_DATA:
            return False
        sequences = _instances_among(level, kinds, (list, tuple))
        dicts = _instances_among(level, kinds, dict)
        level = list(chain.from_iterable(chain(sequences, map(methodcaller("values"), dicts))))
        if not level:
            return True
    return False


def _instances_among(items: list[Any], kinds: set[type], base: Any) -> Iterable[Any]:
    """Each once. ``kinds`` are the types of all the items."""
    wanted = {kind for kind in kinds if issubclass(kind, base)}
    found = list(compress(items, map(wanted.__contains__, map(type, items)))) if wanted else []
    return dict(zip(map(id, found), found, strict=True)).values()


def identical(these: Sequence[object], those: Sequence[object]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))


def fields_of(value: object) -> dict[str, Any]:
    """An object's instance attributes, slots included."""
    try:
        fields = dict(object.__getattribute__(value, "__dict__"))
    except Exception:
        fields = {}
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            for name, slot in vars(kind).items():
                if type(slot) is MemberDescriptorType:
                    with contextlib.suppress(AttributeError):  # it is not filled
                        fields[name] = slot.__get__(value)
    return fields


def rebuild(template: Any, items: Sequence[Any]) -> Any:
    """A container of the template's type and keys, with these items."""
    kind = type(template)
    if kind is dict:
        return dict(zip(template, items, strict=True))
    if issubclass(kind, tuple):
        try:
            return tuple.__new__(kind, items)
        except TypeError:  # torch.return_types and other tuples written in C
            return kind(items)
    result = shallow_copy(template)
    for key, item in zip(keys_of(template), items, strict=True):
        put(result, key, item)
    return result


def _builtin_base(container: object) -> Any:
    return next(base for base in (OrderedDict, *_MUTABLE) if issubclass(type(container), base))


# A subclass's own methods come first below, since some mirror their items as attributes. But a subclass
# may also be frozen, or answer the copy protocol's questions with a KeyError.


def shallow_copy(container: Any) -> Any:
    with contextlib.suppress(Exception):
        if (result := copy.copy(container)) is not container:
            return result
    base = _builtin_base(container)
    result = base.__new__(type(container))
    base.__init__(result)
    for name, value in fields_of(container).items():
        object.__setattr__(result, name, value)
    fill(result, container.items() if issubclass(base, dict) else container)
    return result


def put(container: Any, key: Any, item: Any) -> None:
    try:
        container[key] = item
    except Exception:
        _builtin_base(container).__setitem__(container, key, item)


def empty(container: Any) -> None:
    _builtin_base(container).clear(container)


def fill(container: Any, contents: Iterable[Any]) -> None:
    """Add items, or for a dict pairs."""
    base = _builtin_base(container)
    if issubclass(base, dict):
        for key, item in contents:
            put(container, key, item)
    else:
        (base.update if base is set else base.extend)(container, contents)


def refill(container: Any, contents: Any) -> bool:
    """Give a mutable container these contents in place, so that other references see them. False if it cannot."""
    if type(container) is not type(contents) or not is_mutable(container):
        return False
    if container is not contents:
        empty(container)
        fill(container, contents.items() if is_dict(contents) else contents)
    return True


def weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """The mean of numbers, or of tensors on one device. Equal values give exactly that value."""
    first = values[0]
    total = sum(weights)
    mean = sum(value * (weight / total) for value, weight in zip(values, weights, strict=True))
    if not is_tensor(mean):
        return first if not is_array(mean) and all(value == first for value in values) else mean
    tensors = [torch.as_tensor(value, device=mean.device) for value in values]
    equal = torch.stack([tensor == tensors[0] for tensor in torch.broadcast_tensors(*tensors)]).all(0)
    # Rounding is corrected in the value only: the gradient must still reach every replica.
    rounding = (tensors[0] - mean).detach()
    return mean + torch.where(equal & rounding.isfinite(), rounding, 0)
