"""Bringing a call's tensors to device 0, and its outputs to where they are wanted. Nothing else is changed."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dp_patch import _torch
from dp_patch._common.arguments import Arguments, glance_at, map_and_list, map_arguments, replace_tensors, tensors_among
from dp_patch._common.placement import Placement
from dp_patch._common.snapshot import contents_of, put_back, still_has
from dp_patch._common.values import (
    is_mutable,
    is_tensor,
)
from dp_patch._sharded.operands import Keywords, find, map_operands
from dp_patch._sharded.parts import IN_GRAPH
from dp_patch._sharded.tensor import (
    has_stand_in,
    is_stand_in,
    plain_tensors_of,
    whole_with_attributes,
)
from dp_patch._transport.faults import check_copies

_DEVICE_MISMATCH = re.compile(r"device|should be the same|cpu", re.IGNORECASE)
_IN_PLACE = re.compile(r"__setitem__|__set__|__i(?!nt|nvert|ndex|ter)\w+__|\w*[^_]_")


@contextlib.contextmanager
def on_device_0(arguments: Arguments, device_0: torch.device, *, moves_all: bool = False) -> Iterator[Arguments]:
    """Give the arguments with their tensors on device 0, and afterwards pass on the edits of copied containers.

    A CPU tensor beside one on a GPU is likely to be meant for the CPU, as lengths are. It moves only when it has to.
    """
    devices = {tensor.device for tensor in tensors_among(arguments)}
    keeps_host = not moves_all and any(device.type == device_0.type for device in devices)
    stay = {device_0, torch.device("cpu")} if keeps_host else {device_0}
    if devices <= stay:
        yield arguments
        return
    with converted(arguments, lambda tensor: tensor if tensor.device in stay else tensor.to(device_0)) as moved:
        yield moved


@contextlib.contextmanager
def converted(arguments: Arguments, convert: Callable[[Tensor], Tensor]) -> Iterator[Arguments]:
    """Give the arguments with each tensor converted, and afterwards pass on the edits of copied containers."""
    moved, pairs = map_and_list(convert, arguments)
    originals = {id(copy): original for original, copy in pairs}
    # A container may have attributes beside its items.
    pairs += [
        (vars(original), vars(copy)) for original, copy in pairs if is_mutable(copy) and type(copy).__dictoffset__
    ]
    holders = [(original, copy, contents_of(copy)) for original, copy in pairs if not is_tensor(copy)]
    try:
        yield moved
    finally:
        for original, copy, before in holders:
            if not still_has(copy, before):  # what the forward has left alone stays where the caller had it
                put_back(original, [originals.get(id(item), item) for item in contents_of(copy)])


def edited_by(function: Any, args: Sequence[Any], kwargs: Keywords) -> list[Tensor]:
    """The operands that an operator edits, as far as torch's way of naming things tells."""
    edits_first = kwargs.get("inplace") or _IN_PLACE.fullmatch(getattr(function, "__name__", "").partition(".")[0])
    return find((args[:1] if edits_first else (), kwargs.get("out")), Tensor)


def may_hold_host_tensors(arguments: Any) -> bool:
    seen = glance_at(arguments)
    return not seen.is_complete or any(tensor.is_cpu for tensor in seen.tensors)


def host_operands_moved(error: RuntimeError, function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    """The arguments for a second try, if the operator failed because some are on the CPU and some are not.

    Otherwise it raises the error, which must be the one that is being handled.
    """
    operands = find((args, kwargs), Tensor)
    devices = [tensor.device for tensor in operands if not tensor.is_cpu]
    is_mixed = 0 < len(devices) < len(operands) and _DEVICE_MISMATCH.search(str(error))
    if not is_mixed or any(tensor.is_cpu for tensor in edited_by(function, args, kwargs)):  # an edit would go to a copy
        raise
    return map_operands(lambda tensor: tensor.to(devices[0]) if tensor.is_cpu else tensor, (args, kwargs))


class MovingHostTensors(TorchFunctionMode):
    """Gives the operators of a call on device 0 alone their second try."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            args, kwargs = host_operands_moved(error, func, args, kwargs)
        return func(*args, **kwargs)


def plain_outputs(output: Any) -> Any:
    """The output with plain tensors. One from which another was computed stays spread, to be differentiated against."""
    tensors = tensors_among(output)

    def plain(tensor: Tensor) -> Tensor:
        if not is_stand_in(tensor):
            return tensor
        if tensor._parts.state is IN_GRAPH and tensor._parts.requires_grad:
            others = [part for other in tensors if other is not tensor for part in plain_tensors_of(other)]
            if _torch.depends_on(others, tensor._parts.tensors):
                return tensor
        return whole_with_attributes(tensor)

    return replace_tensors(plain, output) if has_stand_in(tensors) else output


def to_output_device(output: Any, placement: Placement) -> Any:
    """Move the output to ``output_device``, as whole tensors. If that is device 0, it may stay spread."""
    device = _torch.output_device_of(placement.output_device, placement.devices[0])
    if device == placement.devices[0]:
        return output
    check_copies(*placement.devices, device)
    return map_arguments(lambda tensor: tensor if tensor.is_cpu else tensor.to(device), output, in_objects=True)
