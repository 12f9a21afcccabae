"""What replicas would not repeat stays exact, from the first call on."""

import collections
import itertools
import operator
import random
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from default_kit import assert_shared_out, calls_on_replicas, train_like_one_device
from exact_kit import is_spread
from helpers import FEATURES, ROWS, WIDTH, assert_equal, assert_like_one_device, model_with, recorded_warnings, rows
from torch import nn
from torch.utils.checkpoint import checkpoint

import dp_patch

pytestmark = pytest.mark.filterwarnings("ignore::dp_patch.DataParallelWarning")


class NormalizesItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm()


def marks_the_first_row(self, x):
    mask = torch.zeros(len(x), 1, device=x.device)
    mask[0] = 1
    return self.layer(x) * mask


def edits_its_argument(self, x):
    x[:, 0] = 0
    return self.layer(x)


def scales_its_gradient(self, x):
    h = self.layer(x)
    h.register_hook(lambda gradient: gradient / gradient.norm())
    return h.tanh()


def without_gradient_if_large(self, x):
    with torch.set_grad_enabled(len(x) <= ROWS // 2):
        h = self.layer(x)
    return h + self.layer.bias


def carries_state(self, x):
    if not hasattr(self, "hidden") or len(self.hidden) != len(x):
        self.hidden = x.new_zeros(len(x), WIDTH)
    self.hidden = self.layer(x) + self.hidden.detach()
    return self.hidden.tanh()


# What stock would compute otherwise. The user hears of it.
DIFFERENT = {
    "an argument's maximum": lambda self, x: self.layer(x / x.max()),
    "a softmax across the batch": lambda self, x: self.layer(x).softmax(0),
    "similarities": lambda self, x: self.layer(x) @ self.layer(x).T,
    "a shift": lambda self, x: self.layer(x.roll(1, 0)),
    "pairs of rows": lambda self, x: self.layer(x).view(-1, 2, WIDTH).mean(1).repeat_interleave(2, 0),
    "two batches joined": lambda self, x: self.layer(torch.cat([x, -x])),
    "rows chosen by value": lambda self, x: self.layer(x)[x[:, 0] > -100],
    "a row's place": lambda self, x: self.layer(x) + torch.arange(len(x), device=x.device)[:, None],
    "a row's place, in a blank": marks_the_first_row,
    "the number of rows": lambda self, x: self.layer(x) / len(x),
    "the number of rows, in a tensor": lambda self, x: self.layer(x) / torch.full((), len(x)).to(x),
    "a value read on the host": lambda self, x: self.layer(x) / x.abs().max().item(),
    "a loss": lambda self, x: self.layer(x).square().mean(),
    "a penalty beside the rows": lambda self, x: (self.layer(x), self.layer.weight.norm()),
    "rows on another axis": lambda self, x: self.layer(x).t(),
}
# What stock would compute alike, or no one can tell.
DOUBTFUL = {
    "a count of ones": lambda self, x: self.layer(x) / torch.ones(len(x), device=x.device).sum(),
    "a slice of the weights": lambda self, x: self.layer(x) + self.layer.bias.repeat(3)[: len(x)].sum(),
    "a tensor made past torch's operators": lambda self, x: self.layer(x) / torch.from_numpy(np.ones(1) * len(x)).to(x),
    "a path for large batches": lambda self, x: self.layer(x).tanh() if len(x) > ROWS // 2 else self.layer(x),
    "a weight for large batches": lambda self, x: (
        self.layer(x) + (self.layer.weight[:, 0], self.layer.bias)[len(x) > 10]
    ),
    "no gradient for large batches": without_gradient_if_large,
    "state that is reset when the size changes": carries_state,
    "an output twice": lambda self, x: (self.layer(x),) * 2,
    "each row's own entry": lambda self, x: self.layer(x)[torch.arange(len(x), device=x.device), 0],
    "a number in the output": lambda self, x: (self.layer(x), len(x)),
    "a check of the values": lambda self, x: self.layer(x) if x.isfinite().all() else None,
    "a Function's backward": lambda self, x: NormalizesItsGradient.apply(self.layer(x)),
    "a hook on a tensor": scales_its_gradient,
    "a checkpoint": lambda self, x: checkpoint(self.layer, x, use_reentrant=False),
    "an edit of an argument": edits_its_argument,
    "an argument as an output": lambda self, x: (self.layer(x), x),
    "an output from another": lambda self, x: (h := self.layer(x), h.tanh()),
    "a draw in Python": lambda self, x: self.layer(x) * (random.random() < 2),
    "a draw in NumPy": lambda self, x: self.layer(x) * bool(np.random.rand() < 2),
    "a draw on the host": lambda self, x: self.layer(x) * torch.rand(()),
    "a gradient that it reads": lambda self, x: self.layer(x) * (1 if self.layer.bias.grad is None else 2),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_a_call_that_differs_from_stock_is_one_devices_and_says_so_once(name, devices):
    outcome = train_like_one_device(devices, lambda: model_with(DIFFERENT[name]))
    assert outcome.on_replicas == 0
    assert len(outcome.said) == 1 and 'mode="replicas"' in outcome.said[0], outcome.said


@pytest.mark.parametrize("name", DOUBTFUL)
def test_in_doubt_a_call_stays_exact(name, devices):
    assert train_like_one_device(devices, lambda: model_with(DOUBTFUL[name])).on_replicas == 0


@pytest.mark.parametrize(
    "name", ["a check of the values", "a hook on a tensor", "an output from another", "each row's own entry"]
)
def test_doubt_alone_says_nothing(name, devices):
    assert not train_like_one_device(devices, lambda: model_with(DOUBTFUL[name])).said


def writing(write):
    def forward(self, x):
        h = self.layer(x)
        write(self, h)
        return h.tanh()

    return forward


WRITES = {
    "a count of rows": (lambda self, h: setattr(self, "seen", self.seen + len(h)), lambda: {"seen": 0}),
    "the last shape": (lambda self, h: setattr(self, "shape", tuple(h.shape)), dict),
    "a count of full batches": (
        lambda self, h: setattr(self, "full", self.full + (len(h) == ROWS)),
        lambda: {"full": 0},
    ),
    "a sum of the rows": (lambda self, h: self.total.add_(h.detach().sum()), lambda: {"total": torch.zeros(()).cuda()}),
    "a count on the host": (lambda self, h: self.total.add_(1), lambda: {"total": torch.zeros(())}),
    "a list": (lambda self, h: self.log.append(1), lambda: {"log": []}),
    "a list in a dict": (lambda self, h: self.log["a"].append(1), lambda: {"log": {"a": []}}),
    "a tensor in a list": (lambda self, h: self.log[0].add_(1), lambda: {"log": [torch.zeros(()).cuda()]}),
    "rows that it reads again": (
        lambda self, h: setattr(self, "memory", self.memory + h.detach()),
        lambda: {"memory": torch.zeros(WIDTH).cuda()},
    ),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_that_replicas_would_make_otherwise_stays_exact(name, devices):
    write, attributes = WRITES[name]
    assert train_like_one_device(devices, lambda: model_with(writing(write), **attributes())).on_replicas == 0


HOLDERS = {
    "an object": (lambda: types.SimpleNamespace(n=0), lambda it: setattr(it, "n", it.n + 1), lambda it: it.n),
    "a deque": (collections.deque, lambda it: it.append(1), len),
    "an array": (lambda: np.zeros(1), lambda it: it.__iadd__(1), lambda it: it[0]),
    "an iterator": (itertools.count, next, next),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_an_object_that_the_forward_edits_sees_each_call_once(name, devices):
    make, edit, count = HOLDERS[name]
    outcome = train_like_one_device(devices, lambda: model_with(writing(lambda self, h: edit(self.it)), it=make()))
    assert count(outcome.net.it) == 5


@pytest.mark.parametrize(("start", "step"), [(0, 1), ([], [1])])
def test_an_attribute_of_the_class_sees_each_call_once(start, step, by_default):
    net = model_with(writing(lambda self, h: setattr(type(self), "total", operator.iadd(self.total, step))))
    type(net).total = start
    for _ in range(4):
        nn.DataParallel(net, by_default)(rows())
    assert net.total == step * 4


WARM_UP_STEPS = 0


def test_a_global_counter_or_generator_advances_once_in_each_call(by_default):
    def warms_up(self, x):
        global WARM_UP_STEPS
        WARM_UP_STEPS += 1
        return self.layer(x)

    generator, twin, before = np.random.default_rng(0), np.random.default_rng(0), WARM_UP_STEPS
    for net in model_with(warms_up), model_with(lambda self, x: self.layer(x) if generator.random() < 2 else None):
        for _ in range(3):
            nn.DataParallel(net, by_default)(rows())
    assert before + 3 == WARM_UP_STEPS and generator.random() == twin.random(4)[-1]


def test_a_setting_that_only_the_calling_thread_has_keeps_a_call_exact(by_default):
    setting, x = threading.local(), rows()
    setting.scale = 3
    net = model_with(lambda self, x: self.layer(x) * getattr(setting, "scale", 1))
    for _ in range(3):
        assert_equal(nn.DataParallel(net, by_default)(x), net(x))


def test_a_stored_gate_gets_the_whole_batchs_gradient(by_default):
    def forward(self, x):
        self.gate = self.layer.bias.sigmoid()
        return self.layer(x) * self.gate

    net, x = model_with(forward), rows()
    expected = torch.autograd.grad(net(x).sum(), net.gate)
    for _ in range(3):
        assert_equal(torch.autograd.grad(nn.DataParallel(net, by_default)(x).sum(), net.gate), expected)


def test_one_tensor_twice_or_one_with_attributes_makes_another_kind(by_default):
    net = model_with(lambda self, a, b: self.layer(a) * (2 if a is b else getattr(b, "scale", 1)))
    model, x, tagged = nn.DataParallel(net, by_default), rows(), rows()
    tagged.scale = 3
    for other in (rows(), rows(), x, x, tagged, tagged):
        assert_equal(model(x, other), net(x, other))
    assert calls_on_replicas(model) == 1


@pytest.mark.parametrize("what", ["a hidden layer", "the output", "the argument", "the output's dict", "on the host"])
def test_rows_that_leave_the_model_are_the_whole_batchs(what, by_default):
    kept = []

    def forward(self, x):
        h = self.layer(x)
        output = {"out": h.tanh()}
        choices = {"a hidden layer": h, "the output": output["out"], "the argument": x, "the output's dict": output}
        kept.append(choices[what] if what in choices else h.detach().cpu())
        return output

    model = nn.DataParallel(model_with(forward), by_default)
    for _ in range(3):
        model(rows())
    assert [len(item["out"] if isinstance(item, dict) else item) for item in kept] == [ROWS] * 3


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.layer(x) / len(x),
        lambda self, x: self.layer(x) * (2 if len(x) > 10 else 1),
        lambda self, x: self.layer(x[:10]),
    ],
)
def test_a_larger_batch_is_not_taken_on_trust(forward, devices):
    """A shard of the later batches is as long as the first."""
    train_like_one_device(devices, lambda: model_with(forward), sizes=(8, 16, 16))
    train_like_one_device(devices, lambda: model_with(forward), sizes=(8, 8, 8, 16, 16))


@pytest.mark.devices(3)
def test_a_shorter_last_shard_is_watched_too(devices):
    forward = lambda self, x: self.layer(x) * (2 if len(x) > 3 else 1)  # noqa: E731
    assert train_like_one_device(devices, lambda: model_with(forward), sizes=(12, 12, 11)).on_replicas == 1


@pytest.mark.distinct_devices
def test_a_forward_that_depends_on_its_device_stays_exact(devices):
    forward = lambda self, x: self.layer(x) * (1 + x.device.index)  # noqa: E731
    assert train_like_one_device(devices, lambda: model_with(forward)).on_replicas == 0


def test_batch_norm_sees_the_whole_batch_and_is_shared_out(by_default):
    make = lambda: nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 2)).cuda()  # noqa: E731
    outcome = train_like_one_device(by_default, make)
    assert outcome.on_replicas == 0 and "batch_norm" in outcome.said[0] and "batch_norm" in outcome.report
    assert_shared_out(by_default, nn.DataParallel(outcome.net, by_default), rows())


