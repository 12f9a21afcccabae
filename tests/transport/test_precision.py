"""In an exact call under autocast, weights and gradients travel in 16 bits wherever that changes nothing."""

import contextlib
import copy

import pytest
import torch
from helpers import assert_equal, assert_like_one_device, model_with, rows
from torch import nn
from torch.nn import functional as F
from training import batch, no_sync, stack

import dp_patch


@pytest.fixture(params=["one bucket", "several buckets"])
def buckets(request):
    if request.param == "several buckets":
        request.getfixturevalue("small_buckets")


def in_half(model, *args, **options):
    with torch.autocast("cuda", torch.bfloat16, **options):
        return model(*args)


def bytes_of_a_later_step(simulation, net, **options):
    with dp_patch.enabled(mode="exact"):
        model, x = nn.DataParallel(net), rows(4, 64)
        for _ in range(2):
            before = simulation.bytes_moved
            in_half(model, x, **options).float().sum().backward()
    return (simulation.bytes_moved - before) / 6


def test_weights_and_gradients_take_half_the_bytes(simulation, buckets):
    net = stack(4, 64)
    size = sum(weight.nbytes for weight in net.parameters())
    assert bytes_of_a_later_step(simulation, net) == pytest.approx(size / 2, rel=0.02)
    assert bytes_of_a_later_step(simulation, net, enabled=False) == pytest.approx(size, rel=0.02)
    assert {weight.grad.dtype for weight in net.parameters()} == {torch.float32}


def test_a_tied_embedding_travels_once_in_full_precision(simulation, buckets):
    net = model_with(lambda self, x: F.linear(self.table(x.argmax(1)), self.table.weight), table=nn.Embedding(64, 64))
    assert bytes_of_a_later_step(simulation, net) == pytest.approx(net.table.weight.nbytes, rel=0.06)


@pytest.mark.parametrize("broadcast", ["always", "changed"])
def test_a_use_in_full_precision_gets_the_full_weight(devices, buckets, broadcast):
    def forward(self, x, precise):
        rough = self.body(x)
        with torch.autocast("cuda", enabled=False):
            return self.body(x) if precise else rough

    def script(wrap):
        model = wrap(net := model_with(forward, body=stack()))
        outputs = [in_half(model, batch(), precise) for precise in (False, False, True)]
        outputs[-1].sum().backward()
        return outputs[-1], [weight.grad for weight in net.body.parameters()]

    assert_like_one_device(script, devices, mode="exact", broadcast=broadcast)


@pytest.mark.devices(4)
@pytest.mark.parametrize("micro_batches", [1, 24])
def test_the_error_is_within_twice_that_of_one_device(devices, buckets, micro_batches):
    net, inputs = stack(3), [batch(32) for _ in range(micro_batches)]
    alone, precise = copy.deepcopy(net), copy.deepcopy(net).double()
    sum(precise(x.double()).square().sum() for x in inputs).backward()

    def error(model):
        for _ in range(2):
            model.zero_grad()
            for x in inputs:
                with contextlib.nullcontext() if x is inputs[-1] else no_sync(model):
                    in_half(model, x).float().square().sum().backward()
        pairs = zip(model.parameters(), precise.parameters(), strict=True)
        return torch.cat([(weight.grad - exact.grad).flatten() for weight, exact in pairs]).norm().item()

    with dp_patch.enabled(mode="exact"):
        assert error(nn.DataParallel(net, devices)) <= 2 * error(alone)


@pytest.mark.distinct_devices
def test_held_gradients_add_up_in_the_weights_own_type(devices, buckets):
    net = stack(3)
    model, x, scales = nn.DataParallel(net, devices), batch(2), (1024.0, 1.0, 1.0, -1024.0)
    with dp_patch.enabled(mode="exact"):
        in_half(model, x)
        for scale in scales:
            with no_sync(model) if scale > 0 else contextlib.nullcontext():
                (in_half(model, x).float() * scale).sum().backward()
        total = net[-2].bias.grad.clone()
        net.zero_grad()
        in_half(model, x).float().sum().backward()
    torch.testing.assert_close(total, 2 * net[-2].bias.grad, rtol=0.02, atol=0)


def test_kept_copies_in_16_bits_follow_their_weights(devices, small_buckets):
    net, x = stack(), batch()
    model = nn.DataParallel(net, devices)
    with dp_patch.enabled(mode="exact"), torch.no_grad():
        outputs = [in_half(model, x) for _ in range(4)]
        assert dp_patch.explain(net).bytes_sent == sum(weight.nbytes for weight in net.parameters())
        net[-2].bias.data.add_(100)
        assert_equal(outputs, outputs[:1] * 4, exact=True)
        assert_equal(in_half(model, x), torch.ones_like(outputs[0]))
