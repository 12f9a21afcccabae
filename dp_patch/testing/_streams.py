"""Streams and events. Every operator has finished when it returns, so there is nothing for them to order."""

import threading
import time
from typing import Any

import torch

from ._machine import Machine
from ._patches import Patches


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._recorded_at = 0.0

    def record(self, stream: object = None) -> None:
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        return (end_event._recorded_at - self._recorded_at) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        pass


class Stream:
    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.device_index = torch.cuda._get_device_index(device, optional=True)
        self.device = torch.device("cuda", self.device_index)
        self.priority = priority

    def __enter__(self) -> "Stream":
        context = torch.cuda.stream(self)  # type: ignore[arg-type]
        context.__enter__()
        _entered.contexts.append(context)
        return self

    def __exit__(self, *exception: Any) -> None:
        _entered.contexts.pop().__exit__(*exception)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def synchronize(self) -> None:
        pass


class _Entered(threading.local):
    """Per thread, because several threads can be inside one stream."""

    def __init__(self) -> None:
        self.contexts: list[Any] = []


_entered = _Entered()


def install(patches: Patches, machine: Machine) -> None:
    defaults = [Stream(index) for index in range(machine.count)]

    def current_stream(device: Any = None) -> Any:
        index = machine.index(device)
        return machine.thread.streams.get(index, defaults[index])

    def set_stream(stream: Stream | None) -> None:
        if stream is not None:
            machine.thread.device = stream.device_index
            machine.thread.streams[stream.device_index] = stream

    patches.set(torch.cuda, "Stream", Stream)
    patches.set(torch.cuda, "Event", Event)
    patches.replace(torch.Tensor, "record_stream", lambda tensor, stream: None)
    patches.replace(torch.cuda, "default_stream", lambda device=None: defaults[machine.index(device)])
    for module in (torch.cuda, torch.accelerator):
        patches.replace(module, "current_stream", current_stream)
        patches.replace(module, "set_stream", set_stream)
