"""The devices that the examples run on."""

import contextlib
from collections.abc import Iterator

import torch

from dp_patch.testing import simulated_devices


@contextlib.contextmanager
def two_devices() -> Iterator[list[int]]:
    """The ids of two GPUs, which are simulated on a machine that has fewer. Says which."""
    if torch.cuda.device_count() >= 2:
        print(f"Running on 2 GPUs ({torch.cuda.get_device_name(0)}).\n")
        yield [0, 1]
    else:
        print("Running on 2 simulated devices, as this machine has fewer than two GPUs.\n")
        with simulated_devices(2):
            yield [0, 1]
