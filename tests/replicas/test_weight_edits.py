"""A forward that edits a weight: device 0's edit is kept, with a warning if another device's differs."""

import pytest
import torch
from helpers import ROWS, WIDTH, assert_like_one_device, model_with, rows
from scripts import each, every_style, main_styles, on_devices, train, warns_once
from torch import nn

import dp_patch
from dp_patch._replicas.write_back import lost_writes

modes = pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
EDITS = {
    "in place": lambda weight, value: torch.no_grad()(lambda: weight.clamp_(max=value))(),
    "detached": lambda weight, value: weight.detach().clamp_(max=value),
    "through data": lambda weight, value: weight.data.clamp_(max=value),
    "through a view of data": lambda weight, value: weight.data[1:].clamp_(max=value),
    "data assigned": lambda weight, value: setattr(weight, "data", weight.data.clamp(max=value)),
}


def editing(edit):
    """A model that calls `edit(weight, x)` before it uses that weight."""

    def forward(self, x):
        edit(self.layer.weight, x)
        return self.layer(x)

    return model_with(forward)


def numbered_rows():
    return torch.arange(ROWS).cuda()[:, None].expand(-1, 3) / 100


@pytest.fixture
def comparisons(monkeypatch):
    """Gets an entry each time that a weight's copies are compared, which waits for the devices."""
    entries, same_bits = [], lost_writes.same_bits
    monkeypatch.setattr(lost_writes, "same_bits", lambda copies: entries.append(len(copies)) or same_bits(copies))
    return entries


@every_style
def test_embedding_with_max_norm_warns_once(patched, style):
    net = model_with(lambda self, ids: self.table(ids), table=nn.Embedding(ROWS, WIDTH, max_norm=0.1))
    model = style(net, patched)
    with warns_once("`table.weight`", 'mode="exact"'):
        for _ in range(3):
            model(torch.arange(ROWS).cuda())
    assert net.table.weight.norm(dim=1).max() > 0.11


def test_exact_mode_is_the_remedy(devices):
    def script(wrap):
        table = nn.Embedding(ROWS, WIDTH, max_norm=0.1).cuda()
        return wrap(table)(torch.arange(ROWS).cuda()), table.weight

    assert_like_one_device(script, devices, mode="exact")


@modes
@each("edit", EDITS)
@pytest.mark.parametrize("broadcast", ["always", "changed"])
def test_edit_that_depends_on_the_shard_warns(devices, edit, mode, broadcast):
    model = nn.DataParallel(editing(lambda weight, x: edit(weight, x.max().item())), devices)
    with dp_patch.enabled(mode="replicas", broadcast=broadcast), warns_once("`layer.weight`"), mode():
        model(numbered_rows())


@on_devices(2, 3)
@each("edit", EDITS)
def test_edit_that_only_the_last_device_makes_in_a_late_call_warns(patched, edit):
    model = nn.DataParallel(editing(lambda weight, x: x.max() > 1 and edit(weight, -1.0)), patched)
    for _ in range(18):
        model(numbered_rows())
    outlier = numbered_rows()
    outlier[-1] = 2
    with warns_once("`layer.weight`"):
        model(outlier)


def test_short_batch_does_not_use_up_the_comparison(patched):
    model = nn.DataParallel(editing(lambda weight, x: weight.data.add_(x.mean())), patched)
    model(rows(1))
    with warns_once("`layer.weight`"):
        model(rows())


def test_edits_of_several_weights_give_one_warning(patched):
    def forward(self, x):
        for weight in self.parameters():
            weight.data.add_(x.mean())
        return self.layer(x)

    model = nn.DataParallel(model_with(forward), patched)
    with warns_once("`layer.weight`"):
        model(rows()), model(rows())


def test_warning_that_is_an_error_comes_in_every_call(patched):
    model = nn.DataParallel(editing(lambda weight, x: weight.data.add_(x.mean())), patched)
    for _ in range(2):
        with pytest.raises(dp_patch.DataParallelWarning, match=r"layer\.weight"):
            model(rows())


@each("edit", EDITS)
def test_clipping_is_silent_and_compared_only_once(devices, edit, comparisons):
    def script(wrap):
        net = editing(lambda weight, x: edit(weight, 0.1))
        return train(wrap(net), net, sizes=(ROWS, ROWS, ROWS))

    assert_like_one_device(script, devices)
    assert comparisons == [len(devices)]


def test_edits_that_differ_by_rounding_are_silent(patched, comparisons):
    net = editing(lambda weight, x: x.max() > 0.15 and weight.data.copy_(weight.data.nextafter(weight.data + 1)))
    nn.DataParallel(net, patched)(numbered_rows())
    assert comparisons == [len(patched)]


@main_styles
def test_weights_that_are_only_read_or_edited_between_calls_are_never_compared(patched, style, comparisons):
    net = editing(lambda weight, x: weight.data.abs().max())
    net.fills_a_bucket = nn.Parameter(torch.zeros(3 << 20).cuda())
    net.odd_ones = nn.ParameterList([torch.zeros(2, dtype=torch.cfloat), torch.zeros(0), torch.zeros(1).half()]).cuda()
    train(style(net, patched), net)
    assert comparisons == []
