"""Making what points at one module tree point at another.

Translation has two steps. A ``Tracer`` finds the objects inside a value that lead to a member of the model.
A ``Translator`` then copies exactly those, so that everything else stays shared.
"""

import dataclasses
import functools
import logging
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from itertools import compress, islice
from types import BuiltinMethodType, CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from dp_patch import _python, _torch
from dp_patch._common.values import (
    compound_mask,
    empty,
    fields_of,
    fill,
    is_container,
    is_mutable,
    is_tensor,
    items_of,
    rebuild,
    shallow_copy,
)
from dp_patch._common.walk import Budget, TooLarge
from dp_patch._replicas.running import current_replica

# What holds one of these runs the training, and must see every replica's calls, even if it holds the model too.
_TRAINING = (torch.optim.Optimizer, _torch.DataParallel, torch.utils.data.DataLoader)
_LONG = 64
_GROWING = frozenset(map(id, (list, deque, dict, defaultdict, OrderedDict)))  # by id, since a class can be unhashable
_MOST_REMEMBERED = 256
_MARKED = 256  # items at each end of a long container


class _Kind(NamedTuple):
    """How to look into one type of object, and copy it. Mutable ones are made empty first, to allow cycles."""

    parts: Callable[[Any], Sequence[Any]]
    make: Callable[[Any, Sequence[Any]], Any] | None = None
    make_empty: Callable[[Any], Any] | None = None
    fill: Callable[[Any, Any, Sequence[Any]], object] | None = None


def contents_of_cell(cell: CellType) -> Sequence[Any]:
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
    """The compiler traces by patching torch for the whole process, so the compiled replicas of a model take turns."""

    def call(*args: Any, **kwargs: Any) -> Any:
        running = current_replica()
        if running is None:
            return function(*args, **kwargs)
        with _python.lock_for("compiled", id(running.sources[0])):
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
        contents_of_cell, None, lambda cell: CellType(), lambda new, old, parts: setattr(new, "cell_contents", *parts)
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
_KINDS_BY_ID = {id(base): kind for base, kind in _KINDS.items()}  # a class can be unhashable


def _kind_of(value: object, objects: Collection[int]) -> _Kind | None:
    for base in map(id, type(value).__mro__):
        if base in _KINDS_BY_ID:
            return _KINDS_BY_ID[base]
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
    """Whether this is an object that directly holds a member of the model, and should follow the replica."""
    if _kind_of(value, ()) or is_tensor(value) or is_member(value):
        return False
    fields = list(fields_of(value).values())
    fields = list(compress(fields, compound_mask(fields)))
    if not any(is_member(_referent(field)) for field in fields):
        return False
    inside = (item for field in fields if is_container(field) and len(field) <= _LONG for item in items_of(field))
    coordinates = any(issubclass(type(item), _TRAINING) for item in (value, *fields, *inside))
    return not coordinates and not issubclass(type(value), logging.Logger) and _can_copy(value)


def _referent(value: Any) -> Any:
    if type(value) in (MethodType, weakref.ReferenceType, *weakref.ProxyTypes):
        return [None, *_KINDS[type(value)].parts(value)][-1]
    return value


@dataclasses.dataclass
class _Search:
    """What has come of searching a long container.

    Attributes:
        length: how many items it had.
        marks: the ids of the first and the last of those, by which it is recognised.
        inside: the ids of all that was found in it.
    """

    length: int = 0
    marks: list[int] = dataclasses.field(default_factory=list)
    inside: set[int] = dataclasses.field(default_factory=set)
    leads_to_model: bool = False
    is_too_large: bool = False


class SearchedContainers:
    """How far long lists and dicts have been searched, so that a later search starts there.

    A hook for one step often closes over the results of all steps so far. They are not kept alive.
    """

    def __init__(self) -> None:
        self._searches: dict[int, _Search] = {}  # by the container's id

    def resume(self, container: Any) -> tuple[_Search, list[Any]]:
        """The search so far, and the items that it has not covered. It is forgotten until :meth:`note` is called."""
        search = self._searches.pop(id(container), None)
        if search is None or search.length > len(container) or search.marks != _marks_of(container, search.length):
            search = _Search()
        added = len(container) - search.length
        search.length, search.marks = len(container), _marks_of(container, len(container))
        return search, [item for column in _columns_of(container) for item in islice(reversed(column), added)]

    def note(self, container: Any, search: _Search) -> None:
        if len(self._searches) >= _MOST_REMEMBERED:
            self._searches.clear()
        self._searches[id(container)] = search

    def forget(self, containers: Collection[int]) -> None:
        self._searches = {key: search for key, search in self._searches.items() if key not in containers}

    def forget_holders_of(self, *groups: Collection[int]) -> None:
        """Forget the searches that passed one of these objects, which may have joined the model since."""
        self.forget({key for key, search in self._searches.items() if not all(map(search.inside.isdisjoint, groups))})


