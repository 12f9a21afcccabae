"""Devices through `deepcopy`, pickle, `torch.save` and `torch.load`.

Storages are saved as CPU storages, so that the file loads anywhere. The device goes into the tensor's
metadata, a table of flags in which torch ignores the keys that it does not know.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ._machine import Machine, device_name
from ._memory import HOST, storage_of
from ._patches import Patches

_MARK = "simulated "


def install(patches: Patches, machine: Machine) -> None:
    memory = machine.memory
    clone = UntypedStorage.clone
    loading = threading.local()

    def copy_to(storage: UntypedStorage, device: int) -> Any:
        copy = clone(storage)
        memory.place(copy, device)
        memory.record_copy(memory.label(storage), device, storage.nbytes())
        return copy

    def deserialize(storage: UntypedStorage, location: str) -> UntypedStorage | None:
        if not location.startswith("cuda"):
            return None
        memory.place(storage, machine.index(location))
        return storage

    def remember_map_location(original: Callable[..., Any], map_location: object) -> Any:
        loading.restore = original(map_location)
        return loading.restore

    def get_metadata(original: Callable[..., Any], tensor: Tensor) -> Any:
        device = memory.device_of(tensor)
        return original(tensor) if device == HOST else {**original(tensor), _MARK + device_name(device): True}

    def set_metadata(original: Callable[..., Any], tensor: Tensor, metadata: dict[str, bool]) -> None:
        original(tensor, metadata)
        restore = getattr(loading, "restore", torch.serialization.default_restore_location)
        for key in metadata:
            if key.startswith(_MARK):
                # The storage was restored before its device was known, so ask `map_location` again.
                restored = restore(UntypedStorage(0), key.removeprefix(_MARK))
                with torch._C.DisableTorchFunction():
                    memory.place(storage_of(tensor), memory.label(restored))

    patches.replace(UntypedStorage, "clone", lambda storage: copy_to(storage, memory.label(storage)))
    patches.replace(
        UntypedStorage, "cuda", lambda storage, device=None, non_blocking=False: copy_to(storage, machine.index(device))
    )
    entry: Any = (0, lambda storage: None, deserialize)
    torch.serialization._package_registry.insert(0, entry)
    patches.callback(torch.serialization._package_registry.remove, entry)
    patches.wrap(torch.serialization, "_get_restore_location", remember_map_location)
    patches.wrap(torch._utils, "get_tensor_metadata", get_metadata)
    patches.wrap(torch._utils, "set_tensor_metadata", set_metadata)
