"""Returning gradients bucket by bucket, while the backward goes on.

Each device's copies of one bucket come out of a graph node of their own. That node runs on its device's thread and
stream as soon as its gradients are ready, and packs them. The last device to get there starts the sum, on side streams.
These nodes pass no gradient on. They all lead to one last node, which waits for the sums and hands them to the weights.
So no device stops for a transfer before its backward is over, and autograd never sees a tensor that is in flight.
"""

import threading
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._transport.held import Lent
from dp_patch._transport.link import Route, hand_over, sum_columns
from dp_patch._transport.packing import Packing, packing_of
from dp_patch._transport.streams import CurrentStreams, Loan, pass_along

# A device waits for, and frees, all but this many of the buckets that it has sent.
_MOST_IN_FLIGHT = 3

_is_sparse = attrgetter("is_sparse")


@dataclass(eq=False)
class _Bucket:
    columns: Sequence[int]  # its weights' places among all
    keys: Sequence[int]  # their ids
    packing: Packing
    dtype: torch.dtype  # theirs
    travels_as: torch.dtype  # that of the copies
    reach: int  # how many of the first devices have copies


class Reduction:
    """The way back for the gradients of many weights. They must be dense leaves.

    Args:
        zeros_if_unused: a weight that backward does not reach gets zeros, as in stock. Each must then be linked.
    """

    def __init__(
        self, sources: Sequence[Tensor], devices: Sequence[torch.device], route: Route, *, zeros_if_unused: bool
    ) -> None:
        self._sources = sources
        self._shared = _Shared(devices, CurrentStreams(devices), route, zeros_if_unused)
        self._token = _Arrive.apply(self._shared, *sources)

    def link(self, columns: Sequence[int], rows: Sequence[Sequence[Tensor]]) -> list[Sequence[Tensor]]:
        """Connect one bucket: each device's copies, all of one dtype, of the sources at these places."""
        sources = list(map(self._sources.__getitem__, columns))
        bucket = _Bucket(
            columns, list(map(id, sources)), packing_of(sources), sources[0].dtype, rows[0][0].dtype, len(rows)
        )
        self._shared.buckets.append(bucket)
        return [_Depart.apply(self._token, (self._shared, bucket, rank), row) for rank, row in enumerate(rows)]


@dataclass(eq=False)
class _Shared:
    """What the nodes of one :class:`Reduction` know. It refers to none of them."""

    devices: Sequence[torch.device]
    streams: CurrentStreams
    route: Route
    zeros_if_unused: bool
    buckets: list[_Bucket] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)
    _backwards: "weakref.WeakValueDictionary[int, _Backward]" = field(default_factory=weakref.WeakValueDictionary)

    def backward(self) -> "_Backward":
        """The state of the running backward. The engine owns it, so it goes with a backward that raises."""
        number = _torch.current_backward()
        with self.lock:
            backward = self._backwards.get(number)
            if backward is None:
                backward = self._backwards[number] = _Backward(self)
                _torch.after_backward(backward.end)
            return backward


class _Depart(_torch.OwnFunction):
    @staticmethod
    def forward(ctx: Any, token: Tensor, place: tuple[_Shared, _Bucket, int], row: Sequence[Tensor]) -> Any:
        ctx.place = place
        ctx.set_materialize_grads(False)
        _torch.run_when_ready(ctx)
        return tuple(row)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None, None]:
        shared, bucket, rank = ctx.place
        shared.backward().depart(bucket, rank, gradients)
        return None, None, None


class _Arrive(_torch.OwnFunction):
    @staticmethod
    def forward(ctx: Any, shared: _Shared, *sources: Tensor) -> Tensor:
        ctx.shared, ctx.dtypes = shared, [source.dtype for source in sources]
        ctx.set_materialize_grads(False)
        return torch.empty(0, dtype=torch.float32, device=shared.devices[0])

    @staticmethod
    def backward(ctx: Any, token: None) -> tuple[Tensor | None, ...]:
        shared, nodes = ctx.shared, [node for node, _ in ctx.next_functions]
        shared.route.take()
        with shared.streams.restored():
            return None, *hand_over(shared.backward().arrive(nodes), ctx.dtypes, nodes, shared.devices[0])


