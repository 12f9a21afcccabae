"""Native code that meets a spread tensor without passing through ``__torch_function__``.

It gets the right values. But autograd has already tied its result to the empty stand-in and not to the parts, so a
gradient that came this way would be lost. It is refused instead.
"""

import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._sharded import subclasses
from dp_patch._sharded.operands import Function, Keywords, map_operands
from dp_patch._sharded.parts import IN_GRAPH
from dp_patch._sharded.tensor import (
    all_spread,
    devices_in_use,
    has_stand_in,
    is_stand_in,
    live,
    uncovered,
    whole_for_tracer,
    whole_of,
)

_NATIVE_CODE = (
    "dp_patch: native code called {} on a tensor whose rows lie on several devices, and the gradient cannot return "
    "that way. If that code treats rows independently, give dp_patch.rowwise() the function that calls it, or that "
    "part of the model. Otherwise pass it tensor.as_subclass(torch.Tensor), which is whole."
)
UNSEEN_FUNCTION = (
    "dp_patch: an autograd.Function got a tensor whose rows lie on several devices, through a name that was bound to "
    "its apply() before dp_patch was enabled. The gradient cannot return that way. Call it as MyFunction.apply(...), "
    "or call dp_patch.enable() before that name is bound."
)
_RESHAPED = (
    "dp_patch: native code called {} on a tensor whose rows lay on several devices, and whose shape was then "
    "changed in place. It would see the old one. Pass it tensor.as_subclass(torch.Tensor)."
)
_COLLECTS_GRADIENT = (
    "dp_patch: {}() cannot edit a tensor that keeps its gradient in .grad, and was used while its rows lay on several "
    "devices. Call the method without the underscore, and go on with its result."
)
_EDITS_OF_SHAPE = frozenset(
    getattr(Tensor, f"{name}_")
    for name in ("t", "transpose", "swapaxes", "swapdims", "squeeze", "unsqueeze", "as_strided", "detach")
)

# The stand-ins that a graph may lead to, by their ids.
_guarded: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()
# For each running backward, what counts the edges of its graph. A hook runs on a device's thread, where nothing tells
# from which tensors its backward has started.
_running: set[Callable[[], Mapping[tuple[Any, int], int]]] = set()


