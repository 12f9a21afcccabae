"""How one call's batch was divided."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dp_patch._common.walk import tensors_in

PerReplica = Sequence[Any]  # one value for each replica, in device order
Devices = Sequence[torch.device]
Sizes = tuple[int, ...]
Shard = tuple[Sequence[Any], dict[str, Any]]  # one replica's positional and keyword arguments


@dataclass(frozen=True)
class Batch:
    """The shard sizes of a call.

    Attributes:
        dim: the axis along which the arguments were split.
        replicas: how many replicas ran.
        splits: the distinct ways in which tensor arguments were split, the first argument's first.
    """

    dim: int
    replicas: int
    splits: tuple[Sizes, ...]

    @classmethod
    def of(cls, arguments: PerReplica, dim: int) -> "Batch":
        """Read the sizes off each replica's arguments."""
        shards = [tensors_in(own) for own in arguments]
        splits: dict[Sizes, None] = {}
        for path in shards[0] if shards else ():
            column = [own.get(path) for own in shards]
            if len(column) == 1 or column[0] is not column[1]:  # one tensor for all is not a batch
                shapes = [() if tensor is None else tensor.shape for tensor in column]
                with contextlib.suppress(IndexError):
                    splits[tuple([shape[dim] for shape in shapes])] = None
        # Beside a longer batch, a single row on every device is one row that was sent to all.
        longer = [sizes for sizes in splits if max(sizes) > 1]
        return cls(dim, len(shards), tuple(longer or splits))

    @property
    def weights(self) -> Sizes:
        """Each replica's number of rows, or 1 for each if there are none."""
        return self.splits[0] if self.splits and sum(self.splits[0]) else (1,) * self.replicas

    @property
    def teaches(self) -> bool:
        """Whether a length that matches the shard sizes means anything."""
        return self.replicas > 1 and bool(self.splits)

    def split_of(self, rows: int) -> Sizes | None:
        """How an argument with this many rows was split."""
        return next((sizes for sizes in self.splits if sum(sizes) == rows), None)
