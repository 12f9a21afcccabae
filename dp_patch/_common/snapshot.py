"""What a call may change, as it was before the call. It tells what has changed, and takes the call back."""

import enum
import functools
import logging
import pickle
import random
import re
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, compress
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple
from weakref import ReferenceType

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._common.values import (
    compound_mask,
    empty,
    fields_of,
    fill,
    identical,
    is_array,
    is_dict,
    is_mutable,
    is_tensor,
)

_MOST_ITEMS = 50_000
_CLASS_STATE = frozenset({int, float, bool, list, dict, set, defaultdict, deque, Counter})
_TABLES = (*_torch.REGISTRIES, _torch.NON_PERSISTENT, *_torch.HOOKS)
_NO_STATE = frozenset({*_TABLES, *_torch.FLAT_WEIGHTS})
# They never change, or belong to the program and not to a model.
_NOT_ENTERED = (
    type,
    ModuleType,
    FunctionType,
    BuiltinFunctionType,
    ReferenceType,
    logging.Logger,
    re.Pattern,
    enum.Enum,
    str,
    int,
    float,
    slice,
    type(...),
    torch.device,
    torch.memory_format,
    torch.finfo,
    torch.qscheme,
)


class _Kept(NamedTuple):
    tensor: Tensor
    memory: Tensor
    values: Tensor
    history: Any

    def restore(self) -> None:
        """In its old memory, which views may share, and with no new version, which a waiting graph would refuse."""
        tensor = self.tensor
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            if self.history is None and tensor.grad_fn is not None and _torch.base_of(tensor) is tensor:
                tensor.detach_()
            tensor.data = self.memory
            self.memory.data.copy_(self.values)


class Snapshot:
    """Containers and objects are copied at once, one level each. Tensors wait for :meth:`keep`, as they may be large.

    Args:
        modules: whose attributes, tables and weights are covered, with all that the attributes hold.
        values: other things to cover, such as the arguments.
        classes: from :func:`classes_with_state`.
        left_out: the ids of objects that are not entered.

    Attributes:
        tensors: all that were met, by id.
        blind_spot: why a change could go unseen, if one could.
    """

    def __init__(
        self,
        device_0: torch.device,
        modules: Iterable[nn.Module] = (),
        values: Iterable[Any] = (),
        classes: Iterable["ClassState"] = (),
        left_out: Collection[int] = (),
    ) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.blind_spot: str | None = None
        self._contents: list[tuple[Any, list[Any]]] = []
        self._kept: list[_Kept] = []
        self._gradients: dict[Tensor, Tensor | None] = {}
        self.generators = Generators(device_0)
        modules = list(modules)
        # A lazy module cannot go back, and need not.
        held = [self._enter_module(module) for module in modules if not _torch.is_lazy(module)]
        for state in classes:
            held.append(contents := contents_of(state))
            self._contents.append((state, contents))
        self._enter(chain(values, *held), {*left_out, *map(id, modules)})

    def keep(self, tensors: Iterable[Tensor], device: str | None = None) -> None:
        """Copy these tensors, which are about to be edited."""
        with _torch.outside_inference_mode(grad=False):
            for tensor in tensors:
                if tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested or 0 in tensor.stride()):
                    self._kept.append(_Kept(tensor, tensor.detach(), tensor.to(device, copy=True), tensor.grad_fn))

    def keep_gradients(self) -> None:
        """Before a backward."""
        for tensor in self.tensors.values():
            if tensor.requires_grad and tensor.is_leaf and tensor not in self._gradients:
                self._gradients[tensor] = None if tensor.grad is None else tensor.grad.clone()

    def changes(self) -> list[tuple[Any, list[Any]]]:
        """Each container or object that has changed, with its earlier contents."""
        return [(holder, before) for holder, before in self._contents if not still_has(holder, before)]

    def can_restore(self) -> bool:
        """Not after an edit of a tensor that had a history, since its graph has recorded that."""
        return all(kept.history in (None, kept.tensor.grad_fn) for kept in self._kept)

    def restore(self) -> None:
        for holder, before in self.changes():
            put_back(holder, before)
        for kept in reversed(self._kept):
            kept.restore()
        for tensor, gradient in self._gradients.items():
            tensor.grad = gradient
        self.generators.restore()

    def _enter_module(self, module: nn.Module) -> list[Any]:
        attributes = vars(module)
        tables = [table for table in map(attributes.get, _TABLES) if is_mutable(table)]
        self._contents += [(table, contents_of(table)) for table in (attributes, *tables)]
        weights = (getattr(module, kind).values() for kind in (_torch.PARAMETERS, _torch.BUFFERS))
        return [*(value for name, value in attributes.items() if name not in _NO_STATE), *chain(*weights)]

    def _enter(self, values: Iterable[Any], seen: set[int]) -> None:
        level = list(values)
        room = _MOST_ITEMS
        while level:
            inner: list[Any] = []
            for value in compress(level, compound_mask(level)):
                if id(value) not in seen:
                    seen.add(id(value))
                    size = _size_of(value)
                    if size > room:
                        self.blind_spot = (
                            f"the model or an argument holds more than {_MOST_ITEMS:,} items, too many to compare"
                        )
                    else:
                        room -= size
                        inner += self._enter_one(value)
            level = inner

    def _enter_one(self, value: Any) -> Sequence[Any]:
        """Note its contents if those can change, and return what it holds."""
        kind = type(value)
        if is_tensor(value):
            self.tensors[id(value)] = value
        elif issubclass(kind, _NOT_ENTERED):
            return ()
        elif kind is MethodType:
            return [value.__self__]
        elif issubclass(kind, functools.partial):
            return [value.func, value.args, value.keywords]
        elif issubclass(kind, tuple | frozenset):
            return list(value)
        elif not (is_mutable(value) or is_array(value) or _is_written_in_python(kind)):
            self.blind_spot = f"the model or an argument holds a {kind.__name__}, in which an edit would not show"
            return ()
        contents = contents_of(holder := vars(value) if is_tensor(value) else value)
        self._contents.append((holder, contents))
        return [*contents, vars(value)] if is_mutable(value) and kind.__dictoffset__ else contents


