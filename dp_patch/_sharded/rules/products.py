"""Matrix products and embeddings. These are where a plain tensor is first split."""

import bisect
import functools
import itertools
import math
import string
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._sharded.operation import EVERYWHERE, Axes, Key, Operation
from dp_patch._sharded.plans import SUMMED, Assemble, Listed, NoRule, OnParts, PerPart, Plan
from dp_patch._sharded.rules.along_dim import along
from dp_patch._sharded.rules.helpers import AUTOCAST_PRODUCT, WEIGHT_AND_BIAS
from dp_patch._sharded.table import all_but, broadcast, define, dims_of, leading, ndim_of, rule
from dp_patch._sharded.tensor import whole_of

_VOCABULARY_OVER_WIDTH = 12  # hidden layers widen by 8 at most


@rule("F.linear", "input weight bias", **AUTOCAST_PRODUCT)
def _linear(operation: Operation) -> Plan:
    shape = operation.get(0).shape
    operation.terms = shape[-1]
    if ndim_of(operation.get("bias")) > 1:
        raise NoRule
    axes = leading(len(shape), len(shape) - 1)
    if _makes_time_first_logits(operation):
        axes = (axes[0], None, None)
    return operation.share({0: axes, **WEIGHT_AND_BIAS})


def _makes_time_first_logits(operation: Operation) -> bool:
    """Those are to be split by time, or ``view(-1, V)`` would gather them. The input is far cheaper to move."""
    rows = operation.get(0)
    weight = operation.get("weight")
    splitter = operation.splitter
    if splitter is None or rows.ndim != 3 or weight.ndim != 2 or rows.layout is None or rows.layout.axis != 1:
        return False
    if rows.shape[0] < 2 * len(splitter.devices):  # too few steps to share out evenly
        return False
    return bool(weight.shape[0] >= _VOCABULARY_OVER_WIDTH * weight.shape[1])


@rule("bilinear", "input1 input2 weight bias", is_costly=True)
def _bilinear(operation: Operation) -> Plan:
    operation.terms = math.prod(operation.get("weight").shape[1:])
    return along(operation, -1, matching="input2", whole="weight bias")


@rule("matmul Tensor.__matmul__ linalg.matmul", "input other", **AUTOCAST_PRODUCT)
@rule("mm bmm", "input mat2", **AUTOCAST_PRODUCT)
@rule("mv", "input vec")  # which reads each element once, so sending them would take longer
@rule("addmm baddbmm addmv", "input batch1 batch2 * beta alpha", **AUTOCAST_PRODUCT)
def _product(operation: Operation) -> Plan:
    """Where the factors follow an operand that is added, a part cannot give just a term of their sum."""
    adds = "add" in operation.function.__name__
    first, second = (1, 2) if adds else (0, 1)
    left = operation.get(first)
    right = operation.get(second)
    operation.terms = left.shape[-1]
    # A part of one row would get past torch's checks of these lengths.
    if left.shape[-1] != right.shape[-2 if right.ndim > 1 else 0]:
        raise NoRule
    if operation.function.__name__.endswith("bmm") and left.shape[0] != right.shape[0]:
        raise NoRule
    inner = None if adds else SUMMED
    batch = max(left.ndim, right.ndim, 2) - 2
    ndim = batch + (left.ndim > 1) + (right.ndim > 1)
    axes: dict[Key, Axes] = {
        first: (*broadcast(left.ndim - 2, batch), batch, inner) if left.ndim > 1 else (inner,),
        second: (*broadcast(right.ndim - 2, batch), inner, ndim - 1) if right.ndim > 1 else (inner,),
    }
    if adds:
        axes[0] = broadcast(operation.get(0).ndim, ndim)
    return operation.share(axes, broadcasts=True, optional=operation.terms == 1)


@rule(_torch.GROUPED_PRODUCT, "input mat2 offs bias out_dtype", is_costly=True)
def grouped_product(operation: Operation) -> Plan:
    """Rows that are sorted by expert, each times its expert's matrix. ``offs`` has the end of each expert's rows."""
    rows, experts, ends = map(operation.get, range(3))
    operation.terms = rows.shape[-1]
    if rows.ndim != 2 or experts.ndim != 3 or ends.shape != experts.shape[:1]:
        raise NoRule
    if operation.get("bias") is not None or operation.get("out_dtype") not in (None, rows.dtype):
        raise NoRule
    # The kernel wants each row on a 16-byte boundary. Other widths need gaps, which a part loses when it is sent.
    if any(width * rows.dtype.itemsize % 16 for width in experts.shape[1:]):
        raise NoRule
    sharing = operation.align({0: (0, None), 1: EVERYWHERE, "offs": EVERYWHERE})
    partition = operation.partition = sharing.partition

    def product(part: Tensor, matrices: Tensor, all_ends: Tensor, start: int, bounds: list[int]) -> Any:
        """A part takes only the experts from its first row's to its last row's.

        The others would be empty groups, for which some GPUs' kernels hang, or leave rubbish in the gradient.
        """
        first = bisect.bisect_right(bounds, start)
        last = bisect.bisect_left(bounds, min(start + len(part), bounds[-1]))
        matrices = matrices[first : last + 1]
        if not len(matrices):  # its rows lie past the last group. These zeros have a history, like the other parts.
            return (part[:, :0] @ matrices.sum(0)[:0]).to(part.dtype)
        part_ends = (all_ends[first : last + 1] - start).clamp_(max=len(part))
        return operation.function(part.contiguous(), matrices, part_ends)

    bounds = PerPart(lambda call: [call.gathered(call[ends]).tolist()] * len(partition.sizes))  # takes a sync
    args = [*map(operation.get, range(3)), Listed(partition.starts), bounds]
    return OnParts(product, partition, args, {}, Assemble(*sharing))


