"""What replicas repeat exactly runs on them, from its second call on, and nothing is said."""

import dataclasses
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from default_kit import calls_on_replicas, train_like_one_device
from helpers import FEATURES, ROWS, WIDTH, assert_equal, model_with, rows
from torch import nn
from torch.nn.utils import parametrizations, prune

import dp_patch


def counts(self, x):
    self.calls += 1
    self.label = f"call {self.calls}"
    self.decay *= 0.9
    return self.layer(x)


def counts_and_reshapes(self, x):
    self.calls += 1
    return self.layer(x.view(len(x), -1))


def stores(self, x):
    self.features = self.layer(x)
    self.by_name = {"flat": self.features.reshape(-1), "across": self.features.t(), "norm": self.layer.weight.norm()}
    return self.features


def builds_a_table_once(self, x):
    if self.table is None:
        self.table = torch.arange(ROWS // 2, device=x.device).float().cos()  # as long as a shard
    return self.layer(x)[:, :1] * self.table


def registers_a_buffer_once(self, x):
    if not hasattr(self, "table"):
        self.register_buffer("table", torch.linspace(0, 1, WIDTH, device=x.device), persistent=False)
    return self.layer(x) + self.table


def flags_a_parameter(self, x):
    self.layer.weight.uses = getattr(self.layer.weight, "uses", 0) + 1
    return self.layer(x)


def edits_its_own_tensors(self, x):
    self.steps += 1
    self.layer.weight.data.clamp_(-0.4, 0.4)
    return self.layer(x) * self.steps


def fills_a_buffer_of_its_own(self, x):
    out = x.new_zeros(len(x), 2, WIDTH)
    for step in range(2):
        out[:, step] = self.layer(x) + step
    return out


def prepends_a_token(self, x):
    return torch.cat([self.layer.bias.expand(x.size(0), 1, -1), self.layer(x)[:, None]], 1)


def has_a_constant_as_long_as_the_batch(self, x):
    return self.layer(x)[:, :1] * torch.ones(ROWS, device=x.device) + torch.ones(ROWS, device=x.device).sum()


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: object = None


def with_layer(change):
    def make():
        net = model_with(lambda self, x: self.layer(x))
        change(net.layer)
        return net

    return make


MODELS = {
    "a plain model": lambda: nn.Sequential(nn.Linear(FEATURES, ROWS), nn.LayerNorm(ROWS), nn.ReLU(True)).cuda(),
    "batch norm and dropout in evaluation": lambda: (
        nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout()).cuda().eval()
    ),
    "counters": lambda: model_with(counts, calls=0, decay=1.0),
    "a counter beside a reshape": lambda: model_with(counts_and_reshapes, calls=0),
    "stored outputs": lambda: model_with(stores),
    "a lazy attribute": lambda: model_with(builds_a_table_once, table=None),
    "a lazy buffer": lambda: model_with(registers_a_buffer_once),
    "a parameter's flag": lambda: model_with(flags_a_parameter),
    "edits that the batch has no part in": lambda: model_with(edits_its_own_tensors, steps=torch.zeros(()).cuda()),
    "a buffer that it fills": lambda: model_with(fills_a_buffer_of_its_own),
    "a learned token": lambda: model_with(prepends_a_token),
    "a constant as long as the batch": lambda: model_with(has_a_constant_as_long_as_the_batch),
    "a recurrent layer": lambda: model_with(
        lambda self, x: self.rnn(x[:, None].expand(-1, 4, -1))[1][0][-1], rnn=nn.LSTM(FEATURES, 5, 2, batch_first=True)
    ),
    "nested outputs": lambda: model_with(lambda self, x: {"a": [self.layer(x), None], "b": (x * 2, "text")}),
    "a configuration that it reads": lambda: model_with(
        lambda self, x: self.layer(x) * self.config.scale, config=types.SimpleNamespace(scale=2, names=["a"])
    ),
    "spectral norm": with_layer(nn.utils.spectral_norm),
    "spectral norm as a parametrization": with_layer(parametrizations.spectral_norm),
    "weight norm": with_layer(parametrizations.weight_norm),
    "pruning": with_layer(lambda layer: prune.l1_unstructured(layer, "weight", 0.3)),
}


@pytest.mark.parametrize("name", MODELS)
def test_replicas_serve(name, devices):
    outcome = train_like_one_device(devices, MODELS[name])
    assert outcome.on_replicas == 4 and not outcome.said, outcome.report


@pytest.mark.devices(3)
def test_sizes_make_no_new_kind(devices):
    outcome = train_like_one_device(devices, MODELS["a plain model"], sizes=(12, 12, 8, 30, 11))
    assert outcome.on_replicas == 4, outcome.report


