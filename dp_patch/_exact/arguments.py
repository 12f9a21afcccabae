"""Bringing a call's tensors to device 0, and its outputs to where they are wanted. Nothing else is changed."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from dp_patch import _torch
from dp_patch._common.arguments import map_arguments, tensors_among
from dp_patch._common.placement import Placement
from dp_patch._sharded.tensor import map_operands, operands_in

_DEVICE_MISMATCH = re.compile(r"device|should be the same|cpu", re.IGNORECASE)
_IN_PLACE = re.compile(r"__setitem__|__set__|__i(?!nt|nvert|ndex|ter)\w+__|\w*[^_]_")


def bring_to_device_0(arguments: Any, device_0: torch.device) -> Any:
    """A CPU tensor beside one on a GPU is likely to be meant for the CPU, as lengths are. It moves when it has to."""
    devices = {tensor.device for tensor in tensors_among(arguments)}
    stay = {device_0, torch.device("cpu")} if any(device.type == device_0.type for device in devices) else {device_0}
    if devices <= stay:
        return arguments
    return map_arguments(lambda tensor: tensor if tensor.device in stay else tensor.to(device_0), arguments)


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


def to_output_device(output: Any, placement: Placement) -> Any:
    """On device 0 the output may stay spread. Any other ``output_device`` gets whole tensors."""
    device = _torch.output_device_of(placement.output_device, placement.devices[0])
    if device == placement.devices[0]:
        return output
    return map_arguments(lambda tensor: tensor if tensor.is_cpu else tensor.to(device), output, in_objects=True)
