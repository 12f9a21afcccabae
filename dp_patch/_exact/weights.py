"""The copies of a model's weights in one exact call, and which of them are still good."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dp_patch import _python, _torch
from dp_patch._common.arguments import tensors_among
from dp_patch._exact.connecting import Connector
from dp_patch._exact.model import Model
from dp_patch._exact.sending import Sender, Sent
from dp_patch._sharded.partition import Devices
from dp_patch._sharded.tensor import plain_tensors_of
from dp_patch._transport.channel import Channel, Transport
from dp_patch._transport.copies import bytes_in
from dp_patch._transport.schedule import Entry, Needs
from dp_patch._transport.streams import CurrentStreams


class Weights:
    """Gives operators each device's copy of a weight. One that is edited is sent again if it is needed again."""

    def __init__(self, model: Model, devices: Devices, channel: Channel, no_sync: bool) -> None:
        self.devices, self.channel, self.no_sync = devices, channel, no_sync
        self._members = model.weights_by_id()
        self.by_id = self._members.all
        self._with_grad, self._streams = torch.is_grad_enabled(), CurrentStreams(devices)
        self._device_type, self._is_exposed = devices[0].type, False
        self._entry: Entry | None = None
        self._needed: Needs = {}
        # These two are made when they are first needed.
        self._sender: Sender | None = None
        self._connector: Connector | None = None
        self._sent: dict[int, Sent] = {}  # the sender's

    @property
    def transport(self) -> Transport | None:
        return None if self._sender is None else self._sender.transport

    def needed(self) -> list[Tensor]:
        return list(map(self.by_id.__getitem__, self._needed))

    def bytes_needed(self) -> int:
        return bytes_in(self.needed())

    def copies(self, source: Tensor, reach: int, is_cast: bool = False) -> Sequence[Tensor]:
        """The weight on at least that many of the first devices.

        With ``is_cast``, for an operator that autocast runs in its lower precision, the copies may be in that.
        """
        key, cast = id(source), self._lower_precision() if is_cast else None
        if self._needed.setdefault(key, cast) is not cast:
            self._needed[key] = None
        sent = self._sent.get(key)
        if (
            sent is None
            or len(sent.copies) < reach
            or sent.version != _torch.version(source)
            or (sent.cast is not cast and sent.cast is not None)
        ):
            sent = self._fetch(source, reach, cast)
        if not torch.is_grad_enabled():
            return sent.copies
        if not source.requires_grad:
            sent.is_awaited = True
            return [copy.detach() for copy in sent.copies] if sent.is_linked else sent.copies
        if not sent.is_linked:
            self._link(sent)
        sent.is_awaited = True
        return sent.copies

    def _fetch(self, source: Tensor, reach: int, cast: torch.dtype | None) -> Sent:
        with self._streams.visited(), _torch.outside_selective_checkpoints():
            return (self._sender or self._open(id(source))).fetch(source, reach, cast)

    def _open(self, first: int) -> Sender:
        with _python.lock_for(self.channel):
            transport = self.channel.open(
                self._members.parameters.values(), self.devices, self._with_grad, self.no_sync
            )
        if self._is_exposed and transport.kept is not None:
            transport.kept.expose()
        self._entry = self._entry or (first, self._lower_precision())
        self._sender = Sender(self._members, self.devices, transport, self._entry, self._needed)
        self._sent = self._sender.sent
        return self._sender

    def _link(self, sent: Sent) -> None:
        assert self._sender is not None
        self._connector = self._connector or Connector(self._sender, self.by_id, self.devices, self._streams)
        with _torch.outside_selective_checkpoints():
            self._connector.link(sent)

    def _lower_precision(self) -> torch.dtype | None:
        """The dtype to which autocast would cast a weight, if 16-bit copies can stand in for that cast.

        Without autocast's cache, one device adds up the gradients of a weight's uses in full precision. And on a
        stream that the forward has forked, device 0's 16-bit copy may not be ready.
        """
        is_on, dtype = _torch.autocast_state(self._device_type)
        if is_on and dtype.itemsize == 2 and torch.is_autocast_cache_enabled():
            return dtype if self._streams.is_current_on_device_0() else None
        return None

    def expose(self) -> None:
        """Take note that the program's own code gets copies, and not only torch's operators."""
        self._is_exposed = True
        if self.transport is not None and self.transport.kept is not None:
            self.transport.kept.expose()

    def note_write(self, storage: int | None, tensor_id: int) -> None:
        if self._sender is None:
            return
        for key in (tensor_id, *self._sender.by_storage.pop(storage, ())):
            if self._connector is not None:
                self._connector.leave_out(key)
            sent = self._sent.pop(key, None)
            if sent and sent.is_awaited and sent.cast is None and sent.version == _torch.version(sent.source):
                if (kept := self._sender.transport.kept) is not None:
                    kept.forget([key])
                _follow_hidden_edit(sent)

    def note_backward(self) -> None:
        """Drop the copies of weights that have gradient hooks, which may have stepped an optimizer out of our sight."""
        for key, sent in list(self._sent.items()):
            sent.is_awaited = False
            if _torch.has_gradient_hooks(sent.source):
                del self._sent[key]

    @contextlib.contextmanager
    def moving(self, weights: Iterable[Any]) -> Iterator[None]:
        """For a block that gives these weights new memory and leaves their values alone.

        The copies stay good if each weight ends up at the same place in its buffer.
        """
        sent = [entry for weight in weights if (entry := self._sent.get(id(weight)))]
        sent = [entry for entry in sent if entry.version == _torch.version(entry.source)]
        sources = [entry.source for entry in sent]
        places = list(map(Tensor.storage_offset, sources))
        yield
        if places != list(map(Tensor.storage_offset, sources)):
            for source in sources:
                del self._sent[id(source)]
            return
        for entry, version, storage in zip(sent, _torch.versions(sources), _torch.storage_keys(sources), strict=True):
            assert self._sender is not None
            entry.version = version
            self._sender.by_storage.setdefault(storage, []).append(id(entry.source))

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Treat a part of the call as if it were a call of its own inside ``no_sync``."""
        earlier = self.no_sync
        self._start_anew(no_sync=True)
        try:
            yield
        finally:
            self._start_anew(earlier)

    def finish(self) -> None:
        """At the end of the call: leave nothing on its way, and tell the next such call which weights it will need."""
        if self._sender is not None:
            self._sender.settle()
        if self._entry is not None:
            self.channel.schedules.note(self._entry, dict(self._needed))

    def clear(self) -> None:
        if self._sender is not None:
            self._sender.settle()
            self._sender.sent.clear()
            self._sender.by_storage.clear()
        self._connector = None

    def _start_anew(self, no_sync: bool) -> None:
        if no_sync != self.no_sync:
            self.clear()
            self.no_sync, self._sender = no_sync, None


def close_window(weights: Weights, output: Any) -> None:
    """If this call ends a ``no_sync`` window, see to it that the held gradients arrive."""
    is_due = weights.transport is None and not weights.no_sync and weights.channel.held
    if weights.transport is not None and weights.transport.closes:
        weights.transport.close_after(part for result in tensors_among(output) for part in plain_tensors_of(result))
    elif is_due and any(result.requires_grad for result in tensors_among(output)):
        weights.channel.held.deliver()  # it sent no weight, so nothing in its backward would take them along


def _follow_hidden_edit(sent: Sent) -> None:
    """Repeat on the copies an edit of the weight that went past the version counter.

    On one device, backward would compute with the new values.
    """
    source, first = sent.source.detach(), sent.copies[0]
    was_replaced = _torch.storage_key(source) != _torch.storage_key(first)
    for copy in sent.copies if was_replaced else sent.copies[1:]:
        if was_replaced:
            _torch.set_data(copy, source.to(copy.device))
        elif copy.shape == source.shape:
            copy.data.copy_(source)
