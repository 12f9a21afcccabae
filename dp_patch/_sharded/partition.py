"""Which device holds which rows."""

import functools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import TypeVar

import torch

Devices = tuple[torch.device, ...]
Tensors = Sequence[torch.Tensor]
Item = TypeVar("Item")

# Joining tensors along their rows multiplies the parts. Beyond this, each costs more to launch than it saves.
MOST_PARTS_PER_DEVICE = 4
_TOLERATED_LOAD = 1.15


class Partitioner:
    """The devices of a call, and the share of the rows that each is to get. Get one from :func:`partitioner_for`."""

    def __init__(self, devices: Devices, shares: tuple[float, ...]) -> None:
        self.devices = devices
        weights = list(map(Fraction, shares or (1,) * len(devices)))
        self.shares = [weight / sum(weights) for weight in weights]

    @functools.lru_cache(maxsize=4096)  # noqa: B019  # partitioners are kept for good anyway
    def divide(self, total: int, group: int = 1) -> "Partition":
        """Rows divided as near to the shares as they can be, in groups that stay together.

        No device in use goes empty. Device 0 must not, since the random draws of all come from its generator.
        """
        groups = total // group
        shares = self.shares[:groups]
        due = [groups * share / sum(shares) for share in shares]
        counts = [max(1, math.floor(amount)) for amount in due]
        while spare := groups - sum(counts):
            step = 1 if spare > 0 else -1
            ranks = [rank for rank, count in enumerate(counts) if count + step > 0]
            counts[max(ranks, key=lambda rank: (due[rank] - counts[rank]) * step)] += step
        return self.partition(tuple(range(len(counts))), tuple(count * group for count in counts), group)

    def partition(self, ranks: tuple[int, ...], sizes: tuple[int, ...], group: int = 1) -> "Partition":
        return _interned(self, ranks, sizes, group)


class Partition:
    """Consecutive runs of rows, each on one device. Get one from a :class:`Partitioner`, so that equal ones are one.

    Attributes:
        devices: all that the call may use. The first is device 0, where the tensor is said to be.
        ranks: for each part, the place of its device among ``devices``. A device may hold several parts, or none.
        group: how many rows make up one sample, where that is known. They are kept on one device.
        places: for each part, its device.
        longest: the index of a part with the most rows.
        device_count: how many of the first devices it takes to cover all parts.
        is_balanced: no device has much more than it might get if the rows were divided anew.
        is_even: none has much more than its share, which a few samples on many devices cannot give.
    """

    def __init__(self, partitioner: Partitioner, ranks: tuple[int, ...], sizes: tuple[int, ...], group: int) -> None:
        self.partitioner = partitioner
        self.devices = partitioner.devices
        self.device_0 = self.devices[0]
        self.ranks = ranks
        self.sizes = sizes
        self.group = group
        self.device_count = max(ranks) + 1
        self.longest = sizes.index(max(sizes))
        self.places = tuple(self.by_part(self.devices))
        *self.starts, self.total = accumulate(sizes, initial=0)
        self.is_one_sample = group == self.total
        self._loads = [0] * len(self.devices)  # the rows of each device
        for rank, size in zip(ranks, sizes, strict=True):
            self._loads[rank] += size
        due = list(zip(self._loads, (self.total * share for share in partitioner.shares), strict=True))
        self.is_balanced = all(load <= _TOLERATED_LOAD * math.ceil(rows / group) * group for load, rows in due)
        self.is_even = all(load <= _TOLERATED_LOAD * rows for load, rows in due)

    def levelled(self) -> "Partition":
        """The rows divided anew. Spare ones go where there were most, or many small sets would load device 0."""
        counts = [math.floor(self.total * share) for share in self.partitioner.shares]
        by_surplus = sorted(range(len(counts)), key=lambda rank: counts[rank] - self._loads[rank])
        for rank in by_surplus[: self.total - sum(counts)]:
            counts[rank] += 1
        ranks = tuple(rank for rank, count in enumerate(counts) if count)
        return self.partitioner.partition(ranks, tuple(filter(None, counts)))

    def by_part(self, by_rank: Sequence[Item]) -> Sequence[Item]:
        """For each part, the item of its device."""
        return list(map(by_rank.__getitem__, self.ranks))

    def resized(self, total: int) -> "Partition | None":
        """The same cuts through an axis of another length, if they all fall between its rows."""
        if total == self.total:
            return self
        if total < 2 or any(size * total % self.total for size in self.sizes):
            return None
        sizes = tuple(size * total // self.total for size in self.sizes)
        group, spare = divmod(self.group * total, self.total)
        return self.partitioner.partition(self.ranks, sizes, 1 if spare else group)

    def overlaps(self, start: int, length: int) -> Iterator[tuple[int, int, int]]:
        """Each part that has some of these rows: its index, where they start in it, and how many it has."""
        for index, (part_start, size) in enumerate(zip(self.starts, self.sizes, strict=True)):
            first = max(start, part_start)
            end = min(start + length, part_start + size)
            if first < end:
                yield index, first - part_start, end - first


_interned = functools.lru_cache(maxsize=4096)(Partition)
_partitioners = functools.cache(Partitioner)


def partitioner_for(devices: Devices, shares: tuple[float, ...] = ()) -> Partitioner:
    """Without shares, all devices get the same."""
    return _partitioners(devices, shares)
