"""What replicas cost beside stock's, on simulated devices: host time, bytes and memory."""

import contextlib
import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import dp_patch
from benchmarks.models import Bert, resnet
from benchmarks.results import Results, Row, show_progress
from benchmarks.unchecked import unchecked_devices
from dp_patch.testing import simulated_devices

DEVICES, WIDTH = 4, 256

Step = Callable[[], object]
Workload = Callable[[], Step]
Scope = contextlib.AbstractContextManager[None]


class Figure(NamedTuple):
    name: str
    workload: Workload
    broadcast: str = "always"


class Meter(NamedTuple):
    name: str
    unit: str
    measure: Callable[[Workload, Scope], float]
    rounds: int = 1


@contextlib.contextmanager
def one_thread_per_kernel() -> Iterator[None]:
    """Each replica's thread would otherwise start a pool of its own, and they would fight over the cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@one_thread_per_kernel()
def run(quick: bool) -> Results:
    plan = [(meter, figure) for meter, figures in _plan(quick) for figure in figures]
    rows = []
    for done, (meter, figure) in enumerate(plan):
        name = f"{meter.name}: {figure.name}"
        show_progress(done, len(plan), name)
        # In turns, so that a change in the machine's load falls on both.
        rounds = [_stock_and_patched(meter, figure) for _ in range(meter.rounds)]
        values = {contender: statistics.median(each[contender] for each in rounds) for contender in rounds[0]}
        rows.append(Row(name, meter.unit, values))
    method = (
        "Host time is for one call whose forward does no arithmetic, on narrow models with the named depth. "
        "Bytes are between devices, for one step. Memory is the sum of the devices' peaks. Nothing here is GPU time."
    )
    return Results(f"Cost on {DEVICES} simulated devices", method, rows)


def _plan(quick: bool) -> list[tuple[Meter, list[Figure]]]:
    bert = partial(Bert, 1 if quick else 24, width=8)
    resnet152 = partial(resnet, (1,) if quick else (3, 8, 36, 3), width=1)
    changed = '`broadcast="changed"`'
    return [
        (
            Meter("Host time", "ms", partial(_host_time, seconds=0 if quick else 0.4), rounds=1 if quick else 5),
            [
                Figure("BERT-large", partial(_idle, bert)),
                Figure("ResNet-152", partial(_idle, resnet152)),
                Figure("BERT-large and an LSTM", partial(_idle, bert, partial(nn.LSTM, 8, 8))),
                Figure(f"BERT-large, {changed}", partial(_idle, bert), "changed"),
                Figure("one layer", partial(_idle, partial(nn.Linear, 8, 8))),
                Figure("BERT-large, last replicas still held", partial(_idle, bert, wrapper=_HoldsReplicas)),
            ],
        ),
        (Meter("Python calls", "calls", _python_calls), [Figure("a model that is not wrapped", _not_wrapped)]),
        (
            Meter("Bytes", "kB", _kilobytes_moved),
            [
                Figure("training", _training),
                Figure("stored activations that nobody reads", partial(_training, layer=_StoresItsOutput)),
                Figure("accumulating 8 batches", partial(_training, batches=8)),
                Figure(f"7 of 8 layers frozen, {changed}", partial(_training, frozen=7), "changed"),
                Figure(f"evaluation, {changed}", _evaluation, "changed"),
            ],
        ),
        (
            Meter("Peak memory", "kB", _peak_kilobytes),
            [Figure("training", _training), Figure("accumulating 8 batches", partial(_training, batches=8))],
        ),
    ]


def _stock_and_patched(meter: Meter, figure: Figure) -> dict[str, float]:
    return {
        "stock": meter.measure(figure.workload, dp_patch.disabled()),
        "dp_patch": meter.measure(figure.workload, dp_patch.enabled(mode="replicas", broadcast=figure.broadcast)),
    }


# Meters


def _warmed_up(workload: Workload) -> Step:
    step = workload()
    step()
    gc.collect()
    return step


def _host_time(workload: Workload, patch: Scope, seconds: float) -> float:
    with unchecked_devices(DEVICES), patch:
        step = _warmed_up(workload)
        step()  # replicas that are held take a second set
        calls, start = 0, time.perf_counter()
        # A mean over many calls, so that garbage collection is charged to whoever causes it.
        while not calls or time.perf_counter() - start < seconds:
            step()
            calls += 1
        return (time.perf_counter() - start) / calls * 1000


def _python_calls(workload: Workload, patch: Scope) -> float:
    events: list[str] = []
    with patch:
        step, profiler = _warmed_up(workload), sys.getprofile()
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            step()
        finally:
            sys.setprofile(profiler)
    return events.count("call")


def _kilobytes_moved(workload: Workload, patch: Scope) -> float:
    with simulated_devices(DEVICES) as simulation, patch:
        step = _warmed_up(workload)
        before = simulation.bytes_moved
        step()
        return (simulation.bytes_moved - before) / 1000


def _peak_kilobytes(workload: Workload, patch: Scope) -> float:
    with simulated_devices(DEVICES), patch:
        step = _warmed_up(workload)
        for device in range(DEVICES):
            torch.cuda.reset_peak_memory_stats(device)
        step()
        return sum(map(torch.cuda.max_memory_allocated, range(DEVICES))) / 1000


# Workloads


class _Idle(nn.ModuleList):
    """It is replicated, and writes an attribute, but computes nothing."""

    calls = 0

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        return x


class _HoldsReplicas(nn.DataParallel):  # type: ignore[type-arg]
    def replicate(self, module: Any, device_ids: Any) -> Any:
        self.last_replicas = super().replicate(module, device_ids)
        return self.last_replicas


class _StoresItsOutput(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        output = super().forward(input)
        self.activations = output.detach().repeat(1, WIDTH)  # as large as the weight, so that moving it would show
        return output


def _idle(*parts: Callable[[], nn.Module], wrapper: Callable[[nn.Module], nn.Module] = nn.DataParallel) -> Step:
    return partial(wrapper(_Idle(part() for part in parts).cuda()), torch.zeros(4 * DEVICES, 1).cuda())


def _not_wrapped() -> Step:
    return partial(Bert(2, width=8), torch.zeros(1, 4, dtype=torch.long))


def _eight_layers(layer: type[nn.Linear] = nn.Linear) -> tuple[nn.Sequential, Tensor]:
    return nn.Sequential(*(layer(WIDTH, WIDTH) for _ in range(8))).cuda(), torch.randn(DEVICES, WIDTH).cuda()


def _training(batches: int = 1, frozen: int = 0, layer: type[nn.Linear] = nn.Linear) -> Step:
    net, x = _eight_layers(layer)
    net[:frozen].requires_grad_(False)
    model: Any = nn.DataParallel(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)

    def step() -> None:
        for remaining in reversed(range(batches)):
            with model.no_sync() if remaining and dp_patch.is_enabled() else contextlib.nullcontext():
                model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _evaluation() -> Step:
    net, x = _eight_layers()
    return partial(torch.no_grad()(nn.DataParallel(net.eval()).__call__), x)
