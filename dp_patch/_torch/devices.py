"""Devices, their generators and autocast, and torch's own copies between them."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _python
from dp_patch._torch.modes import Context
from dp_patch._torch.modules import parallel_module

_C: Any = torch._C
_device = functools.cache(torch.device)  # its parser takes longer than a look-up


def devices_of(entries: Sequence[Any], kind: str | None = None) -> list[torch.device]:
    """The accelerators that a ``device_ids`` list names. Finding out their ``kind`` takes a while."""
    kind = kind or torch._utils._get_available_device_type()
    index_of = torch._utils._get_device_index
    return [_device(kind, entry if type(entry) is int else index_of(entry, True)) for entry in entries]


def all_device_ids() -> Sequence[int] | None:
    return parallel_module("data_parallel")._get_all_device_indices()  # type: ignore[no-any-return]


def in_turn(devices: Sequence[torch.device], pending: Iterator[Any]) -> list[Any]:
    """Take one result for each device, while that device is the current one.

    A native kernel switches to its operands' device, but the code that chooses it does not, as attention's and cuDNN's,
    nor does a kernel that is written in Python. This runs for every operator, so it makes no guard object.
    """
    if not devices:
        return []
    backend = backend_of(devices[0])
    exchange = backend._exchange_device
    earlier = exchange(devices[0].index)
    try:
        results = [next(pending)]
        for device in devices[1:]:
            exchange(device.index)
            results.append(next(pending))
        return results
    finally:
        backend._maybe_exchange_device(earlier)  # which makes no context


@functools.cache
def backend_of(device: torch.device) -> Any:
    return getattr(torch, device.type)  # `type` builds its string anew each time


def on_device(device: torch.device) -> Any:
    """Makes it the current one for a block."""
    return backend_of(device).device(device.index)


def count_devices(kind: str) -> int:
    return getattr(torch, kind).device_count()  # type: ignore[no-any-return]


def output_index_of(entry: Any, device_0: torch.device) -> int:
    """The index of an ``output_device``, which is -1 for the CPU."""
    if type(entry) is int:
        return entry
    return device_0.index if entry is None else torch._utils._get_device_index(entry, True, True)


def output_device_of(entry: Any, device_0: torch.device) -> torch.device:
    """As in stock, -1 is the CPU."""
    if entry is None:
        return device_0
    return torch.device("cpu") if entry == -1 else devices_of([entry])[0]


def autocast_state(device_type: str) -> tuple[bool, torch.dtype]:
    return torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def may_use_tf32(modules: Iterable[nn.Module], device: torch.device) -> bool:
    if torch.version.cuda is None or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    uses_cudnn = any(isinstance(module, nn.modules.conv._ConvNd | nn.RNNBase) for module in modules)
    try:
        return bool(torch.backends.cuda.matmul.allow_tf32 or (uses_cudnn and torch.backends.cudnn.allow_tf32))
    except RuntimeError:  # the program has chosen a precision by torch's newer settings
        return True


def profiled(name: str) -> Context:
    """``record_function``, which is not free, only while a profiler is listening."""
    return (
        torch.autograd.profiler.record_function(name)
        if torch.autograd._profiler_enabled()
        else contextlib.nullcontext()
    )


def capture_exception(where: str) -> Callable[[], object]:
    """A function that raises the exception being handled, as stock reports it. It keeps no frame alive."""
    return torch._utils.ExceptionWrapper(where=where).reraise  # type: ignore[no-any-return]


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.cuda.OutOfMemoryError) or "out of memory" in str(error)


_DEVICE_ERROR = re.compile(r"\b(CUDA|HIP|NCCL|cuDNN|MIOpen|cuFFT|cuSOLVER)( driver| runtime)? error\b", re.IGNORECASE)
_REFUSED_ARGUMENTS = re.compile(r"_STATUS_(NOT_SUPPORTED|BAD_PARAM)")


def is_device_error(error: BaseException) -> bool:
    """Whether a device, its driver or one of its libraries has failed. Most of these have no class of their own."""
    if is_out_of_memory(error) or isinstance(error, getattr(torch, "AcceleratorError", ())):
        return True
    if not isinstance(error, RuntimeError) or _REFUSED_ARGUMENTS.search(str(error)):
        return False
    return bool(_DEVICE_ERROR.search(str(error)))


def generator_of(device: torch.device) -> torch.Generator:
    return backend_of(device).default_generators[device.index]  # type: ignore[no-any-return]


def exchange_states(first: torch.Generator, second: torch.Generator) -> None:
    """Swap the states of two generators of one device.

    CUDA's can swap pointers. Setting its state would count as seeding, after which cuDNN builds the dropout state of
    its RNNs again, and waits for the device.
    """
    if _shares_states(first.device):
        state = first.graphsafe_get_state()
        first.graphsafe_set_state(second)
        second.graphsafe_set_state(state)
    else:
        numbers = first.get_state()
        first.set_state(second.get_state())
        second.set_state(numbers)


@functools.cache
def _shares_states(device: torch.device) -> bool:
    try:
        torch.Generator(device).graphsafe_get_state()
    except RuntimeError:
        return False
    return True


def is_seeded(function: Any) -> bool:
    """Whether this is one of torch's functions for an operator that takes numbers from a generator."""
    return function in _seeded_functions(getattr(function, "__name__", ""))


@functools.lru_cache(maxsize=4096)
def _seeded_functions(name: str) -> list[Any]:
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else ()
    if not any(torch.Tag.nondeterministic_seeded in getattr(packet, overload).tags for overload in overloads):
        return []
    return [getattr(owner, name, None) for owner in (torch, Tensor, nn.functional)]


def state_bytes(generator: torch.Generator) -> bytes:
    state = generator.get_state()
    return _python.bytes_at(state.data_ptr(), state.numel())


# Torch's own copies between devices are plain tensors, and ask no class's `__torch_function__`.
ignoring_subclasses = _C.DisableTorchFunctionSubclass


HAS_NCCL = hasattr(_C, "_nccl_all_reduce")


# NCCL hangs if two threads start their collectives on the devices in different orders.
_collectives = _python.fork_safe_lock()


def reduce_add(rows: Sequence[Sequence[Tensor]], destination: int) -> Sequence[Tensor]:
    """Stock's sum of each column."""
    flat = [gradient for row in rows for gradient in row]
    with _collectives:
        return parallel_module("_functions").ReduceAddCoalesced.apply(destination, len(rows[0]), *flat)  # type: ignore[no-any-return]


def multiply_bytes(rows: Tensor, columns: Tensor) -> Tensor:
    """The int32 product of int8 matrices. Some devices lack it, so callers try it first."""
    return torch._int_mm(rows, columns)
