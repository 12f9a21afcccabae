"""Simulated devices for timing: the functions that DataParallel needs, and nothing on each operator."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dp_patch.testing._functions import parse_to
from dp_patch.testing._simulation import check_count, start

_FACTORIES = ("arange", "as_tensor", "eye", "linspace", "randperm", "tensor")
_FACTORIES_WITH_LIKE = ("empty", "full", "ones", "rand", "randint", "randn", "zeros")
_METHODS = ("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros")


@contextmanager
def unchecked_devices(n: int) -> Iterator[None]:
    """Let DataParallel run on `n` devices at close to its real cost in host time.

    Nothing is tracked: every tensor reports ``cuda:0``, which therefore has to be ``device_ids[0]``.
    Moving a tensor there is free, and moving it to another device copies it.
    """
    check_count(n)
    with start(n) as (patches, machine):

        def cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False) -> Tensor:
            return tensor.clone() if machine.index(device) else tensor

        def to(original: Callable[..., Tensor], tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
            device, options = parse_to(machine, args, kwargs)
            if device is None or device.type != "cuda":
                return original(tensor, *args, **kwargs)
            options["copy"] |= machine.index(device) != 0
            return original(tensor, **options)

        patches.set(Tensor, "device", machine.devices[0])
        patches.set(Tensor, "is_cuda", True)
        patches.set(Tensor, "get_device", lambda tensor: 0)
        patches.set(Tensor, "cuda", cuda)
        patches.wrap(Tensor, "to", to)
        for name in (*_FACTORIES, *_FACTORIES_WITH_LIKE, *(f"{name}_like" for name in _FACTORIES_WITH_LIKE)):
            patches.wrap(torch, name, _on_cpu)
        for name in _METHODS:
            patches.wrap(Tensor, name, _on_cpu)
        yield


def _on_cpu(factory: Callable[..., Tensor], /, *args: Any, device: Any = None, **kwargs: Any) -> Tensor:
    return factory(*args, **kwargs)
