"""Where a wrapped model is known to differ from one device, it differs as the manual says."""

import copy

import pytest
import torch
from helpers import FEATURES, WIDTH, assert_equal, model_with, rows
from scripts import on_devices, put, shard_sizes, warns_once
from torch import nn
from torch.utils.checkpoint import checkpoint

import dp_patch


@on_devices(2, 3)
@pytest.mark.distinct_devices
def test_what_depends_on_the_shard_is_device_0s(patched):
    def forward(self, x):
        self.rows += len(x)
        self.layer.codebook.lerp_(x.mean(0), 0.5)
        return self.norm(x)

    net = model_with(forward, rows=0, norm=nn.BatchNorm1d(FEATURES))
    net.layer.register_buffer("codebook", rows(1)[0])
    twin = copy.deepcopy(net)
    with warns_once("rows", '"sum"') if len(set(shard_sizes(patched))) > 1 else torch.no_grad():
        for x in (rows(), rows()):
            nn.DataParallel(net, patched)(x)
            twin(x[: shard_sizes(patched)[0]])
    assert_equal((net.rows, net.state_dict()), (twin.rows, twin.state_dict()))


@pytest.mark.parametrize("rule", ["auto", "first"])
def test_random_tensor_drawn_lazily_differs_per_device_unless_declared_first(patched, rule):
    def forward(self, x):
        if self.noise is None:
            self.noise = torch.randn(1, WIDTH).to(x.device)
        return self.noise

    net = model_with(forward, noise=None)
    dp_patch.declare(net, noise=rule)
    nn.DataParallel(net, patched)(rows())
    assert torch.equal(*nn.DataParallel(net, patched)(rows())) is (rule == "first")


def test_unused_parameter_gets_a_zero_gradient_and_a_frozen_one_none(patched):
    net = model_with(lambda self, x: self.layer(x), unused=nn.Linear(1, 1))
    net.layer.bias.requires_grad = False
    nn.DataParallel(net, patched)(rows()).sum().backward()
    assert net.unused.weight.grad.tolist() == [[0]] and net.layer.bias.grad is None


def test_reference_to_a_buffer_taken_outside_the_model_sees_the_update(patched):
    net = model_with(lambda self, x: x + put(self, "steps", self.steps + 1))
    net.register_buffer("steps", outside := torch.zeros(()).cuda())
    nn.DataParallel(net, patched)(rows())
    assert outside.item() == 1


@on_devices(3)
def test_hook_that_writes_into_an_outside_container_runs_once_per_device(patched):
    sizes, net = [], nn.Linear(FEATURES, WIDTH).cuda()
    net.register_forward_hook(lambda layer, args, out: sizes.append(len(out)))
    nn.DataParallel(net, patched)(rows())
    assert sorted(sizes) == sorted(shard_sizes(patched))


@pytest.mark.parametrize("writer", ["module hook", "checkpoint"])
def test_writes_to_replicas_during_backward_are_dropped(patched, writer):
    def forward(self, x):
        seen.append((self.layer.calls, self.layer.steps.item()))
        return checkpoint(self.layer, x, use_reentrant=True) if writer == "checkpoint" else self.layer(x)

    def count(layer, *ignored):
        layer.calls, layer.steps = layer.calls + 1, layer.steps + 1

    seen, net = [], model_with(forward)
    net.layer.calls = 0
    net.layer.register_buffer("steps", torch.zeros(()).cuda())
    net.layer.register_forward_pre_hook(count)
    if writer == "module hook":
        net.layer.register_full_backward_hook(count)
    for _ in range(3):
        nn.DataParallel(net, patched)(rows().requires_grad_()).sum().backward()
    assert seen == [(calls, calls) for calls in range(3) for _ in patched]
    assert (net.layer.calls, net.layer.steps.item()) == (3, 3)
