"""What operators on spread tensors need from their surroundings. An exact call has subclasses of these."""

from collections.abc import Callable, Container, Hashable
from typing import Any, TypeVar

from torch import Tensor, nn

from dp_patch._common.arguments import Arguments
from dp_patch._sharded import movement
from dp_patch._sharded.filling import NewTensors
from dp_patch._sharded.partition import Partition, Tensors
from dp_patch._sharded.splitting import Splitter
from dp_patch._transport.link import copy_to

Made = TypeVar("Made")


class Log:
    """Takes note of what operators have done. This one keeps nothing."""

    def add_operator(self, read: int, amount: int, is_half: bool, partition: Partition | None) -> None:
        """Count an operator that has read this many bytes of rows, and has done this amount of multiply-adds.

        Args:
            partition: by which that work was shared out, if it was.
        """

    def add_unshared(self, amount: int, operator: object, operands: Tensors) -> None:
        """Count multiply-adds that device 0 has done alone."""

    def add_gather(self, operator: object, nbytes: int) -> None:
        pass

    def add_fault(self, operator: object, error: str) -> None:
        """Take note that an operator ran on device 0, because it has raised this on the parts."""

    def add_obstacle(self, topic: str, problem: str, remedy: str) -> None:
        """Have the call warn, when it ends, that something has kept its work from being shared out."""

    def tally(self, code: object, function: Callable[..., Any], arguments: Arguments) -> tuple[Any, int]:
        """The function's result, and its multiply-adds. ``code`` is a lasting object that stands for it."""
        return arguments.pass_to(function), 0


class Scope:
    """The surroundings outside any exact call: nothing new is split, and nothing is kept or counted.

    So a random operator draws one device's numbers there. It has to: a repeated pass may bring a plain tensor in place
    of a spread one, and we would not see that draw.

    Attributes:
        splitter: picks the axis along which a plain tensor is split.
        from_weights: the ids of the model's weights, and of the tensors that were computed from those alone.
        moves_host_tensors: a CPU tensor that meets one on a GPU is moved, instead of being an error.
        opaque: the tensor subclasses that run their operators out of our sight, and so get whole tensors.
        new_tensors: the buffers that the call has made, and may be going to fill.
    """

    splitter: Splitter | None = None
    from_weights: Container[int] = frozenset()
    moves_host_tensors = False
    opaque: frozenset[type] = frozenset()
    log = Log()
    new_tensors = NewTensors(None)

    def is_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter)

    def copies(self, tensor: Tensor, partition: Partition, is_cast: bool = False) -> Tensors:
        """A plain tensor on each device up to the partition's last, by rank.

        Args:
            is_cast: it is for an operator that autocast runs in its lower precision.
        """
        return copy_to(tensor, partition.devices[: partition.device_count])

    def cut(self, tensor: Tensor, axis: int, partition: Partition) -> Tensors:
        return movement.cut(tensor, axis, partition)

    def once(self, make: Callable[..., Made], *arguments: Hashable) -> Made:
        """``make(*arguments)``, which the other operators of an exact call may then get too."""
        return make(*arguments)

    def note_repeatable(self, function: Any, arguments: Any, tensors: Tensors, result: Any) -> None:
        """Take note that each device could compute this result from its copies of these plain operands."""

    def spread_if_new(self, tensor: Tensor, axis: int, partition: Partition) -> bool:
        """Turn a plain tensor into a spread one, if the call has made it. False if it stays plain."""
        if tensor not in self.new_tensors:
            return False
        self.note_write([tensor, self.new_tensors.base_of(tensor)])  # which drops our own views of them
        return self.new_tensors.spread(tensor, axis, partition)

    def note_write(self, tensors: Tensors, *, by_unknown_code: bool = False) -> None:
        """Take note that the values of these plain tensors may have changed. Unknown code may also have kept them."""

    def note_watched(self, tensor: Tensor) -> None:
        """Take note that the user may want to see all of this plain tensor's gradient."""

    def note_backward(self) -> None:
        pass

    def note_host_move(self) -> None:
        """Take note that a CPU tensor is moved for an operator."""

    def note_exchange(self) -> None:
        """Count an operator for which the devices wait for each other."""


OUTSIDE = Scope()
