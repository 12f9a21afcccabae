"""`verify` tells whether a wrapped call equals one device's, names where it does not, and changes nothing."""

import copy
import os
import random
import threading
import time
from collections import OrderedDict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import FEATURES, ROWS, WIDTH, assert_equal, model_with, rows
from scripts import OwnForward, each, on_devices, put, warns_once
from torch import nn
from torch.nn.parallel import data_parallel
from torch.utils.checkpoint import checkpoint

import dp_patch

in_both_modes = pytest.mark.parametrize("mode", ["replicas", "exact"])


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, h):
        return self.function(h)


def layers(**middle):
    middle = {name: own if isinstance(own, nn.Module) else Applies(own) for name, own in middle.items()}
    return nn.Sequential(OrderedDict(first=nn.Linear(FEATURES, WIDTH), **middle, last=nn.Linear(WIDTH, 2))).cuda()


def verify(net, devices, mode, *args, wrapper=nn.DataParallel):
    with dp_patch.enabled(mode=mode):
        return dp_patch.verify(wrapper(net, devices), *args or [rows()])


def assert_says(report, *fragments):
    assert not report
    assert [fragment for fragment in fragments if fragment not in str(report)] == [], report


def centre(h):
    return h - h.mean(0)


def test_batch_norm_is_named_on_replicas_and_agrees_in_an_exact_call(devices):
    net = layers(drop=nn.Dropout(), whiten=nn.BatchNorm1d(WIDTH))
    report = verify(net, devices, "replicas")
    assert_says(report, "(BatchNorm1d): the output of `whiten` differs", 'mode="exact"', "state: `whiten.running_mean`")
    assert report.module == "whiten"
    report = verify(net, devices, "exact")
    assert report and report.module is None and "outputs, gradients and state" in str(report)


def test_a_module_s_own_code_is_named_and_not_the_next_layer(devices):
    block = model_with(lambda self, x: self.layer(centre(x)))
    report = verify(nn.Sequential(OrderedDict(block=block)), devices, "replicas")
    assert_says(report, "`block` (Model): what is passed to `block.layer` differs")


class CentresItsGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, h: h.clone())
    backward = staticmethod(lambda ctx, gradient: centre(gradient))


DIFFERENCES = {
    "state alone": (lambda self, x: (put(self, "rows", len(x)), self.layer(x))[1], f"`rows` is {ROWS // 2}"),
    "gradients alone": (lambda self, x: CentresItsGradient.apply(self.layer(x)), "shows in `layer`"),
    "a scalar output": (lambda self, x: self.layer(x).mean(), "shape (2,), and on one device a float64 tensor"),
    "a field of an output": (lambda self, x: {"a": [x, centre(x)]}, "`output['a'][1]` differs"),
    "a reversed batch": (lambda self, x: self.layer(x).flip(0), "`output` differs"),
    "one part in a thousand": (lambda self, x: self.layer(x) + 0.02 * x.mean(), "`output` differs"),
    "a failure": (lambda self, x: self.layer(x).view(ROWS, WIDTH), "works on one device, but fails"),
}


@pytest.mark.filterwarnings("ignore:Was asked to gather")
@each("difference", DIFFERENCES)
def test_each_kind_of_difference_is_found_and_an_exact_call_has_none(devices, difference):
    forward, text = difference
    assert_says(verify(model_with(forward), devices[:2], "replicas"), text, 'mode="exact"')
    assert (report := verify(model_with(forward), devices, "exact")), report


def attend(h):
    heads = h.view(len(h), 1, 3, 3)
    return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3).flatten(1)


def redraw_until_small(h):
    noise = torch.rand_like(h)
    while noise.max() > 0.9:
        noise = torch.where(noise > 0.9, torch.rand_like(h), noise)
    return h + noise


