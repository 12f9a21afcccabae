"""Writes to a replica's tables by the less usual ways reach the source too."""

import pytest
import torch
from helpers import WIDTH, assert_like_one_device, model_with, rows
from torch import nn
from torch.nn import parallel
from torch.nn.utils import parametrize


def delete_a_layer(net):
    if len(net.layers) > 1:
        del net.layers[0]


def reorder_the_layers(net):
    first, *others = net.layers
    net.layers = nn.Sequential(*others, first)


def drop_a_parameter(net):
    net._parameters.pop("spare", None)


def unset_a_parameter(net):
    net.spare = None


def parametrize_a_weight(net):
    if not parametrize.is_parametrized(net.layer):
        parametrize.register_parametrization(net.layer, "bias", nn.Tanh())


@pytest.mark.parametrize(
    "edit", [delete_a_layer, reorder_the_layers, drop_a_parameter, unset_a_parameter, parametrize_a_weight]
)
def test_an_edit_of_the_structure_reaches_the_source(edit, devices):
    def forward(self, x):
        edit(self)
        return self.layers(self.layer(x))

    def script(wrap):
        layers = nn.Sequential(nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.ReLU())
        net = model_with(forward, layers=layers, spare=nn.Parameter(torch.ones(2)))
        model = wrap(net)
        return [model(rows()) for _ in range(3)], dict(net.state_dict()), [type(own).__name__ for own in net.modules()]

    assert_like_one_device(script, devices)


def test_a_hand_written_loop_over_time_first_batches_joins_what_is_stored(devices):
    def forward(self, x):
        self.features = self.layer(x)
        return self.features

    def by_hand(net, x):
        shards = parallel.scatter((x,), devices, dim=1)
        return parallel.gather(parallel.parallel_apply(parallel.replicate(net, devices), shards), devices[0], dim=1)

    def script(wrap):
        net, x = model_with(forward), rows(4, 12, 3)
        return net(x) if wrap(net) is net else by_hand(net, x), net.features

    assert_like_one_device(script, devices)


@pytest.mark.distinct_devices
def test_a_default_device_follows_the_replica(devices):
    def script(wrap):
        model, x = wrap(model_with(lambda self, x: self.layer(x) + torch.ones(WIDTH))), rows()
        with torch.device("cuda", devices[0]):
            return model(x)

    assert_like_one_device(script, devices)
