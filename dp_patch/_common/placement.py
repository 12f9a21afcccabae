"""Where a call runs, whichever way it is run."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch

from dp_patch._common import options


class Placement(NamedTuple):
    """What a call takes from its wrapper."""

    devices: tuple[torch.device, ...]
    dim: int = 0
    output_device: Any = None  # as `DataParallel` takes it. None is device 0.
    no_sync: bool = False
    # If the devices are not the listed ones: how many were listed, and where each of these stood among them.
    listed_count: int = 0
    positions: tuple[int, ...] = ()
    form: Hashable | None = None  # of the calls that may take the shortcut, if this one runs on device 0 alone

    def on_first(self, count: int) -> "Placement":
        if count == len(self.devices):
            return self
        listed_count = self.listed_count or len(self.devices)
        positions = (self.positions or tuple(range(count)))[:count]
        return self._replace(devices=self.devices[:count], listed_count=listed_count, positions=positions)

    def shares(self) -> tuple[float, ...]:
        """Each device's share of an exact call's rows. Empty if none are set."""
        shares = options.numbers_for_shares()
        if shares:
            options.check_shares(shares, self.listed_count or len(self.devices))
        return tuple(shares[position] for position in self.positions) if shares and self.positions else shares


def check_devices(weights: Iterable[torch.Tensor], device_0: torch.device) -> None:
    """Raise stock's error if a weight is not on device 0."""
    for tensor in weights:
        if tensor.device != device_0:
            raise RuntimeError(
                f"module must have its parameters and buffers on device {device_0} (device_ids[0]) "
                f"but found one of them on device: {tensor.device}"
            ) from None
