"""Rows that are picked or written by their numbers along the split axis, as a mixture of experts does with tokens.

Device 0 works out from the numbers where each row belongs, which takes a sync. The rows go straight from the device
that has them to the one that needs them.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from dp_patch._sharded import movement
from dp_patch._sharded.operands import Operand
from dp_patch._sharded.partition import Partition
from dp_patch._sharded.plans import Listed, NoRule, OperatorCall
from dp_patch._sharded.rules.helpers import in_pieces
from dp_patch._sharded.tensor import parts_of


def _parts_holding(numbers: Tensor, partition: Partition) -> Tensor:
    """For each row number, the index of its part. A number that is out of range gets one past the last."""
    ends = torch.tensor([*partition.starts[1:], partition.total], device=numbers.device)
    return torch.bucketize(numbers, ends, right=True).masked_fill(numbers < 0, len(partition.sizes))


class Route:
    """Where the rows are that an index names. It raises :class:`NoRule` for a bad number, so that torch reports that.

    Args:
        numbers: only its first axis may be longer than 1. A *position* is a place along that.
        partition: of the tensor that is indexed.
        wraps: negative numbers count from the end.
    """

    def __init__(self, call: OperatorCall, numbers: Operand, partition: Partition, *, wraps: bool) -> None:
        self._call = call
        self._operand = numbers
        self._partition = partition
        given = call.gathered(call[numbers])
        self.numbers = torch.where(given < 0, given + partition.total, given) if wraps else given
        self._owners = _parts_holding(self.numbers.flatten().contiguous(), partition)

    def runs(self, most: int) -> tuple[list[int], list[int]]:
        """The part and the length of each run of positions that one part serves. No run if there are too many."""
        runs, lengths = self._owners.unique_consecutive(return_counts=True)
        if len(runs) > most:
            return [], []
        parts, counts = torch.stack([runs, lengths]).tolist()
        if len(self._partition.sizes) in parts:
            raise NoRule
        return parts, counts

    @functools.cached_property
    def _by_owner(self) -> tuple[Tensor, list[int]]:
        """The positions in the order of the parts that serve them, and how many each serves."""
        *counts, strays = torch.bincount(self._owners, minlength=len(self._partition.sizes) + 1).tolist()
        if strays:
            raise NoRule
        return self._owners.argsort(stable=True), counts

    def _by_holder(self, holders: Partition) -> tuple[list[Tensor], list[list[int]]]:
        """For each part of the positions: its own in the order of the parts that serve them, and how many each does."""
        count = len(self._by_owner[1])
        positions = torch.arange(holders.total, device=self._owners.device)
        pairs = _parts_holding(positions, holders) * count + self._owners
        counts = torch.bincount(pairs, minlength=len(holders.sizes) * count).view(-1, count).tolist()
        orders = movement.cut(pairs.argsort(stable=True), 0, holders)
        return list(map(torch.sub, orders, holders.starts)), counts

    def served(self, operand: Operand, axis: int) -> Listed:
        """What each part gets of an index or a value, whose ``axis`` meets the positions. Negative if none does."""
        partition = self._partition
        tensor = self._call[operand]
        if operand.device != partition.device_0 or not operand.is_dense:
            raise NoRule
        if operand is self._operand:  # each part counts from its own first row
            return Listed(list(map(torch.sub, self._cut(self.numbers, 0), partition.starts)))
        if axis >= 0 and operand.shape[axis] == len(self.numbers):
            return Listed(self._to_owners(tensor, axis))
        if axis >= 0 and operand.shape[axis] != 1:
            raise NoRule
        return Listed(self._call.copies(tensor, partition, False))

    def _cut(self, tensor: Tensor, axis: int) -> list[Tensor]:
        order, counts = self._by_owner
        return in_pieces(tensor.index_select(axis, order), counts, self._partition, axis)

    def _to_owners(self, tensor: Tensor, axis: int) -> list[Tensor]:
        """Of a tensor with a row for each position, what each part serves. Rows keep their order within a part."""
        parts = parts_of(tensor)
        if parts is None or parts.axis != axis:
            return self._cut(self._call.gathered(tensor), axis)
        orders, counts = self._by_holder(parts.partition)
        grouped = [
            part if max(its_counts) == part.shape[axis] else part.index_select(axis, order)
            for part, order, its_counts in zip(parts.use(), orders, counts, strict=True)
        ]
        return movement.exchanged(grouped, axis, counts, self._partition.places)

    def from_owners(self, served: Sequence[Tensor], axis: int, holders: Partition) -> list[Tensor]:
        """The reverse: the rows that the parts have looked up, by position."""
        orders, counts = self._by_holder(holders)
        arrived = movement.exchanged(served, axis, list(zip(*counts, strict=True)), holders.places)
        # Unlike `index_select`, this keeps the memory format, and its backward adds nothing up.
        return [
            torch.empty_like(rows).index_copy_(axis, order, rows) for rows, order in zip(arrived, orders, strict=True)
        ]
