"""Supplies the bindings that `torch._C` has in a CUDA build, so that `torch.cuda` runs on top of them unchanged.

They are added when `torch._C` exists but `torch` is still being imported, so this file cannot import it.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

from fakecuda import _native

if TYPE_CHECKING:
    from torch import Tensor
    from torch.cuda import Stream

    Tensors = Sequence[Tensor]
    Streams = Sequence[Stream] | None

_NCCL_SUM = 0

# So slow a device that even a toy model gains from several. `fakecuda.described_as` gives a real one's figures.
properties: dict[str, object] = {
    "name": "Simulated CUDA device",
    "major": 8,
    "minor": 0,
    "multi_processor_count": 1,
    "clock_rate": 1,
    "memory_clock_rate": 1,
    "memory_bus_width": 8,
    "max_threads_per_multi_processor": 2048,
    "warp_size": 32,
    "is_integrated": 0,
    "is_multi_gpu_board": 0,
}


def add_cuda_bindings(torch_c: ModuleType) -> None:
    vars(torch_c).update(
        **_device_bindings(),
        **_stream_bindings(torch_c),
        **_memory_bindings(torch_c),
        **_comm_bindings(),
        **_nccl_bindings(),
    )
    _native.register_kernels()


def _device_properties(index: int) -> SimpleNamespace:
    return SimpleNamespace(**{"total_memory": _native.BYTES_PER_DEVICE, "uuid": f"fakecuda-{index}", **properties})


def _nothing(*args: object, **kwargs: object) -> None:
    pass


def _unsupported(name: str) -> type:
    def fail(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"fakecuda does not support {name}")

    return type(name, (), {"__new__": fail})


def _device_bindings() -> dict[str, object]:
    def init() -> None:
        _native.init()
        vars(sys.modules["torch.cuda"]).update(
            default_generators=tuple(map(_native.default_generator, range(_native.device_count()))),
            _get_device_properties=_device_properties,
        )

    def set_device(index: int) -> None:
        sys.modules["torch.cuda"]._lazy_init()
        _native.exchange_device(index)

    def exchange_device(index: int) -> int:
        if index >= 0:
            sys.modules["torch.cuda"]._lazy_init()
        return _native.exchange_device(index)

    return {
        "_has_cuda": True,
        "_cuda_init": init,
        "_cuda_isInBadFork": _native.in_bad_fork,
        "_cuda_getDeviceCount": _native.device_count,
        "_cuda_getDevice": _native.current_device,
        "_cuda_setDevice": set_device,
        "_cuda_exchangeDevice": exchange_device,
        "_cuda_maybeExchangeDevice": lambda index: exchange_device(index),  # it has to be another object
        "_cuda_canDeviceAccessPeer": lambda device, peer: device != peer,
        "_cuda_hasPrimaryContext": lambda index: sys.modules["torch.cuda"].is_initialized(),
        "_cuda_getArchFlags": lambda: "sm_80",
        "_cuda_getCompiledVersion": lambda: 12080,
    }


def _stream_bindings(torch_c: ModuleType) -> dict[str, object]:
    class StreamBase(torch_c.Stream):  # type: ignore[misc, name-defined]
        priority = 0
        cuda_stream = property(lambda self: self.stream_id)

        def __new__(cls, priority: int = 0, **identity: int) -> Any:
            if identity:
                return super().__new__(cls, **identity)
            return super().__new__(cls, "cuda", priority=priority)

    class EventBase(torch_c.Event):  # type: ignore[misc, name-defined]
        cuda_event = property(lambda self: self.event_id)

        def __new__(cls, external: bool = False, **flags: bool) -> Any:
            return super().__new__(cls, "cuda", **flags)

        def record(self, stream: Stream) -> None:
            super().record(stream)
            self._recorded_at = time.perf_counter()

        def elapsed_time(self, end: EventBase) -> float:  # the base class rejects its own subclasses
            return (end._recorded_at - self._recorded_at) * 1000

    def current_stream(index: int) -> tuple[int, int, int]:
        stream = torch_c._accelerator_getStream(index)
        return stream.stream_id, stream.device_index, stream.device_type

    return {
        "_CudaStreamBase": StreamBase,
        "_CudaEventBase": EventBase,
        "_cuda_getCurrentStream": current_stream,
        "_cuda_getCurrentRawStream": lambda index: current_stream(index)[0],
        "_cuda_getDefaultStream": lambda index: (0, *current_stream(index)[1:]),
        "_cuda_setStream": lambda **identity: torch_c._accelerator_setStream(torch_c.Stream(**identity)),
        "_cuda_synchronize": _native.synchronize,
        "_cuda_sleep": _nothing,
        "_cuda_isCurrentStreamCapturing": lambda: False,
        "_CUDAGraph": _unsupported("CUDAGraph"),
        "_graph_pool_handle": _unsupported("graph_pool_handle"),
    }


def _memory_bindings(torch_c: ModuleType) -> dict[str, object]:
    def free_and_total(index: int) -> tuple[int, int]:
        free, total = torch_c._accelerator_getMemoryInfo(index)
        described = _device_properties(index).total_memory
        return max(0, free + described - total), described

    return {
        "_cudart": SimpleNamespace(cudaMemGetInfo=free_and_total),
        "_cuda_memoryStats": torch_c._accelerator_getDeviceStats,
        "_cuda_resetPeakMemoryStats": torch_c._accelerator_resetPeakStats,
        "_cuda_resetAccumulatedMemoryStats": torch_c._accelerator_resetAccumulatedStats,
        "_cuda_getAllocatorBackend": lambda: "native",
        "_cuda_emptyCache": _nothing,
        "_cuda_ipc_collect": _nothing,
        "_cuda_clearCublasWorkspaces": _nothing,
    }


def _comm_bindings() -> dict[str, object]:
    """What `torch.nn.parallel.comm` calls. Work is synchronous, so the streams that scatter gets make no difference."""
    return {
        "_broadcast": _native.broadcast,
        "_broadcast_out": _native.broadcast_out,
        "_broadcast_coalesced": _native.broadcast_coalesced,
        "_scatter": lambda tensor, devices, lengths, dim, streams: _native.scatter(tensor, devices, lengths, dim),
        "_scatter_out": lambda tensor, out, dim, streams: _native.scatter_out(tensor, out, dim),
        "_gather": _native.gather,
        "_gather_out": _native.gather_out,
    }


def _nccl_bindings() -> dict[str, object]:
    def collective(
        name: str, inputs: Tensors, outputs: Sequence[Tensor | None], streams: Streams, root: int = 0, op: int = 0
    ) -> None:
        if op != _NCCL_SUM:
            raise NotImplementedError("fakecuda's NCCL can only sum")
        queues = None if streams is None else [(stream.device_index, stream.stream_id) for stream in streams]
        _native.collective(name, inputs, outputs, root, queues)

    def reduce(inputs: Tensors, output: Tensor, root: int, op: int, streams: Streams, comms: object) -> None:
        outputs = [output if rank == root else None for rank in range(len(inputs))]
        collective("reduce", inputs, outputs, streams, root, op)

    def broadcast(inputs: Tensors, root: int, streams: Streams, comms: object) -> None:
        outputs = [None if rank == root else own for rank, own in enumerate(inputs)]
        collective("broadcast", inputs, outputs, streams, root)

    def all_reduce(inputs: Tensors, outputs: Tensors, op: int, streams: Streams, comms: object) -> None:
        collective("all_reduce", inputs, outputs, streams, op=op)

    def reduce_scatter(inputs: Tensors, outputs: Tensors, op: int, streams: Streams, comms: object) -> None:
        collective("reduce_scatter", inputs, outputs, streams, op=op)

    def all_gather(inputs: Tensors, outputs: Tensors, streams: Streams, comms: object) -> None:
        collective("all_gather", inputs, outputs, streams)

    return {
        "_nccl_reduce": reduce,
        "_nccl_broadcast": broadcast,
        "_nccl_all_reduce": all_reduce,
        "_nccl_reduce_scatter": reduce_scatter,
        "_nccl_all_gather": all_gather,
    }
