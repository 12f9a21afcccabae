"""Operators whose result shares memory with their operand. Each part is viewed in the same way."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._sharded import geometry
from dp_patch._sharded.geometry import Layout
from dp_patch._sharded.operation import Operation
from dp_patch._sharded.partition import Partition
from dp_patch._sharded.parts import Parts, Step
from dp_patch._sharded.plans import Assemble, NoRule, OperatorCall, Plan, RowAxes, first_operand, row_by_row
from dp_patch._sharded.table import rule, with_numbers
from dp_patch._sharded.tensor import wrap

Viewer = Callable[[Sequence[Tensor]], Sequence[Tensor]]  # gives a view's parts from those of its base


@dataclass(slots=True)
class View:
    """The plan of one view of the operand in ``slot``.

    Attributes:
        step: makes the same view of a whole tensor, for when the parts are given up.
    """

    layout: Layout
    step: Step
    viewer: Viewer
    slot: int = 0
    is_some_rows: bool = False
    is_detached: bool = False

    @property
    def row_axes(self) -> RowAxes:
        return None if self.is_some_rows else (self.layout.axis,)

    def __call__(self, call: OperatorCall) -> Tensor:
        base = call.tensors[self.slot]._parts
        return self.of(base, self.viewer(base.tensors))

    def of(self, base: Parts, tensors: Sequence[Tensor]) -> Tensor:
        parts = Parts(tensors, self.layout)
        return wrap(base.add_view(parts, self.step, detached=self.is_detached, some_rows=self.is_some_rows))


def _layout_like(whole: Tensor, axis: int, partition: Partition) -> Layout:
    return geometry.layout_of(whole.shape, whole.stride(), whole.dtype, axis, partition)


def _on_each(step: Step) -> Viewer:
    return lambda parts: list(map(step, parts))


def _view_rule(names: str, parameters: str = "input") -> Callable[[Callable[[Operation, Step], Plan]], Any]:
    """:func:`rule` for a view. Beside the operation, it gets the function that makes this view of any tensor."""

    def register(plan_for: Callable[[Operation, Step], Plan]) -> Any:
        def apply(operation: Operation) -> Plan:
            if len(operation.operands) > 1:
                return with_numbers(operation)
            if not operation.args:
                raise NoRule
            _, *args = operation.args
            return plan_for(operation, lambda tensor: operation.function(tensor, *args, **operation.kwargs))

        return rule(names, parameters, is_view=True)(apply)

    return register


def rearranged(layout: Layout, step: Step, slot: int = 0) -> Plan:
    """For views that keep the rows apart, and whose arguments fit a part as well as the whole.

    torch is asked what becomes of the split axis, with a probe in which a step along that axis is 1, and a step along
    any other is longer than that axis.
    """
    strides = [2 * layout.partition.total] * len(layout.shape)
    strides[layout.axis] = 1
    real = step(layout.meta_tensor())
    probed = step(geometry.meta_tensor(layout.shape, strides))
    if isinstance(real, Tensor):
        return _one_view(layout, step, real, probed, slot)
    steps = [functools.partial(_one_of, step, index) for index in range(len(real))]
    views = [_one_view(layout, *row, slot) for row in zip(steps, real, probed, strict=True)]
    kind = type(real)
    axes = None if any(view.is_some_rows for view in views) else tuple(view.layout.axis for view in views)
    if axes is None or len(views) == 1:
        return row_by_row(lambda call: kind([view(call) for view in views]), axes)

    def plan(call: OperatorCall) -> Any:
        """Each part is split or unbound only once, and not once for each view."""
        base = call.tensors[slot]._parts
        columns = zip(*map(step, base.tensors), strict=True)
        return kind([view.of(base, column) for view, column in zip(views, columns, strict=True)])

    return row_by_row(plan, axes)


def _one_of(step: Step, index: int, tensor: Tensor) -> Tensor:
    return step(tensor)[index]


def _one_view(base: Layout, step: Step, real: Tensor, probe: Tensor, slot: int) -> View:
    """``real`` and ``probe`` are what the step has made of the whole operand and of :func:`rearranged`'s probe."""
    old = base.partition
    period = 2 * old.total
    moving = [axis for axis, stride in enumerate(probe.stride()) if stride % period and probe.shape[axis] > 1]
    if len(moving) != 1 or probe.stride(moving[0]) != 1:
        raise NoRule
    axis = moving[0]
    length = real.shape[axis]
    keeps_other_axes = real.stride() == base.strides and real.shape == geometry.with_length(base.shape, axis, length)
    if axis == base.axis and keeps_other_axes:
        # A run of rows consists of some of the parts, and of pieces of others.
        pieces = list(old.overlaps(int(probe.storage_offset()) % period, length))
        ranks = tuple(old.ranks[index] for index, _, _ in pieces)
        sizes = tuple(count for _, _, count in pieces)
        layout = _layout_like(real, axis, old if length == old.total else old.partitioner.partition(ranks, sizes))
        return View(
            layout,
            step,
            lambda parts: [parts[index].narrow(axis, first, count) for index, first, count in pieces],
            slot,
            is_some_rows=length < old.total,
        )
    if length != old.total:
        raise NoRule
    for size in set(old.sizes):
        # The view's arguments have to mean the same for a part.
        part = geometry.meta_tensor(geometry.with_length(base.shape, base.axis, size), base.strides)
        try:
            shape = step(part).shape
        except (RuntimeError, IndexError):
            raise NoRule from None
        if shape != geometry.with_length(real.shape, axis, size):
            raise NoRule
    return View(_layout_like(real, axis, old), step, _on_each(step), slot)


