"""State that is no module's own attribute is one device's too, also when a late write has a call taken back."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_like_one_device, model_with, rows

pytestmark = pytest.mark.filterwarnings("ignore::dp_patch.DataParallelWarning")


def count_on_class(net):
    type(net).total += 1


def count_in_array(net):
    net.counts[1] += 1


def add_a_field(net):
    net.config.seen = getattr(net.config, "seen", 0) + 1


def add_to_a_set(net):
    net.names.add(len(net.names))


@pytest.mark.parametrize("start", [0, 3], ids=["at once", "late"])
@pytest.mark.parametrize("write", [count_on_class, count_in_array, add_a_field, add_to_a_set])
def test_a_write_to_what_replicas_share_counts_once(write, start, devices):
    def forward(self, x):
        self.calls += 1
        if self.calls > start:
            write(self)
        return self.layer(x)

    def script(wrap):
        net = model_with(forward, calls=0, counts=np.zeros(2), config=SimpleNamespace(), names=set())
        type(net).total = 0
        model = wrap(net)
        outputs = [model(rows()) for _ in range(6)]
        return outputs, net.calls, net.total, net.counts.tolist(), vars(net.config), sorted(net.names)

    assert_like_one_device(script, devices, mode="auto")


def test_a_backward_in_the_forward_adds_to_the_gradients_once(devices):
    def forward(self, x):
        self.layer(x).square().sum().backward()
        return self.layer(x)

    def script(wrap):
        net = model_with(forward)
        model = wrap(net)
        return [model(rows()) for _ in range(3)], net.layer.weight.grad

    assert_like_one_device(script, devices, mode="auto")


@pytest.mark.parametrize("shaped_as", [torch.Tensor.view_as, torch.Tensor.reshape_as, torch.Tensor.expand_as])
def test_a_tensor_that_takes_the_batchs_shape(shaped_as, devices):
    def forward(self, x):
        h = self.layer(x)
        return h * shaped_as(self.layer.bias if shaped_as is torch.Tensor.expand_as else h.tanh().flatten(), h)

    def script(wrap):
        model = wrap(model_with(forward))
        return [model(rows(size)) for size in (12, 12, 9, 16)]

    assert_like_one_device(script, devices, mode="auto")