def _contraction(operation: Operation, left_dims: Any, right_dims: Any) -> Plan:
    """These axes are summed in pairs. The result has the other axes of the first operand, then those of the second."""
    axes: dict[Key, Axes] = {}
    free = itertools.count()
    for key, dims in enumerate((left_dims, right_dims)):
        shape = operation.get(key).shape
        summed = dims_of(dims, len(shape))
        inner = SUMMED if len(summed) == 1 else None  # two summed axes could not be told apart
        axes[key] = [inner if axis in summed else next(free) for axis in range(len(shape))]
    operation.terms = math.prod(shape[dim] for dim in summed)
    return operation.share(axes, optional=operation.terms == 1)


@rule("tensordot", is_costly=True)
def _tensordot(operation: Operation) -> Plan:
    dims = operation.get("dims", 2)
    if type(dims) is int and dims >= 0:
        dims = list(range(-dims, 0)), list(range(dims))
    if not isinstance(dims, list | tuple):
        raise NoRule
    return _contraction(operation, *dims)


define("inner", "input other", lambda operation: _contraction(operation, -1, -1), is_costly=True)
define("outer ger", "input vec2", lambda operation: _contraction(operation, (), ()))


@rule("linalg.multi_dot", "tensors", is_costly=True)
def _multi_dot(operation: Operation) -> Plan:
    """From the left, which keeps the rows of the first matrix apart."""
    if len(operation.operands) < 2 or any(operand.ndim != 2 for operand in operation.operands):
        raise NoRule
    return lambda call: functools.reduce(functools.partial(call.dispatch, torch.mm), call.tensors)


def _einsum_axes(equation: str, ranks: Sequence[int]) -> list[Axes]:
    """The axes of each operand. Those that an ellipsis stands for are named by digits."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    unnamed = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    spare = string.digits[: max(unnamed)]
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, unnamed, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(name for name in inputs if name.isalpha() and inputs.count(name) == 1))
    output = output.replace("...", spare)
    if any(len(set(term)) != rank or len(term) != rank for term, rank in zip(terms, ranks, strict=True)):
        raise NoRule
    # Two summed axes could not be told apart.
    summed = set("".join(terms)) - set(output)
    inner = SUMMED if len(summed) == 1 else None
    return [[output.index(name) if name in output else inner for name in term] for term in terms]


@rule("einsum", "equation", **AUTOCAST_PRODUCT)
def _einsum(operation: Operation) -> Plan:
    equation, *operands = operation.args
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = list(operands[0])
    if len(operands) == 1:
        # It may be no more than a permutation, which gives a view.
        return lambda call: call.function(equation, whole_of(call[operands[0]]))
    axes = _einsum_axes(equation, [operand.ndim for operand in operands])
    operation.terms = max(
        math.prod(length for length, axis in zip(operand.shape, its_axes, strict=True) if axis in (None, SUMMED))
        for operand, its_axes in zip(operands, axes, strict=True)
    )
    operation.args = [equation, *operands]
    return operation.share(dict(enumerate(axes, 1)), broadcasts=True, optional=operation.terms == 1)


@rule("cdist", "x1 x2 p compute_mode", is_costly=True)
def _cdist(operation: Operation) -> Plan:
    operation.terms = operation.get(0).shape[-1]
    ranks = [operation.get(key).ndim - 2 for key in (0, 1)]
    batch = max(ranks)
    axes: dict[Key, Axes] = {key: (*broadcast(rank, batch), batch + key, None) for key, rank in enumerate(ranks)}
    return operation.share(axes, broadcasts=True)


def _distance(operation: Operation, default_dim: int = -1) -> Plan:
    ranks = [operation.get(key).ndim for key in (0, 1)]
    ndim = max(ranks)
    (dim,) = dims_of(operation.get("dim", default_dim), ndim)
    loses_axis = not operation.get("keepdim")
    axes = [None if axis == dim else axis - (axis > dim and loses_axis) for axis in range(ndim)]
    return operation.share({key: axes[ndim - rank :] for key, rank in enumerate(ranks)}, broadcasts=True)


define("pairwise_distance", "x1 x2 p eps keepdim", _distance)
define("linalg.vecdot", "x y * dim", _distance)
define("cosine_similarity", "x1 x2 dim eps", functools.partial(_distance, default_dim=1))


@rule("F.embedding F.embedding_bag", is_costly=True, writes=("weight",), writes_if="max_norm")
def _embedding(operation: Operation) -> Plan:
    """Bags that are given by their offsets are looked up on device 0, and the next product spreads them."""
    words = operation.get(0)
    # One option edits the weight, and the other counts each word over the whole batch.
    if operation.get("max_norm") is not None or operation.get("scale_grad_by_freq"):
        raise NoRule
    if operation.function.__name__ == "embedding":
        return operation.share({0: all_but(words.ndim), "weight": EVERYWHERE}, optional=True)
    if operation.get("offsets") is not None or words.dtype.is_floating_point:  # torch would swap words and weight
        raise NoRule
    return operation.share({0: (0, None), "per_sample_weights": (0, None), "weight": EVERYWHERE})


@rule("F.one_hot", "input num_classes")
def _one_hot(operation: Operation) -> Plan:
    indices = operation.get(0)
    if operation.get("num_classes", -1) == -1:
        return lambda call: call.dispatch(call.function, call[indices], int(call[indices].max()) + 1)
    return operation.share({0: all_but(indices.ndim)})
