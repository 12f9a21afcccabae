"""Running one of a model's methods for a framework."""

from collections.abc import Callable
from typing import Any

from torch import nn

from dp_patch._common.placement import Placement
from dp_patch._replicas.call import call as call_on_replicas
from dp_patch._verify import first_calls
from dp_patch._wrapper.forward import call_method


def run_step(
    model: nn.Module,
    name: str,
    args: Any,
    kwargs: Any,
    placement: Placement,
    on_replicas: Callable[[Any], Any] | None = None,
) -> Any:
    """Run the model's method ``name`` as an exact call.

    With ``on_replicas`` it runs on replicas instead, and each one's output passes through that function.
    """

    def step(replica: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        assert on_replicas is not None
        return on_replicas(getattr(replica, name)(*args, **kwargs))

    def on_all_devices(model: nn.Module, args: Any, kwargs: Any) -> Any:
        if on_replicas is None:
            return call_method(model, getattr(model, name), args, kwargs, placement)
        return call_on_replicas(model, step, args, kwargs, placement)

    first_calls.before_call(on_all_devices, model, name, args, kwargs, placement, is_exact=on_replicas is None)
    return on_all_devices(model, args, kwargs)
