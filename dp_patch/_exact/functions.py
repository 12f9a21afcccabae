"""A user's ``autograd.Function`` on spread tensors: one graph node over all their parts.

Its forward and backward see ordinary spread tensors, so they may look across the batch like any other code.
"""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from types import BuiltinMethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from dp_patch import _torch
from dp_patch._common.arguments import Arguments
from dp_patch._exact import checkpoints, entries, on_rows, rowwise
from dp_patch._exact.scope import current_scope, paused, resumption
from dp_patch._sharded.geometry import Layout
from dp_patch._sharded.gradients import rows_like
from dp_patch._sharded.movement import with_zeros_for_missing
from dp_patch._sharded.operands import Function, Keywords, find
from dp_patch._sharded.parts import Parts
from dp_patch._sharded.scope import OUTSIDE, Scope
from dp_patch._sharded.tensor import (
    Sharded,
    StandIn,
    from_parts,
    has_stand_in,
    is_stand_in,
    live,
    parts_of,
    plain_tensors_of,
    uncovered,
    whole_of,
    without_cover,
    wrap,
)


def replacement_for(owner: type) -> Any:
    """What stands for ``owner.apply`` while dp_patch is enabled."""
    earlier = inspect.getattr_static(owner, "apply")

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _apply(earlier.__get__(None, function), function, args, kwargs)

    return classmethod(functools.wraps(getattr(earlier, "__func__", earlier))(apply))


def rebind_early_names(modules: Iterable[nn.Module]) -> None:
    """Lead ``f = MyFunction.apply`` to us, in globals, classes and modules, where it was bound before ``enable()``."""
    if _torch.APPLY_IS_NATIVE:
        modules = list(modules)
        files = [own for own in list(sys.modules.values()) if type(own) is ModuleType]
        for owner in (*files, *modules, *{kind for module in modules for kind in type(module).__mro__}):
            for name, value in list(vars(owner).items()):
                if type(value) is BuiltinMethodType and value.__name__ == "apply":
                    function = value.__self__
                    if issubclass(type(function), type) and issubclass(function, torch.autograd.Function):  # type: ignore[arg-type]
                        setattr(owner, name, vars(torch.autograd.Function)["apply"].__get__(None, function))


