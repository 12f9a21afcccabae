"""About how long a call would take on each number of devices, and whether it would fit. It reads no clock.

The figures are rough, and may be off by a factor of two. That costs time, and never changes a result.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from dp_patch import _torch

# Seconds of a current server CPU in a forward. Sharing adds a fixed time, and one for each device.
_PLAIN_OPERATOR = 25e-6
_SHARED_OPERATOR = 55e-6, 10e-6
_SHARED_OPERATOR_WITH_GRAD = 55e-6, 25e-6
_EXCHANGE = 230e-6, 55e-6
_SHARED_CALL = 1000e-6, 300e-6
_SHARING_IN_BACKWARD = 0.25  # of the forward's time for it, since there each device has a thread

# A multiprocessor's multiply-adds in a cycle, in 32 and in 16 bits, from each compute capability on.
_MULTIPLY_ADDS = {
    (0, 0): (128, 128),
    (7, 0): (64, 512),
    (8, 0): (64, 1024),
    (8, 6): (128, 256),
    (9, 0): (128, 2048),
    (10, 0): (128, 4096),
    (11, 0): (128, 256),
}
_SUSTAINED = 0.65  # of the peak rate of multiply-adds
_TYPICAL_KILOHERTZ = 1_600_000
_TYPICAL_BANDWIDTH = 9e9  # for each multiprocessor
# No property tells of NVLink, but the names of the GPUs that always have it do.
_NAMES_WITH_NVLINK = ("SXM", "HBM3", "H200", "B200", "B300")
_NVLINK = 150e9
_PCIE_4 = 12e9
_PCIE_3 = 6e9

_AMPLE = 2 / 3  # of a device's memory
_WORTHWHILE = 0.95  # more devices must bring the time down to this


class Device(NamedTuple):
    """Its rates in multiply-adds or bytes a second, and its memory."""

    single: float
    half: float
    bandwidth: float
    link: float
    memory: int

    @classmethod
    def of(cls, device: torch.device) -> "Device":
        found = _torch.backend_of(device).get_device_properties(device)
        capability = found.major, found.minor
        single, half = _MULTIPLY_ADDS[max(known for known in _MULTIPLY_ADDS if known <= capability)]
        # torch 2.6 tells no clock rates, and a driver that does not know a figure tells zero.
        kilohertz = getattr(found, "clock_rate", 0) or _TYPICAL_KILOHERTZ
        cycles = found.multi_processor_count * kilohertz * 1e3 * _SUSTAINED
        if getattr(found, "memory_clock_rate", 0) and found.memory_bus_width:
            bandwidth = 2 * found.memory_clock_rate * 1e3 * found.memory_bus_width / 8 * 0.85
        else:
            bandwidth = found.multi_processor_count * _TYPICAL_BANDWIDTH
        link = _PCIE_4 if capability >= (8, 0) else _PCIE_3
        if any(word in found.name for word in _NAMES_WITH_NVLINK):
            link = _NVLINK
        return cls(single * cycles, half * cycles, bandwidth, link, found.total_memory)


@dataclass(slots=True)
class Counts:
    """What one forward has done.

    Attributes:
        exchanges: the operators for which the devices have waited for each other, as batch norm does.
        single, half: multiply-adds in 32 and in 16 bits.
        read, most_read: the bytes of rows that all the operators have read, and that the largest has.
    """

    operators: int = 0
    exchanges: int = 0
    single: int = 0
    half: int = 0
    read: int = 0
    most_read: int = 0


class Estimate(NamedTuple):
    """What a measured call tells of later ones of its kind.

    Attributes:
        size: of its arguments. The work of another call is taken to be in proportion.
        sent, trained: the bytes of the weights that travel at each call, and of the gradients that return.
        occupied: the bytes of device 0 that are taken apart from the call's own tensors.
    """

    counts: Counts
    size: int
    has_backward: bool
    sent: int
    trained: int
    occupied: int
    device: Device

    def best_count(self, most: int, size: int, window: int) -> int:
        """The number of devices for a call of this size, in a window of so many backwards for one optimizer step."""
        scale = size / self.size
        # A backward needs about what the operators have read. Without one, a few tensors are alive at a time.
        rows = self.counts.read if self.has_backward else 4 * self.counts.most_read
        room = _AMPLE * self.device.memory - self.occupied
        fitting = [count for count in range(1, most) if rows * scale / count <= room]
        times = {count: self.seconds(count, scale, window) for count in (*fitting, most)}
        best = min(times, key=times.__getitem__)
        return 1 if 1 in times and times[best] > _WORTHWHILE * times[1] else best

    def seconds(self, count: int, scale: float, window: int) -> float:
        """The host, the kernels and the links work side by side, so each pass takes as long as the slowest of them."""
        counts = self.counts
        device = self.device
        kernels = counts.single / device.single + counts.half / device.half + 2 * counts.read / device.bandwidth
        kernels *= scale / count
        host = counts.operators * _PLAIN_OPERATOR
        sharing = way_out = way_back = 0.0
        if count > 1:
            operator = _SHARED_OPERATOR_WITH_GRAD if self.has_backward else _SHARED_OPERATOR
            costs = (counts.operators, operator), (counts.exchanges, _EXCHANGE), (1, _SHARED_CALL)
            sharing = sum(times * (fixed + count * each) for times, (fixed, each) in costs)
            way_out = self.sent / window / device.link
            way_back = self.trained / window / device.link
        forward = _side_by_side(host + sharing, kernels, way_out)
        if not self.has_backward:
            return forward
        return forward + _side_by_side(host + _SHARING_IN_BACKWARD * sharing, 2 * kernels, way_back)


def _side_by_side(*times: float) -> float:
    """They never overlap in full."""
    return 0.75 * max(times) + 0.25 * sum(times)
