"""The tensors that the model sees. They have the whole batch's shape, and no memory of their own.

See Note [The life of a spread tensor] in ``parts`` for what is behind them.
"""

import copy
import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from dp_patch import _sharded, _torch  # its neighbours import this module, so they are looked up late
from dp_patch._sharded import geometry, movement
from dp_patch._sharded.partition import Partition, Tensors
from dp_patch._sharded.parts import Parts

NO_MEMORY = (
    "dp_patch: native code asked for the memory of a tensor whose rows lie on several devices. If the kernel treats "
    "rows independently, give dp_patch.rowwise() the function that calls it, or that part of the model. Otherwise "
    "pass it tensor.as_subclass(torch.Tensor), which is whole."
)

# Every spread tensor, by its id. A WeakValueDictionary would add a tenth to the host time of each operator.
live: "dict[int, weakref.ref[StandIn]]" = {}

# All that may hold a part of one.
devices_in_use: set[torch.device] = set()

_NOWHERE: Any = None  # the partition of a tensor that was never spread


class PassesForShownClass(_torch.TensorMeta):
    """Makes ``type(x) == torch.Tensor`` hold. Each class keeps its own hash, so sets and dicts tell them apart."""

    __hash__ = type.__hash__

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is getattr(cls, "_shown_class", Tensor)


