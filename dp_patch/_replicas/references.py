"""Making what points at one module tree point at another.

Translation has two steps. ``trace`` finds the objects inside a value that lead to a member of the tree.
A ``Translator`` then copies exactly those, so that everything else stays shared.
"""

import functools
import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from types import BuiltinMethodType, CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from dp_patch import _torch
from dp_patch._state.values import (
    Budget,
    compound_mask,
    empty,
    fields_of,
    fill,
    is_mutable,
    is_tensor,
    rebuild,
    shallow_copy,
)

# The compiler traces by patching torch for the whole process, so compiled replicas take turns.
_compiled_turn = threading.RLock()
_COORDINATORS = ("Trainer", "Logger", "Optimizer")


class _Kind(NamedTuple):
    """How to look into one type of object, and copy it. Mutable ones are made empty first, to allow cycles."""

    parts: Callable[[Any], Sequence[Any]]
    make: Callable[[Any, Sequence[Any]], Any] | None = None
    make_empty: Callable[[Any], Any] | None = None
    fill: Callable[[Any, Any, Sequence[Any]], object] | None = None


def _cell_parts(cell: CellType) -> Sequence[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _proxy_parts(proxy: Any) -> Sequence[Any]:
    try:
        return [proxy.__init__.__self__]
    except Exception:
        return []


def _make_function(original: FunctionType, parts: Sequence[Any]) -> Callable[..., Any]:
    closure, defaults, keyword_defaults, attributes = parts
    function = FunctionType(original.__code__, original.__globals__, original.__name__, defaults, closure)
    function.__kwdefaults__, function.__dict__ = keyword_defaults, attributes
    for name in ("__qualname__", "__module__", "__doc__"):
        setattr(function, name, getattr(original, name))
    return _taking_turns(function) if _torch.is_compiled(original) else function


def _taking_turns(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with _compiled_turn:
            return function(*args, **kwargs)

    call.__wrapped__ = function  # type: ignore[attr-defined]
    return call


def _make_partial(original: Any, parts: Sequence[Any]) -> Any:
    partial = functools.partial.__new__(type(original), parts[0])
    partial.__setstate__(tuple(parts))
    return partial


def _empty_container(original: Any) -> Any:
    container = shallow_copy(original)
    empty(container)
    return container


def _fill_container(copy: Any, original: Any, parts: Sequence[Any]) -> None:
    is_dict = issubclass(type(original), dict)
    fill(copy, zip(parts[: len(parts) // 2], parts[len(parts) // 2 :], strict=True) if is_dict else parts)


def _empty_object(original: Any) -> Any:
    return SimpleNamespace() if type(original) is SimpleNamespace else object.__new__(type(original))


def _fill_object(copy: Any, original: Any, parts: Sequence[Any]) -> None:
    for name, item in zip(fields_of(original), parts, strict=True):
        object.__setattr__(copy, name, item)


_PROXY = _Kind(_proxy_parts, lambda proxy, parts: weakref.proxy(parts[0]))
_COLLECTION = _Kind(list, None, _empty_container, _fill_container)
_OBJECT = _Kind(lambda value: list(fields_of(value).values()), None, _empty_object, _fill_object)
_KINDS: dict[type, _Kind] = {
    MethodType: _Kind(lambda method: [method.__func__, method.__self__], lambda method, parts: MethodType(*parts)),
    BuiltinMethodType: _Kind(
        lambda method: [method.__self__], lambda method, parts: getattr(parts[0], method.__name__)
    ),
    FunctionType: _Kind(lambda f: [f.__closure__, f.__defaults__, f.__kwdefaults__, f.__dict__], _make_function),
    CellType: _Kind(
        _cell_parts, None, lambda cell: CellType(), lambda new, old, parts: setattr(new, "cell_contents", *parts)
    ),
    functools.partial: _Kind(
        lambda partial: [partial.func, partial.args, partial.keywords, vars(partial)], _make_partial
    ),
    weakref.WeakMethod: _Kind(lambda method: [method()], lambda method, parts: weakref.WeakMethod(parts[0])),
    weakref.ReferenceType: _Kind(lambda reference: [reference()], lambda reference, parts: weakref.ref(parts[0])),
    weakref.ProxyType: _PROXY,
    weakref.CallableProxyType: _PROXY,
    tuple: _Kind(list, rebuild),
    frozenset: _Kind(list, lambda original, parts: frozenset(parts)),
    list: _COLLECTION,
    deque: _COLLECTION,
    set: _COLLECTION,
    dict: _Kind(lambda table: [*table.keys(), *table.values()], None, _empty_container, _fill_container),
}


def _kind_of(value: object, objects: Collection[int]) -> _Kind | None:
    for base in type(value).__mro__:
        if base in _KINDS:
            return _KINDS[base]
    if id(value) in objects:
        return _OBJECT
    # A decorator written as a class is a function in all but type.
    is_decorator = callable(value) and not is_tensor(value) and "__wrapped__" in fields_of(value)
    return _OBJECT if is_decorator and _can_copy(value) else None


def _can_copy(value: object) -> bool:
    try:
        return not hasattr(type(value), "__del__") and _empty_object(value) is not None
    except TypeError:
        return False


def is_helper(value: object, is_member: Callable[[object], bool]) -> bool:
    """Whether this is an object that directly holds a member of the tree, and should follow the replica."""
    if _kind_of(value, ()) or is_tensor(value) or is_member(value):
        return False
    fields = list(fields_of(value).values())
    fields = list(compress(fields, compound_mask(fields)))
    if not any(is_member(_referent(field)) for field in fields):
        return False
    # What runs the training must see every replica's calls, even if it holds the model too.
    coordinates = any(kind.__name__.endswith(_COORDINATORS) for kind in type(value).__mro__) or any(
        issubclass(type(item), torch.optim.Optimizer | torch.nn.DataParallel) for item in (value, *fields)
    )
    return not coordinates and not issubclass(type(value), logging.Logger) and _can_copy(value)


def _referent(value: Any) -> Any:
    if type(value) in (MethodType, weakref.ReferenceType, *weakref.ProxyTypes):
        return [None, *_KINDS[type(value)].parts(value)][-1]
    return value


class Route(NamedTuple):
    """The objects inside a value that lead to the tree, by ``id``. Empty if nothing does."""

    objects: dict[int, Any]
    kinds: dict[int, _Kind]

    def __bool__(self) -> bool:
        return bool(self.objects)

    def mutable(self) -> list[int]:
        """The objects whose copies can be written to."""
        return [key for key in self.objects if key in self.kinds and self.kinds[key].fill]


def trace(
    value: Any, is_member: Callable[[object], bool], helpers: Collection[int] = (), shared: dict[int, Any] | None = None
) -> Route:
    """Find the ways from ``value`` to the tree.

    Args:
        value: where to start.
        is_member: recognises the ends of the ways.
        helpers: the ids of the ordinary objects to look into.
        shared: containers known to lead nowhere, which are skipped. More are added, so that a huge one
            is looked through once.

    Raises:
        TooLarge: beyond the limits.
    """
    budget = Budget()
    seen: dict[int, Any] = {id(value): value}
    kinds: dict[int, _Kind] = {}
    holders: dict[int, list[int]] = {}
    reached: list[int] = []
    pending = deque([(value, 0)])
    while pending:
        node, depth = pending.popleft()
        if is_member(node):
            reached.append(id(node))
        elif not (shared and id(node) in shared) and (kind := _kind_of(node, helpers)):
            kinds[id(node)] = kind
            parts = kind.parts(node)
            parts = list(compress(parts, compound_mask(parts)))
            budget.spend(len(parts), depth)
            for part in parts:
                holders.setdefault(id(part), []).append(id(node))
                if id(part) not in seen:
                    seen[id(part)] = part
                    pending.append((part, depth + 1))
    route: dict[int, Any] = {}
    while reached:
        key = reached.pop()
        if key not in route:
            route[key] = seen[key]
            reached += holders.get(key, ())
    if shared is not None and route:
        beside = (key for key in kinds if key not in route and not route.keys().isdisjoint(holders[key]))
        shared.update((key, seen[key]) for key in beside if is_mutable(seen[key]))
    return Route(route, kinds)


class Translator:
    """Copies routes onto another tree.

    Attributes:
        made: each object that was copied, with its copy, by the original's ``id``.
    """

    def __init__(self, counterpart: Callable[[object], Any]) -> None:
        self._counterpart = counterpart
        self.made: dict[int, tuple[Any, Any]] = {}

    def translate(self, value: Any, route: Route) -> Any:
        if id(value) in self.made:
            return self.made[id(value)][1]
        if id(value) not in route.objects:
            return value
        kind = route.kinds.get(id(value))
        if kind is None:
            return self._counterpart(value)
        if kind.make_empty and kind.fill:
            copy = kind.make_empty(value)
            self.made[id(value)] = value, copy
            kind.fill(copy, value, [self.translate(part, route) for part in kind.parts(value)])
            return copy
        assert kind.make
        parts = [self.translate(part, route) for part in kind.parts(value)]
        if id(value) not in self.made:  # a cycle through its parts may have copied it meanwhile
            self.made[id(value)] = value, kind.make(value, parts)
        return self.made[id(value)][1]

    def dismantle(self) -> None:
        """Empty the copies, so that cycles among them do not wait for the garbage collector."""
        for _, copy in self.made.values():
            if type(copy) is CellType:
                copy.cell_contents = None
            elif is_mutable(copy):
                empty(copy)
            elif type(copy) is not FunctionType and _kind_of(copy, ()) in (None, _OBJECT):
                for name in fields_of(copy):
                    object.__setattr__(copy, name, None)
        self.made.clear()
