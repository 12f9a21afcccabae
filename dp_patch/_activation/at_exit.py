"""Telling a program, when it ends, that an option has done nothing for it."""

import atexit
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

_NOTHING_SHARED = (
    "dp_patch: the option `devices` (--devices) has shared nothing out in this process. It takes a call of a plain "
    "module with two or more rows, and with all its parameters on one of two or more listed GPUs. "
    "dp_patch's docs/one-gpu-scripts.md lists what runs as it is."
)


@functools.cache  # once, however often the option is set
def say_if_nothing_was_shared_out() -> None:
    atexit.register(_say_unless, lambda record: record.has_shared_out(), _NOTHING_SHARED, os.getpid())


def say_if_no_wrapper_was_called(message: str) -> None:
    atexit.register(_say_unless, lambda record: record.first_call.has_fired, message, os.getpid())


def _say_unless(was_used: Callable[[Any], bool], message: str, process: int) -> None:
    record = sys.modules.get("dp_patch._record")
    if record is None:  # it comes with torch, and the variables also reach programs that have no use for that
        return
    if hasattr(sys, "last_value"):  # the program has crashed, and its traceback is the news
        return
    if os.getpid() != process or _is_worker():
        return
    if not was_used(record) and sys.stderr is not None:
        print(message, file=sys.stderr)


def _is_worker() -> bool:
    """Such as a ``DataLoader``'s, which inherits the option and calls no model."""
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None
