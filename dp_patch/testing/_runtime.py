"""`torch.cuda` and `torch.accelerator`: queries, device guards, streams, generators and memory statistics."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from ._machine import Machine
from ._patches import Patches
from ._streams import Event, Stream
from ._threads import taking_part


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


def install(patches: Patches, machine: Machine) -> None:
    """Present the machine as torch's GPUs."""
    # torch offers most of these functions in several modules, and which ones depends on its release.
    modules = torch.cuda, torch.cuda.memory, torch.cuda.random, torch.accelerator
    for name, stand_in in _stand_ins(machine).items():
        for module in (*modules, getattr(torch.accelerator, "memory", None)):
            patches.replace(module, name, stand_in)
    patches.replace(torch.cuda, "_lazy_init", _refuse_real_cuda)
    patches.replace(torch.cuda.random, "_lazy_init", _nothing)
    patches.replace(torch.cuda.random, "_lazy_call", lambda call, **kwargs: call())
    patches.replace(torch.Tensor, "record_stream", _nothing)
    patches.set(torch._C, "_cuda_clearCublasWorkspaces", _nothing)
    patches.set(torch.cuda, "default_generators", machine.generators)
    patches.set(torch.cuda, "Stream", Stream)
    patches.set(torch.cuda, "Event", Event)
    # Activation checkpointing saves the devices' random state only if this is set.
    patches.set(torch.cuda, "_initialized", True)
    _install_guards(patches, machine)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _refuse_real_cuda() -> None:
    # Returning would make torch's C++ side believe, for the rest of the process, that CUDA is initialised.
    raise RuntimeError("This call needs a real GPU: it is not supported on simulated devices.")


def _stand_ins(machine: Machine) -> dict[str, Callable[..., Any]]:
    """By the name of torch's function."""
    memory = machine.memory
    thread = machine.thread
    default_streams = [Stream(device) for device in machine.devices]

    def properties(device: Any = None) -> _Properties:
        machine.index(device)
        return _Properties()

    def set_device(device: Any) -> None:
        if not (isinstance(device, int) and device < 0):
            thread.device = machine.index(device)

    def exchange_device(index: int) -> int:
        earlier = thread.device
        set_device(index)
        return earlier

    def current_stream(device: Any = None) -> Any:
        index = machine.index(device)
        return thread.streams.get(index, default_streams[index])

    def set_stream(stream: Stream | None) -> None:
        if stream is not None:
            thread.device = stream.device_index
            thread.streams[stream.device_index] = stream

    def statistics(device: Any = None) -> dict[str, int]:
        """`memory_allocated` and its relatives read these."""
        figures = memory.usage(machine.index(device)).items()
        kinds = ("allocated", "active", "reserved")
        return {f"{kind}_bytes.all.{name}": figure for kind in kinds for name, figure in figures}

    def free_and_total(device: Any = None) -> tuple[int, int]:
        return _Properties.total_memory - memory.usage(machine.index(device))["current"], _Properties.total_memory

    return {
        "init": _nothing,
        "is_available": lambda: True,
        "device_count": lambda: machine.count,
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        "get_device_properties": properties,
        "is_bf16_supported": lambda including_emulation=True: True,
        "can_device_access_peer": lambda device, peer_device: True,
        # The current device.
        "current_device": machine.index,
        "current_device_index": machine.index,
        "current_device_idx": machine.index,
        "set_device": set_device,
        "set_device_index": set_device,
        "set_device_idx": set_device,
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": exchange_device,
        # Streams.
        "default_stream": lambda device=None: default_streams[machine.index(device)],
        "current_stream": current_stream,
        "set_stream": set_stream,
        "is_current_stream_capturing": lambda: False,
        "synchronize": _nothing,
        # Memory.
        "memory_stats": statistics,
        "reset_peak_memory_stats": lambda device=None: memory.reset_peak(machine.index(device)),
        "reset_accumulated_memory_stats": _nothing,
        "mem_get_info": free_and_total,
        "get_memory_info": free_and_total,
        "empty_cache": _nothing,
        "ipc_collect": _nothing,
    }


def _install_guards(patches: Patches, machine: Machine) -> None:
    """Inside a device guard, even a thread that is older than the simulation takes part."""

    def enter(guard: Any) -> None:
        with ExitStack() as stack:
            stack.enter_context(machine.selecting(-1 if guard.idx is None else guard.idx))
            stack.enter_context(taking_part())
            vars(guard).setdefault("_entries", []).append(stack.pop_all())

    def leave(guard: Any, *exception: object) -> None:
        guard._entries.pop().close()

    for guard in filter(None, (torch.cuda.device, getattr(torch.accelerator, "device_index", None))):
        patches.set(guard, "__enter__", enter)
        patches.set(guard, "__exit__", leave)
