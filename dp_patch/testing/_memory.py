"""Which device each storage is on, and the bytes that this adds up to.

Simulated tensors are ordinary CPU tensors. The label belongs to the storage, so views, ``.data``
and ``set_`` need no bookkeeping, and it is kept in a table, so tensors carry no trace of it.
"""

import ctypes
import os
import threading
import weakref
from collections import deque
from typing import Any

import torch
from torch import Tensor, UntypedStorage

HOST = -1
# Inside torch every tensor looks like a CPU tensor, so a temporary that is meant to be on some
# tensor's device is requested for the CPU. It mixes with any device, and joins the first that writes to it.
UNDECIDED = -2

_lock = threading.RLock()  # over the counters
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]  # its holder is gone


def spans_devices(kind: type) -> bool:
    """Whether this is a tensor subclass that stands for plain tensors on several devices.

    It gets its operators before the simulation does, and is told when the devices go.
    """
    return hasattr(kind, "_leave_devices")


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    """The host memory behind a tensor, if there is any. Call it with function modes off."""
    if not tensor.is_cpu or spans_devices(type(tensor)):
        return None
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return storage_of(torch._C._functorch.get_unwrapped(tensor))
        if tensor.is_mkldnn:  # type: ignore[attr-defined]
            return None
        with torch._C._DisableTorchDispatch():
            return storage_of(tensor._values() if tensor.is_sparse else tensor.detach().values())


class _Block:
    __slots__ = ("device", "nbytes", "watcher")

    def __init__(self, watcher: Any) -> None:
        self.device = UNDECIDED
        self.nbytes = 0
        self.watcher = watcher


class Memory:
    """The labels of all storages that are not on the host, and the counters."""

    def __init__(self, count: int) -> None:
        self.bytes_moved = 0
        self._live = [0] * count
        self._peak = [0] * count
        self._blocks: dict[int, _Block] = {}
        # A storage can die at any point, also while the lock is held, so its bytes are settled later.
        self._freed: deque[_Block] = deque()

    def label(self, storage: UntypedStorage | None) -> int:
        """A device index, `HOST` or `UNDECIDED`."""
        block = None if storage is None else self._blocks.get(storage._cdata)
        return HOST if block is None else block.device

    def device_of(self, tensor: Tensor) -> int:
        """The index that the tensor reports: a device's, or `HOST`."""
        if spans_devices(type(tensor)):
            return HOST if tensor.device.index is None else tensor.device.index
        with torch._C.DisableTorchFunction():
            return max(self.label(storage_of(tensor)), HOST)

    def place(self, storage: UntypedStorage | None, device: int) -> None:
        """Label a storage, or take note of its new size."""
        if storage is None:
            return
        block = self._blocks.get(storage._cdata)
        if block is None:
            if device == HOST:
                return
            block = self._blocks[storage._cdata] = _Block(self._watch(storage))
        if device < 0 and block.device < 0:
            block.device = device
            return
        nbytes = storage.nbytes()
        if (device, nbytes) == (block.device, block.nbytes):
            return
        with _lock:
            self._count(block, -1)
            block.device, block.nbytes = device, nbytes
            self._count(block, +1)
            self._settle()

    def record_copy(self, source: int, target: int, nbytes: int) -> None:
        if source != target and min(source, target) >= 0:
            with _lock:
                self.bytes_moved += nbytes

    def allocated(self, device: int) -> int:
        with _lock:
            self._settle()
            return self._live[device]

    def peak(self, device: int) -> int:
        with _lock:
            self._settle()
            return self._peak[device]

    def reset_peak(self, device: int) -> None:
        with _lock:
            self._peak[device] = self.allocated(device)

    def clear(self) -> None:
        self._blocks.clear()

    def _watch(self, storage: UntypedStorage) -> object:
        # torch 2.6 lets the collector clear weak references to a storage that a tensor still uses, once a cycle has
        # held it. `torch.save` leaves such a cycle.
        ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(storage))
        address = storage._cdata
        return weakref.ref(storage, lambda _: self._forget(address))

    def _forget(self, address: int) -> None:
        block = self._blocks.pop(address, None)
        if block is not None and block.device >= 0:
            self._freed.append(block)

    def _count(self, block: _Block, sign: int) -> None:
        if block.device >= 0:
            self._live[block.device] += sign * block.nbytes

    def _settle(self) -> None:
        while self._freed:
            self._count(self._freed.popleft(), -1)
        self._peak = list(map(max, self._peak, self._live))
