"""What dp_patch keeps for one model between its calls, whichever way they run."""

import functools
import weakref
from collections.abc import Collection, Sequence

import torch
from torch import nn

from dp_patch import _torch
from dp_patch._common import options, warnings
from dp_patch._common.cache import Cache
from dp_patch._common.call_log import MOST_KINDS, CallLog
from dp_patch._common.lock import LOCK
from dp_patch._patching import Span
from dp_patch._transport.channel import Channel
from dp_patch._transport.faults import check_copies

# The patches that only a program with a call on several devices needs.
first_call = Span()

_records: dict[int, "Record"] = {}  # by the id of the source. A record keeps no model alive, and leaves with its own.
kept_logs: list[CallLog] | None = None  # for `--explain`, which outlives the sources


class Record:
    """One model's channel and log. A global table holds it, so it must hold none of the program's code or classes.

    Attributes:
        lock: the channel's. See Note [The order of locks].
        members: the ids of its modules, as of the last call.
        devices: those of the last call.
        estimates, counts_of_passes, shortcuts: what the choice of the number of devices has learned.
    """

    def __init__(self, source: nn.Module) -> None:
        self.source = weakref.ref(source, functools.partial(_records.pop, id(source)))
        self.log = CallLog(type(source).__name__)
        self.channel = Channel(self.log)
        self.lock = self.channel.lock
        self.members: Collection[int] = ()
        self.devices: Sequence[torch.device] = ()
        self.estimates = Cache(MOST_KINDS)
        self.counts_of_passes = Cache(8192)
        self.shortcuts = Cache(256)

    def note_call(self, members: Collection[int], devices: Sequence[torch.device], *, is_exact: bool) -> None:
        check_copies(*devices)
        if not is_exact and options.numbers_for_shares():
            warnings.warn_once(
                warnings.Site(type(self.source())),
                "runs on replicas, which ignore `shares` and divide the batch evenly",
                f"Only exact calls follow it. {warnings.EXACT_REMEDY}",
                topic="shares",
            )
        with LOCK:
            self.members = members
            self.devices = devices
            self.log.calls += 1
            self.log.exact_calls += is_exact
            if not is_exact:
                CallLog.any_has_shared_out = True

    def release(self) -> None:
        """Deliver the held gradients, and free the copies of the weights."""
        with self.lock:
            self.channel.held.deliver()
            self.channel.free_copies()
            self.members = ()
            self.shortcuts.clear()


def record_of(source: nn.Module) -> Record:
    """The record for a call on several devices that is about to start. Every such call comes here first."""
    first_call.hold()
    warnings.stop_postponing()
    with LOCK:
        record = _records.get(id(source))
        if record is None:
            record = _records[id(source)] = Record(source)
            if kept_logs is not None and not warnings.is_rehearsal():
                kept_logs.append(record.log)
        return record


def find_record(source: nn.Module) -> Record | None:
    return _records.get(id(source))


def all_records() -> list[Record]:
    with LOCK:
        return list(_records.values())


def records_around(model: nn.Module) -> list[Record]:
    """The records of the sources that lie inside ``model``, or that it lies inside of."""
    inside = _torch.modules_by_id(model)
    sources = [(record, record.source()) for record in all_records()]
    return [
        record
        for record, source in sources
        if source is not None
        and (id(source) in inside or (id(model) in record.members and id(model) in _torch.modules_by_id(source)))
    ]
