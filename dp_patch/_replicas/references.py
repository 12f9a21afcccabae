"""Making what points at one module tree point at another.

Translation has two steps. A ``Tracer`` finds the objects inside a value that lead to a member of the model.
A ``Translator`` then copies exactly those, so that everything else stays shared.
"""

import functools
import logging
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, compress, islice
from types import BuiltinMethodType, CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from dp_patch import _python, _torch
from dp_patch._common.cache import Cache
from dp_patch._common.values import (
    compound_mask,
    empty,
    fields_of,
    fill,
    is_atomic,
    is_container,
    is_mutable,
    is_tensor,
    items_of,
    rebuild,
    shallow_copy,
)
from dp_patch._common.walk import MAX_ITEMS, Budget, TooLarge
from dp_patch._replicas.running import current_replica

# What holds one of these runs the training, and must see every replica's calls, even if it holds the model too.
_TRAINING = (torch.optim.Optimizer, _torch.DataParallel, torch.utils.data.DataLoader)
_LONG = 64
_MARKED = 512  # parts at each end of a long container


Contents = Sequence[Any]  # what an object holds directly: its *parts*


class _Kind(NamedTuple):
    """How to look into one type of object, and copy it. Mutable ones are made empty first, to allow cycles."""

    parts: Callable[[Any], Contents]
    make: Callable[[Any, Contents], Any] | None = None
    make_empty: Callable[[Any], Any] | None = None
    fill: Callable[[Any, Any, Contents], object] | None = None


def _cell_parts(cell: CellType) -> Contents:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _proxy_parts(proxy: Any) -> Contents:
    try:
        return [proxy.__init__.__self__]
    except Exception:
        return []


def _make_function(original: FunctionType, parts: Contents) -> Callable[..., Any]:
    function = _python.copy_of_function(original, closure=parts[0])
    function.__defaults__, function.__kwdefaults__, function.__dict__ = parts[1:]
    return _taking_turns(function) if _torch.is_compiled(original) else function


