"""One-GPU code that replicas get wrong. Each script is right in an exact call, and wrong or an error under stock."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from exact_kit import assert_exact, one_step, own_gradients, with_head
from helpers import FEATURES, ROWS, WIDTH, assert_equal, model_with, rows
from torch import nn
from torch.nn.utils import rnn

SCRIPTS = {}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


@script
def batch_norm(wrap):
    model = nn.Sequential(nn.Conv1d(FEATURES, 4, 2), nn.BatchNorm1d(4), nn.Tanh(), nn.Conv1d(4, 2, 2)).cuda()
    optimizer, call = torch.optim.SGD(model.parameters(), lr=0.1), wrap(model)
    for _ in range(2):
        optimizer.zero_grad()
        (call(rows(ROWS, FEATURES, 5) + 3).square().mean() - call(rows(ROWS, FEATURES, 5)).mean()).backward()
        optimizer.step()
    return dict(model.state_dict()), call.eval()(rows(ROWS, FEATURES, 5))


@script
def contrastive_loss(wrap):
    def forward(self, x):
        first, second = F.normalize(self.layer(x)), F.normalize(self.head(self.layer(x)))
        scores, pairs = first @ second.T, torch.arange(len(x), device=x.device)
        return F.cross_entropy(scores, pairs) + F.cross_entropy(scores.T, pairs)

    return one_step(forward)(wrap)


@script
def queue_of_keys(wrap):
    def forward(self, x):
        keys = self.layer(x)
        scores = keys @ self.queue.clone().T
        self.queue = torch.cat([keys.detach(), self.queue[: -len(x)]])
        return scores

    model = model_with(forward)
    model.register_buffer("queue", rows(2 * ROWS, WIDTH))
    return [wrap(model)(rows()) for _ in range(3)], model.queue, type(model.queue)


@script
def codebook_with_moving_averages(wrap):
    def forward(self, x):
        z = self.layer(x)
        chosen = F.one_hot(torch.cdist(z, self.codes).argmin(1), len(self.codes)).to(z.dtype)
        self.codes.data.lerp_(chosen.T @ z.detach() / chosen.sum(0).clamp(min=1)[:, None], 0.5)
        return z + (chosen @ self.codes - z).detach()

    model = model_with(forward)
    model.register_buffer("codes", rows(4, WIDTH))
    return [wrap(model)(rows()) for _ in range(2)], model.codes


@script
def list_of_captions(wrap):
    model = model_with(lambda self, x, captions: self.layer(x) * x.new_tensor([[len(text)] for text in captions]))
    return wrap(model)(rows(), ["word " * count for count in range(ROWS)])


@script
def mask_that_all_rows_share(wrap):
    model = model_with(lambda self, x, mask: (self.layer(x) @ self.layer(x).mT).masked_fill(mask, 0))
    return wrap(model)(rows(ROWS, 4, FEATURES), torch.ones(4, 4, dtype=torch.bool).triu().cuda())


@script
def packed_sequence(wrap):
    model = nn.LSTM(FEATURES, WIDTH, 2, bidirectional=True).cuda()
    lengths = [3 + (row * 7) % 4 for row in range(ROWS)]
    packed = rnn.pack_padded_sequence(rows(ROWS, 6, FEATURES), lengths, batch_first=True, enforce_sorted=False)
    output, (hidden, cell) = wrap(model)(packed)
    (output.data.square().sum() + cell.sum()).backward()
    return rnn.pad_packed_sequence(output), hidden, own_gradients(model)


@dataclasses.dataclass
class Prediction:
    distribution: torch.distributions.Distribution
    count: int


@script
def dataclass_with_a_distribution(wrap):
    model = with_head(lambda self, x: Prediction(torch.distributions.Categorical(logits=self.layer(x)), len(x)))
    prediction = wrap(model)(rows())
    prediction.distribution.entropy().sum().backward()
    return prediction.count, prediction.distribution.log_prob(torch.arange(ROWS).cuda() % 3), own_gradients(model)


@script
def unused_weights_get_no_gradient(wrap):
    return one_step(lambda self, x: self.layer(x))(wrap)


@script
def lazy_module(wrap):
    model = nn.Sequential(nn.LazyLinear(WIDTH), nn.LazyBatchNorm1d(), nn.LazyLinear(2)).cuda()
    output = wrap(model)(rows())
    output.square().sum().backward()
    return output, own_gradients(model)


@script
def hook_that_collects_activations(wrap):
    model, seen = with_head(lambda self, x: self.head(self.layer(x))), []
    model.layer.register_forward_hook(lambda module, args, output: seen.append(output))
    wrap(model)(rows())
    return seen


@script
def noise_made_inside_and_no_tensor_argument(wrap):
    model = model_with(lambda self, count: self.layer(torch.arange(count * 3.0).cuda().view(count, 3)).softmax(0))
    return wrap(model)(ROWS)


@script
def argument_that_the_forward_fills_in(wrap):
    model, batch = model_with(lambda self, batch: batch.update(y=self.layer(batch["x"]))), {"x": rows()}
    wrap(model)(batch)
    return batch


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.parametrize("count", [pytest.param(n, marks=pytest.mark.devices(n)) for n in (2, 3)])
def test_is_right_and_shared_out(name, count, devices):
    assert_exact(SCRIPTS[name], devices)


@pytest.mark.parametrize("name", SCRIPTS)
def test_stock_gets_it_wrong(name, devices):
    torch.manual_seed(0)
    expected = SCRIPTS[name](lambda module: module)
    torch.manual_seed(0)
    with pytest.raises((AssertionError, RuntimeError, TypeError, IndexError, ValueError)):
        assert_equal(SCRIPTS[name](lambda module: nn.DataParallel(module, devices)), expected)
