"""Every guess is announced once, with a line to paste, and a failure gets a note on its usual causes."""

import copy
import re

import pytest
import torch
from helpers import FEATURES, ROWS, WIDTH, assert_equal, assert_like_one_device, model_with, recorded_warnings, rows
from scripts import each, on_devices, put, train, warns_once
from torch import nn

import dp_patch


def buffered(net):
    net.register_buffer("value", None)


# What each forward does with `value`, and how the model is prepared.
GUESSES = {
    "mean of scalars": (lambda self, out: put(self, "value", out.mean()), None),
    "device 0's number": (lambda self, out: put(self, "value", out.sum().item()), None),
    "device 0's tensor": (lambda self, out: put(self, "value", out[0, :2]), None),
    "equal shards": (lambda self, out: put(self, "value", torch.ones_like(out)), None),
    "two axes": (lambda self, out: put(self, "value", (out @ out.t())[None]), None),
    "buffer with a batch axis": (lambda self, out: put(self, "value", out.detach()), buffered),
    "overwritten dict": (lambda self, out: self.value.update(conv=out), lambda net: put(net, "value", {})),
    "translated copy": (lambda self, out: self.value.append(1), lambda net: put(net, "value", [net.layer])),
    "moved tensor": (lambda self, out: self.value.add_(1), lambda net: put(net, "value", rows(1))),
}


def guessing(case):
    """A function that makes instances of one new class, each at the path `encoder.1`."""
    write, prepare = case
    kind = type(model_with(lambda self, x: (write(self, self.layer(x)), x)[1]))

    def build():
        net = kind()
        net.layer = nn.Linear(FEATURES, WIDTH).cuda()
        if prepare:
            prepare(net)
        root = nn.Sequential()
        root.encoder = nn.Sequential(nn.Identity(), net)
        return root

    return kind, build


def call_and_read(root, devices):
    for _ in range(2):
        nn.DataParallel(root, devices)(rows())
        assert root.encoder[1].value is not None


@each("case", GUESSES)
def test_guess_warns_once_per_class_and_attribute_at_the_user_s_line(patched, case):
    _, build = guessing(case)
    with pytest.warns(UserWarning) as caught:
        for _ in range(2):
            call_and_read(build(), patched)
    (warning,) = caught
    assert warning.category is dp_patch.DataParallelWarning and warning.filename == __file__
    assert "encoder.1.value" in str(warning.message)


@each("case", GUESSES)
def test_line_in_the_warning_can_be_pasted_and_silences_it(patched, case):
    with recorded_warnings() as messages:
        call_and_read(guessing(case)[1](), patched)
    kind, build = guessing(case)
    exec(re.search(r"dp_patch\.declare\(.*\)", messages[0]).group(), {"dp_patch": dp_patch, kind.__name__: kind})
    root = build()
    for _ in range(2):
        nn.DataParallel(root, patched)(rows())
        getattr(root.encoder[1], "value", None)


def test_each_attribute_gets_its_own_warning(patched):
    net = model_with(lambda self, x: vars(self).update(one=x.mean(), two=x.sum()) or x)
    with recorded_warnings() as messages:
        train(nn.DataParallel(nn.Sequential(net, nn.Linear(FEATURES, 1).cuda()), patched), net)
    assert [message.split()[0] for message in messages] == ["`0.one`", "`0.two`"]


@each("case", GUESSES)
def test_warning_turned_into_an_error_refuses_every_time_and_leaves_a_usable_model(patched, case):
    build, x = guessing(case)[1], rows()
    for root in (build(), build()):
        with pytest.raises(dp_patch.DataParallelWarning):
            call_and_read(root, patched)
    with recorded_warnings():
        assert_equal(nn.DataParallel(root, patched)(x), x)


class Totals(nn.Linear):
    rows = total = 0

    def forward(self, x):
        out = super().forward(x)
        self.rows += len(x)
        self.total += out.sum().item()
        self.loss, self.penalty, self.centre = out.square().sum(), out.square().mean(), out.mean(0)
        return out


@on_devices(3)
def test_a_line_gives_one_devices_value_where_its_condition_holds(devices):
    def script(wrap, lines=()):
        net = type("Net", (Totals,), {})(FEATURES, WIDTH).cuda()
        for line in lines:
            exec(line, {"dp_patch": dp_patch, "Net": type(net)})
        with recorded_warnings() as warned:
            train(wrap(net), net)
        messages.extend(warned)
        return net.rows, torch.tensor(net.total), net.penalty

    messages = []
    dp_patch.enabled(mode="replicas")(script)(nn.DataParallel)
    assert len(messages) == 5 and all('mode="exact"' in message for message in messages)
    lines = ['dp_patch.declare(Net, rows="sum")', 'dp_patch.declare(Net, total="sum")']
    lines.append('dp_patch.declare(Net, penalty="mean")')
    assert all(any(message.endswith(line) for message in messages) for line in lines)
    assert_like_one_device(lambda wrap: script(wrap, lines), devices)


def test_values_that_differ_only_later_warn_then(patched):
    net = model_with(lambda self, x, gain: put(self, "centre", x.mean(0).abs() * gain)[None])
    for _ in range(5):
        nn.DataParallel(net, patched)(rows(), 0)
    with warns_once("centre"):
        nn.DataParallel(net, patched)(rows(), 1)