def _taking_turns(function: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler traces by patching torch for the whole process, so the compiled replicas of a model take turns."""

    def call(*args: Any, **kwargs: Any) -> Any:
        running = current_replica()
        if running is None:
            return function(*args, **kwargs)
        with _python.lock_for("compiled", id(running.sources[0])):
            return function(*args, **kwargs)

    call.__wrapped__ = function  # type: ignore[attr-defined]
    return call


def _make_partial(original: Any, parts: Contents) -> Any:
    partial = functools.partial.__new__(type(original), parts[0])
    partial.__setstate__(tuple(parts))
    return partial


def _empty_container(original: Any) -> Any:
    container = shallow_copy(original)
    empty(container)
    return container


def _fill_dict(copy: Any, original: Any, parts: Contents) -> None:
    fill(copy, zip(parts[::2], parts[1::2], strict=True))  # keys and values alternate


def _empty_object(original: Any) -> Any:
    return SimpleNamespace() if type(original) is SimpleNamespace else object.__new__(type(original))


def _fill_object(copy: Any, original: Any, parts: Contents) -> None:
    for name, item in zip(fields_of(original), parts, strict=True):
        object.__setattr__(copy, name, item)


_PROXY = _Kind(_proxy_parts, lambda proxy, parts: weakref.proxy(parts[0]))
_COLLECTION = _Kind(list, None, _empty_container, lambda copy, original, parts: fill(copy, parts))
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
    dict: _Kind(lambda table: list(chain.from_iterable(table.items())), None, _empty_container, _fill_dict),
}


def _kind_of(value: object, objects: Collection[int] = ()) -> _Kind | None:
    """``objects`` are the ids of the ordinary objects that may be copied."""
    for base, kind in _KINDS.items():
        if issubclass(type(value), base):
            return kind
    if id(value) in objects:
        return _OBJECT
    # A decorator written as a class is a function in all but type.
    is_decorator = callable(value) and not is_tensor(value) and "__wrapped__" in fields_of(value)
    return _OBJECT if is_decorator and _can_copy(value) else None


def parts_of(value: object) -> Contents:
    """What a container, a function or any other object holds directly."""
    return (_kind_of(value) or _OBJECT).parts(value)


def reachable(value: Any, parts: Callable[[Any], Contents], most: int) -> Iterator[Any]:
    """The value, its ``parts``, theirs and so on, each once and the nearest first. Numbers and strings are left out."""
    found = [value]
    seen = {id(value)}
    for item in found:
        yield item
        inner = parts(item)[:most]
        for part in compress(inner, compound_mask(inner)):
            if id(part) not in seen and len(seen) < most:
                seen.add(id(part))
                found.append(part)


def _can_copy(value: object) -> bool:
    try:
        return not hasattr(type(value), "__del__") and _empty_object(value) is not None
    except TypeError:
        return False


def is_helper(value: object, is_member: Callable[[object], bool]) -> bool:
    """Whether this is an object that directly holds a member of the model, and should follow the replica."""
    if is_atomic(value) or is_tensor(value) or _kind_of(value) or is_member(value):
        return False
    fields = parts_of(value)
    fields = list(compress(fields, compound_mask(fields)))
    if not any(is_member(_referent(field)) for field in fields):
        return False
    inside = (item for field in fields if is_container(field) and len(field) <= _LONG for item in items_of(field))
    coordinates = any(issubclass(type(item), _TRAINING) for item in (value, *fields, *inside))
    return not coordinates and not issubclass(type(value), logging.Logger) and _can_copy(value)


def _referent(value: Any) -> Any:
    if type(value) in (MethodType, weakref.ReferenceType, *weakref.ProxyTypes):
        return [None, *parts_of(value)][-1]
    return value


class Tracer:
    """Finds the ways from values to the model. It looks into each object once, however many values hold it.

    Args:
        is_member: recognises the ends of the ways.
        helpers: the ids of the ordinary objects to look into.
        known: the ids of objects that are not looked into.
        searched: how far long containers have been searched in vain, since a hook for one step often closes over the
            results of all steps so far. It is kept up to date. By id, and keeping nothing alive: the number of parts,
            their marks, and the ids of all that was found in them.

    Attributes:
        route: the objects that lead to the model, by id.
        kinds: for those that it has looked into, how they are copied.
    """

    def __init__(
        self,
        is_member: Callable[[object], bool],
        helpers: Collection[int] = (),
        known: Collection[int] = (),
        searched: Cache | None = None,
    ) -> None:
        self._is_member = is_member
        self._helpers = set(helpers)
        self._known = known
        self._searched = searched
        self.route: dict[int, Any] = {}
        self.kinds: dict[int, _Kind] = {}
        self._seen: dict[int, Any] = {}
        self._holders: dict[int, list[int]] = {}  # by the id of what they hold
        self._too_large: dict[int, Any] = {}  # many layers may share such a value

    def trace(self, value: Any, *, may_be_helper: bool = False) -> bool:
        """Whether ``value`` leads to the model. ``may_be_helper`` is for one that nobody has judged yet.

        Raises:
            TooLarge: beyond the limits.
        """
        if id(value) not in self._seen:
            if may_be_helper and is_helper(value, self._is_member):
                self._helpers.add(id(value))
            try:
                self._explore(value)
            except TooLarge:
                self._too_large[id(value)] = value
                raise
        return id(value) in self.route

    def dead_ends(self) -> dict[int, Any]:
        """The containers that lie right beside the ways."""
        beside = (key for key, holders in self._holders.items() if not self.route.keys().isdisjoint(holders))
        return {key: self._seen[key] for key in beside if key not in self.route and is_mutable(self._seen[key])}

    def _explore(self, value: Any) -> None:
        """Go down through all that is new. Only if that succeeds, note it, and go back up from the ends."""
        budget = Budget()
        searched = self._searched
        found = {id(value): value}
        edges = []  # the id of an object, and of one of its parts
        searches = []
        reached = []
        pending = deque([(value, 0)])
        while pending:
            node, depth = pending.popleft()
            if id(node) in self._too_large:
                raise TooLarge
            if self._is_member(node):
                reached.append(id(node))
            elif id(node) not in self._known and (kind := _kind_of(node, self._helpers)):
                self.kinds[id(node)] = kind
                parts = kind.parts(node)
                if searched is not None and len(parts) > _LONG and is_mutable(node):
                    length, marks, inside = searched.get(id(node), (0, [], set()))
                    if _marks_of(parts[:length]) != marks:
                        length, inside = 0, set()
                    search = len(parts), _marks_of(parts), inside
                    parts = parts[length:]
                    searches.append((id(node), search, parts))
                parts = list(compress(parts, compound_mask(parts)))
                budget.spend(len(parts), depth)
                for part in parts:
                    edges.append((id(node), id(part)))
                    if id(part) not in found and id(part) not in self._seen:
                        found[id(part)] = part
                        pending.append((part, depth + 1))

        self._seen.update(found)
        for holder, part in edges:
            self._holders.setdefault(part, []).append(holder)
            if part in self.route:
                reached.append(holder)
        while reached:
            if (key := reached.pop()) not in self.route:
                self.route[key] = self._seen[key]
                reached += self._holders.get(key, ())
                if searched:
                    searched.pop(key, None)
        for key, search, news in searches:
            if searched is not None and key not in self.route:
                search[2].update(map(id, islice(reachable(news, self._parts_of, MAX_ITEMS + 1), 1, None)))
                searched[key] = search

    def _parts_of(self, value: Any) -> Contents:
        kind = _kind_of(value, self._helpers)
        return kind.parts(value) if kind else ()


def _marks_of(parts: Contents) -> list[int]:
    """The ids at both ends, by which the parts of a long container are recognised."""
    return list(map(id, chain(parts[:_MARKED], parts[-_MARKED:])))


class Translator:
    """Copies routes onto another model.

    Attributes:
        made: each object that was copied, with its copy, by the original's ``id``.
        writable: those copies that can be written to, in the order in which they were made.
    """

    def __init__(self, counterpart: Callable[[object], Any]) -> None:
        self._counterpart = counterpart
        self.made: dict[int, tuple[Any, Any]] = {}
        self.writable: list[Any] = []

    def translate(self, value: Any, tracer: Tracer) -> Any:
        if id(value) in self.made:
            return self.made[id(value)][1]
        if id(value) not in tracer.route:
            return value
        kind = tracer.kinds.get(id(value))
        if kind is None:
            return self._counterpart(value)
        if kind.make_empty and kind.fill:
            copy = kind.make_empty(value)
            self.made[id(value)] = value, copy
            self.writable.append(copy)
            kind.fill(copy, value, [self.translate(part, tracer) for part in kind.parts(value)])
            return copy
        assert kind.make
        parts = [self.translate(part, tracer) for part in kind.parts(value)]
        if id(value) not in self.made:  # a cycle through its parts may have copied it meanwhile
            self.made[id(value)] = value, kind.make(value, parts)
        return self.made[id(value)][1]

    def adopt(self, other: "Translator") -> None:
        """Answer for another's copies too. They go by their own ids, since the same objects may be copied here."""
        self.made.update((id(copy), (original, copy)) for original, copy in other.made.values())
        self.writable += other.writable

    def dismantle(self) -> None:
        """Empty the copies, so that cycles among them do not wait for the garbage collector."""
        for _, copy in self.made.values():
            if type(copy) is CellType:
                copy.cell_contents = None
            elif is_mutable(copy):
                empty(copy)
            elif type(copy) is not FunctionType and _kind_of(copy) in (None, _OBJECT):
                for name in fields_of(copy):
                    object.__setattr__(copy, name, None)
        self.made.clear()
        self.writable.clear()
