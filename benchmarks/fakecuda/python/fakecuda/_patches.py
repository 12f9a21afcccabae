"""Mends, at the end of `import torch`, the parts of torch that a CPU build leaves out for CUDA."""

import atexit
import warnings
from typing import Any

import torch
import torch.backends.cudnn.rnn
from torch import Tensor

from fakecuda import _kernels, _native  # noqa: F401  (the import registers the kernels)

# A library's kernels last as long as it does.
_collectives = torch.library.Library("c10d", "IMPL")


def apply() -> None:
    # Without this, a real driver on the machine would be asked for the count.
    vars(torch.cuda)["_device_count_nvml"] = lambda: -1
    tensor_types: set[Any] = torch._tensor_classes
    for tensor_type in tensor_types:
        if tensor_type.is_cuda and not tensor_type.is_sparse:
            _native.enable_constructor(tensor_type)
    _patch_storage()
    _patch_cudnn()
    atexit.register(_wait_for_autograds_threads)
    if torch.distributed.is_available():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # "overriding a previously registered kernel"
            _collectives.impl("allreduce_", _all_reduce_through_the_host, "CUDA")


def _wait_for_autograds_threads() -> None:
    """A device's thread lets go of its last backward after the caller has gone on, and needs the GIL for that.

    If the interpreter has begun to shut down by then, the process aborts. So each thread gets one more backward, which
    it starts only when it is done with that. This one goes straight to the engine, and so holds no Python object.
    """
    engine: Any = torch.autograd.Variable._execution_engine
    for index in range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ():
        leaf = torch.zeros((), device=index, requires_grad=True)
        engine.run_backward((leaf,), (leaf.detach(),), False, False, (), allow_unreachable=True, accumulate_grad=True)


def _patch_storage() -> None:
    base: Any = torch._C.StorageBase

    def new(cls: type, *args: Any, device: torch.device | str | int | None = None, **kwargs: Any) -> object:
        if device is None:
            return base.__new__(cls, *args, **kwargs)
        if torch.device(device).type != "cuda":
            return base.__new__(cls, *args, device=device, **kwargs)
        size_or_bytes = args[0] if args else 0
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            if isinstance(size_or_bytes, int):
                return torch.empty(size_or_bytes, dtype=torch.uint8, device=device).untyped_storage()
            return torch.tensor(size_or_bytes, dtype=torch.uint8, device=device).untyped_storage()

    def resize_(self: torch.UntypedStorage, size: int) -> object:
        if self.device.type != "cuda":
            return base.resize_(self, size)
        _native.resize_storage(self, size)
        return self

    storage: Any = torch.UntypedStorage
    storage.__new__ = staticmethod(new)
    storage.resize_ = resize_


def _patch_cudnn() -> None:
    """There is no cuDNN, but `RNN.flatten_parameters()` acts as it does with it."""
    cudnn: Any = torch.backends.cudnn
    cudnn.is_acceptable = lambda tensor: cudnn.enabled and tensor.is_cuda and tensor.dtype in cudnn.CUDNN_TENSOR_DTYPES
    cudnn.rnn.get_cudnn_mode = ["RNN_RELU", "RNN_TANH", "LSTM", "GRU"].index
    vars(torch)["_use_cudnn_rnn_flatten_weight"] = lambda: True


def _all_reduce_through_the_host(tensors: list[Tensor], *args: object, **kwargs: object) -> tuple[list[Tensor], object]:
    """Gloo's all-reduce for CUDA is missing from a CPU build."""
    staged = [tensor.cpu() for tensor in tensors]
    _, work = torch.ops.c10d.allreduce_(staged, *args, **kwargs)
    torch.distributed.Work.unbox(work).wait()
    for tensor, result in zip(tensors, staged, strict=True):
        tensor.copy_(result)
    done: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    done.set_result(tensors)
    c10d: Any = torch._C._distributed_c10d
    return tensors, c10d._create_work_from_future(done).boxed()
