"""Threads that outlive the call, because cuDNN keeps its plans per thread."""

import atexit
import contextlib
import contextvars
import os
import threading
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import TypeVar

import torch

from dp_patch import _python, _torch

Job = Callable[[], None]  # must not raise
Result = TypeVar("Result")

_GRACE_AT_EXIT = 2.0  # seconds


class CallerState:
    """The thread-local settings of the caller, to be taken on by a replica's thread."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._streams = {device: torch.accelerator.current_stream(device.index) for device in devices}
        self._grad, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._autocast = {kind: _torch.autocast_state(kind) for kind in (devices[0].type, "cpu")}
        self._autocast_cache = torch.is_autocast_cache_enabled()
        self._device_0, self._default_device = devices[0], _torch.default_device()

    def run(self, device: torch.device, function: Callable[[], Result]) -> Result:
        """Call ``function`` on ``device``. Everything is set anew, whatever an earlier forward left on this thread."""
        torch.accelerator.set_stream(self._streams[device])  # which makes its device current too, and leaves it so
        autocast = self._take_autocast_defaults()
        if not autocast and not self._inference and self._default_device is None:
            torch.set_grad_enabled(self._grad)
            return function()
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            if (default := self._default_device) is not None:
                stack.enter_context(_torch.with_default_device(device if default == self._device_0 else default))
            for kind in autocast:
                enabled, dtype = self._autocast[kind]
                stack.enter_context(torch.autocast(kind, dtype, enabled, self._autocast_cache))
            return function()

    def _take_autocast_defaults(self) -> list[str]:
        """Set what a bare ``torch.autocast`` starts from. Returns the device types that either thread has it on for."""
        torch.set_autocast_cache_enabled(self._autocast_cache)
        switched_on = []
        for kind, (enabled, dtype) in self._autocast.items():
            enabled_here, dtype_here = _torch.autocast_state(kind)
            if dtype_here != dtype:
                _torch.set_autocast_dtype(kind, dtype)
            if enabled or enabled_here:
                switched_on.append(kind)
        return switched_on


class _Pool:
    """Grows on demand, so that concurrent and nested calls never wait for each other.

    It has no lock, which Ctrl-C could leave held. Whoever takes a worker off the list of idle ones owns it.
    """

    def __init__(self) -> None:
        self.idle: dict[torch.device, list[_Worker]] = {}
        self.busy: set[_Worker] = set()
        self.open = False

    def take(self, device: torch.device) -> "_Worker":
        try:
            worker = self.idle[device].pop()
        except LookupError:
            worker = _Worker(self, device)
        self.busy.add(worker)
        return worker

    def put_back(self, worker: "_Worker") -> bool:
        """Whether it has to wait for another order."""
        self.busy.discard(worker)
        idle = self.idle.setdefault(worker.device, [])
        idle.append(worker)
        if not self.open:
            with contextlib.suppress(ValueError):
                idle.remove(worker)
                return False
        return True

    def close(self) -> list["_Worker"]:
        self.open, workers = False, []
        for idle in list(self.idle.values()):
            with contextlib.suppress(IndexError):
                while True:
                    workers.append(idle.pop())
        return workers


class _Countdown:
    """Wakes the caller once, when the last job is done."""

    def __init__(self, jobs: int) -> None:
        self._tickets = list(range(jobs))
        self._done: SimpleQueue[None] = SimpleQueue()

    def tick(self) -> None:
        if self._tickets.pop() == 0:
            self._done.put(None)

    def wait(self) -> None:
        self._done.get()


class _Worker:
    def __init__(self, pool: _Pool, device: torch.device) -> None:
        self.device = device
        self.inbox: SimpleQueue[tuple[Job, contextvars.Context, bool, _Countdown] | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._serve, args=(pool,), name=f"dp_patch {device}", daemon=True)
        self.thread.start()

    def _serve(self, pool: _Pool) -> None:
        state = _python.ThreadState()
        while order := self.inbox.get():
            job, variables, is_daemon, done = order
            modes = _torch.function_modes()
            state.set_daemon(is_daemon)
            variables.run(job)
            state.set_daemon(True)
            state.forget_locals()
            _torch.keep_function_modes(modes)
            # The caller counts the references to its replicas as soon as it wakes.
            del order, job, variables
            stays = pool.put_back(self)
            done.tick()
            if not stays:
                return


_pool = _Pool()


def run_all(jobs: list[Job], devices: Sequence[torch.device], meanwhile: Job) -> None:
    """Run the jobs at the same time, and one more on this thread, and wait for them all. Empties ``jobs``."""
    done, is_daemon = _Countdown(len(jobs)), threading.current_thread().daemon
    workers: list[_Worker] = []
    try:
        # Replicas may wait for each other, so none starts until all have a thread.
        workers.extend(map(_pool.take, devices))
    except BaseException:
        jobs[:] = [nothing] * len(workers)
        raise
    finally:
        for worker in workers:
            worker.inbox.put((jobs.pop(0), contextvars.copy_context(), is_daemon, done))
    meanwhile()
    done.wait()


def nothing() -> None:
    pass


def start() -> None:
    _pool.open = True


def stop() -> None:
    """End the idle threads now, and the busy ones when they are done."""
    workers = _pool.close()
    for worker in workers:
        worker.inbox.put(None)
    for worker in workers:
        worker.thread.join()


@atexit.register
def _stop_at_exit() -> None:
    """A thread that is inside torch when the interpreter shuts down aborts the process. Give it a moment."""
    busy = list(_pool.busy)
    stop()
    deadline = time.monotonic() + _GRACE_AT_EXIT
    for worker in busy:
        worker.thread.join(max(0.0, deadline - time.monotonic()))


def _forget_parents_threads() -> None:
    global _pool
    was_open, _pool = _pool.open, _Pool()
    _pool.open = was_open


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_threads)
