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


def say(compose: Callable[[], str | None]) -> None:
    """At exit, print what this returns, if anything. A fork does not repeat its parent's words."""
    process = os.getpid()

    @atexit.register
    def report() -> None:
        if os.getpid() == process and sys.stderr is not None and (message := compose()):
            print(message, file=sys.stderr)


@functools.cache  # once, however often the option is set
def say_if_nothing_was_shared_out() -> None:
    say_unless(lambda record: record.CallLog.any_has_shared_out, _NOTHING_SHARED)


def say_unless(was_used: Callable[[Any], object], message: str) -> None:
    """``was_used`` gets the module ``_record``, which cannot be imported before torch is."""

    @say
    def compose() -> str | None:
        record = sys.modules.get("dp_patch._record")  # the variables also reach programs that never import torch
        has_crashed = hasattr(sys, "last_value")  # then its traceback is the news
        multiprocessing = sys.modules.get("multiprocessing")
        is_worker = multiprocessing and multiprocessing.parent_process()  # a `DataLoader`'s, say, which calls no model
        return None if record is None or has_crashed or is_worker or was_used(record) else message
