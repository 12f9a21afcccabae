"""Faults of the machine. Running the call in another way would only hide them, so no fallback may catch one."""

import functools
import itertools
from typing import Any

import torch

from dp_patch import _torch
from dp_patch._python import Decorated
from dp_patch._transport.streams import is_capturing

_IN_TRANSFER = "_dp_patch_in_transfer"
_PROBE_LENGTH = 8


def transfer(function: Decorated) -> Decorated:
    """Mark a function that only moves tensors between devices. Whatever it raises is a fault of the machine."""

    @functools.wraps(function)
    def marking_errors(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            setattr(error, _IN_TRANSFER, True)
            raise

    return marking_errors  # type: ignore[return-value]


def is_fault_of_machine(error: BaseException) -> bool:
    return hasattr(error, _IN_TRANSFER) or _torch.is_device_error(error)


@transfer
def check_copies(*devices: torch.device) -> None:
    """Raise unless each of these devices copies faithfully to each other one. A pair that does is tried only once."""
    if not is_capturing(devices[0]):  # a capture cannot wait for the result
        accelerators = dict.fromkeys(device for device in devices if device.type != "cpu")
        for sender, receiver in itertools.permutations(accelerators, 2):
            _check_copy(sender, receiver)


@functools.cache  # a fact of the machine, so it holds for every model. A failure is not kept.
def _check_copy(sender: torch.device, receiver: torch.device) -> None:
    """The host makes the numbers and compares them, so nothing but the one copy relies on the link."""
    # Each pair has its own, since a copy that does nothing could find an earlier probe in the memory that it gets.
    first = (sender.index << 20) + (receiver.index << 10) + 1
    numbers = list(range(first, first + _PROBE_LENGTH))
    with _torch.outside_selective_checkpoints():
        probe = torch.tensor(numbers, dtype=torch.int32, device="cpu")
        arrived = probe.to(sender).to(receiver).cpu().tolist()
    if arrived != numbers:
        raise RuntimeError(
            f"dp_patch: a tensor that was copied from {sender} to {receiver} has arrived with other values, so these "
            "GPUs cannot work together. The usual cause is the IOMMU, or ACS on a PCIe switch. Turn those off in the "
            "BIOS, or boot Linux with iommu=pt. Until then, use one GPU."
        )
