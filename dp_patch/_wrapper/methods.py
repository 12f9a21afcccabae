"""Running a method of a model on several devices: one that is read from its wrapper, or a framework's step."""

from collections.abc import Callable
from typing import Any

from torch import nn

from dp_patch import _torch
from dp_patch._common.arguments import Arguments
from dp_patch._common.placement import Placement
from dp_patch._exact.call import call as exact_call
from dp_patch._exact.device_count import DeviceCount
from dp_patch._exact.model import Model
from dp_patch._exact.scope import current_mode
from dp_patch._patching import AnyFunction
from dp_patch._replicas.call import call as call_on_replicas
from dp_patch._replicas.running import current_replica
from dp_patch._wrapper.ways import Way


@_torch.hidden_from_compiler
def call_exactly(module: nn.Module, method: AnyFunction, arguments: Arguments, placement: Placement) -> Any:
    """Run any function that uses ``module`` as an exact call. Where that cannot be, it runs as it is.

    It gets its arguments where its caller has put them, and returns on device 0.
    """
    is_nested = current_replica() is not None or current_mode() is not None
    if is_nested or len(placement.devices) < 2 or _torch.is_recorded(module):
        return arguments.pass_to(method)
    model = Model.of(module)
    if not any(weight.device == placement.devices[0] for weight in model.weights()):
        return arguments.pass_to(method)
    chosen = DeviceCount(model, arguments, placement, method=getattr(method, "__name__", "forward"))
    return exact_call(model, method, arguments, placement._replace(output_device=None), chosen)


def run_step(
    model: nn.Module,
    arguments: Arguments,
    placement: Placement,
    way: Way,
    *,
    name: str,
    before_gather: Callable[[Any], Any] = lambda output: output,
) -> Any:
    """Run the model's method ``name`` for a framework. ``verify`` wraps this, so call it as ``methods.run_step``.

    Args:
        before_gather: converts each replica's output.
    """
    if way == "exact":
        return call_exactly(model, getattr(model, name), arguments, placement)

    def step(replica: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return before_gather(getattr(replica, name)(*args, **kwargs))

    return call_on_replicas(model, step, arguments, placement)
