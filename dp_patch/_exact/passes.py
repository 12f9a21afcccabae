"""Telling that a call repeats an earlier one's random draws.

Note [Repeated passes keep their devices]
A result does not depend on the number of devices, but dropout's masks do, and so do the tensors that are saved for
backward. So a call that starts from a state of device 0's generator from which an earlier one has drawn gets that
one's number. And a call under saved-tensor hooks, which a checkpoint may repeat, always gets all.
Its recomputation gets what it got, even if it drew nothing and a later call has drawn from the same state.
"""

import torch

from dp_patch import _torch
from dp_patch._record import Record
from dp_patch._transport.streams import is_capturing

_HOOKS = "under saved-tensor hooks"


class Pass:
    """One call, from its start.

    Attributes:
        earlier_count: the number of devices of the call that it repeats, if any.
        has_hooks: it runs under saved-tensor hooks.
    """

    def __init__(self, record: Record, device_0: torch.device) -> None:
        self._counts = record.counts_of_passes
        # A generator cannot be read while a CUDA graph is captured.
        self._generator = None if is_capturing(device_0) else _torch.generator_of(device_0)
        self._start = self._state()
        self.has_hooks = _torch.has_saved_tensor_hooks()
        self.earlier_count = self._counts.get(self._start)
        if self.has_hooks and _torch.current_backward() >= 0:
            self.earlier_count = self._counts.get((self._start, _HOOKS), self.earlier_count)

    def finish(self, count: int) -> None:
        if self._state() != self._start:
            self._counts[self._start] = count
        if self.has_hooks:
            self._counts[self._start, _HOOKS] = count

    def _state(self) -> int | None:
        return None if self._generator is None else hash(_torch.state_bytes(self._generator))
