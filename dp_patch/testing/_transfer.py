"""Copying a tensor to another device, and its gradient back."""

from typing import Any

import torch
from torch import Tensor

from ._machine import Machine


def move(machine: Machine, tensor: Tensor, device: int, **options: Any) -> Tensor:
    """`tensor.to(...)`, for a device index or `HOST`. The options are `to`'s keyword arguments."""
    source = machine.memory.device_of(tensor)
    with torch._C.DisableTorchFunction():
        if source == device and tensor.is_cpu:
            return tensor.to(**options)  # type: ignore[no-any-return]
        with machine.creating_on(device):
            result: Tensor = tensor.to("cpu", **{**options, "copy": True})
        if result.grad_fn is not None and tensor.is_cpu:

            def move_back(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
                return tuple(g if g is None or not machine.running else move(machine, g, source) for g in gradients)

            # Autograd sees a copy from the CPU to the CPU, and would leave the gradient where it is.
            result.grad_fn.register_hook(move_back)
    return result
