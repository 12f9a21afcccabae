"""Sending a model's weights when a call first needs them, in buckets."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._common.arguments import tensors_among
from dp_patch._common.lock import LOCK
from dp_patch._sharded.partition import Devices
from dp_patch._sharded.tensor import plain_tensors_of
from dp_patch._transport.channel import Channel, Transport
from dp_patch._transport.fingerprint import can_fingerprint
from dp_patch._transport.link import link

_MOST_ENTRY_POINTS = 16
_SMALLEST_BUCKET = 1 << 16


@dataclass(slots=True)
class _Sent:
    source: Tensor
    version: int
    copies: Sequence[Tensor]  # by rank
    bucket: list[int]  # the ids of the sources that travelled with it
    is_linked: bool = False
    is_awaited: bool = False  # a backward is yet to read the copies


@dataclass
class Weights:
    """The copies of one call. A weight that is edited is sent again if it is needed again."""

    parameters: dict[int, Tensor]  # by id, in the order of the modules
    buffers: dict[int, Tensor]
    devices: Devices
    channel: Channel
    no_sync: bool
    transport: Transport | None = None  # from when a weight is first needed
    _with_grad: bool = field(default_factory=torch.is_grad_enabled)
    _sent: dict[int, _Sent] = field(default_factory=dict)
    _by_storage: dict[int | None, list[int]] = field(default_factory=dict)
    _needed: dict[int, None] = field(default_factory=dict)
    bytes_needed: int = 0

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self.parameters or id(tensor) in self.buffers

    def copies(self, source: Tensor, reach: int) -> Sequence[Tensor]:
        """The weight on at least that many of the first devices."""
        key = id(source)
        if key not in self._needed:
            self._needed[key] = None
            self.bytes_needed += source.nbytes
        sent = self._sent.get(key)
        if sent is None or len(sent.copies) < reach or sent.version != _torch.version(source):
            self._sent.pop(key, None)
            self._send(self._bucket_for(source), self.devices[:reach])
            sent = self._sent[key]
        if not torch.is_grad_enabled():
            return sent.copies
        sent.is_awaited = True
        if not source.requires_grad:
            return [copy.detach() for copy in sent.copies] if sent.is_linked else sent.copies
        if not sent.is_linked:
            self._link(sent)
        return sent.copies

    def note_write(self, storage: int | None, tensor_id: int) -> None:
        for key in (tensor_id, *self._by_storage.pop(storage, ())):
            sent = self._sent.pop(key, None)
            if sent and sent.is_awaited and sent.version == _torch.version(sent.source):
                _follow_hidden_edit(sent)

    def note_backward(self) -> None:
        """Hooks have run out of our sight, and some step an optimizer."""
        for key, sent in list(self._sent.items()):
            sent.is_awaited = False
            if _torch.has_gradient_hooks(sent.source):
                del self._sent[key]

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Treat a part of the call as if it were a call of its own inside ``no_sync``."""
        earlier = self.no_sync
        self._start_anew(no_sync=True)
        try:
            yield
        finally:
            self._start_anew(earlier)

    def remember(self) -> None:
        if self._needed:
            if len(self.channel.used_weights) >= _MOST_ENTRY_POINTS:
                self.channel.used_weights.clear()
            self.channel.used_weights[next(iter(self._needed))] = list(self._needed)

    def clear(self) -> None:
        self._sent.clear()
        self._by_storage.clear()

    def _start_anew(self, no_sync: bool) -> None:
        if no_sync != self.no_sync:
            self.no_sync, self.transport = no_sync, None
            self.clear()

    def _opened(self) -> Transport:
        if self.transport is None:
            with LOCK:
                self.transport = self.channel.open(self.parameters.values(), self._with_grad, self.no_sync)
        return self.transport

    def _bucket_for(self, source: Tensor) -> list[Tensor]:
        """All that the last such call needed. Without one, as much of what follows as has been needed so far."""
        used = self.channel.used_weights.get(next(iter(self._needed)), ())
        if id(source) in used:
            return list(self._unsent(used, source))
        order = list(self.parameters if id(source) in self.parameters else self.buffers)
        bucket, room = [], max(_SMALLEST_BUCKET, self.bytes_needed) + source.nbytes
        for weight in self._unsent(order[order.index(id(source)) :], source):
            room -= weight.nbytes
            if room < 0:
                break
            bucket.append(weight)
        return bucket

    def _unsent(self, keys: Sequence[int], needed: Tensor) -> Iterator[Tensor]:
        for key in keys:
            weight = self.parameters.get(key, self.buffers.get(key))
            if weight is needed or (
                weight is not None
                and key not in self._sent
                and can_fingerprint(weight)
                and weight.device == self.devices[0]
            ):
                yield weight

    def _send(self, bucket: Sequence[Tensor], devices: Devices) -> None:
        parameters = [weight for weight in bucket if id(weight) in self.parameters]
        buffers = [weight for weight in bucket if id(weight) not in self.parameters]
        transport = self._opened()
        for sources, send in ((parameters, transport.send_parameters), (buffers, transport.send_buffers)):
            keys = list(map(id, sources))
            # Device 0 shares the source's memory and version counter, but is a tensor object of its own.
            columns = zip(map(Tensor.detach, sources), *send(sources, devices, aligned=True), strict=True)
            for key, source, copies in zip(keys, sources, columns, strict=True):
                self._sent[key] = _Sent(source, _torch.version(source), copies, keys)
                self._by_storage.setdefault(_torch.storage_key(source), []).append(key)

    def _link(self, needed: _Sent) -> None:
        """A bucket shares a graph node, so that its gradients return together."""
        group = [needed]
        if _can_share_node(needed.source):
            others = filter(None, map(self._sent.get, needed.bucket))
            group = [
                own
                for own in others
                if own.bucket is needed.bucket and not own.is_linked and _can_share_node(own.source)
            ]
        # New objects where a graph may have saved the old ones, as those of a frozen weight.
        columns = [[copy.detach() for copy in own.copies] if own.is_awaited else own.copies for own in group]
        route = self._opened().route if needed.source.is_leaf else None
        rows = link([own.source for own in group], list(zip(*columns, strict=True)), route, zeros_if_unused=False)
        for own, copies in zip(group, zip(*rows, strict=True), strict=True):
            own.copies, own.is_linked = copies, True


def close_window(weights: Weights, output: Any) -> None:
    """If this call ends a ``no_sync`` window, see to it that the held gradients arrive."""
    is_due = weights.transport is None and not weights.no_sync and weights.channel.held
    if weights.transport is not None and weights.transport.closes:
        weights.transport.close_after(part for result in tensors_among(output) for part in plain_tensors_of(result))
    elif is_due and any(result.requires_grad for result in tensors_among(output)):
        weights.channel.held.deliver()  # it sent no weight, so nothing in its backward would take them along


def _can_share_node(source: Tensor) -> bool:
    """Backward visits all sources of a node. One that goes unused must neither call hooks nor enter a history."""
    return source.requires_grad and source.is_leaf and not _torch.has_gradient_hooks(source)


def _follow_hidden_edit(sent: _Sent) -> None:
    """On one device, backward computes with what was written past the version counter. So it does here."""
    source, device_0 = sent.source.detach(), sent.copies[0]
    was_replaced = _torch.storage_key(source) != _torch.storage_key(device_0)
    for copy in sent.copies if was_replaced else sent.copies[1:]:
        if was_replaced:
            _torch.set_data(copy, source.to(copy.device))
        elif copy.shape == source.shape:
            copy.data.copy_(source)
