"""The cost of a call does not grow with what the call leaves alone, or with the order of its layers."""

import random

import pytest
import torch
from helpers import assert_equal, assert_like_one_device, model_with, rows
from torch import nn

import dp_patch
from dp_patch._exact import sending


@pytest.mark.parametrize(
    "order", [list, lambda layers: layers[::-1], lambda layers: random.sample(layers, len(layers))]
)
def test_weights_travel_together_in_whatever_order_the_first_call_needs_them(order, devices, monkeypatch):
    shipments, ship = [], sending.Shipment
    monkeypatch.setattr(sending, "Shipment", lambda *args, **kwargs: shipments.append(None) or ship(*args, **kwargs))

    def forward(self, x):
        for layer in used:
            x = x + layer(x) / 100
        return x

    random.seed(0)
    layers = [nn.Linear(128, 128) for _ in range(300)]
    used, model, x = order(layers), model_with(forward, layers=nn.ModuleList(layers)), rows(20, 128)
    with dp_patch.enabled(mode="exact"):
        assert_equal(nn.DataParallel(model, devices)(x), model(x))
    assert 0 < len(shipments) < 60


class Annotations(list):
    """It counts the items that are read from it."""

    reads = 0

    def __iter__(self):
        for item in super().__iter__():
            self.reads += 1
            yield item


def annotations():
    return Annotations({"id": number, "box": [1, 2]} for number in range(20_000))


def test_a_plain_model_does_not_walk_a_large_argument(devices):
    model, x, table = model_with(lambda self, x, table: self.layer(x) * table[7]["id"]), rows(), annotations()
    expected = model(x, table)
    with dp_patch.enabled(devices=devices):
        assert_equal(model(x, table), expected)
        assert max(dp_patch.explain(model).shares) < 0.6
    assert table.reads < 1000


def test_by_default_a_large_argument_is_searched_once_and_never_copied(by_default):
    def forward(self, x, table):
        assert table is given
        return self.layer(x)

    model, given = nn.DataParallel(model_with(forward), by_default), annotations()
    for _ in range(3):
        given.reads = 0
        model(rows(), given)
    assert given.reads < len(given) + 1000
    assert max(dp_patch.explain(model).shares) < 0.6


@pytest.mark.parametrize("mode", ["auto", "exact", "replicas"])
def test_a_host_tensor_at_the_end_of_a_large_argument_is_moved(mode, devices):
    def script(wrap):
        model, x = model_with(lambda self, x, table: self.layer(x) + table[-1]["shift"]), rows()
        call = wrap(model)
        shift = torch.randn(len(x), 1)
        table = [*({"id": number} for number in range(2000)), {"shift": shift.cuda() if call is model else shift}]
        return [call(x, table) for _ in range(3)]

    assert_like_one_device(script, devices, mode=mode)
