"""Where to split a plain tensor. Every axis on offer gives the right result, so this guess can only cost time."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from dp_patch._common.arguments import Arguments, glance_at
from dp_patch._common.values import has_axis, lengths_on
from dp_patch._sharded.operands import Operand
from dp_patch._sharded.partition import Partition, Partitioner

Candidate = tuple[Operand, int]  # an operand, and an axis along which the operator could be shared out


class Splitter:
    """Prefers the axis that the rest of the forward is likeliest to treat as the batch's.

    Plans are kept under it, so it never changes. Get one from :func:`splitter_for`, so that equal ones are one.

    Attributes:
        lengths: what may be the batch size, the likeliest first.
        second_lengths: the batch size instead, if the arguments are time first. Only those that would matter.
    """

    def __init__(
        self, partitioner: Partitioner, dim: int, lengths: Sequence[int], second_lengths: Sequence[int]
    ) -> None:
        self.partitioner = partitioner
        self.devices = partitioner.devices
        self.dim = dim
        self.has_lengths = bool(lengths)
        self.lengths = [length for length in lengths if length > 1]
        self.second_lengths = second_lengths

    def choose(self, candidates: Sequence[Candidate], optional: bool, draws: bool) -> tuple[int, Partition] | None:
        """The index of the candidate to split, and its partition. None if none is worth splitting."""
        usable = [index for index, (operand, _) in enumerate(candidates) if operand.device == self.devices[0]]
        if not usable:
            return None
        best = max(usable, key=lambda index: self._merit(*candidates[index]))
        operand, axis = candidates[best]
        length = operand.shape[axis]
        if length < 2 or not operand.shape.numel() or (optional and self.has_lengths and not self.batch_in(length)):
            return None
        partition = self.partition_for(length)
        # A few time steps divide badly. If they are the batch after all, the first operator that cares moves the rows.
        may_be_time = axis == 0 and (operand, 1) in candidates and operand.shape[1] in self.second_lengths
        if may_be_time and not (optional or draws or partition.is_even):
            along_second = self.partition_for(operand.shape[1])
            if along_second.is_even:
                return candidates.index((operand, 1)), along_second
        return best, partition

    def may_draw_along(self, operand: Operand, axis: int) -> bool:
        """Whether a random operator may be shared out along this axis, which only the shape must decide."""
        is_leading = axis == 0 or (axis == 1 and operand.ndim > 2)
        return (is_leading or axis == self.dim % operand.ndim) and not operand.is_parameter

    def batch_in(self, length: int) -> int:
        """The batch size of which ``length`` is a multiple, or 0."""
        if length in self.lengths:
            return length
        return next((batch for batch in self.lengths if length and length % batch == 0), 0)

    def partition_for(self, length: int) -> Partition:
        """Divide ``length`` rows.

        A sample's rows stay together, so that a later reshape can take them apart again.
        """
        is_batch = length in self.lengths or length in self.second_lengths
        groups = [] if is_batch else [length // batch for batch in self.lengths if length % batch == 0]
        partitions = [self.partitioner.divide(length, group) for group in groups or [1]]
        return next((partition for partition in partitions if partition.is_even), partitions[0])

    def _merit(self, operand: Operand, axis: int) -> tuple[bool, ...]:
        length = operand.shape[axis]
        return (
            not operand.is_parameter,
            [length] == self.lengths[:1],
            length in self.lengths,
            axis in (0, self.dim) and bool(self.batch_in(length)),
            # Beside a known batch, a first axis of length 1 is something that all samples share.
            length > 1 and not self.has_lengths,
            axis == self.dim % operand.ndim,
        )


_interned = functools.lru_cache(maxsize=1024)(Splitter)


def splitter_for(partitioner: Partitioner, dim: int, arguments: Arguments) -> Splitter:
    """The splitter for a call with these arguments."""
    given = [(value, glance_at(value).tensors) for value in arguments.values()]
    lengths = tuple(dict.fromkeys(length for value, tensors in given for length in _lengths_of(value, tensors, dim)))
    is_uneven = dim == 0 and any(length > 1 and not partitioner.divide(length).is_even for length in lengths)
    seconds = [length for _, tensors in given for length in lengths_on(1, tensors)] if is_uneven else ()
    return _interned(partitioner, dim, lengths, tuple(dict.fromkeys(length for length in seconds if length > 1)))


def _lengths_of(argument: Any, tensors: Sequence[Tensor], dim: int) -> Iterator[int]:
    """What one argument suggests as the batch size. A list may be one of batches, or one of samples."""
    tensors = [tensor for tensor in tensors if has_axis(tensor, dim)]
    lengths = dict.fromkeys(lengths_on(dim, tensors))
    may_be_samples = isinstance(argument, list | tuple) and 2 < len(argument) <= len(tensors)
    is_ragged = may_be_samples and len(lengths) > 1 and all(isinstance(item, Tensor) for item in argument)
    if not (is_ragged and len({tensor.shape[1:] for tensor in tensors}) == 1):
        yield from lengths
    if may_be_samples:
        yield len(argument)