DROPOUT = {
    "dropout": lambda h: F.dropout(h, 0.3),
    "heavy dropout in place": lambda h: F.dropout(h.clone(), 0.8, inplace=True),
    "channel dropout": lambda h: F.dropout1d(h.view(-1, 3, 3)).flatten(1),
    "attention dropout": attend,
    "the fused kernel": lambda h: torch.native_dropout(h, 0.3, True)[0],
    "checkpointed dropout": lambda h: checkpoint(lambda h: F.dropout(h).square(), h, use_reentrant=False),
    "a dropped path": lambda h: h * h.new_empty(len(h), 1).bernoulli_(0.7).div_(0.7),
}
# An exact call draws these on device 0, and so gets one device's numbers.
SEEDED_ALIKE = {
    "a sample": lambda h: torch.distributions.Normal(h, 1).rsample(),
    "noise made from a shape": lambda h: h + torch.randn(len(h), WIDTH, device=h.device),
    "noise from the host": lambda h: h + torch.randn(len(h), WIDTH).to(h.device),
    "time first": lambda h: h + torch.randn(3, len(h), WIDTH, device=h.device).sum(0),
    "one draw for all rows": lambda h: h * torch.rand(()).item(),
    "a rejection loop": redraw_until_small,
    "a draw after dropout": lambda h: F.dropout(h, 0.1) * torch.rand((), device=h.device),
    "a draw after declared dropout": lambda h: (
        dp_patch.rowwise(lambda h: F.dropout(h))(h) * torch.rand((), device=h.device)
    ),
    "a mask of coins": lambda h: h.masked_fill(torch.empty_like(h).bernoulli_(0.6).bool(), 0),
    "a choice of function": lambda h: random.choice([torch.sin, torch.cos, torch.tanh])(h),
    "Python's": lambda h: h * random.uniform(1, 2),
    "NumPy's": lambda h: h + torch.tensor(np.random.randn(len(h), WIDTH) * np.random.beta(2, 2)).to(h),
}


def assert_agrees(report):
    assert report and "Not compared" not in str(report), report


def assert_not_compared(report, *fragments):
    assert_says(report, "not compared", *fragments)
    assert report.module is None


@on_devices(3)
@in_both_modes
@each("noise", DROPOUT)
def test_dropout_is_no_difference_and_hides_none(devices, mode, noise):
    assert_agrees(verify(layers(noise=noise), devices, mode))
    wrong = dp_patch.rowwise(lambda h: centre(h))
    assert verify(layers(noise=noise, wrong=wrong), devices, mode).module == "wrong"


@on_devices(3)
@each("noise", SEEDED_ALIKE)
def test_noise_that_is_seeded_alike_is_no_difference_and_hides_none(devices, noise):
    assert_agrees(verify(layers(noise=noise), devices, "exact"))
    wrong = dp_patch.rowwise(lambda h: centre(h))
    assert verify(layers(noise=noise, wrong=wrong), devices, "exact").module == "wrong"


@pytest.mark.distinct_devices
@pytest.mark.parametrize(
    ("mode", "noise"),
    [
        ("replicas", SEEDED_ALIKE["a sample"]),
        ("replicas", SEEDED_ALIKE["NumPy's"]),
        ("replicas", lambda h: h[torch.randperm(len(h))]),
        ("exact", lambda h: h * torch.bernoulli(h.detach().sigmoid())),
    ],
)
def test_noise_that_cannot_be_seeded_alike_is_no_fault_and_no_pass(devices, mode, noise):
    assert_not_compared(verify(layers(noise=noise), devices, mode), "`noise`", "seeded alike")
    assert verify(layers(wrong=dp_patch.rowwise(lambda h: centre(h)), noise=noise), devices, mode).module == "wrong"


def test_noise_from_outside_is_no_fault_and_no_pass(devices):
    from_outside = layers(noise=lambda h: h * torch.tensor(list(os.urandom(WIDTH))).to(h))
    assert_not_compared(verify(from_outside, devices, "exact"), "cannot be repeated")


@pytest.mark.parametrize("filler", [-1e9, -1e4, -torch.inf])
def test_masked_entries_hide_no_difference(devices, filler):
    def forward(self, x):
        logits = centre(self.layer(x))
        return logits.masked_fill(torch.arange(WIDTH, device=x.device) % 2 == 0, filler).log_softmax(1)

    with torch.no_grad():
        assert not verify(model_with(forward), devices, "replicas")
        assert verify(model_with(forward), devices, "exact")


def test_what_each_replica_has_kept_from_earlier_calls_counts(patched):
    def forward(self, x):
        self.first_mean = x.mean(0) if self.first_mean is None else self.first_mean
        return self.layer(x - self.first_mean)

    model = nn.DataParallel(model_with(forward, first_mean=None), patched)
    with warns_once("first_mean"):
        model(rows())
    assert not dp_patch.verify(model, rows())


