"""`verify` tells whether a wrapped call equals one device's, names where it does not, and changes nothing."""

import copy
import os
import random
import threading
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import FEATURES, ROWS, WIDTH, assert_equal, model_with, rows
from scripts import OwnForward, each, on_devices, put, warns_once
from torch import nn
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
    report = verify(net, devices, "auto")
    assert_says(
        report, "`whiten` (BatchNorm1d): its output differs by up to", 'mode="exact"', "state: `whiten.running_mean`"
    )
    assert report.module == "whiten"
    report = verify(net, devices, "exact")
    assert report and report.module is None and "outputs, gradients and state" in str(report)


def test_a_module_s_own_code_is_named_and_not_the_next_layer(devices):
    block = model_with(lambda self, x: self.layer(centre(x)))
    report = verify(nn.Sequential(OrderedDict(block=block)), devices, "replicas")
    assert_says(report, "`block` (Model): what it passes to `block.layer` differs")


class CentresItsGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, h: h.clone())
    backward = staticmethod(lambda ctx, gradient: centre(gradient))


DIFFERENCES = {
    "state alone": (lambda self, x: (put(self, "rows", len(x)), self.layer(x))[1], f"`rows` is {ROWS // 2}"),
    "gradients alone": (lambda self, x: CentresItsGradient.apply(self.layer(x)), "shows in `layer`"),
    "a scalar output": (lambda self, x: self.layer(x).mean(), "shape (2,), and on one device a float32 tensor"),
    "a field of an output": (lambda self, x: {"a": [x, centre(x)]}, "`output['a'][1]` differs"),
    "a shuffled batch": (lambda self, x: self.layer(x)[torch.randperm(len(x), device=x.device)], "`output` differs"),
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


NOISE = {
    "dropout": lambda h: F.dropout(h, 0.3),
    "heavy dropout in place": lambda h: F.dropout(h.clone(), 0.8, inplace=True),
    "channel dropout": lambda h: F.dropout1d(h.view(-1, 3, 3)).flatten(1),
    "attention dropout": attend,
    "a sample": lambda h: torch.distributions.Normal(h, 1).rsample(),
    "noise made from a shape": lambda h: h + torch.randn(len(h), WIDTH, device=h.device),
    "noise from the host": lambda h: h + torch.randn(len(h), WIDTH).to(h.device),
    "time first": lambda h: h + torch.randn(3, len(h), WIDTH, device=h.device).sum(0),
    "one draw for all rows": lambda h: h * torch.rand(()).item(),
    "a choice": lambda h: h * torch.multinomial(h.softmax(1), 1),
    "rrelu": lambda h: F.rrelu(h, training=True),
    "a rejection loop": redraw_until_small,
    "checkpointed dropout": lambda h: checkpoint(lambda h: F.dropout(h).square(), h, use_reentrant=False),
    "Python's": lambda h: h * random.uniform(1, 2),
    "NumPy's": lambda h: h + torch.tensor(np.random.randn(len(h), WIDTH) * np.random.beta(2, 2)).to(h),
}


@on_devices(3)
@in_both_modes
@each("noise", NOISE)
def test_noise_is_no_difference_and_hides_none(devices, mode, noise):
    report = verify(layers(noise=noise), devices, mode)
    assert report and "Not compared" not in str(report), report
    wrong = dp_patch.rowwise(lambda h: centre(h))
    assert verify(layers(noise=noise, wrong=wrong), devices, mode).module == "wrong"


@pytest.mark.distinct_devices
def test_noise_that_cannot_be_given_to_both_runs_is_named(devices):
    recomputed = layers(noise=lambda h: checkpoint(lambda h: h * torch.rand_like(h), h, use_reentrant=True))
    assert (report := verify(recomputed, devices, "replicas")) and "Not compared" in str(report), report
    from_outside = layers(noise=lambda h: h * torch.tensor(list(os.urandom(WIDTH))).to(h))
    assert_says(verify(from_outside, devices, "replicas"), "two runs on one device differ as much", "eval()")
    shuffled = layers(noise=lambda h: h[torch.randperm(len(h))])
    assert_says(verify(shuffled, devices, "replicas"), "`noise`", "could not be given to both runs")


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


def test_an_output_that_cannot_be_differentiated_is_still_compared(devices):
    report = verify(layers(edited=lambda h: h.exp().add_(1)), devices, "replicas")
    assert report and "Gradients were not compared" in str(report)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="simulated devices compile nothing")
