"""Checkpoints that are not reentrant. torch's own machinery stays; its recomputation joins the call, one at a time.

The reentrant kind is an ``autograd.Function``, and needs nothing more than those get.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dp_patch import _python, _torch
from dp_patch._exact.scope import current_scope, resumption
from dp_patch._sharded import parts
from dp_patch._sharded.scope import OUTSIDE
from dp_patch._sharded.tensor import devices_in_use, is_stand_in, live


def make_hooks(wrapped: Callable[..., None], hooks: Any, frame: Any, /, *args: Any, **kwargs: Any) -> None:
    """Put our unpack hook on a checkpoint that is starting.

    One that has nothing to do with spread tensors runs as it would without us.
    """
    wrapped(hooks, frame, *args, **kwargs)
    hooks.unpack_hook = unpack = _Unpack(hooks.unpack_hook, frame)
    scope = current_scope()
    devices = devices_in_use.copy() if live else ()  # its function may reach any spread tensor
    # Some releases do not let an exact call find the checkpoints around it, so there each has to be prepared now.
    if scope is not OUTSIDE or devices or not _torch.CAN_MAP_UNPACK_HOOKS:
        unpack.serve_several_devices(resumption(scope, devices))


def join_open_checkpoints(devices: Sequence[torch.device]) -> None:
    """At the start of an exact call: prepare the checkpoints that it runs inside of."""

    def joined(unpack: Callable[[Any], Any]) -> Callable[[Any], Any]:
        if type(unpack) is not _Unpack and (frame := _torch.checkpoint_frame_of(unpack)):  # it began before our patch
            unpack = _Unpack(unpack, frame)
        if type(unpack) is _Unpack:
            unpack.serve_several_devices(resumption(OUTSIDE, devices))
        return unpack

    _torch.map_unpack_hooks(joined)


class _Unpack:
    """Stands for the hook with which a backward asks a checkpoint for a saved tensor."""

    _takes_turns = False

    def __init__(self, unpack: Callable[[Any], Any], frame: Any) -> None:
        self._unpack = unpack
        self._frame = frame
        self._began_at = parts.now()
        self._made_in_backward = _torch.current_backward()

    def serve_several_devices(self, surroundings: Callable[[], Any]) -> None:
        """Make the devices' backward threads take turns, and recompute inside ``surroundings``."""
        if not self._takes_turns:
            self._takes_turns = True
            frame = self._frame
            frame.recompute_fn = functools.partial(_recompute, frame.recompute_fn, surroundings, self._began_at)

    def __call__(self, packed: Any) -> Any:
        backward = _torch.current_backward()
        if not self._takes_turns or backward < 0:
            return self._unpack(packed)
        if self._made_in_backward >= 0:  # by a reentrant checkpoint, whose own backward is a piece of that one
            backward = self._made_in_backward
        # One device would run this backward on one thread. Here each device's asks for the same recomputation, or
        # for that of another branch, and each of those borrows the generators. No other backward waits for them.
        with _python.lock_for("backward", backward):
            return self._unpack(packed)


@dataclass
class _Packed:
    tensor: torch.Tensor


def packed(inputs: Sequence[Any]) -> list[Any]:
    """Box the spread tensors among a checkpoint's inputs, so that they are not saved as tensors.

    Saved as a tensor, one may come back whole, and the recomputation would take other steps.
    """
    return [_Packed(value) if is_stand_in(value) else value for value in inputs]


def save_inputs(wrapped: Callable[..., None], frame: Any, /, *inputs: Any) -> None:
    wrapped(frame, *packed(inputs))


def _recompute(function: Callable[..., Any], surroundings: Callable[[], Any], moment: int, /, *args: Any) -> None:
    # A backward inside it must not wait for the other devices' threads, which are waiting for us.
    with torch.autograd.set_multithreading_enabled(False), parts.spread_as_at(moment), surroundings():
        function(*(arg.tensor if type(arg) is _Packed else arg for arg in args))
