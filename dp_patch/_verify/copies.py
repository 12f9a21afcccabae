"""Copying a model and its arguments, so that a call of the copy leaves the model alone."""

import contextlib
import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _python, _torch
from dp_patch._common.arguments import tensors_among
from dp_patch._common.values import is_atomic, is_tensor
from dp_patch._common.walk import TooLarge, tensors_in
from dp_patch._replicas.references import Tracer, Translator
from dp_patch._replicas.state.hidden import hidden_in
from dp_patch._replicas.state.module_data import stored_of
from dp_patch._replicas.tracker import REGISTRIES

_completers: dict[type, Callable[[Any, Any], None]] = {}
_copies: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class CannotCopy(Exception):
    """The model or an argument cannot be copied. The message names the part at fault."""


def complete_copies_of(kind: type, complete: Callable[[Any, Any], None]) -> None:
    """Have ``complete(module, copy)`` supply what a framework's module of this class lacks once it is copied."""
    _completers[kind] = complete


def copy_of(model: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """Deep copies without graphs, in which closures point at the copy too."""
    free_copies()
    with _torch.outside_inference_mode(grad=False):
        memo = _without_graphs(model, (args, kwargs))
        try:
            copies: tuple[Any, Any, Any] = copy.deepcopy((model, args, kwargs), memo)
        except Exception as error:
            if _torch.is_out_of_memory(error):
                raise
            raise CannotCopy(f"{_first_uncopyable(model, args, kwargs)} ({error!r:.200})") from error
        for weight, twin in zip(_torch.parameters_of(model), _torch.parameters_of(copies[0]), strict=False):
            vars(twin).update(vars(weight))  # which a parameter's copy leaves out
            twin.requires_grad = weight.requires_grad  # which TorchScript's does
    modules = _torch.modules_by_id(model)
    pairs = [(module, memo[key]) for key, module in modules.items() if key in memo]
    if len(pairs) < len(modules) and modules.keys() & _torch.modules_by_id(copies[0]):
        raise CannotCopy("a module whose deep copy is the module itself")
    for module, twin in pairs:
        _copy_replicas_values(module, twin, memo)
    _lead_closures_to_the_copy([twin for _, twin in pairs], memo)
    for kind, complete in _completers.items():
        for module, twin in pairs:
            if isinstance(module, kind):
                complete(module, twin)
    _copies.update(twin for _, twin in pairs)
    return copies


def free_copies() -> None:
    """Collect the earlier copies. One that refers to itself would keep its device memory until the next collection."""
    if _copies:
        _python.collect_garbage()
        _copies.clear()


def _without_graphs(model: nn.Module, arguments: Any) -> dict[int, Any]:
    """A memo for ``deepcopy``, which refuses tensors that have a graph, and lazy buffers."""
    values = [value for module in _torch.modules_of(model) for value in vars(module).values() if not is_atomic(value)]
    held = [tensor for value in values for tensor in (*tensors_in(value).values(), *hidden_in(value))]
    given = [*tensors_among(arguments), *hidden_in(arguments)]
    memo = {id(tensor): tensor.detach().clone() for tensor in held if _has_graph(tensor)}
    lazy = (
        buffer for buffer in _torch.weights_of(model, [_torch.BUFFERS]) if isinstance(buffer, nn.UninitializedBuffer)
    )
    memo |= {id(buffer): nn.UninitializedBuffer(device=buffer.data.device, dtype=buffer.dtype) for buffer in lazy}  # type: ignore[call-arg]
    with torch.enable_grad():  # an argument stays an inner node, which the forward may edit in place
        return memo | {
            id(value): value.detach().clone().requires_grad_().clone() for value in given if _has_graph(value)
        }


def _has_graph(value: Any) -> bool:
    return is_tensor(value) and not value.is_leaf


def _first_uncopyable(model: nn.Module, args: Any, kwargs: Any) -> str:
    members: list[nn.Module | Tensor] = [*_torch.modules_of(model), *_torch.weights_of(model)]
    memo = _without_graphs(model, (args, kwargs)) | {id(member): member for member in members}
    values = {
        f"the attribute `{path}.{name}`".replace("`.", "`").replace("`module.", "`"): value
        for path, module in _torch.named_modules(model)
        for name, value in vars(module).items()
        if name not in (*REGISTRIES, _torch.NON_PERSISTENT)
    }
    values |= {f"the argument `{key}`": value for key, value in (*enumerate(args), *kwargs.items())}
    for description, value in values.items():
        try:
            copy.deepcopy(value, memo)
        except Exception:
            return description
    return "the model"


def _copy_replicas_values(module: nn.Module, twin: nn.Module, memo: dict[int, Any]) -> None:
    """Give the twin the values that replicas have stored on the module.

    A deep copy has only what the source shows, and the next call may start from more.
    """
    for name, copied in stored_of(twin).items():
        stored = stored_of(module)[name]
        if stored.catch_up_with(vars(module)[name]) and all(entry.axis is None for entry in stored.recent):
            for tensor in (*tensors_in(stored.parts).values(), *hidden_in(stored.parts)):
                if _has_graph(tensor):
                    memo.setdefault(id(tensor), tensor.detach().clone())
            with _torch.outside_inference_mode(grad=False):
                copied.parts = [copy.deepcopy(part, memo) for part in stored.parts]


def _lead_closures_to_the_copy(modules: list[nn.Module], memo: dict[int, Any]) -> None:
    """Make the copy's closures refer to the copy. ``deepcopy`` shares functions, with all that they close over."""
    tracer = Tracer(lambda node: memo.get(id(node), node) is not node)
    translator = Translator(lambda node: memo[id(node)])
    for attributes in map(vars, modules):
        for name, value in list(attributes.items()):
            with contextlib.suppress(TooLarge):
                if not is_atomic(value) and name not in REGISTRIES and tracer.trace(value):
                    attributes[name] = translator.translate(value, tracer)
