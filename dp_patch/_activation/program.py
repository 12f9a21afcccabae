"""Running a script or a module in this process as ``python`` itself would.

``runpy.run_path`` and ``run_module`` will not do: they take ``__main__`` away again before the program's threads and
exit handlers have run, which breaks pickling there, and they leave ``sys.path[0]`` wrong.
"""

import builtins
import functools
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import ModuleType, TracebackType
from typing import Any

# What the interpreter calls for `-m`, folders and archives.
_run_module_as_main: Callable[..., object] = vars(runpy)["_run_module_as_main"]
_SAFE_PATH = bool(getattr(sys.flags, "safe_path", sys.flags.isolated))


def prepare(words: list[str]) -> Callable[[], None]:
    """Set up ``sys`` as ``python *words`` does, and return what runs the program."""
    if words[0] == "-m":
        sys.argv[:] = ["-m", *words[2:]]
        return functools.partial(_run, _run_module_as_main, words[1])
    sys.argv[:] = words
    path = os.path.join(os.getcwd(), words[0])
    if not _SAFE_PATH:
        del sys.path[0]  # the working directory, which `python -m dp_patch` has put there
    if pkgutil.get_importer(path) is not None:
        sys.path.insert(0, path)
        return functools.partial(_run, _run_module_as_main, "__main__", False)
    try:
        with open(path, "rb") as file:
            content = file.read()
    except OSError as error:
        print(f"{sys.executable}: can't open file {path!r}: [Errno {error.errno}] {error.strerror}", file=sys.stderr)
        sys.exit(2)
    if not _SAFE_PATH:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    return functools.partial(_run, _run_file, path, content)


def _run_file(path: str, content: bytes) -> None:
    is_compiled = path.endswith(".pyc")
    loader = (SourcelessFileLoader if is_compiled else SourceFileLoader)("__main__", path)
    # Asking the loader for a source's code would leave a __pycache__ beside it.
    code: Any = loader.get_code("__main__") if is_compiled else compile(content, path, "exec")
    namespace = vars(sys.modules["__main__"])
    namespace.update(__file__=path, __cached__=None, __loader__=loader)
    exec(code, namespace)


def _run(program: Callable[..., object], *arguments: object) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    try:
        program(*arguments)
    except BaseException as error:
        if not isinstance(error, SystemExit):
            _hide_our_frames(error.__traceback__)
        raise  # the interpreter chooses the exit status, which for Ctrl-C is a signal


def _hide_our_frames(traceback: TracebackType | None) -> None:
    while traceback is not None and traceback.tb_frame.f_globals is globals():
        traceback = traceback.tb_next
    hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, whole: TracebackType | None) -> None:
        sys.excepthook = hook
        hook(kind, error.with_traceback(traceback), traceback)

    sys.excepthook = show
