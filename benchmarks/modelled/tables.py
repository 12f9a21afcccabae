"""The tables of speed-ups over one GPU, as Markdown that also lines up in a terminal."""

import statistics
from collections.abc import Iterator, Sequence

from benchmarks.modelled.machines import MACHINES
from benchmarks.modelled.tracing import MODES, WAYS, TracedStep, typical_step
from benchmarks.modelled.workloads import WORKLOADS

_CHOOSE_DEVICES = ("exact", "default")  # so their traces depend on the GPU's properties
_ON_SEVERAL = WAYS[1:]
_NAME_WIDTH = max(map(len, WORKLOADS))
_CELL_WIDTH = 8


def print_table(title: str, workloads: Sequence[str], machines: Sequence[str]) -> list[str]:
    """Prints each row as soon as it is known. Gives the faults that the traces of dp_patch's ways show."""
    faults = []
    speed_ups: dict[str, list[dict[str, float]]] = {machine: [] for machine in machines}
    print(f"\n{title}\n")
    _print_row("Workload", "Machine", "one GPU", *_ON_SEVERAL)
    _print_row("---", "---", "---:", *["---:" for _ in _ON_SEVERAL])
    for workload in workloads:
        for machine, steps in _steps_on(machines, workload):
            hardware = MACHINES[machine].gpu.hardware
            seconds = {way: steps[way].timing(hardware).seconds for way in WAYS}
            row = {way: seconds["one"] / seconds[way] for way in _ON_SEVERAL}
            _print_row(workload, machine, f"{seconds['one'] * 1000:.0f} ms", *(f"{row[way]:.2f}" for way in row))
            speed_ups[machine].append(row)
            faults += [f"{workload}, {machine}, {way}: {fault}" for way in MODES for fault in steps[way].faults()]
    if len(workloads) > 1:
        for machine, rows in speed_ups.items():
            means = [statistics.geometric_mean(row[way] for row in rows) for way in _ON_SEVERAL]
            _print_row("geometric mean", machine, "", *(f"{mean:.2f}" for mean in means))
    return faults


def _steps_on(machines: Sequence[str], workload: str) -> Iterator[tuple[str, dict[str, TracedStep]]]:
    """A machine with as many devices as the one before it reuses the traces that the kind of GPU has no part in."""
    steps: dict[str, TracedStep] = {}
    devices = None
    for name in machines:
        machine = MACHINES[name]
        for way in _CHOOSE_DEVICES if machine.devices == devices else WAYS:
            steps[way] = typical_step(WORKLOADS[workload], way, machine)
        devices = machine.devices
        yield name, steps


def _print_row(name: str, machine: str, *figures: str) -> None:
    cells = [name.ljust(_NAME_WIDTH), machine.ljust(_CELL_WIDTH), *(figure.rjust(_CELL_WIDTH) for figure in figures)]
    print(f"| {' | '.join(cells)} |", flush=True)
