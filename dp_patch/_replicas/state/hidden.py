"""Finding the tensors inside objects that are neither merged nor moved, such as distributions and closures."""

import contextlib
import functools
import re
from collections import deque
from collections.abc import Iterator
from itertools import compress, islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeGuard

import torch
from torch import nn

from dp_patch._common.values import compound_mask, fields_of, is_container, is_tensor

_MOST_OBJECTS = 1000
_DEVICE_NAME = re.compile(r"(cuda|xpu|npu|mps):\d+")


def hidden_in(value: Any) -> Iterator[Any]:
    """The tensors and random generators that can be reached only by way of such an object."""
    pending, seen = deque([(value, False)]), set[int]()
    while pending and len(seen) < _MOST_OBJECTS:
        item, is_hidden = pending.popleft()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if is_tensor(item) or type(item) is torch.Generator:
            if is_hidden or not is_tensor(item):
                yield item
        elif not issubclass(type(item), (nn.Module, ModuleType)):
            parts = list(islice(_parts_of(item), _MOST_OBJECTS))
            pending += [(part, is_hidden or not is_container(item)) for part in compress(parts, compound_mask(parts))]


def is_bound_to_a_device(value: Any, other_than: torch.device | None = None) -> bool:
    """Whether another device could not work with this value, even after its plain tensors are moved."""
    if is_device_name(value):
        return value != str(other_than)
    devices = (item.device for item in hidden_in(value) if not isinstance(item, nn.Parameter))
    return any(device.type != "cpu" and device != other_than for device in devices)


def is_device_name(value: Any) -> TypeGuard[str]:
    return type(value) is str and _DEVICE_NAME.fullmatch(value) is not None


def _parts_of(item: Any) -> Iterator[Any]:
    if is_container(item) or type(item) is deque:
        yield from item.values() if issubclass(type(item), dict) else item
    elif type(item) is MethodType:
        yield item.__self__
    elif type(item) is functools.partial:
        yield from (item.func, item.args, item.keywords)
    elif type(item) is FunctionType:
        yield from item.__defaults__ or ()
        for cell in item.__closure__ or ():
            with contextlib.suppress(ValueError):  # the cell is empty
                yield cell.cell_contents
    else:
        yield from fields_of(item).values()
