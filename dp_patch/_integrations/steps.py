"""Running one method of a module, such as ``training_step``, on replicas, with stock's scatter and gather."""

import contextlib
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from torch import nn

from dp_patch._integrations.core import DataParallel, no_sync


def call_on_replicas(
    module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any, device_ids: Sequence[Any], holding: bool
) -> Any:
    """``function(replica, *args, **kwargs)`` for each shard."""
    wrapper = _MethodCall(module, list(device_ids))
    wrapper.function = function
    with no_sync(wrapper) if holding else contextlib.nullcontext():
        return wrapper.forward(*args, **kwargs)


class _MethodCall(DataParallel):  # type: ignore[misc]
    """It wraps the module itself, so that the cache and the paths in warnings are the module's."""

    function: Any = None

    def parallel_apply(self, replicas: Sequence[Any], inputs: Any, kwargs: Any) -> Any:
        return super().parallel_apply([MethodType(self.function, replica) for replica in replicas], inputs, kwargs)
