"""Bringing a call's tensors to device 0, and its outputs to where they are wanted. Nothing else is changed."""

import copy
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from dp_patch._common.values import fields_of, identical, is_atomic, is_container, is_tensor, items_of, rebuild
from dp_patch._sharded.tensor import map_operands, operands_in

_DEVICE_MISMATCH = re.compile(r"device|should be the same|cpu", re.IGNORECASE)
_IN_PLACE = re.compile(r"__setitem__|__set__|__i(?!nt|nvert|ndex|ter)\w+__|\w*[^_]_")
_DEEPEST = 16


def map_tensors(function: Callable[[Tensor], Tensor], value: Any, *, in_objects: bool = False) -> Any:
    """Through containers and dataclasses, and on request other objects. One in which nothing changes is kept."""
    return _Walk(function, in_objects).visit(value, 0)


class _Walk:
    def __init__(self, function: Callable[[Tensor], Tensor], in_objects: bool) -> None:
        self._function, self._in_objects = function, in_objects
        self._done: dict[int, tuple[Any, Any]] = {}

    def visit(self, item: Any, depth: int) -> Any:
        if is_atomic(item) or depth > _DEEPEST:
            return item
        if id(item) not in self._done:
            self._done[id(item)] = item, item  # for a value that contains itself
            self._done[id(item)] = item, self._convert(item, depth + 1)
        return self._done[id(item)][1]

    def _convert(self, item: Any, depth: int) -> Any:
        if is_tensor(item):
            return self._function(item)
        if type(item) is PackedSequence:  # whose batch sizes belong on the host
            data = self.visit(item.data, depth)
            orders = [self.visit(own, depth) for own in item[2:]]
            return item if data is item.data else PackedSequence(data, item.batch_sizes, *orders)
        result = item
        if is_container(item):
            old = items_of(item)
            new = [self.visit(own, depth) for own in old]
            result = item if identical(old, new) else rebuild(item, new)
        if dataclasses.is_dataclass(type(item)) or (self._in_objects and _is_record(item)):
            for name, own in fields_of(item).items():
                if (converted := self.visit(own, depth)) is not own:
                    result = copy.copy(item) if result is item else result
                    object.__setattr__(result, name, converted)
        return result


def _is_record(value: object) -> bool:
    return not callable(value) and not issubclass(type(value), nn.Module | type(torch))


def tensors_among(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, value)  # type: ignore[func-returns-value]
    return found


def brought_to_device_0(arguments: Any, tensors: Sequence[Tensor], device_0: torch.device) -> Any:
    """A CPU tensor beside one on a GPU is likely to be meant for the CPU, as lengths are. It moves when it has to."""
    devices = {tensor.device for tensor in tensors}
    stay = {device_0, torch.device("cpu")} if any(device.type == device_0.type for device in devices) else {device_0}
    if devices <= stay:
        return arguments
    return map_tensors(lambda tensor: tensor if tensor.device in stay else tensor.to(device_0), arguments)


def host_operands_moved(
    error: RuntimeError, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]] | None:
    """The arguments for a second try, if the operator failed because some are on the CPU and some are not."""
    operands = operands_in((args, kwargs))
    device = next((tensor.device for tensor in operands if not tensor.is_cpu), None)
    edits_first = _IN_PLACE.fullmatch(getattr(function, "__name__", ""))
    edited = operands_in((args[:1] if edits_first else (), kwargs.get("out")))
    if device is None or not _DEVICE_MISMATCH.search(str(error)) or not any(tensor.is_cpu for tensor in operands):
        return None
    if any(tensor.is_cpu for tensor in edited):  # the edit would go to a copy
        return None
    return map_operands(lambda tensor: tensor.to(device) if tensor.is_cpu else tensor, (args, kwargs))  # type: ignore[no-any-return]


def delivered(output: Any, device: torch.device) -> Any:
    """The output with whole tensors on another device than device 0."""
    return map_tensors(lambda tensor: tensor if tensor.is_cpu else tensor.to(device), output, in_objects=True)
