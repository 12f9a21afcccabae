"""Steps that the rules of several families take."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from dp_patch._sharded.operands import Operand, find, replace
from dp_patch._sharded.operation import EVERYWHERE, Axes, Key, Operation
from dp_patch._sharded.partition import Partition
from dp_patch._sharded.plans import Sharing

# The traits of an operator that is worth splitting for, and that autocast runs in its lower precision.
AUTOCAST_PRODUCT = {"is_costly": True, "autocasts": True}
WEIGHT_AND_BIAS: dict[Key, Axes] = {"weight": EVERYWHERE, "bias": EVERYWHERE}


def align_lists(operation: Operation, axes: Mapping[Key, Axes]) -> Sharing:
    """:meth:`Operation.align` for arguments that may be lists of tensors. An item of another rank goes everywhere."""
    axes_of = {
        operand: its_axes if operand.ndim == len(its_axes) else EVERYWHERE
        for key, its_axes in axes.items()
        for operand in find(operation.get(key), Operand)
    }
    sharing = operation.choose(list(axes_of.items()))
    for key in axes:
        per_part = replace(operation.get(key), Operand, lambda item: operation.distribute(item, axes_of[item], sharing))
        operation.set(key, per_part)
    return sharing


def call_once(operation: Operation, tensor_for: Callable[[Operand], Tensor]) -> Any:
    """Call the operator a single time, with a plain tensor for each operand."""
    args, kwargs = replace((operation.args, operation.kwargs), Operand, tensor_for)
    return operation.function(*args, **kwargs)


def in_pieces(tensor: Tensor, sizes: Sequence[int], partition: Partition, axis: int = 0) -> list[Tensor]:
    """A piece of a plain tensor on each part's device, where the data decides how long the pieces are."""
    return list(map(Tensor.to, tensor.split_with_sizes(sizes, axis), partition.places))
