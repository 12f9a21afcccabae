"""`explain` shows each attribute that was written or translated, cache hits, and bytes."""

import pytest
import torch
from helpers import FEATURES, WIDTH, model_with, rows
from scripts import each, put, train
from torch import nn

import dp_patch

WEIGHT_BYTES = (FEATURES + 1) * WIDTH * 4


def busy():
    def forward(self, x):
        self.calls, self.rows, self.dropped = self.calls + 1, self.rows + len(x), 1
        self.layer.features = self.step(x - self.center)
        self.scale = self.scale * 2
        self.sizes.append(len(x))
        return self.layer.features

    net = model_with(forward, calls=0, rows=0, center=rows(1), sizes=[], untouched=5)
    net.step = net.layer.forward
    net.register_buffer("scale", torch.ones(1).cuda())
    dp_patch.declare(net, rows="sum", dropped="stock")
    return net


@each("target", {"wrapper": lambda model: model, "source": lambda model: model.module})
def test_report_has_a_row_with_rule_and_reason_for_each_attribute(patched, target):
    model = nn.DataParallel(busy(), patched)
    train(model, model.module)
    report = dp_patch.explain(target(model))
    found = {(row.module, row.attribute): row for row in report.rows}
    assert found.keys() >= {("layer", "features"), *(("", name) for name in ("calls", "scale", "step", "center"))}
    assert ("", "untouched") not in found and ("", "training") not in found
    assert (found["", "rows"].rule, found["", "dropped"].rule) == ("sum", "stock")
    assert "batch axis 0" in found["layer", "features"].reason
    lines = str(report).splitlines()
    for row in report.rows:
        assert row.reason and any(row.attribute in line and row.rule in line and row.reason in line for line in lines)


def test_report_counts_calls_and_cache_hits_across_wrappers(patched):
    net = busy()
    for _ in range(4):
        nn.DataParallel(net, patched)(rows())
    report = dp_patch.explain(net)
    assert (report.calls, report.cache_hits) == (4, 3) and "3 cache hits" in str(report)


@pytest.mark.parametrize(("broadcast", "sends"), [("always", 3), ("changed", 1)])
def test_report_counts_the_bytes_sent_and_skipped(simulation, broadcast, sends):
    model = nn.DataParallel(model_with(lambda self, x: None))
    with dp_patch.enabled(mode="replicas", broadcast=broadcast):
        for _ in range(3):
            model(None)
        report = dp_patch.explain(model)
    assert (report.bytes_sent, report.bytes_skipped) == (sends * 3 * WEIGHT_BYTES, (3 - sends) * 3 * WEIGHT_BYTES)
    assert report.bytes_sent <= simulation.bytes_moved < report.bytes_sent + 3 * WEIGHT_BYTES


def test_report_covers_wrappers_inside_a_larger_model(patched):
    system = nn.ModuleDict({name: nn.DataParallel(busy(), patched) for name in ("generator", "critic")})
    for model in system.values():
        model(rows())
    modules = {row.module for row in dp_patch.explain(system).rows if row.attribute == "features"}
    assert modules == {"generator.module.layer", "critic.module.layer"}


def test_report_of_a_deep_model_is_compact(patched):
    kind = type("Block", (nn.Module,), {"forward": lambda self, x: put(self, "seen", x)})
    model = nn.DataParallel(nn.Sequential(*(kind() for _ in range(50))), patched)
    model(rows())
    report = dp_patch.explain(model)
    assert len(report.rows) == 50 and len(str(report).splitlines()) < 10


def test_report_survives_release_and_disable(patched):
    model = nn.DataParallel(busy(), patched)
    model(rows())
    before = str(dp_patch.explain(model))
    dp_patch.release(model)
    dp_patch.disable()
    assert str(dp_patch.explain(model)) == before


def test_report_says_so_if_the_patch_never_ran(devices):
    model = nn.DataParallel(nn.Linear(FEATURES, WIDTH).cuda(), devices)
    model(rows())
    report = dp_patch.explain(model)
    assert not report.rows and "enable" in str(report)
