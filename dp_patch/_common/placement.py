"""Where a call runs, whichever way it is run."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch


class Placement(NamedTuple):
    """What a call takes from its wrapper."""

    devices: tuple[torch.device, ...]
    dim: int = 0
    output_device: Any = None  # as `DataParallel` takes it. None is device 0.
    no_sync: bool = False


def check_devices(weights: Iterable[torch.Tensor], device_0: torch.device) -> None:
    """With stock's error."""
    for tensor in weights:
        if tensor.device != device_0:
            raise RuntimeError(
                f"module must have its parameters and buffers on device {device_0} (device_ids[0]) "
                f"but found one of them on device: {tensor.device}"
            ) from None
