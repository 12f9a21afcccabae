"""The state of one simulation."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ._memory import HOST, Memory


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.device = 0
        self.streams: dict[int, Any] = {}
        self.destination: int | None = None


class Machine:
    """Some devices, their memory and generators, and what each thread has selected."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.running = count > 0
        self.devices = [torch.device("cuda", index) for index in range(count)]
        self.generators = tuple(torch.Generator().manual_seed(torch.initial_seed()) for _ in range(count))
        self.memory = Memory()
        self.thread = _ThreadState()

    def index(self, device: Any = None) -> int:
        """The index of a device in any of torch's spellings. `None` is the current one."""
        index = self.resolve(self.thread.device if device is None else device)
        if index is None or index == HOST:
            raise ValueError(f"Expected a cuda device, but got: {device}")
        return index

    def resolve(self, device: Any) -> int | None:
        """A device index, `HOST` for the CPU, or `None` for a type that is not simulated."""
        if not isinstance(device, int):
            device = torch.device(device)
            if device.type != "cuda":
                return HOST if device.type == "cpu" else None
            device = self.thread.device if device.index is None else device.index
        if not 0 <= device < self.count:
            raise RuntimeError(f"CUDA error: invalid device ordinal: {device}, with {self.count} simulated device(s)")
        return int(device)

    @contextmanager
    def selecting(self, device: int) -> Iterator[None]:
        """Make a device the current one on this thread. A negative index changes nothing."""
        previous = self.thread.device
        if device >= 0:
            self.thread.device = self.index(device)
        try:
            yield
        finally:
            self.thread.device = previous

    @contextmanager
    def creating_on(self, device: int) -> Iterator[None]:
        """Put the results of this thread's operators on a device, wherever their operands are."""
        previous = self.thread.destination
        self.thread.destination = device
        try:
            yield
        finally:
            self.thread.destination = previous

    def stop(self) -> None:
        self.running = False
        self.memory.clear()


NO_MACHINE = Machine(0)  # before the first simulation


def device_name(device: int) -> str:
    return f"cuda:{device}" if device >= 0 else "cpu"
