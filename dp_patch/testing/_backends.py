"""The parts of torch that would work around the modes: compilers, cuDNN and C++ device queries."""

import importlib
from typing import Any

import torch
from torch import Tensor

from ._patches import Patches


def install(patches: Patches) -> None:
    # On import, Dynamo fills tables with torch's functions for good. They have to be the real ones.
    importlib.import_module("torch._dynamo.eval_frame")
    # Compiled and fused kernels bypass the dispatcher, so their results would have no device.
    patches.enter_context(torch.compiler.set_stance("force_eager"))
    if hasattr(torch._C, "_jit_texpr_fuser_enabled"):
        patches.callback(torch._C._jit_set_texpr_fuser_enabled, torch._C._jit_texpr_fuser_enabled())
        torch._C._jit_set_texpr_fuser_enabled(False)
    patches.replace(torch.nn.RNNBase, "flatten_parameters", _flatten_parameters)
    patches.replace(torch._C, "_group_tensors_by_device_and_dtype", _group_by_device)


def _flatten_parameters(rnn: Any) -> None:
    """Move the weights into one buffer, in place, as cuDNN does."""
    weights = rnn._flat_weights
    if len(weights) != len(rnn._flat_weights_names) or not all(isinstance(w, Tensor) and w.is_cuda for w in weights):
        return
    if len({(w.device, w.dtype) for w in weights}) > 1 or len({w.data_ptr() for w in weights}) < len(weights):
        return
    # cuDNN does this in one native call, of which a function mode sees nothing more.
    with torch.inference_mode(weights[0].is_inference()), torch.no_grad(), torch._C.DisableTorchFunction():
        torch.nn.utils.vector_to_parameters(torch._utils._flatten_dense_tensors(weights), weights)


def _group_by_device(lists: list[list[Any]], with_indices: bool = False) -> dict[Any, Any]:
    """Optimizers and gradient clipping would ask C++, which sees only the CPU. The first list decides."""
    groups: dict[Any, Any] = {}
    for row, tensor in enumerate(lists[0]):
        columns, indices = groups.setdefault((tensor.device, tensor.dtype), ([[] for _ in lists], []))
        for column, given in zip(columns, lists, strict=True):
            column += given[row : row + 1]  # a list that an optimizer has no use for is empty
        if with_indices:
            indices.append(row)
    return groups
