"""The modelled machines."""

from dataclasses import dataclass, field

from fakecuda import Hardware


@dataclass(frozen=True)
class Gpu:
    """``hardware`` prices a trace. ``properties`` is what ``torch.cuda.get_device_properties`` tells dp_patch."""

    hardware: Hardware
    properties: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Machine:
    gpu: Gpu
    devices: int


T4 = Gpu(
    Hardware(half=25e12, single=4.5e12, memory=240e9, link=6e9, host_link=6e9),  # over PCIe
    {
        "name": "Tesla T4",
        "major": 7,
        "minor": 5,
        "multi_processor_count": 40,
        "clock_rate": 1_590_000,
        "memory_clock_rate": 5_001_000,
        "memory_bus_width": 256,
        "total_memory": 15 << 30,
    },
)
RTX_4090 = Gpu(
    Hardware(half=140e12, single=50e12, memory=850e9, link=12e9),  # over PCIe
    {
        "name": "NVIDIA GeForce RTX 4090",
        "major": 8,
        "minor": 9,
        "multi_processor_count": 128,
        "clock_rate": 2_520_000,
        "memory_clock_rate": 10_501_000,
        "memory_bus_width": 384,
        "total_memory": 24 << 30,
    },
)
A100 = Gpu(
    Hardware(half=210e12, single=17e12, memory=1600e9, link=200e9),  # with NVLink
    {
        "name": "NVIDIA A100-SXM4-40GB",
        "major": 8,
        "minor": 0,
        "multi_processor_count": 108,
        "clock_rate": 1_410_000,
        "memory_clock_rate": 1_215_000,
        "memory_bus_width": 5120,
        "total_memory": 40 << 30,
    },
)
# Only stock and DDP run on these, which ask for no properties.
TITAN_RTX = Gpu(Hardware(half=90e12, single=13e12, memory=560e9, link=40e9))  # with NVLink
V100 = Gpu(Hardware(half=90e12, single=13e12, memory=750e9, link=40e9))

MACHINES = {
    "2xT4": Machine(T4, 2),
    "4x4090": Machine(RTX_4090, 4),
    "4xA100": Machine(A100, 4),
    "8xA100": Machine(A100, 8),
}
