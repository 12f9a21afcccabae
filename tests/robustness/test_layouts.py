"""Any devices in any order, and parameters and inputs of every kind."""

import contextlib

import pytest
import torch
from helpers import assert_equal, assert_like_one_device, assert_like_stock, gradients, model_with, rows
from robustness_kit import Stateful
from torch import nn

import dp_patch

pytestmark = pytest.mark.distinct_devices


def layout(ids, **options):
    needed = max(2, max([*ids, options.get("output_device", 0)]) + 1)
    return pytest.param(ids, options, marks=pytest.mark.devices(needed), id=f"{ids}{options or ''}")


LAYOUTS = [
    layout([0, 1]),
    layout([0, 1, 2]),
    layout(list(range(8))),
    layout([1, 0]),
    layout([2, 3]),
    layout([0, 0]),
    layout([1, 0, 1]),
    layout([0, 1], output_device=1),
    layout([1, 2], output_device=0),
]
BROADCASTS = pytest.mark.parametrize("broadcast", ["always", "changed"])


def accumulating(model):
    return getattr(model, "no_sync", contextlib.nullcontext)()


def train(model, net, batches):
    """Steps that each accumulate two calls. Returns all that they computed."""
    optimizer, seen = torch.optim.SGD(net.parameters(), lr=0.05), []
    for x in batches:
        optimizer.zero_grad()
        with accumulating(model):
            model(x).abs().mean().backward()
        output = model(x)
        output.abs().mean().backward()
        seen.append([output.cpu(), gradients(net)])
        optimizer.step()
    return seen, dict(net.state_dict())


class Everything(Stateful):
    def __init__(self, home):
        super().__init__()
        self.offset, self.where, self.project = torch.ones(9, device=home), home, self.apply_layer
        self.table, self.rows = None, 0
        dp_patch.declare(self, rows="sum")

    def apply_layer(self, x):
        return self.layer(x)

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(9.0, device=self.where)
        self.rows += len(x)
        return super().forward(x) + self.project(x) * self.table + self.offset


@BROADCASTS
@pytest.mark.parametrize(("ids", "options"), LAYOUTS)
def test_a_stateful_model_trains_as_on_one_device(devices, ids, options, broadcast):
    home = torch.device("cuda", ids[0])

    def script(wrap):
        net = Everything(home).to(home)
        model = wrap(net, **options)
        trained = train(model, net, [rows(count).to(home) for count in (40, 1, 37)])
        return trained, net.calls, net.rows, net.features, net.table

    assert_like_one_device(script, ids, broadcast=broadcast)


@pytest.mark.parametrize(("ids", "options"), LAYOUTS)
def test_a_stateless_model_gives_stocks_bits_on_stocks_device(devices, ids, options):
    def script(wrap):
        net = nn.Sequential(nn.Linear(3, 9), nn.Tanh(), nn.Linear(9, 2)).to(ids[0])
        output = wrap(net, **options)(rows(37))
        output.square().sum().backward()
        return output, gradients(net)

    assert_like_stock(script, ids)


@pytest.mark.parametrize(("ids", "options"), LAYOUTS[:7])
def test_each_replica_runs_on_its_own_device(patched, ids, options):
    def forward(self, x):
        self.places = x.device.index, self.layer.weight.device.index, torch.cuda.current_device()
        return x

    net = model_with(forward).to(ids[0])
    dp_patch.declare(net, places="auto")
    nn.DataParallel(net, ids)(rows(48))
    assert dp_patch.per_device(net, "places") == [(index,) * 3 for index in ids]


@BROADCASTS
@pytest.mark.devices(4)
def test_one_model_moves_from_layout_to_layout(devices, broadcast):
    def script(wrap):
        net, seen = Stateful(), []
        for ids in ([0, 1], [0, 1, 2, 3], [1, 0], [2, 3], [2, 2], [0, 3]):
            net.to(ids[0])
            seen.append(train(wrap(net, device_ids=ids), net, [rows().to(ids[0])])[0])
            seen.append([net.features, net.level.clone(), net.calls])
        return seen

    assert_like_one_device(script, devices, broadcast=broadcast)


@pytest.mark.devices(3)
def test_a_model_on_several_devices_gets_stocks_error(devices):
    def message():
        with pytest.raises(RuntimeError) as caught:
            nn.DataParallel(nn.Sequential(Stateful().cuda(), Stateful().cuda(1)), [1, 2])(rows())
        return str(caught.value)

    expected = message()
    with dp_patch.enabled(mode="replicas"):
        assert message() == expected