def run_below_autograd(operator: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    """For ``__torch_dispatch__``: run a kernel on the whole tensors."""
    refusal = _NATIVE_CODE.format(operator)

    def plain(tensor: Tensor) -> Tensor:
        if not is_stand_in(tensor):
            return tensor
        with _torch.above_autograd():
            whole: Tensor = whole_of(uncovered(tensor))
            if operator not in _torch.SHAPE_BLIND and _torch.native_attribute(tensor, "shape") != whole.shape:
                _refuse(_RESHAPED.format(operator))
            if whole.requires_grad:
                guard_gradients([tensor], refusal)
                if torch.is_grad_enabled() and not _torch.native_attribute(tensor, "requires_grad"):
                    _refuse(refusal)
        return whole

    subclasses.refuse_native_code()
    plain_args, plain_kwargs = map_operands(plain, (args, kwargs))
    result = operator(*plain_args, **plain_kwargs)
    return args[0] if args and result is plain_args[0] and is_stand_in(args[0]) else result


def check_edit_of_shape(function: Any, args: Sequence[Any]) -> None:
    """torch goes on collecting ``.grad`` in the old shape after these, and the parts' share of it would be left out."""
    if function in _EDITS_OF_SHAPE and args and is_stand_in(args[0]):
        parts = args[0]._parts
        if parts.state < IN_GRAPH or not parts.requires_grad or parts.was_edited:
            return
        first = parts.tensors[0]
        if first.retains_grad or (first.is_leaf and function is not Tensor.detach_):
            _refuse(_COLLECTS_GRADIENT.format(function.__name__))


def guard_gradients(tensors: Sequence[Tensor], refusal: str) -> None:
    """Raise if a gradient ever arrives at the empty stand-in of one of these."""
    for tensor in tensors:
        if is_stand_in(tensor) and _torch.native_attribute(tensor, "requires_grad"):
            with _torch.natively():
                if not (_torch.native_attribute(tensor, "grad_fn") or _torch.gradient_hooks_of(tensor)):
                    Tensor.register_hook(tensor, functools.partial(_refuse, refusal))
                    _guarded[id(tensor)] = tensor


def check_backward(wrapped: Function, /, outputs: Any, seeds: Any, *args: Any, **kwargs: Any) -> Any:
    """Keep the engine away from stand-ins, at which a gradient would end without a trace.

    Their hooks are not enough. Towards chosen inputs, the engine leaves out each node that seems not to lead there.
    """
    if live:
        outputs, seeds = map_operands(whole_of, (outputs, seeds))
        if inputs := args[2] if len(args) > 2 else kwargs.get("inputs"):
            reached = [leaf for leaf in _torch.leaves_behind(outputs) if id(leaf) in _guarded] if _guarded else []
            if has_stand_in(inputs) or any(_torch.depends_on([whole_of(leaf)], inputs) for leaf in reached):
                _refuse(_NATIVE_CODE.format("an operator"))
    edges = functools.cache(functools.partial(_torch.edges_behind, outputs))  # only a late hook asks for them
    try:
        _running.add(edges)
        return wrapped(outputs, seeds, *args, **kwargs)
    finally:
        _running.discard(edges)


def gradients_due_at(edge: tuple[Any, int]) -> float:
    """At most how many gradients the running backward brings to this input of a node. Infinite if we have missed it."""
    return max((edges()[edge] for edges in _running.copy()), default=math.inf)


def _refuse(refusal: str, gradient: object = None) -> NoReturn:
    raise RuntimeError(refusal)


def is_refusal(error: BaseException) -> bool:
    """Whether native code has been denied a spread tensor. A library may have raised an error of its own from that."""
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    return any(words in str(cause) for cause in causes for words in ("dp_patch: native code", *_torch.REFUSALS))


def show_to_recorders(tensors: Sequence[Tensor]) -> None:
    """Make the spread ones whole, and tell the graph that is being recorded that each is still the same tensor."""
    for tensor in tensors:
        if is_stand_in(tensor):
            _torch.record_as_same(tensor, whole_for_tracer(tensor))


def make_subclass(wrapped: Function, /, cls: type, data: Any, *args: Any, **kwargs: Any) -> Any:
    """``Tensor._make_subclass``, which can give no other class to what ``__torch_dispatch__`` returns."""
    return wrapped(cls, whole_of(data), *args, **kwargs)


@functools.wraps(object.__setattr__)
def set_attribute(tensor: Tensor, name: str, value: Any) -> None:
    """``Tensor.__setattr__``. torch would take the memory of an assigned tensor without asking its class."""
    if is_stand_in(value) and not is_stand_in(tensor) and name in ("data", "grad"):
        value = whole_of(value)
    super(Tensor, tensor).__setattr__(name, value)


def make_all_real() -> None:
    """Give every spread tensor memory and a history of its own, so that it works without any of our patches."""
    for tensor in all_spread():
        whole = whole_of(uncovered(tensor))
        is_tied = _torch.native_attribute(tensor, "grad_fn") is not None
        with _torch.natively():
            if not is_tied and whole.is_inference() == Tensor.is_inference(tensor):
                with torch.inference_mode(whole.is_inference()), torch.enable_grad():
                    Tensor.requires_grad_(tensor, False)
                    _torch.forget_accumulator(tensor)
                    _torch.set_data(tensor, whole.detach())
                    if whole.requires_grad:
                        _torch.tie(tensor, whole)
        live.pop(id(tensor), None)
    _guarded.clear()
    devices_in_use.clear()