def one_sample(base: Layout, row: int) -> View:
    """One row along the split axis, as a single part. Programs often take it only for its shape."""
    axis = base.axis
    old = base.partition
    step = operator.methodcaller("select", axis, row)
    real = step(base.meta_tensor())
    if real.numel() < 2:
        raise NoRule
    ((index, first, _),) = old.overlaps(row % old.total, 1)
    length = max(real.shape)
    layout = _layout_like(
        real, real.shape.index(length), old.partitioner.partition((old.ranks[index],), (length,), length)
    )
    return View(layout, step, lambda parts: [parts[index].select(axis, first)], is_some_rows=True)


@_view_rule(
    "transpose swapaxes swapdims t permute movedim moveaxis Tensor.T Tensor.mT unsqueeze select narrow unbind chunk "
    "split split_with_sizes tensor_split diagonal Tensor.unfold",
    "input * dim dim0 dim1 dim2 dims axis0 axis1 source destination index start length chunks sections indices "
    "split_size split_sizes offset dimension size step",
)
def _rearrange(operation: Operation, step: Step) -> Plan:
    return rearranged(operation.spread(), step)


def _after(layout: Layout, step: Step) -> tuple[Tensor, Tensor]:
    """Tensors without memory that stand for the whole operand, and for what the step makes of it."""
    with torch.inference_mode(False):  # or views would not say that they are
        before = layout.meta_tensor()
        return before, step(before)


def _split_after_reshape(old: Layout, shape: torch.Size) -> tuple[int, Partition] | None:
    """The split survives if the axes before it keep their product, and no cut falls inside a new row."""
    before = math.prod(old.shape[: old.axis])
    for axis, length in enumerate(shape):
        if math.prod(shape[:axis]) == before and length > 1 and (resized := old.partition.resized(length)):
            return axis, resized
    return None


@_view_rule("view reshape flatten unflatten ravel squeeze", "input * size shape start_dim end_dim dim sizes dtype")
def _reshape(operation: Operation, step: Step) -> Plan:
    if any(type(value) is torch.dtype for _, value in operation.arguments()):
        raise NoRule
    before, after = _after(operation.spread(), step)
    if after is before:
        return first_operand
    found = _split_after_reshape(operation.spread(), after.shape) if after.numel() else None
    if found is None:
        raise NoRule(copies=not _torch.is_view(after))
    axis, partition = found
    shapes = [geometry.with_length(after.shape, axis, size) for size in partition.sizes]
    if _torch.is_view(after):
        return View(_layout_like(after, *found), step, lambda parts: list(map(Tensor.view, parts, shapes)))
    assemble = Assemble(*found)

    def copy(call: OperatorCall) -> Any:
        copies = (part.clone(memory_format=torch.contiguous_format) for part in call.tensors[0]._parts.use())
        return assemble(list(map(Tensor.view, copies, shapes)), call)

    return row_by_row(copy, (axis,))


@_view_rule("expand broadcast_to", "input * size")
def _expand(operation: Operation, step: Step) -> Plan:
    layout = operation.spread()
    after = _after(layout, step)[1]
    axis = layout.axis + after.ndim - len(layout.shape)
    shapes = [geometry.with_length(after.shape, axis, size) for size in layout.partition.sizes]
    return View(
        _layout_like(after, axis, layout.partition), step, lambda parts: list(map(Tensor.expand, parts, shapes))
    )


@rule("view_as reshape_as expand_as", "input other", is_view=True)
def _shaped_as(operation: Operation) -> Plan:
    method = getattr(Tensor, operation.function.__name__.removesuffix("_as"))
    shape = operation.get("other").shape
    return lambda call: call.dispatch(method, call.tensors[0], shape)


@rule("broadcast_tensors", "", is_view=True)
def _broadcast_tensors(operation: Operation) -> Plan:
    operands = operation.operands
    shape = torch.broadcast_shapes(*(operand.shape for operand in operands))

    def plan(call: OperatorCall) -> Any:
        return tuple(own if own.shape == shape else call.dispatch(Tensor.expand, own, shape) for own in call.tensors)

    # Axes are counted from the back here, as broadcasting does.
    axis, *other_axes = {operand.layout.axis - operand.ndim for operand in operands if operand.layout}
    has_plain_rows = any(not own.layout and own.ndim >= -axis and own.shape[axis] > 1 for own in operands)
    return row_by_row(plan, None if other_axes or has_plain_rows else (len(shape) + axis,))


@_view_rule("view_as_real view_as_complex real imag conj resolve_conj resolve_neg")
def _complex_view(operation: Operation, step: Step) -> Plan:
    layout = operation.spread()
    before, after = _after(layout, step)
    if layout.axis >= after.ndim:
        raise NoRule
    view: Plan = first_operand
    if after is not before:
        view = View(_layout_like(after, layout.axis, layout.partition), step, _on_each(step))

    def plan(call: OperatorCall) -> Any:
        part = call.tensors[0]._parts.tensors[0]
        if part.is_conj() or part.is_neg():  # which a layout does not tell
            raise NoRule
        return view(call)

    return row_by_row(plan, (layout.axis,))


@_view_rule("detach Tensor.data")
def _detach(operation: Operation, step: Step) -> Plan:
    return View(operation.spread(), step, _on_each(step), is_detached=True)
