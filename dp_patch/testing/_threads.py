"""Getting the modes, which torch keeps per thread, onto each thread that uses the devices.

Only a thread itself can take its modes off, so one that outlives a simulation keeps them. They then do nothing, until
the next simulation gives them its machine. That is how the threads of replicas go on from one simulation to the next.
"""

import concurrent.futures.thread
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from torch import overrides
from torch.utils import _python_dispatch

from ._functions import FunctionMode
from ._machine import Machine
from ._operators import OperatorMode
from ._patches import Patches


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


_STACKS: dict[FunctionMode | OperatorMode, _ModeStack] = {
    FunctionMode(): _ModeStack(overrides._get_current_function_mode_stack, overrides._push_mode, overrides._pop_mode),
    OperatorMode(): _ModeStack(
        _python_dispatch._get_current_dispatch_mode_stack, _python_dispatch._push_mode, _python_dispatch._pop_mode
    ),
}


@contextmanager
def taking_part() -> Iterator[None]:
    """Simulate on this thread, unless it does already. A context manager and decorator."""
    missing = [(mode, stack) for mode, stack in _STACKS.items() if mode.machine.running and mode not in stack.modes()]
    try:
        for mode, stack in missing:
            stack.push(mode)
        yield
    finally:
        for mode, stack in missing:
            stack.remove(mode)


def install(patches: Patches, machine: Machine) -> None:
    def bootstrap(original: Callable[..., None], thread: Any) -> None:
        # Pools tend to outlive a simulation, so their threads take part job by job.
        is_in_pool = getattr(thread, "_target", None) is concurrent.futures.thread._worker
        with nullcontext() if is_in_pool else taking_part():
            original(thread)

    def submit(original: Callable[..., Any], pool: object, job: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original(pool, taking_part()(job), *args, **kwargs)

    for mode in _STACKS:
        mode.machine = machine
    patches.wrap(threading.Thread, "_bootstrap_inner", bootstrap)
    patches.wrap(concurrent.futures.ThreadPoolExecutor, "submit", submit)
