"""A user's ``autograd.Function`` on spread tensors: one graph node over all their parts.

Its forward and backward see ordinary spread tensors, so they may look across the batch like any other code.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import BuiltinMethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._exact import checkpoints, entries, on_rows, rowwise
from dp_patch._exact.scope import CallScope, current_scope, paused, resumption
from dp_patch._sharded.gradients import rows_like
from dp_patch._sharded.movement import with_zeros_for_missing
from dp_patch._sharded.parts import Parts
from dp_patch._sharded.scope import Scope
from dp_patch._sharded.tensor import (
    Sharded,
    from_parts,
    has_stand_in,
    is_stand_in,
    live,
    operands_in,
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


def _apply(native: Callable[..., Any], function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if issubclass(function, _torch.OwnFunction):
        return native(*args, **kwargs)
    if not (live or _torch.function_modes()):
        return _refusing_spread(function, native(*args, **kwargs))
    args = on_rows.on_this_device(args)
    scope = current_scope()
    if not isinstance(scope, CallScope) and not (live and has_stand_in(operands_in((args, kwargs)))):
        return _refusing_spread(function, native(*args, **kwargs))
    if rowwise.is_declared(function):
        return on_rows.call_on_rows(native, function.__name__, args, kwargs)
    if function.__module__ == "torch.utils.checkpoint" and function.__name__ != "CheckpointFunction":
        with paused():
            return native(*checkpoints.packed(args), **kwargs)  # it only keeps a checkpoint's inputs
    if _torch.has_setup_context(function):  # which gets all inputs, the defaults too
        bound = inspect.signature(function.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    if kwargs or _torch.is_transforming() or _needs_whole_tensors(function):
        return entries.run_whole(function.__name__, native, args, kwargs, code=function)
    result = _Application(function, scope, list(map(without_cover, args))).run()
    for output in operands_in(result):  # its history is now the function's, whichever steps the forward took
        scope.note_watched(output)
    return result


def _needs_whole_tensors(function: type) -> bool:
    """torch's own call native code, or expect to be the node that their outputs name."""
    return function.__module__.startswith("torch.") and function.__module__ != "torch.utils.checkpoint"


def _as_recomputed(value: Any) -> Any:
    """A reentrant checkpoint's argument as its second run gets it. A parameter would get other random draws."""
    return value.detach().requires_grad_(value.requires_grad) if isinstance(value, nn.Parameter) else value


def _refusing_spread(function: type, result: Any) -> Any:
    for output in operands_in(result) if live else ():
        if is_stand_in(output) and _torch.native_attribute(output, "grad_fn") is not None:
            raise RuntimeError(
                f"dp_patch: {function.__name__} returned a tensor whose rows lie on several devices, though it was "
                "given none, so its gradient would be lost. Pass the model's output to apply() as an argument."
            )
    return result


class _Form:
    """What is needed to put a value together again from plain tensors, without keeping any of them."""

    __slots__ = ("axis", "count", "device", "dtype", "layout", "partition", "shape")

    def __init__(self, value: Any) -> None:
        parts = parts_of(value)
        self.count = len(parts.tensors) if parts else 1
        self.partition: Any = parts and parts.partition
        self.layout: Any = parts and parts.layout
        self.axis = parts.axis if parts else 0
        is_tensor = isinstance(value, Tensor) and not value.is_nested
        self.shape: Any = value.shape if is_tensor else None
        self.dtype: Any = value.dtype if is_tensor else None
        self.device: Any = value.device if is_tensor else None

    def value_from(self, flat: Iterator[Any]) -> Any:
        tensors = [next(flat) for _ in range(self.count)]
        if self.partition is None:
            return tensors[0]
        return wrap(Parts(tensors, self.layout))

    def gradient_from(self, flat: Iterator[Any], materialize: bool) -> Tensor | None:
        tensors = [next(flat) for _ in range(self.count)]
        if tensors[0] is None and materialize and self.shape is not None:
            shape = list(self.shape)
            if self.partition is not None:
                shape[self.axis] = self.partition.sizes[0]
            device = self.device if self.partition is None else self.partition.places[0]
            tensors[0] = torch.zeros(shape, dtype=self.dtype, device=device)
        if self.partition is None:
            return tensors[0]  # type: ignore[no-any-return]
        rows = with_zeros_for_missing(tensors, self.axis, self.partition)
        return from_parts(rows, self.axis, self.partition) if rows else None

    def flat_gradient(self, gradient: Any) -> Sequence[Any]:
        if self.partition is None:
            return [whole_of(gradient)]
        if gradient is None:
            return [None] * self.count
        if gradient.shape != self.shape:
            gradient = whole_of(gradient).sum_to_size(self.shape)
        return rows_like(gradient, self.axis, self.partition)


def _flat(values: Sequence[Any]) -> list[Any]:
    return [own for value in values for own in plain_tensors_of(value)]


