"""The ``Trainer``'s call on replicas, with one loss of one GPU's scale.

A model either takes its own mean, or divides a sum by ``num_items_in_batch``, and its signature does not tell which.
Nor need it: each shard has a fraction of the labels, gets that fraction of the count, and its loss is weighted by it.
For the mean that gives the mean over all labels. For the sum the fractions cancel, and the shards' sums add up.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dp_patch._common.arguments import Arguments, tensors_among
from dp_patch._wrapper import forward, machine

_COUNT = "num_items_in_batch"
_NO_LABEL = -100


def call_on_replicas(wrapper: Any, arguments: Arguments) -> Any:
    kwargs = arguments.kwargs
    labels = _labels_by_shard(wrapper, arguments)
    if labels is None:
        return forward.run_forward(wrapper, arguments, "replicas")
    total = labels.sum().clamp(min=1)
    if kwargs.get(_COUNT) is not None:
        # Scatter gives each shard its entry. One without labels must not divide by zero.
        arguments = arguments._replace(kwargs=kwargs | {_COUNT: kwargs[_COUNT] * labels.clamp(min=1) / total})
    output = forward.run_forward(wrapper, arguments, "replicas")
    if isinstance(output, Mapping) and "loss" in output:
        output["loss"] = _weighted(output["loss"], labels / total)  # type: ignore[index]
    elif type(output) is tuple and kwargs.get("labels") is not None:  # then transformers puts the loss first
        output = (_weighted(output[0], labels / total), *output[1:])
    return output


def _labels_by_shard(wrapper: Any, arguments: Arguments) -> Tensor | None:
    """How many labels each shard has, or else how many rows. None if the batch is not split."""
    devices = machine.placement_for_method(wrapper).devices
    tensors = [tensor for tensor in tensors_among(arguments) if tensor.ndim > wrapper.dim]
    if not tensors or len(devices) < 2:
        return None
    labels = arguments.kwargs.get("labels")
    if any(tensor is labels for tensor in tensors):
        is_counted = labels.transpose(0, wrapper.dim).to(devices[0]) != _NO_LABEL
    else:
        rows = max(tensor.shape[wrapper.dim] for tensor in tensors)
        is_counted = torch.ones(rows, dtype=torch.bool, device=devices[0])
    return torch.stack([shard.sum() for shard in is_counted.chunk(len(devices))])


def _weighted(losses: Any, fractions: Tensor) -> Any:
    if not isinstance(losses, Tensor) or losses.numel() != len(fractions):  # such as a loss for each row
        return losses
    fractions = fractions.to(losses.device)
    # The mean over no labels is NaN.
    return (losses.flatten().where(fractions > 0, 0) * fractions).sum()