@pytest.mark.skipif(not hasattr(torch.compiler, "set_stance"), reason="this torch offers no way")
def test_functions_are_still_compiled_afterwards(devices):
    graphs = []
    compiled = torch.compile(lambda x: x.sin(), backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert verify(layers(compiled=compiled), devices, "replicas")
    compiled(torch.ones(2))
    assert graphs


def test_a_wrong_rowwise_declaration_gets_its_own_remedy(devices):
    assert_says(verify(layers(wrong=dp_patch.rowwise(lambda h: centre(h))), devices, "exact"), "dp_patch.rowwise")


def test_the_tolerance_suits_the_dtype(devices):
    def barely(h):
        return h + 1e-5 * h.mean(0)

    assert verify(layers(barely=barely), devices, "replicas")
    assert not verify(layers(barely=barely).double(), devices, "replicas", rows().double())
    with torch.autocast("cuda", dtype=torch.bfloat16):
        assert verify(layers(whiten=nn.BatchNorm1d(WIDTH)), devices, "exact")
        assert not verify(layers(whiten=nn.BatchNorm1d(WIDTH)), devices, "replicas")


def test_a_deep_net_that_magnifies_rounding_agrees(devices):
    blocks = [own for _ in range(40) for own in (nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU())]
    assert (report := verify(layers(deep=nn.Sequential(*blocks)), devices, "exact")), report


@in_both_modes
def test_nothing_is_changed(devices, mode):
    teacher, own_generator = nn.Linear(WIDTH, WIDTH), torch.Generator().manual_seed(1)

    def forward(self, x):
        self.calls += 1
        self.seen.append(random.random() + np.random.rand() + torch.rand((), generator=own_generator).item())
        self.features = self.normalize(F.dropout(self.layer(x.mul_(2) if mode == "exact" else x)))
        return teacher(self.features.cpu()).to(x.device)

    net = model_with(forward, norm=nn.BatchNorm1d(WIDTH), calls=0, seen=[])
    net.normalize = lambda h: net.norm(h)
    source = rows().requires_grad_()
    net(source * 1).sum().backward()
    x = source * 1

    def everything():
        gradients = [weight.grad for weight in (*net.parameters(), *teacher.parameters(), source)]
        generators = [torch.get_rng_state(), own_generator.get_state(), *map(torch.cuda.get_rng_state, devices)]
        others = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
        return copy.deepcopy([net.state_dict(), net.calls, net.seen, x.detach(), gradients, generators, others])

    before = everything()
    assert "nothing was compared" not in str(verify(net, devices, mode, x))
    assert_equal(everything(), before, exact=True)
    assert dp_patch.explain(net).calls == 0


def test_a_warning_is_left_for_the_real_call(patched):
    model = nn.DataParallel(model_with(lambda self, x: (put(self, "total", x.sum().item()), x)[1]), patched)
    assert not dp_patch.verify(model, rows())
    with warns_once("`total`"):
        model(rows())


def test_unused_weights_are_mentioned(devices):
    report = verify(model_with(lambda self, x: self.layer(x), spare=nn.Linear(2, 2)), devices, "replicas")
    assert report and "zero gradients, not None: `spare.weight`" in str(report)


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
    assert dp_patch.verify(nn.DataParallel(layers(noise=NOISE["a sample"]), devices), rows())
    counts = model_with(lambda self, x: (put(self, "calls", self.calls + 1), x)[1], calls=0)
    assert_says(dp_patch.verify(nn.DataParallel(counts, devices), rows()), "stock", "`calls` is 0", "dp_patch.enable")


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
    assert_says(verify(net, devices, "auto"), "cannot be copied", "`last.lock`", "__getstate__")
    with pytest.raises(TypeError, match="Pass the model itself"):
        dp_patch.verify(net.forward, rows())


@in_both_modes
def test_no_copy_keeps_device_memory(simulation, mode):
    net, x = layers(whiten=nn.BatchNorm1d(WIDTH)), rows()
    net.itself = net.forward
    before = list(map(torch.cuda.memory_allocated, range(4)))
    verify(net, list(range(4)), mode, x)
    assert list(map(torch.cuda.memory_allocated, range(4))) == before