class _Context:
    """The ``ctx`` that the user's code gets. It keeps that code's attributes from forward to backward."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.to_save: Sequence[Any] = ()
        self.dirty_tensors: Sequence[Tensor] = ()
        self.non_differentiable: Sequence[Tensor] = ()
        self.materialize_grads = True
        self.saved_tensors: Sequence[Any] = ()
        self.metadata: dict[Any, Any] = {}

    @property
    def saved_variables(self) -> Sequence[Any]:
        return self.saved_tensors

    def save_for_backward(self, *tensors: Any) -> None:
        self.to_save = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        pass

    def mark_dirty(self, *tensors: Tensor) -> None:
        self.dirty_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materialize_grads = value


class _Application:
    """One use of a function. The graph node keeps it, so after the forward it holds no tensor."""

    def __init__(self, function: Any, scope: Scope, args: Sequence[Any]) -> None:
        self._function, self._args, self._resumed = function, args, resumption(scope, args)
        self._inputs = list(map(_Form, args))
        self._context = _Context(tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args))
        self._outputs: Sequence[Any] = ()
        self._forms: Sequence[_Form] = ()  # of the outputs
        self._saved: Sequence[_Form] = ()
        self._edited: dict[int, Any] = {}  # the inputs that it returns edited, by their place among the outputs
        self._is_single = False

    def run(self) -> Any:
        for parts in filter(None, map(parts_of, self._args)):
            parts.use()
        try:
            flat = iter(_OverParts.apply(self, *_flat(self._args)))
            with paused():
                results = [self._result(*row, flat) for row in zip(self._outputs, self._forms, strict=True)]
            for position, edited in self._edited.items():
                results[position] = edited.copy_(results[position])
        finally:
            self._args, self._outputs, self._edited = (), (), {}
        return results[0] if self._is_single else tuple(results)

    @staticmethod
    def _result(output: Any, form: _Form, flat: Iterator[Any]) -> Any:
        result, inner = form.value_from(flat), parts_of(output)
        if inner is not None and (inner.aliases or inner.tensors[0] is not result._parts.tensors[0]):
            inner.add_view(result._parts, Tensor.detach, detached=True)  # it shares memory with something else
        return result

    def forward(self, node: Any) -> tuple[Any, ...]:
        function, context = self._function, self._context
        with _torch.seen_function():
            if _torch.has_setup_context(function):
                output = function.forward(*self._args)
                function.setup_context(context, self._args, output)
            elif function.__module__ == "torch.utils.checkpoint":
                output = function.forward(context, *map(_as_recomputed, self._args))
            else:
                output = function.forward(context, *self._args)
        self._is_single = not isinstance(output, tuple)
        with paused(), _torch.seen_function():
            return self._hand_over(node, [output] if self._is_single else list(output))

    def _hand_over(self, node: Any, outputs: list[Any]) -> tuple[Any, ...]:
        context, outputs = self._context, list(map(without_cover, outputs))
        for name in ("to_save", "dirty_tensors", "non_differentiable"):
            setattr(context, name, list(map(without_cover, getattr(context, name))))
        # A node with several outputs may not edit a view. So an edited input gets its history by a copy, afterwards.
        self._edited = {i: own for i, own in enumerate(outputs) if any(own is d for d in context.dirty_tensors)}
        stand_ins = {id(own): own.clone() for own in self._edited.values()}
        for own in outputs:  # an input that has become whole meanwhile must keep its own history
            if type(own) is Sharded and not parts_of(own) and own.requires_grad:
                stand_ins.setdefault(id(own), whole_of(own).view_as(whole_of(own)))
        self._outputs, saved, constant = (
            [stand_ins.get(id(own), own) for own in values]
            for values in (outputs, context.to_save, context.non_differentiable)
        )
        context.to_save = context.dirty_tensors = context.non_differentiable = ()
        self._forms, self._saved = list(map(_Form, self._outputs)), list(map(_Form, saved))
        node.save_for_backward(*_flat(saved))
        node.mark_non_differentiable(*_flat(constant))
        node.set_materialize_grads(False)
        return tuple(_flat(self._outputs))

    def backward(self, node: Any, flat_gradients: Sequence[Any]) -> list[Any]:
        function, context = self._function, self._context
        saved, flat = iter(node.saved_tensors), iter(flat_gradients)
        gradients = [form.gradient_from(flat, context.materialize_grads) for form in self._forms]
        backward = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
        context.saved_tensors = tuple(form.value_from(saved) for form in self._saved)
        try:
            with self._resumed():
                results = backward(context, *gradients)
        finally:
            context.saved_tensors = ()
        results = results if isinstance(results, tuple) else (results,)
        count = len(self._inputs)
        if len(results) < count or any(result is not None for result in results[count:]):
            raise RuntimeError(
                f"function {function.__name__}Backward returned an incorrect number of gradients "
                f"(expected {count}, got {len(results)})"
            )
        rows = zip(self._inputs, results, context.needs_input_grad, strict=False)
        return [
            own
            for form, result, is_needed in rows
            for own in form.flat_gradient(uncovered(result) if is_needed else None)
        ]


class _OverParts(_torch.OwnFunction):
    @staticmethod
    def forward(ctx: Any, application: _Application, *flat: Any) -> tuple[Any, ...]:
        ctx.application = application
        return application.forward(ctx)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return None, *ctx.application.backward(ctx, gradients)
