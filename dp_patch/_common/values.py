"""Walking through nested attribute values without running their code.

Values include tensors, dead weak proxies and objects whose operators raise. So everything here
asks ``type(value)`` and compares by identity, never with ``isinstance``, ``==`` or ``bool``.
"""

import contextlib
import copy
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from operator import is_, not_
from types import MemberDescriptorType
from typing import Any, TypeGuard

import torch
from torch import Tensor

from dp_patch._common.warnings import Site, warn_guess

MAX_DEPTH = 64
MAX_ITEMS = 100_000  # numbers and strings do not count
_REPEAT_COST = 200

Path = tuple[Any, ...]

# By id, since a metaclass can make a class unhashable.
_ATOMIC = frozenset(
    map(id, (type(None), bool, int, float, complex, str, bytes, range, type, torch.dtype, torch.layout, torch.Size))
)
_CONTAINERS = (tuple, list, dict)
_MUTABLE = (list, dict, set, deque)


class _Missing:
    def __repr__(self) -> str:
        return "<not set>"


MISSING: Any = _Missing()


class TooLarge(Exception):
    """A value goes beyond what we are willing to look through."""


class Budget:
    def __init__(self) -> None:
        self._left = MAX_ITEMS
        self._met: set[int] = set()

    def spend(self, items: int, depth: int, on: object = None) -> None:
        """Meeting the container ``on`` again costs extra: nested repeats multiply, and would stall the walk."""
        self._left -= items + (_REPEAT_COST if on is not None and id(on) in self._met else 0)
        self._met.add(id(on))
        if self._left < 0 or depth > MAX_DEPTH:
            raise TooLarge


def warn_too_large(site: Site, consequence: str) -> None:
    limit = f"is nested deeper than {MAX_DEPTH} levels or holds more than {MAX_ITEMS:,} objects"
    warn_guess(
        site,
        f"{limit}, which is the limit for looking inside it, so {consequence}",
        site.advice("is only read", '"stock"'),
    )


def is_atomic(value: object) -> bool:
    """Whether this is a number, a string or the like, which holds nothing else and never changes."""
    return id(type(value)) in _ATOMIC


def is_tensor(value: object) -> TypeGuard[Tensor]:
    return issubclass(type(value), Tensor)


def is_container(value: object) -> bool:
    return issubclass(type(value), _CONTAINERS) and type(value) is not torch.Size


def is_mutable(value: object) -> bool:
    return issubclass(type(value), _MUTABLE)


def is_array(value: object) -> bool:
    """NumPy's arrays and scalars, recognised without importing it."""
    return type(value).__module__ == "numpy" and hasattr(type(value), "shape")


def keys_of(container: Any) -> Sequence[Any]:
    return list(container) if issubclass(type(container), dict) else range(len(container))


def items_of(container: Any) -> list[Any]:
    return list(container.values() if issubclass(type(container), dict) else container)


def compound_mask(values: Iterable[object]) -> Iterable[bool]:
    """For each value, whether it needs a closer look. Runs at C speed, so a huge list of numbers is cheap."""
    return map(not_, map(_ATOMIC.__contains__, map(id, map(type, values))))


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
                if type(slot) is MemberDescriptorType and _is_filled(slot, value):
                    fields[name] = slot.__get__(value)
    return fields


def _is_filled(slot: MemberDescriptorType, value: object) -> bool:
    try:
        slot.__get__(value)
    except AttributeError:
        return False
    return True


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
        fill(container, contents.items() if issubclass(type(contents), dict) else contents)
    return True


def transform(
    value: Any, leaf: Callable[[Path, Any], Any], *, copy_mutable: bool = False, tuples_only: bool = False
) -> Any:
    """Apply ``leaf`` to all but numbers and strings, through tuples, lists and dicts.

    Containers in which nothing changes are kept, unless they are mutable and ``copy_mutable`` is set.

    Raises:
        TooLarge: beyond the limits.
    """
    if not is_container(value):
        return value if is_atomic(value) else leaf((), value)
    return _Transform(leaf, copy_mutable, tuples_only).visit(value, ())


class _Transform:
    def __init__(self, leaf: Callable[[Path, Any], Any], copy_mutable: bool, tuples_only: bool) -> None:
        self._leaf, self._copy_mutable, self._tuples_only = leaf, copy_mutable, tuples_only
        self._budget = Budget()
        self._open: set[int] = set()
        self._leaves = 0
        self._leafless: dict[int, Any] = {}  # results for containers without leaves, which may occur many times over

    def visit(self, value: Any, path: Path) -> Any:
        if not is_container(value) or (self._tuples_only and is_mutable(value)):
            self._leaves += 1
            return self._leaf(path, value)
        if id(value) in self._open or id(value) in self._leafless:
            return self._leafless.get(id(value), value)
        leaves = self._leaves
        self._open.add(id(value))
        items = items_of(value)
        positions = list(compress(range(len(items)), compound_mask(items)))
        self._budget.spend(len(positions), len(path), on=value)
        changed = self._copy_mutable and is_mutable(value)
        keys = keys_of(value) if positions else ()
        for position in positions:
            item = self.visit(items[position], (*path, keys[position]))
            changed |= item is not items[position]
            items[position] = item
        self._open.remove(id(value))
        result = rebuild(value, items) if changed else value
        if self._leaves == leaves:
            self._leafless[id(value)] = result
        return result


def leaves_of(value: Any, *, tuples_only: bool = False) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    transform(value, found.setdefault, tuples_only=tuples_only)
    return found


def tensors_in(value: Any) -> dict[Path, Tensor]:
    """The tensors in a value, by path. Empty if it is beyond the limits."""
    found: dict[Path, Tensor] = {}
    try:
        return found if _find_few_tensors(value, (), found) else _find_tensors(value)
    except TooLarge:
        return {}


def _find_few_tensors(value: Any, path: Path, found: dict[Path, Tensor]) -> bool:
    """The quick way, for a call's arguments. False for all but small, shallow, plain containers."""
    kind = type(value)
    if kind is tuple or kind is dict:
        if len(value) > 16 or len(path) > 2:
            return False
        for key, item in value.items() if kind is dict else enumerate(value):
            if not _find_few_tensors(item, (*path, key), found):
                return False
    elif issubclass(kind, Tensor):
        found[path] = value
    elif issubclass(kind, _CONTAINERS):
        return False
    return True


def _find_tensors(value: Any) -> dict[Path, Tensor]:
    return {path: item for path, item in leaves_of(value).items() if is_tensor(item)}


def map_tensors(value: Any, function: Callable[[Tensor], Any]) -> Any:
    """``value`` with ``function`` applied to its tensors, through tuples, lists and dicts."""
    return transform(value, lambda path, item: function(item) if is_tensor(item) else item)


def moved_to(tensor: Tensor, device: torch.device) -> Tensor:
    """Host tensors stay where they are."""
    return tensor if tensor.device.type != device.type else tensor.to(device)


def weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """The mean of numbers, or of tensors on one device. Equal values give exactly that value."""
    first, total = values[0], sum(weights)
    mean = sum(value * (weight / total) for value, weight in zip(values, weights, strict=True))
    if not is_tensor(mean):
        return first if not is_array(mean) and all(value == first for value in values) else mean
    tensors = [torch.as_tensor(value, device=mean.device) for value in values]
    equal = torch.stack([tensor == tensors[0] for tensor in torch.broadcast_tensors(*tensors)]).all(0)
    # Rounding is corrected in the value only: the gradient must still reach every replica.
    rounding = (tensors[0] - mean).detach()
    return mean + torch.where(equal & rounding.isfinite(), rounding, 0)
