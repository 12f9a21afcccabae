"""A real forward and backward on simulated devices, in both modes: bytes, load and peak memory."""

import argparse
import gc
import math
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

WAYS = {
    "stock": dp_patch.disabled(),
    "replicas": dp_patch.enabled(mode="replicas", broadcast="always"),
    "exact": dp_patch.enabled(mode="exact", broadcast="always"),
}


class Workload(NamedTuple):
    name: str
    model: Callable[[], nn.Module]
    batch: Callable[[], Tensor]


class Figure(NamedTuple):
    name: str
    values: dict[str, float]  # by way

    def cells(self) -> list[str]:
        return [self.name, *(f"{self.values[way]:.2f}" for way in WAYS)]


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="models of fewer layers")
    with one_thread_per_kernel():
        figures = list(_figures(parser.parse_args(words).quick))
    print(
        f"A forward and backward on {DEVICES} simulated devices. Bytes are over one broadcast and one reduction of the "
        "weights. Load is the busiest device's multiply-adds over an even share. Peak memory is the fullest device's "
        f"over one device's. {versions()}\n"
    )
    print(markdown_table(["Figure", *WAYS], [figure.cells() for figure in figures]))


def _figures(quick: bool) -> Iterator[Figure]:
    layers = 1 if quick else 4
    tokens = partial(torch.randint, VOCABULARY, (64, 32))
    workloads = [
        Workload("BERT", partial(Bert, layers, 64), tokens),
        Workload("Llama", partial(Llama, layers, 64), tokens),
        Workload("ResNet", partial(resnet, (layers, 1), 32), partial(torch.randn, 64, 3, 32, 32)),
    ]
    for done, workload in enumerate(workloads):
        show_progress(done, len(workloads), f"Bytes, load and peak memory: {workload.name}")
        yield from _counts(workload)


def _prepared(workload: Workload, wrap: Callable[[nn.Module], nn.Module]) -> tuple[nn.Module, Callable[[], None]]:
    """The model and its step, which has run once."""
    torch.default_generator.manual_seed(0)  # the devices keep seeds of their own, or their dropout would repeat
    model = wrap(workload.model().cuda())
    x = workload.batch().cuda()
    labels = torch.randint(CLASSES, (len(x),)).cuda()

    def step() -> None:
        nn.functional.cross_entropy(model(x), labels).backward()
        model.zero_grad()

    step()
    gc.collect()
    return model, step


def _counts(workload: Workload) -> Iterator[Figure]:
    moved: dict[str, float] = {}
    peaks: dict[str, float] = {}
    loads: dict[str, float] = {}
    with simulated_devices(DEVICES) as simulation:
        with dp_patch.disabled():
            alone = _peak(_prepared(workload, lambda net: net)[1])
        for way, scope in WAYS.items():
            with scope:
                model, step = _prepared(workload, nn.DataParallel)
                before = simulation.bytes_moved
                peaks[way] = _peak(step) / alone
                least = 2 * (DEVICES - 1) * sum(parameter.nbytes for parameter in model.parameters())
                moved[way] = (simulation.bytes_moved - before) / least
                loads[way] = max(dp_patch.explain(model).shares or _shares_of_replicas(model, step)) * DEVICES
                del model, step
    yield Figure(f"Bytes: {workload.name}", moved)
    yield Figure(f"Load: {workload.name}", loads)
    yield Figure(f"Peak memory: {workload.name}", peaks)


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
