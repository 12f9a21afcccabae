"""Getting the modes, which torch keeps per thread, onto each thread that uses the devices."""

import concurrent.futures.thread
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, ParamSpec, TypeVar

from torch import overrides
from torch.utils import _python_dispatch

from ._functions import FunctionMode
from ._machine import Machine
from ._operators import OperatorMode
from ._patches import Patches

_P = ParamSpec("_P")
_R = TypeVar("_R")


class _ModeStack(NamedTuple):
    """One of the calling thread's two stacks. A mode's own `with` also sets flags that threads would race on."""

    modes: Callable[[], list[Any]]
    push: Callable[[Any], None]
    pop: Callable[[], Any]

    def remove(self, mode: object) -> None:
        modes = self.modes()
        if mode in modes:
            above = [self.pop() for _ in modes[modes.index(mode) :]][:-1]
            for other in reversed(above):
                self.push(other)


_FUNCTION_STACK = _ModeStack(overrides._get_current_function_mode_stack, overrides._push_mode, overrides._pop_mode)
_OPERATOR_STACK = _ModeStack(
    _python_dispatch._get_current_dispatch_mode_stack, _python_dispatch._push_mode, _python_dispatch._pop_mode
)


def drop_stopped_modes() -> None:
    """Clear this thread of earlier simulations that it has outlived. No other thread can do that for it."""
    for stack in (_FUNCTION_STACK, _OPERATOR_STACK):
        for mode in stack.modes():
            if isinstance(mode, (FunctionMode, OperatorMode)) and not mode.machine.running:
                stack.remove(mode)


class Modes:
    """The two modes of one simulation."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._modes = ((_FUNCTION_STACK, FunctionMode(machine)), (_OPERATOR_STACK, OperatorMode(machine)))

    @contextmanager
    def active(self) -> Iterator[None]:
        """Simulate on this thread, unless it does already."""
        drop_stopped_modes()
        missing = [(stack, mode) for stack, mode in self._modes if self.machine.running and mode not in stack.modes()]
        try:
            for stack, mode in missing:
                stack.push(mode)
            yield
        finally:
            for stack, mode in missing:
                stack.remove(mode)

    def guarding(self) -> AbstractContextManager[None]:
        """`active`, for a device guard.

        A daemon thread that begins with a guard is a worker, which is likely to outlive the simulation.
        It takes part guard by guard, so that it is not left holding modes.
        """
        if self.machine.thread.is_idle_daemon:
            self.machine.thread.is_idle_daemon = False
            for stack, mode in self._modes:
                stack.remove(mode)
        return self.active()

    def around(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        def simulated(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with self.active():
                return function(*args, **kwargs)

        return simulated


def install(patches: Patches, modes: Modes) -> None:
    def bootstrap(original: Callable[..., None], thread: Any) -> None:
        if getattr(thread, "_target", None) is concurrent.futures.thread._worker:
            # Pools tend to outlive a simulation, so their threads take part job by job.
            original(thread)
        else:
            modes.machine.thread.is_idle_daemon = thread.daemon
            modes.around(original)(thread)

    def submit(original: Callable[..., Any], pool: object, job: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original(pool, modes.around(job), *args, **kwargs)

    patches.wrap(threading.Thread, "_bootstrap_inner", bootstrap)
    patches.wrap(concurrent.futures.ThreadPoolExecutor, "submit", submit)
