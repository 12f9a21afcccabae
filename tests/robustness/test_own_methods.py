"""A model may override or hide any method of `nn.Module`, so dp_patch calls none of them for its own purposes."""

import pytest
import torch
from helpers import FEATURES, WIDTH, assert_equal, rows
from torch import nn

import dp_patch

LISTING = ["parameters", "buffers", "modules", "children"]
METHODS = [*LISTING, *(f"named_{name}" for name in LISTING), "state_dict", "get_submodule", "zero_grad", "double"]


def forbidding_model():
    """Its methods raise, in the root and in a child."""

    def refuse(self, *args, **kwargs):
        raise AssertionError("a method that the model overrides was called")

    class Net(nn.Module):
        def __init__(self, child):
            super().__init__()
            self.child, self.calls = child, 0
            self.register_buffer("scale", torch.ones(()))

        def forward(self, x):
            self.calls += 1
            return self.child(x) * self.scale

    layer = nn.Linear(FEATURES, WIDTH)
    model = Net(Net(layer)).cuda()
    for name in METHODS:
        setattr(Net, name, refuse)
    return model, layer


def train(model, layer):
    outputs = [model(rows()) for _ in range(3)]
    sum(outputs).square().sum().backward()
    return [*outputs, layer.weight.grad, model.calls]


@pytest.mark.parametrize("way", ["auto", "exact", "replicas", "rowwise", "devices"])
def test_a_model_whose_methods_are_its_own_trains_as_on_one_device(devices, way):
    torch.manual_seed(0)
    expected = train(*forbidding_model())
    torch.manual_seed(0)
    model, layer = forbidding_model()
    options = {"devices": {"devices": devices}, "rowwise": {"mode": "exact"}}.get(way, {"mode": way})
    with dp_patch.enabled(**options):
        if way == "rowwise":
            dp_patch.rowwise(model.child)
        assert_equal(train(model if way == "devices" else nn.DataParallel(model, devices), layer), expected)
        assert dp_patch.explain(model).calls == 3
        dp_patch.release(model)


def test_such_a_model_can_be_declared_and_verified(by_default):
    model, _ = forbidding_model()
    dp_patch.declare(model, calls="first")
    report = dp_patch.verify(nn.DataParallel(model, by_default), rows())
    assert report, report


def test_a_class_with_another_signature_of_parameters_can_be_moved_and_loaded(by_default):
    class Tuned(nn.Sequential):
        def parameters(self):
            return self[0].parameters()

        def named_parameters(self):
            return self[0].named_parameters()

    wrapper = nn.DataParallel(Tuned(nn.Linear(FEATURES, WIDTH)).cuda(), by_default)
    wrapper(rows())
    other = Tuned(nn.Linear(FEATURES, WIDTH)).cuda()
    other.load_state_dict(wrapper.state_dict())
    assert_equal(other[0].weight, wrapper.module[0].weight)
