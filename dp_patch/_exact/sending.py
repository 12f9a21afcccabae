"""Sending a model's weights in buckets, shortly before a call needs them.

These are steps 1 to 4 of Note [A weight's way out and back] in ``weights``.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, filterfalse, repeat, takewhile
from operator import attrgetter

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._exact.model import WeightsById
from dp_patch._sharded.partition import Devices, Tensors
from dp_patch._transport import packing
from dp_patch._transport.channel import Transport
from dp_patch._transport.copies import bytes_in, send_aligned
from dp_patch._transport.fingerprint import can_fingerprint
from dp_patch._transport.kept import Kept, Linked
from dp_patch._transport.schedule import Entry, Needs, schedule_for
from dp_patch._transport.shipment import Shipment

_SMALLEST_BUCKET = 1 << 16
# This many buckets are on their way while the devices compute. Each takes its size on device 0 until it has arrived.
_BUCKETS_AHEAD = 3

# Weights that agree in these can share a buffer, or none of them can.
_form_of = attrgetter("dtype", "requires_grad", "is_leaf", "device", "layout", "__class__", "is_nested")


@dataclass(eq=False)
class _Bucket:
    """Weights whose copies have one dtype, and whose gradients return together."""

    sources: Tensors
    cast: torch.dtype | None = None  # the lower precision of the copies, if any
    stays: bool = False  # the devices keep the copies after the call
    shipment: Shipment | None = None  # until it has arrived


@dataclass(eq=False, slots=True)
class Sent:
    """One weight's copies."""

    source: Tensor
    version: int
    cast: torch.dtype | None  # the bucket's. Device 0 has a copy in that only for the sake of a gradient.
    bucket: _Bucket
    copies: Tensors = ()  # by rank, once they have arrived
    is_linked: bool = False
    is_awaited: bool = False  # a backward is yet to read the copies

    def serves(self, cast: torch.dtype | None) -> bool:
        """Whether the copies are up to date, and precise enough for a use that is cast to this, or not at all."""
        return (self.cast is cast or self.cast is None) and self.version == _torch.version(self.source)


