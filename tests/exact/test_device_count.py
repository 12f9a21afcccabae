"""An exact call uses as many devices as pay, and gives the same result on any number."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import FEATURES, WIDTH, assert_equal, gradients, model_with, recorded_warnings, rows
from torch import nn
from torch.utils.checkpoint import checkpoint

import dp_patch
from dp_patch._exact.estimate import Estimate
from dp_patch._transport import packing

pytestmark = pytest.mark.filterwarnings("ignore::dp_patch.DataParallelWarning")

A100 = {
    "name": "NVIDIA A100-SXM4-40GB",
    "major": 8,
    "minor": 0,
    "multi_processor_count": 108,
    "clock_rate": 1_410_000,
    "memory_clock_rate": 1_215_000,
    "memory_bus_width": 5120,
    "total_memory": 40 << 30,
}
WAYS = ["auto", "exact", "devices"]


@pytest.fixture
def describe(simulation, monkeypatch):
    """Four simulated devices that claim to be A100s, or what the test passes instead."""

    def as_(without=(), **changes):
        found = SimpleNamespace(**{name: value for name, value in (A100 | changes).items() if name not in without})
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)

    as_()
    return as_


def enabled(way, **options):
    return dp_patch.enabled(**{"devices": "all"} if way == "devices" else {"mode": way}, **options)


def wrapped(model, way):
    return model if way == "devices" else nn.DataParallel(model)


def moves(simulation, step):
    before = simulation.bytes_moved
    step()
    return simulation.bytes_moved > before


def small_model():
    layers = nn.Linear(FEATURES, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 2)
    return type("Small", (nn.Sequential,), {})(*layers).cuda()  # a warning comes once for each class


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("without", [(), ("clock_rate", "memory_clock_rate", "memory_bus_width")])
def test_a_small_model_runs_on_one_device_after_its_first_call(way, without, describe, simulation):
    describe(without)
    model, batches = small_model(), [rows() for _ in range(40)]
    reference = copy.deepcopy(model)
    for x in batches:
        reference(x).square().mean().backward()
    with enabled(way), recorded_warnings() as messages:
        call = wrapped(model, way)
        shared = [moves(simulation, lambda x=x: call(x).square().mean().backward()) for x in batches]
        report = dp_patch.explain(model)
    assert shared == [True] + [False] * 39
    assert_equal([gradients(model), model[1].running_var], [gradients(reference), reference[1].running_var])
    [message] = [message for message in messages if "1 of its 4 devices" in message]
    assert 'shares="even"' in message
    assert report.calls == 40 and report.shares[0] > 0.95
    assert "on 1 of 4 devices" in str(report) and "times this batch" in str(report)


@pytest.mark.parametrize("unknown", ["clock_rate", "memory_clock_rate", "memory_bus_width"])
def test_a_property_that_the_driver_reports_as_zero_is_guessed(unknown, describe, simulation):
    describe(**{unknown: 0})
    model = nn.DataParallel(small_model())
    with dp_patch.enabled():
        assert [moves(simulation, lambda: model(rows())) for _ in range(3)] == [True, False, False]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("shares", ["even", (1, 1, 1, 2)])
def test_shares_use_all_devices(way, shares, describe, simulation):
    model = small_model()
    with enabled(way, shares=shares), recorded_warnings() as messages:
        assert all(moves(simulation, lambda: wrapped(model, way)(rows())) for _ in range(4))
    assert not [message for message in messages if "devices" in message and "pay" in message]


def test_replicas_serve_only_where_all_devices_pay(describe):
    def cache_hits(**options):
        model = nn.DataParallel(nn.Linear(FEATURES, WIDTH).cuda())
        with dp_patch.enabled(**options), torch.no_grad():
            for _ in range(4):
                model(rows())
            return dp_patch.explain(model).cache_hits

    assert cache_hits() == 0 < cache_hits(shares="even")


@pytest.mark.parametrize("way", WAYS)
def test_the_number_follows_the_size_of_the_batch(way, describe):
    describe(clock_rate=20, multi_processor_count=1)

    def forward(self, x):
        h = self.layer(x)
        return dp_patch.rowwise(lambda part: used.add(part.device) or part * 2)(h)

    model, used, counts = model_with(forward), set(), []
    with enabled(way), torch.no_grad():
        for size in (4000, 8, 4000, 8, 120, 4000):
            used.clear()
            x = rows(size)
            output = wrapped(model, way)(x)
            counts.append(len(used))
            with dp_patch.disabled():
                assert_equal(output, model(x))
    assert counts[:4] + counts[5:] == [4, 1, 4, 1, 4] and 1 < counts[4] < 4


def test_a_call_that_would_crowd_one_device_keeps_them_all(describe, simulation):
    model, x = nn.DataParallel(small_model()), rows(4000)
    describe(total_memory=4000 * WIDTH * 4)
    with dp_patch.enabled():
        assert all(moves(simulation, lambda: model(x).sum().backward()) for _ in range(3))
        assert max(dp_patch.explain(model).shares) < 0.3


@pytest.mark.parametrize("way", WAYS)
def test_a_repeated_pass_gets_the_same_masks_though_later_calls_use_fewer_devices(way, describe):
    model, chunks = model_with(lambda self, x: F.dropout(self.layer(x))), [rows() for _ in range(5)]
    with enabled(way):
        call, states, first = wrapped(model, way), [], []
        for x in chunks:
            states.append(torch.cuda.get_rng_state())
            with torch.no_grad():
                first.append(call(x))
        for x, state, expected in reversed(list(zip(chunks, states, first, strict=True))):
            torch.cuda.set_rng_state(state)
            assert_equal(call(x), expected)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_call_differentiates_what_its_forward_computed(way, reentrant, describe):
    model = model_with(lambda self, x: F.dropout(self.layer(x) * 0 + self.scale), scale=nn.Parameter(torch.ones(())))
    with enabled(way):
        for _ in range(4):
            model.zero_grad()
            total = checkpoint(wrapped(model, way), rows().requires_grad_(), use_reentrant=reentrant).sum()
            total.backward()
            assert_equal(model.scale.grad, total)


def test_on_one_device_host_tensors_are_still_moved(describe, simulation):
    model, shift = model_with(lambda self, x, shift: self.layer(x) + shift), torch.randn(20, 1)
    x = rows()
    expected = model(x, shift.cuda())
    with dp_patch.enabled():
        for _ in range(4):
            assert_equal([nn.DataParallel(model)(given, shift) for given in (x, x.cpu())], [expected] * 2)
        assert not moves(simulation, lambda: nn.DataParallel(model)(x, shift))


def test_on_one_device_the_output_device_is_still_served(describe):
    model = small_model()
    with dp_patch.enabled():
        for _ in range(4):
            assert nn.DataParallel(model)(rows()).device.index == 0
            assert nn.DataParallel(model, output_device=2)(rows()).device.index == 2


def test_a_caller_that_divides_by_the_number_of_devices_still_gets_replicas(describe):
    model = nn.DataParallel(model_with(lambda self, x: self.layer(x).mean()))
    with dp_patch.enabled():
        shapes = []
        for _ in range(4):
            losses = model(rows())
            (losses.sum() / 4).backward()
            shapes.append(losses.shape)
    assert shapes == [(), (4,), (4,), (4,)]


def test_a_model_that_has_moved_is_no_longer_called_where_it_was(describe):
    model, x = nn.DataParallel(small_model().eval()), rows()
    with dp_patch.enabled():
        outputs = [model(x) for _ in range(4)]
        assert_equal(model.cpu()(x), outputs[-1].cpu())


@pytest.mark.parametrize("way", WAYS)
def test_what_the_first_call_has_left_spread_does_not_keep_later_ones_busy(way, describe, simulation):
    def forward(self, x):
        self.state = self.cell(self.layer(x) + self.state).tanh()
        return self.state * 2

    model, x = model_with(forward, cell=nn.Linear(WIDTH, WIDTH), state=0), rows()
    reference = copy.deepcopy(model)
    sum(reference(x).sum() for _ in range(5)).backward()
    with enabled(way):
        total = sum(wrapped(model, way)(x).sum() for _ in range(4))
        before = simulation.bytes_moved
        last = wrapped(model, way)(x)
        assert simulation.bytes_moved == before
        (total + last.sum()).backward()
        assert_equal(gradients(model), gradients(reference))


@pytest.mark.parametrize("way", WAYS)
def test_a_checkpoint_is_recomputed_on_its_own_devices_though_a_later_call_has_drawn(way, describe):
    model = model_with(lambda self, x, p: F.dropout(self.layer(x).tanh(), p))
    reference, x = copy.deepcopy(model), rows()
    with enabled(way):
        call = wrapped(model, way)
        for _ in range(3):
            (checkpoint(call, x, 0.0, use_reentrant=False).sum() + 0 * call(x, 0.5).sum()).backward()
    (3 * reference(x, 0.0).sum()).backward()
    assert_equal(gradients(model), gradients(reference))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_the_forward_still_gets_its_host_tensors_moved(way, reentrant, describe):
    def forward(self, x, scale):
        return checkpoint(lambda x: (self.layer(x) * scale).tanh(), x, use_reentrant=reentrant)

    model, x, scale = model_with(forward), rows().requires_grad_(), torch.randn(20, 1)
    reference = copy.deepcopy(model)
    with enabled(way):
        for _ in range(3):
            wrapped(model, way)(x, scale).sum().backward()
    (3 * reference(x, scale.cuda()).sum()).backward()
    assert_equal(gradients(model), gradients(reference))


def test_a_hook_that_swaps_in_a_shard_is_noticed_after_calls_on_one_device(describe):
    net, x, wanted = model_with(lambda self, x: self.layer(x).tanh()), rows(), rows(20, WIDTH)
    model, shards = nn.DataParallel(net), nn.parallel.scatter(wanted, range(4))
    with dp_patch.enabled():
        for _ in range(2):
            for _ in range(3):
                model(x)
            with net.layer.register_forward_hook(lambda layer, args, out: shards[out.device.index]):
                assert_equal(model(x), wanted.tanh())


@pytest.mark.parametrize("way", WAYS)
def test_a_head_that_the_first_call_has_not_used_can_be_resized(way, describe):
    def forward(self, x, is_new):
        return self.head(self.layer(x)) if is_new else self.layer(x)

    model = model_with(forward, head=nn.Linear(WIDTH, 2, bias=False))
    with enabled(way):
        loss = wrapped(model, way)(rows(), False).sum()
        loss.backward()
        model.head.weight.data = rows(len(model.head.weight) + 1, WIDTH)
        model.zero_grad()
        wrapped(model, way)(rows(), True).sum().backward()
        assert model.head.weight.grad.shape == model.head.weight.shape


@pytest.mark.parametrize("way", WAYS)
def test_calls_on_different_numbers_of_devices_can_wait_for_one_backward(way, simulation, monkeypatch):
    monkeypatch.setattr(Estimate, "best_count", lambda self, most, size, window: 2 if size < 20 * FEATURES else most)
    monkeypatch.setattr(packing, "ONE_BUCKET_BYTES", 1)  # so that gradients return while backward goes on
    model, batches = small_model(), [rows(20), rows(8), rows(20)]
    reference = copy.deepcopy(model)
    sum(reference(x).square().mean() for x in batches).backward()
    with enabled(way, broadcast="changed"):
        sum(wrapped(model, way)(x).square().mean() for x in batches).backward()
    assert_equal(gradients(model), gradients(reference))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block_that_is_also_called_alone_is_recomputed_on_one_device(reentrant, describe):
    def forward(self, x):
        return checkpoint(self.block, self.layer(x)[:, :FEATURES], use_reentrant=reentrant)

    block = model_with(lambda self, x: F.dropout(self.layer(x) * 0 + self.scale), scale=nn.Parameter(torch.ones(())))
    model = model_with(forward, block=block)
    with enabled("devices"):
        with torch.no_grad():
            block(rows())
        for _ in range(3):
            model.zero_grad()
            total = model(nn.Linear(FEATURES, FEATURES).cuda()(rows())).sum()  # a new model's output is spread
            total.backward()
            assert_equal(block.scale.grad, total)


@pytest.mark.parametrize("way", ["exact", "devices"])
@pytest.mark.parametrize("counts", [(4, 2), (2, 4)])
def test_a_call_uses_its_own_devices_whatever_those_of_its_argument(way, counts, simulation, monkeypatch):
    def forward(self, x):
        return dp_patch.rowwise(lambda part: used.add(part.device) or part * 2)(self.layer(x))

    monkeypatch.setattr(Estimate, "best_count", lambda self, most, size, window: counts[size < 20 * WIDTH])
    first, second, used = nn.Linear(WIDTH, FEATURES).cuda(), model_with(forward), set()
    x = rows(20, WIDTH)
    expected = second(first(x))
    with enabled(way):
        for _ in range(3):
            used.clear()
            assert_equal(wrapped(second, way)(wrapped(first, way)(x)), expected)
    assert len(used) == counts[1]
