"""The ways out of Python that pass by ``__torch_function__``: TorchScript, ``torch.func`` and ``torch.compile``."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from dp_patch import _torch
from dp_patch._common.arguments import map_arguments, tensors_among
from dp_patch._exact.scope import current_mode, current_scope, paused
from dp_patch._sharded.dispatch import make_whole
from dp_patch._sharded.tensor import live, parts_of, whole_of


def run_whole(operator: object, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run code that cannot take spread tensors, and whose edits we do not see."""
    scope = current_scope()
    with paused():
        args, kwargs = map_arguments(lambda tensor: make_whole(tensor, operator, scope), (args, kwargs))
        try:
            return function(*args, **kwargs)
        finally:
            scope.note_write(tensors_among((args, kwargs)))


def enter_script(wrapped: Callable[..., Any], script: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not live and current_mode() is None:
        return wrapped(script, *args, **kwargs)
    if type(script).__name__ == "ScriptFunction" and any(map(parts_of, args)):
        rows = itertools.zip_longest(args, _only_measured_by(script)[: len(args)])
        args = tuple(_blank_like(arg) if is_measured and parts_of(arg) else arg for arg, is_measured in rows)
    return run_whole(f"TorchScript {script.name}", wrapped, (script, *args), kwargs)


_only_measured_by = functools.lru_cache(maxsize=64)(_torch.only_measured_by)


def _blank_like(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(()).expand(tensor.shape)


def enter_transform(wrapped: Callable[..., Any], tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    if live:
        with paused():
            tensor = whole_of(tensor)
    return wrapped(tensor, *args, **kwargs)


def switch_compiler(wrapped: Callable[..., Any], callback: Any, /, *args: Any) -> Any:
    """In an exact call a compiled function runs as plain Python, which can be shared out."""
    mode = current_mode() if callback else None
    if mode is None:
        return wrapped(callback, *args)
    _torch.count_as_compiled()
    mode.scope.log.warn_unshared(
        "compile",
        "uses torch.compile, which an exact call cannot share out, so it runs uncompiled",
        'The result is right. To keep the compiled kernels, use mode="replicas".',
    )
    return wrapped(None, *args)
