"""Taking back a step that has failed, so that it can be repeated."""

from typing import TypeGuard

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._sharded.tensor import whole_of

_TABLES = (_torch.PARAMETERS, _torch.BUFFERS, _torch.CHILDREN, _torch.NON_PERSISTENT, *_torch.HOOKS)


class Snapshot:
    """What a step may change in a model, short of its parameters' values, and the state of the random generators.

    Attributes and hooks go back with the buffers, or a cached length would describe a table that is gone.
    """

    def __init__(self, model: nn.Module) -> None:
        # A lazy module cannot go back, and need not.
        modules = [module for module in model.modules() if not _is_lazy(module)]
        attributes = list(map(vars, modules))
        tables = [table for own in attributes for table in map(own.get, _TABLES) if isinstance(table, dict | set)]
        self._tables = [(table, table.copy()) for table in (*attributes, *tables)]
        held = [value for module in modules for value in (*vars(module).values(), *module.buffers(recurse=False))]
        tensors = {id(value): value for value in map(whole_of, held) if _is_plain_state(value)}
        # On the host, because a quantized model keeps all its weights in buffers.
        self._tensors = [(tensor, tensor.detach(), tensor.to("cpu", copy=True)) for tensor in tensors.values()]
        self._gradients = [
            (weight, None if weight.grad is None else weight.grad.clone()) for weight in model.parameters()
        ]
        devices = {weight.device for weight in model.parameters() if weight.is_cuda}  # exact calls give the others back
        generators = [torch.default_generator, *map(_torch.generator_of, devices)]
        self._generators = [(generator, generator.get_state()) for generator in generators]

    def restore(self) -> None:
        for table, contents in self._tables:
            table.clear()
            table.update(contents)
        for tensor, memory, value in self._tensors:
            _restore_tensor(tensor, memory, value)
        for weight, gradient in self._gradients:
            weight.grad = gradient
        for generator, state in self._generators:
            generator.set_state(state)


def _is_lazy(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params()


def _is_plain_state(value: object) -> TypeGuard[Tensor]:
    if type(value) is not Tensor or value.requires_grad or value.is_meta or value.is_nested:
        return False
    return value.layout is torch.strided and 0 not in value.stride()


def _restore_tensor(tensor: Tensor, memory: Tensor, value: Tensor) -> None:
    """In its old memory, which views may share. Version counters miss batch norm's edits, so it is always written."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.grad_fn is not None and _torch.base_of(tensor) is tensor:  # from an edit that needs a gradient
            tensor.detach_()
        tensor.data = memory
        memory.data.copy_(value)
