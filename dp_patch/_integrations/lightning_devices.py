"""Under the option ``devices``, a Lightning ``Trainer`` or a ``Fabric`` that names no devices takes one GPU.

Left alone it would start a process for each, and so multiply the script's batch.
"""

from collections.abc import Callable
from typing import Any

import torch

from dp_patch._common import options
from dp_patch._patching import Patches

_ALL_THERE_ARE = (None, "auto", -1, "-1")


def apply(connector: type, patches: Patches) -> None:
    patches.wrap(connector, "_set_devices_flag_if_auto_passed", _choose_devices)


def _choose_devices(wrapped: Callable[..., None], connector: Any, /) -> None:
    listed = options.value_of("devices")
    if listed is not None and connector._devices_flag in _ALL_THERE_ARE and _is_alone_on_gpus(connector):
        present = range(torch.cuda.device_count())
        ids = present if listed == options.ALL else listed
        connector._devices_flag = [next((index for index in ids if index in present), 0)]
    wrapped(connector)


def _is_alone_on_gpus(connector: Any) -> bool:
    """The option is off in a job of several processes, whose launcher has counted on a device for each."""
    if not any(kind.__name__ == "CUDAAccelerator" for kind in type(connector.accelerator).__mro__):
        return False
    return bool(connector._num_nodes_flag == 1 and connector._choose_and_init_cluster_environment().world_size() == 1)