@in_both_modes
def test_autocast_inside_the_model_lazy_layers_and_torchscript_are_no_difference(devices, mode):
    inner = nn.Linear(WIDTH, WIDTH)
    narrow = model_with(torch.autocast("cuda")(lambda self, x: self.inner(self.layer(x)).float()), inner=inner)
    assert (report := verify(narrow, devices, mode)), report
    assert (report := verify(layers(lazy=nn.LazyBatchNorm1d()), devices, "exact")), report
    if hasattr(torch.jit, "script"):
        assert "gradients" in str(verify(torch.jit.script(layers()), devices, mode))


@pytest.mark.parametrize("around", [torch.enable_grad, torch.autograd.graph.save_on_cpu])
def test_an_output_that_cannot_be_differentiated_is_still_compared(devices, around):
    with around():
        report = verify(layers(edited=lambda h: h.exp().add_(1)), devices, "replicas")
    assert report and "Gradients were not compared" in str(report)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="simulated devices compile nothing")
def test_functions_are_still_compiled_afterwards(devices):
    graphs = []
    compiled = torch.compile(lambda x: x.sin(), backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert verify(layers(compiled=compiled), devices, "replicas")
    compiled(torch.ones(2))
    assert graphs


def test_a_wrong_rowwise_declaration_gets_its_own_remedy(devices):
    assert_says(verify(layers(wrong=dp_patch.rowwise(lambda h: centre(h))), devices, "exact"), "dp_patch.rowwise")


def test_a_narrow_type_raises_no_alarm_and_hides_no_fault(devices):
    with torch.autocast("cuda", dtype=torch.bfloat16):
        assert verify(layers(whiten=nn.BatchNorm1d(WIDTH)), devices, "exact")
        assert not verify(layers(whiten=nn.BatchNorm1d(WIDTH)), devices, "replicas")


def test_a_deep_net_that_magnifies_rounding_agrees(devices):
    blocks = [own for _ in range(40) for own in (nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU())]
    assert (report := verify(layers(deep=nn.Sequential(*blocks)), devices, "exact")), report


@in_both_modes
@pytest.mark.slow
def test_nothing_is_changed(devices, mode):
    teacher, own_generator = nn.Linear(WIDTH, WIDTH), torch.Generator().manual_seed(1)

    def forward(self, x):
        self.calls += 1
        self.layer.weight.uses.append(1)
        self.seen.append(random.random() + np.random.rand() + torch.rand((), generator=own_generator).item())
        self.features = self.normalize(F.dropout(self.layer(x.mul_(2) if mode == "exact" else x)))
        return teacher(self.features.cpu()).to(x.device)

    net = model_with(forward, norm=nn.BatchNorm1d(WIDTH), calls=0, seen=[])
    net.normalize = lambda h: net.norm(h)
    net.layer.weight.uses = []
    source = rows().requires_grad_()
    net(source * 1).sum().backward()
    x = source * 1

    def everything():
        gradients = [weight.grad for weight in (*net.parameters(), *teacher.parameters(), source)]
        generators = [torch.get_rng_state(), own_generator.get_state(), *map(torch.cuda.get_rng_state, devices)]
        others = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
        return copy.deepcopy([net.state_dict(), net.calls, net.seen, x.detach(), gradients, generators, others])

    before = everything()
    assert "fails" not in str(verify(net, devices, mode, x))
    assert_equal(everything(), before, exact=True)
    assert net.layer.weight.uses == [1]
    assert dp_patch.explain(net).calls == 0


def test_a_warning_is_left_for_the_real_call(patched):
    model = nn.DataParallel(model_with(lambda self, x: (put(self, "total", x.sum().item()), x)[1]), patched)
    assert not dp_patch.verify(model, rows())
    with warns_once("`total`"):
        model(rows())


def test_zero_gradients_of_unused_weights_are_no_difference(devices):
    report = verify(model_with(lambda self, x: self.layer(x), spare=nn.Linear(2, 2)), devices, "replicas")
    assert_agrees(report)


def test_without_gradients_outputs_and_state_are_compared(devices):
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            report = verify(layers(drop=nn.Dropout()), devices, "exact")
            assert report and "the outputs and state" in str(report)
            assert not verify(layers(centre=centre), devices, "replicas")


def test_a_subclass_a_wrapped_part_and_a_bare_model_can_be_verified(patched):
    net = layers(drop=nn.Dropout(), centre=centre)
    assert verify(net, patched, "auto", wrapper=OwnForward).module == "centre"
    assert dp_patch.verify(nn.Sequential(nn.DataParallel(net, patched)), rows()).module == "0.module.centre"
    if torch.cuda.device_count() > 1:
        assert dp_patch.verify(net, rows()).module == "centre"


@pytest.mark.distinct_devices
def test_with_dp_patch_disabled_it_judges_stock(devices):
    assert dp_patch.verify(nn.DataParallel(layers(noise=DROPOUT["dropout"]), devices), rows())
    counts = model_with(lambda self, x: (put(self, "calls", self.calls + 1), x)[1], calls=0)
    assert_says(dp_patch.verify(nn.DataParallel(counts, devices), rows()), "stock", "`calls` is 0", "use dp_patch")


def too_large(h):
    if len(h) == ROWS:
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
    return h


def test_what_stands_in_the_way_is_named_with_its_remedy(devices):
    assert_says(verify(layers(large=too_large), devices, "auto"), "does not fit on one device", "smaller batch")
    net = layers()
    assert_says(verify(net, devices[:1], "auto"), "one device anyway", "device_ids=[0, 0]")
    assert_says(verify(net, devices, "auto", rows(ROWS, 5)), "fails on one device", "RuntimeError")
    assert_says(verify(net, devices, "auto", rows(1)), "one row runs on one device")
    net.last.lock = threading.Lock()
    assert_says(verify(net, devices, "auto"), "cannot be copied", "_thread.lock", "__getstate__")
    with pytest.raises(TypeError, match="Pass the model itself"):
        dp_patch.verify(net.forward, rows())


@in_both_modes
@pytest.mark.slow
def test_no_copy_keeps_device_memory(simulation, mode):
    net, x = layers(whiten=nn.BatchNorm1d(WIDTH)), rows()
    net.itself = net.forward
    before = list(map(torch.cuda.memory_allocated, range(4)))
    verify(net, list(range(4)), mode, x)
    assert list(map(torch.cuda.memory_allocated, range(4))) == before


# Rounding


def at_the_mean(dtype):
    """A batch whose first row is the mean of all, so that rounding decides on which side of it that row falls."""
    x = rows(48).to(dtype)
    x[0] = x[1:].mean(0)
    return x


def dead_channels():
    layer = nn.Linear(FEATURES, 4)
    nn.init.zeros_(layer.weight)
    return nn.Sequential(layer, nn.BatchNorm1d(4), nn.ReLU())


ON_THE_BRINK = {
    "a ReLU": lambda: nn.Sequential(nn.Linear(FEATURES, 2), nn.BatchNorm1d(2), nn.ReLU()),
    "a step": lambda: model_with(lambda self, x: (h := self.layer(x)) * (h > h.mean(0))),
    "dead channels": dead_channels,
    "an output that is zero": lambda: model_with(lambda self, x: centre(self.layer(x)).sum(0)),
}


@on_devices(3)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@each("build", ON_THE_BRINK)
@pytest.mark.slow
def test_what_rounding_decides_is_no_fault(devices, build, dtype):
    for _ in range(3):
        assert_agrees(verify(build().to("cuda", dtype), devices, "exact", at_the_mean(dtype)))


def deep_blocks(count):
    return nn.Sequential(
        *(own for _ in range(count) for own in (nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU()))
    )


@pytest.mark.slow
def test_a_fault_is_found_and_named_where_rounding_leaves_no_digit(devices):
    wrong = dp_patch.rowwise(lambda h: h + 0.01 * h.mean(0))
    with torch.autocast("cuda", dtype=torch.bfloat16):
        assert_agrees(verify(layers(deep=deep_blocks(25)), devices, "exact"))
        assert verify(layers(deep=deep_blocks(25), wrong=wrong), devices, "exact").module == "wrong"


def test_a_nan_that_only_a_narrow_type_has_does_not_pass(devices):
    wrong = dp_patch.rowwise(lambda h: h * torch.nan if h.dtype is torch.bfloat16 and len(h) < ROWS else h)
    with torch.autocast("cuda", dtype=torch.bfloat16):
        assert_not_compared(verify(layers(wrong=wrong), devices, "exact"), "narrow type")


def test_a_model_that_refuses_float64_is_not_compared_where_that_is_needed(devices):
    def narrow_only(h):
        assert h.dtype is torch.float32
        return h

    assert_agrees(verify(layers(kernel=narrow_only), devices, "replicas"))
    assert_not_compared(verify(layers(kernel=narrow_only, centre=centre), devices, "replicas"), "float64", "`output`")


@pytest.mark.parametrize(("middle", "runs"), [(torch.tanh, 2), (dp_patch.rowwise(lambda h: centre(h)), 6)])
def test_the_forward_runs_twice_if_all_agrees_and_six_times_at_most(devices, middle, runs):
    seen = []
    verify(model_with(lambda self, x: (seen.append(1), middle(self.layer(x)))[1]), devices, "exact")
    assert len(seen) == runs


def test_a_model_that_casts_is_compared_in_float64_too(devices):
    def forward(self, x):
        h = self.layer(x.float())
        return torch.zeros(len(h), WIDTH, device=h.device).index_add_(
            0, torch.arange(len(h), device=h.device), h.float() + 0.02 * h.mean()
        )

    with torch.autocast("cuda", dtype=torch.bfloat16):
        assert not verify(model_with(forward), devices, "replicas")


@in_both_modes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_weights_that_the_forward_casts_to_a_narrow_type_are_no_fault(devices, mode, dtype):
    def forward(self, x):
        return F.linear(x.to(dtype), self.layer.weight.to(dtype), self.layer.bias.to(dtype)).float()

    assert_agrees(verify(model_with(forward), devices, mode))
    assert_agrees(verify(model_with(lambda self, x: checkpoint(forward, self, x, use_reentrant=False)), devices, mode))


def test_float32_inside_a_float64_model_is_no_fault(devices):
    net = layers(narrow=lambda h: centre(h.float()).double()).double()
    assert_agrees(verify(net, devices, "exact", rows().double()))


def test_gradients_that_overflow_float16_are_compared_in_float64(devices):
    def forward(self, x):
        return (h := self.layer(x)) + (h - h.detach()) * 6e4 * 6e4

    assert verify(model_with(forward).half(), devices, "exact", rows().half())


@in_both_modes
def test_small_values_are_compared_at_their_own_scale(devices, mode):
    wrong = dp_patch.rowwise(lambda h: centre(h))
    assert not verify(model_with(lambda self, x: wrong(self.layer(x)) * 1e-9), devices, mode)
    faint = dp_patch.rowwise(lambda h: CentresItsGradient.apply(h))
    net = model_with(lambda self, x: self.layer(x) + 1e-7 * faint(self.other(x)), other=nn.Linear(FEATURES, WIDTH))
    assert verify(net, devices, mode).module == "other"


# Noise


@in_both_modes
def test_a_recurrent_layer_s_dropout_is_no_difference_and_moves_no_generator(devices, mode):
    def forward(self, x):
        return self.steps(x)[0] * (torch.rand((), device=x.device) if mode == "exact" else 1)

    net = model_with(forward, steps=nn.GRU(FEATURES, 4, 2, batch_first=True, dropout=0.3))
    assert_agrees(verify(net, devices, mode, rows(ROWS, 2, FEATURES)))


@pytest.mark.distinct_devices
@pytest.mark.parametrize(("mode", "draw"), [("exact", torch.rand_like), ("replicas", F.dropout)])
@pytest.mark.parametrize("is_reentrant", [True, False])
def test_a_checkpoint_s_draws_are_repeated_and_hide_no_gradient(devices, mode, draw, is_reentrant):
    def noise(h):
        return checkpoint(lambda h: h * draw(h), h, use_reentrant=is_reentrant)

    assert_agrees(verify(layers(noise=noise), devices, mode))
    wrong = dp_patch.rowwise(lambda h: CentresItsGradient.apply(h))
    assert_says(verify(layers(noise=noise, wrong=wrong), devices, mode), "is not one device's")


DRAWS_FROM_THE_BATCH = {
    "probabilities": lambda h: torch.multinomial(centre(h).softmax(1), 1),
    "a mean": lambda h: torch.normal(centre(h), 1.0),
    "a number": lambda h: torch.empty_like(h).normal_(0, h.std().item()),
    "a bound": lambda h: h[torch.randint(len(h), (len(h),), device=h.device)],
    "NumPy's": lambda h: torch.tensor(np.random.normal(0, h.std().item(), h.shape)).to(h),
    "a mask of coins": lambda h: centre(h).masked_fill(torch.empty_like(h).bernoulli_(0.6).bool(), 0),
}


@each("draw", DRAWS_FROM_THE_BATCH)
def test_a_draw_that_depends_on_the_batch_does_not_pass_on_replicas(devices, draw):
    net = model_with(lambda self, x: draw(self.layer(x).detach()))
    assert not verify(net, devices, "replicas")
    assert verify(net, devices, "exact").module is None


def test_a_clock_in_the_state_is_mentioned(devices):
    net = model_with(lambda self, x: (put(self, "started", time.perf_counter_ns()), self.layer(x))[1])
    report = verify(net, devices, "exact")
    assert report and "Not compared, since it never repeats or cannot be looked into: `started`" in str(report)


# What is not compared does not pass

NO_NUMBERS = {
    "NaN": (lambda self, x: self.layer(x) * torch.nan, "NaN or infinite values in `output`"),
    "infinity": (lambda self, x: self.layer(x).detach().abs() / 0, "NaN or infinite values in `output`"),
    "one output of two": (lambda self, x: (self.layer(x), x * torch.nan), "values in `output[1]`"),
    "gradients": (lambda self, x: (self.layer(x) * 0).sqrt(), "the gradient of `layer.weight`"),
    "state": (lambda self, x: (put(self, "kept", self.layer.bias.detach() * torch.nan), x)[1], "values in `kept`"),
    "nothing": (lambda self, x: (self.layer(x), None)[1], "returns nothing and changes nothing"),
}


@in_both_modes
@each("case", NO_NUMBERS)
def test_results_without_numbers_do_not_pass(devices, mode, case):
    assert_says(verify(model_with(case[0]), devices, mode), case[1])


def test_a_placeholder_and_some_nan_stand_in_nobody_s_way(devices):
    net = model_with(lambda self, x: (self.layer(x), x.log()), best=torch.inf, unset=torch.full((2,), torch.nan))
    assert_agrees(verify(net, devices, "exact"))


def test_an_output_that_cannot_be_read_does_not_pass(devices):
    net = model_with(lambda self, x: (x, (row for row in self.layer(x))))
    assert_says(verify(net, devices, "exact"), "cannot look into `output[1]`")


class Helper:
    def __init__(self, value):
        self.value = value

    def __call__(self):
        return self.value


HIDING_PLACES = {
    "objects in objects": lambda h: SimpleNamespace(a=SimpleNamespace(b=SimpleNamespace(c=h))),
    "a callable object": Helper,
    "a closure": lambda h: lambda: h,
    "a deque": lambda h: deque([h]),
    "an object as a key": lambda h: {object(): h, object(): 0},
}


@each("hide", HIDING_PLACES)
def test_results_are_compared_wherever_they_lie(devices, hide):
    for function, agrees in ((centre, True), (dp_patch.rowwise(lambda h: centre(h)), False)):
        returns = model_with(lambda self, x: (x, hide(self.function(self.layer(x)))), function=function)
        keeps = model_with(lambda self, x: put(self, "kept", hide(self.function(self.layer(x)))), function=function)
        assert [bool(verify(net, devices, "exact")) for net in (returns, keeps)] == [agrees] * 2


@in_both_modes
def test_the_gradient_of_a_stored_loss_is_compared(devices, mode):
    wrong = dp_patch.rowwise(lambda h: CentresItsGradient.apply(h))
    net = model_with(lambda self, x: (put(self, "penalty", wrong(self.layer(x))), x)[1])
    assert_says(verify(net, devices, mode), "the gradient of `layer.weight`")


def test_large_outputs_do_not_drown_the_gradient_of_a_loss(devices):
    wrong = dp_patch.rowwise(lambda h: CentresItsGradient.apply(h))

    def forward(self, x):
        h = self.layer(x)
        return h.repeat(1, 300), wrong(h).square().mean()

    assert_says(verify(model_with(forward), devices, "exact", rows(200)), "gradients: ")


def test_gradients_are_compared_after_a_backward_inside_the_call(devices):
    def forward(self, x):
        self.other(x).sum().backward()
        return dp_patch.rowwise(lambda h: CentresItsGradient.apply(h))(self.layer(x))

    assert verify(model_with(forward, other=nn.Linear(FEATURES, 2)), devices, "exact").module == "layer"


EDITS = {
    "in place": (lambda batch: batch["x"].mul_(2), "`argument 0['x']` differs"),
    "a new key": (lambda batch: batch.update(doubled=batch["x"] * 2), "argument 0"),
    "a removed key": (lambda batch: batch.pop("extra"), "argument 0"),
}


@pytest.mark.distinct_devices
@pytest.mark.parametrize("extra_is_on_host", [False, True])
@each("edit", EDITS)
def test_edits_of_the_arguments_are_compared(devices, edit, extra_is_on_host):
    net = model_with(lambda self, batch: (edit[0](batch), self.layer(batch["x"]))[1])
    batch = {"x": rows(), "extra": rows().cpu() if extra_is_on_host else rows()}
    before = copy.deepcopy(batch)
    assert_says(verify(net, devices, "replicas", batch), "arguments: ", edit[1])
    assert_agrees(verify(net, devices, "exact", batch))
    assert_equal(batch, before, exact=True)


@pytest.mark.distinct_devices
@in_both_modes
def test_a_model_that_calls_the_functional_form_is_compared_with_one_device(devices, mode):
    def build(**middle):
        return model_with(lambda self, x: data_parallel(self.main, x, devices), main=layers(**middle))

    with dp_patch.enabled(mode=mode):
        assert dp_patch.verify(build(drop=nn.Dropout()), rows())
        assert dp_patch.verify(build(wrong=dp_patch.rowwise(lambda h: centre(h))), rows()).module == "main.wrong"


@pytest.mark.distinct_devices
def test_a_call_that_has_no_run_on_one_device_or_none_on_several_does_not_pass(patched):
    def by_hand(self, x):
        replicas = nn.parallel.replicate(self.main, patched)
        return nn.parallel.gather(nn.parallel.parallel_apply(replicas, nn.parallel.scatter(x, patched)), 0)

    loops = model_with(by_hand, main=layers(centre=centre))
    assert_says(dp_patch.verify(loops, rows()), "there is no run on one", "nn.DataParallel(part)")
    assert dp_patch.verify(nn.DataParallel(loops.main, patched), rows()).module == "centre"
    bypasses = model_with(lambda self, x: self.main.module(x), main=nn.DataParallel(layers(), patched))
    assert_says(dp_patch.verify(bypasses, rows()), "this call ran on one device")
    assert_says(dp_patch.verify(nn.Linear(FEATURES, 2), rows()), "Move the model to a GPU")


@pytest.mark.distinct_devices
def test_a_wrapper_that_the_forward_makes_is_compared_with_one_device(patched):
    wraps = model_with(lambda self, x: nn.DataParallel(self.main, patched)(x), main=layers(centre=centre))
    assert dp_patch.verify(wraps, rows()).module == "main.centre"


def test_a_checkpoint_around_a_wrapper_is_recomputed_on_one_device_too(by_default):
    part = nn.DataParallel(layers(), by_default)
    net = model_with(lambda self, x: checkpoint(self.part, x, use_reentrant=False), part=part)
    assert (report := dp_patch.verify(net, rows())) and "outputs, gradients and state" in str(report), report


def test_a_hook_on_the_wrapper_runs_on_one_device_too(patched):
    model = nn.DataParallel(layers(), patched)
    model.register_forward_hook(lambda module, args, output: output * 2)
    assert_agrees(dp_patch.verify(model, rows()))


# Advice


class OwnGather(nn.DataParallel):
    def gather(self, outputs, device):
        return super().gather(outputs, device)


class CallsSuper(nn.DataParallel):
    def forward(self, x):
        return super().forward(x)


@in_both_modes
@pytest.mark.parametrize(("wrapper", "mended"), [(OwnGather, nn.DataParallel), (OwnForward, CallsSuper)])
def test_a_wrapper_that_stays_on_replicas_is_told_what_to_change(devices, mode, wrapper, mended):
    report = verify(layers(centre=centre), devices, mode, wrapper=wrapper)
    assert_says(report, "(replicas)", "A subclass that runs the steps itself")
    assert_agrees(verify(layers(centre=centre), devices, "exact", wrapper=mended))
