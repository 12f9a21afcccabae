"""Random draws on several devices. One seed gives them all the same numbers, so the others' derive from device 0's."""

import hashlib
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dp_patch import _python, _torch
from dp_patch._sharded.partition import Partition

_generators_in_use = _python.fork_safe_lock()


class Generators:
    """Borrows the generators of the devices after the first, until :meth:`give_back`."""

    def __init__(self) -> None:
        self._earlier_states: dict[torch.device, Tensor] = {}

    def draw(self, partition: Partition, pending: Iterable[Any], *, may_spare_device_0: bool = False) -> list[Any]:
        """Compute the pending results, while each device has a stream that depends only on the state of device 0's.

        So a seed repeats a run, and a checkpoint, which restores only that generator, repeats its draws.
        The state lives on the host: reading it waits for no device.

        Args:
            may_spare_device_0: the other devices might draw though device 0 does not.
        """
        first, seeded = _torch.generator_of(partition.device_0), []
        with _generators_in_use:
            start = _torch.state_bytes(first)
            seed = int.from_bytes(hashlib.blake2b(start, digest_size=7).digest(), "little")
            for device in partition.other_devices:
                generator, seed = _torch.generator_of(device), seed + 1
                if device not in self._earlier_states:
                    self._earlier_states[device] = generator.get_state()
                seeded.append((generator.manual_seed(seed), seed))
            results = list(pending)
            if may_spare_device_0 and _torch.state_bytes(first) == start and any(itertools.starmap(_has_drawn, seeded)):
                advance(partition.device_0)
        return results

    def give_back(self) -> None:
        """Leave the generators as they were before the first draw."""
        while self._earlier_states:
            with _generators_in_use:
                device, state = self._earlier_states.popitem()
                _torch.generator_of(device).set_state(state)


def advance(device_0: torch.device) -> None:
    """Move device 0's generator on, or the next operator would give the other devices the same streams."""
    torch.rand((), device=device_0)


def _has_drawn(generator: torch.Generator, seed: int) -> bool:
    return _torch.state_bytes(generator) != _torch.state_bytes(generator.manual_seed(seed))
