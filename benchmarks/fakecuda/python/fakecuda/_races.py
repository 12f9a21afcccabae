"""Finds in a trace what would go wrong on asynchronous devices: unordered use of memory, and memory freed too early.

Each stream, each event and the host has a vector clock. A use of memory is safe if its stream's clock covers every
earlier use that conflicts with it.
"""

import collections
import math
from collections.abc import Iterable
from typing import NamedTuple

from fakecuda._entries import Access, Entry, Queue


class _VectorClock(dict[Queue, int]):
    """For each stream, how many of its operations are known to have finished."""

    def absorb(self, other: "_VectorClock") -> None:
        for queue, count in other.items():
            if count > self.get(queue, 0):
                self[queue] = count

    def covers(self, queue: Queue, count: int) -> bool:
        return count <= self.get(queue, 0)


class _Use(NamedTuple):
    queue: Queue
    begin: int
    end: float
    is_written: bool

    def conflicts_with(self, access: Access) -> bool:
        overlaps = self.begin < access.end and access.begin < self.end
        return overlaps and (self.is_written or access.is_written)


class _Block:
    """One allocation. ``queue`` is the stream that it belongs to, or None if it is older than the trace."""

    def __init__(self, queue: Queue | None = None, count: int = 0) -> None:
        self.queue = queue
        self.lent_to: set[Queue] = set()
        # For each use, the last operation that made it: its count on that stream, and its name.
        self.uses: dict[_Use, tuple[int, str]] = {}
        if queue:  # until its stream gets here, the memory may still be in use for an earlier tensor
            self.uses[_Use(queue, 0, math.inf, is_written=True)] = count, "earlier owner of its memory"


def races(entries: Iterable[Entry]) -> list[str]:
    """A sentence for each kind of race. Whatever came before the trace is taken to have finished."""
    checker = _Checker()
    for entry in entries:
        checker.add(entry)
    return list(dict.fromkeys(checker.found))


class _Checker:
    def __init__(self) -> None:
        self.found: list[str] = []
        self._host = _VectorClock()
        self._streams: dict[Queue, _VectorClock] = collections.defaultdict(_VectorClock)
        self._events: dict[int, _VectorClock] = collections.defaultdict(_VectorClock)
        self._blocks: dict[int, _Block] = collections.defaultdict(_Block)

    def add(self, entry: Entry) -> None:
        if entry.kind == "allocate":
            queue = entry.queues[0]
            self._blocks[entry.number] = _Block(queue, self._streams[queue].get(queue, 0))
        elif entry.kind == "lend":
            self._blocks[entry.number].lent_to.add(entry.queues[0])
        elif entry.kind == "free":
            self._free(self._blocks.pop(entry.number, None))
        elif entry.kind == "synchronize":
            self._synchronize(entry)
        elif entry.queues:
            self._enqueue(entry)

    def _free(self, block: _Block | None) -> None:
        """The allocator gives the memory to its own stream's next tensor at once, unless it was lent."""
        if block is None or block.queue is None:
            return
        for use, (count, name) in block.uses.items():
            has_finished = self._streams[block.queue].covers(use.queue, count) or self._host.covers(use.queue, count)
            if not has_finished and use.queue not in block.lent_to:
                self.found.append(f"{_place(block.queue)} may reuse freed memory under {name} on {_place(use.queue)}")

    def _synchronize(self, entry: Entry) -> None:
        if entry.name == "event":
            clocks = [self._events[entry.number]]
        elif entry.name == "device":
            clocks = [clock for (device, _), clock in self._streams.items() if device == entry.number]
        else:
            clocks = [self._streams[queue] for queue in entry.queues]
        for clock in clocks:
            self._host.absorb(clock)

    def _enqueue(self, entry: Entry) -> None:
        at_start = _VectorClock(self._host)
        for queue in entry.queues:
            at_start.absorb(self._streams[queue])
        if entry.kind == "wait":
            at_start.absorb(self._events[entry.number])
        at_end = _VectorClock(at_start)
        for queue in entry.queues:
            at_end[queue] = at_start.get(queue, 0) + 1
            self._streams[queue] = at_end
        if entry.kind == "record":
            self._events[entry.number] = at_end
        self._check_uses(entry, at_start)
        self._add_uses(entry, at_end)
        is_blocking_copy = entry.kind == "host copy" and not entry.number
        if is_blocking_copy or entry.name == "_local_scalar_dense":
            self._host.absorb(at_end)

    def _check_uses(self, entry: Entry, at_start: _VectorClock) -> None:
        for access in entry.accesses:
            for use, (count, name) in self._blocks[access.allocation].uses.items():
                if use.conflicts_with(access) and not at_start.covers(use.queue, count):
                    late = f"{entry.name} on {_place(entry.queues[0])}"
                    self.found.append(f"{late} does not wait for {name} on {_place(use.queue)}")

    def _add_uses(self, entry: Entry, at_end: _VectorClock) -> None:
        for access in entry.accesses:
            if not access.allocation:
                continue
            block = self._blocks[access.allocation]
            # Work on several devices is booked on the stream of the one that has the memory.
            on_its_device = [queue for queue in entry.queues if block.queue and queue[0] == block.queue[0]]
            queue = (on_its_device or entry.queues)[0]
            block.uses[_Use(queue, access.begin, access.end, access.is_written)] = at_end[queue], entry.name


def _place(queue: Queue) -> str:
    device, stream = queue
    return f"cuda:{device} stream {stream}"
