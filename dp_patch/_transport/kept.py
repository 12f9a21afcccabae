"""Parameter copies that stay on their devices, and are sent again only when they differ from the source."""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from dp_patch._transport.copies import send
from dp_patch._transport.fingerprint import Plan, can_fingerprint, form_of


class KeptCopies:
    """Compares copy and source afresh on every call, so it does not matter who wrote to which, or how."""

    def __init__(self) -> None:
        self._rows: dict[tuple[int, torch.device], list[Tensor]] = {}
        self._forms: list[object] = []
        self._comparable: list[bool] = []
        self._plan: Plan | None = None

    def refresh(
        self, sources: Sequence[Tensor], devices: Sequence[torch.device]
    ) -> tuple[list[list[Tensor]], list[Tensor]]:
        """Up-to-date copies for each device after the first, and every tensor that had to be sent for that."""
        if not sources:
            return [[] for _ in devices[1:]], []
        self._follow_layout(sources)
        keys = list(enumerate(devices))[1:]
        present = [key for key in keys if key in self._rows]
        stale = self._stale_positions(sources, [self._rows[key] for key in present]) if present else []
        sent = self._send(sources, stale, devices[0], present)
        sent += self._send(sources, range(len(sources)), devices[0], [key for key in keys if key not in self._rows])
        # New tensor objects, because each call gives them a graph of their own.
        return [list(map(Tensor.detach, self._rows[key])) for key in keys], sent

    def _follow_layout(self, sources: Sequence[Tensor]) -> None:
        forms: list[object] = [*map(form_of, sources), *map(type, sources)]
        if forms != self._forms:
            self._rows, self._forms, self._comparable = {}, forms, list(map(can_fingerprint, sources))
            comparable = list(compress(sources, self._comparable))
            self._plan = Plan(comparable) if comparable else None

    def _stale_positions(self, sources: Sequence[Tensor], rows: Sequence[Sequence[Tensor]]) -> list[int]:
        stale = [position for position, comparable in enumerate(self._comparable) if not comparable]
        if self._plan:
            home, *others = (self._plan.fingerprints(list(compress(row, self._comparable))) for row in (sources, *rows))
            differs = (
                (torch.stack([other.to(home.device) for other in others]) != home).any(0).tolist()
            )  # the host sync
            positions = list(compress(range(len(sources)), self._comparable))
            stale += [positions[place] for place in compress(self._plan.order, differs)]
        return sorted(stale)

    def _send(
        self,
        sources: Sequence[Tensor],
        positions: Sequence[int],
        home: torch.device,
        keys: Sequence[tuple[int, torch.device]],
    ) -> list[Tensor]:
        if not positions or not keys:
            return []
        # Copies are replaced, never overwritten: a live graph may have saved them. The old ones go first,
        # so that memory does not hold both, and a failure leaves no row that looks up to date.
        rows = [self._rows.pop(key, []) or list(sources) for key in keys]
        for row in rows:
            for position in positions:
                row[position] = sources[position]
        # Frozen and trainable weights get separate buckets, or the former would pin outdated copies of the latter.
        for trainable in (False, True):
            group = [position for position in positions if sources[position].requires_grad is trainable]
            copies = send([sources[position] for position in group], [home, *(device for _, device in keys)])
            for row, fresh in zip(rows, copies, strict=True):
                for position, copy in zip(group, fresh, strict=True):
                    row[position] = copy
        self._rows.update(zip(keys, rows, strict=True))
        return [sources[position] for position in positions] * len(keys)
