"""Code that shows that it is written for shards gets stock's result, and keeps its state."""

import numpy as np
import pytest
import torch
from default_kit import calls_on_replicas, train_like_one_device
from helpers import FEATURES, ROWS, WIDTH, assert_equal, gradients, model_with, recorded_warnings, rows
from torch import nn

import dp_patch

pytestmark = pytest.mark.filterwarnings("ignore:Was asked to gather")


def like_stock(devices, forward, loss_of, first_compared=0):
    """Three steps with a forward that also counts, in every way that taking back must undo. Returns the warnings."""

    def counting(self, *args):
        self.calls += 1
        self.steps += 1
        return forward(self, *args)

    def script():
        torch.manual_seed(0)
        net, seen = model_with(counting, calls=0), []
        net.register_buffer("steps", torch.zeros(()).cuda())
        for _ in range(3):
            net.zero_grad()
            loss = loss_of(nn.DataParallel(net, devices))
            loss.backward()
            seen.append([loss, gradients(net), net.steps.clone()])
        return net, seen[first_compared:]

    _, expected = script()
    with dp_patch.enabled(), recorded_warnings() as said:
        net, got = script()
        assert "replicas" in str(dp_patch.explain(net)).splitlines()[2]
    assert_equal(got, expected)
    assert net.calls == 3
    return said


def assert_told(said, cause):
    assert len(said) == 1 and cause in said[0] and 'mode="exact"' in said[0], said


