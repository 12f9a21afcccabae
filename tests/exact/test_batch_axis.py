"""The work is even, though the first axis of an argument is no batch axis."""

import pytest
import torch
import torch.nn.functional as F
from exact_kit import assert_exact, own_gradients, spread
from helpers import FEATURES, ROWS, WIDTH, assert_equal, model_with, rows
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import dp_patch

pytestmark = pytest.mark.devices(4)


def step_of(forward, make_input, **layers):
    def script(wrap):
        model = model_with(forward, **{name: make() for name, make in layers.items()})
        output = wrap(model)(make_input())
        output.square().mean().backward()
        return output, own_gradients(model)

    return script


@pytest.mark.parametrize("sample", [lambda image: image, lambda image: {"image": image}], ids=["tensors", "dicts"])
def test_a_list_of_images_is_split_by_image(devices, sample):
    def forward(self, samples):
        images = torch.stack([item["image"] if isinstance(item, dict) else item for item in samples])
        return self.layer(self.conv(images).permute(0, 2, 3, 1).reshape(-1, FEATURES))

    script = step_of(forward, lambda: [sample(rows(3, 5, 5)) for _ in range(12)], conv=lambda: nn.Conv2d(3, 3, 1))
    assert not assert_exact(script, devices).gathers


def test_a_list_of_sequences_is_split_by_sequence(devices):
    def forward(self, sequences):
        return self.layer(pad_sequence(sequences, batch_first=True)).cumsum(1)

    assert not assert_exact(step_of(forward, lambda: [rows(length) for length in range(12, 4, -1)]), devices).gathers


def test_a_list_of_batches_is_split_by_rows(devices):
    script = step_of(lambda self, crops: self.layer(torch.cat(crops)), lambda: [rows(8) for _ in range(3)])
    assert not assert_exact(script, devices).gathers


@pytest.mark.parametrize("steps", [2, 3, 5, 6])
def test_a_time_first_batch_is_split_by_sample(devices, steps):
    def forward(self, x):
        hidden = x.new_zeros(x.shape[1], WIDTH)
        for features in self.layer(x):
            hidden = self.cell(features, hidden)
        return hidden

    script = step_of(forward, lambda: rows(steps, 12, FEATURES), cell=lambda: nn.RNNCell(WIDTH, WIDTH))
    assert not assert_exact(script, devices).gathers


def test_dropout_leaves_a_time_first_batch_where_it_lies(exact):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.5).cuda()
    nn.DataParallel(layer, exact)(rows(5, 12, 8)).sum().backward()
    report = dp_patch.explain(layer)
    assert report.shares == pytest.approx([0.25] * 4) and not report.gathers


@pytest.mark.parametrize("in_place", [False, True])
def test_dropout_draws_the_same_along_whichever_axis_the_rows_lie(exact, in_place):
    x = rows(6, 8, 5)

    def dropped(given):
        torch.manual_seed(1)
        model = model_with(lambda self, _: F.dropout(given, 0.25, inplace=in_place))
        return nn.DataParallel(model, exact)(x), torch.rand(3, device=x.device)

    expected = dropped(x.clone())
    assert (expected[0] == 0).any()
    for axis in range(3):
        assert_equal(dropped(spread(x, axis, exact)), expected)


@pytest.mark.parametrize("dim", [0, 1])
def test_time_first_logits_stay_spread_when_they_are_flattened_for_the_loss(dim, devices):
    steps, words = 12, 400

    def forward(self, ids):
        logits = self.decoder(self.recurrent(self.embedding(ids))[0])
        return F.cross_entropy(logits.view(-1, words), ids.view(-1))

    def script(wrap):
        layers = {"embedding": nn.Embedding(words, 8), "recurrent": nn.GRU(8, 8), "decoder": nn.Linear(8, words)}
        model = model_with(forward, **layers)
        loss = wrap(model, dim=dim)(torch.randint(words, (steps, ROWS)).cuda())
        loss.backward()
        assert sum(place.bytes for place in dp_patch.explain(model).gathers) < steps * ROWS * words
        return loss, model.decoder.weight.grad, model.embedding.weight.grad

    assert_exact(script, devices)


@pytest.mark.distinct_devices
@pytest.mark.parametrize("add", [lambda old, new: old + new, lambda old, new: new + old], ids=["before", "after"])
def test_a_residual_follows_the_layers_on_whichever_side_it_stands(devices, add):
    def forward(self, x):
        h = self.layer(x)
        for _ in range(3):
            h = add(h, self.rnn(h)[0])
        return h

    script = step_of(forward, lambda: torch.randn(12, 4, FEATURES).cuda(), rnn=lambda: nn.GRU(WIDTH, WIDTH))
    assert {gather.times for gather in assert_exact(script, devices).gathers} <= {1}
