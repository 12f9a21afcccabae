"""Sending a model's weights in buckets, shortly before a call needs them."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, compress, filterfalse, repeat, takewhile
from operator import attrgetter

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._exact.model import WeightsById
from dp_patch._sharded.partition import Devices
from dp_patch._transport import packing
from dp_patch._transport.channel import Transport
from dp_patch._transport.copies import bytes_in, send_aligned
from dp_patch._transport.fingerprint import can_fingerprint
from dp_patch._transport.kept import Kept, Linked
from dp_patch._transport.schedule import Entry, Needs
from dp_patch._transport.shipment import Shipment

_SMALLEST_BUCKET = 1 << 16
# This many buckets are on their way while the devices compute. Each takes its size on device 0 until it has arrived.
_BUCKETS_AHEAD = 3

# Weights that agree in these can share a buffer, or none of them can.
_form_of = attrgetter("dtype", "requires_grad", "is_leaf", "device", "layout", "__class__", "is_nested")


@dataclass(eq=False)
class _Bucket:
    """Weights whose copies have one dtype, and whose gradients return together."""

    keys: list[int]
    shipment: Shipment | None = None  # until it has arrived
    stays: bool = False


@dataclass(eq=False, slots=True)
class Sent:
    """One weight's copies."""

    source: Tensor
    version: int
    cast: torch.dtype | None  # the lower precision of the copies. Device 0 has one only for the sake of a gradient.
    bucket: _Bucket
    copies: Sequence[Tensor] = ()  # by rank, once they have arrived
    is_linked: bool = False
    is_awaited: bool = False  # a backward is yet to read the copies


