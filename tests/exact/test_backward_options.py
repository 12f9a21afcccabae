"""The options of `backward` and `autograd.grad`, towards a tensor that is spread."""

import pytest
import torch
from exact_kit import assert_exact, is_simulated, one_step, own_gradients, with_head
from helpers import rows

pytestmark = pytest.mark.devices(3)


def towards_it(h, scores):
    scores.square().sum().backward(inputs=[h], retain_graph=True)
    return h.grad


def batched(h, scores):
    if is_simulated(rows()):
        pytest.skip("the simulator cannot tell the device of a batched gradient")
    seeds = torch.stack([torch.ones(scores.shape), torch.randn(scores.shape)]).cuda()
    return torch.autograd.grad(scores, h, seeds, retain_graph=True, is_grads_batched=True)


def of_an_unused_one(h, scores):
    return torch.autograd.grad(scores.sum(), h * 2, retain_graph=True, materialize_grads=True)


def refused_for_an_unused_one(h, scores):
    with pytest.raises(RuntimeError, match="not have been used"):
        torch.autograd.grad(scores.sum(), h * 2, retain_graph=True)


@pytest.mark.parametrize("ask", [towards_it, batched, of_an_unused_one, refused_for_an_unused_one])
def test_gradients_of_a_spread_tensor(ask, devices):
    def forward(self, x):
        scores = self.head(h := self.layer(x))
        self.answer = ask(h, scores)
        return scores

    def script(wrap):
        net = with_head(forward)
        wrap(net)(rows()).sum().backward()
        return net.answer, own_gradients(net)

    assert_exact(script, devices)


@pytest.mark.parametrize("at_first", [True, False], ids=["frozen", "unfrozen"])
def test_a_weight_whose_flag_changes_between_two_uses(at_first, devices):
    def forward(self, x):
        self.layer.requires_grad_(at_first)
        first = self.layer(x)
        self.layer.requires_grad_(not at_first)
        scores = self.head(first * self.layer(x + 1))
        self.layer.requires_grad_(True)
        return scores

    assert_exact(one_step(forward), devices)
