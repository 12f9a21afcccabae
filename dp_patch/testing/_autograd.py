"""Devices during backward.

Python code that autograd calls runs inside a call that the function mode is handling, so the mode is
off. And the engine, which sees CPU tensors, neither selects nor checks devices.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, Variable
from torch.autograd.function import BackwardCFunction

from ._machine import Machine, device_name
from ._memory import HOST, UNDECIDED, storage_of
from ._patches import Patches
from ._threads import taking_part
from ._transfer import move

_DEVICES = "simulated devices"


class _Engine:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.run_backward = taking_part()(engine.run_backward)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return values if isinstance(values, tuple) else (values,)


def install(patches: Patches, machine: Machine) -> None:
    memory = machine.memory
    apply = inspect.getattr_static(Function, "apply")

    def devices_of(values: tuple[Any, ...]) -> list[int]:
        return [memory.device_of(value) if isinstance(value, Tensor) else HOST for value in values]

    def input_devices(node: Any, args: tuple[Any, ...]) -> list[int]:
        """Undecided for an argument that a wrapper below ours has exchanged for another."""
        devices = devices_of(args)
        edges = (edge for edge, _ in node.next_functions)
        with torch._C.DisableTorchFunction():
            for position, arg in enumerate(args):
                if isinstance(arg, Tensor):
                    edge = next(edges, None)
                    is_leaf_of_edge = getattr(edge, "variable", None) is arg
                    if not is_leaf_of_edge and arg.grad_fn not in (edge, node):  # `node` if it was edited in place
                        devices[position] = UNDECIDED
        return devices

    def forward(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = apply.__get__(None, cls)(*args, **kwargs)
        if machine.running:
            outputs = _as_tuple(result)
            with torch._C.DisableTorchFunction():
                nodes = (output.grad_fn for output in outputs if isinstance(output, Tensor))
                node: Any = next((node for node in nodes if isinstance(node, cls._backward_cls)), None)
            if node is not None:
                node.metadata.setdefault(_DEVICES, (input_devices(node, args), devices_of(outputs)))
        return result

    def backward(original: Callable[..., Any], node: Any, *gradients: Any) -> Any:
        if _DEVICES not in node.metadata:
            return original(node, *gradients)
        inputs, outputs = node.metadata[_DEVICES]
        with torch._C.DisableTorchFunction():
            for gradient, device in zip(gradients, outputs, strict=False):
                # The engine makes up zeros for the outputs that were not used.
                if isinstance(gradient, Tensor) and memory.label(storage_of(gradient)) == UNDECIDED:
                    memory.place(storage_of(gradient), device)
        with machine.selecting(next((device for device in outputs if device != HOST), HOST)):
            result = original(node, *gradients)
        checked = list(_as_tuple(result))
        for index, (gradient, device) in enumerate(zip(checked, inputs, strict=False)):
            if isinstance(gradient, Tensor) and device != UNDECIDED and node.needs_input_grad[index]:
                checked[index] = check(node, index, gradient, device)
        return tuple(checked)

    def check(node: object, index: int, gradient: Tensor, expected: int) -> Tensor:
        with torch._C.DisableTorchFunction():
            got = memory.label(storage_of(gradient))
            if got in (expected, UNDECIDED):
                return gradient
            if gradient.dim() == 0:
                return move(machine, gradient, expected)
        raise RuntimeError(
            f"Function {type(node).__name__} returned an invalid gradient at index {index} - "
            f"expected device {device_name(expected)} but got {device_name(got)}"
        )

    def push_hooks(original: Callable[..., None], pack: Callable[..., Any], unpack: Callable[..., Any]) -> None:
        device = machine.thread.device

        def unpack_on_device(packed: object) -> Any:
            with taking_part(), machine.selecting(device):
                return unpack(packed)

        original(taking_part()(pack), unpack_on_device)

    patches.set(Variable, "_execution_engine", _Engine(Variable._execution_engine))
    patches.set(Function, "apply", classmethod(forward))
    patches.wrap(BackwardCFunction, "apply", backward)
    patches.wrap(torch._C._autograd, "_push_saved_tensors_default_hooks", push_hooks)
