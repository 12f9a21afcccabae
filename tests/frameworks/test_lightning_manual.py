"""Manual optimization: the step is one exact call, in every mode."""

import copy
import pickle

import pytest
import torch
from exact_kit import devices_seen_by
from helpers import assert_equal
from lightning_kit import Gan, Regression, assert_like_one_device, fitted, in_both_ways, loader, only_1_9, run
from torch import nn
from torch.utils.checkpoint import checkpoint

import dp_patch

pytestmark = pytest.mark.distinct_devices


class ManualGan(Gan):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for phase, optimizer in enumerate(self.optimizers()):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(loss := self.loss(batch, phase))
                optimizer.step()
                self.log(f"loss {phase}", loss, on_epoch=True)


@in_both_ways
@pytest.mark.devices(3)
def test_a_gan_steps_each_optimizer_once_per_batch(devices, scope):
    def script(make_trainer):
        module, trainer = ManualGan(), make_trainer()
        seen = [devices_seen_by(part) for part in (module.generator, module.critic)]
        result = fitted(module, trainer)
        assert seen == [set(range(trainer.num_devices))] * 2
        assert trainer.global_step == 6
        return result

    assert_like_one_device(script, devices, scope)


@only_1_9
def test_stock_steps_once_per_replica(devices):
    class Module(Regression):
        def training_step(self, batch, batch_idx):
            self.optimizers().step()

    module = Module()
    module.automatic_optimization = False
    assert run(lambda make_trainer: fitted(module, make_trainer(), loader(14)), 2, dp_patch.disabled)[2] == 4


def manual_script(make_part, use, seen=None):
    """Trains on `use(part, x)`, with two batches of 8 rows, and returns the weights and what `use` returned."""

    class Module(Regression):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.results.append(result := use(self.part, batch[0]))
            self.manual_backward(result.square().mean())
            self.optimizers().step()

    def script(make_trainer):
        module = Module()
        module.automatic_optimization, module.results, module.part = False, [], make_part()
        for layer in module.part.modules() if seen is not None else ():
            if type(layer) is nn.Linear:
                seen.append(devices_seen_by(layer))
        return fitted(module, make_trainer(), loader(16, 8)), module.results

    return script


class Part(nn.Module):
    def __init__(self, function, width=9):
        super().__init__()
        self.layer, self.function, self.calls = nn.Linear(5, width), function, 0
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x, *args):
        self.calls += 1
        self.seen += 1
        return self.function(self.layer(x) * self.calls, *args)

    def encode(self, x):
        return self.layer(x) - x.mean()


def gradient_penalty(part, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(part(x).sum(), x, create_graph=True)[0]


SPLIT = {
    "members of a list": (lambda: nn.ModuleList([nn.Linear(5, 5), nn.Linear(5, 2)]), lambda p, x: p[1](p[0](x))),
    "inside another method": (lambda: Part(torch.tanh), lambda p, x: p.encode(x)),
    "two batches end to end": (lambda: Part(torch.tanh), lambda p, x: p(torch.cat([x, -x]))),
    "as wide as a shard": (lambda: Part(torch.tanh, width=4), lambda p, x: p(x)),
    "nested result": (lambda: Part(lambda y: {"y": (y.t(), None)}), lambda p, x: p(x)["y"][0]),
    "scalar and lone row": (lambda: Part(lambda y, a, b: y * a + b), lambda p, x: p(x, x.mean(), x[:1, :1])),
    "gradient penalty": (lambda: Part(torch.tanh), gradient_penalty),
    "spectral norm": (lambda: nn.utils.spectral_norm(nn.Linear(5, 9)), lambda p, x: p(x) - p(x.flip(0))),
    "copied in the step": (lambda: Part(torch.tanh), lambda p, x: p(x) + copy.deepcopy(p).encode(x)),
}
WHOLE = {
    "other rows": (lambda: nn.Linear(5, 9), lambda p, x: p(x[:3])),
    "a table beside the batch": (lambda: Part(lambda y, table: y @ table), lambda p, x: p(x, x.new_ones(9, 2))),
    "the batch size as a number": (lambda: Part(lambda y, rows: y / rows), lambda p, x: p(x, len(x))),
    "a list to write to": (lambda: Part(lambda y, out: out.append(y)), lambda p, x: p(x, out := []) or out[0]),
    "time first": (lambda: nn.GRU(5, 2), lambda p, x: p(x.expand(8, 8, 5).contiguous())[0]),
    "rows as time": (lambda: nn.GRU(5, 2, batch_first=True), lambda p, x: p(x)[0]),
}
UNBATCHED = {
    "sum": lambda: Part(lambda y: y.sum() / 9),
    "as long as a shard": lambda: Part(lambda y: y.mean(0), width=4),
    "pairs of rows": lambda: Part(lambda y: y @ y.t() / 9),
    "fixed batch size": lambda: Part(lambda y: y.view(8, 9)),
    "random": lambda: Part(lambda y: y.mean() * torch.rand(()).item()),
}


@pytest.mark.parametrize("case", SPLIT)
def test_calls_by_rows_are_split(devices, case):
    seen = []
    assert_like_one_device(manual_script(*SPLIT[case], seen), devices)
    assert seen[0] == set(devices)


@pytest.mark.parametrize("case", WHOLE)
def test_calls_with_other_arguments_match_one_device(devices, case):
    assert_like_one_device(manual_script(*WHOLE[case]), devices)


@pytest.mark.parametrize("case", UNBATCHED)
def test_a_submodule_that_does_not_work_by_rows_gets_the_whole_batch(devices, case):
    assert_like_one_device(manual_script(UNBATCHED[case], lambda part, x: part(x)), devices)


@pytest.mark.parametrize("edit", [lambda data: data["x"].mul_(2), lambda data: data.update(x=data["x"] * 2)])
def test_a_submodules_edits_of_its_arguments_reach_the_step(devices, edit):
    class Editing(nn.Linear):
        def forward(self, data):
            edit(data)
            return super().forward(data["x"])

    script = manual_script(lambda: Editing(5, 5), lambda part, x: part(data := {"x": x}) + data["x"])
    assert_like_one_device(script, devices)


def test_a_failing_step_raises_its_own_error_and_leaves_no_trace(devices):
    part = nn.Linear(4, 9)
    with pytest.raises(RuntimeError, match="8x5 and 4x9"):
        run(manual_script(lambda: part, lambda part, x: part(x)), 2)
    assert b"dp_patch" not in pickle.dumps(vars(part))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_submodule_that_the_step_checkpoints_recomputes_with_the_same_dropout(devices, reentrant):
    def use(part, x):
        return checkpoint(lambda rows: part(rows).tanh(), x.clone().requires_grad_(), use_reentrant=reentrant)

    def outcome(use):
        return run(manual_script(lambda: nn.Sequential(nn.Linear(5, 9), nn.Dropout()), use), len(devices))

    assert_equal(outcome(use), outcome(lambda part, x: part(x).tanh()))


def test_noise_that_the_step_draws_is_shared_out(devices):
    seen = []
    run(manual_script(lambda: nn.Linear(5, 9), lambda part, x: part(torch.randn(8, 5, device=x.device)), seen), 2)
    assert seen == [set(devices)]
