"""`shares` divides the rows of exact calls, and bad values of it and of `devices` are refused."""

import pytest
import torch
import torch.nn.functional as F
from exact_kit import assert_exact, one_step, with_head
from helpers import assert_equal, recorded_warnings, rows
from torch import nn

import dp_patch

FORWARDS = {
    "layers": lambda self, x: self.head(self.layer(x)),
    "batch norm": lambda self, x: self.head(F.batch_norm(self.layer(x).tanh(), None, None, training=True)),
    "joined rows": lambda self, x: self.head(torch.cat([self.layer(x), self.layer(-x)])),
    "gathered rows": lambda self, x: self.head(self.layer(x)[torch.arange(len(x)) * 7 % len(x)]),
    "a rowwise function": lambda self, x: self.head(dp_patch.rowwise(self.layer.forward)(x)),
}


@pytest.mark.parametrize("shares", [(1, 3), (0.6, 0.4)])
@pytest.mark.parametrize("forward", FORWARDS.values(), ids=FORWARDS)
def test_the_work_follows_the_shares(devices, forward, shares):
    report = assert_exact(one_step(forward), devices, shared=False, shares=shares)
    assert report.shares == pytest.approx([share / sum(shares) for share in shares], abs=0.05)


def test_device_0_keeps_a_row_so_that_draws_move_on(devices):
    model = nn.DataParallel(with_head(lambda self, x: F.dropout(self.layer(x))), devices)
    with dp_patch.enabled(mode="exact", shares=(1, 1000)):
        first, second = (model(rows()) == 0 for _ in range(2))
    assert dp_patch.explain(model).shares == pytest.approx((0.05, 0.95)) and (first != second)[1:].any()


def test_a_list_of_another_length_is_refused_before_the_forward(devices):
    model = with_head(lambda self, x: pytest.fail("it ran"))
    with dp_patch.enabled(mode="exact", shares=(1, 2, 3)), pytest.raises(ValueError, match=r"3 numbers, but 2 devices"):
        nn.DataParallel(model, devices)(rows())


def test_replicas_ignore_it_and_say_so_once(devices):
    model, x = with_head(FORWARDS["layers"]), rows()
    with dp_patch.enabled(mode="replicas", shares=(1, 2, 3)), recorded_warnings() as messages:
        for ids in (devices, devices, devices[:1]):
            assert_equal(nn.DataParallel(model, ids)(x), model(x))
    assert len(messages) == 1 and "shares" in messages[0] and 'mode="exact"' in messages[0]


BAD = [
    *({"devices": value} for value in (2, True, "some", "", [], [-1], [0, 1.5], [True], {0, 1}, ["cpu"], "0,,1")),
    *({"shares": value} for value in (3, "x", [], [1, 0], [1, -1], [1, float("nan")], [1, float("inf")], [1, None])),
    {"devices": [0, 1], "shares": [1, 2, 3]},
]


@pytest.mark.parametrize("options", BAD, ids=str)
@pytest.mark.parametrize("switch", [dp_patch.enable, dp_patch.enabled])
def test_a_bad_value_is_refused_before_anything_is_patched(switch, options):
    forward = nn.DataParallel.forward
    with pytest.raises(ValueError, match=list(options)[-1]):
        switch(**options)
    assert not dp_patch.is_enabled() and nn.DataParallel.forward is forward


@pytest.mark.parametrize("variable", ["DP_PATCH_DEVICES", "DP_PATCH_SHARES"])
def test_a_bad_variable_is_named(monkeypatch, variable):
    monkeypatch.setenv(variable, "0;1")
    with pytest.raises(ValueError, match=variable):
        dp_patch.enable()


def test_both_come_from_variables(devices, monkeypatch):
    monkeypatch.setenv("DP_PATCH_DEVICES", ", ".join(map(str, devices)))
    monkeypatch.setenv("DP_PATCH_SHARES", "1,3")
    model = with_head(FORWARDS["layers"])
    with dp_patch.enabled():
        model(rows())
    assert dp_patch.explain(model).shares == pytest.approx((0.25, 0.75))