class ClassState(NamedTuple):
    """The names of the numbers and containers that a class holds for all its instances."""

    kind: type
    names: list[str]


def classes_with_state(kinds: Iterable[type]) -> list[ClassState]:
    """Of these classes of module, and their bases."""
    own = {base for kind in set(kinds) for base in kind.__mro__ if not base.__module__.startswith("torch.")}
    states = [
        ClassState(
            base, [name for name, value in vars(base).items() if type(value) in _CLASS_STATE and name[:2] != "__"]
        )
        for base in own
    ]
    return [state for state in states if state.names]


class Generators:
    """The states of the global random generators at one moment: Python's, NumPy's, and torch's on the host.

    Args:
        devices: those whose generators are saved too. Exact calls leave all but device 0's as they were.
    """

    def __init__(self, *devices: torch.device) -> None:
        generators = torch.default_generator, *map(_torch.generator_of, devices)
        self._torch_states = {generator: generator.get_state() for generator in generators}
        self._python_state = random.getstate()
        self._numpy = sys.modules.get("numpy.random")
        self._numpy_state = self._pickled_numpy_state()

    def have_moved(self) -> bool:
        if not all(torch.equal(generator.get_state(), state) for generator, state in self._torch_states.items()):
            return True
        return random.getstate() != self._python_state or self._pickled_numpy_state() != self._numpy_state

    def restore(self) -> None:
        for generator, state in self._torch_states.items():
            generator.set_state(state)
        random.setstate(self._python_state)
        if self._numpy:
            self._numpy.set_state(pickle.loads(self._numpy_state))

    def _pickled_numpy_state(self) -> bytes:
        """It holds arrays, which `==` cannot compare."""
        return pickle.dumps(self._numpy and self._numpy.get_state(legacy=False))


def _size_of(value: Any) -> int:
    if is_array(value):
        return int(value.size)
    return len(value) if is_mutable(value) or issubclass(type(value), tuple | frozenset) else 0


def _is_written_in_python(kind: type) -> bool:
    """Whether an instance's attributes are all of its state, unlike a generator's, a file's or an iterator's."""
    if kind is object or kind.__name__ == "SimpleNamespace":
        return True
    has_native_base = any(type(vars(base).get("__new__")) is BuiltinFunctionType for base in kind.__mro__[:-1])
    return not has_native_base and bool(kind.__dictoffset__ or hasattr(kind, "__slots__"))


def contents_of(holder: Any) -> list[Any]:
    if is_dict(holder):
        return [*dict.keys(holder), *dict.values(holder)]
    if is_mutable(holder):
        return list(holder)
    if type(holder) is ClassState:
        return list(map(vars(holder.kind).get, holder.names))
    return [holder.tobytes()] if is_array(holder) else contents_of(fields_of(holder))


def as_dict(contents: Sequence[Any]) -> dict[Any, Any]:
    """The earlier contents of a dict, or the earlier attributes of an object."""
    middle = len(contents) // 2
    return dict(zip(contents[:middle], contents[middle:], strict=True))


def still_has(holder: Any, contents: list[Any]) -> bool:
    now = contents_of(holder)
    return identical(now, contents) or (is_array(holder) and now == contents)


def put_back(holder: Any, contents: list[Any]) -> None:
    if is_mutable(holder):
        empty(holder)
        fill(holder, as_dict(contents).items() if is_dict(holder) else contents)
    elif is_array(holder):
        holder.flat = sys.modules["numpy"].frombuffer(contents[0], holder.dtype)
    elif type(holder) is ClassState:
        for name, value in zip(holder.names, contents, strict=True):
            setattr(holder.kind, name, value)
    else:
        before = as_dict(contents)
        for name in fields_of(holder).keys() - before.keys():
            object.__delattr__(holder, name)
        for name, value in before.items():
            object.__setattr__(holder, name, value)
