"""Everything that dp_patch asks of CPython beyond the language."""

import ctypes
import dis
import functools
import threading
from types import CodeType
from typing import Any

_thread_state: Any = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_GetDict", ctypes.pythonapi))
_LOCAL_KEYS = ("_thread._local.", "thread.local.")


class ThreadState:
    """Lets the long-lived thread that makes it pass for one that was just started."""

    def __init__(self) -> None:
        self._thread: Any = threading.current_thread()
        self._state = ctypes.cast(_thread_state(), ctypes.py_object).value
        self._keys = set(self._state)

    def set_daemon(self, is_daemon: bool) -> None:
        """The threads that it starts inherit this. For the thread itself, only the flag at its start counts."""
        self._thread._daemonic = is_daemon

    def forget_locals(self) -> None:
        """Up to Python 3.12, the values of every ``threading.local`` lie in a dict of the thread."""
        for key in self._state.keys() - self._keys:
            if type(key) is str and key.startswith(_LOCAL_KEYS):
                del self._state[key]


@functools.lru_cache(maxsize=256)
def names_added_to(code: CodeType) -> set[str]:
    """The attributes to which this code applies ``+=``."""
    steps = list(dis.get_instructions(code))
    adds = [place for place, step in enumerate(steps) if step.argrepr == "+=" or step.opname == "INPLACE_ADD"]
    return {step.argval for place in adds for step in steps[place + 1 : place + 3] if step.opname == "STORE_ATTR"}
