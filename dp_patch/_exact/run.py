"""Running the user's function inside an exact call."""

from collections.abc import Callable
from typing import Any

from dp_patch import _torch
from dp_patch._common.arguments import map_arguments
from dp_patch._common.warnings import add_note
from dp_patch._exact import entries
from dp_patch._exact.model import Model
from dp_patch._exact.scope import CallScope
from dp_patch._sharded.tensor import NO_MEMORY, whole_of


def run(function: Callable[..., Any], args: Any, kwargs: Any, scope: CallScope, model: Model) -> Any:
    if obstacle := _obstacle_in(model):
        scope.log.warn_unshared("obstacle", *obstacle)
        with scope.active():
            return entries.run_whole("the call", function, args, kwargs)
    try:
        if _torch.is_in_unseen_function():  # as under a reentrant checkpoint, whose outputs get their graph in C++
            with scope.active(), _torch.seen_function():
                output = function(*args, **kwargs)
            return map_arguments(whole_of, output, in_objects=True)
        with scope.active():
            return function(*args, **kwargs)
    except RuntimeError as error:
        if _torch.REFUSED_POINTER in str(error):
            add_note(error, NO_MEMORY)
        raise


def _obstacle_in(model: Model) -> tuple[str, str] | None:
    """Why the whole call has to run on device 0, and what to do about it."""
    if _torch.is_tracing():
        return "is being traced, so this exact call runs on one device", "Trace the wrapped module itself."
    if _torch.is_scripted(type(model.source)):
        return (
            "is TorchScript, which an exact call runs on one device",
            'Wrap the module that it was made from, or use mode="replicas".',
        )
    if any(map(_torch.has_old_backward_hook, model.modules.values())):
        return (
            "runs on one device in an exact call, because a module has a hook from register_backward_hook()",
            "Use register_full_backward_hook() instead.",
        )
    return None
