"""Simulated CUDA devices for a CPU-only torch. Start Python with the `run` script; README.md beside it has the rest."""

import contextlib
import importlib
import sys
from collections.abc import Iterator

from fakecuda._clock import Timing, timing
from fakecuda._costs import Hardware
from fakecuda._entries import Access, Entry
from fakecuda._races import races

__all__ = [
    "Entry",
    "Hardware",
    "Timing",
    "described_as",
    "memory",
    "note_all_reduce",
    "races",
    "timing",
    "trace",
    "traffic",
]

# Every process under `run` imports this package at start-up. So torch, and what needs it, is imported in the functions.


def _load() -> None:
    importlib.import_module("torch")  # under `run`, this loads the compiled module
    if "fakecuda._native" not in sys.modules:
        raise RuntimeError("fakecuda is not active: start Python with its `run` script")


def traffic(reset: bool = False) -> dict[tuple[str, str], dict[str, int]]:
    """Copies between devices: ``{("cuda:0", "cuda:1"): {"bytes": 40, "copies": 1}, ...}``.

    The host is ``"cpu"``. Pairs without copies are left out. With ``reset``, counting starts again from zero.
    """
    _load()
    from fakecuda import _native

    def name(index: int) -> str:
        return "cpu" if index < 0 else f"cuda:{index}"

    return {
        (name(source), name(destination)): {"bytes": size, "copies": copies}
        for (source, destination), (size, copies) in _native.traffic(reset).items()
    }


def memory(reset: bool = False) -> dict[str, dict[str, int]]:
    """Bytes that tensors hold: ``{"cuda:0": {"live": 40, "peak": 80}, ...}``.

    With ``reset``, each peak drops to its live figure after it has been read.
    """
    _load()
    import torch

    from fakecuda import _native

    usage = {}
    for index in range(_native.device_count()):
        stats = torch._C._accelerator_getDeviceStats(index)["allocated_bytes"]["all"]
        usage[f"cuda:{index}"] = {"live": stats["current"], "peak": stats["peak"]}
        if reset:
            torch._C._accelerator_resetPeakStats(index)
    return usage


@contextlib.contextmanager
def described_as(**properties: object) -> Iterator[None]:
    """Changes what ``torch.cuda.get_device_properties`` reports, and nothing else."""
    _load()
    from fakecuda import _runtime

    before = _runtime.properties
    _runtime.properties = {**before, **properties}
    try:
        yield
    finally:
        _runtime.properties = before


@contextlib.contextmanager
def trace(dry: bool = False) -> Iterator[list[Entry]]:
    """Gives a list, which at the end holds all that was asked of the devices, for ``timing`` and ``races``.

    With ``dry``, kernels on large floating-point tensors compute nothing, so a model of real size takes a moment.
    """
    _load()
    from fakecuda import _native

    entries: list[Entry] = []
    _native.start_trace(dry)
    try:
        yield entries
    finally:
        for kind, name, thread, host_seconds, in_python, queues, tuples, number in _native.stop_trace():
            accesses = [Access(*fields) for fields in tuples]
            entries.append(Entry(kind, name, thread, host_seconds, in_python, queues, accesses, number))


def note_all_reduce(nbytes: int, ranks: int, device: int, stream_id: int) -> None:
    """Adds to the trace this process's part in an all-reduce among ``ranks`` processes. Nothing is copied."""
    _load()
    from fakecuda import _native

    _native.note("collective", f"all_reduce of {ranks}", [(device, stream_id)], nbytes)
