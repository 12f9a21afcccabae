"""Making a wrapper with ids that the machine lacks, or around what is no module."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from dp_patch._patching import AnyFunction
from dp_patch._wrapper import machine


def initialize(wrapped: AnyFunction, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    """Stock's ``__init__``. It sets every attribute before it touches a device, so a missing one leaves it complete."""
    try:
        wrapped(wrapper, *args, **kwargs)
    except (AssertionError, RuntimeError):
        devices = machine.listed_placement(wrapper).devices if "src_device_obj" in vars(wrapper) else ()
        if all(map(machine.exists, devices)):
            raise
    except AttributeError:
        if "module" not in vars(wrapper):  # a module would be among its children
            raise
        with needing_a_module(wrapper.module):
            raise


@contextlib.contextmanager
def needing_a_module(model: object) -> Iterator[None]:
    """Around stock's code, for a model that is no module. That code takes whatever has the methods that it uses."""
    try:
        yield
    except (AttributeError, TypeError) as error:
        is_lacking = isinstance(error, AttributeError) and error.obj is model and hasattr(nn.Module(), error.name or "")
        if not (is_lacking or isinstance(model, type)):
            raise
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TypeError(
            f"DataParallel needs an nn.Module, but was given {given}. Wrap an instance of a subclass of nn.Module."
        ) from error
