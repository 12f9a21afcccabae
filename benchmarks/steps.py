"""A real forward and backward on simulated devices, in both modes: host time, bytes, load and peak memory."""

import argparse
import gc
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import dp_patch
from benchmarks.models import CLASSES, VOCABULARY, Bert, Llama, resnet
from benchmarks.results import markdown_table, show_progress, versions
from benchmarks.simulated import DEVICES, one_thread_per_kernel
from dp_patch.testing import simulated_devices
from dp_patch.testing._unchecked import unchecked_devices

WAYS = {
    "stock": dp_patch.disabled(),
    "replicas": dp_patch.enabled(mode="replicas", broadcast="always"),
    "exact": dp_patch.enabled(mode="exact", broadcast="always"),
}


class Workload(NamedTuple):
    name: str
    model: Callable[[], nn.Module]
    batch: Callable[[], Tensor]
    most_time: float | None = None  # of an exact call, over stock's


class Figure(NamedTuple):
    name: str
    values: dict[str, float]  # by way
    limit: float | None  # for the exact call

    def cells(self) -> list[str]:
        verdict = ["", ""] if self.limit is None else [f"{self.limit:.2f}", "yes" if self.holds else "**no**"]
        return [self.name, *(f"{self.values[way]:.2f}" for way in WAYS), *verdict]

    @property
    def holds(self) -> bool:
        return self.limit is None or self.values["exact"] <= self.limit


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few layers and rounds; the times mean nothing")
    with one_thread_per_kernel():
        figures = list(_figures(parser.parse_args(words).quick))
    print(
        f"A forward and backward on {DEVICES} simulated devices. Host time is over stock's, on narrow models. Bytes "
        "are over one broadcast and one reduction of the weights. Load is the busiest device's multiply-adds over an "
        f"even share. Peak memory is the fullest device's over one device's. Nothing here is GPU time. {versions()}\n"
    )
    print(markdown_table(["Figure", *WAYS, "Exact: at most", "Holds"], [figure.cells() for figure in figures]))


def _figures(quick: bool) -> Iterator[Figure]:
    layers, short = 1 if quick else 12, partial(torch.randint, VOCABULARY, (12, 4))
    narrow = [
        Workload("BERT", partial(Bert, layers, 8), short, 0.85),
        Workload("Llama", partial(Llama, layers, 8), short, 0.9),
        Workload("ResNet-50", partial(resnet, (1,) if quick else (3, 4, 6, 3), 1), partial(torch.randn, 12, 3, 8, 8)),
    ]
    layers, long = 1 if quick else 4, partial(torch.randint, VOCABULARY, (64, 32))
    wide = [
        Workload("BERT", partial(Bert, layers, 64), long),
        Workload("Llama", partial(Llama, layers, 64), long),
        Workload("ResNet", partial(resnet, (layers, 1), 32), partial(torch.randn, 64, 3, 32, 32)),
    ]
    for done, workload in enumerate(narrow):
        show_progress(done, len(narrow + wide), f"Host time: {workload.name}")
        yield _host_time(workload, rounds=1 if quick else 7)
    for done, workload in enumerate(wide, len(narrow)):
        show_progress(done, len(narrow + wide), f"Bytes, load and peak memory: {workload.name}")
        yield from _counts(workload)


def _prepared(workload: Workload, wrap: Callable[[nn.Module], nn.Module]) -> tuple[nn.Module, Callable[[], None]]:
    """The model and its step, which has run once."""
    torch.default_generator.manual_seed(0)  # the devices keep seeds of their own, or their dropout would repeat
    model, x = wrap(workload.model().cuda()), workload.batch().cuda()
    labels = torch.randint(CLASSES, (len(x),)).cuda()

    def step() -> None:
        nn.functional.cross_entropy(model(x), labels).backward()
        model.zero_grad()

    step()
    gc.collect()
    return model, step


def _host_time(workload: Workload, rounds: int) -> Figure:
    def seconds(way: str) -> float:
        with WAYS[way]:
            step, start = _prepared(workload, nn.DataParallel)[1], time.process_time()
            for _ in range(3):
                step()
            return time.process_time() - start

    with unchecked_devices(DEVICES):  # in turns, so that a change in the machine's load falls on all
        times = [{way: seconds(way) for way in WAYS} for _ in range(rounds)]
    ratios = {way: statistics.median(each[way] / each["stock"] for each in times) for way in WAYS}
    return Figure(f"Host time: {workload.name}", ratios, workload.most_time)


def _counts(workload: Workload) -> Iterator[Figure]:
    moved, peaks, loads = {}, {}, {}
    with simulated_devices(DEVICES) as simulation:
        with dp_patch.disabled():
            alone = _peak(_prepared(workload, lambda net: net)[1])
        for way, scope in WAYS.items():
            with scope:
                model, step = _prepared(workload, nn.DataParallel)
                before, peaks[way] = simulation.bytes_moved, _peak(step) / alone
                least = 2 * (DEVICES - 1) * sum(parameter.nbytes for parameter in model.parameters())
                moved[way] = (simulation.bytes_moved - before) / least
                loads[way] = max(dp_patch.explain(model).shares or _shares_of_replicas(model, step)) * DEVICES
                del model, step
    yield Figure(f"Bytes: {workload.name}", moved, 1.5)
    yield Figure(f"Load: {workload.name}", loads, 1.15)
    yield Figure(f"Peak memory: {workload.name}", peaks, 0.5)


def _shares_of_replicas(model: nn.Module, step: Callable[[], None]) -> list[float]:
    """Of the multiply-adds in linear and convolution layers."""
    work = [0] * DEVICES

    def count(layer: Any, args: Any, output: Tensor) -> None:
        work[output.device.index] += output.numel() * math.prod(layer.weight.shape[1:])

    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.register_forward_hook(count)
    step()
    return [own / sum(work) for own in work]


def _peak(step: Callable[[], None]) -> int:
    for device in range(DEVICES):
        torch.cuda.reset_peak_memory_stats(device)
    step()
    return max(map(torch.cuda.max_memory_allocated, range(DEVICES)))


if __name__ == "__main__":
    main()
