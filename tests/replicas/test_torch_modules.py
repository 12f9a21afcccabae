"""What torch itself ships runs as on one device, or at least as under stock, and without a warning."""

import copy
import pickle

import pytest
import torch
from helpers import (
    FEATURES,
    ROWS,
    WIDTH,
    assert_like_one_device,
    assert_like_stock,
    gradients,
    model_with,
    rows,
)
from scripts import each, train
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import dp_patch

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
needs_script = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
STEPS = (2, FEATURES)


def linear():
    return nn.Linear(FEATURES, WIDTH).cuda()


def stack():
    return nn.Sequential(linear(), nn.LayerNorm(WIDTH), nn.GELU(), nn.Linear(WIDTH, 2)).cuda()


def recurrent(kind, flatten=False, **options):
    def forward(self, x):
        if flatten:
            self.rnn.flatten_parameters()
        return self.rnn(x)[0]

    return model_with(forward, rnn=kind(FEATURES, WIDTH, batch_first=True, **options))


def normed_rnn():
    net = recurrent(nn.GRU)
    nn.utils.weight_norm(net.rnn, "weight_hh_l0")
    return net


def packed(self, x):
    sequence = nn.utils.rnn.pack_padded_sequence(x, [x.shape[1]] * len(x), batch_first=True)
    return nn.utils.rnn.pad_packed_sequence(self.rnn(sequence)[0], batch_first=True)[0]


def transformer():
    layer = nn.TransformerEncoderLayer(WIDTH, 3, 4, dropout=0.0, batch_first=True)
    return nn.Sequential(linear(), nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)).cuda()


def tied():
    net = nn.Sequential(linear(), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)).cuda()
    net[3].weight = net[1].weight
    return net.append(net[1])


def checkpointed(**options):
    return model_with(lambda self, x: checkpoint(self.inner, self.layer(x), **options), inner=stack()[1:])


STATELESS = {
    "linear": linear,
    "stack": stack,
    "tied": tied,
    "transformer": transformer,
    "instance norm": lambda: nn.Sequential(nn.Conv1d(2, 2, 2), nn.InstanceNorm1d(2, affine=True), nn.PReLU()).cuda(),
    "LSTM": lambda: recurrent(nn.LSTM, bidirectional=True),
    "LSTM, flattened": lambda: recurrent(nn.LSTM, flatten=True, proj_size=2),
    "GRU, flattened": lambda: recurrent(nn.GRU, flatten=True, bias=False),
    "RNN, packed": lambda: model_with(packed, rnn=nn.RNN(FEATURES, WIDTH)),
    "weight_norm": lambda: nn.utils.weight_norm(linear()),
    "parametrized weight_norm": lambda: parametrizations.weight_norm(linear()),
    "orthogonal": lambda: parametrizations.orthogonal(linear(), orthogonal_map="cayley"),
    "prune": lambda: prune.l1_unstructured(prune.l1_unstructured(linear(), "weight", 0.3), "weight", 0.2),
    "fx": lambda: torch.fx.symbolic_trace(stack()),
    "fx child": lambda: nn.Sequential(torch.fx.symbolic_trace(stack()), nn.Tanh()),
    "checkpoint": lambda: checkpointed(use_reentrant=False),
    "reentrant checkpoint": lambda: checkpointed(use_reentrant=True),
    "checkpoint_sequential": lambda: model_with(
        lambda self, x: checkpoint_sequential(self.inner, 2, x, use_reentrant=False), inner=stack()
    ),
    "averaged": lambda: torch.optim.swa_utils.AveragedModel(stack()).cuda(),
}
STATEFUL = {
    "spectral_norm": lambda: nn.utils.spectral_norm(linear()),
    "parametrized spectral_norm": lambda: parametrizations.spectral_norm(linear()),
    "weight_norm on an RNN": normed_rnn,
}
SCRIPTED = {
    "script": lambda: torch.jit.script(stack()),
    "scripted child": lambda: nn.Sequential(torch.jit.script(stack()), nn.Linear(2, 2).cuda()),
    "trace": lambda: torch.jit.trace(stack(), rows(1, *STEPS)),
}


def train_and_evaluate(build):
    def script(wrap):
        net = build()
        model = wrap(net)
        # At 18 rows, a shard is as long as the layers are wide.
        trained = copy.deepcopy(train(model, net, sizes=(2 * WIDTH,), shape=STEPS))
        net.eval()
        with torch.no_grad():
            return trained, model(rows(ROWS, *STEPS)), net(rows(ROWS, *STEPS))

    return script


@each("build", STATELESS)
def test_stateless_model_is_bit_identical_to_stock(devices, build):
    assert_like_stock(train_and_evaluate(build), devices)


@each("build", STATEFUL)
def test_reparametrized_model_trains_as_on_one_device(devices, build):
    assert_like_one_device(train_and_evaluate(build), devices)


