"""The time of a training step on real GPUs: one device, stock DataParallel, both modes of dp_patch, and DDP."""

import contextlib
import gc
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import dp_patch
from benchmarks.models import CLASSES, MAX_TOKENS, VOCABULARY, Bert, resnet
from benchmarks.results import Results, Row, show_progress

_REPEATS = 4  # of a single GPU among the device ids
_ROWS = 64  # on each GPU, however often it is listed
_WORDS = 30522


class Workload(NamedTuple):
    """``rows`` is the batch of each entry among the device ids."""

    name: str
    model: Callable[[], nn.Module]
    batch: Callable[[int], Tensor]
    rows: int
    batches_per_step: int = 1


def run(quick: bool) -> Results:
    count = torch.cuda.device_count()
    devices = list(range(count)) if count > 1 else [0] * _REPEATS
    workloads = _workloads(quick, _ROWS // devices.count(0))
    steps = 1 if quick else 12
    wrap = partial(nn.DataParallel, device_ids=devices)
    contenders: dict[str, tuple[Callable[..., Any], list[int], Any]] = {
        "one device": (lambda net: net, devices[:1], dp_patch.disabled()),
        "stock": (wrap, devices, dp_patch.disabled()),
        "dp_patch": (wrap, devices, dp_patch.enabled(mode="replicas")),
        "dp_patch, exact": (wrap, devices, dp_patch.enabled(mode="exact")),
    }
    total = len(contenders) * len(workloads) + 1
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for workload in workloads:
        for name, (own_wrap, used, patch) in contenders.items():
            show_progress(sum(map(len, times.values())), total, f"{workload.name}: {name}")
            with patch:
                times[name].append(_step_time(workload, own_wrap, used, len(devices) // len(used), steps))
            gc.collect()
            torch.cuda.empty_cache()
    backend = "nccl" if dist.is_nccl_available() else "gloo"
    show_progress(total - 1, total, f"every workload: DDP over {backend}")
    with tempfile.TemporaryDirectory() as folder:
        arguments = (count, backend, Path(folder), workloads, len(devices) // count, steps)
        torch.multiprocessing.spawn(_distributed_process, arguments, nprocs=count)
        times["DDP"] = [float(word) for word in (Path(folder) / "times").read_text().split()]
    where = f"{count} GPUs" if count > 1 else f"one GPU, as device_ids={devices}"
    alone = "" if count > 1 else " One GPU shows the cost of launching and no speed-up, and DDP has one process."
    return Results(
        f"Time of a training step on {where} ({torch.cuda.get_device_name(0)})",
        f"The median of {steps} steps with AdamW, under autocast to float16. One device takes the others' batches in "
        f"turn. DDP runs over {backend}. dp_patch and DDP accumulate under `no_sync`, which stock lacks.{alone}",
        [Row(each.name, "ms", {name: times[name][index] for name in times}) for index, each in enumerate(workloads)],
    )


def _workloads(quick: bool, rows: int) -> list[Workload]:
    bert = partial(Bert, 1, 8) if quick else partial(Bert, 12, 768, _WORDS)
    resnet50 = partial(resnet, (1,), 2) if quick else partial(resnet, (3, 4, 6, 3), 64)
    tokens = partial(_tokens, 4 if quick else MAX_TOKENS)
    images = partial(_images, 16 if quick else 224)
    if quick:
        rows = 2
    return [
        Workload(f"BERT-base, {rows} texts of 128 tokens a device", bert, tokens, rows),
        Workload("The same, accumulating 4 batches", bert, tokens, rows, batches_per_step=4),
        Workload(f"ResNet-50, {rows} images of 224 pixels a device", resnet50, images, rows),
    ]


def _tokens(length: int, rows: int) -> Tensor:
    return torch.randint(VOCABULARY, (rows, length))


def _images(size: int, rows: int) -> Tensor:
    return torch.randn(rows, 3, size, size)


def _step_time(workload: Workload, wrap: Callable[..., Any], devices: Sequence[int], turns: int, steps: int) -> float:
    """In milliseconds. Where there are fewer devices than batches, each takes several ``turns``."""
    torch.default_generator.manual_seed(0)  # the devices keep seeds of their own, or their dropout would repeat
    model, rows = wrap(workload.model().cuda()), workload.rows * len(devices)
    x, labels = workload.batch(rows).cuda(), torch.randint(CLASSES, (rows,)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    no_sync = getattr(model, "no_sync", contextlib.nullcontext)
    times = []
    for _ in range(2 + steps // 4 + steps):  # the first ones warm up
        start = time.perf_counter()
        for remaining in reversed(range(turns * workload.batches_per_step)):
            with no_sync() if remaining else contextlib.nullcontext():
                with torch.autocast("cuda", torch.float16):
                    loss = nn.functional.cross_entropy(model(x), labels)
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        for device in devices:
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[-steps:]) * 1000


def _distributed_process(
    rank: int, count: int, backend: str, folder: Path, workloads: list[Workload], turns: int, steps: int
) -> None:
    dp_patch.disable()  # DP_PATCH may be set
    if sys.platform == "linux":  # the processes are on one machine, whose name may not resolve
        os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", "lo")
    torch.cuda.set_device(rank)
    dist.init_process_group(backend, (folder / "store").as_uri(), world_size=count, rank=rank)
    wrap = partial(nn.parallel.DistributedDataParallel, device_ids=[rank])
    times = [_step_time(workload, wrap, [rank], turns, steps) for workload in workloads]
    if rank == 0:
        (folder / "times").write_text(" ".join(map(str, times)))
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # a thread of torch that still needs the interpreter would abort its shutdown
