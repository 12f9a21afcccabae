"""Layers and operators whose samples in torch's own tables have no batch, or only rare kinds of one."""

import pytest
import torch
import torch.nn.functional as F
from exact_kit import assert_exact, one_step, own_gradients
from helpers import ROWS, WIDTH, model_with, rows
from torch import nn

pytestmark = pytest.mark.devices(3)

STEPS, SAMPLES = 5, 6


def _steps(batch_first=False):
    return rows(*((SAMPLES, STEPS) if batch_first else (STEPS, SAMPLES)), 4)


def _padding():
    return (torch.arange(STEPS) > torch.arange(SAMPLES)[:, None]).cuda()


def _bags():
    return torch.arange(15).cuda() % 7, torch.tensor([0, 2, 2, 7, 8, 12]).cuda()


LAYERS = {
    "RNN": lambda: (nn.RNN(4, 3, 2), (_steps(),), {}, 1),
    "GRU": lambda: (nn.GRU(4, 3, bidirectional=True), (_steps(), rows(2, SAMPLES, 3)), {}, 1),
    "LSTM": lambda: (nn.LSTM(4, 3, batch_first=True, proj_size=2), (_steps(True),), {}, 0),
    "RNNCell": lambda: (nn.RNNCell(4, 3, nonlinearity="relu"), (rows(SAMPLES, 4),), {}, 0),
    "GRUCell": lambda: (nn.GRUCell(4, 3, bias=False), (rows(SAMPLES, 4), rows(SAMPLES, 3)), {}, 0),
    "LSTMCell": lambda: (nn.LSTMCell(4, 3), (rows(SAMPLES, 4),), {}, 0),
    "attention with a mask for each head": lambda: (
        nn.MultiheadAttention(4, 2, add_bias_kv=True),
        (_steps(), _steps(), _steps()),
        {"attn_mask": rows(2 * SAMPLES, STEPS, STEPS), "average_attn_weights": False},
        1,
    ),
    "time-first encoder, wrapped along time": lambda: (
        nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0),
        (rows(SAMPLES, SAMPLES, 4),),
        {},
        0,
    ),
    "transformer": lambda: (
        nn.Transformer(4, 2, 1, 1, 8, dropout=0.0, batch_first=True),
        (_steps(True), _steps(True)),
        {"src_key_padding_mask": _padding(), "tgt_mask": torch.ones(STEPS, STEPS).triu(1).bool().cuda()},
        0,
    ),
    "instance norm that tracks": lambda: (
        nn.Sequential(nn.Conv1d(STEPS, 2, 1), nn.InstanceNorm1d(2, affine=True, track_running_stats=True)),
        (_steps(True),),
        {},
        0,
    ),
    "pixel shuffle and response norm": lambda: (
        nn.Sequential(nn.Conv2d(1, 8, 1), nn.PixelShuffle(2), nn.LocalResponseNorm(2), nn.PixelUnshuffle(2)),
        (rows(SAMPLES, 1, 2, 2),),
        {},
        0,
    ),
    "embedding bags of one length": lambda: (
        model_with(lambda self, words: self.layer(self.bags(words)), bags=nn.EmbeddingBag(7, 3)),
        (torch.arange(4 * SAMPLES).view(SAMPLES, 4).cuda() % 7,),
        {},
        0,
    ),
    "embedding bags": lambda: (
        model_with(lambda self, *bags: self.layer(self.bags(*bags)), bags=nn.EmbeddingBag(7, 3)),
        _bags(),
        {},
        0,
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, devices):
    def script(wrap):
        layer, args, kwargs, dim = LAYERS[name]()
        output = wrap(layer.cuda(), dim=dim)(*args, **kwargs)
        (output[0] if isinstance(output, tuple) else output).sin().sum().backward()
        return output, own_gradients(layer), dict(layer.named_buffers())

    report = assert_exact(script, devices)
    assert not report.gathers or "along time" in name


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences_of_any_lengths(kind, devices):
    def script(wrap):
        layer = kind(4, 3, 2, bidirectional=True).cuda()
        state = rows(4, SAMPLES, 3)
        packed = nn.utils.rnn.pack_padded_sequence(_steps(), [2, 5, 1, 4, 4, 3], enforce_sorted=False)
        output, final = wrap(layer)(packed, (state, -state) if kind is nn.LSTM else state)
        (output.data.sin().sum() + final[0].square().sum()).backward()
        return output.data, final, own_gradients(layer)

    assert all(assert_exact(script, devices, shared=False).shares)


