"""Prints step times on modelled GPUs, at real sizes. The figures are speed-ups over one GPU with the same total batch.

Each of the two tables takes ten minutes or more. One workload on one machine takes under one.
The exit status is 1 if a trace shows a race between streams, or too little traffic.
"""

import argparse
import collections
import json
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from benchmarks.modelled import published, tables
from benchmarks.modelled.machines import MACHINES
from benchmarks.modelled.tracing import WAYS, stay_on_one_core, typical_step
from benchmarks.modelled.workloads import LARGE, SMALL, WORKLOADS
from benchmarks.results import versions

_TIMELINE = Path("build/timeline.json")


def main(words: Sequence[str] | None = None) -> int:
    arguments = _parse(words)
    stay_on_one_core()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    if arguments.published:
        published.print_comparison()
        return 0
    if arguments.show:
        _show(arguments.workloads[0], arguments.show, arguments.machine[0])
        return 0
    print(f"Modelled speed-ups over one GPU that takes the same total batch. {versions()}")
    faults = []
    for title, group in (("Large batches", LARGE), ("Small batches", SMALL)):
        workloads = [name for name in group if name in arguments.workloads]
        if workloads:
            faults += tables.print_table(title, workloads, arguments.machine)
    print("", *faults or ["No trace of dp_patch's shows a race, or too little traffic."], sep="\n")
    return 1 if faults else 0


def _parse(words: Sequence[str] | None) -> argparse.Namespace:
    """With the defaults filled in, so that ``workloads`` and ``machine`` are lists of names."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.modelled", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--large", action="store_true", help="all workloads with large batches")
    parser.add_argument("--small", action="store_true", help="all workloads with small batches")
    parser.add_argument("--machine", choices=MACHINES, action="append", help="only this one; it may be repeated")
    parser.add_argument("--show", choices=WAYS, help=f"where one step's time goes; it also writes {_TIMELINE}")
    parser.add_argument("--published", action="store_true", help="hold the model against published measurements")
    arguments = parser.parse_args(words)
    for name in arguments.workloads:
        if name not in WORKLOADS:
            parser.error(f"{name} is none of {', '.join(WORKLOADS)}")
    if arguments.large:
        arguments.workloads += LARGE
    if arguments.small:
        arguments.workloads += SMALL
    arguments.workloads = arguments.workloads or list(WORKLOADS)
    arguments.machine = arguments.machine or list(MACHINES)
    if arguments.show and (len(arguments.workloads), len(arguments.machine)) != (1, 1):
        parser.error("--show takes one workload and one --machine")
    devices = max(MACHINES[name].devices for name in arguments.machine)
    if torch.cuda.device_count() < devices:
        parser.error(f"this needs {devices} devices: start it with benchmarks/fakecuda/run -n {devices}")
    return arguments


def _show(workload: str, way: str, machine: str) -> None:
    step = typical_step(WORKLOADS[workload], way, MACHINES[machine])
    timing = step.timing(MACHINES[machine].gpu.hardware)
    print(f"{workload}, {machine}, {way}: {timing.seconds * 1000:.1f} ms")
    print("Entries:", dict(collections.Counter(entry.kind for entry in step.entries)))
    for resource in sorted(timing.busy, key=str):
        print(f"{timing.busy[resource] * 1000:8.1f} ms busy: {resource}")
    _TIMELINE.parent.mkdir(exist_ok=True)
    _TIMELINE.write_text(json.dumps(timing.chrome_trace()))
    print(f"{_TIMELINE} has the step in Chrome's trace format.")


if __name__ == "__main__":
    sys.exit(main())
