"""A wrapper's call that has only the model's own device: no other is to be had, or the call is being recorded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._common.arguments import Arguments, map_arguments
from dp_patch._common.placement import Placement, check_devices
from dp_patch._exact.arguments import converted
from dp_patch._wrapper import machine


def call(wrapper: Any, arguments: Arguments, placement: Placement) -> Any:
    """Call the model with the arguments on its device, and bring the output to where it is wanted."""
    output = _call_model(wrapper, arguments, placement)
    if placement.output_device is None:
        return output
    target = _torch.output_device_of(placement.output_device, wrapper.src_device_obj)
    is_on_a_gpu = any(device.type != "cpu" for device in placement.devices)  # then CPU tensors are meant for the CPU
    return map_arguments(
        lambda tensor: tensor if is_on_a_gpu and tensor.is_cpu else tensor.to(target), output, in_objects=True
    )


def record(wrapper: Any, arguments: Arguments) -> Any:
    """The call for a tracer or an exporter, whose program is to name no other device than the model's."""
    if not wrapper.device_ids:
        return arguments.pass_to(wrapper.module)
    placement = machine.fitted(machine.listed_placement(wrapper), wrapper.module)
    return _call_model(wrapper, arguments, placement._replace(devices=placement.devices[:1]))


def has_own_scatter(wrapper: Any) -> bool:
    """Whether it has a step that stock would run with one device too."""
    is_own = type(wrapper).scatter is not _torch.DataParallel.scatter or "scatter" in wrapper.__dict__
    return is_own and bool(wrapper.device_ids)


def mover_to(device: torch.device) -> Callable[[Tensor], Tensor]:
    """A recorder would note ``to`` even where it does nothing, and so tie its program to this device."""
    return lambda tensor: tensor if tensor.device == device else tensor.to(device)


def _call_model(wrapper: Any, arguments: Arguments, placement: Placement) -> Any:
    model = wrapper.module
    device = placement.devices[0] if placement.devices else wrapper.src_device_obj
    check_devices(_torch.weights_of(model), device)
    if not placement.devices:
        return arguments.pass_to(model)
    if device.type == wrapper.src_device_obj.type and has_own_scatter(wrapper):
        with machine.wrapper_for(wrapper, placement) as fitting:
            shards, keywords = fitting.scatter(*arguments, fitting.device_ids)
        return model(*shards[0], **keywords[0]) if shards or keywords else model()
    with converted(arguments, mover_to(device)) as arguments:
        return arguments.pass_to(model)