class Sender:
    """Plans one call's buckets, takes up the copies that the devices have kept, and sends the rest.

    The last call that began in the same way tells which weights this one will need, in what order and precision. Where
    it tells wrong, a weight is sent when it is needed.

    Args:
        entry: the id of the first weight that the call needed, and autocast's dtype then.
        needed: the weights that the call has asked for. It grows.

    Attributes:
        sent: by the id of their weight. One that is taken out is sent again if it is needed again.
        by_storage: those ids, by their weights' memory.
    """

    def __init__(
        self, weights: WeightsById, devices: Devices, transport: Transport, entry: Entry, needed: Needs
    ) -> None:
        self.transport, self._channel, self._devices, self._needed = transport, transport.channel, devices, needed
        self._parameters, self._weights = weights.parameters, weights.all
        self._recurrent = weights.recurrent
        self.schedule = self._channel.schedules.schedule_for(entry, self._weights, transport.staying)
        self.overlaps = transport.overlaps and self.schedule.size > packing.ONE_BUCKET_BYTES
        self.sent: dict[int, Sent] = {}
        self.by_storage: dict[int | None, list[int]] = {}
        self._casts = dict(self.schedule.casts)  # but for weights that this call has needed in another precision
        self._waiting = deque(self.schedule.buckets if self.overlaps else ())  # the buckets that are yet to leave
        self._under_way: deque[_Bucket] = deque()
        self._found: dict[int, int] = {}  # the bytes of the kept copies that were good, by their weight's id
        with _torch.outside_inference_mode(grad=False):
            self._take_up(transport.check_kept(), entry[1])

    def fetch(self, source: Tensor, reach: int, cast: torch.dtype | None) -> Sent:
        """Send the weight unless it is on its way, send what will be needed next, and wait for it."""
        key, devices, with_grad = id(source), self._devices[:reach], torch.is_grad_enabled()

        def good_copies() -> Sent | None:
            sent = self.sent.get(key)
            if sent is None or sent.version != _torch.version(source) or sent.cast not in (None, cast):
                return None
            return sent if len(sent.copies) >= reach or sent.bucket.shipment else None

        with _torch.outside_inference_mode(grad=False):
            while (sent := good_copies()) is None or sent.bucket.shipment:
                if sent is None:
                    self._drop_short(self.sent.pop(key, None), reach)
                    if self._casts.get(key) is not cast:
                        self._casts[key] = None
                    self._send(self._bucket_for(source), devices, needed=source)
                    continue
                while self._waiting and len(self._under_way) <= _BUCKETS_AHEAD:
                    self._send(self._waiting.popleft(), devices)
                self._receive_up_to(sent.bucket, with_grad)
        return sent

    def _drop_short(self, sent: Sent | None, reach: int) -> None:
        """If a weight went to too few devices, so did the rest of its bucket. Let those be sent again along with it."""
        if sent is not None and 0 < len(sent.copies) < reach:
            for key in sent.bucket.keys:
                if (other := self.sent.get(key)) and other.bucket is sent.bucket and not other.is_awaited:
                    del self.sent[key]

    def settle(self) -> None:
        """Leave nothing on its way."""
        self._waiting.clear()
        if self._under_way:
            with _torch.outside_inference_mode(grad=False):
                self._receive_up_to(self._under_way[-1], with_grad=False)
        found, self._found = self._found, {}
        self._channel.log.bytes_skipped += sum(map(found.__getitem__, found.keys() & self._needed))

    def _take_up(self, found: dict[int, Kept], precision: torch.dtype | None) -> None:
        """Note kept copies as sent. They have only just been checked, so from here on every edit will be seen."""
        usable = {
            key: kept
            for key, kept in found.items()
            if kept.layout == self._weights[key].stride()
            and kept.copies[0].dtype in (self._weights[key].dtype, self._casts.get(key, precision))
        }
        for layer in set(self._recurrent.values()):  # its weights must lie in one buffer
            members = [usable[key].copies[0] for key in layer if key in usable]
            is_flat = len(members) == len(layer) and len(set(_torch.storage_keys(members))) == 1
            if members and not is_flat and self._flat_buffer_of(layer):
                usable = {key: kept for key, kept in usable.items() if key not in layer}
        groups: dict[tuple[int, torch.dtype, torch.dtype], list[int]] = {}
        for key, kept in usable.items():
            groups.setdefault(
                (id(self.schedule.bucket_of.get(key)), self._weights[key].dtype, kept.copies[0].dtype), []
            ).append(key)
        for (_, dtype, kept_as), keys in groups.items():
            sources = list(map(self._weights.__getitem__, keys))
            columns: Iterable[Sequence[Tensor]] = [usable[key].copies for key in keys]
            cast = kept_as if kept_as is not dtype else self._casts.get(keys[0])
            if cast and cast is not kept_as:  # they were sent before it was known that 16 bits will do
                rows = [packing.cast_all(row, cast) for row in zip(*columns, strict=True)]
                self._keep(sources, rows)
                columns = zip(*rows, strict=True)
            for sent, copies in zip(self._note_sent(sources, cast, _Bucket(keys, stays=True)), columns, strict=True):
                sent.copies = (sent.source.detach(), *copies[: len(self._devices) - 1])  # they may be on more devices
                self._found[id(sent.source)] = copies[0].nbytes * (len(sent.copies) - 1)
                if cast is None and (linked := usable[id(sent.source)].linked) and self._may_join(linked, sent):
                    sent.copies = linked.copies
                    sent.is_linked = sent.is_awaited = True

    def _may_join(self, linked: Linked, sent: Sent) -> bool:
        """Whether an earlier call's nodes will do with this weight's gradient what this call's own would."""
        route = linked.route
        if not self.transport.shares_links or route.was_taken or route.hold != self.transport.route.hold:
            return False
        is_same_memory = _torch.storage_key(linked.copies[0]) == _torch.storage_key(sent.source)
        return is_same_memory and linked.version == sent.version and sent.source.requires_grad

    def _bucket_for(self, source: Tensor) -> Sequence[int]:
        """The ids of the weights to send for the sake of ``source``.

        Those are its bucket in the schedule. Without one, as much as has been needed so far of its unsent neighbours in
        the model: first those after it, and then those before it, since layers may be used in reverse order.
        """
        if (planned := self.schedule.bucket_of.get(id(source))) is not None:
            return planned
        order = list(self._parameters if id(source) in self._parameters else self._weights)
        place = order.index(id(source))
        so_far = bytes_in(list(map(self._weights.__getitem__, self._needed)))
        bucket, room = [id(source)], min(max(_SMALLEST_BUCKET, so_far), packing.ONE_BUCKET_BYTES)
        for neighbours in order[place + 1 :], reversed(order[:place]):
            for key in takewhile(lambda key: key not in self.sent, neighbours):
                if can_fingerprint(weight := self._weights[key]):
                    room -= weight.nbytes
                    if room < 0:
                        return bucket
                    bucket.append(key)
        return bucket

    def _send(self, keys: Sequence[int], devices: Devices, needed: Tensor | None = None) -> None:
        """Start to send those of these weights that have not been sent, in a buffer for each kind."""
        staying = self.transport.staying
        for key in self._recurrent.keys() & keys if len(devices) > 1 else ():  # they go as they lie on device 0
            if key not in self.sent and (flat := self._flat_buffer_of(layer := self._recurrent[key])):
                sources = list(map(self._weights.__getitem__, layer))
                self._ship(sources, None, staying.issuperset(layer), flat[0].clone(), flat[1], devices)
        keys = list(filterfalse(self.sent.__contains__, keys))
        sources = list(map(self._weights.__getitem__, keys))
        # Copies that stay get buffers of their own, or they would keep their neighbours alive.
        kinds = list(
            zip(map(_form_of, sources), map(self._casts.get, keys), map(staying.__contains__, keys), strict=True)
        )
        distinct = dict.fromkeys(kinds)
        for kind in distinct:
            group = list(compress(sources, map(kind.__eq__, kinds))) if len(distinct) > 1 else sources
            first, (_, cast, stays) = group[0], kind
            if len(devices) > 1 and can_fingerprint(first) and first.device == devices[0]:
                is_cached = first.dtype is torch.float32 and first.is_leaf  # which autocast casts once for all uses
                self._send_packed(group, cast if is_cached else None, stays, devices)
            elif needed is not None and id(needed) in map(id, group):
                self._send_alone(needed, devices)

    def _send_packed(self, group: Sequence[Tensor], cast: torch.dtype | None, stays: bool, devices: Devices) -> None:
        dtype = cast or group[0].dtype
        places = packing.packing_of(group, aligned_for=dtype)
        is_read_in_place = len(group) == 1 and places.is_plain and not (cast or self.overlaps)
        buffer = _torch.flattened(group).detach() if is_read_in_place else places.pack(group, dtype)
        self._ship(group, cast, stays, buffer, places, devices)

    def _send_alone(self, source: Tensor, devices: Devices) -> None:
        (sent,) = self._note_sent([source], None, _Bucket([id(source)]))
        sent.copies = (source.detach(), *chain.from_iterable(send_aligned([source], devices)))
        self._channel.log.bytes_sent += bytes_in([source]) * (len(devices) - 1)

    def _flat_buffer_of(self, layer: Sequence[int]) -> tuple[Tensor, packing.Packing] | None:
        weights = list(map(self._weights.__getitem__, layer))
        is_packable = all(can_fingerprint(weight) and weight.device == self._devices[0] for weight in weights)
        return packing.shared_buffer(weights) if is_packable else None

    def _ship(
        self,
        sources: Sequence[Tensor],
        cast: torch.dtype | None,
        stays: bool,
        buffer: Tensor,
        places: packing.Packing,
        devices: Devices,
    ) -> None:
        keys = list(map(id, sources))
        if self.transport.kept is not None:
            self.transport.kept.forget(keys)
        bucket = _Bucket(keys, Shipment(buffer, places, devices, overlaps=self.overlaps), stays)
        self._under_way.append(bucket)
        self._note_sent(sources, cast, bucket)
        self._channel.log.bytes_sent += sum(map(Tensor.numel, sources)) * buffer.element_size() * (len(devices) - 1)
        for key in self._found.keys() & keys:
            del self._found[key]

    def _note_sent(self, sources: Sequence[Tensor], cast: torch.dtype | None, bucket: _Bucket) -> list[Sent]:
        entries = list(map(Sent, sources, _torch.versions(sources), repeat(cast), repeat(bucket)))
        self.sent.update(zip(bucket.keys, entries, strict=True))
        for key, storage in zip(bucket.keys, _torch.storage_keys(sources), strict=True):
            self.by_storage.setdefault(storage, []).append(key)
        return entries

    def _receive_up_to(self, last: _Bucket, with_grad: bool) -> None:
        """Make the devices wait for this bucket, and for those that left before it."""
        while last.shipment is not None:
            bucket = self._under_way[0]
            assert bucket.shipment is not None
            first, *others = bucket.shipment.receive()
            views = bucket.shipment.packing.views
            entries = [sent if sent and sent.bucket is bucket else None for sent in map(self.sent.get, bucket.keys)]
            sources, rows = list(map(self._weights.__getitem__, bucket.keys)), list(map(views, others))
            # Otherwise device 0 shares the source's memory and version counter, but is a tensor object of its own.
            is_cast_too = with_grad and sources[0].requires_grad and any(sent and sent.cast for sent in entries)
            own = views(first) if is_cast_too else map(Tensor.detach, sources)
            for sent, copies in zip(entries, zip(own, *rows, strict=True), strict=True):
                if sent:
                    sent.copies = copies
            if bucket.stays and all(entries):
                self._keep(sources, rows)
            bucket.shipment = None
            self._under_way.popleft()

    def _keep(self, sources: Sequence[Tensor], rows: Sequence[Sequence[Tensor]]) -> None:
        transport = self.transport
        if transport.kept is not None and transport.staying.issuperset(map(id, sources)):
            transport.kept.keep(sources, map(Tensor.stride, sources), rows)
