"""Checkpoints that are not reentrant. torch's own machinery stays; its recomputation joins the call, one at a time.

The reentrant kind is an ``autograd.Function``, and needs nothing more than those get.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dp_patch._exact.scope import CallScope, current_scope
from dp_patch._sharded import parts, randomness
from dp_patch._sharded.tensor import Sharded, live

# Each device's backward thread asks for the same recomputation, and that borrows the generators.
_recomputing = threading.RLock()


def make_hooks(wrapped: Callable[..., None], hooks: Any, frame: Any, /, *args: Any, **kwargs: Any) -> None:
    wrapped(hooks, frame, *args, **kwargs)
    scope = current_scope()
    if live or isinstance(scope, CallScope):
        hooks.unpack_hook = functools.partial(_one_at_a_time, hooks.unpack_hook)
        surroundings = scope.resumed if isinstance(scope, CallScope) else contextlib.nullcontext
        frame.recompute_fn = functools.partial(_recompute, frame.recompute_fn, surroundings, parts.now())


@dataclass
class _Packed:
    tensor: Sharded


def packed(inputs: Sequence[Any]) -> list[Any]:
    """Saved as a tensor, a spread input may come back whole, and the recomputation would take other steps."""
    return [_Packed(value) if type(value) is Sharded else value for value in inputs]


def save_inputs(wrapped: Callable[..., None], frame: Any, /, *inputs: Any) -> None:
    wrapped(frame, *packed(inputs))


def _one_at_a_time(unpack: Callable[[Any], Any], packed: Any) -> Any:
    with _recomputing:
        return unpack(packed)


def _recompute(function: Callable[..., Any], surroundings: Callable[[], Any], moment: int, /, *args: Any) -> None:
    # A backward inside it must not wait for the other devices' threads, which are waiting for us.
    with (
        torch.autograd.set_multithreading_enabled(False),
        parts.spread_as_at(moment),
        surroundings(),
        randomness.recorded(anew=True),
    ):
        function(*(arg.tensor if type(arg) is _Packed else arg for arg in args))
