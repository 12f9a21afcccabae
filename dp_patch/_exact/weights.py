"""The copies of a model's weights in one exact call, and their place in the graph.

Note [A weight's way out and back]
An operator on parts asks :meth:`Weights.copies` for each weight. Nothing is sent before that, and each weight once.

1. Schedule. At its end, a call tells the model's channel which weights it has needed, in what order and precision. The
   next call that begins with the same weight takes that as its schedule. A wrong schedule costs time, and no more: a
   weight that it lacks is sent when it is needed, with some of its neighbours in the model.
2. Kept copies. The first request opens a ``Transport``, which compares the copies that the devices have kept with their
   weights. Those that match count as sent. From then on the call sees each edit itself, as in 7.
3. Buckets. ``sending`` packs a bucket's weights into one flat buffer, and sends that from device to device. For a large
   model this runs on side streams, a few buckets ahead, and the devices wait for a bucket only when they need it.
   Device 0's "copy" is a detached alias of the weight.
4. 16 bits. If autocast would have cast each use of a weight in the last call, it travels in that type. A use in full
   precision sends it again, in full.
5. Linking. Copies arrive without a graph. At its first use in grad mode, a whole bucket is linked to its weights by one
   node. A weight with a gradient hook or a history gets a node of its own, since backward visits all inputs of a node.
6. The way back. That node adds up the devices' gradients on device 0. For a large model a ``Reduction`` does so
   bucket by bucket while backward goes on. Under ``no_sync`` they stay on their devices: see Note [Held gradients].
7. Edits in mid-call. A new version, or a write to its memory that the scope reports, drops a weight's copies, and the
   next use sends them again. A graph that has saved the old ones raises as on one device, because device 0's shares the
   weight's version counter. For a write that leaves the version alone, see Note [Hidden edits] in ``movement``.

A checkpoint's recomputation comes back to the same object, and finds the copies still there.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._common.arguments import tensors_among
from dp_patch._exact.model import Model
from dp_patch._exact.sending import Sender, Sent
from dp_patch._sharded.movement import repeat_edit
from dp_patch._sharded.partition import Devices, Tensors
from dp_patch._sharded.tensor import plain_tensors_of
from dp_patch._transport import packing
from dp_patch._transport.channel import Channel, Transport
from dp_patch._transport.fingerprint import can_fingerprint
from dp_patch._transport.kept import Linked
from dp_patch._transport.link import link
from dp_patch._transport.reduction import Reduction
from dp_patch._transport.schedule import Entry, Needs
from dp_patch._transport.streams import CurrentStreams


class Weights:
    """Gives operators each device's copy of a weight. All its tables go by the weights' ids."""

    # These are made at the first request.
    transport: Transport | None = None
    _sender: Sender
    _entry: Entry | None = None  # how the call began, which picks its schedule
    _reduction: Reduction | None = None

    def __init__(self, model: Model, devices: Devices, channel: Channel, no_sync: bool) -> None:
        self.devices = devices
        self.channel = channel
        self.no_sync = no_sync
        self._members = model.weights_by_id()
        self.by_id = self._members.all
        self._with_grad = torch.is_grad_enabled()
        self._streams = CurrentStreams(devices)
        self._device_type = devices[0].type
        self._needed: Needs = {}
        self._sent: dict[int, Sent] = {}  # the sender's
        self._columns: dict[int, int] = {}  # the weights that may still join the reduction, with their places in it

    def needed(self) -> list[Tensor]:
        return [self.by_id[key] for key in self._needed]

    def copies(self, source: Tensor, count: int, is_cast: bool = False) -> Tensors:
        """The weight on at least that many of the first devices.

        With ``is_cast``, for an operator that autocast runs in its lower precision, the copies may be in that.
        """
        key = id(source)
        cast = self._lower_precision() if is_cast else None
        if self._needed.setdefault(key, cast) is not cast:  # its uses differ, so next time it travels in full
            self._needed[key] = None
        sent = self._sent.get(key)
        if sent is None or len(sent.copies) < count or not sent.serves(cast):
            with self._streams.visited(), _torch.outside_selective_checkpoints():
                if self.transport is None:
                    self._open(key)
                sent = self._sender.fetch(source, count, cast)
        if not torch.is_grad_enabled():
            return sent.copies
        if source.requires_grad and not sent.is_linked:
            with self._streams.visited(), _torch.outside_selective_checkpoints():
                self._link(sent)
        sent.is_awaited = True
        if sent.is_linked and not source.requires_grad:  # it has been frozen since
            return [copy.detach() for copy in sent.copies]
        return sent.copies

    def _open(self, first: int) -> None:
        with self.channel.lock:
            transport = self.channel.open(
                self._members.parameters.values(), self.devices, self._with_grad, self.no_sync
            )
        self._entry = self._entry or (first, self._lower_precision())
        self._sender = Sender(self._members, self.devices, transport, self._entry, self._needed)
        self._sent = self._sender.sent
        self.transport = transport

    def _lower_precision(self) -> torch.dtype | None:
        """The dtype to which autocast would cast a weight, if 16-bit copies can stand in for that cast.

        Without autocast's cache, one device adds up the gradients of a weight's uses in full precision. And on a
        stream that the forward has forked, device 0's 16-bit copy may not be ready.
        """
        is_on, dtype = _torch.autocast_state(self._device_type)
        is_fit = is_on and dtype.itemsize == 2 and torch.is_autocast_cache_enabled()
        return dtype if is_fit and self._streams.is_current_on_device_0() else None

    def _link(self, needed: Sent) -> None:
        """Connect the copies to their weight in the graph, together with the rest of its bucket."""
        transport = self._sender.transport
        shares_node = _can_share_node(needed.source)
        group = [needed]
        if shares_node:
            group = [sent for sent in self._sender.still_in(needed.bucket) if not sent.is_linked]
            group = [sent for sent in group if _can_share_node(sent.source)]
        sources = [sent.source for sent in group]
        keys = list(map(id, sources))
        transport.note_gradients(keys)

        # A row has one device's copies. The node gives its history to those very objects, so they must be ours alone.
        rows: list[Tensors] = list(zip(*(sent.copies for sent in group), strict=True))
        if any(sent.is_awaited for sent in group):  # a graph may have saved them, while the weight was frozen
            rows = [list(map(Tensor.detach, row)) for row in rows]
        elif needed.bucket.stays:  # later calls get them. `.data` is faster, and no operator edits these.
            rows[1:] = [list(map(attrgetter("data"), row)) for row in rows[1:]]
        if needed.cast and {copy.dtype for copy in rows[0]} != {needed.cast}:
            rows[0] = packing.cast_all(sources, needed.cast)

        may_overlap = self._sender.overlaps and len(rows) > 1 and can_fingerprint(sources[0])
        if may_overlap and (reduction := self._reduction_for(keys)):
            rows = reduction.link(list(map(self._columns.pop, keys)), rows)
        else:
            rows = link(sources, rows, transport.route if sources[0].is_leaf else None)
        for sent, copies in zip(group, zip(*rows, strict=True), strict=True):
            sent.copies = copies
            sent.is_linked = True

        # Other calls that wait for the same backward may use these nodes too. But gradients in 16 bits would then add
        # up in 16 bits, which on one device they do only within one autocast block.
        if transport.shares_links and transport.kept and shares_node and not needed.cast:
            for sent in group:
                transport.kept.note_linked(id(sent.source), Linked(transport.route, sent.version, sent.copies))

    def _reduction_for(self, keys: Sequence[int]) -> Reduction | None:
        """The way back that overlaps with backward, if these weights can take it. Each scheduled weight can, once."""
        if self._reduction is None:
            sources = list(filter(_can_share_node, map(self.by_id.__getitem__, self._sender.schedule.bucket_of)))
            if sources:
                self._reduction = Reduction(sources, self.devices, self._sender.transport.route, zeros_if_unused=False)
                self._columns = {id(source): column for column, source in enumerate(sources)}
        return self._reduction if self._columns.keys() >= set(keys) else None

    def expose(self) -> None:
        """Take note that the program's own code has had copies, and not only torch's operators."""
        if self.transport and self.transport.kept:
            self.transport.kept.expose()

    def note_write(self, storage: int | None, tensor: Tensor) -> None:
        """Step 7 of the note: for the tensor itself if it is a weight, and for all weights on that memory."""
        if self.transport is None:
            return
        for key in id(tensor), *self._sender.by_storage.pop(storage, ()):
            self._columns.pop(key, None)  # the reduction knows the weight as it was
            sent = self._sent.pop(key, None)
            # One device's graph has saved a cast, and would not see the edit either.
            if sent and sent.is_awaited and sent.serves(None):
                if self.transport.kept:
                    self.transport.kept.forget([key])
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
        group = [sent for sent in map(self._sent.get, map(id, weights)) if sent and sent.serves(sent.cast)]
        offsets = [sent.source.storage_offset() for sent in group]
        yield
        have_stayed = offsets == [sent.source.storage_offset() for sent in group]
        for sent in group:
            if have_stayed:
                sent.version = _torch.version(sent.source)
                self._sender.by_storage[_torch.storage_key(sent.source)].append(id(sent.source))
            else:
                del self._sent[id(sent.source)]

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Treat a part of the call as if it were a call of its own inside ``no_sync``."""
        earlier = self.no_sync
        self._start_anew(no_sync=True)
        try:
            yield
        finally:
            self._start_anew(earlier)

    def _start_anew(self, no_sync: bool) -> None:
        """A transport holds all its gradients or none, so the next request has to open another."""
        if no_sync != self.no_sync:
            self.clear()
            self.no_sync = no_sync
            self.transport = None

    def finish(self) -> None:
        """At the end of the call: leave nothing on its way, and tell the next such call which weights it will need."""
        if self.transport is not None:
            self._sender.settle()
        if self._entry is not None:
            self.channel.needs[self._entry] = dict(self._needed)

    def clear(self) -> None:
        """Let go of all copies, as after the backward that has run a part of the call again."""
        if self.transport is not None:
            self._sender.settle()
            self._sender.by_storage.clear()
        self._sent.clear()
        self._columns.clear()
        self._reduction = None


def close_window(weights: Weights, output: Any) -> None:
    """If this call ends a ``no_sync`` window, see to it that the held gradients arrive."""
    transport = weights.transport
    held = weights.channel.held
    if transport is None:  # it has sent no weight, so nothing in its backward would take them along
        if held and not weights.no_sync and any(result.requires_grad for result in tensors_among(output)):
            held.deliver()
    elif transport.closes:
        transport.close_after(part for result in tensors_among(output) for part in plain_tensors_of(result))


def _can_share_node(source: Tensor) -> bool:
    """Whether this weight may share a graph node with others. One that goes unused must show no sign of backward."""
    return source.requires_grad and source.is_leaf and not _torch.has_gradient_hooks(source)


def _follow_hidden_edit(sent: Sent) -> None:
    source = sent.source.detach()
    has_new_memory = _torch.storage_key(source) != _torch.storage_key(sent.copies[0])
    for copy in sent.copies:
        if has_new_memory:
            _torch.set_data(copy, source.to(copy.device))
        else:
            repeat_edit(source, copy)
