"""Fingerprints and sums are right wherever the borders of buckets, rows and tiles fall."""

import pytest
import torch
from helpers import assert_equal, assert_like_stock, model_with, rows
from torch import nn

import dp_patch
from dp_patch._transport.fingerprint import Plan
from dp_patch._transport.sums import add_up

LARGE = 1 << 20  # in floats: from here on, a tensor is read in place


@pytest.mark.parametrize("entry", [0, -1])
def test_an_edit_changes_the_fingerprint_of_that_tensor_alone(entry):
    lengths = [0, 1, 255, 256, 0, 257, 8192, LARGE, LARGE + 1, 3, 0]
    tensors = [torch.randn(length + 1)[1:] for length in lengths]  # none is aligned
    tensors += [torch.zeros(0).half(), torch.zeros(5).bool()]
    plan = Plan(tensors)
    for position, tensor in enumerate(tensors):
        before = plan.fingerprints(tensors)
        if tensor.numel():
            tensor[entry] = 7
        changed = (plan.fingerprints(tensors) != before).nonzero().flatten()
        assert [plan.order[index] for index in changed] == [position] * bool(tensor.numel())


def test_a_copy_in_16_bits_has_the_fingerprint_of_its_source():
    sources = [torch.randn(7), torch.randn(3, 5).t(), torch.randn(9).bfloat16(), torch.randn(2 * LARGE + 1)]
    copies = [source.bfloat16().contiguous() for source in sources]
    plan = Plan(copies)
    assert torch.equal(plan.fingerprints(sources), plan.fingerprints(copies))


@torch.no_grad()
def test_gradients_add_up_whichever_devices_have_them_and_in_the_widest_type():
    fine, one = torch.full((3,), 2.0**-12), torch.ones(3)
    first = {0: one, 1: one.bfloat16(), 3: one.to_sparse()}
    second = {1: one.bfloat16(), 2: torch.arange(6.0)[3:], 3: one.to_sparse(), 4: one.to_sparse()}
    third = {1: fine, 4: one}
    totals = add_up([first, second, third], torch.device("cpu"))
    assert [key for key, total in totals.items() if total.is_sparse] == [3]
    got = [totals[key].to_dense() for key in range(5)]
    assert_equal(got, [one, 2 + fine, torch.arange(3.0, 6), 2 * one, 2 * one], exact=True)


@pytest.mark.distinct_devices
def test_a_held_gradient_that_device_0_has_no_part_in_gets_its_weights_memory_format(devices):
    def forward(self, x):
        return self.conv(x) if x.device.index else self.other(x)

    net = model_with(forward, conv=nn.Conv2d(3, 4, 2), other=nn.Conv2d(3, 4, 2)).to(memory_format=torch.channels_last)
    dp_patch.declare(net, unused="stock")  # which keeps it on replicas
    x = rows(4, 3, 4, 4)
    (expected,) = torch.autograd.grad(net.conv(x[2:]).sum(), net.conv.weight)
    with dp_patch.enabled():
        model = nn.DataParallel(net, devices)
        with model.no_sync():
            model(x).sum().backward()
        assert_equal(net.conv.weight.grad, expected)
    assert net.conv.weight.grad.stride() == net.conv.weight.stride()
    assert "grad" not in vars(nn.Parameter)


@pytest.mark.devices(4)
@pytest.mark.skipif(torch.__version__ < (2, 13), reason="older versions of DataParallel break complex parameters")
def test_complex_gradients_keep_the_bits_of_stock(devices):
    def script(wrap):
        net = nn.Linear(3, 5, dtype=torch.cfloat).cuda()
        wrap(net)(torch.randn(8, 3, dtype=torch.cfloat).cuda()).abs().sum().backward()
        return net.weight.grad, net.bias.grad

    assert_like_stock(script, devices)
