"""Constructors that do not pass through the function mode."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._machine import Machine
from ._patches import Patches

_LEGACY_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


def install(patches: Patches, machine: Machine) -> None:
    for prefix in _LEGACY_TYPES:
        patches.set(torch.cuda, f"{prefix}Tensor", _legacy_type(f"{prefix}Tensor"))
    patches.set(torch, "Generator", _generator_type(machine, torch.Generator))


def _stand_in(real: Any, create: Callable[..., Any], is_instance: Callable[[Any], bool]) -> type:
    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return create(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return is_instance(instance)

        def __getattr__(cls, name: str) -> Any:
            return getattr(real, name)

    return StandIn(real.__name__, (), {"__module__": real.__module__})


def _legacy_type(name: str) -> type:
    return _stand_in(
        getattr(torch.cuda, name),
        lambda *args, device=None: getattr(torch, name)(*args).cuda(device),
        lambda value: isinstance(value, Tensor) and value.type() == f"torch.cuda.{name}",
    )


def _generator_type(machine: Machine, real: Any) -> type:
    def create(device: Any = "cpu") -> Any:
        # The kernels are the CPU's, and accept only its generators.
        is_simulated = machine.running and machine.resolve(device) is not None
        return real("cpu" if is_simulated else device)

    return _stand_in(real, create, lambda value: isinstance(value, real))
