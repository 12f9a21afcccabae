"""`torch.cuda` and `torch.accelerator`: queries, device guards, generators and memory statistics."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from . import _streams
from ._machine import Machine
from ._patches import Patches

_accelerator: Any = torch.accelerator


@dataclass(frozen=True)
class _Properties:
    """So slow a device that even a toy model gains from several."""

    name: str = "Simulated GPU"
    major: int = 8
    minor: int = 0
    total_memory: int = 16 * 2**30
    multi_processor_count: int = 1
    clock_rate: float = 1e-6
    memory_clock_rate: float = 1e-6
    memory_bus_width: int = 8


def install(patches: Patches, machine: Machine, activate: Callable[[], AbstractContextManager[None]]) -> None:
    """Present the machine as torch's GPUs. A device guard enters `activate()` on its thread."""
    _install_queries(patches, machine)
    _install_guards(patches, machine, activate)
    _install_generators(patches, machine)
    _install_statistics(patches, machine)
    _streams.install(patches, machine)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _refuse_real_cuda() -> None:
    # Returning would make torch's C++ side believe, for the rest of the process, that CUDA is initialised.
    raise RuntimeError("This call needs a real GPU: it is not supported on simulated devices.")


def _install_queries(patches: Patches, machine: Machine) -> None:
    def properties(device: Any = None) -> _Properties:
        machine.index(device)
        return _Properties()

    for module in (torch.cuda, _accelerator):
        patches.replace(module, "is_available", lambda: True)
        patches.replace(module, "device_count", lambda: machine.count)
        patches.replace(module, "synchronize", _nothing)
        patches.replace(module, "empty_cache", _nothing)
    patches.replace(_accelerator, "current_accelerator", lambda check_available=False: torch.device("cuda"))
    patches.replace(torch.cuda, "get_device_properties", properties)
    patches.replace(torch.cuda, "is_bf16_supported", lambda including_emulation=True: True)
    patches.replace(torch.cuda, "is_current_stream_capturing", lambda: False)
    patches.replace(torch.cuda, "can_device_access_peer", lambda device, peer_device: True)
    patches.replace(torch.cuda, "init", _nothing)
    patches.replace(torch.cuda, "ipc_collect", _nothing)
    patches.replace(torch.cuda, "_lazy_init", _refuse_real_cuda)
    patches.set(torch._C, "_cuda_clearCublasWorkspaces", _nothing)
    # Activation checkpointing saves the devices' random state only if this is set.
    patches.set(torch.cuda, "_initialized", True)


def _install_guards(patches: Patches, machine: Machine, activate: Callable[[], AbstractContextManager[None]]) -> None:
    def set_device(device: Any) -> None:
        if not (isinstance(device, int) and device < 0):
            machine.thread.device = machine.index(device)

    def exchange_device(index: int) -> int:
        earlier = machine.thread.device
        set_device(index)
        return earlier

    def enter(guard: Any) -> None:
        with ExitStack() as stack:
            stack.enter_context(machine.selecting(-1 if guard.idx is None else guard.idx))
            stack.enter_context(activate())
            vars(guard).setdefault("_entries", []).append(stack.pop_all())

    def leave(guard: Any, *exception: object) -> None:
        guard._entries.pop().close()

    patches.replace(torch.cuda, "current_device", machine.index)
    patches.replace(torch.cuda, "set_device", set_device)
    patches.replace(torch.cuda, "_exchange_device", exchange_device)
    patches.replace(torch.cuda, "_maybe_exchange_device", exchange_device)
    for suffix in ("index", "idx"):
        patches.replace(_accelerator, f"current_device_{suffix}", machine.index)
        patches.replace(_accelerator, f"set_device_{suffix}", set_device)
    for guard in (torch.cuda.device, torch.cuda._DeviceGuard, getattr(_accelerator, "device_index", None)):
        if guard is not None:
            patches.set(guard, "__enter__", enter)
            patches.set(guard, "__exit__", leave)


def _install_generators(patches: Patches, machine: Machine) -> None:
    patches.set(torch.cuda, "default_generators", machine.generators)
    patches.replace(torch.cuda.random, "_lazy_init", _nothing)
    patches.replace(torch.cuda.random, "_lazy_call", lambda call, **kwargs: call())
    patches.replace(torch.cuda.random, "current_device", machine.index)
    patches.replace(torch.cuda.random, "device_count", lambda: machine.count)


def _install_statistics(patches: Patches, machine: Machine) -> None:
    memory = machine.memory

    def statistics(device: Any = None) -> dict[str, int]:
        index = machine.index(device)
        figures = {"current": memory.allocated(index), "peak": memory.peak(index)}
        kinds = ("allocated", "active", "reserved")
        return {f"{kind}_bytes.all.{name}": figure for kind in kinds for name, figure in figures.items()}

    def reset_peak(device: Any = None) -> None:
        memory.reset_peak(machine.index(device))

    def free_and_total(device: Any = None) -> tuple[int, int]:
        return _Properties.total_memory - memory.allocated(machine.index(device)), _Properties.total_memory

    # `memory_allocated` and its relatives read `memory_stats`.
    for module in (torch.cuda, torch.cuda.memory, _accelerator, getattr(_accelerator, "memory", None)):
        patches.replace(module, "memory_stats", statistics)
        patches.replace(module, "reset_peak_memory_stats", reset_peak)
        patches.replace(module, "reset_accumulated_memory_stats", _nothing)
        patches.replace(module, "mem_get_info", free_and_total)
        patches.replace(module, "get_memory_info", free_and_total)
