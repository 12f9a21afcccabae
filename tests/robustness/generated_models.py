"""Layers with every kind of state, and Hypothesis strategies that build module trees out of them."""

import functools
import itertools

import torch
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import dp_patch

WIDTH, MOST_ROWS = 7, 12  # no shard is as long as a feature axis


class Dense(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.scale = 1.0

    def block(self, x):
        return super().forward(x).tanh() * (self.scale if self.training else -self.scale)

    def forward(self, x):
        return self.block(x)


class Normalized(Dense):
    def forward(self, x):
        return nn.functional.layer_norm(self.block(x), [WIDTH], self.bias)


class Checkpointed(Dense):
    reentrant = False

    def forward(self, x):
        # The block must not read `training`, which may have changed by the time it runs again.
        block = functools.partial(nn.Linear.forward, self)
        return checkpoint(block, x, use_reentrant=self.reentrant) if x.requires_grad else block(x)


class ReentrantCheckpointed(Checkpointed):
    reentrant = True


class Counter(Dense):
    calls = 0

    def forward(self, x):
        self.calls += 1
        if hasattr(self, "odd"):
            del self.odd
        else:
            self.odd = f"call {self.calls}"
        return self.block(x) + self.calls % 5 / 10


class LazyTable(Dense):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.linspace(0.5, self.scale, WIDTH, dtype=x.dtype, device=x.device)
        return self.block(x) * self.table


class PowerIteration(Dense):
    """Rebinds a buffer whose old and new values are both saved for backward."""

    def __init__(self):
        super().__init__()
        self.register_buffer("vector", torch.ones(WIDTH))

    def forward(self, x):
        output = self.block(x) * self.vector
        with torch.no_grad():
            self.vector = (self.weight @ self.vector).cos()
        return output * self.vector


class StepBuffer(Dense):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        return self.block(x) + self.steps.add_(1).sin()


class Stores(Dense):
    def forward(self, x):
        self.features = self.block(x)
        self.named = {"pair": (self.features.T, [x.sum(1)])}
        self.penalty = self.features.square().mean()
        return self.features


class Recurrent(Dense):
    hidden = None

    def forward(self, x):
        output = self.block(x if self.hidden is None else x + self.hidden)
        self.hidden = output.detach().clone()
        return output


class Tally(Dense):
    """Needs `declare_tallies`."""

    def __init__(self):
        super().__init__()
        self.rows = 0
        self.register_buffer("peak", torch.zeros(()))

    def forward(self, x):
        self.rows += len(x)
        self.peak = torch.maximum(self.peak, x.detach().abs().max())
        return self.block(x)


class Flagged(Dense):
    def forward(self, x):
        self.weight.uses = getattr(self.weight, "uses", 0) + 1
        return self.block(x) * getattr(self.weight, "gain", 1) + self.weight.uses % 3 / 10


class Refers(nn.Module):
    """Reaches its layer in every way but through the registered name."""

    def __init__(self):
        super().__init__()
        self.inner = Dense()
        self.method, self.partial, self.layers = self.through, functools.partial(Refers.through, self), [self.inner]
        self.inner.register_forward_hook(self.remember)

    def through(self, x):
        return self.layers[0](x)

    def remember(self, module, inputs, output):
        self.features = output

    def forward(self, x):
        return self.method(x) + self.partial(-x) / 2


class Grows(Dense):
    """Installs a buffer and a hook on first use."""

    def forward(self, x):
        if not hasattr(self, "offset"):
            self.register_buffer("offset", torch.full([WIDTH], 0.25, dtype=x.dtype, device=x.device))
            self.register_forward_pre_hook(halve_input)
        return self.block(x) + self.offset


class Parallel(nn.Sequential):
    def forward(self, x):
        return sum(child(x) for child in self) / len(self)


class Root(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x, fail_on=None):
        output = self.body(x)
        if x.device.index == fail_on:
            raise ArithmeticError("planned")
        return output


def halve_input(module, inputs):
    return (inputs[0] / 2,)


def shift_output(module, inputs, output):
    return output + 0.125


def declare_tallies(net):
    dp_patch.declare(net, rows="sum", peak="max")


dp_patch.declare(Recurrent, hidden=dp_patch.Split(0))

# With reentrant checkpoints the devices' gradients add up in any order, so stock's own bits vary from run to run.
REPRODUCIBLE = [Dense, Normalized, Checkpointed]
STATELESS = [*REPRODUCIBLE, ReentrantCheckpointed]
STATEFUL = [Stores, PowerIteration, Counter, LazyTable, Recurrent, Tally, Refers, Flagged, StepBuffer, Grows]


@st.composite
def plans(draw, required, optional):
    """A plan is a list of plans, or a layer's class and how the layer relates to those built before it."""
    kinds = [*required, *draw(st.lists(st.sampled_from(optional), min_size=0 if required else 2, max_size=3))]
    plan = [(kind, draw(st.sampled_from(["own", "tied", "frozen", "shared"]))) for kind in draw(st.permutations(kinds))]
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(plan) - 1))
        group = slice(start, start + draw(st.integers(1, 3)))
        plan[group] = [plan[group]]
    return plan


def build(plan, dtype=torch.float64):
    """The same tree on device 0 for the same plan."""
    layers, containers = [], itertools.cycle([nn.Sequential, Parallel])

    def make(node):
        if isinstance(node, list):
            return next(containers)(*map(make, node))
        kind, relation = node
        layer = kind().requires_grad_(relation != "frozen")
        if relation == "tied" and layers and isinstance(layer, Dense) and isinstance(layers[-1], Dense):
            layer.weight = layers[-1].weight
        layers.append(layer)
        return nn.Sequential(layer, layers[len(layers) // 2]) if relation == "shared" else layer

    torch.manual_seed(len(plan))
    return make(plan).to("cuda:0", dtype)
