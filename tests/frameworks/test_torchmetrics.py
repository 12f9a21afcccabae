"""Metrics that are used inside a forward count every shard."""

import copy
import pickle

import pytest
import torch
from helpers import assert_equal, assert_like_one_device, gradients, model_with, rows
from torch import nn

import dp_patch

tm = pytest.importorskip("torchmetrics")
pytestmark = pytest.mark.filterwarnings("error::dp_patch.DataParallelWarning")


class Totals(tm.Metric):
    full_state_update = True

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0), "sum")
        self.add_state("count", torch.tensor(0), "sum")

    def update(self, values, count):
        self.total += values.sum()
        self.count += count

    def compute(self):
        return self.total / self.count


def classes(*kinds):
    return [kind("multiclass", num_classes=9, average="macro") for kind in kinds]


def by_row(metric, y, labels):
    for row in y:
        metric.update(row)


def masked(metric, y, labels):
    if (chosen := labels == 3).any():
        metric.update(y[chosen])


CASES = {
    "tensor states": (lambda: classes(tm.F1Score)[0], lambda m, y, labels: m.update(y, labels)),
    "list states": (tm.CatMetric, lambda m, y, labels: m.update(y[:, 0])),
    "forward": (lambda: classes(tm.AUROC)[0], lambda m, y, labels: m(y, target=labels)),
    "running moments": (tm.PearsonCorrCoef, lambda m, y, labels: m(y[:, 0], y[:, 1])),
    "compute groups": (
        lambda: tm.MetricCollection(classes(tm.Precision, tm.Recall, tm.AUROC)),
        lambda m, y, labels: m.update(y, labels),
    ),
    "collection forward": (
        lambda: tm.MetricCollection(classes(tm.Precision, tm.Recall)),
        lambda m, y, labels: m(y, labels),
    ),
    "member of a collection": (
        lambda: tm.MetricCollection({"a": tm.SumMetric()}),
        lambda m, y, labels: m["a"].update(y),
    ),
    "composition": (lambda: tm.SumMetric() + 2 * tm.MaxMetric(), lambda m, y, labels: m(y)),
    "window": (lambda: tm.RunningMean(window=2), lambda m, y, labels: m(y.mean())),
    "wrapper": (
        lambda: tm.MultioutputWrapper(tm.MeanAbsoluteError(), 2),
        lambda m, y, labels: m(y[:, :2], y[:, 2:4]),
    ),
    "mean of a loss": (tm.MeanMetric, lambda m, y, labels: m(y.mean())),
    "weighted mean": (tm.MeanMetric, lambda m, y, labels: m.update(y.mean().item(), weight=len(y))),
    "sum of a sum": (tm.SumMetric, lambda m, y, labels: m(y.sum())),
    "largest": (tm.MaxMetric, lambda m, y, labels: m.update(y.max())),
    "a count beside the rows": (Totals, lambda m, y, labels: m(y, len(y))),
    "row by row": (tm.CatMetric, by_row),
    "on some devices only": (tm.CatMetric, masked),
    "reset in the forward": (tm.CatMetric, lambda m, y, labels: (m.update(-y[:, 0]), m.reset(), m.update(y[:, 0]))),
    "edited afterwards": (tm.SumMetric, lambda m, y, labels: (m.update(own := y[:, 0] * 1), own.zero_())),
}


def script_for(make_metric, use):
    def forward(self, x, labels):
        y = self.layer(x)
        use(self.metric, y.detach(), labels)
        return y

    def script(wrap):
        net = model_with(forward, metric=make_metric())
        model, values = wrap(net), []
        for counts in [(20, 7, 1), (5,)]:
            for count in counts:
                model(rows(count), ((torch.arange(count) + 3) % 9).cuda())
            values.append(net.metric.compute())
            net.metric.reset()
        return values

    return script


@pytest.mark.devices(3)
@pytest.mark.filterwarnings("ignore::UserWarning:torchmetrics")
@pytest.mark.parametrize("case", CASES)
def test_a_metric_counts_every_shard(devices, case):
    assert_like_one_device(script_for(*CASES[case]), devices)


@pytest.mark.distinct_devices
def test_stock_fails(devices):
    with pytest.raises(RuntimeError, match="device"):
        script_for(*CASES["tensor states"])(nn.DataParallel)


def test_forward_returns_the_shards_value_with_its_gradient(devices):
    def script(wrap):
        net = model_with(lambda self, x: self.error(self.layer(x), x.repeat(1, 3)).reshape(1))
        net.error = tm.MeanSquaredError().cuda()
        (loss := wrap(net)(rows()).mean()).backward()
        return loss, gradients(net), net.error.compute()

    assert_like_one_device(script, devices)


def test_compute_on_a_replica_covers_earlier_batches_and_its_own_shard(patched):
    def forward(self, x):
        before = self.total.compute()
        self.total.update(x)
        return torch.stack([before, self.total.compute()])[None]

    net = model_with(forward, total=type("Total", (tm.SumMetric,), {})())
    net.total.update(torch.tensor(100.0).cuda())
    seen = nn.DataParallel(net, patched)(torch.ones(5, 1).cuda())
    assert seen.tolist() == [[100, 103], [100, 102]]
    assert net.total.compute() == 105


@pytest.mark.distinct_devices
def test_a_failed_forward_counts_nothing(patched):
    def forward(self, x):
        self.total.update(x)
        if x.device.index:
            raise KeyError("late")

    net = model_with(forward, total=tm.SumMetric())
    with pytest.raises(KeyError):
        nn.DataParallel(net, patched)(rows())
    assert not net.total.update_called


def test_a_metric_from_before_enable_counts_and_stays_copyable(devices):
    net = model_with(lambda self, x: self.total.update(x), total=tm.SumMetric())
    with dp_patch.enabled(mode="replicas"):
        nn.DataParallel(net, devices)(torch.ones(6).cuda())
        assert b"dp_patch" not in pickle.dumps(net.total)
        assert_equal(copy.deepcopy(net.total).compute().item(), 6)


def test_a_metric_with_list_states_may_be_left_on_the_host(devices):
    def script(wrap):
        net = model_with(lambda self, x: self.rank.update(x[:, 0], x[:, 1]))
        net.rank = tm.SpearmanCorrCoef()
        wrap(net)(rows())
        return net.rank.compute()

    assert_like_one_device(script, devices)


def test_states_are_not_sent_to_the_devices(simulation):
    net = model_with(lambda self, x: self.values(x), values=tm.CatMetric())
    net.values.update(torch.ones(100_000).cuda())
    with dp_patch.enabled(mode="replicas"):
        nn.DataParallel(net)(rows(8, 1)[:, 0])
    assert simulation.bytes_moved < 1000
    assert len(net.values.compute()) == 100_008
