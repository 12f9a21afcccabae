"""Matrix products and embeddings. These are where a plain tensor is first split."""

import math
import string
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dp_patch._sharded.operation import EVERYWHERE, SUMMED, Axes, Key, NoRule, Operation, PerPart
from dp_patch._sharded.table import all_but, broadcast, dims_of, leading, ndim_of, rule
from dp_patch._sharded.tensor import whole_of


@rule("F.linear", "input weight bias", is_costly=True)
def _linear(operation: Operation) -> Any:
    shape = operation.get(0).shape
    operation.terms = shape[-1]
    if ndim_of(operation.get("bias")) > 1:
        raise NoRule
    return operation.share({0: leading(len(shape), len(shape) - 1), "weight": EVERYWHERE, "bias": EVERYWHERE})


@rule("bilinear", "input1 input2 weight bias", is_costly=True)
def _bilinear(operation: Operation) -> Any:
    ndim = operation.get(0).ndim
    operation.terms = math.prod(operation.get("weight").shape[1:])
    axes = leading(ndim, ndim - 1)
    if operation.get("input2").ndim != ndim:
        raise NoRule
    return operation.share({0: axes, "input2": axes, "weight": EVERYWHERE, "bias": EVERYWHERE})


def _product_axes(left: int, right: int, inner: int | None) -> tuple[Axes, Axes, int]:
    """For operands with this many axes: the axes of each, and how many the result has."""
    batch = max(left, right, 2) - 2
    ndim = batch + (left > 1) + (right > 1)
    return (
        (*broadcast(left - 2, batch), batch, inner) if left > 1 else (inner,),
        (*broadcast(right - 2, batch), inner, ndim - 1) if right > 1 else (inner,),
        ndim,
    )


def _product(operation: Operation, left: Key, right: Key, added: Key | None = None) -> Any:
    first, second = operation.get(left), operation.get(right)
    operation.terms = first.shape[-1]
    if first.shape[-1] != second.shape[-2 if second.ndim > 1 else 0]:
        raise NoRule
    left_axes, right_axes, ndim = _product_axes(first.ndim, second.ndim, SUMMED if added is None else None)
    axes = {left: left_axes, right: right_axes}
    if added is not None:
        axes[added] = broadcast(operation.get(added).ndim, ndim)
    elif operation.function.__name__ == "bmm" and len(first) != len(second):
        raise NoRule
    sharing = operation.align(axes, broadcasts=True, optional=operation.terms == 1)
    return operation.assemble(operation.each(sharing.partition), sharing)


@rule("matmul Tensor.__matmul__", "input other", is_costly=True)
def _matmul(operation: Operation) -> Any:
    return _product(operation, 0, 1)


@rule("mm bmm mv", "input mat2", is_costly=True)
def _mm(operation: Operation) -> Any:
    return _product(operation, 0, 1)


@rule("addmm baddbmm addmv", "input batch1 batch2 * beta alpha", is_costly=True)
def _added_product(operation: Operation) -> Any:
    first, second = operation.get(1), operation.get(2)
    if first.ndim == 3 and len(first) != len(second):
        raise NoRule
    return _product(operation, 1, 2, added=0)


def _einsum_axes(equation: str, ranks: Sequence[int]) -> list[Axes]:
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


@rule("einsum", "equation", is_costly=True)
def _einsum(operation: Operation) -> Any:
    equation, *operands = operation.args
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = list(operands[0])
    if len(operands) == 1:
        # It may be no more than a permutation, which gives a view.
        return operation.function(equation, *map(whole_of, operands))
    axes = _einsum_axes(equation, [operand.ndim for operand in operands])
    operation.terms = max(
        math.prod(length for length, axis in zip(operand.shape, own, strict=True) if axis in (None, SUMMED))
        for operand, own in zip(operands, axes, strict=True)
    )
    operation.args = [equation, *operands]
    sharing = operation.align(dict(enumerate(axes, 1)), broadcasts=True, optional=operation.terms == 1)
    return operation.assemble(operation.each(sharing.partition), sharing)


