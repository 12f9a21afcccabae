"""Where to split a plain tensor. Every axis on offer gives the right result, so this guess can only cost time."""

from collections.abc import Sequence

from torch import Tensor, nn

from dp_patch._sharded.partition import Devices, Partition, even_partition
from dp_patch._sharded.scope import Candidate


class Splitter:
    """Prefers the axis that the rest of the forward is likeliest to treat as the batch's.

    Attributes:
        lengths: of the call's tensor arguments along the wrapper's ``dim``, the first argument's first.
    """

    def __init__(self, devices: Devices, dim: int, arguments: Sequence[Tensor]) -> None:
        self.devices, self.dim = devices, dim
        lengths = [
            tensor.shape[dim] for tensor in arguments if -tensor.ndim <= dim < tensor.ndim and not tensor.is_nested
        ]
        self.has_lengths = bool(lengths)
        self.lengths = [length for length in dict.fromkeys(lengths) if length > 1]

    def choose(self, candidates: Sequence[Candidate], optional: bool) -> tuple[int, Partition] | None:
        usable = [index for index, (tensor, _) in enumerate(candidates) if tensor.device == self.devices[0]]
        if not usable:
            return None
        best = max(usable, key=lambda index: self._merit(*candidates[index]))
        tensor, axis = candidates[best]
        length = tensor.shape[axis]
        if length < 2 or not tensor.numel() or (optional and self.has_lengths and not self.batch_in(length)):
            return None
        return best, self.partition_for(length)

    def batch_in(self, length: int) -> int:
        """The batch size of which ``length`` is a multiple, or 0."""
        if length in self.lengths:
            return length
        return next((batch for batch in self.lengths if length and length % batch == 0), 0)

    def partition_for(self, length: int) -> Partition:
        """A sample's rows stay together, so that a later reshape can take them apart again."""
        return even_partition(self.devices, length, length // (self.batch_in(length) or length))

    def _merit(self, tensor: Tensor, axis: int) -> tuple[bool, ...]:
        length = tensor.shape[axis]
        return (
            not isinstance(tensor, nn.Parameter),
            [length] == self.lengths[:1],
            length in self.lengths,
            axis in (0, self.dim) and bool(self.batch_in(length)),
            # Beside a known batch, a first axis of length 1 is something that all samples share.
            length > 1 and not self.has_lengths,
            axis == self.dim % tensor.ndim,
        )
