"""What a rule may know of an operator's arguments, and the key under which its plan is kept.

A rule never sees a tensor, only its description. So a plan holds for every call that has the same key.
"""

import numbers
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch._common.values import identical, rebuild
from dp_patch._sharded.geometry import Layout
from dp_patch._sharded.parts import Parts
from dp_patch._sharded.tensor import Cover, Sharded

# Values of these types are equal only if they mean the same. Of 1, True and 1.0, or of 0.0 and -0.0, that is not so.
_THEIR_OWN_KEY = frozenset(
    {int, str, type(None), type(...), torch.Size, torch.dtype, torch.device, torch.memory_format, torch.layout}
)
Function = Callable[..., Any]
Keywords = dict[str, Any]
Kinds = type | tuple[type, ...]
_LONGEST_LIST = 128
UNKEYED = object()  # stands in a key for an argument that has none, so the plan serves this call alone


@dataclass(eq=False, slots=True)
class Operand:
    """A tensor among the arguments.

    Attributes:
        slot: its place in the list of the call's tensors.
        layout: how it is spread. None for a plain tensor.
        is_from_weights: it is one of the model's parameters or buffers, or was computed from those alone.
    """

    slot: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    layout: Layout | None = None
    is_parameter: bool = False
    is_from_weights: bool = False
    is_dense: bool = True

    @classmethod
    def spread(cls, slot: int, layout: Layout) -> "Operand":
        return cls(slot, layout.shape, layout.dtype, layout.partition.device_0, layout)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"


def key_of(
    values: Iterable[Any], tensors: list[Any], spread: list[Parts], from_weights: Container[int]
) -> tuple[Any, ...]:
    """All that :func:`describe` tells of these arguments, in a form that is quick to hash.

    Their tensors are added to ``tensors``, and the parts of the spread ones to ``spread``.
    """
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _THEIR_OWN_KEY:
            key.append(value)
        elif kind is Sharded:
            tensors.append(value)
            spread.append(parts := value._parts)
            key.append(parts.layout)
        elif kind is bool:
            key.append((value,))
        elif kind is float:
            key.append((kind, value.hex()))
        elif isinstance(value, Tensor):
            is_parameter = kind is nn.Parameter or issubclass(kind, nn.Parameter)
            if not is_parameter and issubclass(kind, Cover):
                raise RuntimeError("no rule can be told enough about a cover")
            tensors.append(value)
            key.append((value.shape, value.dtype, value.device, value.layout, is_parameter, id(value) in from_weights))
        elif isinstance(value, (list, tuple)):  # `list | tuple` would be built anew each time
            key.append((kind, key_of(value, tensors, spread, from_weights)))
            if len(value) > _LONGEST_LIST:
                key.append(UNKEYED)
        elif kind is slice:
            key.append((kind, key_of((value.start, value.stop, value.step), tensors, spread, from_weights)))
        else:
            key.append((kind, repr(value)) if isinstance(value, numbers.Number) else UNKEYED)
    return tuple(key)


def can_keep(key: tuple[Any, ...]) -> bool:
    """Whether a key tells all about its arguments."""
    return all(can_keep(entry) if type(entry) is tuple else entry is not UNKEYED for entry in key)


def describe(arguments: Any, from_weights: Container[int]) -> tuple[Any, list[Operand]]:
    """The arguments with an :class:`Operand` for each tensor, and the list of those."""
    operands: list[Operand] = []

    def operand_for(tensor: Any) -> Operand:
        if type(tensor) is Sharded:
            operand = Operand.spread(len(operands), tensor._parts.layout)
        else:
            operand = Operand(len(operands), tensor.shape, tensor.dtype, tensor.device, is_dense=is_dense(tensor))
            operand.is_parameter = issubclass(type(tensor), nn.Parameter)
            operand.is_from_weights = id(tensor) in from_weights
        operands.append(operand)
        return operand

    return replace(arguments, Tensor, operand_for), operands


def is_dense(tensor: Tensor) -> bool:
    """Whether it can be cut and copied like any other, being neither sparse nor quantized."""
    return tensor.layout is torch.strided and not tensor.is_quantized


def replace(value: Any, kind: Kinds, function: Callable[[Any], Any], *, copies_all: bool = True) -> Any:
    """Apply ``function`` to the instances of ``kind`` among an operator's arguments, in the order of their key.

    Args:
        copies_all: lists and tuples in which nothing changes are copied too. What is kept for later needs that, since
            the program may edit its lists. What is passed on to unknown code must stay the object that it was.
    """
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, (list, tuple)) and type(value) is not torch.Size:
        items = [replace(item, kind, function, copies_all=copies_all) for item in value]
        if copies_all or not identical(items, value):
            return items if isinstance(value, list) else tuple(items)
    elif type(value) is slice:
        return slice(*replace((value.start, value.stop, value.step), kind, function))
    elif type(value) is dict:
        return {name: replace(item, kind, function, copies_all=copies_all) for name, item in value.items()}
    return value


def find(value: Any, kind: Kinds) -> list[Any]:
    found: list[Any] = []
    replace(value, kind, found.append)
    return found


def map_operands(function: Callable[[Tensor], Any], value: Any) -> Any:
    return replace(value, Tensor, function, copies_all=False)


def with_originals(result: Any, originals: dict[int, Tensor]) -> Any:
    """An operator's result, with the original in place of each tensor whose id is among these."""
    if not originals:
        return result
    restored = map_operands(lambda tensor: originals.get(id(tensor), tensor), result)
    return rebuild(result, restored) if restored is not result and isinstance(result, tuple) else restored
