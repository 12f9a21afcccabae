"""Remembering, for each tensor in an attribute, the call that stored it.

A list that collects results holds tensors from batches of many sizes, and from calls in which some replicas sat out.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from dp_patch._state.batch import Batch
from dp_patch._state.values import Path, tensors_in


@dataclass
class Column:
    """One tensor from every replica that ran. Replicas that caught up later hold a copy of device 0's instead."""

    first: weakref.ref[Tensor]  # device 0's, by which the column is recognised wherever it moves
    axis: int | None
    batch: Batch
    dormant: dict[int, Tensor] = field(default_factory=dict)  # of the replicas that have sat out since

    def shards(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """Those of ``parts`` that are real shards, completed by the dormant ones."""
        ranks = range(self.batch.replicas)
        return [
            parts[rank] if rank < len(parts) else self.dormant[rank]
            for rank in ranks
            if rank < len(parts) or rank in self.dormant
        ]


Columns = Mapping[Path, Column]


def find_columns(
    parts: Sequence[Any], known: Iterable[Column], batch: Batch, judge: Callable[[Path, Sequence[Tensor]], int | None]
) -> Columns:
    """The columns in ``parts``. Those that are not among ``known`` were stored in the call of ``batch``."""
    first = tensors_in(parts[0])
    if not first:
        return {}
    by_tensor = {id(column.first()): column for column in known}
    columns = {path: by_tensor[id(tensor)] for path, tensor in first.items() if id(tensor) in by_tensor}
    others = [tensors_in(part) for part in parts[1 : batch.replicas]] if len(columns) < len(first) else []
    for path in [path for path in first if path not in columns]:
        tensors = [first[path], *(own[path] for own in others if path in own)]
        if len(tensors) == batch.replicas and (len(tensors) == 1 or tensors[0] is not tensors[1]):
            columns[path] = Column(weakref.ref(tensors[0]), judge(path, tensors), batch)
    return columns


def put_to_sleep(columns: Columns, parts: Sequence[Any], running: int) -> None:
    """Keep the shards of the replicas that sat out, whose other values give way to device 0's."""
    for rank in range(running, len(parts)):
        for path, tensor in tensors_in(parts[rank]).items():
            column = columns.get(path)
            if column and rank < column.batch.replicas and (column.axis is not None or tensor.ndim == 0):
                column.dormant[rank] = tensor