class Sender:
    """Takes up the copies that the devices have kept, and sends the rest. Its tables go by the weights' ids.

    Args:
        entry: the first weight that the call needed, and autocast's dtype then.
        needed: the weights that the call has asked for. It grows.

    Attributes:
        sent: one that is taken out of this is sent again if it is needed again.
        by_storage: the weights that have been sent, by their memory.
    """

    def __init__(
        self, weights: WeightsById, devices: Devices, transport: Transport, entry: Entry, needed: Needs
    ) -> None:
        self.transport = transport
        self._log = transport.channel.log
        self._members = weights
        self._weight_for = weights.all.__getitem__
        self._devices = devices
        self._needed = needed
        self.schedule = schedule_for(transport.channel.needs.get(entry, {}), weights.all, transport.staying)
        self.overlaps = transport.overlaps and self.schedule.size > packing.ONE_BUCKET_BYTES
        self.sent: dict[int, Sent] = {}
        self.by_storage: dict[int | None, list[int]] = defaultdict(list)
        self._casts = dict(self.schedule.casts)  # but for weights that this call has needed in another precision
        self._waiting = deque(self.schedule.buckets if self.overlaps else ())  # the buckets that are yet to leave
        self._under_way: deque[_Bucket] = deque()
        self._spared: dict[int, int] = {}  # the bytes that each kept copy spares the call, if it is needed
        with _torch.outside_inference_mode(grad=False):
            self._take_up(transport.check_kept(), precision=entry[1])

    def fetch(self, source: Tensor, count: int, cast: torch.dtype | None) -> Sent:
        """Send the weight to so many devices unless it is on its way, send what comes next, and wait for it."""
        key = id(source)
        devices = self._devices[:count]
        with_grad = torch.is_grad_enabled()
        with _torch.outside_inference_mode(grad=False):
            while True:
                sent = self.sent.get(key)
                if sent and sent.serves(cast):
                    if sent.bucket.shipment:
                        while self._waiting and len(self._under_way) <= _BUCKETS_AHEAD:
                            self._send(self._waiting.popleft(), devices)
                        self._receive_up_to(sent.bucket, with_grad)
                    if len(sent.copies) >= count:
                        return sent
                    # It went to too few devices, and so did the rest of its bucket. Let those travel with it again.
                    for other in self.still_in(sent.bucket):
                        if not other.is_awaited:
                            del self.sent[id(other.source)]
                self.sent.pop(key, None)
                if self._casts.get(key) is not cast:
                    self._casts[key] = None
                self._send(self.schedule.bucket_of.get(key) or self._with_neighbours(key), devices)
                if key not in self.sent:
                    self._send_alone(source, devices)

    def still_in(self, bucket: _Bucket) -> list[Sent]:
        """Those of its weights that have been neither dropped nor sent again."""
        return [sent for sent in map(self.sent.get, map(id, bucket.sources)) if sent and sent.bucket is bucket]

    def settle(self) -> None:
        """Leave nothing on its way."""
        self._waiting.clear()
        if self._under_way:
            with _torch.outside_inference_mode(grad=False):
                self._receive_up_to(self._under_way[-1], with_grad=False)
        self._log.bytes_skipped += sum(map(self._spared.pop, self._spared.keys() & self._needed))

    def _take_up(self, found: dict[int, Kept], precision: torch.dtype | None) -> None:
        """Note kept copies as sent. They have only just been checked, so from here on every edit will be seen."""
        usable = {}
        for key, kept in found.items():
            source = self._weight_for(key)
            dtypes = source.dtype, self._casts.get(key, precision)
            if kept.layout == source.stride() and kept.copies[0].dtype in dtypes:
                usable[key] = kept
        for layer in set(self._members.recurrent.values()):  # cuDNN wants its weights in one buffer
            copies = [usable[key].copies[0] for key in layer if key in usable]
            is_flat = len(copies) == len(layer) and len(set(_torch.storage_keys(copies))) == 1
            if copies and not is_flat and self._flat_buffer_of(layer):
                usable = {key: kept for key, kept in usable.items() if key not in layer}

        # Their gradients return in the schedule's buckets.
        groups = defaultdict(list)
        for key, kept in usable.items():
            groups[id(self.schedule.bucket_of.get(key)), self._weight_for(key).dtype, kept.copies[0].dtype].append(key)
        for (_, dtype, kept_as), keys in groups.items():
            cast = self._casts.get(keys[0]) if kept_as is dtype else kept_as
            bucket = _Bucket(list(map(self._weight_for, keys)), cast, stays=True)
            columns: Iterable[Tensors] = [usable[key].copies for key in keys]
            if cast and cast is not kept_as:  # they were sent before it was known that 16 bits will do
                rows = [packing.cast_all(row, cast) for row in zip(*columns, strict=True)]
                self._keep(bucket, rows)
                columns = zip(*rows, strict=True)
            for key, sent, others in zip(keys, self._note_sent(bucket), columns, strict=True):
                sent.copies = sent.source.detach(), *others[: len(self._devices) - 1]  # they may be on more devices
                self._spared[key] = others[0].nbytes * (len(sent.copies) - 1)
                if cast is None and (linked := usable[key].linked) and self._may_join(linked, sent):
                    sent.copies = linked.copies
                    sent.is_linked = sent.is_awaited = True

    def _may_join(self, linked: Linked, sent: Sent) -> bool:
        """Whether an earlier call's nodes will do with this weight's gradient what this call's own would."""
        route = linked.route
        if not self.transport.shares_links or route.was_taken or route.hold != self.transport.route.hold:
            return False
        is_same_memory = _torch.storage_key(linked.copies[0]) == _torch.storage_key(sent.source)
        return is_same_memory and linked.version == sent.version and sent.source.requires_grad

    def _with_neighbours(self, first: int) -> list[int]:
        """A bucket for a weight that the schedule lacks. It is as large as all that has been needed so far.

        So a first call takes few buckets, and sends at most twice what it needs. The neighbours that come after it in
        the model are taken first, and then those before it, since layers may be used in reverse order.
        """
        order = list(self._members.parameters if first in self._members.parameters else self._members.all)
        place = order.index(first)
        so_far = bytes_in(list(map(self._weight_for, self._needed)))
        room = min(max(_SMALLEST_BUCKET, so_far), packing.ONE_BUCKET_BYTES)
        bucket = [first]
        for neighbours in order[place + 1 :], reversed(order[:place]):
            for key in takewhile(lambda key: key not in self.sent, neighbours):
                if can_fingerprint(weight := self._weight_for(key)):
                    room -= weight.nbytes
                    if room < 0:
                        return bucket
                    bucket.append(key)
        return bucket

    def _send(self, keys: Sequence[int], devices: Devices) -> None:
        """Start to send those of these weights that have not been sent and can be packed, in a buffer for each kind."""
        if len(devices) == 1:
            return
        staying = self.transport.staying
        for key in self._members.recurrent.keys() & keys:  # an RNN's weights go as they lie on device 0
            layer = self._members.recurrent[key]
            if key not in self.sent and (flat := self._flat_buffer_of(layer)):
                buffer, places = flat
                bucket = _Bucket(list(map(self._weight_for, layer)), stays=staying.issuperset(layer))
                self._ship(bucket, buffer.clone(), places, devices)

        # Copies that stay get buffers of their own, or they would keep their neighbours alive.
        keys = list(filterfalse(self.sent.__contains__, keys))
        weights = list(map(self._weight_for, keys))
        kinds = zip(map(_form_of, weights), map(self._casts.get, keys), map(staying.__contains__, keys), strict=True)
        groups = defaultdict(list)
        for kind, weight in zip(kinds, weights, strict=True):
            groups[kind].append(weight)
        for (_, cast, stays), sources in groups.items():
            first = sources[0]
            if not self._can_pack(first):
                continue
            if first.dtype is not torch.float32 or not first.is_leaf:  # autocast casts only those once for all uses
                cast = None
            dtype = cast or first.dtype
            places = packing.packing_of(sources, aligned_for=dtype)
            is_read_in_place = len(sources) == 1 and places.is_plain and not (cast or self.overlaps)
            buffer = _torch.flattened(sources).detach() if is_read_in_place else places.pack(sources, dtype)
            self._ship(_Bucket(sources, cast, stays), buffer, places, devices)

    def _send_alone(self, source: Tensor, devices: Devices) -> None:
        """For a weight that cannot be packed, such as a sparse one."""
        (sent,) = self._note_sent(_Bucket([source]))
        sent.copies = source.detach(), *chain.from_iterable(send_aligned([source], devices))
        self._log.bytes_sent += bytes_in([source]) * (len(devices) - 1)

    def _can_pack(self, weight: Tensor) -> bool:
        return can_fingerprint(weight) and weight.device == self._devices[0]

    def _flat_buffer_of(self, layer: Sequence[int]) -> tuple[Tensor, packing.Packing] | None:
        weights = list(map(self._weight_for, layer))
        return packing.shared_buffer(weights) if all(map(self._can_pack, weights)) else None

    def _ship(self, bucket: _Bucket, buffer: Tensor, places: packing.Packing, devices: Devices) -> None:
        keys = list(map(id, bucket.sources))
        if self.transport.kept:
            self.transport.kept.forget(keys)
        for key in self._spared.keys() & keys:
            del self._spared[key]
        bucket.shipment = Shipment(buffer, places, devices, overlaps=self.overlaps)
        self._under_way.append(bucket)
        self._note_sent(bucket)
        self._log.bytes_sent += sum(map(Tensor.numel, bucket.sources)) * buffer.itemsize * (len(devices) - 1)

    def _note_sent(self, bucket: _Bucket) -> list[Sent]:
        sources = bucket.sources
        entries = list(map(Sent, sources, _torch.versions(sources), repeat(bucket.cast), repeat(bucket)))
        for key, sent, storage in zip(map(id, sources), entries, _torch.storage_keys(sources), strict=True):
            self.sent[key] = sent
            self.by_storage[storage].append(key)
        return entries

    def _receive_up_to(self, last: _Bucket, with_grad: bool) -> None:
        """Make the devices wait for this bucket, and for those that left before it."""
        while last.shipment is not None:
            bucket = self._under_way[0]
            assert bucket.shipment is not None
            first, *others = bucket.shipment.receive()
            views = bucket.shipment.packing.views
            rows = list(map(views, others))
            # Otherwise device 0 shares the source's memory and version counter, but is a tensor object of its own.
            is_cast_too = bucket.cast and with_grad and bucket.sources[0].requires_grad
            own = views(first) if is_cast_too else map(Tensor.detach, bucket.sources)
            columns = dict(zip(map(id, bucket.sources), zip(own, *rows, strict=True), strict=True))
            entries = self.still_in(bucket)
            for sent in entries:
                sent.copies = columns[id(sent.source)]
            if bucket.stays and len(entries) == len(columns):
                self._keep(bucket, rows)
            bucket.shipment = None
            self._under_way.popleft()

    def _keep(self, bucket: _Bucket, rows: Sequence[Tensors]) -> None:
        kept = self.transport.kept
        if kept and self.transport.staying.issuperset(map(id, bucket.sources)):
            kept.keep(bucket.sources, map(Tensor.stride, bucket.sources), rows)
