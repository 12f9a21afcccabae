"""Parameter copies that stay on their devices, and are sent again only when they differ from the source."""

import threading
from collections.abc import Iterable, Sequence
from itertools import compress

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._transport.alignment import aligned_clone, send_aligned
from dp_patch._transport.fingerprint import Plan, can_fingerprint, form_of

Place = tuple[int, torch.device]  # a device with its rank, since it may be listed twice

_OUTDATED = 0  # in a shipment, in place of an id


class KeptCopies:
    """Compares copy and source afresh on every call, so it does not matter who wrote to which, or how.

    For the same reason it does no harm if the id of a dead source has passed to another tensor.
    """

    def __init__(self) -> None:
        self._copies: dict[Place, dict[int, Tensor]] = {}  # by the id of their source
        self._forms: dict[int, object] = {}
        self._plans: dict[int, tuple[list[object], Plan]] = {}  # by the id of their first source
        self._members: set[int] = set()
        self._shipments: list[dict[int, int]] = []  # for copies that share buckets: their bytes, by their source's id
        self._lock = threading.RLock()  # its own, so that no other model waits for this one's devices

    def keep_only(self, sources: Iterable[Tensor]) -> None:
        """Let the next :meth:`refresh` free the copies of tensors that have left the model."""
        self._members = set(map(id, sources))

    def refresh(
        self, sources: Sequence[Tensor], devices: Sequence[torch.device], offsets: Sequence[int]
    ) -> tuple[list[list[Tensor]], list[Tensor]]:
        """Up-to-date copies for each device after the first, and every tensor that had to be sent for that."""
        with self._lock, _torch.outside_inference_mode(grad=False):
            for key in self._forms.keys() - self._members:
                self._forget(key)
            for source, offset in zip(sources, offsets, strict=True):
                form = form_of(source), type(source), offset
                if self._forms.get(id(source)) != form or not can_fingerprint(source):
                    self._forget(id(source))
                    self._forms[id(source)] = form
            return self._refresh(sources, devices, dict(zip(map(id, sources), offsets, strict=True)))

    def _refresh(
        self, sources: Sequence[Tensor], devices: Sequence[torch.device], offsets: dict[int, int]
    ) -> tuple[list[list[Tensor]], list[Tensor]]:
        places = list(enumerate(devices))[1:]
        rows = [self._copies.setdefault(place, {}) for place in places]
        self._drop_stale(sources, [row for row in rows if row])
        self._unpin(rows)

        # Frozen and trainable weights get separate buckets, or the former would pin outdated copies of the latter.
        groups: dict[tuple[bool, tuple[Place, ...]], list[Tensor]] = {}
        everywhere = _in_all(rows)
        for source in sources if rows else ():
            if id(source) not in everywhere:
                lacking = tuple(place for place, row in zip(places, rows, strict=True) if id(source) not in row)
                groups.setdefault((source.requires_grad, lacking), []).append(source)
        sent: list[Tensor] = []
        for (_, lacking), group in groups.items():
            targets = [devices[0], *(device for _, device in lacking)]
            fresh = send_aligned(group, targets, [offsets[id(source)] for source in group])
            for place, copies in zip(lacking, fresh, strict=True):
                self._copies[place].update(zip(map(id, group), copies, strict=True))
            sent += group * len(lacking)
            self._shipments.append({id(source): source.nbytes for source in group if can_fingerprint(source)})
        # New tensor objects, because each call gives them a graph of their own.
        return [[row[id(source)].detach() for source in sources] for row in rows], sent

    def _drop_stale(self, sources: Sequence[Tensor], rows: Sequence[dict[int, Tensor]]) -> None:
        """Copies are replaced, never overwritten: a live graph may have saved them."""
        comparable, everywhere = [], _in_all(rows)
        for source in sources if rows else ():
            if id(source) in everywhere:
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
                row.pop(id(comparable[position]), None)

    def _unpin(self, rows: Sequence[dict[int, Tensor]]) -> None:
        """One copy keeps its whole bucket alive. So those of a shipment that is mostly outdated leave theirs."""
        current, shipments, self._shipments = rows[0].keys() if rows else set[int](), self._shipments, []
        for shipment in shipments:
            outdated = shipment.keys() - current
            shipment[_OUTDATED] = sum(map(shipment.pop, outdated))  # which takes in the earlier total
            if 2 * shipment[_OUTDATED] <= sum(shipment.values()):
                self._shipments += [shipment] * (len(shipment) > 1)
                continue
            for row in rows:
                row.update({key: aligned_clone(row[key]) for key in shipment if key in row})

    def _plan_for(self, sources: Sequence[Tensor]) -> Plan:
        forms = [self._forms[id(source)] for source in sources]
        known = self._plans.get(id(sources[0]))  # an exact call may ask for its weights in several buckets
        if known is None or known[0] != forms:
            known = self._plans[id(sources[0])] = forms, Plan(sources)
        return known[1]

    def _forget(self, key: int) -> None:
        self._forms.pop(key, None)
        self._plans.pop(key, None)
        for row in self._copies.values():
            row.pop(key, None)


def _in_all(rows: Sequence[dict[int, Tensor]]) -> set[int]:
    return set(rows[0]).intersection(*rows[1:]) if rows else set()
