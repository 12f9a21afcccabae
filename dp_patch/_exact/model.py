"""What an exact call needs to know of a model's modules."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._sharded.tensor import Sharded, whole_of


@dataclass
class Model:
    """The members of a module tree when a call starts, each by its id and in torch's order."""

    modules: dict[int, nn.Module] = field(default_factory=dict)
    parameters: dict[int, Tensor] = field(default_factory=dict)
    buffers: dict[int, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, source: nn.Module) -> "Model":
        model, pending = cls(), [source]
        while pending:
            module = pending.pop()
            if module is None or id(module) in model.modules:
                continue
            model.modules[id(module)] = module
            for name, found in ((_torch.PARAMETERS, model.parameters), (_torch.BUFFERS, model.buffers)):
                for _, tensor in getattr(module, name).items():
                    if tensor is not None:
                        found[id(tensor)] = tensor
            pending += reversed([child for _, child in getattr(module, _torch.CHILDREN).items()])
        return model

    @property
    def source(self) -> nn.Module:
        return next(iter(self.modules.values()))

    def weights(self) -> list[Tensor]:
        return [*self.parameters.values(), *self.buffers.values()]

    def make_buffers_whole(self) -> None:
        """``state_dict``, ``to()`` and replicas hand buffers to native code, so a buffer is not left spread."""
        for module in self.modules.values():
            table = getattr(module, _torch.BUFFERS)
            for name, buffer in table.items():
                if type(buffer) is Sharded:
                    table[name] = whole_of(buffer)
