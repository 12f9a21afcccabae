"""Loss functions. Each part gives its unreduced losses, which are then reduced as the whole batch's would be."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from dp_patch._sharded.operands import Operand, replace
from dp_patch._sharded.operation import EVERYWHERE, Axes, Key, Operation
from dp_patch._sharded.plans import (
    Call,
    Listed,
    NoRule,
    Plan,
)
from dp_patch._sharded.rules.pointwise import pointwise
from dp_patch._sharded.rules.reductions import widened
from dp_patch._sharded.table import all_but, leading, rule


def _reduced(operation: Operation, unreduced: Callable[[], Plan], count: Plan | None = None) -> Plan:
    """``count`` gives what the mean divides by, where that is not the number of losses."""
    reduction = operation.get("reduction")
    if operation.get("size_average") is not None or operation.get("reduce") is not None:
        raise NoRule
    if reduction not in ("none", "sum", "mean"):
        raise NoRule
    operation.set("reduction", "none")
    losses_of = unreduced()

    def plan(call: Call) -> Any:
        losses = losses_of(call)
        if reduction == "sum":
            return losses.sum().to(losses.dtype)
        return (losses.mean() if count is None else widened(losses).sum() / count(call)).to(losses.dtype)

    return losses_of if reduction == "none" else plan


@rule("F.binary_cross_entropy F.binary_cross_entropy_with_logits")
def _same_shapes(operation: Operation) -> Plan:
    if operation.get(0).shape != operation.get("target").shape:
        raise NoRule
    return _reduced(operation, lambda: pointwise(operation))


@rule("F.mse_loss F.l1_loss F.smooth_l1_loss F.huber_loss F.soft_margin_loss F.poisson_nll_loss F.hinge_embedding_loss")
def _elementwise(operation: Operation) -> Plan:
    if operation.get("weight") is not None:  # each divides by something else then
        raise NoRule
    return _same_shapes(operation)


@rule("F.margin_ranking_loss")
def _margin_ranking(operation: Operation) -> Plan:
    return _reduced(operation, lambda: pointwise(operation))


@rule("F.gaussian_nll_loss")
def _gaussian(operation: Operation) -> Plan:
    mean, variance = operation.get(0), operation.get("var")
    if type(variance) is Operand and variance.shape != mean.shape:
        if variance.shape == mean.shape[:-1]:
            args, kwargs = operation.args, operation.kwargs
            return lambda call: _with_last_axis(call, variance, args, kwargs)
        elif variance.shape != (*mean.shape[:-1], 1):
            raise NoRule
    return _same_shapes(operation)


def _with_last_axis(call: Call, column: Operand, args: Any, kwargs: Any) -> Any:
    args, kwargs = replace((args, kwargs), Operand, lambda it: call[it][..., None] if it is column else call[it])
    return call.dispatch(call.function, *args, **kwargs)


@rule("F.kl_div")
def _kl_div(operation: Operation) -> Plan:
    if operation.get("reduction") != "batchmean":
        return _margin_ranking(operation)
    rows = operation.get(0).shape[0] if operation.get(0).ndim else 1
    operation.set("reduction", "mean")
    return _reduced(operation, lambda: pointwise(operation), lambda call: rows)


def _over_classes(operation: Operation, shape: Sequence[int], axes: dict[Key, Axes]) -> Plan:
    """For scores of this shape, whose second axis is the classes'."""
    target, weight, ignored = map(operation.get, ("target", "weight", "ignore_index"))
    has_probabilities = target.shape == shape
    if len(shape) < 2 or not (has_probabilities or target.shape == (shape[0], *shape[2:])):
        raise NoRule
    axes |= {"target": _class_axes(len(shape)) if has_probabilities else all_but(target.ndim), "weight": EVERYWHERE}

    def counted(call: Call) -> Any:
        classes = call[target].long()  # in a narrower type, the ignored number would wrap around to a class
        counts = classes != (-100 if ignored is None else ignored)
        return counts.sum() if weight is None else (widened(call[weight])[classes * counts] * counts).sum()

    return _reduced(operation, lambda: operation.share(axes), None if has_probabilities else counted)


def _class_axes(ndim: int) -> Axes:
    return (0, None, *range(1, ndim - 1))


