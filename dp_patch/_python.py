"""Everything that dp_patch asks of CPython beyond the language."""

import ctypes
import functools
import gc
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any, TypeAlias, TypeVar

Decorated = TypeVar("Decorated", bound=Callable[..., Any])
Lock: TypeAlias = "threading.RLock"

_locks: weakref.WeakSet[Any] = weakref.WeakSet()

# A replica is emptied only when its count is what it was before the call. Nothing else shows who holds it.
count_references = sys.getrefcount
bytes_at = ctypes.string_at  # `tolist` would take a hundred times as long over a generator's state
collect_garbage = gc.collect


def callers() -> Iterator[FrameType]:
    """The frames of this thread, from that of the function that calls this."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def first_argument(frame: FrameType) -> Any:
    """For a method, its ``self``."""
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


def functions_of(module: ModuleType) -> list[FunctionType]:
    """All that were defined in a module, also those to which only other libraries' wrappers still refer."""
    return [holder for holder in gc.get_referrers(vars(module)) if type(holder) is FunctionType]


def copy_of_function(function: Any, closure: Any = None) -> FunctionType:
    """With these cells in place of its own."""
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    del functools.update_wrapper(copy, function).__wrapped__
    return copy


def set_daemon_flag(thread: threading.Thread, is_daemon: bool) -> None:
    """The threads that this one starts inherit it. For the thread itself, only the flag at its start counts."""
    thread._daemonic = is_daemon  # type: ignore[attr-defined]


def fork_safe_lock() -> Lock:
    """A reentrant lock that a forked child finds free, unless it was the forking thread that held it."""
    _locks.add(lock := threading.RLock())
    return lock


_locks_by_key: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_finding_lock = fork_safe_lock()


def lock_for(*key: Hashable) -> Lock:
    """The lock that all threads get who ask with this key. It lasts while one of them has it."""
    with _finding_lock:
        return _locks_by_key.get(key) or _locks_by_key.setdefault(key, fork_safe_lock())  # type: ignore[no-any-return]


def _free_locks_of_lost_threads() -> None:
    for lock in _locks:
        if not lock._is_owned():
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks_of_lost_threads)


def watched_like_a_new_thread(function: Callable[[], object]) -> object:
    """Call ``function`` under the tracer and profiler that ``threading`` gives new threads, and leave none set."""
    try:
        watch_with(threading.gettrace(), threading.getprofile())
        return function()
    finally:
        watch_with(None, None)


def watch_with(tracer: Any, profiler: Any) -> None:
    """Set this thread's tracer and profiler."""
    sys.settrace(tracer)
    sys.setprofile(profiler)


def forget_subclass_checks(abstract: Any) -> None:
    """An abstract class remembers which classes had its methods when it was first asked."""
    abstract._abc_caches_clear()
