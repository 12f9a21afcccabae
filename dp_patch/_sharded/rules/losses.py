"""Loss functions. Each part gives its unreduced losses, which are then reduced as the whole batch's would be."""

from typing import Any

import torch

from dp_patch._sharded.operation import EVERYWHERE, Axes, Key, Operation
from dp_patch._sharded.plans import Listed, NoRule, OperatorCall, Plan
from dp_patch._sharded.rules.helpers import in_pieces
from dp_patch._sharded.rules.pointwise import pointwise
from dp_patch._sharded.rules.reductions import widened
from dp_patch._sharded.table import Apply, all_but, leading, rule


def _reduced(operation: Operation, unreduced: Apply = pointwise, count: Plan | None = None) -> Plan:
    """Plan the unreduced losses by a rule, and reduce them.

    Args:
        count: gives what the mean divides by, where that is not the number of losses.
    """
    reduction = operation.get("reduction")
    is_legacy = operation.get("size_average") is not None or operation.get("reduce") is not None
    if is_legacy or reduction not in ("none", "sum", "mean"):
        raise NoRule
    operation.set("reduction", "none")
    losses_of = unreduced(operation)

    def plan(call: OperatorCall) -> Any:
        losses = losses_of(call)
        if reduction == "sum":
            return losses.sum().to(losses.dtype)
        mean = losses.mean() if count is None else widened(losses).sum() / count(call)
        return mean.to(losses.dtype)

    return losses_of if reduction == "none" else plan


@rule("F.binary_cross_entropy F.binary_cross_entropy_with_logits")
def _binary(operation: Operation) -> Plan:
    if operation.get(0).shape != operation.get("target").shape:
        raise NoRule
    return _reduced(operation)


@rule(
    "F.mse_loss F.l1_loss F.smooth_l1_loss F.huber_loss F.soft_margin_loss F.poisson_nll_loss F.hinge_embedding_loss "
    "F.margin_ranking_loss F.gaussian_nll_loss"
)
def _elementwise(operation: Operation) -> Plan:
    """With a weight, each divides by something else. Each also has its own way with operands of other shapes."""
    if operation.get("weight") is not None or len({operand.shape for operand in operation.operands}) > 1:
        raise NoRule
    return _reduced(operation)


@rule("F.kl_div")
def _kl_div(operation: Operation) -> Plan:
    if operation.get("reduction") != "batchmean":
        return _reduced(operation)
    rows = operation.get(0).shape[0] if operation.get(0).ndim else 1
    operation.set("reduction", "mean")
    return _reduced(operation, pointwise, lambda call: rows)


@rule("F.cross_entropy F.nll_loss")
@rule("F.linear_cross_entropy", is_costly=True)
def _over_classes(operation: Operation) -> Plan:
    """The second axis of the scores is the classes'. ``linear_cross_entropy`` computes them from its input."""
    shape = operation.get(0).shape
    target, weight, ignored, projection = map(operation.get, ("target", "weight", "ignore_index", "linear_weight"))
    if projection:
        if len(shape) != 2 or projection.ndim != 2:
            raise NoRule
        shape = (shape[0], projection.shape[0])
    has_probabilities = target.shape == shape
    if len(shape) < 2 or not (has_probabilities or target.shape == (shape[0], *shape[2:])):
        raise NoRule
    score_axes = (0, None, *range(1, len(shape) - 1))
    axes: dict[Key, Axes] = {0: score_axes, "target": score_axes if has_probabilities else all_but(target.ndim)}
    axes |= dict.fromkeys(("weight", "linear_weight", "linear_bias"), EVERYWHERE)

    def counted(call: OperatorCall) -> Any:
        classes = call[target].long()  # in a narrower type, the ignored number would wrap around to a class
        counts = classes != (-100 if ignored is None else ignored)
        return counts.sum() if weight is None else (widened(call[weight])[classes * counts] * counts).sum()

    return _reduced(operation, lambda _: operation.share(axes), None if has_probabilities else counted)


@rule("F.multi_margin_loss F.multilabel_margin_loss F.cosine_embedding_loss F.triplet_margin_loss")
def _by_sample(operation: Operation) -> Plan:
    """Each operand but the classes' weights has a row for each sample, and there is a loss for each."""
    first = operation.get(0)
    if first.ndim != 2:
        raise NoRule
    axes: dict[Key, Axes] = {0: (0, None), "weight": EVERYWHERE}
    for name in ("target", "input2", "positive", "negative"):
        if operand := operation.get(name):
            if operand.shape[:1] != first.shape[:1]:
                raise NoRule
            axes[name] = leading(operand.ndim, 1)
    return _reduced(operation, lambda _: operation.share(axes))


@rule("F.triplet_margin_with_distance_loss")
def _triplets(operation: Operation) -> Plan:
    distance = operation.get("distance_function")
    margin = operation.get("margin")
    if distance is None:
        return _by_sample(operation)
    if margin <= 0 or len({operand.ndim for operand in operation.operands}) > 1:
        raise NoRule

    def losses(call: OperatorCall) -> Any:
        """The user's function may look across the batch, so it gets the spread tensors themselves."""
        anchor, positive, negative = call.tensors
        near = distance(anchor, positive)
        far = distance(anchor, negative)
        if operation.get("swap"):
            far = torch.minimum(far, distance(positive, negative))
        return (margin + near - far).clamp_min(0)

    return _reduced(operation, lambda _: losses)


@rule("F.ctc_loss")
def _ctc(operation: Operation) -> Plan:
    if operation.get(0).ndim != 3:
        raise NoRule
    is_mean = operation.get("reduction") == "mean"
    sharing = operation.align({0: (None, 0, None)})
    partition = sharing.partition

    def losses(call: OperatorCall) -> Any:
        targets, input_lengths, target_lengths = (
            torch.as_tensor(call.gathered(call[operation.get(name)]))
            for name in ("targets", "input_lengths", "target_lengths")
        )
        steps, symbols = (own.cpu().flatten().split(partition.sizes) for own in (input_lengths, target_lengths))
        # Targets have a row for each sample, or else follow each other on one axis. They may be on the host.
        sizes = partition.sizes if targets.ndim == 2 else [int(lengths.sum()) for lengths in symbols]
        pieces = targets.split(sizes) if targets.is_cpu else in_pieces(targets, sizes, partition)
        on_parts = operation.with_arguments(
            targets=Listed(pieces), input_lengths=Listed(steps), target_lengths=Listed(symbols)
        )
        result = on_parts.assembled(sharing)(call)
        return result / target_lengths.flatten().clamp(min=1).to(partition.device_0) if is_mean else result

    return _reduced(operation, lambda _: losses)
