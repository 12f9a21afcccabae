"""Streams and events. Every operator has finished when it returns, so there is nothing for them to order."""

import time
from collections import defaultdict
from threading import get_ident
from typing import Any

import torch


class _Finished:
    """What events and streams have in common. There is never anything to wait for."""

    def query(self) -> bool:
        return True

    def wait(self, *args: object, **kwargs: object) -> None:
        pass

    synchronize = wait_event = wait_stream = wait


class Event(_Finished):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._recorded_at = 0.0

    def record(self, stream: object = None) -> None:
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        return (end_event._recorded_at - self._recorded_at) * 1000


class Stream(_Finished):
    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.device_index = torch.cuda._get_device_index(device, optional=True)
        self.device = torch.device("cuda", self.device_index)
        self.priority = priority
        self._contexts: defaultdict[int, list[Any]] = defaultdict(list)  # of each thread that is inside

    def __enter__(self) -> "Stream":
        context = torch.cuda.stream(self)  # type: ignore[arg-type]
        context.__enter__()
        self._contexts[get_ident()].append(context)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._contexts[get_ident()].pop().__exit__(*exception)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def is_capturing(self) -> bool:
        return False
