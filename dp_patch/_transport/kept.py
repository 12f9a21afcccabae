"""Parameter copies that stay on their devices, and are sent again only when they differ from the source."""

from collections.abc import Iterable, Sequence
from itertools import compress

import torch
from torch import Tensor

from dp_patch._transport.copies import send
from dp_patch._transport.fingerprint import Plan, can_fingerprint, form_of

Place = tuple[int, torch.device]  # a device with its rank, since it may be listed twice


class KeptCopies:
    """Compares copy and source afresh on every call, so it does not matter who wrote to which, or how.

    For the same reason it does no harm if the id of a dead source has passed to another tensor.
    """

    def __init__(self) -> None:
        self._copies: dict[Place, dict[int, Tensor]] = {}  # by the id of their source
        self._forms: dict[int, object] = {}
        self._plan: tuple[list[object], Plan] | None = None

    def keep_only(self, sources: Iterable[Tensor]) -> None:
        """Free the copies of tensors that have left the model."""
        for key in self._forms.keys() - set(map(id, sources)):
            self._forget(key)

    def refresh(
        self, sources: Sequence[Tensor], devices: Sequence[torch.device]
    ) -> tuple[list[list[Tensor]], list[Tensor]]:
        """Up-to-date copies for each device after the first, and every tensor that had to be sent for that."""
        for source in sources:
            form = form_of(source), type(source)
            if self._forms.get(id(source)) != form or not can_fingerprint(source):
                self._forget(id(source))
                self._forms[id(source)] = form
        places = list(enumerate(devices))[1:]
        rows = [self._copies.setdefault(place, {}) for place in places]
        self._drop_stale(sources, [row for row in rows if row])

        # Frozen and trainable weights get separate buckets, or the former would pin outdated copies of the latter.
        groups: dict[tuple[bool, tuple[Place, ...]], list[Tensor]] = {}
        for source in sources:
            if lacking := tuple(place for place, row in zip(places, rows, strict=True) if id(source) not in row):
                groups.setdefault((source.requires_grad, lacking), []).append(source)
        sent: list[Tensor] = []
        for (_, lacking), group in groups.items():
            fresh = send(group, [devices[0], *(device for _, device in lacking)])
            for place, copies in zip(lacking, fresh, strict=True):
                self._copies[place].update(zip(map(id, group), copies, strict=True))
            sent += group * len(lacking)
        # New tensor objects, because each call gives them a graph of their own.
        return [[row[id(source)].detach() for source in sources] for row in rows], sent

    def _drop_stale(self, sources: Sequence[Tensor], rows: Sequence[dict[int, Tensor]]) -> None:
        """Copies are replaced, never overwritten: a live graph may have saved them."""
        comparable = []
        for source in sources if rows else ():
            if all(id(source) in row for row in rows):
                comparable.append(source)
            else:
                for row in rows:
                    row.pop(id(source), None)
        if not comparable:
            return
        plan = self._plan_for(comparable)
        device_0 = plan.fingerprints(comparable)
        others = [plan.fingerprints([row[id(source)] for source in comparable]).to(device_0.device) for row in rows]
        differs = (torch.stack(others) != device_0).any(0).tolist()  # the host sync
        for position in compress(plan.order, differs):
            for row in rows:
                del row[id(comparable[position])]

    def _plan_for(self, sources: Sequence[Tensor]) -> Plan:
        forms = [self._forms[id(source)] for source in sources]
        if self._plan is None or self._plan[0] != forms:
            self._plan = forms, Plan(sources)
        return self._plan[1]

    def _forget(self, key: int) -> None:
        self._forms.pop(key, None)
        for row in self._copies.values():
            row.pop(key, None)
