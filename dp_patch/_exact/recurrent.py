"""``flatten_parameters()``, which many models call in every forward, or at every step of a sequence."""

from collections.abc import Callable

from torch import nn

from dp_patch import _torch
from dp_patch._exact.scope import CallScope, current_scope, paused


def flatten_parameters(wrapped: Callable[[nn.RNNBase], None], layer: nn.RNNBase, /) -> None:
    """Flatten the weights on device 0. To the call that would look like an edit, and it would send them again."""
    scope = current_scope()
    if not isinstance(scope, CallScope):
        return wrapped(layer)
    with paused(changes_no_value=True), scope.weights.moving(_torch.flat_weights_of(layer)):
        return wrapped(layer)
