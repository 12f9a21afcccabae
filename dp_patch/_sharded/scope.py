"""What operators on spread tensors need from their surroundings."""

from collections.abc import Sequence

from torch import Tensor, nn

from dp_patch._sharded import movement
from dp_patch._sharded.partition import Partition, even_partition
from dp_patch._transport.link import copy_to

Candidate = tuple[Tensor, int]  # a plain operand, and an axis along which the operator could be shared out


class Scope:
    """The surroundings outside any exact call: nothing new is split, and nothing is kept or counted.

    Attributes:
        moves_host_tensors: a CPU tensor that meets one on a GPU is moved, instead of being an error.
    """

    moves_host_tensors = False

    def choose_split(self, candidates: Sequence[Candidate], optional: bool) -> tuple[int, Partition] | None:
        """Which candidate to split for a costly operator, and how. An ``optional`` one has little work to share."""
        return None

    def balanced(self, partition: Partition) -> Partition:
        """The partition on which a costly operator should run, given its operand's."""
        return partition if partition.is_balanced else even_partition(partition.devices, partition.total)

    def is_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter)

    def copies(self, tensor: Tensor, partition: Partition) -> Sequence[Tensor]:
        """A plain tensor on each device that the partition reaches, by rank."""
        return copy_to(tensor, partition.devices[: partition.reach])

    def cut(self, tensor: Tensor, axis: int, partition: Partition) -> Sequence[Tensor]:
        return movement.cut(tensor, axis, partition)

    def note_write(self, tensors: Sequence[Tensor]) -> None:
        """These plain tensors may have been changed in any way."""

    def note_backward(self) -> None:
        pass

    def note_work(self, amount: int, partition: Partition | None) -> None:
        """Multiply-adds that were shared out by this partition, or done on device 0."""

    def note_gather(self, operator: object, nbytes: int) -> None:
        pass

    def note_transform(self) -> None:
        """An operator ran under a ``torch.func`` transform, or with forward-mode derivatives."""


OUTSIDE = Scope()