class StandIn(Tensor, metaclass=PassesForShownClass):
    """Stands for a tensor on device 0. Operators reach it through ``__torch_function__``, above autograd.

    What models ask for most is answered here at once. All else goes through ``dispatch``.
    """

    _parts: Parts

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """``type(x)(...)`` makes a plain tensor, as it does on one device."""
        return Tensor(*map(whole_of, args), **kwargs)

    def _in_own_class(self, whole: Tensor) -> Tensor:
        """The plain tensor, in the class that this one would have on one device."""
        return whole

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _sharded.dispatch.run_operator(func, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _sharded.native.run_below_autograd(func, args, kwargs or {})

    @staticmethod
    def _leave_devices() -> None:
        """Make every spread tensor whole. The simulator looks for this name, and calls it before its devices go."""
        for tensor in all_spread():
            tensor._parts.make_whole()
        devices_in_use.clear()

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        parts = self._parts
        if parts.on_measure:
            parts.on_measure()
        return parts.layout.shape if parts.whole is None else whole_for_tracer(self).shape

    @property
    def ndim(self) -> int:  # type: ignore[override]
        parts = self._parts
        return len(parts.layout.shape) if parts.whole is None else whole_for_tracer(self).ndim

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        parts = self._parts
        return parts.layout.dtype if parts.whole is None else parts.whole.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        parts = self._parts
        return parts.layout.partition.device_0 if parts.whole is None else parts.whole.device

    is_nested = False

    def size(self, dim: Any = None) -> Any:  # type: ignore[override]
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return self.shape.numel()

    def __len__(self) -> int:
        return self.shape[0] if self.shape else len(whole_of(self))

    def as_subclass(self, cls: Any) -> Any:
        return _sharded.subclasses.converted(self, cls)

    def tolist(self) -> Any:
        return Tensor.tolist(_whole_if_unasked(self))

    def numpy(self, **options: Any) -> Any:  # type: ignore[override]
        return Tensor.numpy(_whole_if_unasked(self), **options)

    def data_ptr(self) -> int:
        return Tensor.data_ptr(_whole_if_unasked(self))

    def record_stream(self, s: Any) -> None:
        self._parts.record_stream(s)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        whole = _with_own_attributes(self)
        if self.is_leaf and not self._parts.is_stored:
            whole.grad = None if self.grad is None else whole_of(self.grad)
        return copy.deepcopy(whole, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _with_own_attributes(self).__reduce_ex__(protocol)


class Sharded(StandIn):
    """The usual stand-in, and the only one that rules and plans get to see."""

    __slots__ = ("_parts",)

    def __getattr__(self, name: str) -> Any:
        """Complete an instance that torch has made from a plain tensor, as ``plain.as_subclass(type(x))`` does."""
        if name != "_parts":
            return object.__getattribute__(self, name)
        whole = _torch.plain_alias_of(self)
        self._parts = Parts((), geometry.Layout(whole.shape, whole.stride(), whole.dtype, 0, _NOWHERE))
        self._parts.set_whole(whole)
        note_live(self)
        return self._parts


class Cover(StandIn):
    """A stand-in that has to be of another class. It keeps a :class:`Sharded`, which takes its place in operators.

    There are two kinds: an instance of the batch's own subclass (``subclasses``), and an object that the program got
    as a plain buffer, and that has been spread since (``filling``).
    """

    _sharded_beneath: Sharded

    @property
    def _parts(self) -> Parts:  # type: ignore[override]
        return uncovered(self)._parts  # type: ignore[no-any-return]


_BENEATH = "_sharded_beneath"


def blank_cover(kind: type, tensor: Sharded) -> Any:
    """An instance of a class of covers that looks like this spread tensor to native code."""
    parts = tensor._parts
    return _torch.tensor_without_memory(kind, parts.shape, parts.layout.strides, parts.tensors[0], NO_MEMORY)


def put_over(cover: Cover, tensor: Sharded) -> None:
    object.__setattr__(cover, _BENEATH, tensor)
    note_live(cover)


def uncovered(value: Any) -> Any:
    """The :class:`Sharded` beneath a :class:`Cover`. Any other value is returned as it is."""
    if not issubclass(type(value), Cover):
        return value
    try:
        return object.__getattribute__(value, _BENEATH)
    except AttributeError:  # torch has made it from a plain tensor
        with _torch.natively(), _torch.keeping_history():
            tensor = _torch.plain_alias_of(value).as_subclass(Sharded)
            put_over(value, tensor)
        return tensor


def without_cover(value: Any) -> Any:
    """For code that knows only :class:`Sharded`. A cover that shows a class keeps that, and becomes whole for it."""
    return whole_of(value) if hasattr(type(value), "_shown_class") else uncovered(value)


def attributes_of(tensor: StandIn) -> dict[str, Any]:
    """Those that the program has set on it."""
    return {name: value for name, value in vars(tensor).items() if name != _BENEATH}


def _whole_if_unasked(tensor: StandIn) -> Tensor:
    """For a method that is no operator, and so has no ``__torch_dispatch__`` to fall back on."""
    return tensor if _torch.subclasses_are_asked() else whole_of(tensor)


def whole_with_attributes(tensor: StandIn) -> Tensor:
    whole: Tensor = whole_of(tensor)
    vars(whole).update(attributes_of(tensor))
    return whole


def _with_own_attributes(tensor: StandIn) -> Tensor:
    """The plain tensor that is saved or copied in its place."""
    parts = tensor._parts
    if parts.is_stored:  # the graph is the replicas', and stock would have copied nothing of it
        with torch.no_grad():
            whole: Tensor = parts.gather() if parts.whole is None else parts.whole.detach()
    else:
        whole = whole_of(tensor)
        whole = whole.detach().requires_grad_(tensor.requires_grad) if tensor.is_leaf else whole
    vars(whole).update(attributes_of(tensor))
    return whole


_set_parts = vars(Sharded)["_parts"].__set__  # past the patch on `Tensor.__setattr__`


def wrap(parts: Parts) -> Sharded:
    # It claims a gradient where the parts need one, so that native code leaves a trace that `native` can refuse.
    layout = parts.layout
    tensor: Sharded = _torch.tensor_without_memory(Sharded, layout.shape, layout.strides, parts.tensors[0], NO_MEMORY)
    _set_parts(tensor, parts)
    key = id(tensor)
    live[key] = weakref.ref(tensor, functools.partial(live.pop, key))  # `note_live`, without its frame
    return tensor


def note_live(tensor: StandIn) -> None:
    live[id(tensor)] = weakref.ref(tensor, functools.partial(live.pop, id(tensor)))


def is_stand_in(value: object) -> TypeGuard[StandIn]:
    return issubclass(type(value), StandIn)


def has_stand_in(values: Iterable[object]) -> bool:
    return any(issubclass(kind, StandIn) for kind in set(map(type, values)))  # without a Python call for each value


def all_spread() -> list[StandIn]:
    return [tensor for reference in list(live.values()) if (tensor := reference()) is not None]


def from_parts(tensors: Tensors, axis: int, partition: Partition) -> Sharded:
    devices_in_use.update(partition.places)
    return wrap(Parts(tensors, geometry.layout_of_parts(tensors, axis, partition)))


def spread_copy(tensor: Tensor, axis: int, partition: Partition) -> Sharded:
    """Of a tensor that device 0 has computed, so that the operators after it run on parts."""
    return from_parts(movement.copied_rows(tensor, axis, partition), axis, partition)


def parts_of(value: object) -> Parts | None:
    """Its parts, if this is a tensor that is still spread."""
    return value._parts if type(value) is Sharded and value._parts.whole is None else None


def whole_of(value: Any) -> Any:
    """The real tensor that stands behind a spread one from now on. Any other value is returned as it is."""
    if not issubclass(type(value), StandIn):
        return value
    value._parts.make_whole()
    return value._in_own_class(value._parts.whole)


def make_entries_whole(tables: Iterable[Any]) -> None:
    """Put the real tensor in the place of each spread one in these dicts."""
    for table in filter(None, tables):
        for name, value in table.items():
            if issubclass(type(value), StandIn):
                table[name] = whole_of(value)


def whole_for_tracer(tensor: StandIn) -> Tensor:
    """The whole tensor. After ``disable()`` no patch keeps the stand-in from being a trace's input, so link the two."""
    whole: Tensor = whole_of(uncovered(tensor)) if tensor._parts.whole is None else tensor._parts.whole
    if id(tensor) not in live and _torch.is_tracing():
        _torch.trace_as_same(tensor, whole)
    return whole


def plain_tensors_of(value: Any) -> Sequence[Any]:
    """Its parts if it is spread, and otherwise the plain value alone."""
    parts = parts_of(uncovered(value))
    return parts.tensors if parts else [whole_of(value)]


def example_of(tensor: Sharded) -> Tensor:
    """A plain tensor of the same dtype, layout and kind of device."""
    parts = tensor._parts
    return parts.tensors[0] if parts.whole is None else parts.whole
