"""Returning gradients bucket by bucket, while the backward goes on.

Each device's copies of one bucket come out of a graph node of their own. That node runs on its device's thread and
stream as soon as its gradients are ready, and packs them. The last device to get there starts the sum, on side streams.
These nodes pass no gradient on. They all lead to one last node, which waits for the sums and hands them to the weights.
So no device stops for a transfer before its backward is over, and autograd never sees a tensor that is in flight.
See Note [A weight's way out and back] in ``_exact.weights``.
"""

import threading
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._transport.held import Borrowed
from dp_patch._transport.link import Route, WayBack
from dp_patch._transport.packing import ByDevice, Devices, Packing, packing_of
from dp_patch._transport.streams import Loan, pass_along
from dp_patch._transport.sums import Row, add_into

# A device waits for, and frees, all but this many of the buckets that it has sent.
_MOST_IN_FLIGHT = 3


@dataclass(eq=False)
class _Bucket:
    columns: Sequence[int]  # its weights' places among all
    keys: Sequence[int]  # their ids
    packing: Packing
    dtype: torch.dtype  # theirs
    travels_as: torch.dtype  # that of the copies
    device_count: int  # how many of the first devices have copies


class Reduction:
    """The way back for the gradients of many weights. They must be dense leaves.

    Args:
        zeros_if_unused: a weight that backward does not reach gets zeros, as in stock.
    """

    def __init__(self, sources: Sequence[Tensor], devices: Devices, route: Route, *, zeros_if_unused: bool) -> None:
        self._sources = sources
        self._shared = _Shared(sources, devices, route)
        self._token = _Arrive.apply(self._shared, zeros_if_unused, *sources)

    def link(self, columns: Sequence[int], rows: ByDevice) -> list[Sequence[Tensor]]:
        """Connect one bucket: each device's copies, all of one dtype, of the sources at these places."""
        sources = [self._sources[column] for column in columns]
        keys = list(map(id, sources))
        bucket = _Bucket(columns, keys, packing_of(sources), sources[0].dtype, rows[0][0].dtype, len(rows))
        return [_Depart.apply(self._token, (self._shared, bucket, rank), row) for rank, row in enumerate(rows)]


class _Shared(WayBack):
    """What the nodes of one :class:`Reduction` know. It refers to none of them, or the graph would be a cycle."""

    route: Route

    def __init__(self, sources: Sequence[Tensor], devices: Devices, route: Route) -> None:
        super().__init__(sources, devices, route)
        self.lock = threading.Lock()
        self._backwards = weakref.WeakValueDictionary[int, _Backward]()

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
    """The node of one device's copies of one bucket. The empty ``token`` is only there to lead on to the last node."""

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
    """The last node. It comes first in the forward, and gives the token."""

    @staticmethod
    def forward(ctx: Any, shared: _Shared, zeros_if_unused: bool, *sources: Tensor) -> Tensor:
        ctx.shared = shared
        ctx.zeros_if_unused = zeros_if_unused
        ctx.set_materialize_grads(False)
        return torch.empty(0, dtype=torch.float32, device=shared.devices[0])

    @staticmethod
    def backward(ctx: Any, token: None) -> tuple[Tensor | None, ...]:
        with ctx.shared.streams.restored():
            rows = ctx.shared.backward().arrive()
            if ctx.zeros_if_unused:
                edges = ctx.next_functions
                for column in set(range(len(edges))).difference(*rows):
                    rows[0][column] = torch.zeros_like(edges[column][0].variable)
            return None, None, *ctx.shared.hand_over(ctx, rows)


