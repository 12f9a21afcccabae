"""The ways into torch's backward engine."""

from typing import Any

import torch
from torch import Tensor

from dp_patch._exact.scope import current_mode
from dp_patch._sharded.operands import Function, find
from dp_patch._sharded.tensor import is_stand_in


def on_one_thread_if_partial(wrapped: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A backward towards chosen inputs, such as ``autograd.grad``, runs on one thread.

    In such a backward, the node of an in-place edit of a view adds to a table that the other devices' threads are
    reading, without a lock. About one gradient in a hundred then comes out wrong, with no error.
    """
    if not (args[4] if len(args) > 4 else kwargs.get("inputs")):
        return wrapped(*args, **kwargs)
    with torch.autograd.set_multithreading_enabled(False):
        return wrapped(*args, **kwargs)


def start(wrapped: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Hand ``torch.autograd.backward`` to ``__torch_function__``, in the releases that do not, such as 2.6.

    They would start from a spread tensor's empty stand-in.
    """
    operands = find((args, kwargs), Tensor)
    spread = list(filter(is_stand_in, operands))
    is_ours = bool(spread) or current_mode() is not None
    # Where the program has turned `__torch_function__` off, the patch on the engine's entry makes the tensors whole.
    if not is_ours or not torch.overrides.has_torch_function(operands):
        return wrapped(*args, **kwargs)
    named = dict(zip(_PARAMETERS, args, strict=False), **kwargs)
    return torch.overrides.handle_torch_function(torch.autograd.backward, spread, named.pop("tensors"), **named)


_PARAMETERS = ("tensors", "grad_tensors", "retain_graph", "create_graph", "grad_variables", "inputs")
