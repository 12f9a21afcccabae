"""The parts of torch that would work around the modes: compilers, cuDNN and C++ device queries."""

import importlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._machine import Machine
from ._memory import HOST
from ._patches import Patches


def turn_compilers_off(patches: Patches) -> None:
    """Compiled and fused kernels bypass the dispatcher, so their results would have no device."""
    # On import, Dynamo fills tables with torch's functions for good. They have to be the real ones.
    importlib.import_module("torch._dynamo.eval_frame")
    patches.enter_context(torch.compiler.set_stance("force_eager"))
    if hasattr(torch._C, "_jit_texpr_fuser_enabled"):
        patches.callback(torch._C._jit_set_texpr_fuser_enabled, torch._C._jit_texpr_fuser_enabled())
        torch._C._jit_set_texpr_fuser_enabled(False)


def install_cudnn(patches: Patches) -> None:
    patches.replace(torch.nn.RNNBase, "flatten_parameters", _flatten_parameters)


def _flatten_parameters(rnn: Any) -> None:
    """Move the weights into one buffer, in place, as cuDNN does."""
    weights = rnn._flat_weights
    if len(weights) != len(rnn._flat_weights_names) or not all(isinstance(w, Tensor) and w.is_cuda for w in weights):
        return
    if len({(w.device, w.dtype) for w in weights}) > 1 or len({w.data_ptr() for w in weights}) < len(weights):
        return
    # cuDNN does this in one native call, of which a function mode sees nothing more.
    with torch.inference_mode(weights[0].is_inference()), torch.no_grad(), torch._C.DisableTorchFunction():
        flat = torch._utils._flatten_dense_tensors(weights)
        for weight, part in zip(weights, torch._utils._unflatten_dense_tensors(flat, weights), strict=True):
            weight.data = part


def install_grouping(patches: Patches, machine: Machine) -> None:
    """Optimizers and gradient clipping ask C++ to sort their tensors by device."""

    def group(original: Callable[..., Any], lists: list[list[Any]], with_indices: bool = False) -> Any:
        groups = {}
        for (device, dtype), (columns, indices) in original(lists, True).items():
            rows = defaultdict(list)
            for row, tensor in enumerate(columns[0]):
                rows[machine.memory.device_of(tensor)].append(row)
            for index, chosen in rows.items():
                groups[device if index == HOST else machine.devices[index], dtype] = (
                    [[column[row] for row in chosen] if column else [] for column in columns],
                    [indices[row] for row in chosen] if with_indices else [],
                )
        return groups

    patches.wrap(torch._C, "_group_tensors_by_device_and_dtype", group)