def _apply(native: Function, function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    """Stand for ``function.apply``. ``native`` is torch's own, which must only ever get plain tensors."""
    if issubclass(function, _torch.OwnFunction):
        return native(*args, **kwargs)
    args = on_rows.on_this_device(args)
    scope = current_scope()
    if scope is OUTSIDE and not (live and has_stand_in(find((args, kwargs), Tensor))):
        return _refusing_spread(function, native(*args, **kwargs))
    if function in rowwise.declared_classes:
        return on_rows.call_on_rows(native, function.__name__, Arguments(args, kwargs))
    is_checkpoint = function.__module__ == "torch.utils.checkpoint"
    if is_checkpoint and function.__name__ != "CheckpointFunction":
        with paused():
            return native(*checkpoints.packed(args), **kwargs)  # it only keeps a checkpoint's inputs
    if _torch.has_setup_context(function):  # which gets all inputs, the defaults too
        bound = inspect.signature(function.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args = bound.args
        kwargs = bound.kwargs
    # torch's own call native code, or expect to be the node that their outputs name.
    is_from_torch = function.__module__.startswith("torch.") and not is_checkpoint
    if kwargs or _torch.is_transforming() or is_from_torch:
        return entries.run_whole(function.__name__, native, Arguments(args, kwargs), code=function)
    result = _Application(function, scope, list(map(without_cover, args))).run()
    for output in find(result, Tensor):  # its history is now the function's, whichever steps the forward took
        scope.note_watched(output)
    return result


def _as_recomputed(value: Any) -> Any:
    """A reentrant checkpoint's argument as its second run gets it. A parameter would get other random draws."""
    return value.detach().requires_grad_(value.requires_grad) if isinstance(value, nn.Parameter) else value


def _refusing_spread(function: type, result: Any) -> Any:
    """A function may come by a spread tensor in another way than its arguments. torch then ties the stand-in to it."""
    for output in find(result, Tensor) if live else ():
        if is_stand_in(output) and _torch.native_attribute(output, "grad_fn") is not None:
            raise RuntimeError(
                f"dp_patch: {function.__name__} returned a tensor whose rows lie on several devices, though it was "
                "given none, so its gradient would be lost. Pass the model's output to apply() as an argument."
            )
    return result


# The node takes and gives a flat list of plain values. A layout for each value, or None, tells how to read that list.
_Layouts = Sequence[Layout | None]


def _flat(values: Sequence[Any]) -> list[Any]:
    return [own for value in values for own in plain_tensors_of(value)]


def _layouts_of(values: Sequence[Any]) -> _Layouts:
    return [parts.layout if parts else None for parts in map(parts_of, values)]


def _unflattened(flat: Sequence[Any], layouts: _Layouts, join: Callable[[list[Any], Layout], Any]) -> list[Any]:
    items = iter(flat)
    return [
        join(list(itertools.islice(items, len(layout.partition.sizes))), layout) if layout else next(items)
        for layout in layouts
    ]


def _joined_value(parts: list[Tensor], layout: Layout) -> Tensor:
    return wrap(Parts(parts, layout))


def _joined_gradient(parts: list[Tensor | None], layout: Layout) -> Tensor | None:
    rows = with_zeros_for_missing(parts, layout.axis, layout.partition)
    return from_parts(rows, layout.axis, layout.partition) if rows else None


def _flat_gradient(gradient: Any, layout: Layout | None) -> Sequence[Any]:
    if layout is None:
        return [whole_of(gradient)]
    if gradient is None:
        return [None] * len(layout.partition.sizes)
    if gradient.shape != layout.shape:  # as torch would
        gradient = whole_of(gradient).sum_to_size(layout.shape)
    return rows_like(gradient, layout.axis, layout.partition)


class _Context:
    """The ``ctx`` that the user's code gets. It keeps that code's attributes from forward to backward."""

    to_save: Sequence[Any] = ()
    dirty_tensors: Sequence[Tensor] = ()
    non_differentiable: Sequence[Tensor] = ()
    materialize_grads = True
    saved_tensors: Sequence[Any] = ()
    saved_variables = property(lambda self: self.saved_tensors)

    # torch's own only set the attributes above.
    save_for_backward = FunctionCtx.save_for_backward
    mark_dirty = FunctionCtx.mark_dirty
    mark_non_differentiable = FunctionCtx.mark_non_differentiable
    set_materialize_grads = FunctionCtx.set_materialize_grads

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        self.metadata: dict[Any, Any] = {}

    def save_for_forward(self, *tensors: Any) -> None:
        pass


class _Application:
    """One use of a function. The graph node keeps it, so after the forward it holds no tensor."""

    # The forward leaves these for `run`, which lets go of them.
    _outputs: Sequence[Any]
    _edited: dict[int, Any]  # the inputs that it returns edited, by their place among the outputs

    def __init__(self, function: Any, scope: Scope, args: Sequence[Any]) -> None:
        self._function = function
        self._args = args
        self._input_layouts = _layouts_of(args)
        self._context = _Context(args)
        spread = [tensor._parts for tensor in find(args, StandIn)]
        on_devices = [parts for parts in spread if parts.tensors and not parts.tensors[0].is_cpu]  # they may have gone
        self._resumed = resumption(scope, [device for parts in on_devices for device in parts.partition.devices])

    def run(self) -> Any:
        for parts in filter(None, map(parts_of, self._args)):
            parts.use()
        try:
            flat = _OverParts.apply(self, *_flat(self._args))
            with paused():
                results = _unflattened(flat, self._output_layouts, _joined_value)
                for inner, result in zip(map(parts_of, self._outputs), results, strict=True):
                    if inner and (inner.aliases or inner.tensors[0] is not result._parts.tensors[0]):
                        inner.add_view(result._parts, Tensor.detach, detached=True)  # it shares memory with another
            for place, edited in self._edited.items():
                results[place] = edited.copy_(results[place])
        finally:
            self._args = self._outputs = ()
            self._edited = {}
        return results[0] if self._is_single else tuple(results)

    def forward(self, node: Any) -> tuple[Any, ...]:
        function = self._function
        with _torch.seen_function():
            if _torch.has_setup_context(function):
                output = function.forward(*self._args)
                function.setup_context(self._context, self._args, output)
            elif function.__module__ == "torch.utils.checkpoint":
                output = function.forward(self._context, *map(_as_recomputed, self._args))
            else:
                output = function.forward(self._context, *self._args)
            self._is_single = not isinstance(output, tuple)
            with paused():
                return self._hand_over(node, list(map(without_cover, [output] if self._is_single else output)))

    def _hand_over(self, node: Any, outputs: list[Any]) -> tuple[Any, ...]:
        """Tell the node, in terms of plain tensors, what the function has told its context."""
        context = self._context
        saved = list(map(without_cover, context.to_save))
        constant = list(map(without_cover, context.non_differentiable))
        dirty = list(map(without_cover, context.dirty_tensors))
        context.to_save = context.dirty_tensors = context.non_differentiable = ()

        # A node with several outputs may not edit a view. So an edited input gets its history by a copy, afterwards.
        self._edited = {place: own for place, own in enumerate(outputs) if id(own) in map(id, dirty)}
        substitutes = {id(own): own.clone() for own in self._edited.values()}
        for own in outputs:  # an input that has become whole meanwhile must keep its own history
            if type(own) is Sharded and not parts_of(own) and own.requires_grad:
                substitutes.setdefault(id(own), whole_of(own).view_as(whole_of(own)))
        self._outputs, saved, constant = (
            [substitutes.get(id(own), own) for own in values] for values in (outputs, saved, constant)
        )

        self._output_layouts = _layouts_of(self._outputs)
        self._saved_layouts = _layouts_of(saved)
        node.save_for_backward(*_flat(saved))
        node.mark_non_differentiable(*_flat(constant))
        node.set_materialize_grads(context.materialize_grads)
        return tuple(_flat(self._outputs))

    def backward(self, node: Any, flat_gradients: Sequence[Any]) -> list[Any]:
        function = self._function
        context = self._context
        gradients = _unflattened(flat_gradients, self._output_layouts, _joined_gradient)
        backward = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
        context.saved_tensors = tuple(_unflattened(node.saved_tensors, self._saved_layouts, _joined_value))
        try:
            with self._resumed():
                results = backward(context, *gradients)
        finally:
            context.saved_tensors = ()
        results = results if isinstance(results, tuple) else (results,)
        count = len(self._input_layouts)
        if len(results) < count or any(result is not None for result in results[count:]):
            raise RuntimeError(
                f"function {function.__name__}Backward returned an incorrect number of gradients "
                f"(expected {count}, got {len(results)})"
            )
        flat: list[Any] = []
        for result, layout, is_needed in zip(results, self._input_layouts, context.needs_input_grad, strict=False):
            flat += _flat_gradient(uncovered(result) if is_needed else None, layout)
        return flat


class _OverParts(_torch.OwnFunction):
    """The graph node of an :class:`_Application`."""

    @staticmethod
    def forward(ctx: Any, application: _Application, *flat: Any) -> tuple[Any, ...]:
        ctx.application = application
        return application.forward(ctx)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return None, *ctx.application.backward(ctx, gradients)
