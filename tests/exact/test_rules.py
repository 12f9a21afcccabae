"""Rules are asked once for each kind of call. A fault in one shows in the tests, and costs users only time."""

import dataclasses
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from exact_kit import assert_exact, one_step, with_head
from helpers import WIDTH, rows
from torch import nn

import dp_patch
from dp_patch._common.cache import Cache
from dp_patch._sharded import dispatch, table


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="other releases have other operators")
def test_every_name_in_the_table_is_an_operator():
    assert table.UNKNOWN_NAMES == []


def test_a_misspelt_name_is_found(monkeypatch):
    monkeypatch.setattr(table, "UNKNOWN_NAMES", [])
    table.define("sofmax", "input", table.no_rule)
    assert table.UNKNOWN_NAMES == ["sofmax"]


@pytest.mark.parametrize("error", [KeyError, TypeError, ZeroDivisionError, AssertionError])
def test_a_rule_that_fails_gives_the_gathered_result_and_is_reported(error, devices, monkeypatch, rule_faults):
    def faulty(operation):
        raise error("planted")

    monkeypatch.setitem(table.RULES, torch.tanh, dataclasses.replace(table.RULES[torch.tanh], apply=faulty))
    with pytest.warns(dp_patch.DataParallelWarning, match=f"`tanh`.*{error.__name__}: '?planted"):
        assert_exact(one_step(lambda self, x: self.head(torch.tanh(self.layer(x)))), devices)
    assert "planted" in rule_faults.pop()


def test_the_users_own_mistake_gets_one_devices_error_and_is_no_fault_of_a_rule(exact):
    model = with_head(lambda self, x: self.layer(x) + x)
    errors = []
    for call in (model, nn.DataParallel(model, exact)):
        with pytest.raises(RuntimeError) as caught:
            call(rows())
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


@pytest.fixture
def asked(monkeypatch):
    """The shapes for which the rule of `torch.mul` is asked."""
    shapes, rule = [], table.RULES[torch.mul]

    def apply(operation):
        shapes.append(operation.get(0).shape)
        return rule.apply(operation)

    monkeypatch.setitem(table.RULES, torch.mul, dataclasses.replace(rule, apply=apply))
    return shapes


def test_a_plan_serves_every_layer_and_every_call_with_those_shapes(exact, asked):
    model = nn.DataParallel(with_head(lambda self, x: [torch.mul(self.layer(x), 2) for _ in range(3)]), exact)
    for count in (8, 8, 10, 8):
        model(rows(count))
    assert [shape[0] for shape in asked] == [8, 10]


def test_shapes_that_always_change_do_not_fill_the_memory(exact, asked, monkeypatch):
    monkeypatch.setattr(dispatch, "_decisions", Cache(20))
    model = nn.DataParallel(with_head(lambda self, x: [torch.mul(self.layer(x), 2) for _ in range(9)]), exact)
    for count in range(4, 44):
        model(rows(count))
    assert len(dispatch._decisions) <= 20 and len(asked) < 50


def test_numbers_that_compare_equal_do_not_share_a_plan(devices):
    def forward(self, x):
        h = self.layer(x)
        return [(h > 0) * number for number in (1, True, 1.0)], [1 / (h.abs() * zero) for zero in (0.0, -0.0)]

    assert_exact(lambda wrap: wrap(with_head(forward))(rows()), devices)


def test_a_plan_keeps_no_argument_alive(exact):
    def distance(a, b):
        return (a - b).norm(dim=1)

    def forward(self, x, distance):
        h = self.layer(x)
        return F.triplet_margin_with_distance_loss(h, h + 1, h * 2, distance_function=distance), h * x[:, :1]

    net, x = with_head(forward), rows()
    nn.DataParallel(net, exact)(x, distance)
    references = [weakref.ref(value) for value in (distance, x, net, net.layer.weight)]
    del distance, x, net
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def as_signal(h):
    return h[:, None, :].expand(-1, 2, -1)


PRODUCTS = {
    "tensordot": lambda h, w: torch.tensordot(as_signal(h), w.expand(2, -1, -1), ([1, 2], [0, 2])),
    "inner": torch.inner,
    "linalg.matmul": torch.linalg.matmul,
    "linalg.multi_dot": lambda h, w: torch.linalg.multi_dot([h, w[:, :1]]),
    "convolution": lambda h, w: torch.convolution(as_signal(h), w[:3, None, :2].mT, None, [1], [0], [1], False, [0], 1),
    "transposed convolution": lambda h, w: torch.convolution(
        as_signal(h), w[:2, None, :3], None, [2], [0], [1], True, [1], 1
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_splits_the_batch_and_is_counted(name, devices):
    def forward(self, x):
        return PRODUCTS[name](x[:, :1].expand(-1, WIDTH).contiguous(), self.head.weight)

    report = assert_exact(one_step(forward), devices, shared=False)
    assert not report.gathers
    assert report.shares == pytest.approx([1 / len(devices)] * len(devices), rel=0.15)


CACHE_WRITES = {
    "index_copy_": lambda cache, place, h: cache.index_copy_(1, place, h),
    "index_add_": lambda cache, place, h: cache.index_add_(1, place, h),
    "index_fill_": lambda cache, place, h: cache.index_fill_(1, place, 2.0),
    "index_put_": lambda cache, place, h: cache.transpose(0, 1).index_put_((place,), h.transpose(0, 1)),
    "scatter_": lambda cache, place, h: cache.scatter_(1, place.expand(h.shape), h),
    "an index": lambda cache, place, h: cache.__setitem__((slice(None), place), h),
    "a place for each row": lambda cache, place, h: cache.__setitem__((torch.arange(len(h)).cuda(), place), h[:, 0]),
}


@pytest.mark.parametrize("name", CACHE_WRITES)
def test_a_cache_is_written_where_it_lies(name, devices):
    def forward(self, x):
        h = self.layer(x)[:, None]
        cache = h.repeat(1, 3, 1)
        CACHE_WRITES[name](cache, torch.tensor([1]).cuda(), self.head(h))
        return cache

    assert not assert_exact(one_step(forward), devices).gathers
