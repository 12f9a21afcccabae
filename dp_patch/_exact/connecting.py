"""Connecting the copies of a model's weights to the graph, so that their gradients come back."""

from collections.abc import Mapping, Sequence
from operator import attrgetter

from torch import Tensor

from dp_patch import _torch
from dp_patch._exact.sending import Sender, Sent
from dp_patch._sharded.partition import Devices
from dp_patch._transport import packing
from dp_patch._transport.fingerprint import can_fingerprint
from dp_patch._transport.kept import Linked
from dp_patch._transport.link import link
from dp_patch._transport.reduction import Reduction
from dp_patch._transport.streams import CurrentStreams

_dtype, _data = attrgetter("dtype"), attrgetter("data")


class Connector:
    """Gives the copies that one :class:`Sender` has sent their way back."""

    def __init__(
        self, sender: Sender, weights: Mapping[int, Tensor], devices: Devices, streams: CurrentStreams
    ) -> None:
        self._sender, self._transport, self._weights = sender, sender.transport, weights
        self._devices, self._streams = devices, streams
        self._reduction: Reduction | None = None
        self._columns: dict[int, int] = {}  # the weights that may still join the reduction, with their places in it

    def leave_out(self, key: int) -> None:
        """Keep an edited weight out of the reduction, which knows it as it was."""
        self._columns.pop(key, None)

    def link(self, needed: Sent) -> None:
        """Connect the copies to their weight in the graph, together with the rest of its bucket."""
        group, bucket = [needed], needed.bucket
        if _can_share_node(needed.source):
            others = filter(None, map(self._sender.sent.get, bucket.keys))
            group = [
                sent for sent in others if sent.bucket is bucket and not sent.is_linked and _can_share_node(sent.source)
            ]
        sources = [sent.source for sent in group]
        keys = list(map(id, sources))
        rows: list[Sequence[Tensor]] = list(zip(*(sent.copies for sent in group), strict=True))
        # New objects where later calls get the old ones, or a graph may have saved them, as those of a frozen weight.
        if any(sent.is_awaited for sent in group):
            rows = [list(map(Tensor.detach, row)) for row in rows]
        elif bucket.stays:
            rows[1:] = [list(map(_data, row)) for row in rows[1:]]  # faster, and no operator edits these
        self._transport.note_gradients(keys)
        with self._streams.visited():
            if needed.cast and set(map(_dtype, rows[0])) != {needed.cast}:
                rows[0] = packing.cast_all(sources, needed.cast)
            if (reduction := self._reduction_for(keys, len(rows))) is not None and can_fingerprint(sources[0]):
                rows = reduction.link(list(map(self._columns.pop, keys)), rows)
            else:
                rows = link(sources, rows, self._transport.route if sources[0].is_leaf else None)
        for sent, copies in zip(group, zip(*rows, strict=True), strict=True):
            sent.copies, sent.is_linked = copies, True
        transport = self._transport
        # Gradients in 16 bits would add up in 16 bits, which on one device they do only within one autocast block.
        if transport.shares_links and transport.kept and not needed.cast and _can_share_node(needed.source):
            for key, sent in zip(keys, group, strict=True):
                transport.kept.note_linked(key, Linked(transport.route, sent.version, sent.copies))

    def _reduction_for(self, keys: Sequence[int], reach: int) -> Reduction | None:
        """The way back that overlaps with backward, if these weights can take it. Each expected weight can, once."""
        if not self._sender.overlaps or reach == 1:
            return None
        if self._reduction is None:
            sources = list(filter(_can_share_node, map(self._weights.__getitem__, self._sender.schedule.bucket_of)))
            if not sources:
                return None
            self._reduction = Reduction(sources, self._devices, self._transport.route, zeros_if_unused=False)
            self._columns = {id(source): column for column, source in enumerate(sources)}
        return self._reduction if all(map(self._columns.__contains__, keys)) else None


def _can_share_node(source: Tensor) -> bool:
    """Whether this weight may share a graph node with others.

    Backward visits all sources of a node. One that goes unused must neither call hooks nor enter a history.
    """
    return source.requires_grad and source.is_leaf and not _torch.has_gradient_hooks(source)
