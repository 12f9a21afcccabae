"""``DP_PATCH=1``: what ``dp_patch.pth`` calls while the interpreter starts. Nothing here may raise."""

import atexit
import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType

from dp_patch._activation.switch import disable, enable

SWITCH = "DP_PATCH"
# Private: how `python -m dp_patch --simulate` reaches child processes.
SIMULATED_DEVICES = "_DP_PATCH_SIMULATE"
# The spellings of false are in dp_patch.pth, which must recognise them without importing us.
_TRUE = ("1", "true", "t", "yes", "y", "on")


@functools.cache  # some versions of Python run a virtual environment's .pth files twice
def activate() -> None:
    with _reporting_failure():
        value = os.environ[SWITCH]
        if value.strip().lower() not in _TRUE:
            raise ValueError(f"{SWITCH}={value!r} is not valid. Use 1, true, yes or on; or 0, false, no or off.")
        if importlib.util.find_spec("wrapt"):
            _start()
        else:
            sys.meta_path.insert(0, _StartOnceThePathIsComplete())


def simulate_until_exit(count: int) -> None:
    from dp_patch.testing._simulation import simulated_devices

    stack = contextlib.ExitStack()
    stack.enter_context(simulated_devices(count))
    atexit.register(stack.close)


def _start() -> None:
    enable()
    if SIMULATED_DEVICES in os.environ:
        import wrapt

        wrapt.register_post_import_hook(_inherit_simulation, "torch")


def _inherit_simulation(torch: ModuleType) -> None:
    with _reporting_failure():
        if SIMULATED_DEVICES in os.environ:  # still: `--simulate` takes it away
            simulate_until_exit(int(os.environ[SIMULATED_DEVICES]))


class _StartOnceThePathIsComplete:
    """wrapt may be in a folder that Python adds after ours: the system's, under a user or virtual environment."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        # Looking for sitecustomize comes right after the last folder. torch is for a later `site.addsitedir`.
        if name not in ("sitecustomize", "torch"):
            return None
        sys.meta_path.remove(self)
        with _reporting_failure():
            _start()
        return importlib.util.find_spec(name)  # afresh, since the list of finders has changed under this search


@contextlib.contextmanager
def _reporting_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        disable()
        remedy = " Reinstall dp-patch with its dependencies." if isinstance(error, ImportError) else ""
        if sys.stderr is not None:  # print() would fall back on the program's output
            print(f"dp_patch is off: {str(error).rstrip('.')}.{remedy}", file=sys.stderr)
