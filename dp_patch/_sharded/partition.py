"""Which device holds which rows."""

import functools
from collections.abc import Iterator
from itertools import accumulate

import torch

Devices = tuple[torch.device, ...]

# Joining tensors along their rows multiplies the parts. Beyond this, each costs more to launch than it saves.
MOST_PARTS_PER_DEVICE = 4
_TOLERATED_LOAD = 1.15


class Partition:
    """Consecutive runs of rows, each on one device. Get one from :func:`partition_of`, so that equal ones are one.

    Attributes:
        devices: all that the call may use. The first is device 0, where the tensor is said to be.
        ranks: for each part, the place of its device among ``devices``. A device may hold several parts, or none.
        group: how many rows make up one sample, where that is known. They are kept on one device.
        places: for each part, its device.
        longest: the index of a part with the most rows.
        reach: how many of the first devices it takes to cover all parts.
        is_balanced: no device has much more than it would get if the rows were dealt out evenly.
    """

    __slots__ = (
        "device_0",
        "devices",
        "group",
        "is_balanced",
        "longest",
        "places",
        "ranks",
        "reach",
        "sizes",
        "starts",
        "total",
    )

    def __init__(self, devices: Devices, ranks: tuple[int, ...], sizes: tuple[int, ...], group: int) -> None:
        self.devices, self.ranks, self.sizes, self.group = devices, ranks, sizes, group
        self.device_0, self.reach, self.longest = devices[0], max(ranks) + 1, sizes.index(max(sizes))
        self.places = tuple(devices[rank] for rank in ranks)
        *self.starts, self.total = accumulate(sizes, initial=0)
        loads = [0] * len(devices)
        for rank, size in zip(ranks, sizes, strict=True):
            loads[rank] += size
        self.is_balanced = max(loads) <= _TOLERATED_LOAD * -(-self.total // group // len(devices)) * group

    def resized(self, total: int) -> "Partition | None":
        """The same cuts through an axis of another length, if they all fall between its rows."""
        if total == self.total:
            return self
        if total < 2 or any(size * total % self.total for size in self.sizes):
            return None
        sizes = tuple(size * total // self.total for size in self.sizes)
        group, spare = divmod(self.group * total, self.total)
        return partition_of(self.devices, self.ranks, sizes, 1 if spare else group)

    def overlaps(self, start: int, length: int) -> Iterator[tuple[int, int, int]]:
        """Each part that has some of these rows: its index, where they start in it, and how many it has."""
        for index, (own_start, size) in enumerate(zip(self.starts, self.sizes, strict=True)):
            first, end = max(start, own_start), min(start + length, own_start + size)
            if first < end:
                yield index, first - own_start, end - first


_interned = functools.lru_cache(maxsize=4096)(Partition)


def partition_of(devices: Devices, ranks: tuple[int, ...], sizes: tuple[int, ...], group: int = 1) -> Partition:
    return _interned(devices, ranks, sizes, group)


@functools.lru_cache(maxsize=4096)
def even_partition(devices: Devices, total: int, group: int = 1) -> Partition:
    """Rows dealt out as evenly as they can be, in groups that stay together."""
    count = min(len(devices), total // group)
    each, spare = divmod(total // group, count)
    sizes = tuple((each + (rank < spare)) * group for rank in range(count))
    return partition_of(devices, tuple(range(count)), sizes, group)
