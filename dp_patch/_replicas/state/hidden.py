"""Finding the tensors inside objects that are neither merged nor moved, such as distributions and closures."""

import re
import weakref
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from dp_patch._common.values import is_tensor
from dp_patch._common.walk import tensors_in
from dp_patch._replicas.references import parts_of, reachable

_MOST_OBJECTS = 1000
_NOT_ENTERED = (Tensor, nn.Module, ModuleType, type, weakref.ref, *weakref.ProxyTypes)


def hidden_in(value: Any) -> Iterator[Any]:
    """The tensors and random generators that can be reached only by way of such an object."""
    plain = set(map(id, tensors_in(value).values()))
    for item in reachable(value, _parts_of, _MOST_OBJECTS):
        if (is_tensor(item) and id(item) not in plain) or type(item) is torch.Generator:
            yield item


def is_bound_to_a_device(value: Any, other_than: torch.device | None = None) -> bool:
    """Whether another device could not work with this value, even after its plain tensors are moved."""
    if is_device_name(value):
        return value != str(other_than)
    devices = (item.device for item in hidden_in(value) if not isinstance(item, nn.Parameter))
    return any(device.type != "cpu" and device != other_than for device in devices)


def is_device_name(value: Any) -> TypeGuard[str]:
    return type(value) is str and re.fullmatch(r"(cuda|xpu|npu|mps):\d+", value) is not None


def _parts_of(item: Any) -> Sequence[Any]:
    return () if issubclass(type(item), _NOT_ENTERED) else parts_of(item)
