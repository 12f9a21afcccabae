"""Changes of dtype, device and memory format, and tensors that are made to match another."""

from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._sharded.operands import Operand
from dp_patch._sharded.operation import Operation
from dp_patch._sharded.plans import (
    Assemble,
    NoRule,
    OnParts,
    OperatorCall,
    OwnParts,
    Plan,
    first_operand,
    row_axes_of,
    row_by_row,
)
from dp_patch._sharded.rules.helpers import call_once
from dp_patch._sharded.rules.pointwise import pointwise
from dp_patch._sharded.table import define, no_rule, rule
from dp_patch._sharded.tensor import example_of, whole_of

_OPTIONS = "dtype device layout requires_grad pin_memory memory_format"

define("float double half bfloat16 long int short char byte bool cfloat cdouble", "input * memory_format", pointwise)


def _resolved(device: Any) -> torch.device:
    """The device with its index, which may be whichever is current."""
    device = torch.device(device)
    if device.index is None and device.type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return device  # type: ignore[no-any-return]


def _converted(operation: Operation, device: Any, dtype: Any, memory_format: Any, copy: bool = False) -> Plan:
    tensor = operation.get(0)
    memory_format = memory_format or torch.preserve_format
    if tensor.layout is None:  # only what it is to match is spread
        options = {"device": device, "dtype": dtype, "copy": copy, "memory_format": memory_format}
        return lambda call: call.dispatch(Tensor.to, call[tensor], **options)
    blank = tensor.layout.meta_tensor()
    stay: Plan = first_operand
    if blank.to(dtype=dtype, memory_format=memory_format, copy=copy) is not blank:
        operation.function = Tensor.to
        operation.args = [tensor]
        operation.kwargs = {"dtype": dtype, "copy": True}
        if memory_format != torch.preserve_format:
            operation.kwargs["memory_format"] = memory_format
        stay = pointwise(operation)
    if device is None or device == tensor.device:
        return stay

    def stay_or_leave(call: OperatorCall) -> Any:
        if (destination := _resolved(device)) == tensor.device:
            return stay(call)
        return call[tensor]._parts.gather(destination).to(dtype=dtype, memory_format=memory_format)

    return row_by_row(stay_or_leave, (tensor.layout.axis,))


@rule("Tensor.to Tensor.type_as", f"input * {_OPTIONS} non_blocking copy tensor")
def _to(operation: Operation) -> Plan:
    args = operation.args[1:]
    kwargs = dict(operation.kwargs)
    copy = kwargs.pop("copy", False)
    if len(args) > 2 and type(args[-1]) is type(args[-2]) is bool:
        copy = args.pop()
    other = args.pop(0) if args and type(args[0]) is Operand else kwargs.pop("tensor", None)
    if other:
        args = [other.device, other.dtype, *args]
    return _converted(operation, *_torch.parse_to(*args, **kwargs), copy=copy)


@rule("Tensor.cuda", "input device non_blocking * memory_format")
def _cuda(operation: Operation) -> Plan:
    device = operation.get("device")
    return _converted(operation, "cuda" if device is None else device, None, operation.get("memory_format"))


@rule("Tensor.cpu", "input * memory_format")
def _cpu(operation: Operation) -> Plan:
    return _converted(operation, "cpu", None, operation.get("memory_format"))


@rule("Tensor.type", "input dtype non_blocking")
def _type(operation: Operation) -> Plan:
    tensor = operation.get(0)
    kind = operation.get("dtype")
    if kind is None:
        return row_by_row(lambda call: example_of(call[tensor]).type(), ())
    example = _empty_like(tensor).type(kind)
    return _converted(operation, example.device, example.dtype, None)


def _empty_like(operand: Operand) -> Tensor:
    """A plain tensor with its dtype and device."""
    return torch.empty(0, dtype=operand.dtype, device=operand.device)


@rule("Tensor.contiguous", "input * memory_format")
def _contiguous(operation: Operation) -> Plan:
    layout = operation.spread()
    memory_format = operation.get("memory_format", torch.contiguous_format)
    if layout.meta_tensor().is_contiguous(memory_format=memory_format):
        return first_operand
    finish = Assemble(layout.axis, layout.partition)
    return OnParts(Tensor.clone, layout.partition, [OwnParts(0)], {"memory_format": memory_format}, finish)


@rule("empty_like zeros_like ones_like full_like", f"input fill_value * {_OPTIONS}", is_blank=True)
def _like(operation: Operation) -> Plan:
    device = operation.kwargs.pop("device", None)
    device_0 = operation.spread().partition.device_0
    if operation.kwargs.get("layout") not in (None, torch.strided):
        raise NoRule
    plan = pointwise(operation)

    def if_on_device_0(call: OperatorCall) -> Any:
        if _resolved(device) != device_0:
            raise NoRule
        return plan(call)

    return plan if device is None else row_by_row(if_on_device_0, row_axes_of(plan))


@rule("new new_empty new_zeros new_ones new_full new_tensor", f"input size fill_value * data {_OPTIONS}", is_blank=True)
def _new(operation: Operation) -> Plan:
    """The result has nothing to do with the rows, so it is plain. ``new(other)`` shares that operand's memory."""
    pattern = operation.get(0) if operation.get(0).layout else None
    return lambda call: call_once(operation, lambda own: _empty_like(own) if own is pattern else whole_of(call[own]))


define("torch.empty torch.zeros torch.ones torch.full", f"size fill_value * {_OPTIONS}", no_rule, is_blank=True)
define("torch.rand torch.randn", f"size * {_OPTIONS}", no_rule, is_blank=True)
