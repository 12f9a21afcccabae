"""How each call of one module sends its weights and gets its gradients back, whichever way the call is run."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dp_patch._common import options
from dp_patch._common.call_log import CallLog
from dp_patch._transport.alignment import offsets_in_stock, send_aligned
from dp_patch._transport.copies import bytes_in, send
from dp_patch._transport.held import HeldGradients
from dp_patch._transport.kept import KeptCopies
from dp_patch._transport.link import Route


@dataclass(frozen=True)
class Transport:
    """How one call moves weights and gradients."""

    differentiable: bool
    route: Route
    closes: bool  # its backward delivers those that are waiting
    kept: KeptCopies | None  # only weights that changed are sent
    log: CallLog

    def send_parameters(
        self, sources: Sequence[Tensor], devices: Sequence[torch.device], *, aligned: bool = False
    ) -> list[list[Tensor]]:
        """Copies without a graph, for each device after the first.

        They are packed as stock packs all of a model's. One who sends a part of the model needs them ``aligned``.
        """
        if not self.kept:
            return self.send_buffers(sources, devices, aligned=aligned)
        rows, sent = self.kept.refresh(sources, devices, [0] * len(sources) if aligned else offsets_in_stock(sources))
        self.log.bytes_sent += bytes_in(sent)
        self.log.bytes_skipped += bytes_in(sources) * (len(devices) - 1) - bytes_in(sent)
        return rows

    def send_buffers(
        self, sources: Sequence[Tensor], devices: Sequence[torch.device], *, aligned: bool = False
    ) -> list[list[Tensor]]:
        """As for parameters, but never skipped."""
        self.log.bytes_sent += bytes_in(sources) * (len(devices) - 1)
        return (send_aligned if aligned else send)(sources, devices)

    def close_after(self, outputs: Iterable[Tensor]) -> None:
        """If this call ends a ``no_sync`` window, let a backward through any of these deliver what is held."""
        if self.closes and (held := self.route.held()) is not None:
            held.close_after(outputs)


class Channel:
    """What the devices keep of one module between its calls: gradients that wait, and copies of weights."""

    def __init__(self, log: CallLog) -> None:
        self.held = HeldGradients()
        self.log = log
        # By the id of the first weight that an exact call needed: the ids of all that it did. A stale one costs bytes.
        self.used_weights: dict[int, list[int]] = {}
        self._kept: KeptCopies | None = None
        self._in_window = False

    def open(self, parameters: Iterable[Tensor], differentiable: bool, no_sync: bool) -> Transport:
        """The transport of the next call."""
        always_kept = options.value_of("broadcast") == "changed"
        in_window = no_sync or self._in_window or bool(self.held)
        self._in_window = no_sync or (in_window and not differentiable and bool(self.held))
        kept = (self._kept or KeptCopies()) if always_kept or in_window else None
        if kept:
            kept.keep_only(parameters)
        self._kept = kept if always_kept or self._in_window else None
        route = Route(weakref.ref(self.held), hold=no_sync)
        return Transport(differentiable, route, in_window and not no_sync, kept, self.log)

    def free_copies(self) -> None:
        self._kept, self._in_window = None, False
