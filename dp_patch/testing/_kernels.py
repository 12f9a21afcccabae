"""Running an operator on the CPU the way that a GPU would: with its generator, and its kernels."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ._machine import Machine

_generator_lock = threading.RLock()
# A DataLoader can fork while another thread draws numbers.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_generator_lock.acquire, after_in_parent=_generator_lock.release, after_in_child=_generator_lock.release
    )


def run(machine: Machine, device: int, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    kernel, is_random, takes_generator = _describe(operator)
    if not is_random or kwargs.get("generator") is not None:
        return _call(kernel, device, args, kwargs)
    if device >= 0 and takes_generator:
        return _call(kernel, device, args, {**kwargs, "generator": machine.generators[device]})
    with _generator_lock:
        if device < 0:
            return kernel(*args, **kwargs)
        _swap_states(torch.default_generator, machine.generators[device])
        try:
            return _call(kernel, device, args, kwargs)
        finally:
            _swap_states(torch.default_generator, machine.generators[device])


@functools.cache
def _describe(operator: Any) -> tuple[Callable[..., Any], bool, bool]:
    return (
        _histogram if operator is torch.ops.aten.histc.default else operator,
        torch.Tag.nondeterministic_seeded in operator.tags,
        any(argument.name == "generator" and argument.kwarg_only for argument in operator._schema.arguments),
    )


def _swap_states(first: torch.Generator, second: torch.Generator) -> None:
    state = first.get_state()
    first.set_state(second.get_state())
    second.set_state(state)


def _call(kernel: Callable[..., Any], device: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return kernel(*args, **kwargs)
    except RuntimeError as error:
        # A dispatch mode gets a trace's constants as Python's numbers, which few operators take for tensors.
        if "Expected a value of type 'Tensor'" in str(error):
            return kernel(*map(_as_declared, args, kernel._schema.arguments), **kwargs)  # type: ignore[attr-defined]
        if device < 0 or "not implemented for 'Half'" not in str(error):
            raise
    # The CPU lacks a few float16 kernels, such as that of `avg_pool3d`. The float32 one stands in.
    widened: list[tuple[Tensor, Tensor]] = []

    def widen(tensor: Tensor) -> Tensor:
        if tensor.dtype != torch.float16:
            return tensor
        widened.append((tensor, tensor.float()))
        return widened[-1][1]

    args, kwargs = tree_map_only(Tensor, widen, (args, kwargs))
    result = kernel(*args, **kwargs)
    for tensor, wide in widened:
        if not torch.equal(tensor, wide.half()):  # the kernel has written to it
            tensor.resize_(wide.shape).copy_(wide)
    return tree_map_only(Tensor, lambda tensor: tensor.half() if tensor.dtype == torch.float32 else tensor, result)


def _as_declared(value: Any, argument: Any) -> Any:
    is_number = str(argument.type) == "Tensor" and isinstance(value, int | float)
    return torch.tensor(value, dtype=type(value)) if is_number else value  # type: ignore[arg-type]


def _histogram(values: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A GPU also counts integers."""
    counts = torch.ops.aten.histc.default(values if values.is_floating_point() else values.double(), *args, **kwargs)
    return counts.to(values.dtype)
