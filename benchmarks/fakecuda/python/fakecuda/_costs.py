"""What one entry of a trace costs on real GPUs. It is a model: README.md says what it leaves out."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from fakecuda._entries import Entry

MICROSECOND = 1e-6

# Host time, beyond what the trace has measured.
LAUNCH = 5 * MICROSECOND
LIBRARY_LAUNCH = {"mm": 12 * MICROSECOND, "attention": 20 * MICROSECOND, "convolution": 25 * MICROSECOND}
LIST_ITEM = 0.5 * MICROSECOND  # for each tensor of a launch after the eighth
PEER_COPY = 20 * MICROSECOND
EVENT = 2 * MICROSECOND
COLLECTIVE = 8 * MICROSECOND  # for each device
WAKE_UP = 5 * MICROSECOND  # after a wait for a device

# Device time.
SHORTEST_KERNEL = 3 * MICROSECOND
LINK_LATENCY = 10 * MICROSECOND
SLOWER_THAN_A_PRODUCT = 1.5  # convolutions and attention, for the same arithmetic
ATTENTION_BACKWARD = 2.5  # times its forward

QUEUE_DEPTH = 1024  # the host waits when a stream is this far behind

_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "_int_mm", "_addmm_activation"}
_HOST_WAITS_FOR = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "equal",
    "bincount",
    "_unique2",
    "unique_consecutive",
    "unique_dim",
    "repeat_interleave",
}
_OVERWRITES = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}  # in place, without reading first
_LOOK_UPS = {"index_select", "index", "gather", "nll_loss_forward"}  # they read little of their first operand
_PASSES = {"native_batch_norm": 1.5, "native_batch_norm_backward": 1.67}  # they read their inputs twice
_RING_ROUNDS = {"all_reduce": 2, "reduce_scatter": 1, "all_gather": 1}

# What does one thing at a time: "GIL", ("thread", n), or a device's "compute", "send", "receive" or "host link".
Resource = str | tuple[str, int]


@dataclass(frozen=True)
class Hardware:
    """Sustained rates, in operations or bytes a second."""

    half: float  # products in 16 bits
    single: float
    memory: float
    link: float  # NCCL's bus bandwidth, and that of a copy between two devices
    host_link: float = 12e9


class Cost(NamedTuple):
    host_seconds: float
    device_seconds: float = 0
    resources: tuple[Resource, ...] = ()  # those that the devices' work takes up
    host_waits: bool = False


def cost_of(entry: Entry, hardware: Hardware) -> Cost:
    if entry.kind == "kernel":
        return _kernel(entry, hardware)
    if entry.kind == "copy":
        return _peer_copy(entry, hardware)
    if entry.kind == "host copy":
        seconds = LINK_LATENCY + entry.accesses[0].bytes / hardware.host_link
        device, _ = entry.queues[0]
        return Cost(LAUNCH, seconds, (("host link", device),), host_waits=not entry.number)
    if entry.kind == "collective":
        return _collective(entry, hardware)
    if entry.kind == "host":
        return Cost(0)
    return Cost(EVENT, host_waits=entry.kind == "synchronize")


def _kernel(entry: Entry, hardware: Hardware) -> Cost:
    """A launch, and the longer of the kernel's arithmetic and its memory traffic."""
    seconds = _bytes_touched(entry) / hardware.memory
    library, operations = _arithmetic(entry.name, [access.shape for access in entry.accesses])
    if operations:
        rate = hardware.half if entry.accesses[0].item_bytes <= 2 else hardware.single
        seconds = max(seconds, operations / rate)
    launch = LIBRARY_LAUNCH[library] if library else LAUNCH + LIST_ITEM * max(0, len(entry.accesses) - 8)
    device, _ = entry.queues[0]
    return Cost(launch, SHORTEST_KERNEL + seconds, (("compute", device),), host_waits=entry.name in _HOST_WAITS_FOR)


def _bytes_touched(entry: Entry) -> float:
    reads_what_it_writes = entry.name.endswith("_") and entry.name not in _OVERWRITES
    sizes = [access.bytes * (2 if access.is_written and reads_what_it_writes else 1) for access in entry.accesses]
    if entry.name in _LOOK_UPS:
        sizes[0] = min(sizes[0], sizes[-1])
    return sum(sizes) * _PASSES.get(entry.name, 1)


def _arithmetic(name: str, shapes: list[list[int]]) -> tuple[str | None, float]:
    """The kind of library call, and its floating-point operations. The results' shapes come last."""
    if name in _PRODUCTS:
        left = shapes[1] if "add" in name else shapes[0]
        return "mm", 2 * math.prod(shapes[-1]) * left[-1]
    if name == "convolution":
        weight = shapes[1]
        return "convolution", 2 * math.prod(shapes[-1]) * math.prod(weight[1:]) * SLOWER_THAN_A_PRODUCT
    if name == "convolution_backward":
        output, _, weight, *gradients = shapes
        products = sum(len(shape) > 1 for shape in gradients)  # the bias's gradient is a mere sum
        return "convolution", 2 * math.prod(output) * math.prod(weight[1:]) * SLOWER_THAN_A_PRODUCT * products
    if name.startswith("_scaled_dot_product"):
        is_backward = "backward" in name
        query, key = shapes[1:3] if is_backward else shapes[:2]
        forward = 4 * math.prod(query) * key[-2] * SLOWER_THAN_A_PRODUCT
        return "attention", forward * ATTENTION_BACKWARD if is_backward else forward
    return None, 0


def _peer_copy(entry: Entry, hardware: Hardware) -> Cost:
    seconds = LINK_LATENCY + entry.accesses[0].bytes / hardware.link
    if seconds < 2 * LINK_LATENCY:  # it slips in between the packets of a large transfer
        return Cost(PEER_COPY, seconds)
    (sender, _), (receiver, _) = entry.queues
    return Cost(PEER_COPY, seconds, (("send", sender), ("receive", receiver)))


def _collective(entry: Entry, hardware: Hardware) -> Cost:
    """One that involves other processes is named like "all_reduce of 4"."""
    devices = [device for device, _ in entry.queues]
    operation, _, processes = entry.name.partition(" of ")
    ranks = int(processes) if processes else len(devices)
    moved: float = entry.number
    if operation in _RING_ROUNDS:
        moved *= _RING_ROUNDS[operation] * (ranks - 1) / ranks
    links = tuple((way, device) for device in devices for way in ("send", "receive"))
    return Cost(COLLECTIVE * len(devices), LINK_LATENCY * ranks / 2 + moved / hardware.link, links)
