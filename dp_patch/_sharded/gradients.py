"""A spread tensor's place in autograd: its gradient, its hooks, and backward from it or to it.

The graph leads to plain tensors only. A spread tensor's gradient arrives at its *ends*: its parts while it is spread,
and its whole once it has one. If it was IN_GRAPH by then, earlier uses still lead to the parts. See Note [The life of a
spread tensor] in ``parts``.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._sharded import movement, native
from dp_patch._sharded.dispatch import run_unknown
from dp_patch._sharded.operands import Function, map_operands
from dp_patch._sharded.partition import Partition, Tensors
from dp_patch._sharded.parts import IN_GRAPH, USED, Parts
from dp_patch._sharded.plans import OperatorCall
from dp_patch._sharded.table import HANDLERS
from dp_patch._sharded.tensor import Sharded, example_of, from_parts, has_stand_in, is_stand_in, parts_of, whole_of

_TENSOR: Any = Tensor  # whose properties the type checker takes for their values


class _Ends:
    """The plain tensors whose gradients make up that of a tensor, which may be spread.

    Attributes:
        tensors: the parts, and then the whole. Either may be left out.
        parts: those of them that are parts.
    """

    def __init__(self, tensor: Any) -> None:
        self.parts: Tensors = ()
        self.tensors: list[Tensor] = [tensor]
        if not is_stand_in(tensor):
            return
        spread = tensor._parts
        whole = spread.whole
        if whole is None:
            self.parts = self.tensors = list(spread.tensors)
            return
        self.tensors = [whole]
        was_used = spread.state is IN_GRAPH and whole.requires_grad and spread.tensors[0].requires_grad
        if was_used and whole.grad_fn is spread.history:
            self.parts = spread.tensors
            # The whole passes its gradient on to the parts. But a view was made anew from its base, and goes past them.
            is_joined = _torch.function_of(spread.history) is movement.Join
            self.tensors = [*self.parts] if is_joined else [*self.parts, whole]


def _total(gradients: Sequence[Any], count: int, axis: int, partition: Partition) -> Tensor | None:
    """One gradient from those of the ends, of which the first ``count`` are parts."""
    rows = movement.with_zeros_for_missing(gradients[:count], axis, partition)
    terms: list[Tensor] = [from_parts(rows, axis, partition)] if rows else []
    terms += [gradient for gradient in gradients[count:] if gradient is not None]
    return functools.reduce(torch.add, terms) if terms else None


def _handles(function: Any) -> Callable[[Function], Function]:
    """Register a handler for this method of spread tensors. A plain tensor gets torch's own."""

    def register(handler: Function) -> Function:
        def handle(call: OperatorCall, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
            if type(tensor) is Sharded:
                return handler(call, tensor, *args, **kwargs)
            call.scope.note_watched(tensor)
            return function(tensor, *map(call.make_whole, args), **kwargs)

        HANDLERS[function] = handle
        return handler

    return register


@_handles(_TENSOR.is_leaf.__get__)
def _is_leaf(call: OperatorCall, tensor: Sharded) -> bool:
    return _Ends(tensor).tensors[0].is_leaf


@_handles(_TENSOR.grad_fn.__get__)
def _grad_fn(call: OperatorCall, tensor: Sharded) -> Any:
    """The node of the whole tensor. No part's will do: whoever asks may hook into it, for the whole gradient."""
    if _is_leaf(call, tensor):
        return None
    whole = call.make_whole(tensor)
    if not _Ends(tensor).parts:
        return whole.grad_fn
    parts = tensor._parts
    if parts.bypassed_node is None:
        with _torch.outside_inference_mode(grad=True):
            parts.bypassed_node = _Bypassed.apply(whole).grad_fn
    return parts.bypassed_node


class _Bypassed(_torch.OwnFunction):
    """The ``grad_fn`` of a tensor that was used while it was spread. No node sees all of such a tensor's gradient."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor) -> Tensor:
        ctx.register_hook = ctx.register_prehook = _refuse_node
        return whole.detach()


def _refuse_node(*ignored: object) -> NoReturn:
    raise RuntimeError(
        "dp_patch: this needs the graph node of a tensor that had been used before, in an exact call or after it. "
        "Those uses lead to each device's part, past that node. Read the tensor's grad_fn before its first use."
    )


@_handles(_TENSOR.output_nr.__get__)
def _output_number(call: OperatorCall, tensor: Sharded) -> int:
    """The whole tensor's ``output_nr``. With the node, it makes the edge that ``get_gradient_edge`` returns."""
    whole = call.make_whole(tensor)
    return _refuse_node() if _Ends(tensor).parts else whole.output_nr  # type: ignore[no-any-return]


def node_to_wait_for(wrapped: Callable[[Any], Any], tensor: Any, /) -> Any:
    """For ``register_multi_grad_hook``: a node that a backward runs if it reaches this tensor."""
    is_in_graph = is_stand_in(tensor) and tensor._parts.state is IN_GRAPH
    return wrapped(_Ends(tensor).tensors[0] if is_in_graph else tensor)


@_handles(Tensor.requires_grad_)
def _requires_grad_(call: OperatorCall, tensor: Sharded, requires_grad: bool = True) -> Tensor:
    _set_requires_grad(call, tensor, requires_grad)
    return tensor


@_handles(_TENSOR.requires_grad.__set__)
def _set_requires_grad(call: OperatorCall, tensor: Sharded, requires_grad: bool) -> None:
    """Set the flag on the tensor and its ends. It must return None: torch never releases what a setter returns."""
    whole = tensor._parts.whole
    ends = _Ends(tensor)
    for end in ends.tensors:
        end.requires_grad_(requires_grad)
    if whole is not None and whole is not ends.tensors[-1] and not requires_grad:
        whole.detach_()
    with _torch.natively():
        if _torch.native_attribute(tensor, "is_leaf") and not Tensor.is_inference(tensor):
            Tensor.requires_grad_(tensor, requires_grad)


def _set_data(call: OperatorCall, tensor: Tensor, values: Tensor) -> None:
    """Assign to ``.data``, and to that of the parts.

    A graph that has saved the tensor sees the new values, so one that has saved its parts must too.
    """
    run_unknown(call)
    parts = tensor._parts if type(tensor) is Sharded else None
    if parts and parts.state >= USED and parts.tensors and values.shape == parts.shape:
        rows = movement.cut(whole_of(tensor).detach(), parts.axis, parts.partition)
        for part, new_rows in zip(parts.tensors, rows, strict=True):
            _torch.set_data(part, new_rows)


HANDLERS[_torch.set_data] = _set_data


@_handles(Tensor.retain_grad)
def _retain_grad(call: OperatorCall, tensor: Sharded) -> None:
    parts = tensor._parts
    if any(part.output_nr for part in parts.tensors):  # torch crashes when such a one is retained and then edited
        call.make_whole(tensor)
    for end in *_Ends(tensor).tensors, example_of(tensor):
        end.retain_grad()


@_handles(_TENSOR.retains_grad.__get__)
def _retains_grad(call: OperatorCall, tensor: Sharded) -> bool:
    return _Ends(tensor).tensors[0].retains_grad


@_handles(_TENSOR.grad.__get__)
def _get_grad(call: OperatorCall, tensor: Sharded) -> Tensor | None:
    """Read ``.grad``. That takes the gradient over from the ends, so there is one tensor for the user to edit."""
    parts = tensor._parts
    ends = _Ends(tensor)
    first = ends.tensors[0]
    if not (first.retains_grad or first.is_leaf):
        return parts.grad if parts.grad is not None else first.grad  # with torch's warning
    new = _total([end.grad for end in ends.tensors], len(ends.parts), parts.axis, parts.partition)
    if new is not None:
        _keep_grad(tensor, new if parts.grad is None else parts.grad + new)
    return parts.grad


@_handles(_TENSOR.grad.__set__)
def _set_grad(call: OperatorCall, tensor: Sharded, gradient: Tensor | None) -> None:
    if gradient is not None and (gradient.shape, gradient.dtype) != (tensor.shape, tensor.dtype):
        whole_of(tensor).grad = whole_of(gradient)  # for torch's error
    _keep_grad(tensor, gradient)


def _keep_grad(tensor: Sharded, gradient: Tensor | None) -> None:
    for end in _Ends(tensor).tensors:
        end.grad = None
    tensor._parts.grad = gradient


@_handles(Tensor.register_hook)
def _register_hook(call: OperatorCall, tensor: Sharded, hook: Callable[[Tensor], Any]) -> Any:
    whole = call.make_whole(tensor)
    ends = _Ends(tensor)
    if not ends.parts:
        return whole.register_hook(hook)
    for part in ends.parts:
        _ = part.grad_fn  # which renews an edited view's node. If `register_hook` has to do that, torch crashes.
    late = _LateHook(hook, ends, tensor._parts)
    # The whole's own gradient comes to the parts too, unless it is a view.
    from_whole = int(whole is not ends.tensors[-1])
    handles = [
        whole.register_hook(functools.partial(late.receive_whole, list(map(_torch.edge_of, ends.parts)), from_whole))
    ]
    for index, end in enumerate(ends.tensors):
        handles.append(end.register_hook(functools.partial(late.receive, index)))
    handle = _torch.joint_handle(handles)
    handle.id = handles[0].id
    return handle


@_handles(Tensor.register_post_accumulate_grad_hook)
def _register_accumulation_hook(call: OperatorCall, tensor: Sharded, hook: Callable[[Tensor], None]) -> Any:
    whole = call.make_whole(tensor)
    if _is_leaf(call, tensor) and not whole.is_leaf:
        raise RuntimeError(
            "dp_patch: this tensor was used while its rows lay on several devices, and each of those adds up its own "
            "part of the gradient. Call register_post_accumulate_grad_hook() before the tensor's first use."
        )
    return whole.register_post_accumulate_grad_hook(hook)


class _LateHook:
    """A hook on a tensor that has been used already.

    Those uses lead to the parts. If the backward passes none of them, as after ``x.clone().detach()``, the whole has
    all of the gradient, and the hook runs there. Otherwise no node sees all of it at once, so the hook is called when
    the last piece has arrived. The others have moved on by then, and it can only look.
    """

    def __init__(self, hook: Callable[[Tensor], Any], ends: _Ends, parts: Parts) -> None:
        self._hook = hook
        # The graph keeps this object, so it must hold none of the graph's tensors.
        self._count = len(ends.tensors)
        self._layout = len(ends.parts), parts.axis, parts.partition
        self._lock = threading.Lock()
        # By backward pass. Its callback keeps the entry alive, so that a pass that fails leaves nothing.
        self._arrived: weakref.WeakValueDictionary[int, _Arrivals] = weakref.WeakValueDictionary()

    def receive_whole(self, edges_of_parts: Sequence[Any], from_whole: int, gradient: Tensor | None) -> Any:
        if gradient is None or any(native.gradients_due_at(edge) > from_whole for edge in edges_of_parts):
            return None
        self._arrivals().has_run = True
        return self._hook(gradient)

    def receive(self, index: int, gradient: Tensor | None) -> None:
        arrived = self._arrivals()
        if arrived.has_run:
            return
        with self._lock:
            arrived[index] = gradient
            is_last = len(arrived) == self._count
        if is_last:
            self._call(arrived)

    def _arrivals(self) -> "_Arrivals":
        with self._lock:
            arrived = self._arrived.get(backward := _torch.current_backward())
            if arrived is None:
                arrived = self._arrived[backward] = _Arrivals()
                _torch.after_backward(functools.partial(self._call, arrived))  # in case some never get one
        return arrived

    def _call(self, arrived: "_Arrivals") -> None:
        gradient = whole_of(_total([arrived.pop(index, None) for index in range(self._count)], *self._layout))
        if gradient is None:
            return
        before = gradient.clone()
        result = self._hook(gradient)
        if not torch.allclose(gradient if result is None else result, before, rtol=0, atol=0, equal_nan=True):
            raise RuntimeError(
                "dp_patch: a hook changed the gradient of a tensor that had been used before register_hook() was "
                "called on it. In an exact call such a hook can only read. Register it before the tensor's first "
                "use."
            )


class _Arrivals(dict[int, Tensor | None]):
    """The pieces of the gradient in one backward. ``has_run`` if the hook has had the whole's instead."""

    has_run = False


def _as_list(value: Any, length: int = 0) -> list[Any]:
    if value is None:
        return [None] * length
    return list(value) if isinstance(value, list | tuple) else [value]


def _starts(call: OperatorCall, outputs: Any, gradients: Any) -> tuple[list[Any], list[Any]]:
    """The plain tensors at which a backward starts, and the gradient of each."""
    outputs = _as_list(outputs)
    gradients = _as_list(gradients, len(outputs))
    if len(outputs) != len(gradients):
        return list(map(whole_of, outputs)), list(map(whole_of, gradients))  # for torch's error
    starts: list[Tensor] = []
    seeds: list[Tensor] = []
    for output, gradient in zip(outputs, gradients, strict=True):
        parts = parts_of(output)
        if parts is None or getattr(gradient, "shape", None) != parts.shape or gradient.device != output.device:
            starts.append(call.make_whole(output))
            seeds.append(call.make_whole(gradient))
        else:
            with torch.enable_grad():
                starts += parts.use()
            seeds += rows_like(gradient, parts.axis, parts.partition)
    return starts, seeds


def rows_like(tensor: Tensor, axis: int, partition: Partition) -> Tensors:
    """A plain or spread tensor in the given parts."""
    parts = parts_of(tensor)
    if parts is None or parts.axis != axis:
        return movement.cut(whole_of(tensor), axis, partition)
    return movement.repartitioned(parts.use(), axis, parts.partition, partition)


def _backward(call: OperatorCall, tensors: Any, grad_tensors: Any = None, inputs: Any = None, **options: Any) -> None:
    if inputs is not None and not isinstance(inputs, dict):
        for tensor in _as_list(inputs):
            if type(tensor) is Sharded:
                _retain_grad(call, tensor)
        inputs = [end for tensor in _as_list(inputs) for end in _Ends(tensor).tensors]
    try:
        torch.autograd.backward(*_starts(call, tensors, grad_tensors), inputs=inputs, **options)
    finally:
        call.scope.note_backward()


def _backward_method(call: OperatorCall, tensor: Tensor, gradient: Any = None, **options: Any) -> None:
    _backward(call, tensor, gradient, **options)


def _grad(call: OperatorCall, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    is_batched = bool(options.get("is_grads_batched"))
    if is_batched:  # the gradients have an axis more, and run under vmap
        outputs, grad_outputs = map_operands(call.make_whole, (outputs, grad_outputs))
    starts, seeds = _starts(call, outputs, grad_outputs)
    if not has_stand_in(_as_list(inputs)):
        return torch.autograd.grad(starts, inputs, seeds, **options)
    inputs = _as_list(inputs)
    all_ends = list(map(_Ends, inputs))
    # Some of a tensor's ends may go unused. Whether all do is checked below.
    lenient = options | {"allow_unused": True, "materialize_grads": False}
    found = iter(torch.autograd.grad(starts, [end for ends in all_ends for end in ends.tensors], seeds, **lenient))
    results: list[Tensor | None] = []
    for tensor, ends in zip(inputs, all_ends, strict=True):
        gradients = [next(found) for _ in ends.tensors]
        result: Tensor | None = gradients[0]
        if ends.parts:
            result = _total(gradients, len(ends.parts), tensor._parts.axis + is_batched, tensor._parts.partition)
        if result is None and options.get("materialize_grads"):
            result = torch.zeros_like(tensor, requires_grad=bool(options.get("create_graph")))
        elif result is None and not options.get("allow_unused"):
            raise RuntimeError(
                f"The differentiated Tensor at index {len(results)} appears to not have been used in the graph. "
                "Set allow_unused=True if this is the desired behavior."
            )
        results.append(result)
    return tuple(results)


HANDLERS.update({Tensor.backward: _backward_method, torch.autograd.backward: _backward, torch.autograd.grad: _grad})