@rule("outer", "input vec2")
def _outer(operation: Operation) -> Any:
    if operation.get(0).ndim != 1 or operation.get(1).ndim != 1:
        raise NoRule
    return operation.share({0: (0,), 1: (1,)})


@rule("cdist", "x1 x2 p compute_mode", is_costly=True)
def _cdist(operation: Operation) -> Any:
    first, second = operation.get(0), operation.get(1)
    operation.terms, batch = first.shape[-1], max(first.ndim, second.ndim) - 2
    axes: dict[Any, Any] = {
        0: (*broadcast(first.ndim - 2, batch), batch, None),
        1: (*broadcast(second.ndim - 2, batch), batch + 1, None),
    }
    return operation.share(axes, broadcasts=True)


def _distance(operation: Operation, dim: Any, keeps_dim: bool) -> Any:
    ranks = [operation.get(key).ndim for key in (0, 1)]
    ndim = max(ranks)
    (dim,) = dims_of(dim, ndim)
    axes = [None if axis == dim else axis - (axis > dim and not keeps_dim) for axis in range(ndim)]
    return operation.share({key: axes[ndim - rank :] for key, rank in enumerate(ranks)}, broadcasts=True)


@rule("cosine_similarity", "x1 x2 dim eps")
def _cosine_similarity(operation: Operation) -> Any:
    return _distance(operation, operation.get("dim", 1), keeps_dim=False)


@rule("pairwise_distance", "x1 x2 p eps keepdim")
def _pairwise_distance(operation: Operation) -> Any:
    return _distance(operation, -1, keeps_dim=operation.get("keepdim", False))


def _refuse_batch_wide_options(operation: Operation) -> None:
    """One edits the weight, and the other counts each word over the whole batch."""
    if operation.get("max_norm") is not None or operation.get("scale_grad_by_freq"):
        raise NoRule


@rule("F.embedding", is_costly=True, writes=("weight",), writes_if="max_norm")
def _embedding(operation: Operation) -> Any:
    _refuse_batch_wide_options(operation)
    sharing = operation.align({0: all_but(operation.get(0).ndim), "weight": EVERYWHERE}, optional=True)
    return operation.assemble(operation.each(sharing.partition), sharing)


@rule("F.embedding_bag", is_costly=True, writes=("weight",), writes_if="max_norm")
def _embedding_bag(operation: Operation) -> Any:
    _refuse_batch_wide_options(operation)
    words, offsets = operation.get(0), operation.get("offsets")
    if offsets is None:
        if words.ndim != 2:
            raise NoRule
        return operation.share({0: (0, None), "per_sample_weights": (0, None), "weight": EVERYWHERE})
    bounds = offsets.tolist()
    if operation.get("include_last_offset"):
        offsets = offsets[:-1]
    else:
        bounds.append(len(words))
    if words.ndim != 1 or bounds[0] != 0 or bounds[-1] != len(words):
        raise NoRule
    sharing = operation.choose([(offsets, (0,))])
    partition = sharing.partition
    spans = [
        (bounds[start], bounds[start + size]) for start, size in zip(partition.starts, partition.sizes, strict=True)
    ]
    for key in ("input", "per_sample_weights"):
        if isinstance(flat := operation.get(key), Tensor):
            flat = operation.gathered(flat)
            operation.set(
                key, PerPart(flat[a:b].to(device) for (a, b), device in zip(spans, partition.places, strict=True))
            )
    operation.set(
        "offsets", PerPart(own - a for own, (a, _) in zip(operation.rows(offsets, 0, partition), spans, strict=True))
    )
    operation.set("include_last_offset", False)
    operation.set("weight", operation.copies(operation.get("weight"), partition))
    return operation.assemble(operation.each(partition), sharing)


@rule("F.one_hot", "input num_classes")
def _one_hot(operation: Operation) -> Any:
    indices = operation.get(0)
    if operation.get("num_classes", -1) == -1:
        operation.set("num_classes", int(indices.max()) + 1)
    return operation.share({0: all_but(indices.ndim)})
