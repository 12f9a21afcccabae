"""Holds the model of time against step times that others have measured on GPUs. No constant was fitted to them."""

from functools import partial
from typing import NamedTuple

from benchmarks.modelled.machines import T4, TITAN_RTX, V100, Machine
from benchmarks.modelled.tracing import typical_step
from benchmarks.modelled.workloads import Workload, bert, gpt2, images, resnet50, texts
from benchmarks.results import markdown_table


class Measurement(NamedTuple):
    title: str
    source: str
    workload: Workload
    machine: Machine
    milliseconds: dict[str, float]  # by way


_eager_gpt2 = partial(gpt2, attn_implementation="eager")

MEASUREMENTS = [
    Measurement(
        "GPT-2, 2 TITAN RTX with NVLink",
        "huggingface/transformers, issue 9371",
        Workload(_eager_gpt2, texts(1024, label_per_token=True), rows=4, autocast=None),
        Machine(TITAN_RTX, 2),
        {"one": 510, "stock": 553, "ddp": 510},
    ),
    Measurement(
        "ResNet-50, 4 T4",
        "GoogleCloudPlatform/vertex-ai-samples, pytorch_efficient_training",
        Workload(resnet50, images(224), rows=32, autocast=None),
        Machine(T4, 4),
        {"one": 313, "stock": 402, "ddp": 343},
    ),
    # Not all settings of these two were published, so their workloads are stand-ins.
    Measurement(
        "like Transformer-XL, 4 V100",
        "kimiyoung/transformer-xl, issue 66",
        Workload(
            partial(_eager_gpt2, n_embd=410, n_head=10, n_layer=16, n_inner=2100, vocab_size=20000),
            texts(300, label_per_token=True),
            rows=15,
            autocast=None,
        ),
        Machine(V100, 4),
        {"stock": 350, "ddp": 260},
    ),
    Measurement(
        "like mpnet on short texts, 4 V100",
        "the manual of sentence-transformers, distributed training",
        Workload(bert, texts(32), rows=32, autocast=None),
        Machine(V100, 4),
        {"one": 11.7, "stock": 34.8, "ddp": 18.3},
    ),
]


def print_comparison() -> None:
    rows = []
    for measurement in MEASUREMENTS:
        published = measurement.milliseconds
        modelled = {way: _modelled_milliseconds(measurement, way) for way in published}
        rows.append([f"{measurement.title}: modelled", *_cells(modelled)])
        rows.append([f"published by {measurement.source}", *_cells(published)])
    print("Step times. One GPU takes one device's batch here.\n")
    print(markdown_table(["Measurement", "one GPU", "stock", "DDP", "stock / DDP"], rows))


def _modelled_milliseconds(measurement: Measurement, way: str) -> float:
    gpu = measurement.machine.gpu
    machine = Machine(gpu, 1) if way == "one" else measurement.machine
    return typical_step(measurement.workload, way, machine).timing(gpu.hardware).seconds * 1000


def _cells(milliseconds: dict[str, float]) -> list[str]:
    times = [f"{milliseconds[way]:.0f} ms" if way in milliseconds else "" for way in ("one", "stock", "ddp")]
    return [*times, f"{milliseconds['stock'] / milliseconds['ddp']:.2f}"]
