"""The options of ``python -m dp_patch``."""

import argparse
import contextlib
import importlib
import os
import sys
from collections import Counter
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

import dp_patch
from dp_patch._activation import at_exit, program, startup
from dp_patch._common import options

_TAKE_A_VALUE = {"--simulate", *(f"--{option}" for option in options.DEFAULTS)}
_HELP = {
    "devices": "run a script that was written for one GPU on `all` GPUs, or on those listed as in 0,1",
    "shares": "divide the rows of exact calls among all devices, and not only those that pay: `even`, or as in 1,3",
    "mode": "run a wrapper's call once on tensors spread over the devices, or on replicas",
    "broadcast": "which weights stay on the devices until they change: those that need no gradient, none, or all",
    "overlap": "move weights and gradients on side streams while the devices compute",
}
_FIRST_CALLS = "dp_patch._verify.first_calls"
_NO_CALL = "This process called no DataParallel over two or more devices."
_NO_WRAPPER = (
    f"dp_patch: --mode exact has had no effect. {_NO_CALL} "
    "For a script without one, --devices all is what shares out its work."
)


def main() -> None:
    parser = _parser()
    ours, theirs = _split(sys.argv[1:])
    arguments = parser.parse_args(ours)
    if theirs in ([], ["-m"]):
        parser.error("name a script to run, or a module after -m")
    run = program.prepare(theirs)

    given = {option: value for option in _HELP if (value := getattr(arguments, option)) is not None}
    inherited = {options.variable_for(option): value for option, value in given.items()}
    try:
        dp_patch.enable(**{option: options.parse(option, value, f"--{option}") for option, value in given.items()})
        if arguments.simulate is not None:
            os.environ.pop(startup.SIMULATED_DEVICES, None)  # the argument wins over a parent's
            startup.simulate_until_exit(arguments.simulate)
            inherited[startup.SIMULATED_DEVICES] = str(arguments.simulate)
    except ValueError as error:
        parser.error(str(error))
    os.environ.update({**inherited, startup.SWITCH: "1"})
    if arguments.explain:
        logs: list[Any] = []
        _once_torch_is_imported("dp_patch._record", lambda record: setattr(record, "kept_logs", logs))
        at_exit.say(lambda: _describe([log for log in logs if log.calls]))
    if arguments.verify:
        _once_torch_is_imported(_FIRST_CALLS, lambda first_calls: first_calls.start())
        at_exit.say(_unless_verified)
    if arguments.mode == "exact" and options.value_of("devices") is None:
        at_exit.say_unless(lambda record: record.first_call.holders, _NO_WRAPPER)
    run()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m dp_patch",
        usage="%(prog)s [options] (script.py | -m module) [args ...]",
        description="Run a Python program, and the Python processes it starts, with dp_patch enabled.",
        epilog="Everything after the script or module is passed on to it.",
        allow_abbrev=False,
    )
    for option, text in _HELP.items():
        text += f" (default: ${options.variable_for(option)}, else {options.DEFAULTS[option] or 'not set'})"
        parser.add_argument(f"--{option}", choices=options.CHOICES.get(option), help=text)
    parser.add_argument("--explain", action="store_true", help="at exit, print what dp_patch did for each model")
    parser.add_argument(
        "--verify", action="store_true", help="compare each kind of call once with one device, and print the report"
    )
    parser.add_argument("--simulate", type=int, metavar="N", help="run on N simulated devices, in place of any GPUs")
    parser.add_argument("--version", action="version", version=f"dp_patch {dp_patch.__version__}")
    return parser


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Our options, and the program with its own, which argparse must not get to see."""
    for index, word in enumerate(words):
        ours = words[:index]
        rest = words[index + 1 :]
        if word == "--":
            return ours, rest
        if word.startswith("-m"):
            return ours, ["-m", *filter(None, [word[2:]]), *rest]
        if not word.startswith("-") and not _TAKE_A_VALUE.intersection(ours[-1:]):
            return ours, [word, *rest]
    return words, []


def _once_torch_is_imported(name: str, use: Callable[[Any], None]) -> None:
    """Importing torch now would freeze variables, such as OMP_NUM_THREADS, that the program has yet to set."""

    @wrapt.when_imported("torch")
    def import_and_use(torch: ModuleType) -> None:
        with contextlib.suppress(ImportError, AttributeError):  # this torch cannot be patched, as enable() has said
            use(importlib.import_module(name))


def _unless_verified() -> str | None:
    has_verified = _FIRST_CALLS in sys.modules and sys.modules[_FIRST_CALLS].has_verified
    return None if has_verified else f"dp_patch: nothing was verified. {_NO_CALL}"


def _describe(logs: list[Any]) -> str:
    if not logs:
        return f"dp_patch: nothing to report. {_NO_CALL}"
    from dp_patch._wrapper.report import Report

    reports = Counter(str(Report(log.title, [("", log)])) for log in logs)
    return "\n\n".join(text if count == 1 else f"{text}\n({count} such models)" for text, count in reports.items())
