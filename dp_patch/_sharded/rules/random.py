"""Operators that draw random numbers.

A pass that is repeated must get the same draws, though a hook or the grad mode may have made a tensor whole that was
spread the first time. So the numbers never depend on how an operand lies:

- Noise that only has an operand's shape is drawn on device 0, as ``torch.randn`` is.
- Every other operator is shared out by its operands' shapes, which are moved there if need be. Dropout moves its mask.
- One that is given a generator draws one device's numbers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from dp_patch._sharded import geometry, movement, randomness
from dp_patch._sharded.operands import find
from dp_patch._sharded.operation import Operation
from dp_patch._sharded.plans import Assemble, NoRule, OperatorCall, PerPart, Plan, Sharing, first_operand
from dp_patch._sharded.rules.along_dim import along
from dp_patch._sharded.rules.helpers import call_once
from dp_patch._sharded.rules.pointwise import pointwise
from dp_patch._sharded.table import all_but, leading, rule
from dp_patch._sharded.tensor import from_parts, spread_copy

_PLAIN_DROPOUTS = (F.dropout, torch.dropout, torch.dropout_)


def _draws(operation: Operation, condition: Any = True) -> Operation:
    """Note whether it draws. With a generator of its own, it gets whole tensors."""
    generator = operation.kwargs.pop("generator", None)
    if generator is not None or find(operation.args, Generator):
        raise NoRule
    operation.draws = bool(condition)
    return operation


def _drops(operation: Operation) -> bool:
    return _draws(operation, operation.get("p") and operation.get("training", operation.get("train"))).draws


def _on_rows(operation: Operation, axes: Callable[[int], Any]) -> Plan:
    """Draw for the only operand. An in-place operator works on a copy, which is then written back."""
    tensor = operation.get(0)
    is_in_place = operation.target is not None
    sharing = operation.choose([(tensor, axes(tensor.ndim))])
    rows = operation.rows(tensor, *sharing)
    assemble = Assemble(*sharing)

    def packed(call: OperatorCall) -> Sequence[Tensor]:
        """Kernels hand out their numbers in the order of memory, and in another way where that is not aligned."""
        given = rows.values(call)
        if is_in_place or not all(map(Tensor.is_contiguous, given)) or any(map(Tensor.storage_offset, given)):
            return [row.clone(memory_format=torch.contiguous_format) for row in given]
        return given

    def in_layout(results: list[Any], call: OperatorCall) -> Any:
        """Give the result the operand's order in memory, as one device does."""
        if is_in_place:
            return _overwrite(call, assemble(results, call))
        strides = tensor.layout.strides if tensor.layout else call[tensor].stride()
        if results[0].dtype is tensor.dtype and strides != geometry.contiguous_strides(tensor.shape):
            like = geometry.meta_tensor(tensor.shape, geometry.without_gaps(tensor.shape, strides))
            results = [
                part.new_empty_strided(part.shape, geometry.dense_strides_like(part.shape, like)).copy_(part)
                for part in results
            ]
        return assemble(results, call)

    operation.set(0, PerPart(packed))
    operation.target = None
    return operation.on_parts(sharing.partition, in_layout)


def _overwrite(call: OperatorCall, values: Tensor) -> Any:
    call.has_started = True
    return call.dispatch(Tensor.copy_, call.tensors[0], values)


@rule("dropout alpha_dropout", "input p train", in_place=True, is_random=True)
def _dropout(operation: Operation) -> Plan:
    if not _drops(operation):
        return pointwise(operation)
    tensor = operation.get(0)
    rate = operation.get("p")
    if operation.function in _PLAIN_DROPOUTS and type(rate) is float and 0 <= rate < 1:
        draws = operation.choose([(tensor, all_but(tensor.ndim))])
        if tensor.layout and tensor.layout.axis != draws.axis and tensor.dtype.is_floating_point:
            return _by_mask(operation, rate, draws)
        if not operation.target:  # straight to the kernel by which `_by_mask` draws
            operation.function = torch.dropout
            operation.args = [tensor, rate, True]
            operation.kwargs = {}
    return _on_rows(operation, all_but)


def _by_mask(operation: Operation, rate: float, draws: Sharing) -> Plan:
    """For rows that lie along another axis than the draws. The mask has less to move, and no gradient."""
    layout = operation.spread()
    axis, partition = draws
    multiply = Tensor.mul_ if operation.target else Tensor.mul
    # On a GPU the two are different kernels, which make other masks of the same numbers.
    dropout = torch.dropout_ if operation.target else torch.dropout

    def kept(size: int, device: torch.device) -> Tensor:
        ones = torch.ones(geometry.with_length(layout.shape, axis, size), dtype=layout.dtype, device=device)
        return dropout(ones, rate, True).bool()

    def plan(call: OperatorCall) -> Any:
        call.has_started = True
        masks = randomness.draw(partition, map(kept, partition.sizes, partition.places))
        rows = movement.along_other_axis(masks, axis, layout.axis, layout.partition)
        masked = call.dispatch(multiply, call.tensors[0], from_parts(rows, layout.axis, layout.partition))
        return call.dispatch(Tensor.mul_, masked, 1 / (1 - rate))

    return plan


@rule("F.dropout1d F.dropout2d F.dropout3d F.feature_alpha_dropout", is_random=True)
def _channel_dropout(operation: Operation) -> Plan:
    if _drops(operation):
        return _on_rows(operation, lambda ndim: leading(ndim, 1))
    operation.function(operation.spread().meta_tensor(), *operation.args[1:], **operation.kwargs)  # for its errors
    return first_operand


def _noise(operation: Operation, call: OperatorCall) -> Any:
    """Run the operator on device 0, on a blank of the first operand's shape and strides."""
    tensor = operation.get(0)
    blank = torch.empty_strided(tensor.shape, tensor.layout.strides, dtype=tensor.dtype, device=tensor.device)
    return call_once(operation, lambda operand: blank if operand is tensor else call.gathered(call[operand]))


@rule(
    "rand_like randn_like randint_like",
    "input * low high dtype device layout requires_grad memory_format generator",
    is_random=True,
)
def _like(operation: Operation) -> Plan:
    layout = operation.spread()

    def plan(call: OperatorCall) -> Any:
        noise = _noise(operation, call)
        if noise.requires_grad or noise.device != layout.partition.device_0:
            return noise
        return spread_copy(noise, layout.axis, layout.partition)

    return plan


@rule(
    "uniform_ normal_ bernoulli_ exponential_ log_normal_ geometric_ cauchy_ random_",
    "input * to mean std p lambd median sigma generator",
    writes=(0,),
)
def _fill(operation: Operation) -> Plan:
    operation.spread()
    return lambda call: _overwrite(call, _noise(operation, call))


@rule("bernoulli poisson torch.normal binomial _standard_gamma", "input * p mean std generator", is_random=True)
def _elementwise(operation: Operation) -> Plan:
    return pointwise(_draws(operation))


@rule("multinomial", "input num_samples replacement * generator", is_random=True)
@rule("_sample_dirichlet", "input * generator", is_random=True)
def _each_row(operation: Operation) -> Plan:
    return _on_rows(_draws(operation), lambda ndim: all_but(ndim, -1))


@rule("F.gumbel_softmax", is_random=True)
def _gumbel_softmax(operation: Operation) -> Plan:
    return along(_draws(operation))