class _Backward:
    """The gradients of one backward, between their devices' nodes and the last node."""

    def __init__(self, shared: _Shared) -> None:
        self._shared, self._held = shared, shared.route.held()
        # Gradients that are to wait, or that have a graph or a batch axis, are left to `sum_columns`.
        self._packs = not (shared.route.hold or torch.is_grad_enabled()) and _torch.is_plain_backward()
        self._closes = bool(self._held)
        self._unpacked: list[dict[int, Tensor]] = [{} for _ in shared.devices]  # by rank and column
        self._packed: dict[_Bucket, dict[int, Loan | None]] = {}  # by rank, until all are there
        self._sums: dict[_Bucket, Loan] = {}
        self._sent: list[deque[Loan]] = [deque() for _ in shared.devices]
        self._used: set[int] = set()  # the columns that are in any buffer
        # The held shares that have gone into the buffers. They stay held until the sums have arrived. If any is read or
        # discarded before that, the sums are void, and the backward's own gradients are needed again.
        self._lent: list[Lent] = []
        self._spares: list[dict[int, Tensor]] = [{} for _ in shared.devices]

    def depart(self, bucket: _Bucket, rank: int, gradients: Sequence[Any]) -> None:
        """Take one device's gradients for a bucket, on that device's thread and stream."""
        sent = self._sent[rank]
        while len(sent) >= _MOST_IN_FLIGHT:
            sent.popleft().take_back()
        if self._packs and set(map(type, gradients)) == {Tensor} and not any(map(_is_sparse, gradients)):
            dense = dict(enumerate(gradients))
        else:
            dense = {}
            for position, gradient in enumerate(gradients):
                if self._packs and type(gradient) is Tensor and not gradient.is_sparse:
                    dense[position] = gradient
                elif gradient is not None:
                    self._unpacked[rank][bucket.columns[position]] = gradient
        if not self._packs:
            return
        loan = Loan(self._pack(bucket, rank, dense)) if dense else None
        with self._shared.lock:
            self._used.update(map(bucket.columns.__getitem__, dense))
            loans = self._packed.setdefault(bucket, {})
            loans[rank] = loan
            is_last = len(loans) == bucket.reach and loans[0] is not None
        if is_last:
            self._start_sum(bucket)

    def _pack(self, bucket: _Bucket, rank: int, gradients: dict[int, Tensor]) -> Tensor:
        """Device 0 adds up in the weights' own type. So does a device that has held gradients."""
        packing, device = bucket.packing, self._shared.devices[rank]
        dtype = bucket.travels_as if rank and not self._closes else bucket.dtype
        if len(gradients) == len(bucket.columns):
            buffer = packing.pack(list(gradients.values()), dtype)
        else:
            buffer = packing.pack_some(gradients, dtype, device)
        if self._closes and self._held is not None:
            self._spares[rank].update(zip(map(bucket.columns.__getitem__, gradients), gradients.values(), strict=True))
            if rank:
                views = packing.views(buffer)
                targets = {bucket.keys[position]: views[position] for position in gradients}
                self._lent.append(self._held.lend((rank, device), targets))
        return buffer

    def _start_sum(self, bucket: _Bucket) -> None:
        """From device 1 through the last to device 0, whichever came first: the order of a sum decides its bits."""
        loans = self._packed.pop(bucket)
        ranks = [rank for rank in range(1, bucket.reach) if loans.get(rank)]
        if ranks or loans.get(0):
            total = loans.get(0) or Loan(bucket.packing.pack_some({}, bucket.dtype, self._shared.devices[0]))
            chain: list[Any] = [loans[rank] for rank in ranks]
            pass_along([*chain, total], adds=True)
            self._sums[bucket] = total
            for rank, loan in zip(ranks, chain, strict=True):
                self._sent[rank].append(loan)

    def arrive(self, nodes: Sequence[Any]) -> dict[int, Tensor]:
        """Each weight's gradient, by its column, ready for device 0's current stream."""
        shared = self._shared
        totals, rows = self._take_sums(), self._unpacked
        lent, spares, self._lent, self._spares, self._unpacked = self._lent, self._spares, [], [], []
        if self._held is not None and not self._held.give_up(lent):
            totals, rows = {}, [row | spare for row, spare in zip(rows, spares, strict=True)]
        del lent, spares
        if totals and self._held:  # shares of other weights, or from devices that had no part in this backward
            totals = sum_columns([totals], shared.devices[:1], nodes, shared.route)
        if any(rows):
            for column, rest in sum_columns(rows, shared.devices, nodes, shared.route).items():
                totals[column] = totals[column] + rest if column in totals else rest
        for bucket in shared.buckets if shared.zeros_if_unused and len(totals) < len(nodes) else ():
            if not totals.keys() >= set(bucket.columns):
                zeros = bucket.packing.views(bucket.packing.pack_some({}, bucket.dtype, shared.devices[0]))
                totals = dict(zip(bucket.columns, zeros, strict=True)) | totals
        return totals

    def end(self) -> None:
        """Take back whatever the last node has not. The engine holds this method, and so keeps us alive."""
        self._packed, self._sums, self._sent = {}, {}, []

    def _take_sums(self) -> dict[int, Tensor]:
        for bucket in list(self._packed):  # those that some device had no gradient for
            self._start_sum(bucket)
        for sent in self._sent:
            while sent:
                sent.pop().take_back()
        totals: dict[int, Tensor] = {}
        while self._sums:
            bucket, total = self._sums.popitem()
            totals.update(zip(bucket.columns, bucket.packing.views(total.take_back()), strict=True))
        return totals if len(totals) == len(self._used) else {column: totals[column] for column in self._used}