@each(
    "write",
    {
        "by name": lambda kept, out: kept.update(conv=out),
        "by layer number": lambda kept, out: kept.update({0: out, 1: out}),
        "on the host": lambda kept, out: kept.update(conv=out.detach().cpu()),
        "in a tuple": lambda kept, out: kept.update(conv=(out, None)),
        "in a list": lambda kept, out: kept.update(conv=[out]),
        "nested": lambda kept, out: kept.setdefault("encoder", {}).update(conv=out),
        "losses": lambda kept, out: kept.update(kl=out.mean()),
    },
)
@pytest.mark.parametrize("first", [1, ROWS])
def test_dict_in_which_replicas_overwrite_each_other_warns_and_names_local(patched, write, first):
    net = model_with(lambda self, x: write(self.kept, self.layer(x)) or self.layer(x), kept={})
    with warns_once("kept", '"local"'):
        train(nn.DataParallel(net, patched), net, sizes=(first, ROWS, ROWS))


def test_dict_that_is_assigned_afresh_before_each_call_warns_too(patched):
    net = model_with(lambda self, x: self.kept.update(conv=x) or x)
    with warns_once("kept", '"local"'):
        for _ in range(3):
            net.kept = {}
            nn.DataParallel(net, patched)(rows())


@each(
    "write",
    {
        "by device": lambda kept, out: kept.update({out.device: out}),
        "by index": lambda kept, out: kept.update({out.get_device(): out}),
        "by device name": lambda kept, out: kept.update({str(out.device): out}),
        "by layer and device": lambda kept, out: kept.update({("conv", out.device.index): out}),
        "by a name with the device": lambda kept, out: kept.update({f"conv_{out.device}": out}),
        "nested by device": lambda kept, out: kept.setdefault(out.device.index, {}).update(conv=out),
        "appended": lambda kept, out: kept.setdefault("outputs", []).append(out),
        "settings": lambda kept, out: kept.update(width=out.shape[1]),
        "host cache": lambda kept, out: kept.update(table=torch.arange(WIDTH)),
    },
)
@pytest.mark.distinct_devices
def test_dict_that_is_used_safely_does_not_warn(patched, write):
    net = model_with(lambda self, x: write(self.kept, self.layer(x)) or self.layer(x), kept={})
    train(nn.DataParallel(net, patched), net)
    assert net.kept


def notes_of(call, kind=RuntimeError):
    with pytest.raises(kind) as caught:
        call()
    assert caught.type is kind
    return "\n".join(getattr(caught.value, "__notes__", ()))


@on_devices(2, 3)
@each("kind", {"GRU": nn.GRU, "LSTM": nn.LSTM})
def test_failure_on_an_undeclared_hidden_state_names_a_remedy_that_works(patched, kind):
    def forward(self, x):
        out, self.hidden = self.rnn(x, self.hidden)
        return out

    state, x = rows(1, ROWS, WIDTH), rows(ROWS, 2, FEATURES)
    net = model_with(forward, rnn=kind(FEATURES, WIDTH, batch_first=True))
    net.hidden = (state, state) if kind is nn.LSTM else state
    expected, model = copy.deepcopy(net)(x), nn.DataParallel(nn.Sequential(net), patched)
    assert "Split(dim)" in notes_of(lambda: model(x))
    dp_patch.declare(net, hidden=dp_patch.Split(1))
    assert_equal(model(x), expected)


def cached_in_a_dict(self, x):
    return x + self.held.setdefault("mask", torch.ones(FEATURES, device=x.device))


FAILURES = {
    "dict of tensors": (lambda self, x: x + self.held["mask"], lambda: {"mask": rows(1)}, '"local"'),
    "list of tensors": (lambda self, x: x + self.held[0], lambda: [rows(1)], '"local"'),
    "dict filled by a replica": (cached_in_a_dict, dict, '"local"'),
    "list of unregistered layers": (lambda self, x: self.held[0](x), lambda: [nn.Linear(3, 3).cuda()], "ModuleList"),
    "full-batch tensor": (lambda self, x: x + self.held, rows, "Split(dim)"),
    "full-batch tensor in a cat": (lambda self, x: torch.cat([x, self.held], 1), rows, "Split(dim)"),
    "full-batch mask": (lambda self, x: x[self.held], lambda: rows()[:, 0] > 0, "Split(dim)"),
}


@each("case", FAILURES)
@pytest.mark.distinct_devices
def test_failure_names_the_remedies_and_keeps_its_type(devices, case):
    forward, build, remedy = case
    with pytest.raises((RuntimeError, IndexError)) as stock:
        nn.DataParallel(model_with(forward, held=build()), devices)(rows())
    with dp_patch.enabled(mode="replicas"), recorded_warnings():
        model = nn.DataParallel(model_with(forward, held=build()), devices)
        notes = notes_of(lambda: model(rows()), stock.type)
    assert remedy in notes and 'mode="exact"' in notes and ('"stock"' in notes) is ("Split" not in remedy)


def test_failure_after_a_change_of_batch_size_says_to_reset_the_state(patched):
    net = model_with(lambda self, x: put(self, "state", x + self.state), state=0)
    model = nn.DataParallel(net, patched)
    model(rows())
    assert "reset it" in notes_of(lambda: model(rows(14)))


def test_unrelated_failure_gets_no_note(patched):
    net = model_with(lambda self, x: int("many"))
    assert notes_of(lambda: nn.DataParallel(net, patched)(rows()), ValueError) == ""
