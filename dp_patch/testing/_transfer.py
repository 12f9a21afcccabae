"""Copying a tensor to another device, and its gradient back."""

from typing import Any

import torch
from torch import Tensor

from ._machine import Machine


def move(machine: Machine, tensor: Tensor, device: int, **options: Any) -> Tensor:
    """`tensor.to(device, **options)`, for a device index or `HOST`. Call it with the function mode off."""
    source = machine.memory.device_of(tensor)
    if source == device and tensor.is_cpu:
        return tensor.to(**options)  # type: ignore[no-any-return]
    with machine.creating_on(device):
        result: Tensor = tensor.to("cpu", **{**options, "copy": True})

    def move_back(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
        with torch._C.DisableTorchFunction():
            return tuple(g if g is None or not machine.running else move(machine, g, source) for g in gradients)

    if result.grad_fn is not None and tensor.is_cpu:
        # Autograd sees a copy from the CPU to the CPU, and would leave the gradient where it is.
        result.grad_fn.register_hook(move_back)
    return result
