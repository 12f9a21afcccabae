"""Copying a model and its arguments, so that a call of the copy leaves the model alone."""

import contextlib
import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _python, _torch
from dp_patch._common.arguments import Arguments, map_arguments
from dp_patch._common.values import is_tensor
from dp_patch._common.walk import TooLarge, tensors_in
from dp_patch._replicas.references import Tracer, Translator
from dp_patch._replicas.state.hidden import hidden_in
from dp_patch._replicas.state.module_data import stored_of
from dp_patch._verify.calls import ComparedCall, NotCompared

_LAST_DIGIT = 1e-7  # of float32
_CANNOT_COPY = (
    "the model or an argument cannot be copied. "
    "Remove what copy.deepcopy refuses for this call, or leave it out in the class's __getstate__."
)

# By a framework's class: `complete(module, copy, call)`, which supplies what a copy of such a module lacks.
completers: dict[type, Callable[[Any, Any, ComparedCall], None]] = {}
shared_names: set[str] = set()  # of attributes that hold a framework's run, which is not copied
_copies: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def copy_of(call: ComparedCall) -> tuple[nn.Module, Arguments]:
    """Deep copies of the model and the arguments, without graphs, in which closures point at the copy too."""
    free_copies()
    modules = _torch.modules_of(call.model)
    memo: dict[int, Any] = {}
    with _torch.outside_inference_mode(grad=False):
        for tensor in _tensors_with_graph(call.arguments):
            with torch.enable_grad():  # it stays an inner node, which the forward may edit in place
                memo[id(tensor)] = tensor.detach().clone().requires_grad_().clone()
        for module in modules:
            _stand_in_for_uncopyable(module, memo)
            if isinstance(module, tuple(completers)):
                memo.update((id(value), value) for value in map(vars(module).get, shared_names))
        try:
            model, arguments = copy.deepcopy((call.model, call.arguments), memo)
        except Exception as error:
            raise NotCompared(_CANNOT_COPY) from error
        if not _torch.modules_by_id(model).keys().isdisjoint(map(id, modules)):
            raise NotCompared("a module cannot be copied: its __deepcopy__ returns the module itself. Remove that.")
        pairs = [(module, memo[id(module)]) for module in modules if id(module) in memo]
        for module, copied in pairs:
            _copy_replicas_values(module, copied, memo)
    for weight, own in zip(_torch.parameters_of(call.model), _torch.parameters_of(model), strict=False):
        vars(own).update(vars(weight))  # which a parameter's copy leaves out
        with contextlib.suppress(Exception):  # then they are shared
            vars(own).update(copy.deepcopy(vars(weight), memo))
        own.requires_grad = weight.requires_grad  # which TorchScript's does
    _lead_closures_to_the_copy([copied for _, copied in pairs], memo)
    for module, copied in pairs:
        _copies.add(copied)
        if isinstance(copied, nn.RNNBase):
            copied.dropout = 0.0  # cuDNN draws for it from a state of its own
        for kind, complete in completers.items():
            if isinstance(module, kind):
                complete(module, copied, call)
    return model, arguments


def free_copies() -> None:
    """A copy that refers to itself would keep its device memory until the next collection."""
    if _copies:
        _python.collect_garbage()
        _copies.clear()


def in_float64(model: nn.Module, arguments: Any, seed: int) -> Any:
    """Convert a copy in place, and return its arguments converted. The digits that this adds are drawn from the seed.

    That takes the call off any tie, such as a ReLU's input of exactly zero, which rounding decides even in float64.
    Whole numbers among the arguments are masks and labels, and stay whole.
    """
    generator = torch.Generator().manual_seed(seed)

    def digits_for(tensor: Tensor) -> Tensor:
        digits = torch.rand(tensor.shape, generator=generator, dtype=torch.float64, device="cpu")
        return digits.to(tensor.device) * _LAST_DIGIT

    def convert(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        wide = tensor.double()
        return wide * (1 - digits_for(wide) * (wide != wide.round()))

    with _torch.outside_inference_mode(grad=True):
        for weight in _torch.parameters_of(nn.Module.double(model)):
            if weight.is_floating_point() and not _torch.is_uninitialized(type(weight)):
                weight.data += digits_for(weight)
        return map_arguments(convert, arguments, in_objects=True)


def _stand_in_for_uncopyable(module: nn.Module, memo: dict[int, Any]) -> None:
    """``deepcopy`` refuses tensors that have a graph, and lazy buffers."""
    for value in (*vars(module).values(), *(stored.parts for stored in stored_of(module).values())):
        for tensor in _tensors_with_graph(value):
            memo.setdefault(id(tensor), tensor.detach().clone())
    for buffer in _torch.own_weights(module).values():
        if isinstance(buffer, nn.UninitializedBuffer):
            memo[id(buffer)] = nn.UninitializedBuffer(device=buffer.data.device, dtype=buffer.dtype)  # type: ignore[call-arg]


def _tensors_with_graph(value: Any) -> list[Tensor]:
    return [found for found in (*tensors_in(value).values(), *hidden_in(value)) if is_tensor(found) and found.grad_fn]


def _copy_replicas_values(module: nn.Module, copied: nn.Module, memo: dict[int, Any]) -> None:
    """A deep copy has only what the source shows, and the next call on replicas may start from their own values."""
    for name, own in stored_of(copied).items():
        stored = stored_of(module)[name]
        if stored.catch_up_with(vars(module)[name]) and all(entry.axis is None for entry in stored.recent):
            own.parts = [copy.deepcopy(part, memo) for part in stored.parts]


def _lead_closures_to_the_copy(modules: list[nn.Module], memo: dict[int, Any]) -> None:
    """``deepcopy`` shares functions, with all that they close over."""
    tracer = Tracer(lambda node: memo.get(id(node), node) is not node)
    translator = Translator(lambda node: memo[id(node)])
    for attributes in map(vars, modules):
        for name, value in list(attributes.items()):
            with contextlib.suppress(TooLarge):
                if name not in _torch.REGISTRIES and tracer.trace(value):
                    attributes[name] = translator.translate(value, tracer)