@BROADCASTS
@pytest.mark.parametrize("ids", [[0, 1], [0, 0]], ids=str)
def test_sparse_gradients_stay_sparse(devices, ids, broadcast):
    def script(wrap):
        net = nn.Sequential(nn.Embedding(30, 3, sparse=True), nn.Linear(3, 9)).cuda()
        seen, state = train(wrap(net), net, [torch.randint(30, (count,)).cuda() for count in (20, 1, 7)])
        assert all(found["0.weight"].is_sparse for _, found in seen)
        return [[gradient.to_dense() for gradient in found.values()] for _, found in seen], state

    assert_like_one_device(script, ids, broadcast=broadcast)


@BROADCASTS
def test_complex_parameters_and_buffers_stay_complex(devices, broadcast):
    def forward(self, x):
        self.phase = self.phase * 1j
        self.spectrum = (self.layer(x) * self.phase) @ self.mixer
        return self.spectrum.abs()

    def script(wrap):
        net = model_with(forward, mixer=nn.Parameter(torch.randn(9, 5, dtype=torch.cfloat)))
        net.register_buffer("phase", torch.ones(9, dtype=torch.cfloat).cuda())
        return train(wrap(net), net, [rows(), rows(1), rows(15)]), net.spectrum

    assert_like_one_device(script, devices, broadcast=broadcast)


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 2, 2)).cuda().to(memory_format=torch.channels_last)


@BROADCASTS
def test_channels_last_parameters_keep_their_format(devices, broadcast):
    def script(wrap):
        net = convolutions()
        trained = train(wrap(net), net, [rows(count, 3, 5, 5) for count in (20, 7)])
        return trained, [(weight.stride(), weight.grad.stride()) for weight in net.parameters()]

    assert_like_one_device(script, devices, broadcast=broadcast)


def test_channels_last_parameters_give_stocks_bits(devices):
    def script(wrap):
        net = convolutions()
        output = wrap(net)(rows(20, 3, 5, 5).to(memory_format=torch.channels_last))
        output.square().sum().backward()
        return output, output.stride(), gradients(net)

    assert_like_stock(script, devices)


@BROADCASTS
def test_empty_scalar_integer_and_missing_parameters(devices, broadcast):
    def forward(self, x):
        assert self.absent is None and self.empty.shape == (0, 3)
        return self.layer(x) * self.gain * self.steps + self.empty.sum()

    def script(wrap):
        members = {"gain": torch.tensor(2.0), "empty": torch.empty(0, 3)}
        net = model_with(forward, **{name: nn.Parameter(value) for name, value in members.items()})
        net.steps = nn.Parameter(torch.arange(9).cuda(), requires_grad=False)
        net.register_parameter("absent", None)
        return train(wrap(net), net, [rows(), rows()])

    assert_like_one_device(script, devices, broadcast=broadcast)


@BROADCASTS
@pytest.mark.parametrize("ids", [[0, 1], [1, 0]], ids=str)
def test_a_module_without_parameters_keeps_state(devices, ids, broadcast):
    class Loss(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            self.errors = x.square()
            return self.errors.sum(1) * self.calls

    def script(wrap):
        loss, x = Loss(), rows().to(ids[0]).requires_grad_()
        model = wrap(loss)
        with accumulating(model):
            model(x).sum().backward()
        model(x).sum().backward()
        return x.grad, loss.calls, loss.errors

    assert_like_one_device(script, ids, broadcast=broadcast)


@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [((), {}), ((4,), {}), ((), {"count": 4}), ((4, ["a", None], {}), {}), ((4, []), {"note": ()})],
    ids=["nothing", "number", "keyword", "containers", "empty containers"],
)
def test_a_call_without_tensors_runs_as_in_stock_and_keeps_state(devices, arguments, keywords):
    def forward(self, count=4, *rest, **more):
        self.calls += 1
        return self.layer(self.layer.bias.new_ones(count, 3))

    def script(wrap):
        net = model_with(forward, calls=0)
        outputs = [wrap(net)(*arguments, **keywords) for _ in range(2)]
        sum(outputs).sum().backward()
        assert net.calls == (2 if dp_patch.is_enabled() else 0)
        return outputs, gradients(net)

    assert_like_stock(script, devices)


def test_an_empty_batch_is_a_call_like_any_other(devices):
    def script(wrap):
        net = Stateful().cuda()
        model = wrap(net)
        return [(model(rows(count)), net.features, net.calls) for count in (20, 0, 20)]

    assert_like_one_device(script, devices)


def test_outputs_without_tensors_are_gathered_as_in_stock(patched):
    def forward(self, x):
        self.features = self.layer(x)

    net, x = model_with(forward), rows()
    assert nn.DataParallel(net, patched)(x) is None
    assert_equal(net.features, net.layer(x))


def test_a_device_that_is_listed_twice_updates_a_buffer_once(patched):
    norm = nn.BatchNorm1d(3).cuda()
    nn.DataParallel(norm, [0, 0])(rows())
    assert norm.num_batches_tracked.item() == 1
