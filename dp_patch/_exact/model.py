"""What an exact call needs to know of a model's modules."""

from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._sharded.tensor import make_entries_whole


class WeightsById(NamedTuple):
    """A model's parameters and buffers. A graph may keep this, so it refers to no module."""

    parameters: dict[int, Tensor]
    all: dict[int, Tensor]
    recurrent: dict[int, tuple[int, ...]]  # for each weight of an RNN, all that cuDNN wants in one buffer with it


@dataclass
class Model:
    """The members of a module tree when a call starts, each by its id and in torch's order."""

    modules: dict[int, nn.Module]
    parameters: dict[int, Tensor]
    buffers: dict[int, Tensor]

    @classmethod
    def of(cls, source: nn.Module) -> "Model":
        modules = _torch.modules_by_id(source)
        return cls(
            modules, *(_torch.members_by_id(modules.values(), own) for own in (_torch.PARAMETERS, _torch.BUFFERS))
        )

    @property
    def source(self) -> nn.Module:
        return next(iter(self.modules.values()))

    def weights(self) -> list[Tensor]:
        return [*self.parameters.values(), *self.buffers.values()]

    def weights_by_id(self) -> WeightsById:
        layers = [
            tuple(map(id, _torch.flat_weights_of(module)))
            for module in self.modules.values()
            if isinstance(module, nn.RNNBase)
        ]
        whole = [layer for layer in layers if self.parameters.keys() >= set(layer)]  # and none is computed in the call
        recurrent = {key: layer for layer in whole for key in layer}
        return WeightsById(self.parameters, self.parameters | self.buffers, recurrent)

    def make_buffers_whole(self) -> None:
        """Gather each spread buffer, since ``state_dict``, ``to()`` and replicas hand buffers to native code."""
        make_entries_whole(map(attrgetter(_torch.BUFFERS), self.modules.values()))
