"""Operators whose result shares memory with their operand. Each part is viewed in the same way."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dp_patch._sharded import geometry
from dp_patch._sharded.operation import NoRule, Operation
from dp_patch._sharded.partition import Partition, partition_of
from dp_patch._sharded.parts import Parts, Step
from dp_patch._sharded.table import rule
from dp_patch._sharded.tensor import from_parts, meta_like, parts_of, wrap


class Call(NamedTuple):
    """A view with its arguments. It can be hashed, and repeated on the whole tensor later."""

    function: Any
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, operation: Operation) -> "Call":
        if not operation.args:
            raise NoRule
        kwargs = tuple((name, _fixed(value)) for name, value in operation.kwargs.items())
        return cls(operation.function, _fixed(operation.args[1:]), kwargs)

    def __call__(self, tensor: Tensor) -> Any:
        return self.function(tensor, *self.args, **dict(self.kwargs))


def _fixed(value: Any) -> Any:
    if type(value) is int or value is None or isinstance(value, torch.dtype):
        return value
    if isinstance(value, list | tuple):
        return tuple(map(_fixed, value))
    if isinstance(value, bool) or (isinstance(value, Tensor) and value.ndim):
        raise NoRule
    return value.__index__()


class _Outcome(NamedTuple):
    """One result of a view: its geometry, and what has become of the split axis."""

    shape: torch.Size
    strides: geometry.Strides
    axis: int
    start: int


@functools.lru_cache(maxsize=8192)
def _outcomes(call: Any, shape: torch.Size, strides: geometry.Strides, axis: int) -> tuple[type, list[_Outcome]] | None:
    """Asks torch. In the probe, a step along the split axis is 1, and one along any other is longer than that axis."""
    real, length = call(geometry.meta_tensor(shape, strides)), shape[axis]
    probed = call(geometry.meta_tensor(shape, [1 if own == axis else 2 * length for own in range(len(shape))]))
    outcomes = []
    for view, probe in [(real, probed)] if isinstance(real, Tensor) else zip(real, probed, strict=True):
        moving = [own for own, step in enumerate(probe.stride()) if step % (2 * length) and probe.shape[own] > 1]
        if len(moving) != 1 or probe.stride(moving[0]) != 1:
            return None
        outcomes.append(_Outcome(view.shape, view.stride(), moving[0], int(probe.storage_offset()) % (2 * length)))
    return type(real), outcomes


def view_of(
    parts: Parts, tensors: Sequence[Tensor], axis: int, partition: Partition, like: Any, step: Any, **options: bool
) -> Tensor:
    """The spread view with these parts, which has the shape and strides of ``like``."""
    if tensors[0].shape != geometry.with_length(like.shape, axis, partition.sizes[0]):
        raise NoRule
    return wrap(parts.add_view(Parts(tensors, axis, partition, like.shape, like.strides), step, **options))


def rearranged(parts: Parts, call: Any) -> Any:
    """For views that keep the rows apart, and whose arguments fit a part as well as the whole."""
    found = _outcomes(call, parts.shape, parts.strides, parts.axis)
    if found is None:
        raise NoRule
    kind, outcomes = found
    steps = [call] if kind is Tensor else [functools.partial(_one_of, call, index) for index in range(len(outcomes))]
    if any(outcome.shape[outcome.axis] != parts.partition.total for outcome in outcomes):
        views = [_some_rows(parts, outcome, step) for outcome, step in zip(outcomes, steps, strict=True)]
    else:
        results = [call(part) for part in parts.tensors]
        columns = [results] if kind is Tensor else zip(*results, strict=True)
        views = [
            view_of(parts, column, outcome.axis, parts.partition, outcome, step)
            for column, outcome, step in zip(columns, outcomes, steps, strict=True)
        ]
    return views[0] if kind is Tensor else kind(views)


def _one_of(call: Call, index: int, tensor: Tensor) -> Tensor:
    return call(tensor)[index]  # type: ignore[no-any-return]


def _some_rows(parts: Parts, outcome: _Outcome, step: Step) -> Tensor:
    """A run of rows consists of some of the parts, and of pieces of others."""
    axis, length = parts.axis, outcome.shape[outcome.axis]
    if outcome.axis != axis or outcome.shape != geometry.with_length(parts.shape, axis, length):
        raise NoRule
    old = parts.partition
    pieces = list(old.overlaps(outcome.start, length))
    partition = partition_of(old.devices, tuple(old.ranks[i] for i, _, _ in pieces), tuple(n for _, _, n in pieces))
    tensors = [parts.tensors[index].narrow(axis, first, count) for index, first, count in pieces]
    view = view_of(parts, tensors, axis, partition, outcome, step)
    view._parts.is_some_rows = True  # type: ignore[attr-defined]
    return view


@rule(
    "transpose swapaxes swapdims t permute movedim moveaxis Tensor.T Tensor.mT unsqueeze select narrow unbind chunk "
    "split split_with_sizes tensor_split diagonal Tensor.unfold",
    "input * dim dim0 dim1 dim2 dims axis0 axis1 source destination index start length chunks sections indices "
    "split_size split_sizes offset dimension size step",
    is_view=True,
)
def _rearrange(operation: Operation) -> Any:
    return rearranged(operation.spread(), Call.of(operation))


class _Geometry(NamedTuple):
    shape: torch.Size
    strides: geometry.Strides
    is_view: bool
    is_itself: bool


@functools.lru_cache(maxsize=8192)
def _geometry_after(call: Call, shape: torch.Size, strides: geometry.Strides, dtype: torch.dtype) -> _Geometry:
    with torch.inference_mode(False):  # or views would not say that they are
        before = geometry.meta_tensor(shape, strides, dtype)
        after = call(before)
        return _Geometry(after.shape, after.stride(), after is before or after._is_view(), after is before)


def _geometry_of(parts: Parts, call: Call) -> _Geometry:
    return _geometry_after(call, parts.shape, parts.strides, parts.tensors[0].dtype)


@functools.lru_cache(maxsize=8192)
def _split_after_reshape(old: torch.Size, axis: int, partition: Partition, new: torch.Size) -> Any:
    """The split survives if the axes before it keep their product, and no cut falls inside a new row."""
    before = math.prod(old[:axis])
    for new_axis, length in enumerate(new):
        if math.prod(new[:new_axis]) == before and length > 1 and (resized := partition.resized(length)):
            return new_axis, resized, [geometry.with_length(new, new_axis, size) for size in resized.sizes]
    return None


def _reshaped(parts: Parts, call: Call) -> Tensor:
    after = _geometry_of(parts, call)
    found = _split_after_reshape(parts.shape, parts.axis, parts.partition, after.shape) if after.shape.numel() else None
    if found is None:
        raise NoRule(copies=not after.is_view)
    axis, partition, shapes = found
    if after.is_view:
        return view_of(parts, list(map(Tensor.view, parts.tensors, shapes)), axis, partition, after, call)
    copies = (part.clone(memory_format=torch.contiguous_format) for part in parts.use())
    return from_parts(list(map(Tensor.view, copies, shapes)), axis, partition)


@rule(
    "view reshape flatten unflatten ravel squeeze",
    "input * size shape start_dim end_dim dim sizes dtype",
    is_view=True,
)
def _reshape(operation: Operation) -> Any:
    call = Call.of(operation)
    if torch.dtype in map(type, (*operation.args, *operation.kwargs.values())):
        raise NoRule
    parts = operation.spread()
    return operation.get(0) if _geometry_of(parts, call).is_itself else _reshaped(parts, call)


@rule("expand broadcast_to", "input * size", is_view=True)
def _expand(operation: Operation) -> Any:
    return _expanded(operation.spread(), Call.of(operation))


def _expanded(parts: Parts, call: Call) -> Tensor:
    after = _geometry_of(parts, call)
    axis = parts.axis + len(after.shape) - len(parts.shape)
    shapes = (geometry.with_length(after.shape, axis, size) for size in parts.partition.sizes)
    return view_of(parts, list(map(Tensor.expand, parts.tensors, shapes)), axis, parts.partition, after, call)


@rule("view_as reshape_as expand_as", "input other", is_view=True)
def _shaped_as(operation: Operation) -> Any:
    method = getattr(Tensor, operation.function.__name__.removesuffix("_as"))
    return operation.call(method, operation.get(0), operation.get("other").shape)


@rule("broadcast_tensors", "", is_view=True)
def _broadcast_tensors(operation: Operation) -> Any:
    shape = operation.function(*(meta_like(own) if parts_of(own) else own.to("meta") for own in operation.args))[
        0
    ].shape
    return tuple(own if own.shape == shape else operation.call(Tensor.expand, own, shape) for own in operation.args)


@rule("view_as_real view_as_complex real imag conj resolve_conj resolve_neg", is_view=True)
def _complex_view(operation: Operation) -> Any:
    parts, call = operation.spread(), Call.of(operation)
    after = _geometry_of(parts, call)
    if parts.axis >= len(after.shape) or parts.tensors[0].is_conj() or parts.tensors[0].is_neg():
        raise NoRule
    if after.is_itself:
        return operation.get(0)
    return view_of(parts, [call(part) for part in parts.tensors], parts.axis, parts.partition, after, call)


@rule("detach Tensor.data", is_view=True)
def _detach(operation: Operation) -> Any:
    parts, call = operation.spread(), Call.of(operation)
    return view_of(
        parts, [call(part) for part in parts.tensors], parts.axis, parts.partition, parts, call, detached=True
    )
