"""Changes of dtype, device and memory format, and tensors that are made to match another."""

from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._sharded.operation import NoRule, Operation
from dp_patch._sharded.rules.pointwise import pointwise
from dp_patch._sharded.table import define, rule
from dp_patch._sharded.tensor import example_of, from_parts, map_operands, meta_like, parts_of, whole_of

_OPTIONS = "dtype device layout requires_grad pin_memory memory_format"

define("float double half bfloat16 long int short char byte bool cfloat cdouble", "input * memory_format", pointwise)


def _stand_in(tensor: Any) -> Any:
    """A plain tensor with the dtype and device of a spread one."""
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device) if parts_of(tensor) else tensor


def _resolved(device: Any) -> torch.device:
    """With its index."""
    device = torch.device(device)
    if device.index is None and device.type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return device  # type: ignore[no-any-return]


def _converted(operation: Operation, device: Any, dtype: Any, memory_format: Any, copy: bool = False) -> Any:
    tensor = operation.get(0)
    parts = operation.spread()
    if device is not None and _resolved(device) != tensor.device:
        return parts.gather(_resolved(device)).to(dtype=dtype, memory_format=memory_format or torch.preserve_format)
    if memory_format in (None, torch.preserve_format):
        return tensor if dtype in (None, tensor.dtype) and not copy else _copied(operation, dtype, None)
    meta_tensor = meta_like(tensor)
    is_same = meta_tensor.to(dtype=dtype, memory_format=memory_format, copy=copy) is meta_tensor
    return tensor if is_same else _copied(operation, dtype, memory_format)


def _copied(operation: Operation, dtype: Any, memory_format: Any) -> Any:
    options = {"dtype": dtype, "copy": True} | ({"memory_format": memory_format} if memory_format else {})
    operation.function, operation.args, operation.kwargs = Tensor.to, [operation.get(0)], options
    return pointwise(operation)


@rule("Tensor.to", f"input * {_OPTIONS} non_blocking copy tensor")
def _to(operation: Operation) -> Any:
    tensor, *args = operation.args
    args, kwargs = list(map(_stand_in, args)), {name: _stand_in(value) for name, value in operation.kwargs.items()}
    if not parts_of(tensor):
        return tensor.to(*args, **kwargs)
    copy = kwargs.pop("copy", False)
    if len(args) > 2 and type(args[-1]) is type(args[-2]) is bool:
        copy = args.pop()
    return _converted(operation, *_torch.parse_to(*args, **kwargs), copy=copy)


@rule("Tensor.type_as", "input other")
def _type_as(operation: Operation) -> Any:
    tensor, other = operation.get(0), operation.get("other")
    if not parts_of(tensor):
        return tensor.type_as(_stand_in(other))
    return _converted(operation, other.device, other.dtype, None)


@rule("Tensor.cuda", "input device non_blocking * memory_format")
def _cuda(operation: Operation) -> Any:
    device = operation.get("device")
    return _converted(operation, "cuda" if device is None else device, None, operation.get("memory_format"))


@rule("Tensor.cpu", "input * memory_format")
def _cpu(operation: Operation) -> Any:
    return _converted(operation, "cpu", None, operation.get("memory_format"))


@rule("Tensor.type", "input dtype non_blocking")
def _type(operation: Operation) -> Any:
    tensor, kind = operation.get(0), operation.get("dtype")
    if kind is None:
        return example_of(tensor).type()
    example = _stand_in(tensor).type(kind)
    return _converted(operation, example.device, example.dtype, None)


@rule("Tensor.contiguous", "input * memory_format")
def _contiguous(operation: Operation) -> Any:
    tensor, memory_format = operation.get(0), operation.get("memory_format", torch.contiguous_format)
    if meta_like(tensor).is_contiguous(memory_format=memory_format):
        return tensor
    parts = operation.spread()
    return from_parts([part.clone(memory_format=memory_format) for part in parts.use()], parts.axis, parts.partition)


@rule("empty_like zeros_like ones_like full_like", f"input fill_value * {_OPTIONS}")
def like(operation: Operation) -> Any:
    device = operation.kwargs.pop("device", None)
    if device is not None and _resolved(device) != operation.spread().partition.device_0:
        raise NoRule
    if operation.kwargs.get("layout") not in (None, torch.strided):
        raise NoRule
    return pointwise(operation)


@rule("new new_empty new_zeros new_ones new_full new_tensor", f"input size fill_value * data {_OPTIONS}")
def _new(operation: Operation) -> Any:
    """The result has nothing to do with the rows, so it is plain."""
    tensor, *args = operation.args
    # `new(other)` shares the memory of `other`.
    return operation.function(_stand_in(tensor), *map(whole_of, args), **map_operands(whole_of, operation.kwargs))
