"""The ways out of Python that pass by ``__torch_function__``: TorchScript, ``torch.func``, the compiler, and more."""

import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from dp_patch import _torch
from dp_patch._common.arguments import Arguments, map_arguments, tensors_among
from dp_patch._exact.scope import current_mode, current_scope, paused
from dp_patch._sharded.dispatch import make_whole
from dp_patch._sharded.operands import Function, find
from dp_patch._sharded.scope import OUTSIDE
from dp_patch._sharded.tensor import (
    StandIn,
    has_stand_in,
    is_stand_in,
    live,
    parts_of,
    whole_of,
    whole_with_attributes,
)

# The compiler takes this thread's modes away, and with them the way to its call.
_compiling_in = contextvars.ContextVar("dp_patch_compiling_in", default=OUTSIDE)


def run_whole(operator: object, function: Function, arguments: Arguments, *, code: object = None) -> Any:
    """Run code that cannot take spread tensors, and whose edits we do not see.

    Args:
        code: the lasting object that it is known by, if its work is to be counted.
    """
    scope = current_scope()
    with paused():
        arguments = map_arguments(lambda tensor: make_whole(tensor, operator, scope), arguments)
        tensors = tensors_among(arguments)
        try:
            result, amount = scope.log.tally(code, function, arguments)
            scope.log.add_unshared(amount, operator, tensors)
            return result
        finally:
            scope.note_write(tensors, by_unknown_code=True)


def enter_native(wrapped: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Give whole tensors to a function that reads or keeps its arguments without asking their class."""
    if current_mode() or (live and has_stand_in(find((args, kwargs), Tensor))):
        return run_whole(wrapped, wrapped, Arguments(args, kwargs))
    return wrapped(*args, **kwargs)


def swap_tensors(wrapped: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """The call must forget both tensors first: torch refuses one to which there is a weak reference."""
    tensors = find((args, kwargs), Tensor)
    if has_stand_in(tensors):
        raise RuntimeError(
            "dp_patch: swap_tensors() cannot exchange a tensor whose rows lie on several devices. Swap "
            "tensor.as_subclass(torch.Tensor).clone() instead."
        )
    scope = current_scope()
    with paused():
        scope.note_write(tensors, by_unknown_code=True)
    wrapped(*args, **kwargs)


def enter_script(wrapped: Function, script: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not live and current_mode() is None:
        return wrapped(script, *args, **kwargs)
    if type(script).__name__ == "ScriptFunction" and any(map(parts_of, args)):
        # DeBERTa has scripted functions in each layer that only ask for sizes. They need no gather.
        measured = _torch.only_measured_by(script)
        args = tuple(
            arg.new_zeros(()).expand(arg.shape) if place in measured and parts_of(arg) else arg
            for place, arg in enumerate(args)
        )
    return run_whole(f"TorchScript {script.name}", wrapped, Arguments((script, *args), kwargs), code=script)


def enter_transform(wrapped: Function, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    if live:
        with paused():
            tensor = whole_of(tensor)
    return wrapped(tensor, *args, **kwargs)


def build_compiler_input(wrapped: Function, builder: Any, value: Any) -> Any:
    """Let compiled code take the whole tensor for a spread one, on every run and however it comes by it."""
    if is_stand_in(value):
        return _torch.build_input_from(builder, value, _attribute_for_compiler())
    return wrapped(builder, value)


@functools.cache
def _attribute_for_compiler() -> str:
    """The name under which compiled code finds the whole tensor. It is added once the compiler is loaded."""
    StandIn._compiler_input = property(_torch.never_compiled(_whole_for_compiler))  # type: ignore[attr-defined]
    return "_compiler_input"


def _whole_for_compiler(tensor: StandIn) -> Tensor:
    make_whole(tensor, "compiled code", _compiling_in.get())
    return whole_with_attributes(tensor)


def compile_operator(wrapped: Callable[[], Iterator[None]], /) -> Iterator[None]:
    """``torch.cond`` and its kin need the compiler, which finds the tensors that their functions close over."""
    token = _compiling_in.set(current_scope())
    try:
        with paused():
            yield from wrapped()
    finally:
        _compiling_in.reset(token)


def switch_compiler(wrapped: Function, callback: Any, /, *args: Any) -> Any:
    """In an exact call a compiled function runs as plain Python, which can be shared out.

    Where the call is paused, as on the parts of a rowwise function, all tensors are plain and it stays compiled.
    """
    mode = current_mode() if callback else None
    if mode is None or mode.is_paused:
        return wrapped(callback, *args)
    _torch.count_as_compiled()
    mode.scope.log.add_obstacle(
        "compile",
        "uses torch.compile, which an exact call cannot share out, so it runs uncompiled",
        "The result is right. If the compiled function or module treats rows independently, dp_patch.rowwise() of it "
        "keeps it compiled.",
    )
    return wrapped(None, *args)
