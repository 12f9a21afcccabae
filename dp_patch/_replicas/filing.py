"""Hooks that file their results under a layer which they hold: ``results[layer] = output``.

On a replica, ``layer`` has to be the replica's, since the hook may use its weights. But the owner of ``results`` looks
under the source's. So the hook gets a view of that dict, which exchanges the two in keys and changes nothing else.
"""

import functools
import weakref
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, Sequence
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import wrapt
from torch import nn

from dp_patch import _torch
from dp_patch._common.values import fields_of, is_tensor
from dp_patch._common.walk import MAX_ITEMS
from dp_patch._replicas.layout import ModuleLayout
from dp_patch._replicas.references import Tracer, Translator, parts_of, reachable
from dp_patch._replicas.replica import Replica

Exchange = Callable[[Any], Any]  # of the layers in a key


def translate_hook(hook: Any, tracer: Tracer, translator: Translator, layout: ModuleLayout, replica: Replica) -> Any:
    """A replica's copy of a hook that ``tracer`` has traced."""
    variables = {id(value): value for value in reachable(hook, _variables_of, MAX_ITEMS) if not _has_variables(value)}
    viewed = set()
    if not layout.index.keys().isdisjoint(variables):  # it holds a layer
        viewed = {key for key, value in variables.items() if _may_be_filed_in(value, tracer, translator)}
    if not viewed:
        return translator.translate(hook, tracer)

    def counterpart(variable: Any) -> Any:
        if id(variable) not in viewed:
            return translator.translate(variable, tracer)
        to_source = functools.partial(_exchange, replica.index, layout.module_at)
        to_replica = functools.partial(_exchange, layout.index, replica.modules.__getitem__)
        return (_DictView if _is_dict(variable) else _View)(variable, to_source, to_replica)

    # A second translation copies the hook itself, as far down as its variables.
    replaced = viewed | (variables.keys() & tracer.route.keys())
    to_variables = Tracer(lambda node: id(node) in replaced, known=variables)
    to_variables.trace(hook)
    own = Translator(counterpart)
    copy = own.translate(hook, to_variables)
    translator.adopt(own)
    return copy


def _has_variables(value: Any) -> bool:
    if type(value) is FunctionType:
        return not _torch.is_compiled(value)
    return type(value) in (CellType, MethodType, functools.partial)


def _variables_of(value: Any) -> Sequence[Any]:
    """What a function has in its closure, its defaults and its bound arguments."""
    if not _has_variables(value):
        return ()
    if type(value) is CellType or type(value) is MethodType:
        return parts_of(value)
    # These lie in tuples and dicts, beside the function of a partial.
    return [item for part in parts_of(value) for item in ([part] if callable(part) else parts_of(part))]


def _may_be_filed_in(value: Any, tracer: Tracer, translator: Translator) -> bool:
    """Whether it is a dict, or an object that has one, and need not be each replica's own."""
    if id(value) in tracer.route:
        # Keys alone are no reason for a copy, in which results would be lost.
        is_copied = id(value) in translator.made or id(value) not in tracer.kinds
        return _is_dict(value) and not is_copied and tracer.route.keys().isdisjoint(map(id, value.values()))
    if callable(value) or is_tensor(value) or type(value) is ModuleType:
        return False
    return _is_dict(value) or any(map(_is_dict, fields_of(value).values()))


def _is_dict(value: Any) -> bool:
    return issubclass(type(value), dict | weakref.WeakKeyDictionary)


def _exchange(positions: Mapping[int, int], layer_at: Callable[[int], nn.Module], key: Any) -> Any:
    """From the layers of one tree, whose ``positions`` go by their ids, to those of another."""
    if type(key) is tuple:
        return tuple(_exchange(positions, layer_at, item) for item in key)
    return layer_at(positions[id(key)]) if id(key) in positions else key


class _View(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A shared object, whose dicts are views. wrapt keeps only names that begin with ``_self_`` on the proxy."""

    def __init__(self, shared: Any, to_source: Exchange, to_replica: Exchange) -> None:
        super().__init__(shared)
        self._self_to_source = to_source
        self._self_to_replica = to_replica

    def _self_view(self, value: Any) -> Any:
        if _is_dict(value):
            return _DictView(value, self._self_to_source, self._self_to_replica)
        return value

    def __getattr__(self, name: str) -> Any:
        return self._self_view(getattr(self.__wrapped__, name))


def _with_source_key(name: str) -> Callable[..., Any]:
    """A view's method for one of the dict's that takes a key first."""

    def method(view: _View, key: Any, *values: Any, **named: Any) -> Any:
        own = getattr(view.__wrapped__, name)
        return view._self_view(own(view._self_to_source(key), *map(_without_view, values), **named))

    return method


class _DictView(_View):
    """Each method is one call of the dict's own, so that it stays atomic among the replicas' threads."""

    __getitem__ = _with_source_key("__getitem__")
    __setitem__ = _with_source_key("__setitem__")
    __delitem__ = _with_source_key("__delitem__")
    __contains__ = _with_source_key("__contains__")
    get = _with_source_key("get")
    setdefault = _with_source_key("setdefault")

    def __iter__(self) -> Iterator[Any]:
        return iter(self.keys())

    def keys(self) -> KeysView[Any]:
        return dict(self.items()).keys()

    def items(self) -> ItemsView[Any, Any]:
        return {self._self_to_replica(key): value for key, value in list(self.__wrapped__.items())}.items()

    def pop(self, key: Any, *default: Any) -> Any:
        """What has left the dict gets no view, since the hook may hand it on."""
        return self.__wrapped__.pop(self._self_to_source(key), *default)

    def update(self, *others: Any, **named: Any) -> None:
        self.__wrapped__.update(*map(self._self_for_source, others), **named)

    def _self_for_source(self, items: Any) -> Any:
        if isinstance(items, Mapping):
            return {self._self_to_source(key): value for key, value in items.items()}
        return list(map(self._self_to_source, items))  # pairs, or a Counter's keys


def _without_view(value: Any) -> Any:
    return value.__wrapped__ if type(value) is _DictView else value
