"""The modelled tables are printed, and a trace that cheats is found. No time is judged."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import fakecuda
import pytest
import torch

from benchmarks.modelled.tracing import TracedStep

CHECKOUT = Path(__file__).parents[2]


def test_a_row_has_a_figure_for_each_way():
    # In a process of its own, since the benchmark pins itself to a core and takes over the garbage collector.
    command = [sys.executable, "-m", "benchmarks.modelled", "digits", "--machine", "2xT4"]
    lines = subprocess.check_output(command, cwd=CHECKOUT, text=True).splitlines()
    header, _, row = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("|"))
    assert header == ["Workload", "Machine", "one GPU", "ddp", "stock", "replicas", "exact", "default"]
    assert row[:2] == ["digits", "2xT4"]
    assert all(float(cell) > 0 for cell in row[3:])


@pytest.fixture
def step_that_sends_its_weight():
    weight = torch.ones(100, device="cuda:0")
    with fakecuda.trace() as entries:
        weight.cuda(1).sum()
    return TracedStep(entries, host_speed=1, gradient_bytes=weight.nbytes)


def test_a_step_that_sends_too_little_is_a_fault(step_that_sends_its_weight):
    assert step_that_sends_its_weight.faults() == []
    [fault] = dataclasses.replace(step_that_sends_its_weight, gradient_bytes=800).faults()
    assert "less moves" in fault


def test_a_race_is_a_fault():
    with fakecuda.trace() as entries:
        x = torch.ones(4, device="cuda:0")
        with torch.cuda.stream(torch.cuda.Stream(0)):
            x.add_(1)
    [fault] = TracedStep(entries, host_speed=1, gradient_bytes=0).faults()
    assert "does not wait" in fault
