"""Only changed parameters are sent, and no replica ever computes with a stale one."""

import copy

import pytest
import torch
from helpers import (
    FEATURES,
    ROWS,
    WIDTH,
    assert_equal,
    assert_like_one_device,
    assert_like_stock,
    gradients,
    model_with,
    rows,
)
from scripts import each, on_devices, train, warns_once
from torch import nn

import dp_patch


@pytest.fixture
def skipping(devices):
    with dp_patch.enabled(mode="replicas", broadcast="changed"):
        yield devices


def showing(weight):
    """A model whose replicas report the weight that they got."""
    net = model_with(lambda self, _: self.seen.append(self.weight.detach().clone()), seen=[])
    net.weight = nn.Parameter(weight, requires_grad=weight.is_floating_point())
    return net


def assert_current(model):
    net = model.module
    net.seen.clear()
    model(None)
    assert len(net.seen) == len(model.device_ids)
    for seen in net.seen:
        assert (seen.dtype, seen.shape) == (net.weight.dtype, net.weight.shape)
        bits = [
            tensor.detach().cpu().resolve_conj().flatten().contiguous().view(torch.uint8)
            for tensor in (seen, net.weight)
        ]
        assert torch.equal(*bits)


def test_weights_are_sent_on_every_call_by_default_and_once_if_unchanged(simulation):
    net = nn.Sequential(nn.Linear(FEATURES, 64), nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 1)).cuda().eval()
    model, x = nn.DataParallel(net), rows(4)
    buffers = 3 * sum(buffer.nbytes for buffer in net.buffers())

    def moved():
        before = simulation.bytes_moved
        model(x)
        return simulation.bytes_moved - before

    stock = moved()
    with dp_patch.enabled(mode="replicas"):
        assert [moved(), moved()] == [stock, stock]
        with dp_patch.enabled(mode="replicas", broadcast="changed"):
            assert [moved(), moved()] == pytest.approx([stock, buffers], abs=300)
            net[1].weight.data[5, 5] += 1
            assert [moved(), moved()] == pytest.approx([buffers + 3 * net[1].weight.nbytes, buffers], abs=300)
            net.load_state_dict(copy.deepcopy(net.state_dict()))
            assert moved() == pytest.approx(buffers, abs=300)
        assert moved() == stock


def stepped(kind, **options):
    def write(net, alias):
        net.weight.grad = torch.ones_like(net.weight)
        kind([net.weight], lr=0.1, **options).step()

    return write


def exchange(weight, one, other):
    flat = weight.data.view(-1)
    flat[[one, other]] = flat[[other, one]]


WRITES = {
    "SGD": stepped(torch.optim.SGD),
    "foreach Adam": stepped(torch.optim.Adam, foreach=True),
    "fused Adam": stepped(torch.optim.Adam, fused=True),
    "data in place": lambda net, alias: net.weight.data.mul_(2),
    "data assigned": lambda net, alias: setattr(net.weight, "data", net.weight.data + 1),
    "earlier alias": lambda net, alias: alias[-1, -1:].add_(1),
    "state_dict entry": lambda net, alias: net.state_dict()["weight"].neg_(),
    "vector_to_parameters": lambda net, alias: nn.utils.vector_to_parameters(alias.flatten() * 3, [net.weight]),
    "new parameter": lambda net, alias: setattr(net, "weight", nn.Parameter(alias + 1)),
    "one unit in the last place": lambda net, alias: alias.view(torch.int32)[3, 7:8].add_(1),
    "two signs": lambda net, alias: alias[0, 1:4:2].neg_(),
    "changes that cancel": lambda net, alias: alias.view(torch.int32)[0, :2].add_(torch.tensor([1, -1]).int().cuda()),
    "neighbours exchanged": lambda net, alias: exchange(net.weight, 0, 1),
    "distant entries exchanged": lambda net, alias: exchange(net.weight, 5, 5 + 2048),
    "halves exchanged": lambda net, alias: alias.copy_(alias.roll(32, 0)),
    "transposed view": lambda net, alias: setattr(net.weight, "data", alias.t()),
    "reshaped": lambda net, alias: setattr(net.weight, "data", alias.view(32, 128)),
    "nan": lambda net, alias: alias[0, :1].fill_(float("nan")),
    "half": lambda net, alias: net.half(),
    "rounded through half": lambda net, alias: net.half().float(),
    "through the host": lambda net, alias: (net.cpu().weight.data.add_(1), net.cuda()),
}


@pytest.mark.parametrize(
    ("name", "scope"),
    [(name, "changed") for name in WRITES] + [(name, "no_sync") for name in ("fused Adam", "earlier alias", "half")],
)
def test_every_write_is_seen(patched, name, scope):
    net = showing(rows(64, 64))
    model, alias = nn.DataParallel(net, patched), net.weight.data
    with model.no_sync() if scope == "no_sync" else dp_patch.enabled(broadcast="changed"):
        model(None)
        model(None)
        assert dp_patch.explain(net).bytes_skipped
        WRITES[name](net, alias)
        assert_current(model)


