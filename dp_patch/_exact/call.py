"""One exact call, from top to bottom."""

from collections.abc import Callable
from typing import Any

from dp_patch._common.placement import Placement
from dp_patch._exact.arguments import to_output_device
from dp_patch._exact.log import warn_about_gathers
from dp_patch._exact.model import Model
from dp_patch._exact.open_call import open_call
from dp_patch._exact.run import run
from dp_patch._exact.weights import close_window
from dp_patch._transport.channel import Channel


def call(
    model: Model, channel: Channel, function: Callable[..., Any], args: Any, kwargs: Any, placement: Placement
) -> Any:
    """``function(*args, **kwargs)``, once, with the model's work shared out."""
    with open_call(model, channel, (args, kwargs), placement) as scope:
        output = run(function, args, kwargs, scope, model)
        warn_about_gathers(scope.log, scope.weights.bytes_needed, (args, kwargs, output))
        close_window(scope.weights, output)
    return to_output_device(output, placement)
