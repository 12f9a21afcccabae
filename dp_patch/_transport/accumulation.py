"""Finding out that a loop adds up the gradients of several backwards for one optimizer step.

A wrong guess costs time and no more: gradients that were held in vain are delivered when anybody reads them.
"""

from collections.abc import Sequence

from torch import Tensor

from dp_patch import _torch

_SAMPLES = 8


class Accumulation:
    """Follows a few of a model's trained weights from call to call. It expects each window to be like the last."""

    def __init__(self) -> None:
        self._weights: list[int] = []  # their versions
        self._gradients: list[tuple[int, int]] = []  # the id and the version of each that there is
        self._backwards = 0  # in this window so far
        self._window = 1

    def window_at(self, trained: Sequence[Tensor]) -> int:
        """At the start of a call with gradients: how many backwards the last window had."""
        samples = [weight for weight in trained[:: -(len(trained) // _SAMPLES + 1)] if weight.is_leaf]
        weights = _torch.versions(samples)
        found = (gradient for gradient in map(_torch.gradient_of, samples) if gradient is not None)
        gradients = [(id(gradient), _torch.version(gradient)) for gradient in found]
        if weights != self._weights or (self._gradients and not gradients):
            self._window = self._backwards + 1  # with the one that came just before the step
            self._backwards = 0
        elif gradients != self._gradients:
            self._backwards += 1
        self._weights = weights
        self._gradients = gradients
        return self._window

    def goes_on_after(self, trained: Sequence[Tensor]) -> bool:
        """Whether this call's backward is not expected to be the last of its window."""
        window = self.window_at(trained)
        return self._backwards + 1 < window
