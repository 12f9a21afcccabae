"""Runs a step in a dry trace: the host's code really runs, and is timed. Kernels and copies are only noted."""

import contextlib
import ctypes
import functools
import gc
import os
from dataclasses import dataclass
from typing import Any

import fakecuda
import torch
from fakecuda import Entry, Hardware, Timing
from torch import nn

import dp_patch
from benchmarks.modelled.ddp import OneProcessOfDdp
from benchmarks.modelled.machines import Machine
from benchmarks.modelled.workloads import Workload, bert, texts

MODES = {"replicas": "replicas", "exact": "exact", "default": "auto"}  # dp_patch's ways, and the option for each
WAYS = ("one", "ddp", "stock", *MODES)  # "one" is one GPU that takes the batches of all

# Measured host time is scaled so that BERT-base's forward on one device takes this long. That makes the figures of
# different computers comparable, and takes out slow changes in their load.
_YARDSTICK_SECONDS = 7e-3
_WARM_UP_STEPS = 3
_STEPS = 5


@dataclass(frozen=True)
class TracedStep:
    entries: list[Entry]
    host_speed: float  # how much faster the modelled host is than this one was just then
    gradient_bytes: int

    def timing(self, hardware: Hardware) -> Timing:
        return fakecuda.timing(self.entries, hardware, self.host_speed)

    def faults(self) -> list[str]:
        """A dry trace computes nothing, so this is all that it can tell of the result."""
        faults = fakecuda.races(self.entries)[:1]
        uses_other_devices = any(entry.kind == "kernel" and entry.queues[0][0] != 0 for entry in self.entries)
        copied = sum(entry.accesses[0].bytes for entry in self.entries if entry.kind == "copy")
        in_collectives = sum(entry.number for entry in self.entries if entry.kind == "collective")
        # Weights out and gradients back come to this much even in 16 bits.
        if uses_other_devices and copied + in_collectives < 0.9 * self.gradient_bytes:
            faults.append("less moves between the devices than the weights and gradients need")
        return faults


def stay_on_one_core() -> None:
    """There, threads hand over the GIL rarely. That steadies the figures, and flatters stock and replicas."""
    os.sched_setaffinity(0, {ctypes.CDLL(None).sched_getcpu()})


def typical_step(workload: Workload, way: str, machine: Machine) -> TracedStep:
    """Of several steps, the one with the median host time."""
    patch = dp_patch.enabled(mode=MODES[way]) if way in MODES else contextlib.nullcontext()
    steps = []
    with fakecuda.described_as(**machine.gpu.properties), patch:
        loop = _Loop(workload, way, machine.devices)
        after = _yardstick_seconds()
        for _ in range(_STEPS):
            before = after
            entries = loop.traced_step()
            after = _yardstick_seconds()
            host_speed = (before + after) / 2 / _YARDSTICK_SECONDS
            steps.append(TracedStep(entries, host_speed, loop.gradient_bytes))
    # The model's memory goes back to the system before the next one is built.
    del loop
    gc.unfreeze()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    steps.sort(key=lambda step: _host_seconds(step.entries) / step.host_speed)
    return steps[_STEPS // 2]


class _Loop:
    """A model, its batch and its optimizer, warmed up."""

    def __init__(self, workload: Workload, way: str, devices: int) -> None:
        with fakecuda.trace(dry=True), torch.device("cuda"):
            net = workload.build().train(workload.trains)
        trained = [weight for weight in net.parameters() if weight.requires_grad]
        self.gradient_bytes = sum(weight.nbytes for weight in trained) if workload.trains else 0
        self._workload = workload
        self._model: Any = _wrapped(net, way, devices)
        self._optimizer = torch.optim.AdamW(trained, fused=True)
        self._loss = workload.task(self._model, workload.rows if way == "ddp" else workload.rows * devices)
        self._uses_no_sync = way == "ddp" or (way in MODES and workload.asks_no_sync)
        for _ in range(_WARM_UP_STEPS):
            self.traced_step()

    def traced_step(self) -> list[Entry]:
        # The step pays for collecting its own objects, and not those of the traces.
        with fakecuda.trace(dry=True) as entries:
            gc.enable()
            self._step()
            gc.disable()
        gc.freeze()
        return entries

    def _step(self) -> None:
        workload = self._workload
        for remaining in reversed(range(workload.batches_per_step)):
            with self._model.no_sync() if remaining and self._uses_no_sync else contextlib.nullcontext():
                with (
                    torch.set_grad_enabled(workload.trains),
                    torch.autocast("cuda", workload.autocast, enabled=workload.autocast is not None),
                ):
                    loss = self._loss()
                if workload.trains:
                    loss.backward()
        if workload.trains:
            if isinstance(self._model, OneProcessOfDdp):
                self._model.finish_backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
        loss.item()


def _wrapped(net: nn.Module, way: str, devices: int) -> nn.Module:
    if way == "one":
        return net
    if way == "ddp":
        return OneProcessOfDdp(net, devices)
    return nn.DataParallel(net, range(devices))


def _host_seconds(entries: list[Entry]) -> float:
    return sum(entry.host_seconds for entry in entries)


@functools.cache
def _yardstick() -> _Loop:
    return _Loop(Workload(bert, texts(8), rows=1, trains=False), "one", devices=1)


def _yardstick_seconds() -> float:
    return min(_host_seconds(_yardstick().traced_step()) for _ in range(2))