@needs_script
@each("build", SCRIPTED)
def test_torchscript_runs_as_under_stock(devices, build):
    assert_like_stock(train_and_evaluate(build), devices, exact=False)


@each(
    "build", {name: {**STATELESS, **STATEFUL}[name] for name in ("transformer", "LSTM, flattened", "prune", *STATEFUL)}
)
def test_training_follows_inference(devices, build):
    def script(wrap):
        net = build()
        model = wrap(net)
        with torch.inference_mode() if model is not net else torch.no_grad():
            out = model.eval()(rows(ROWS, *STEPS))
        return out, train(model.train(), net, sizes=(ROWS,), shape=STEPS)

    assert_like_one_device(script, devices)


@each("build", {name: STATELESS[name] for name in ("weight_norm", "prune")} | {"spectral": STATEFUL["spectral_norm"]})
def test_recomputed_weight_on_the_source_is_current(devices, build):
    def script(wrap):
        net = build()
        train(wrap(net), net, sizes=(2 * WIDTH, 2 * FEATURES, ROWS))
        return net.weight

    assert_like_one_device(script, devices)


@each(
    "case",
    {
        "prune": (
            lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
            lambda layer: prune.remove(layer, "weight"),
        ),
        "weight_norm": (nn.utils.weight_norm, nn.utils.remove_weight_norm),
        "spectral_norm": (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
        "parametrize": (
            parametrizations.weight_norm,
            lambda layer: parametrize.remove_parametrizations(layer, "weight"),
        ),
    },
)
def test_reparametrization_can_be_applied_and_removed_between_calls(devices, case):
    def script(wrap):
        net, seen = nn.Sequential(linear()), []
        model = wrap(net)
        for change in case:
            seen.append(copy.deepcopy(train(model, net, sizes=(ROWS,))))
            change(net[0])
        return seen, train(model, net, sizes=(ROWS,))

    assert_like_one_device(script, devices)


def test_iterative_pruning_ranks_the_current_weights(devices):
    def script(wrap):
        net = stack()
        model = wrap(net)
        for _ in range(2):
            prune.global_unstructured([(net[0], "weight"), (net[3], "weight")], prune.L1Unstructured, amount=0.2)
            train(model, net, sizes=(ROWS,))
        return dict(net.state_dict())

    assert_like_one_device(script, devices)


def same_on_every_shard(devices):
    return rows(5, FEATURES).repeat(len(devices) * 2, 1)


@each(
    "build",
    {
        "min-max": quantization.MinMaxObserver,
        "moving average": quantization.MovingAverageMinMaxObserver,
        "per channel": lambda: quantization.PerChannelMinMaxObserver(ch_axis=1),
        "moving average per channel": lambda: quantization.MovingAveragePerChannelMinMaxObserver(ch_axis=1),
        "fake quantize": quantization.FakeQuantize,
        "fake quantize per channel": lambda: quantization.default_per_channel_weight_fake_quant(ch_axis=1),
        "fused": quantization.FusedMovingAvgObsFakeQuantize,
        "fused per channel": quantization.default_fused_per_channel_wt_fake_quant,
    },
)
def test_quantization_observer_keeps_its_range(devices, build):
    def script(wrap):
        observer = build()
        on_weights = getattr(observer, "ch_axis", -1) == 0
        net = model_with(
            lambda self, x: x @ self.observer(self.layer.weight).t() if on_weights else self.observer(self.layer(x)),
            observer=observer,
        )
        return [wrap(net)(same_on_every_shard(devices)) for _ in range(2)], dict(net.state_dict())

    assert_like_one_device(script, devices)


def test_quantization_aware_training_runs_as_on_one_device(devices):
    def script(wrap):
        net = nn.Sequential(quantization.QuantStub(), linear(), nn.ReLU(), quantization.DeQuantStub()).cuda()
        net.qconfig = quantization.get_default_qat_qconfig("fbgemm", version=0)
        model = wrap(quantization.prepare_qat(net, inplace=True))
        for _ in range(2):
            model(same_on_every_shard(devices)).sum().backward()
        return gradients(net), dict(net.state_dict())

    with pytest.warns(UserWarning, match="reduce_range"):
        assert_like_one_device(script, devices)


def compiled_in_place(net):
    net.compile(backend="eager")
    return net


def compiled_forward(net):
    net.forward = torch.compile(net.forward, backend="eager")
    return net


def compiled_child(net):
    net.layer = torch.compile(net.layer, backend="eager")
    return net


COMPILED = {
    "inside": lambda wrap, net: wrap(torch.compile(net, backend="eager")),
    "with a compiled backward": lambda wrap, net: wrap(torch.compile(net, backend="aot_eager")),
    "outside": lambda wrap, net: torch.compile(wrap(net), backend="eager"),
    "Module.compile": lambda wrap, net: wrap(compiled_in_place(net)),
    "forward": lambda wrap, net: wrap(compiled_forward(net)),
    "child": lambda wrap, net: wrap(compiled_child(net)),
}


@each("compile_", COMPILED)
def test_compiled_model_keeps_state_and_its_parameters(devices, compile_):
    def forward(self, x):
        self.kept, self.scale = self.layer(x), self.scale * 2
        return self.kept * self.scale

    def script(wrap):
        net = model_with(forward)
        net.register_buffer("scale", torch.ones(1).cuda())
        return train(compile_(wrap, net), net), net.kept, net(rows())

    assert_like_one_device(script, devices)


class Stepping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(FEATURES, WIDTH), 0
        self.register_buffer("scale", torch.ones(1))

    def forward(self, x):
        self.calls += 1
        self.scale = self.scale * 0.5
        return self.layer(x) * self.scale / self.calls


@needs_script
@each("nest", {"root": lambda net: net, "child": nn.Sequential})
def test_scripted_module_keeps_state_and_sees_edits(devices, nest):
    def script(wrap):
        scripted = torch.jit.script(Stepping().cuda())
        net = nest(scripted)
        model = wrap(net)
        first = copy.deepcopy(train(model, net))
        scripted.calls += 10
        return first, train(model, net), scripted.calls

    assert_like_one_device(script, devices)


def test_edited_fx_graph_reaches_the_replicas(devices):
    def script(wrap):
        net = torch.fx.symbolic_trace(model_with(lambda self, x: torch.relu(self.layer(x))))
        model = wrap(net)
        model(rows())
        next(node for node in net.graph.nodes if node.target is torch.relu).target = torch.tanh
        net.recompile()
        return train(model, net), net.graph.owning_module is net

    assert_like_one_device(script, devices)


@each("build", {name: STATELESS[name] for name in ("LSTM, flattened", "prune", "weight_norm", "fx")})
def test_model_that_has_run_can_be_copied_as_under_stock(devices, build):
    def script(wrap):
        net = build()
        with torch.no_grad():
            net(rows(1, *STEPS))
            wrap(net)(rows(ROWS, *STEPS))
        twin = copy.deepcopy(net)
        return wrap(twin)(rows(ROWS, *STEPS))

    assert_like_stock(script, devices)


def test_spectral_norm_model_can_be_copied_after_training(devices):
    def script(wrap):
        net = nn.utils.spectral_norm(linear())
        train(wrap(net), net)
        return copy.deepcopy(net).eval()(rows()), pickle.loads(pickle.dumps(net)).eval()(rows())

    assert_like_stock(script, devices)


def test_own_replication_is_asked_on_every_call_and_keeps_its_marks(devices):
    class Marked(nn.Linear):
        made = 0

        def _replicate_for_data_parallel(self):
            replica = super()._replicate_for_data_parallel()
            type(self).made += 1
            replica.scratch, replica.original = [], [self]
            return replica

        def forward(self, x):
            self.scratch.append(1)
            former = self._former_parameters
            assert self._is_replica and list(former) == ["weight", "bias"] and former["weight"] is self.weight
            assert not hasattr(self.original[0], "_is_replica")
            return super().forward(x) * len(self.scratch)

    def script(wrap):
        net, Marked.made = nn.Sequential(Marked(FEATURES, WIDTH)).cuda(), 0
        return train(wrap(net), net), Marked.made, hasattr(net[0], "original"), hasattr(net[0], "_former_parameters")

    assert_like_stock(script, devices)


@each(
    "build",
    {
        "lazy module": lambda: nn.LazyLinear(WIDTH, device="cuda"),
        "lazy buffers": lambda: nn.LazyBatchNorm1d(affine=False, device="cuda"),
        "partly on the host": lambda: nn.Sequential(nn.Linear(FEATURES, FEATURES), linear()),
        "on another device": lambda: nn.Sequential(linear(), nn.Linear(WIDTH, 1).cuda(1)),
        "buffer on the host": lambda: nn.Sequential(nn.BatchNorm1d(FEATURES, affine=False), linear()),
    },
)
@each(
    "call",
    {
        "DataParallel": lambda net, devices: nn.DataParallel(net, devices)(rows()),
        "one row": lambda net, devices: nn.DataParallel(net, devices)(rows(1)),
        "data_parallel": lambda net, devices: nn.parallel.data_parallel(net, rows(), devices),
    },
)
def test_what_stock_refuses_gets_the_same_exception(devices, build, call):
    def refusal():
        with pytest.raises((RuntimeError, ValueError)) as caught:
            call(build(), devices)
        return caught.type, str(caught.value).partition("0x")[0]

    assert refusal() == dp_patch.enabled(mode="replicas")(refusal)()


def test_lazy_module_runs_once_it_has_been_initialised(devices):
    def script(wrap):
        net = nn.Sequential(nn.LazyLinear(WIDTH)).cuda()
        model = wrap(net)
        net(rows())
        return train(model, net)

    assert_like_one_device(script, devices)
