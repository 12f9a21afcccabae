"""Which device each storage is on, and the bytes that this adds up to.

Simulated tensors are ordinary CPU tensors. The label belongs to the storage, so views, ``.data``
and ``set_`` need no bookkeeping, and it is kept in a table, so tensors carry no trace of it.
"""

import os
import threading
import weakref
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

HOST = -1
# Inside torch every tensor looks like a CPU tensor, so a temporary that is meant to be on some
# tensor's device is requested for the CPU. It mixes with any device, and joins the first that writes to it.
UNDECIDED = -2

# Over the counters. A storage can die at any point, also on the thread that holds it.
_lock = threading.RLock()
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


@dataclass(slots=True)
class _Block:
    """What is known of one storage."""

    device: int = UNDECIDED
    nbytes: int = 0
    watcher: object = None  # a weak reference, which tells when the storage dies


class Memory:
    """The labels of all storages that are not on the host, and the counters."""

    def __init__(self) -> None:
        self.bytes_moved = 0
        self._live: dict[int, int] = defaultdict(int)
        self._peak: dict[int, int] = defaultdict(int)
        self._blocks: dict[int, _Block] = {}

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
        if storage is None or device == self.label(storage) == HOST:
            return
        block = self._blocks.get(storage._cdata) or self._watch(storage, _Block())
        nbytes = storage.nbytes()
        with _lock:
            self._live[block.device] -= block.nbytes
            self._live[device] += nbytes
            self._peak[device] = max(self._peak[device], self._live[device])
            block.device = device
            block.nbytes = nbytes

    def record_copy(self, source: int, target: int, nbytes: int) -> None:
        if source != target and min(source, target) >= 0:
            with _lock:
                self.bytes_moved += nbytes

    def usage(self, device: int) -> dict[str, int]:
        with _lock:
            return {"current": self._live[device], "peak": self._peak[device]}

    def reset_peak(self, device: int) -> None:
        with _lock:
            self._peak[device] = self._live[device]

    def clear(self) -> None:
        self._blocks.clear()

    def _watch(self, storage: UntypedStorage, block: _Block) -> _Block:
        address = storage._cdata
        block.watcher = weakref.ref(storage, lambda _: self._forget(address))
        self._blocks[address] = block
        return block

    def _forget(self, address: int) -> None:
        block = self._blocks.get(address)
        if block is None:  # the simulation has ended
            return
        if torch._C._storage_Use_Count(address) > 1:
            # A false alarm. torch 2.6 lets the collector clear weak references to a storage that a tensor still uses,
            # once a cycle has held it. `torch.save` leaves such a cycle.
            self._watch(UntypedStorage._new_with_weak_ptr(address), block)
        else:
            self._blocks.pop(address, None)
            with _lock:
                self._live[block.device] -= block.nbytes