def test_dropout_stays_exact_and_silent_unless_the_rows_meet_after_it(by_default):
    for last, notices in (nn.Identity(), 0), (nn.Softmax(0), 1):
        net = model_with(lambda self, x: self.last(F.dropout(self.layer(x))), last=last)
        with recorded_warnings() as said:
            for _ in range(3):
                nn.DataParallel(net, by_default)(rows())
        assert calls_on_replicas(net) == 0 and len(said) == notices


@pytest.mark.parametrize("mode", ["exact", "replicas"])
def test_choosing_a_mode_silences_the_notice(mode, devices):
    with dp_patch.enabled(mode=mode), recorded_warnings() as said:
        nn.DataParallel(model_with(DIFFERENT["a shift"]), devices)(rows())
    assert not said


def test_shares_keep_the_calls_exact(devices):
    with dp_patch.enabled(shares=(1, 3)), recorded_warnings() as said:
        model = nn.DataParallel(model_with(lambda self, x: self.layer(x)), devices)
        for _ in range(3):
            model(rows())
        assert dp_patch.explain(model).shares == (0.25, 0.75) and not calls_on_replicas(model) and not said


def test_outputs_are_plain_unless_another_comes_from_them(by_default):
    net = model_with(lambda self, x: (h := self.layer(x), h.softmax(0), self.layer(-x)))
    x = rows()
    outputs = nn.DataParallel(net, by_default)(x)
    assert list(map(is_spread, outputs)) == [True, False, False]
    got, expected = (torch.autograd.grad(own[1][0].sum(), own[0]) for own in (outputs, net(x)))
    assert_equal(got, expected)


def test_a_list_that_is_given_and_returned_is_still_the_callers(by_default):
    def forward(self, x, past):
        past.append(self.layer(x))
        return past

    past = []
    assert nn.DataParallel(model_with(forward), by_default)(rows(), past) is past and type(past[0]) is torch.Tensor


def test_padded_places_of_an_encoder_are_one_devices(by_default):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).cuda().eval()
    x, padding = rows(ROWS, 5, 4), (torch.arange(5) > 2).repeat(ROWS, 1).cuda()
    with torch.no_grad():
        for _ in range(3):
            got = nn.DataParallel(encoder, by_default)(x, src_key_padding_mask=padding)
            assert_equal(got, encoder(x, src_key_padding_mask=padding))


def test_lazy_layers_are_initialized_by_the_first_call(devices):
    def script(wrap):
        net = nn.Sequential(nn.LazyLinear(WIDTH), nn.LazyBatchNorm1d()).cuda()
        model = wrap(net)
        return [model(rows()) for _ in range(3)], dict(net.state_dict())

    assert_like_one_device(script, devices, mode="auto")
