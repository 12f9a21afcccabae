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
from dp_patch._sharded.operands import Operand, replace
from dp_patch._sharded.operation import Operation
from dp_patch._sharded.plans import (
    Assemble,
    Call,
    Computed,
    NoRule,
    OwnParts,
    Plan,
    first_operand,
    then,
)
from dp_patch._sharded.rules.along_dim import along
from dp_patch._sharded.rules.pointwise import pointwise
from dp_patch._sharded.table import all_but, leading, rule
from dp_patch._sharded.tensor import from_parts

_PLAIN_DROPOUTS = (F.dropout, torch.dropout, torch.dropout_)


def _draws(operation: Operation, condition: Any = True) -> Operation:
    if operation.kwargs.pop("generator", None) is not None or any(
        isinstance(value, Generator) for value in operation.args
    ):
        raise NoRule
    operation.draws = bool(condition)
    return operation


def _drops(operation: Operation) -> bool:
    return _draws(operation, operation.get("p") and operation.get("training", operation.get("train"))).draws


def _are_packed(parts: Sequence[Tensor]) -> bool:
    """Kernels hand out their numbers in the order of memory, and in another way where that is not aligned."""
    return all(map(Tensor.is_contiguous, parts)) and not any(map(Tensor.storage_offset, parts))


def _on_rows(operation: Operation, axes: Callable[[int], Any]) -> Plan:
    """Draw for the only operand, which may be edited in place."""
    tensor, is_in_place = operation.get(0), operation.target is not None
    sharing = operation.choose([(tensor, axes(tensor.ndim))])
    rows, assemble = operation.rows(tensor, *sharing), Assemble(*sharing)
    operation.set(0, rows)
    on_own_parts = operation.assembled(sharing) if is_in_place and type(rows) is OwnParts else None

    def packed(call: Call) -> Sequence[Tensor]:
        given = rows.values(call)
        if not is_in_place and _are_packed(given):
            return given
        return [row.clone(memory_format=torch.contiguous_format) for row in given]

    def in_layout(results: list[Any], call: Call) -> Any:
        """Give the result the operand's order in memory, as one device does."""
        strides = tensor.layout.strides if tensor.layout else call[tensor].stride()
        if (
            not is_in_place
            and results[0].dtype is tensor.dtype
            and strides != geometry.contiguous_strides(tensor.shape)
        ):
            like = geometry.meta_tensor(tensor.shape, geometry.without_gaps(tensor.shape, strides))
            results = [
                part.new_empty_strided(part.shape, geometry.dense_strides_like(part.shape, like)).copy_(part)
                for part in results
            ]
        return assemble(results, call)

    operation.set(0, Computed(packed))
    operation.target = None
    on_copies = operation.on_parts(sharing.partition, in_layout)

    def in_place(call: Call) -> Any:
        if on_own_parts and _are_packed(call[tensor]._parts.tensors):
            return on_own_parts(call)
        return _overwrite(call, on_copies(call))

    return in_place if is_in_place else on_copies


def _overwrite(call: Call, values: Tensor) -> Any:
    call.has_started = True
    return call.dispatch(Tensor.copy_, call.tensors[0], values)


@rule("dropout alpha_dropout", "input p train", in_place=True, is_random=True)
def _dropout(operation: Operation) -> Plan:
    rate, drops = operation.get("p"), _drops(operation)
    if not drops:
        return pointwise(operation)
    tensor = operation.get(0)
    if operation.function in _PLAIN_DROPOUTS and type(rate) is float and 0 <= rate <= 1:
        axis = operation.choose([(tensor, all_but(tensor.ndim))]).axis
        if tensor.layout and tensor.layout.axis != axis and rate < 1 and tensor.dtype.is_floating_point:
            return _by_mask(operation, rate)
        if not operation.target:
            operation.function, operation.args, operation.kwargs = torch.dropout, [tensor, rate, True], {}  # its kernel
    return _on_rows(operation, all_but)


def _by_mask(operation: Operation, rate: float) -> Plan:
    """For rows that lie along another axis than the draws. The mask has less to move, and no gradient."""
    tensor, multiply = operation.get(0), Tensor.mul_ if operation.target else Tensor.mul
    layout, (axis, partition) = tensor.layout, operation.choose([(tensor, all_but(tensor.ndim))])
    # On a GPU the two are different kernels, which make other masks of the same numbers.
    dropout = torch.dropout_ if operation.target else torch.dropout

    def kept(size: int, device: torch.device) -> Tensor:
        ones = torch.ones(geometry.with_length(layout.shape, axis, size), dtype=layout.dtype, device=device)
        return dropout(ones, rate, True).bool()

    def plan(call: Call) -> Any:
        call.has_started = True
        masks = randomness.draw(partition, map(kept, partition.sizes, partition.places))
        rows = movement.along_other_axis(masks, axis, layout.axis, layout.partition)
        masked = call.dispatch(multiply, call[tensor], from_parts(rows, layout.axis, layout.partition))
        return call.dispatch(Tensor.mul_, masked, 1 / (1 - rate))

    return plan


@rule("F.dropout1d F.dropout2d F.dropout3d F.feature_alpha_dropout", is_random=True)
def _channel_dropout(operation: Operation) -> Plan:
    if _drops(operation):
        return _on_rows(operation, lambda ndim: leading(ndim, 1))
    operation.function(operation.spread().meta_tensor(), *operation.args[1:], **operation.kwargs)  # for its errors
    return first_operand


@rule("F.rrelu", is_random=True)
def _rrelu(operation: Operation) -> Plan:
    return _on_rows(operation, all_but) if _draws(operation, operation.get("training")).draws else pointwise(operation)


def _noise(operation: Operation) -> Plan:
    """Run the operator on device 0, on a blank of the first operand's shape and strides."""
    tensor, layout, arguments = operation.get(0), operation.spread(), (operation.args, operation.kwargs)

    def plan(call: Call) -> Any:
        blank = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=tensor.device)
        args, kwargs = replace(arguments, Operand, lambda it: blank if it is tensor else call.gathered(call[it]))
        return call.function(*args, **kwargs)

    return plan


@rule(
    "rand_like randn_like randint_like",
    "input * low high dtype device layout requires_grad memory_format generator",
    is_random=True,
)
def _like(operation: Operation) -> Plan:
    layout = operation.spread()
    axis, partition = layout.axis, layout.partition

    def spread(noise: Tensor) -> Tensor:
        if noise.requires_grad or noise.device != partition.device_0:
            return noise
        rows = zip(noise.split_with_sizes(partition.sizes, axis), partition.places, strict=True)
        return from_parts([row.to(device, copy=True) for row, device in rows], axis, partition)

    return then(_noise(operation), spread)


@rule(
    "uniform_ normal_ bernoulli_ exponential_ log_normal_ geometric_ cauchy_ random_",
    "input * to mean std p lambd median sigma generator",
    writes=(0,),
)
def _fill(operation: Operation) -> Plan:
    noise = _noise(operation)
    return lambda call: _overwrite(call, noise(call))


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


@rule(
    " ".join(f"F.fractional_max_pool{kind}" for kind in ("2d", "3d", "2d_with_indices", "3d_with_indices")),
    "input * kernel_size output_size output_ratio return_indices _random_samples",
    is_random=True,
)
def _fractional_pool(operation: Operation) -> Plan:
    ndim = operation.get(0).ndim
    if ndim != (4 if "2d" in operation.function.__name__ else 5):
        raise NoRule
    return _draws(operation).share({0: leading(ndim, 1), "_random_samples": (0, None, None)})
