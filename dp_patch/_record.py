"""What dp_patch keeps for one model between its calls, whichever way they run."""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch
from torch import nn

from dp_patch import _torch
from dp_patch._common import options, warnings
from dp_patch._common.call_log import CallLog
from dp_patch._common.lock import LOCK
from dp_patch._patching import Trigger
from dp_patch._transport.channel import Channel
from dp_patch._transport.faults import check_copies

# The patches that only a program with a call on several devices needs.
first_call = Trigger()

_records: dict[int, "Record"] = {}  # by the id of the source. A record keeps no model alive, and leaves with its own.
_kept_logs: list[CallLog] | None = None
_has_shared_out = False  # for a model that is gone


class Record:
    """One model's channel and log. A global table holds it, so it must hold none of the program's code or classes.

    Attributes:
        lock: the channel's. See Note [The order of locks].
        members: the ids of its modules, as of the last call.
        devices: those of the last call.
        estimates, counts_of_passes, shortcuts: what the choice of the number of devices has learned.
    """

    def __init__(self, source: nn.Module) -> None:
        self.source = weakref.ref(source, functools.partial(_forget, id(source)))
        self.log = CallLog(type(source).__name__)
        self.channel = Channel(self.log)
        self.lock = self.channel.lock
        self.members: Collection[int] = ()
        self.devices: Sequence[torch.device] = ()
        self.estimates: dict[Hashable, Any] = {}
        self.counts_of_passes: OrderedDict[Hashable, int] = OrderedDict()
        self.shortcuts: dict[Hashable, tuple[int, float]] = {}

    def note_call(self, members: Collection[int], devices: Sequence[torch.device], *, is_exact: bool) -> None:
        check_copies(*devices)
        if not is_exact and options.numbers_for_shares():
            warnings.warn_once(
                warnings.Site(type(self.source()), "", "forward"),
                "runs on replicas, which ignore `shares` and divide the batch evenly",
                f"Only exact calls follow it. {warnings.exact_remedy()}",
                topic="shares",
            )
        with LOCK:
            self.members = members
            self.devices = devices
            self.log.calls += 1
            self.log.exact_calls += is_exact

    def release(self) -> None:
        """Deliver the held gradients, and free the copies of the weights."""
        with self.lock:
            self.channel.held.deliver()
            self.channel.free_copies()
            self.members = ()
            self.shortcuts.clear()


def record_of(source: nn.Module) -> Record:
    """The record for a call on several devices that is about to start. Every such call comes here first."""
    first_call.fire()
    warnings.stop_postponing()
    with LOCK:
        record = _records.get(id(source))
        if record is None:
            record = _records[id(source)] = Record(source)
            if _kept_logs is not None and not warnings.is_rehearsal():
                _kept_logs.append(record.log)
        return record


def _forget(key: int, reference: object) -> None:
    global _has_shared_out
    if (record := _records.pop(key, None)) and record.log.has_shared_out():
        _has_shared_out = True


def has_shared_out() -> bool:
    """Whether any call in this process has given work to a second device."""
    return any(record.log.has_shared_out() for record in all_records()) or _has_shared_out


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


def keep_logs() -> list[CallLog]:
    """A list to which the log of every source is added from now on, so that it outlives the source."""
    global _kept_logs
    if _kept_logs is None:
        _kept_logs = [record.log for record in all_records()]
    return _kept_logs
