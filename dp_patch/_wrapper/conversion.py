"""``to()``, ``cpu()``, ``half()`` and their like, on a source or on a replica."""

from typing import Any

from torch import nn

from dp_patch import _torch
from dp_patch._common import warnings
from dp_patch._patching import AnyFunction
from dp_patch._record import all_records
from dp_patch._replicas import parameter, pool
from dp_patch._replicas.replica_dicts import is_replica
from dp_patch._transport import held


def apply(wrapped: AnyFunction, module: nn.Module, /, fn: AnyFunction, *args: Any, **kwargs: Any) -> Any:
    """Convert a module's tensors. Held gradients are delivered first, and a model that leaves device 0 is released."""
    if is_replica(module):
        parameter.convert(module, fn)
        attributes = vars(module)
        # torch would take these for leaves, and move them off their replica's device.
        parameters = attributes[_torch.PARAMETERS]
        attributes[_torch.PARAMETERS] = {}
        try:
            return wrapped(module, fn, *args, **kwargs)
        finally:
            attributes[_torch.PARAMETERS] = parameters

    records = [record for record in all_records() if id(module) in record.members]
    held.deliver_for(_torch.own_weights(module).values())  # while they still have the device and dtype of the shares
    result = wrapped(module, fn, *args, **kwargs)
    for record in records:
        tensors = _torch.own_weights(module).values()
        if id(module) in record.members and any(tensor.device not in record.devices[:1] for tensor in tensors):
            with warnings.Postponed():
                pool.release(record, left_device=True)
    return result
