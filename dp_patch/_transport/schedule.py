"""What one exact call tells the next about the weights that it will need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

import torch
from torch import Tensor

from dp_patch._transport import packing
from dp_patch._transport.copies import bytes_in
from dp_patch._transport.fingerprint import can_fingerprint

# For each weight that a call needed, by its id and in that order: the lower precision that would have done.
Needs = dict[int, torch.dtype | None]
# How a call began: with the weight of this id, under autocast to this dtype.
Entry = tuple[int, torch.dtype | None]

_MOST_ENTRY_POINTS = 16

_kind_of = attrgetter("dtype", "requires_grad")


@dataclass(frozen=True)
class Schedule:
    """The buckets in which a call expects to send its weights, as ids. A wrong one costs bytes and time, and no more.

    Attributes:
        casts: the lower precision in which each weight is to travel, if any.
        size: the bytes of all the weights.
    """

    buckets: Sequence[Sequence[int]]
    bucket_of: Mapping[int, Sequence[int]]
    casts: Needs
    size: int


class Schedules:
    """One model's schedules, by the way in which a call begins."""

    def __init__(self) -> None:
        self._needs: dict[Entry, Needs] = {}
        self._known: dict[Entry, tuple[object, Schedule]] = {}  # each with all that it was made from

    def note(self, entry: Entry, needs: Needs) -> None:
        if len(self._needs) >= _MOST_ENTRY_POINTS and entry not in self._needs:
            self._needs = {}
            self._known = {}
        self._needs[entry] = needs

    def schedule_for(self, entry: Entry, weights: Mapping[int, Tensor], staying: set[int]) -> Schedule:
        """From the needs of the last call that began there. ``staying`` are the ids of weights that will be kept."""
        needs = self._needs.get(entry, {})
        keys = list(filter(weights.__contains__, needs))
        sources = list(map(weights.__getitem__, keys))
        basis = keys, needs, list(map(_kind_of, sources)), staying.intersection(keys)
        known = self._known.get(entry)
        if known is None or known[0] != basis:
            known = self._known[entry] = basis, _schedule(list(filter(can_fingerprint, sources)), needs, staying)
        return known[1]


def _schedule(sources: Sequence[Tensor], needs: Needs, staying: set[int]) -> Schedule:
    keys = list(map(id, sources))
    casts: Needs = {}
    kinds = []
    sizes = []
    for key, source in zip(keys, sources, strict=True):
        cast = casts[key] = needs[key] if source.dtype is torch.float32 else None
        kinds.append((_kind_of(source), cast, key in staying))
        sizes.append(source.numel() * (cast or source.dtype).itemsize)
    buckets = [[keys[place] for place in places] for places in packing.buckets_of(tuple(kinds), tuple(sizes))]
    return Schedule(buckets, {key: bucket for bucket in buckets for key in bucket}, casts, bytes_in(sources))
