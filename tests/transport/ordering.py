"""Which work on simulated devices would be ordered on real ones, by streams and events.

Each stream has a vector clock. Two uses of the same memory race if one is a write and neither is in the other's past.
Memory belongs to the stream that allocated it, which may be using it until then, and reuses it as soon as it is freed.
"""

import collections
import contextlib
import sys
import threading
import weakref
from dataclasses import dataclass, field

import pytest
import torch
from torch.utils._pytree import tree_flatten

from dp_patch.testing._memory import storage_of
from dp_patch.testing._operators import OperatorMode, _schema
from dp_patch.testing._streams import Event, Stream


@dataclass
class Work:
    name: str
    streams: list
    clock: dict

    def is_before(self, clock):
        return all(clock.get(stream, 0) >= self.clock.get(stream, 0) for stream in self.streams)

    def runs_beside(self, other):
        return not self.is_before(other.clock) and not other.is_before(self.clock)


@dataclass
class _Block:
    owner: object  # None for memory from before the recording, or that `record_stream` protects
    uses: dict = field(default_factory=dict)  # (streams, first byte, last byte, is written) -> the last such work


class Recording:
    """What the devices were asked to do.

    Attributes:
        races: a sentence for each.
        work: every kernel and copy, in the order in which they were started.
        waits: the lines of dp_patch that have made a stream wait.
    """

    def __init__(self, ignored_wait):
        self.races, self.work, self.waits = set(), [], set()
        self._ignored_wait, self._lock = ignored_wait, threading.RLock()
        self._clocks, self._blocks, self._watchers = collections.defaultdict(dict), {}, []

    def named(self, *names):
        return [work for work in self.work if work.name in names]

    def copies(self):
        return [work for work in self.work if len(work.streams) == 2]

    def record(self, event, stream):
        event.clock = self._clocks[stream]

    def wait(self, stream, clock, caller):
        if caller.f_globals["__name__"].startswith("dp_patch"):
            self.waits.add(line := (caller.f_code.co_name, caller.f_lineno))
            if line == self._ignored_wait:
                return
        with self._lock:
            self._clocks[stream] = _latest([self._clocks[stream], clock])

    def protect(self, tensor):
        with torch._C.DisableTorchFunction():
            if block := self._blocks.get(storage_of(tensor)._cdata):
                block.owner = None

    def run(self, original, mode, operator, args, kwargs):
        machine, schema = mode.machine, _schema(operator)
        operands = list(mode._operands(schema, args, kwargs))
        result = original(mode, operator, args, kwargs)
        if operator.is_view or schema.name in ("set_", "record_stream"):
            return result
        known = {operand.storage._cdata for operand in operands if operand.storage is not None}
        results = [own for own in tree_flatten(result)[0] if isinstance(own, torch.Tensor)]
        new = [own for own in results if (storage := storage_of(own)) is not None and storage._cdata not in known]
        uses = [(own.tensor, own.argument in schema.written) for own in operands] + [(tensor, True) for tensor in new]

        def stream_of(tensor):
            label = machine.memory.label(storage_of(tensor))
            return torch.cuda.current_stream(label) if label >= 0 else None

        with self._lock:
            for tensor in filter(stream_of, new):
                self._allocate(storage_of(tensor), stream_of(tensor))
            uses = [use for use in uses if stream_of(use[0]) and use[0].layout is torch.strided and use[0].numel()]
            if uses and "empty" not in schema.name:
                self._start(schema.name, list({stream_of(tensor): None for tensor, _ in uses}), uses)
        return result

    def _allocate(self, storage, stream):
        earlier = Work("the last owner of its memory", [stream], self._clocks[stream])
        self._blocks[key := storage._cdata] = _Block(stream, {(None, 0, storage.nbytes(), True): earlier})
        self._watchers.append(weakref.ref(storage, lambda _: self._free(key)))

    def _free(self, key):
        with self._lock:
            block = self._blocks.pop(key, None)
            for work in block.uses.values() if block and block.owner else ():
                own = [stream for stream in work.streams if stream.device == block.owner.device]
                if not Work(work.name, own, work.clock).is_before(self._clocks[block.owner]):
                    self.races.add(f"memory is freed under {work.name}")

    def _start(self, name, streams, uses):
        """A copy between devices makes the current streams of both wait for each other."""
        before = _latest(self._clocks[stream] for stream in streams)
        work = Work(name, streams, before | {stream: before.get(stream, 0) + 1 for stream in streams})
        self._clocks.update(dict.fromkeys(streams, work.clock))
        self.work.append(work)
        spans = [(self._blocks.setdefault(storage_of(t)._cdata, _Block(None)), *_span(t), w) for t, w in uses]
        for block, first, last, is_written in spans:
            for (_, start, stop, was_written), earlier in block.uses.items():
                if start < last and first < stop and (is_written or was_written) and not earlier.is_before(before):
                    self.races.add(f"{name} does not wait for {earlier.name}")
        for block, *use in spans:
            block.uses[(tuple(streams), *use)] = work


def _latest(clocks):
    latest = {}
    for clock in clocks:
        latest.update({stream: count for stream, count in clock.items() if count > latest.get(stream, 0)})
    return latest


def _span(tensor):
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return [(tensor.storage_offset() + count) * tensor.element_size() for count in (0, length)]


@contextlib.contextmanager
def recording(ignored_wait=None):
    """Record the work of all threads in a simulation. One of `Recording.waits` can be made to do nothing."""
    log, run = Recording(ignored_wait), OperatorMode._run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OperatorMode, "_run", lambda *call: log.run(run, *call))
        patch.setattr(Event, "record", lambda event, stream: log.record(event, stream))
        patch.setattr(Stream, "wait_event", lambda stream, event: log.wait(stream, event.clock, sys._getframe(1)))
        patch.setattr(Stream, "wait_stream", lambda own, other: log.wait(own, log._clocks[other], sys._getframe(1)))
        patch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: log.protect(tensor))
        yield log
