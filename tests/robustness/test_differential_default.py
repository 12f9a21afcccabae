"""Random models, whose branches open late, stay equal to a twin on one device under the default, over many calls."""

import collections
import contextlib
import copy
import random

import pytest
import torch
from helpers import assert_equal
from torch import nn

import dp_patch

pytestmark = [pytest.mark.devices(3), pytest.mark.filterwarnings("ignore::dp_patch.DataParallelWarning")]

WIDTH, SEEDS, CALLS = 6, 16, 24  # a batch or a shard may be as long as a feature axis
SIZES = (12, 12, 12, 12, 18, 6, 9, 11, 7, 2, 1)
STATE = ("calls", "seen", "features", "table", "log")


def store(layer, h):
    layer.features = h
    return h


def use_a_table(layer, h):
    if layer.table is None:
        layer.table = torch.arange(WIDTH, device=h.device).to(h).sin()
    return h + layer.table


def follow_the_weights(layer, h):
    with torch.no_grad():
        layer.average.lerp_(layer.bias, 0.5)
    return h + layer.average.clone()


def count_rows(layer, h):
    layer.seen += len(h)
    return h


def follow_the_rows(layer, h):
    layer.average = 0.5 * (layer.average + h.detach().mean(0))
    return h


def note(layer, h):
    layer.log.append(layer.calls)
    return h


BY_ROW = [
    store,
    use_a_table,
    follow_the_weights,
    lambda layer, h: h.tanh(),
    lambda layer, h: h.view(len(h), 2, -1).softmax(1).flatten(1),
    lambda layer, h: h + h.new_ones(len(h), WIDTH),
    lambda layer, h: h - layer.weight.mean(0),
]
ACROSS = [
    count_rows,
    follow_the_rows,
    note,
    lambda layer, h: h - h.mean(0),
    lambda layer, h: h.flip(0),
    lambda layer, h: h / len(h),
    lambda layer, h: h * 2 if len(h) > 8 else h,
    lambda layer, h: h + torch.arange(len(h), device=h.device)[:, None],
]


class Layer(nn.Linear):
    """It takes another path from a certain call on, or once its flag is set."""

    def __init__(self, choices):
        super().__init__(WIDTH, WIDTH, dtype=torch.float64)
        self.early = choices.choice(BY_ROW if choices.random() < 0.9 else ACROSS)
        self.late = choices.choice(BY_ROW + ACROSS)
        self.opens_at, self.is_open = choices.randrange(6, 3 * CALLS), False
        self.calls, self.seen, self.table, self.log = 0, 0, None, []
        self.register_buffer("average", torch.zeros(WIDTH, dtype=torch.float64))

    def forward(self, x):
        self.calls += 1
        return (self.late if self.is_open or self.calls > self.opens_at else self.early)(self, super().forward(x))


def state_of(net):
    attributes = [{name: getattr(layer, name, None) for name in STATE} for layer in net]
    return attributes, dict(net.state_dict()), [weight.grad for weight in net.parameters()]


def act(net, model, action, x):
    if action == "flag":
        net[-1].is_open = not net[-1].is_open
    elif action == "reset":
        net[0].table, net[0].seen = None, 0
    window = model.no_sync() if action == "accumulate" and model is not net else contextlib.nullcontext()
    with torch.set_grad_enabled(action != "evaluate"), window:
        output = model(x)
    if action != "evaluate":
        output.sin().mean().backward()
    if action == "step":
        torch.optim.SGD(net.parameters(), lr=0.05).step()
        net.zero_grad()
    return output


def run(seed, devices):
    """Returns what `explain` says at the end."""
    choices = random.Random(seed)
    torch.manual_seed(seed)
    net = nn.Sequential(*(Layer(choices) for _ in range(choices.randint(1, 3)))).cuda()
    twin, model = copy.deepcopy(net), nn.DataParallel(net, devices)
    for number in range(CALLS):
        (action,) = choices.choices(["step", "accumulate", "evaluate", "flag", "reset"], [12, 4, 6, 1, 1])
        x = torch.randn(choices.choice(SIZES), WIDTH, dtype=torch.float64).cuda()
        where = f"seed {seed}, call {number}"
        assert_equal(act(net, model, action, x), act(twin, twin, action, x), where=where)
        if action != "accumulate":  # reading would deliver the gradients
            assert_equal(state_of(net), state_of(twin), where=where)
    return dp_patch.explain(net)


@pytest.mark.slow
def test_either_way_and_any_change_of_way_gives_one_devices_result(by_default):
    taken = collections.Counter()
    for seed in range(SEEDS):
        report = run(seed, by_default)
        taken.update(replicas=report.cache_hits, exact=report._exact_calls, back="taken back" in str(report))
    assert taken["replicas"] > 2 * SEEDS and taken["exact"] > 2 * SEEDS and taken["back"] > SEEDS / 4, taken