class _Backward:
    """The gradients of one backward, between their devices' nodes and the last node."""

    def __init__(self, shared: _Shared) -> None:
        self._shared = shared
        # Gradients that are to wait, or that have a graph or a batch axis, are left to the last node.
        self._packs = not (shared.route.hold or torch.is_grad_enabled()) and _torch.is_plain_backward()
        self._unpacked: list[Row] = [{} for _ in shared.devices]  # by rank and column
        self._packed: dict[_Bucket, dict[int, Loan | None]] = {}  # by rank, until all are there
        self._sums: dict[_Bucket, Loan] = {}
        self._sent: list[deque[Loan]] = [deque() for _ in shared.devices]
        self._used: set[int] = set()  # the columns that are in any buffer
        # If it closes a `no_sync` window, it borrows the held shares: see Note [Held gradients]. Should that make the
        # sums void, it needs its own gradients again.
        self._held = shared.route.held() or None
        self._borrowed: list[Borrowed] = []
        self._spares: list[Row] = [{} for _ in shared.devices]

    def depart(self, bucket: _Bucket, rank: int, gradients: Sequence[Tensor | None]) -> None:
        """Take one device's gradients for a bucket, on that device's thread and stream."""
        sent = self._sent[rank]
        while len(sent) >= _MOST_IN_FLIGHT:
            sent.popleft().take_back()
        dense = {}
        for position, gradient in enumerate(gradients):
            if self._packs and type(gradient) is Tensor and not gradient.is_sparse:
                dense[position] = gradient
            elif gradient is not None:
                self._unpacked[rank][bucket.columns[position]] = gradient
        loan = Loan(self._pack(bucket, rank, dense)) if dense else None
        with self._shared.lock:
            self._used.update(map(bucket.columns.__getitem__, dense))
            loans = self._packed.setdefault(bucket, {})
            loans[rank] = loan
            is_last = len(loans) == bucket.device_count and loans[0] is not None
        if is_last:
            self._start_sum(bucket)

    def _pack(self, bucket: _Bucket, rank: int, gradients: Row) -> Tensor:
        """Device 0 adds up in the weights' own type. So does a device that has held gradients."""
        device = self._shared.devices[rank]
        dtype = bucket.travels_as if rank and self._held is None else bucket.dtype
        buffer = bucket.packing.pack_some(gradients, dtype, device)
        if self._held is not None:
            self._spares[rank] |= {bucket.columns[position]: gradient for position, gradient in gradients.items()}
            if rank:
                views = bucket.packing.views(buffer)
                targets = {bucket.keys[position]: views[position] for position in gradients}
                self._borrowed.append(self._held.borrow((rank, device), targets))
        return buffer

    def _start_sum(self, bucket: _Bucket) -> None:
        """From device 1 through the last to device 0, whichever came first: the order of a sum decides its bits."""
        arrived = self._packed.pop(bucket)
        loans = {rank: loan for rank in sorted(arrived) if (loan := arrived[rank])}
        if loans:
            total = loans.pop(0, None) or Loan(bucket.packing.pack_some({}, bucket.dtype, self._shared.devices[0]))
            pass_along([*loans.values(), total], adds=True)
            self._sums[bucket] = total
            for rank, loan in loans.items():
                self._sent[rank].append(loan)

    def arrive(self) -> list[Row]:
        """Each device's gradients that are yet to be added up. Device 0's has the sums, ready for its stream."""
        for bucket in list(self._packed):  # those that some device had no gradient for
            self._start_sum(bucket)
        sums: Row = {}
        for bucket, total in self._sums.items():
            sums.update(zip(bucket.columns, bucket.packing.views(total.take_back()), strict=True))
        rows = self._unpacked
        if self._held is None or self._held.give_up(self._borrowed):
            sums = {column: sums[column] for column in self._used}
            add_into(sums, rows[0])
            rows[0] = sums
        else:
            rows = [row | spare for row, spare in zip(rows, self._spares, strict=True)]
        self.end()
        return rows

    def end(self) -> None:
        """Let go of all tensors, by which the loans take themselves back.

        The engine holds this method, and so keeps us alive. It calls it also if the last node has not run.
        """
        vars(self).clear()
