"""What operators on spread tensors need from their surroundings."""

from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from dp_patch._sharded import movement
from dp_patch._sharded.partition import Partition
from dp_patch._sharded.splitting import Splitter
from dp_patch._transport.link import copy_to

Made = TypeVar("Made")


class Scope:
    """The surroundings outside any exact call: nothing new is split, and nothing is kept or counted.

    So a random operator draws one device's numbers there. It has to: a repeated pass may bring a plain tensor in place
    of a spread one, and we would not see that draw.

    Attributes:
        splitter: picks the axis along which a plain tensor is split.
        from_weights: the ids of the model's weights, and of the tensors that were computed from those alone.
        moves_host_tensors: a CPU tensor that meets one on a GPU is moved, instead of being an error.
        opaque: the tensor subclasses that get whole tensors.
    """

    splitter: Splitter | None = None
    from_weights: Container[int] = frozenset()
    moves_host_tensors = False
    opaque: frozenset[type] = frozenset()

    def is_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter)

    def copies(self, tensor: Tensor, partition: Partition, is_cast: bool = False) -> Sequence[Tensor]:
        """A plain tensor on each device that the partition reaches, by rank.

        Args:
            is_cast: it is for an operator that autocast runs in its lower precision.
        """
        return copy_to(tensor, partition.devices[: partition.reach])

    def cut(self, tensor: Tensor, axis: int, partition: Partition) -> Sequence[Tensor]:
        return movement.cut(tensor, axis, partition)

    def once(self, make: Callable[..., Made], *arguments: Hashable) -> Made:
        """``make(*arguments)``, which the other operators of an exact call may then get too."""
        return make(*arguments)

    def note_repeatable(self, function: Any, arguments: Any, tensors: Sequence[Tensor], result: Any) -> None:
        """Take note that each device could compute this result from its copies of these plain operands."""

    def note_new(self, result: Any) -> None:
        """Take note that this result is the call's own, and may be there to be filled."""

    def note_computed(self, operands: Sequence[Tensor], result: Any) -> None:
        """Take note that an operator that makes no view has returned this for these plain operands."""

    def spread_if_new(self, tensor: Tensor, axis: int, partition: Partition) -> bool:
        """Turn a plain tensor into a spread one, if the call has made it. False if it stays plain."""
        return False

    def note_unknown(self, tensors: Sequence[Tensor]) -> None:
        """Take note that code of which we know nothing has had these real tensors."""

    def note_opaque(self, classes: set[type]) -> None:
        """Take note that these tensor subclasses run their operators out of our sight."""

    def note_watched(self, tensor: Tensor) -> None:
        """Take note that the user may want to see all of this plain tensor's gradient."""

    def note_write(self, tensors: Sequence[Tensor]) -> None:
        """Take note that the values of these plain tensors may have changed."""

    def note_backward(self) -> None:
        pass

    def note_operator(self, read: int, multiply_adds: int, is_half: bool) -> None:
        """Count an operator that has read this many bytes of rows, for the choice of the number of devices."""

    def note_host_move(self) -> None:
        """Take note that a CPU tensor is moved for an operator."""

    def note_exchange(self) -> None:
        """Count an operator for which the devices wait for each other."""

    def note_work(self, amount: int, partition: Partition) -> None:
        """Count multiply-adds that were shared out by this partition."""

    def note_unshared(self, amount: int, operator: object, operands: Sequence[Tensor]) -> None:
        """Count multiply-adds that device 0 has done alone."""

    def note_gather(self, operator: object, nbytes: int) -> None:
        pass

    def note_fault(self, operator: object, error: str) -> None:
        """Take note that an operator ran on device 0, because it has raised this on the parts."""

    def note_transform(self) -> None:
        """Take note that an operator ran under a ``torch.func`` transform, or with forward-mode derivatives."""


OUTSIDE = Scope()
