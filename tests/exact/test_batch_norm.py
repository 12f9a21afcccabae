"""Batch norm in an exact call is one device's, with one exchange in each direction."""

import pytest
import torch
from exact_kit import assert_exact, own_gradients
from helpers import model_with, rows
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import dp_patch

pytestmark = pytest.mark.devices(3)

LAYERS = {
    "1d of rows": (lambda: nn.Linear(4, 6), nn.BatchNorm1d, (4,)),
    "1d of sequences": (lambda: nn.Conv1d(4, 6, 1), nn.BatchNorm1d, (4, 5)),
    "2d": (lambda: nn.Conv2d(4, 6, 1), nn.BatchNorm2d, (4, 5, 3)),
    "3d": (lambda: nn.Conv3d(4, 6, 1), nn.BatchNorm3d, (4, 2, 3, 2)),
}
OPTIONS = {
    "default": {},
    "cumulative average": {"momentum": None},
    "no weights": {"affine": False},
    "no running statistics": {"track_running_stats": False},
}


def network(layer="2d", **options):
    before, norm, _ = LAYERS[layer]
    return nn.Sequential(before(), norm(6, **options), nn.ReLU(inplace=True)).cuda()


def steps(net, model, count, layer="2d", prepare=lambda x: x):
    outputs = []
    for _ in range(2):
        outputs.append(model(prepare(rows(count, *LAYERS[layer][2]) + 3)))
        outputs[-1].float().sin().mean().backward()
    return outputs, own_gradients(net), dict(net.state_dict())


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("count", [12, 23], ids=["even", "uneven"])
def test_outputs_gradients_and_statistics(layer, options, count, devices):
    def script(wrap):
        net = network(layer, **OPTIONS[options])
        return steps(net, wrap(net), count, layer)

    assert_exact(script, devices)


def test_parts_of_one_row(devices):
    def script(wrap):
        net = network("1d of rows")
        return steps(net, wrap(net), 3, "1d of rows")

    assert_exact(script, devices)


@pytest.mark.parametrize(("layer", "memory_format"), [("2d", torch.channels_last), ("3d", torch.channels_last_3d)])
def test_channels_last(layer, memory_format, devices):
    def script(wrap):
        net = network(layer).to(memory_format=memory_format)
        result = steps(net, wrap(net), 12, layer, lambda x: x.contiguous(memory_format=memory_format))
        return result, result[0][0].is_contiguous(memory_format=memory_format)

    assert_exact(script, devices)


def test_input_and_gradient_that_are_not_contiguous(devices):
    def script(wrap):
        net = model_with(lambda self, x: self.norm(self.layer(x).mT).mT[:, ::2], norm=nn.BatchNorm1d(9))
        output = wrap(net)(rows(12, 4, 3))
        output.sin().sum().backward()
        return output, own_gradients(net)

    assert_exact(script, devices)


@pytest.mark.parametrize("how", ["autocast", "half"])
def test_sixteen_bits_with_more_values_than_half_can_count(how, exact):
    results = []
    for wrap in (lambda net: net, lambda net: nn.DataParallel(net, exact)):
        torch.manual_seed(0)
        net, x = network(), rows(24, 4, 64, 64) + 3
        if how == "half":
            net, x = net.half(), x.half()
        with torch.autocast("cuda", torch.float16, enabled=how == "autocast"):
            output = wrap(net)(x)
        output.float().sin().mean().backward()
        results.append([own.detach().cpu() for own in (output, net[1].weight.grad, *net[1].buffers())])
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)


def test_second_derivatives(devices):
    def script(wrap):
        net, x = network().double(), rows(23, 4, 5, 3).double().requires_grad_()
        slopes = torch.autograd.grad(wrap(net)(x).sin().sum(), [x, *net.parameters()], create_graph=True)
        sum(slope.square().sum() for slope in slopes).backward()
        return slopes, x.grad, own_gradients(net)

    assert_exact(script, devices)


@pytest.mark.skipif(torch.cuda.device_count() < 3, reason="simulated devices cannot move a batched tensor")
def test_many_gradients_at_once(devices):
    def script(wrap):
        net, x = network("1d of rows"), rows(6, 4).requires_grad_()
        return torch.autograd.grad(wrap(net)(x), x, rows(2, 6, 6), is_grads_batched=True)

    assert_exact(script, devices, shared=False)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        with torch._C.DisableTorchFunction():
            return func(*args, **(kwargs or {}))


def test_training_runs_on_torchs_kernels_and_waits_for_no_device(exact):
    model, x = nn.DataParallel(network(), exact), rows(23, 4, 5, 3)
    with Operators() as seen:
        model(x).sum().backward()
    for kernel in ("stats", "elemt", "backward_reduce", "backward_elemt"):
        assert seen.names.count(f"batch_norm_{kernel}") == len(exact)
    assert "_local_scalar_dense" not in seen.names


@pytest.mark.parametrize("training", [True, False])
def test_only_training_exchanges_anything_and_only_a_few_numbers_for_each_channel(training, simulation):
    traffic = []
    for repeats in (1, 2):
        norm = nn.BatchNorm1d(9)
        net = model_with(lambda self, x: self.norms(self.layer(x)), norms=nn.Sequential(*[norm] * repeats))
        with dp_patch.enabled(mode="exact"):
            before = simulation.bytes_moved
            nn.DataParallel(net.train(training))(rows(400)).sum().backward()
            traffic.append(simulation.bytes_moved - before)
    # Two statistics in and four numbers out, and in backward two sums each way, for three devices.
    assert traffic[1] - traffic[0] == training * (2 + 4 + 2 + 2) * 9 * 4 * 3