def test_encoder_in_evaluation_gives_one_devices_values_at_padded_places(devices):
    def script(wrap):
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2, nn.LayerNorm(4))
        with torch.no_grad():
            return wrap(encoder.cuda().eval())(_steps(True), src_key_padding_mask=_padding())

    assert_exact(script, devices, shared=False)


def _numbers():
    return torch.arange(ROWS).cuda()


STAYS_SPREAD = {
    "a mask": lambda h: h[h.sum(1).abs() > 0.05],
    "one place in each row": lambda h: h[_numbers(), h.argmax(1)],
    "rows in order": lambda h: h[[0, 1, 9, 9, -1]],
    "rows as beam search picks them": lambda h: h.index_select(0, _numbers() // 2 * 2),
    "columns by number": lambda h: h[:, None, [3, 1]],
    "a table by spread indices": lambda h: torch.eye(WIDTH).cuda()[h.argmax(1)] * h,
    "two batches in one": lambda h: torch.mul(*torch.cat([h, torch.ones(ROWS, WIDTH).cuda()]).chunk(2)),
    "each row twice": lambda h: h.repeat_interleave(2, 0).view(ROWS, 2, WIDTH).sum(1),
    "the batch twice": lambda h: h.repeat(2, 1)[3:-3],
    "a Gram matrix": lambda h: h.T @ h / ROWS,
    "statistics": lambda h: (h - h.mean(0)) / h.std(0) + h.norm(dim=1).mean() + h.detach().max(),
    "complex numbers": lambda h: torch.view_as_real(torch.view_as_complex(h[:, :8].reshape(ROWS, 4, 2) * 1) ** 2),
    "a masked loss": lambda h: F.cross_entropy(h, torch.where(_numbers() < 7, -100, 1), torch.rand(WIDTH).cuda()),
    "values scattered by a mask": lambda h: h.masked_scatter(h > 0, torch.arange(ROWS * WIDTH * 1.0).cuda()),
}


@pytest.mark.parametrize("name", STAYS_SPREAD)
def test_gathers_nothing_for(name, devices):
    assert assert_exact(one_step(lambda self, x: STAYS_SPREAD[name](self.layer(x))), devices).gathers == ()


def test_rows_that_a_slice_leaves_on_few_devices_are_dealt_out_again(devices):
    def forward(self, x):
        h = self.layer(x)[:6]
        for _ in range(5):
            h = self.head(h)
        return h

    assert_exact(one_step(forward), devices)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_one_devices_dtypes(dtype, devices):
    def forward(self, x):
        h = self.norm(self.layer(x))
        loss = F.cross_entropy(self.head(h), _numbers() % 3)
        return [own.dtype for own in (h, h.sum(), h.mean(0), h.var(), h.softmax(1), h.T @ h, loss)], loss

    def script(wrap):
        model = model_with(forward, norm=nn.BatchNorm1d(WIDTH), head=nn.Linear(WIDTH, 3))
        with torch.autocast("cuda", dtype):
            dtypes, loss = wrap(model)(rows())
        loss.backward()
        return dtypes, (loss * 5).round(), model.layer.weight.grad.dtype

    assert_exact(script, devices)


def test_a_residual_that_was_split_along_time_is_moved_only_once(devices):
    def gathers(depth):
        def forward(self, x):
            return self.encoder(self.layer(x))

        def script(wrap):
            layer = nn.TransformerEncoderLayer(WIDTH, 3, 8, dropout=0)
            encoder = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
            return wrap(model_with(forward, encoder=encoder))(rows(6, 4, 3))

        return sum(gather.times for gather in assert_exact(script, devices, shared=False).gathers)

    assert gathers(4) == gathers(1)
