"""Threads that outlive the call, because cuDNN keeps its plans per thread.

A ``ThreadPoolExecutor`` will not do. At exit it waits for its threads, so a stuck forward would keep the process
alive. It also refuses work once the main thread has ended, while other threads may still be training. And its
threads take a job whenever they are free, whereas one that a forward has left in a mode must never get another.

The values of a ``threading.local`` stay on a thread from call to call. Python has no way to clear them.
"""

import atexit
import contextlib
import contextvars
import functools
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from queue import SimpleQueue

import torch

from dp_patch import _python, _torch
from dp_patch._common import options

Job = Callable[[], object]  # must not raise

_GRACE_AT_EXIT = 1.0  # seconds for each thread


class _Worker(threading.Thread):
    """Runs the jobs in its inbox until it gets None. After each, its outbox says whether it can take another."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(name=f"dp_patch {device}", daemon=True)
        self.inbox: SimpleQueue[Job | None] = SimpleQueue()
        self.outbox: SimpleQueue[bool] = SimpleQueue()
        self.start()

    def run(self) -> None:
        _python.watch_with(None, None)  # each job gets the tracer and the profiler of its own time
        while job := self.inbox.get():
            modes = _torch.function_modes()
            job()
            del job  # the caller counts the references to its replicas as soon as it wakes
            _python.set_daemon_flag(self, True)
            # A forward may leave a mode behind, as `set_default_device` does. Then the thread is replaced.
            self.outbox.put(all(mode in modes for mode in _torch.function_modes()))


# There is no lock, which Ctrl-C could leave held. Whoever takes a worker off its list owns it.
_idle: defaultdict[torch.device, list[_Worker]] = defaultdict(list)


def run_all(jobs: list[Job], devices: Sequence[torch.device], meanwhile: Sequence[Job]) -> None:
    """Run each job on a thread for its device, and those in ``meanwhile`` on this one. Empties ``jobs``, and waits."""
    workers: list[_Worker] = []
    try:
        workers.extend(map(_take, devices))  # replicas may wait for each other, so none starts until all have a thread
        for worker in workers:
            _python.set_daemon_flag(worker, threading.current_thread().daemon)
            worker.inbox.put(functools.partial(contextvars.copy_context().run, jobs.pop(0)))
        for job in meanwhile:
            job()
        # The one that started last is likely to end last, so this thread wakes only once.
        for device in reversed(devices):
            if workers[-1].outbox.get():
                _idle[device].append(workers.pop())
            else:
                workers.pop().inbox.put(None)
    finally:
        for worker in workers:  # after Ctrl-C, these end when their job does
            worker.inbox.put(None)
    if options.current is None:  # another thread has called `disable()` meanwhile
        stop()


def _take(device: torch.device) -> _Worker:
    """The pool grows on demand, so that concurrent and nested calls never wait for each other."""
    try:
        return _idle[device].pop()
    except IndexError:
        return _Worker(device)


def stop() -> None:
    """End the idle threads."""
    for idle in list(_idle.values()):
        with contextlib.suppress(IndexError):
            while worker := idle.pop():
                worker.inbox.put(None)
                worker.join()


@atexit.register
def _stop_at_exit() -> None:
    """A thread that is inside torch when the interpreter shuts down aborts the process. Give it a moment."""
    stop()
    for thread in threading.enumerate():
        if isinstance(thread, _Worker):
            thread.join(_GRACE_AT_EXIT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
