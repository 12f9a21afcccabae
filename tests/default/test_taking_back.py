"""A forward that takes another path on replicas is stopped, taken back, and run as an exact call."""

import gc
import random
import threading
import weakref

import pytest
import torch
from default_kit import calls_on_replicas, train_like_one_device
from helpers import ROWS, WIDTH, assert_equal, assert_like_one_device, model_with, rows
from torch import nn

import dp_patch

pytestmark = pytest.mark.filterwarnings("ignore::dp_patch.DataParallelWarning")


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(0)


def swallowing(self, x, h):
    try:
        return (h - h.mean(0)).tanh()
    except BaseException:
        return h.tanh()


def then_usual(effect):
    return lambda self, x, h: (effect(self, x, h), h.tanh())[1]


# What a forward does from its fourth call on, in place of `h.tanh()`.
LATE = {
    "mixes the rows": lambda self, x, h: (h - h.mean(0)).tanh(),
    "uses another constant": lambda self, x, h: h.tanh() / len(x),
    "leaves out an operator": lambda self, x, h: h,
    "takes a path that no shard is long enough for": lambda self, x, h: h.tanh() * 2 if len(h) > 10 else h.tanh(),
    "returns more": lambda self, x, h: (h.tanh(), len(x)),
    "uses a Function with the same operators": lambda self, x, h: Halved.apply(h),
    "catches everything": swallowing,
    "edits a buffer": then_usual(lambda self, x, h: self.steps.add_(h.detach().sum())),
    "edits its argument": then_usual(lambda self, x, h: x.data.mul_(1.5)),
    "sets a new attribute": then_usual(lambda self, x, h: setattr(self, "seen", len(x))),
    "counts the rows": then_usual(lambda self, x, h: setattr(self, "calls", self.calls + len(x))),
    "flags a parameter": then_usual(lambda self, x, h: setattr(self.layer.bias, "rows", len(x))),
    "appends a number": then_usual(lambda self, x, h: self.log.append(self.calls)),
    "appends the rows": then_usual(lambda self, x, h: self.log.append(h)),
    "edits a tensor in a list": then_usual(lambda self, x, h: self.tallies[0].add_(1)),
    "draws in Python": then_usual(lambda self, x, h: random.random()),
    "adds a layer": then_usual(lambda self, x, h: setattr(self, "spare", nn.ReLU())),
}


def opening_late(late):
    def forward(self, x):
        self.calls += 1
        self.steps += 1
        self.features = h = self.layer(x)
        return late(self, x, h) if self.calls > 3 else h.tanh()

    net = model_with(forward, calls=0, log=[])
    if late is LATE["edits a tensor in a list"]:
        net.tallies = [torch.zeros(()).cuda()]
    net.register_buffer("steps", torch.zeros(()).cuda())
    return net


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.devices(3))])
@pytest.mark.parametrize("name", LATE)
@pytest.mark.slow
def test_a_branch_that_opens_late_gives_one_devices_result(name, count, devices):
    outcome = train_like_one_device(devices, lambda: opening_late(LATE[name]), sizes=[18] * 6)
    assert outcome.on_replicas == 2 and "taken back" in outcome.report, outcome.report


def test_the_same_operator_on_another_tensor_is_another_step(devices):
    def forward(self, x):
        h, table = self.layer(x), self.layer.weight.t()
        return h - (h if self.centres else table).mean(0)

    outcome = train_like_one_device(
        devices,
        lambda: model_with(forward, centres=False),
        sizes=[6] * 5,  # a shard is as long as the table
        before_call=lambda net, number: setattr(net, "centres", number > 2),
    )
    assert outcome.on_replicas == 2


def test_a_setting_of_the_calling_thread_is_followed(by_default):
    setting, x = threading.local(), rows()
    net = model_with(lambda self, x: self.layer(x) * getattr(setting, "scale", 1))
    model = nn.DataParallel(net, by_default)
    model(x), model(x)
    setting.scale = 3
    assert_equal(model(x), net(x))
    assert calls_on_replicas(model) == 1


@pytest.mark.devices(3)
def test_side_effects_outside_the_model_run_twice_and_the_kind_stays_exact(by_default):
    sizes = []
    net = model_with(lambda self, x: sizes.append(len(x)) or self.layer(x.flip(0) if self.flips else x), flips=False)
    model = nn.DataParallel(net, by_default)
    for net.flips in (False, False, True, False):
        model(rows(12))
    assert sizes == [12, *[4] * 3, *[4] * 3, 12, 12]


def test_rows_that_begin_to_leave_the_model_are_whole_from_then_on(by_default):
    kept = []

    def forward(self, x):
        h = self.layer(x)
        kept.extend([h] * self.collects)
        return h.tanh()

    net = model_with(forward, collects=False)
    for net.collects in (False, False, True, True):
        nn.DataParallel(net, by_default)(rows())
    assert [len(h) for h in kept[-2:]] == [ROWS, ROWS]


def test_a_bad_input_gets_one_devices_error_and_changes_no_choice(by_default):
    model = nn.DataParallel(model_with(lambda self, x: self.layer(x)), by_default)
    model(rows())
    with pytest.raises(RuntimeError, match=f"{ROWS}x{WIDTH}"):
        model(rows(ROWS, WIDTH))
    model(rows())
    assert calls_on_replicas(model) == 1


def test_a_model_that_refuses_replication_goes_on_with_exact_calls(devices):
    class Unique(nn.Linear):
        def _replicate_for_data_parallel(self):
            raise NotImplementedError

    assert train_like_one_device(devices, lambda: Unique(3, 4).cuda()).on_replicas == 0


@pytest.mark.parametrize("name", ["mixes the rows", "appends a number"])
def test_neither_way_nor_taking_back_keeps_the_model_or_a_batch_alive(name, by_default):
    net, x = opening_late(LATE[name]), rows()
    gc.collect()
    gc.disable()
    try:
        for _ in range(5):
            nn.DataParallel(net, by_default)(x).sum().backward()
        assert dp_patch.explain(net).cache_hits == 1
        references = weakref.ref(net), weakref.ref(net.layer.weight), weakref.ref(x)
        del net, x
        assert [reference() is None for reference in references] == [True] * 3
    finally:
        gc.enable()


def test_a_weight_that_has_another_shape_since_the_judged_call_gives_one_devices_result(by_default):
    net, x = nn.Linear(4, 3, bias=False).cuda(), torch.randn(12, 4).cuda()
    model = nn.DataParallel(net, by_default)
    for outputs in (3, 3, 3, 5, 5):
        net.weight.data = torch.randn(outputs, 4).cuda()
        torch.testing.assert_close(model(x), net(x))


_CACHE = threading.local()


@pytest.mark.parametrize("from_call", [0, 2])
def test_a_tensor_that_is_cached_for_each_thread_is_never_stale(from_call, devices):
    def script(wrap):
        cache, outputs = _CACHE, []

        def forward(self, x):
            weight = cache.weight if hasattr(cache, "weight") else self.layer.weight * 2
            if len(outputs) >= from_call:
                cache.weight = weight
            return x @ weight.T

        net = model_with(forward)
        model = wrap(net)
        for _ in range(6):
            vars(cache).clear()
            with torch.no_grad():
                outputs.append(model(rows()))
                net.layer.weight.add_(1)
        return outputs

    assert_like_one_device(script, devices, mode="auto")