def _columns_of(container: Any) -> Sequence[Any]:
    return (dict.keys(container), dict.values(container)) if issubclass(type(container), dict) else (container,)


def _marks_of(container: Any, length: int) -> list[int]:
    """The ids of the items at both ends of a container, as it was when it had this length."""
    added, marks = len(container) - length, list[int]()
    for column in _columns_of(container):
        marks += map(id, islice(column, min(length, _MARKED)))
        marks += map(id, islice(reversed(column), added, added + _MARKED))
    return marks


class Tracer:
    """Finds the ways from values to the model. It looks into each object once, however many values hold it.

    Args:
        is_member: recognises the ends of the ways.
        helpers: the ids of the ordinary objects to look into.
        known: containers that lead nowhere, by id. They are skipped.
        searched: for skipping the earlier items of long containers.

    Attributes:
        route: the objects that lead to the model, by id.
        kinds: for those that it has looked into, how they are copied.
    """

    def __init__(
        self,
        is_member: Callable[[object], bool],
        helpers: Collection[int] = (),
        known: dict[int, Any] | None = None,
        searched: SearchedContainers | None = None,
    ) -> None:
        self._is_member, self._helpers, self._known, self._searched = is_member, set(helpers), known or {}, searched
        self.route: dict[int, Any] = {}
        self.kinds: dict[int, _Kind] = {}
        self._seen: dict[int, Any] = {}
        self._holders: dict[int, list[int]] = {}
        self._too_large: dict[int, Any] = {}

    def trace(self, value: Any, *, may_be_helper: bool = False) -> bool:
        """Whether ``value`` leads to the model. ``may_be_helper`` is for one that nobody has judged yet.

        Raises:
            TooLarge: beyond the limits.
        """
        if id(value) not in self._seen:
            if may_be_helper and is_helper(value, self._is_member):
                self._helpers.add(id(value))
            found, edges = self._explore(value)
            self._seen.update(found)
            for holder, part in edges:
                self._holders.setdefault(part, []).append(holder)
            reached = [key for key, node in found.items() if self._is_member(node)]
            reached += [holder for holder, part in edges if part in self.route]
            while reached:
                if (key := reached.pop()) not in self.route:
                    self.route[key] = self._seen[key]
                    reached += self._holders.get(key, ())
        return id(value) in self.route

    def dead_ends(self) -> dict[int, Any]:
        """The containers that lie right beside the ways."""
        beside = (key for key, holders in self._holders.items() if not self.route.keys().isdisjoint(holders))
        return {key: self._seen[key] for key in beside if key not in self.route and is_mutable(self._seen[key])}

    def _explore(self, value: Any) -> tuple[dict[int, Any], list[tuple[int, int]]]:
        """The objects that have not been seen before, and which of them holds what."""
        budget, found, edges, pending = Budget(), {id(value): value}, [], deque([(value, 0)])
        try:
            while pending:
                node, depth = pending.popleft()
                if id(node) in self._too_large:
                    raise TooLarge
                if self._is_member(node) or id(node) in self._known or not (kind := _kind_of(node, self._helpers)):
                    continue
                self.kinds[id(node)] = kind
                if self._searched and _is_long(node) and self._leads_nowhere(node, self._searched, budget):
                    continue
                parts = kind.parts(node)
                parts = list(compress(parts, compound_mask(parts)))
                budget.spend(len(parts), depth)
                for part in parts:
                    edges.append((id(node), id(part)))
                    if id(part) not in found and id(part) not in self._seen:
                        found[id(part)] = part
                        pending.append((part, depth + 1))
        except TooLarge:
            self._too_large[id(value)] = value
            raise
        return found, edges

    def _leads_nowhere(self, container: Any, searched: SearchedContainers, budget: Budget) -> bool:
        """Search the items that a long container has gained, apart from whatever holds it this time."""
        (search, news), found = searched.resume(container), 0
        if news and not (search.leads_to_model or search.is_too_large):
            tracer = Tracer(self._is_member, self._helpers)
            try:
                search.leads_to_model = tracer.trace(news)
            except TooLarge:
                search.is_too_large = True
            if not search.leads_to_model:
                found = len(tracer._seen)
                search.inside.update(tracer._seen.keys() - {id(news)})
        searched.note(container, search)
        if search.is_too_large:
            raise TooLarge
        budget.spend(found, depth=0)
        return not search.leads_to_model


def _is_long(value: Any) -> bool:
    return id(type(value)) in _GROWING and len(value) > _LONG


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
            elif type(copy) is not FunctionType and _kind_of(copy, ()) in (None, _OBJECT):
                for name in fields_of(copy):
                    object.__setattr__(copy, name, None)
        self.made.clear()
        self.writable.clear()