@rule("F.cross_entropy F.nll_loss")
def _classes(operation: Operation) -> Plan:
    shape = operation.get(0).shape
    return _over_classes(operation, shape, {0: _class_axes(len(shape))})


@rule("F.linear_cross_entropy", is_costly=True)
def _linear_classes(operation: Operation) -> Plan:
    rows, weight = operation.get(0), operation.get("linear_weight")
    if rows.ndim != 2 or weight.ndim != 2:
        raise NoRule
    shape = (rows.shape[0], weight.shape[0])
    return _over_classes(operation, shape, {0: (0, None), "linear_weight": EVERYWHERE, "linear_bias": EVERYWHERE})


def _by_sample(operation: Operation, *names: str) -> Plan:
    """For operands that have a row for each sample, and whose losses are numbered by those rows."""
    first = operation.get(0)
    if first.ndim != 2 or any(operation.get(name).shape[:1] != first.shape[:1] for name in names):
        raise NoRule
    axes: dict[Key, Axes] = {name: leading(operation.get(name).ndim, 1) for name in names}
    return _reduced(operation, lambda: operation.share({0: (0, None), **axes, "weight": EVERYWHERE}))


@rule("F.multi_margin_loss F.multilabel_margin_loss")
def _margins(operation: Operation) -> Plan:
    return _by_sample(operation, "target")


@rule("F.multilabel_soft_margin_loss")
def _soft_margins(operation: Operation) -> Plan:
    weight = operation.get("weight")
    if operation.get(0).shape != operation.get("target").shape or (weight is not None and weight.ndim > 1):
        raise NoRule
    return _by_sample(operation, "target")


@rule("F.cosine_embedding_loss")
def _cosine_embedding(operation: Operation) -> Plan:
    return _by_sample(operation, "input2", "target")


@rule("F.triplet_margin_loss F.triplet_margin_with_distance_loss")
def _triplets(operation: Operation) -> Plan:
    anchor, positive, negative = map(operation.get, ("anchor", "positive", "negative"))
    distance = operation.get("distance_function")
    if distance is None:
        if not anchor.shape == positive.shape == negative.shape:
            raise NoRule
        axes = dict.fromkeys(("anchor", "positive", "negative"), leading(anchor.ndim, anchor.ndim - 1))
        return _reduced(operation, lambda: operation.share(axes))  # type: ignore[arg-type]
    if operation.get("margin") <= 0 or not anchor.ndim == positive.ndim == negative.ndim:
        raise NoRule

    def losses(call: Call) -> Any:
        """The user's function may look across the batch, so it gets the spread tensors themselves."""
        near, far = distance(*call[anchor, positive]), distance(*call[anchor, negative])
        far = torch.minimum(far, distance(*call[positive, negative])) if operation.get("swap") else far
        return (operation.get("margin") + near - far).clamp_min(0)

    return _reduced(operation, lambda: losses)


@rule("F.ctc_loss")
def _ctc(operation: Operation) -> Plan:
    scores, is_mean = operation.get(0), operation.get("reduction") == "mean"
    if scores.ndim != 3:
        raise NoRule
    sharing = operation.choose([(scores, (None, 0, None))])
    partition = sharing.partition
    operation.set(0, operation.rows(scores, 1, partition))

    def losses(call: Call) -> Any:
        targets = call.gathered(call[operation.get("targets")])
        lengths = {
            name: torch.as_tensor(call.gathered(call[operation.get(name)]))
            for name in ("input_lengths", "target_lengths")
        }
        if any(column.shape != (partition.total,) for column in lengths.values()):
            raise NoRule
        arguments = {name: Listed(column.cpu().split_with_sizes(partition.sizes)) for name, column in lengths.items()}
        sizes = (
            partition.sizes if targets.ndim == 2 else [int(part.sum()) for part in arguments["target_lengths"].items]
        )
        pieces = zip(targets.split_with_sizes(sizes), partition.places, strict=True)
        arguments["targets"] = Listed([piece if piece.is_cpu else piece.to(device) for piece, device in pieces])
        result = operation.with_arguments(**arguments).assembled(sharing)(call)
        return result / lengths["target_lengths"].clamp(min=1).to(partition.device_0) if is_mean else result

    return _reduced(operation, lambda: losses)
