"""A model for files that go between processes. This module must not import dp_patch."""

import torch
from torch import nn


class Stored(nn.Module):
    table = None

    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(3, 9), nn.LayerNorm(9)
        self.layer.weight.group = "decayed"
        self.register_buffer("level", torch.ones(9))
        self.register_buffer("scratch", torch.zeros(9), persistent=False)
        self.calls, self.rows, self.project, self.layers = 0, 0, self.normalized, [self.layer]
        self.layer.register_forward_hook(self.remember)

    def normalized(self, x):
        return self.norm(self.layers[0](x))

    def remember(self, module, inputs, output):
        self.features = output.detach()

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(9.0, device=x.device)
        self.calls += 1
        self.rows += len(x)
        self.level, self.scratch = self.level + 1, self.scratch - 1
        output = self.project(x) * self.level + self.table + self.scratch * self.calls
        self.named = {"pair": (output.detach(), [output.detach() * 2])}
        self.weights, self.layer.bias.seen = self.layer.weight, True
        return output


def summary(net):
    """All its state, as plain data."""
    names = ("calls", "rows", "table", "features", "named", "scratch")
    state = {name: getattr(net, name) for name in names} | dict(net.state_dict())
    return state | {"flags": (net.layer.weight.group, net.layer.bias.seen), "vars": sorted(vars(net))}
