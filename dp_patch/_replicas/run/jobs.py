"""Running forwards side by side with the caller's settings, and reporting their failures as stock does."""

import contextlib
import functools
import re
import traceback
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from dp_patch import _python, _torch
from dp_patch._common.warnings import EXACT_REMEDY, add_note
from dp_patch._replicas.run import workers
from dp_patch._replicas.running import RunningReplica, current
from dp_patch._replicas.state.batch import Devices, Shard

# For `verify`: it is given (rank, number of replicas, function, *args, **kwargs) on each replica's thread.
observer: ContextVar[Callable[..., Any] | None] = ContextVar("observer", default=None)

_DEVICE_MISMATCH = "same device|different device|on device|on the CPU or on the same|should be the same"
_ABOUT_DEVICES = f"""dp_patch: each replica runs on a device of its own, which may be the cause.
  {EXACT_REMEDY}
  If a list or dict of the model holds tensors, give each replica its own: dp_patch.declare(net, name="local")
  If it holds layers, they are not replicated. Keep them in an nn.ModuleList or nn.ModuleDict.
  If an attribute refers to the model but must stay on device 0: dp_patch.declare(net, name="stock")"""
_SHAPE_MISMATCH = "size|shape|dimension|broadcast|out of bounds|index out of range in"
_ABOUT_SHAPES = f"""dp_patch: each replica gets only a shard of each tensor argument, which may be the cause.
  {EXACT_REMEDY}
  If an attribute has a row for each sample, split it along that axis: dp_patch.declare(net, name=dp_patch.Split(dim))
  If the forward keeps such a value from call to call, reset it when the batch size changes."""


class Forwards:
    """The forwards of one call. It is made on the calling thread, whose settings each of them takes on.

    Attributes:
        outputs, errors: what each has returned or raised, by its number.
    """

    def __init__(self, devices: Devices) -> None:
        self.outputs: list[Any] = [None] * len(devices)
        self.errors: dict[int, BaseException] = {}
        self._devices = devices
        self._streams = [torch.accelerator.current_stream(device.index) for device in devices]
        self._grad = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._autocast = {kind: _torch.autocast_state(kind) for kind in (devices[0].type, "cpu")}
        self._autocast_cache = torch.is_autocast_cache_enabled()
        self._default_device = _torch.default_device()

    def run_all(
        self,
        calls: Sequence[Callable[..., Any]],
        shards: Sequence[Shard],
        replicas: Sequence[RunningReplica | None],
        first_runs_here: bool,
    ) -> None:
        jobs: list[workers.Job] = []
        for number, (call, (args, kwargs), replica) in enumerate(zip(observed(calls), shards, replicas, strict=True)):
            forward = functools.partial(call, *args, **kwargs)
            jobs.append(functools.partial(self._run_one, number, replica, forward, first_runs_here and number == 0))
        here = [jobs.pop(0)] if first_runs_here else []
        workers.run_all(jobs, self._devices[len(here) :], here)

    def _run_one(self, number: int, replica: RunningReplica | None, forward: workers.Job, is_here: bool) -> None:
        device = self._devices[number]
        outer = current.replica
        try:
            current.replica = replica
            with contextlib.ExitStack() as stack:
                if is_here:  # the calling thread gets its current device back afterwards
                    stack.enter_context(_torch.on_device(device))
                self._take_on_settings(number, stack)
                self.outputs[number] = forward() if is_here else _python.watched_like_a_new_thread(forward)
        except Exception as error:
            self.errors[number] = _as_stock_reports(error, f"in replica {number} on device {device.index}")
        except BaseException as error:  # stock loses these, and raises a KeyError instead
            traceback.clear_frames(error.__traceback__)
            self.errors[number] = error
        finally:
            current.replica = outer
            del self, replica, forward  # a traceback may keep this frame

    def _take_on_settings(self, number: int, stack: contextlib.ExitStack) -> None:
        """Everything is set anew, whatever an earlier forward has left on this thread."""
        torch.accelerator.set_stream(self._streams[number])  # which makes its device current too
        if self._inference:
            stack.enter_context(torch.inference_mode())
        torch.set_grad_enabled(self._grad)
        if (default := self._default_device) is not None:
            own_default = self._devices[number] if default == self._devices[0] else default
            stack.enter_context(_torch.with_default_device(own_default))
        torch.set_autocast_cache_enabled(self._autocast_cache)
        for kind, (enabled, dtype) in self._autocast.items():
            torch.set_autocast_dtype(kind, dtype)  # a bare `torch.autocast` in the forward starts from it
            if enabled or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype, enabled))


def observed(calls: Sequence[Callable[..., Any]]) -> Sequence[Callable[..., Any]]:
    if (through := observer.get()) is None or len(calls) < 2:
        return calls
    return [functools.partial(through, rank, len(calls), call) for rank, call in enumerate(calls)]


def _as_stock_reports(error: Exception, where: str) -> BaseException:
    """A new exception of the same type with the traceback as text, so that the failed call's tensors are freed."""
    try:
        _torch.capture_exception(where)()
    except Exception as report:
        traceback.clear_frames(report.__traceback__)
        report.__context__ = None
        return report.with_traceback(None)
    return error


def note_usual_causes(error: BaseException) -> None:
    """If one of several replicas has failed on a device or a shape."""
    if not isinstance(error, RuntimeError | ValueError | IndexError | AssertionError) or _torch.is_out_of_memory(error):
        return
    # The message that stock builds has the whole traceback in it. Its source lines must not count.
    message = re.split(rf"\n(?:\S+\.)?{type(error).__name__}: ", str(error))[-1]
    if re.search(_DEVICE_MISMATCH, message, re.IGNORECASE):
        add_note(error, _ABOUT_DEVICES)
    elif re.search(_SHAPE_MISMATCH, message, re.IGNORECASE):
        add_note(error, _ABOUT_SHAPES)