@pytest.mark.distinct_devices
def test_a_forward_that_takes_only_a_shard(devices):
    forward = lambda self, x: self.layer(x).view(ROWS // 2, WIDTH).softmax(0)  # noqa: E731
    assert_told(like_stock(devices, forward, lambda model: model(rows()).square().sum()), "RuntimeError")


@pytest.mark.distinct_devices
def test_a_table_that_is_repeated_for_each_device(devices):
    forward = lambda self, x, table: self.layer(x) @ table.T  # noqa: E731
    loss_of = lambda model: model(rows(), rows(3, WIDTH).repeat(2, 1)).square().sum()  # noqa: E731
    assert_told(like_stock(devices, forward, loss_of), "table")


@pytest.mark.distinct_devices
def test_one_sample_for_each_device(devices):
    forward = lambda self, x: self.layer(x[0]).amax(0, keepdim=True)  # noqa: E731
    assert_told(like_stock(devices, forward, lambda model: model(rows(2, 5, FEATURES)).square().sum()), "one row")


@pytest.mark.distinct_devices
def test_a_list_with_an_item_for_each_device(devices):
    forward = lambda self, dummy, chunks: self.layer(torch.from_numpy(chunks[dummy.device.index]).to(dummy))  # noqa: E731
    chunks = [np.ones((3, FEATURES)), np.ones((4, FEATURES)) * 2]
    assert_told(like_stock(devices, forward, lambda model: model(torch.zeros(2).cuda(), chunks).sum()), "list")


@pytest.mark.parametrize(
    "total",
    [lambda loss: loss.sum() / 2, lambda loss: (loss / 2).sum(), lambda loss: (loss.sum() * 3 + loss.sum()) / 2 / 4],
)
@pytest.mark.distinct_devices
def test_a_caller_that_divides_by_the_number_of_devices(total, devices):
    forward = lambda self, x: self.layer(x).square().mean()  # noqa: E731
    said = like_stock(devices, forward, lambda model: total(model(rows())), first_compared=1)
    assert "differ from stock" in said[0]
    assert_told(said[1:], "divides")


@pytest.mark.distinct_devices
def test_a_hook_that_swaps_in_a_shard_moves_only_its_own_calls(by_default):
    net, x, wanted = model_with(lambda self, x: self.layer(x).tanh()), rows(), rows(ROWS, WIDTH)
    model, shards, seen = nn.DataParallel(net, by_default), nn.parallel.scatter(wanted, by_default), []
    with recorded_warnings() as said:
        for _ in range(2):
            with net.layer.register_forward_hook(lambda layer, args, out: seen.append(len(out))):
                model(x)
            with net.layer.register_forward_hook(lambda layer, args, out: shards[out.device.index]):
                assert_equal(model(x), wanted.tanh())
    assert seen == [ROWS, ROWS] and any("hook" in message for message in said)


@pytest.mark.parametrize("target", [lambda net: net, lambda net: net.layer, type])
def test_a_declaration_keeps_a_model_on_replicas_without_a_word(target, by_default):
    net, x = model_with(lambda self, x: self.layer(x).softmax(0)), rows()
    dp_patch.declare(target(net), seen="sum")
    with recorded_warnings() as said:
        got = nn.DataParallel(net, by_default)(x)
    assert_equal(got, torch.cat([net(shard) for shard in x.chunk(2)]))
    assert not said and not dp_patch.verify(nn.DataParallel(net, by_default), x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_stays_on_replicas(by_default):
    model = nn.DataParallel(torch.jit.script(nn.Linear(FEATURES, WIDTH).cuda()), by_default)
    with recorded_warnings() as said:
        model(rows()), model(rows())
    assert calls_on_replicas(model) == 2
    assert_told(said, "TorchScript")


@pytest.mark.parametrize("error", [ValueError("bad batch"), torch.cuda.OutOfMemoryError("out of memory")])
def test_if_both_ways_fail_or_memory_runs_out_the_exact_calls_error_is_raised(error, by_default):
    def forward(self, x):
        if len(x) == ROWS or type(error) is ValueError:
            raise error
        return self.layer(x)

    with pytest.raises(type(error)) as caught:
        nn.DataParallel(model_with(forward), by_default)(rows())
    assert caught.value is error


def test_an_edit_of_an_argument_is_made_once_though_the_call_is_taken_back(by_default):
    x = rows()
    model = nn.DataParallel(model_with(lambda self, x: self.layer(x.mul_(2)).view(ROWS // 2, WIDTH)), by_default)
    expected = model.module.layer(x * 2)
    with pytest.warns(dp_patch.DataParallelWarning, match="runs on replicas"):
        assert_equal(model(x), expected)


NOT_SIGNS = {
    "a constant table": (lambda self, x, table: self.layer(x) @ table.T, lambda: torch.ones(6, WIDTH).cuda()),
    "a repeated argument as long as the batch": (
        lambda self, x, y: self.layer(x + y).softmax(0),
        lambda: rows(ROWS // 2).repeat(2, 1),
    ),
    "a pair beside a batch that gives its size": (
        lambda self, x, pair: self.layer.bias.expand(len(x), -1).cumsum(0) * pair[1],
        lambda: [2, 3],
    ),
}


@pytest.mark.parametrize("name", NOT_SIGNS)
def test_what_only_looks_like_a_sign_is_none(name, devices):
    forward, other = NOT_SIGNS[name]
    outcome = train_like_one_device(devices, lambda: model_with(forward), arguments=lambda size: (rows(size), other()))
    assert outcome.on_replicas == 0


@pytest.mark.parametrize(
    "total",
    [
        lambda loss: loss / 2,
        lambda loss: loss.mean() / 2,
        lambda loss: loss.sum() / 3,
        lambda loss: (loss + rows()).sum() / 2,
    ],
)
def test_a_loss_that_is_divided_for_other_reasons_stays_a_scalar(total, by_default):
    model = nn.DataParallel(model_with(lambda self, x: self.layer(x).square().mean()), by_default)
    with recorded_warnings():
        total(model(rows())).backward()
        assert model(rows()).ndim == 0


def test_a_last_state_for_one_row_on_each_device_is_no_shards_rows(devices):
    make = lambda: model_with(lambda self, x: self.rnn(x)[1], rnn=nn.GRU(FEATURES, 4, batch_first=True))  # noqa: E731
    outcome = train_like_one_device(devices, make, sizes=(2, 2), arguments=lambda size: (rows(size, 5, FEATURES),))
    assert outcome.on_replicas == 0
