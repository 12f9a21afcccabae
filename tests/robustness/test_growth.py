"""The cost of a call follows its work. It is counted in Python calls, which do not depend on the machine's load."""

import pytest
import torch
from helpers import python_calls
from torch import nn

import dp_patch
from benchmarks.unchecked import unchecked_devices


@pytest.fixture(autouse=True)
def cheap_devices():
    machine = unchecked_devices(2) if torch.cuda.device_count() < 2 else torch.enable_grad()
    with machine, dp_patch.enabled(mode="replicas"):
        yield


class Stores(nn.Linear):
    def forward(self, x):
        self.output = super().forward(x)
        return self.output


def hooks_over_all_layers(layers):
    for layer in layers:
        layer.register_forward_hook(lambda *_: layers and None)


def list_of_all_layers(layers):
    for layer in layers:
        layer.siblings = layers


def one_table_for_all(layers, kind=dict):
    table = {number: (number, str(number)) for number in range(100 * len(layers))}
    for layer in layers:
        layer.table = table if kind is dict else kind(table.values()) if layer is layers[0] else layers[0].table


def one_tuple_for_all(layers):
    one_table_for_all(layers, tuple)


@pytest.mark.parametrize(
    "prepare", [list, hooks_over_all_layers, list_of_all_layers, one_table_for_all, one_tuple_for_all]
)
def test_ten_times_the_layers_cost_ten_times_as_much(prepare):
    def cost(count):
        prepare(layers := [Stores(2, 2) for _ in range(count)])
        model, x = nn.DataParallel(nn.Sequential(*layers).cuda(), [0, 1]), torch.randn(6, 2).cuda()
        return python_calls(lambda: [model(x) for _ in range(3)])

    assert cost(100) < 11 * cost(10)


def _hook_for_one_step(net, model, x, results):
    with net.register_forward_hook(lambda layer, args, out: results.append({"output": out.detach()})):
        model(x)


class Collects(nn.Linear):
    history = None

    def forward(self, x):
        self.history = [] if self.history is None else self.history
        self.history.append(super().forward(x).detach())
        return x


@pytest.mark.parametrize(
    ("kind", "step"),
    [(nn.Linear, _hook_for_one_step), (Collects, lambda net, model, x, results: model(x))],
    ids=["a hook for one step", "a list that the replicas made"],
)
def test_a_step_does_not_walk_the_results_so_far(kind, step):
    net, results = kind(2, 2).cuda(), []
    model, x, costs = nn.DataParallel(net, [0, 1]), torch.randn(6, 2).cuda(), []
    for _ in range(2):
        for _ in range(200):
            step(net, model, x, results)
        costs.append(python_calls(lambda: step(net, model, x, results)))
    assert costs[1] < 1.1 * costs[0]
    assert len(results) == 804 or [len(own) for own in net.history] == [6] * 402