DTYPES = [torch.half, torch.bfloat16, torch.double, torch.cfloat, torch.cdouble, torch.float8_e4m3fn]
DTYPES += [torch.bool, torch.int8, torch.uint8, torch.int16, torch.int64]
FORMS = {
    "scalar": lambda draw: draw(),
    "odd length": lambda draw: draw(7),
    "channels last": lambda draw: draw(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "channels last in 3-D": lambda draw: draw(2, 3, 2, 2, 3).contiguous(memory_format=torch.channels_last_3d),
    "transposed": lambda draw: draw(3, 5).t(),
    "strided slice": lambda draw: draw(9)[1::2],
    "offset slice": lambda draw: draw(9)[1:],
}


@pytest.mark.parametrize(
    ("dtype", "form"),
    [(dtype, "odd length") for dtype in DTYPES]
    + [(dtype, form) for dtype in (torch.half, torch.cfloat) for form in FORMS],
    ids=str,
)
def test_writes_are_seen_for_every_dtype_and_memory_format(skipping, dtype, form):
    net = showing(FORMS[form](lambda *shape: torch.zeros(shape).to(dtype).cuda()))
    model = nn.DataParallel(net, skipping)
    model(None)
    model(None)
    assert dp_patch.explain(net).bytes_skipped
    net.weight.data[(-1,) * net.weight.ndim].copy_(torch.ones(()).to(dtype))
    assert_current(model)


def test_sign_of_zero_and_same_bits_in_another_dtype_are_seen(skipping):
    net = showing(torch.zeros(4).half().cuda())
    model = nn.DataParallel(net, skipping)
    for write in (torch.clone, torch.neg, torch.Tensor.bfloat16, lambda data: data[:0], lambda data: data.view(0, 2)):
        net.weight.data = write(net.weight.data)
        assert_current(model)


def test_change_of_memory_format_gives_the_outputs_of_stock(devices):
    def script(wrap):
        if dp_patch.is_enabled():
            dp_patch.enable(mode="replicas", broadcast="changed")
        net = nn.Conv2d(3, 4, 2).cuda()
        model, x = wrap(net), rows(ROWS, 3, 4, 4)
        return model(x), model.to(memory_format=torch.channels_last)(x)

    assert_like_stock(script, devices, exact=False)


@on_devices(3)
@each(
    "write",
    {
        "in place": lambda weight: weight.detach().add_(1),
        "through data": lambda weight: weight.data.add_(1),
        "data assigned": lambda weight: setattr(weight, "data", weight.data + 1),
    },
)
@pytest.mark.parametrize("device", [0, 2])
@pytest.mark.distinct_devices
def test_write_on_any_device_lasts_only_if_that_is_device_0(skipping, write, device):
    net = showing(rows())
    model, before = nn.DataParallel(net, skipping), net.weight.detach().clone()
    with (
        net.register_forward_hook(
            lambda self, *call: (self.weight.device.index == device and write(self.weight), None)[1]
        ),
        warns_once("different results on different devices"),
    ):
        model(None)
    assert_equal(net.weight, before + (device == 0))
    assert_current(model)


def test_write_through_a_kept_alias_of_a_replica_s_weight_is_seen(skipping):
    net, aliases = showing(rows()), []
    model = nn.DataParallel(net, skipping)
    with net.register_forward_hook(lambda self, *call: aliases.append(self.weight.data)):
        model(None)
    max(aliases, key=lambda alias: alias.device.index).zero_()
    assert_current(model)


@on_devices(3)
def test_weights_exchanged_with_an_average_and_back_are_seen(devices):
    def script(wrap):
        net = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)).cuda()
        model, averages, outputs = wrap(net), [p.data.clone() for p in net.parameters()], []
        for size in (ROWS, 1):
            train(model, net, sizes=(size,))
            for index, p in enumerate(net.parameters()):
                p.data, averages[index] = averages[index], p.data
            net[1].weight, net[2].weight = net[2].weight, net[1].weight
            with torch.inference_mode():
                outputs += [model(rows(size)), model(rows())]
        return outputs

    assert_like_one_device(script, devices, broadcast="changed")


def test_graph_keeps_the_weights_of_its_own_forward(devices):
    def script(wrap):
        net = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.Linear(WIDTH, WIDTH)).cuda()
        model = wrap(net)
        first = model(rows())
        net[1].weight = nn.Parameter(net[1].weight.detach() * 2)
        (first * model(rows()) * model(rows())).sum().backward()
        return gradients(net)

    assert_like_one_device(script, devices, broadcast="changed")


def test_adapter_trains_beside_frozen_weights_that_are_later_unfrozen(devices):
    def script(wrap):
        net = model_with(lambda self, x: self.layer(x) + self.adapter(x), adapter=nn.Linear(FEATURES, WIDTH))
        model = wrap(net)
        with torch.inference_mode():
            model(rows())
        return [(net.layer.requires_grad_(on), copy.deepcopy(train(model, net)))[1] for on in (False, True, False)]

    assert_like_one_device(script, devices, broadcast="changed")