def attends(self, x):
    batch, length, _ = x.shape
    h = self.layer(x) + self.places(torch.arange(length, device=x.device))
    is_later = torch.ones(length, length, device=x.device).tril() == 0
    h = (h @ h.transpose(1, 2)).masked_fill(is_later, -1e4).softmax(-1) @ h
    return h.reshape(batch * length, WIDTH).tanh().view(batch, length, WIDTH)[:, :length]


def test_texts_of_any_length_stay_on_replicas(devices):
    outcome = train_like_one_device(
        devices,
        lambda: model_with(attends, places=nn.Embedding(30, WIDTH)),
        sizes=[(8, 6), (8, 5), (8, 8), (6, 3), (8, 16)],
        arguments=lambda size: (rows(*size, FEATURES),),
    )
    assert outcome.on_replicas == 4 and not outcome.said, outcome.report


def test_kinds_that_alternate_are_all_remembered(by_default):
    model = nn.DataParallel(model_with(lambda self, x, turn="": self.layer(x) * (1 + len(turn))), by_default)
    for _ in range(3):
        model.train()(rows())
        model(rows(), turn="generator")
        model(rows(), turn="critic")
        with torch.no_grad():
            model.eval()(rows())
    assert calls_on_replicas(model) == 8


def test_a_call_with_one_row_teaches_nothing(devices):
    outcome = train_like_one_device(
        devices, lambda: model_with(lambda self, x: self.layer(x - x.mean(0))), sizes=(1, 1, ROWS, ROWS)
    )
    assert outcome.on_replicas == 0


def test_a_shard_of_one_row_keeps_that_call_exact(devices):
    outcome = train_like_one_device(
        devices, lambda: model_with(lambda self, x: self.layer(x[:, None]).squeeze()), sizes=(8, 8, 3, 2, 8)
    )
    assert outcome.on_replicas == 2


def test_a_stored_output_or_argument_is_that_very_tensor(by_default):
    def forward(self, x):
        self.given, self.returned = x, self.layer(x)
        return self.returned

    model, x = nn.DataParallel(model_with(forward), by_default), rows()
    for _ in range(3):
        output = model(x).relu_()
        assert model.given is x and torch.equal(model.returned, output)
    assert calls_on_replicas(model) == 2


def test_a_dataclass_comes_back_whole(by_default):
    net, x = model_with(lambda self, x: Pair(self.layer(x))), rows()
    model = nn.DataParallel(net, by_default)
    for _ in range(3):
        assert_equal(vars(model(x)), vars(net(x)))
    assert calls_on_replicas(model) == 2


def test_replicas_come_back_once_a_hook_is_removed(by_default):
    net, seen = MODELS["a plain model"](), []
    model = nn.DataParallel(net, by_default)
    model(rows())
    with net[0].register_forward_hook(lambda layer, args, out: seen.append(len(out))):
        model(rows())
        model(rows())
    model(rows())
    assert seen == [ROWS, ROWS] and calls_on_replicas(model) == 1


def test_a_window_of_no_sync_survives_both_changes_of_way(devices):
    def script(wrap):
        torch.manual_seed(0)
        net = model_with(lambda self, x: self.layer(x - x.mean(0) if self.centres else x), centres=False)
        model = wrap(net)
        for number in range(5):
            net.centres = number >= 3
            with model.no_sync() if model is not net and number < 4 else torch.enable_grad():
                model(rows()).square().sum().backward()
        return net.layer.weight.grad, calls_on_replicas(net)

    expected, _ = script(lambda net: net)
    with dp_patch.enabled(), pytest.warns(dp_patch.DataParallelWarning, match="differ from stock"):
        got, on_replicas = script(lambda net: nn.DataParallel(net, devices))
    assert_equal(got, expected)
    assert on_replicas == 2


def test_threads_may_call_one_wrapper_at_once(by_default):
    net, x, results = MODELS["a plain model"](), rows(), []
    model = nn.DataParallel(net, by_default)
    threads = [threading.Thread(target=lambda: results.extend(model(x.clone()) for _ in range(4))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_equal(results, [net(x)] * 12)
    assert calls_on_replicas(model)


def test_the_functional_form_chooses_too(by_default):
    plain, across, x = MODELS["a plain model"](), model_with(lambda self, x: F.softmax(self.layer(x), 0)), rows()
    with pytest.warns(dp_patch.DataParallelWarning, match="differ from stock"):
        for net in (plain, across) * 3:
            assert_equal(nn.parallel.data_parallel(net, x, by_default), net(x))
    assert (calls_on_replicas(plain), calls_on_replicas(across)) == (2, 0)
