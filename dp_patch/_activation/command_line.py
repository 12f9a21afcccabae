"""The options of ``python -m dp_patch``."""

import argparse
import atexit
import contextlib
import importlib
import os
import sys
from collections import Counter
from types import ModuleType
from typing import Any

import wrapt

import dp_patch
from dp_patch._activation import at_exit, program, startup
from dp_patch._common import options as _options

_TAKE_A_VALUE = {"--simulate", *(f"--{option}" for option in _options.DEFAULTS)}
_FIRST_CALLS = "dp_patch._verify.first_calls"
_NO_CALL = "This process called no DataParallel over two or more devices."
_NO_WRAPPER = f"{_NO_CALL} For a script without one, --devices all is what shares out its work."


def main() -> None:
    parser = _parser()
    ours, theirs = _split(sys.argv[1:])
    arguments = parser.parse_args(ours)
    if theirs in ([], ["-m"]):
        parser.error("name a script to run, or a module after -m")
    run = program.prepare_module(theirs[1:]) if theirs[0] == "-m" else program.prepare_script(theirs)

    options = {option: value for option in _options.DEFAULTS if (value := getattr(arguments, option)) is not None}
    inherited = {startup.SWITCH: "1", **{_options.variable_for(option): value for option, value in options.items()}}
    try:
        dp_patch.enable(**{option: _options.parse(option, value, f"--{option}") for option, value in options.items()})
        if arguments.simulate is not None:
            os.environ.pop(startup.SIMULATED_DEVICES, None)  # the argument wins over a parent's
            startup.simulate_until_exit(arguments.simulate)
            inherited[startup.SIMULATED_DEVICES] = str(arguments.simulate)
    except ValueError as error:
        parser.error(str(error))
    os.environ.update(inherited)
    if arguments.explain:
        _explain_at_exit()
    if arguments.verify:
        _verify_first_calls()
    if arguments.mode == "exact" and _options.value_of("devices") is None:
        at_exit.say_if_no_wrapper_was_called(f"dp_patch: --mode exact has had no effect. {_NO_WRAPPER}")
    run()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m dp_patch",
        usage="%(prog)s [options] (script.py | -m module) [args ...]",
        description="Run a Python program, and the Python processes it starts, with dp_patch enabled.",
        epilog="Everything after the script or module is passed on to it.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--devices",
        metavar="all|IDS",
        help="run a script that was written for one GPU on all GPUs, or on those listed as in 0,1 "
        "(default: $DP_PATCH_DEVICES)",
    )
    parser.add_argument(
        "--shares",
        metavar="even|NUMBERS",
        help="divide the rows of exact calls among all devices, evenly or in this proportion, as in 1,3 "
        "(default: $DP_PATCH_SHARES, else evenly among as many as pay)",
    )
    parser.add_argument(
        "--mode",
        choices=_options.CHOICES["mode"],
        help="run a wrapper's call once on tensors spread over the devices, or on replicas "
        "(default: $DP_PATCH_MODE, else auto)",
    )
    parser.add_argument(
        "--broadcast",
        choices=_options.CHOICES["broadcast"],
        help="which weights stay on the devices until they change: those that need no gradient, none, or all "
        "(default: $DP_PATCH_BROADCAST, else auto)",
    )
    parser.add_argument(
        "--overlap",
        choices=_options.CHOICES["overlap"],
        help="move weights and gradients on side streams while the devices compute "
        "(default: $DP_PATCH_OVERLAP, else on)",
    )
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
        ours, rest = words[:index], words[index + 1 :]
        if word == "--":
            return ours, rest
        if word.startswith("-m"):
            return ours, ["-m", *filter(None, [word[2:]]), *rest]
        if not word.startswith("-") and not _TAKE_A_VALUE.intersection(ours[-1:]):
            return ours, [word, *rest]
    return words, []


def _explain_at_exit() -> None:
    logs: list[Any] = []
    process = os.getpid()

    def collect(torch: ModuleType) -> None:
        nonlocal logs
        try:
            from dp_patch._record import keep_logs
        except (ImportError, AttributeError):  # this torch cannot be patched, as enable() has said
            return
        logs = keep_logs()

    def report() -> None:
        if os.getpid() == process:  # a fork would repeat its parent's report
            print(_describe([log for log in logs if log.calls]), file=sys.stderr)

    # Importing torch now would freeze variables, such as OMP_NUM_THREADS, that the program has yet to set.
    wrapt.register_post_import_hook(collect, "torch")
    atexit.register(report)


def _verify_first_calls() -> None:
    process = os.getpid()

    def start(torch: ModuleType) -> None:
        with contextlib.suppress(ImportError, AttributeError):  # this torch cannot be patched, as enable() has said
            importlib.import_module(_FIRST_CALLS).start()

    def report_if_none() -> None:
        if os.getpid() == process and not (_FIRST_CALLS in sys.modules and sys.modules[_FIRST_CALLS].has_verified):
            print(f"dp_patch: nothing was verified. {_NO_CALL}", file=sys.stderr)

    wrapt.register_post_import_hook(start, "torch")
    atexit.register(report_if_none)


def _describe(logs: list[Any]) -> str:
    if not logs:
        return f"dp_patch: nothing to report. {_NO_CALL}"
    from dp_patch._wrapper.report import report_of

    reports = Counter(str(report_of(log.title, [("", log)])) for log in logs)
    return "\n\n".join(text if count == 1 else f"{text}\n({count} such models)" for text, count in reports.items())
