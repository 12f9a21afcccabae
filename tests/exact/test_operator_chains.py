"""Random chains of operators, views and in-place edits give the same values and gradients, spread or plain."""

import random

import pytest
import torch
from exact_kit import Runs, spread
from helpers import assert_equal
from torch import nn

from dp_patch._sharded import parts

pytestmark = pytest.mark.devices(3)

SHAPE, STEPS, CHAINS = (6, 4, 3), 14, 25


def _axis(dice, tensor):
    return dice.randrange(tensor.ndim)


def _narrowed(dice, tensor):
    axis = _axis(dice, tensor)
    start = dice.randrange(tensor.shape[axis])
    return tensor.narrow(axis, start, dice.randint(1, tensor.shape[axis] - start))


def _indexed(dice, tensor):
    choices = [slice(None), slice(None), slice(1, None), slice(None, None, 2), 0, -1, None, [0, 0]]
    return tensor[tuple(dice.choice(choices) for _ in range(dice.randint(1, tensor.ndim)))]


def _plain_like(tensor):
    return torch.arange(tensor.numel(), dtype=tensor.dtype).cos().view(tensor.shape).cuda()


def _assigned(dice, tensor, other):
    index = (slice(None),) * _axis(dice, tensor) + (dice.choice([0, slice(1, None), slice(0, 2), [0]]),)
    tensor[index] = dice.choice([lambda: 0.5, lambda: other.mean(), lambda: tensor[index] * 2])()
    return tensor


def _rule_less(tensor):
    return torch.special.bessel_j0(tensor.detach()) + tensor


OPERATORS = [
    _narrowed,
    _indexed,
    lambda dice, a: a.transpose(_axis(dice, a), _axis(dice, a)),
    lambda dice, a: a.unsqueeze(_axis(dice, a)),
    lambda dice, a: a.squeeze(),
    lambda dice, a: a.flatten(*sorted((_axis(dice, a), _axis(dice, a)))),
    lambda dice, a: a.reshape(dice.choice([2, 3, 4, 6]), -1),
    lambda dice, a: a.view(-1),
    lambda dice, a: a.contiguous(),
    lambda dice, a: a.detach(),
    lambda dice, a: a[None].expand(2, *a.shape).sum(0),
    lambda dice, a: a.clone(),
    lambda dice, a: a + 1,
    lambda dice, a: a.clone().tanh() * _plain_like(a),
    lambda dice, a: a.clone().cumsum(_axis(dice, a)),
    lambda dice, a: a - a.mean(_axis(dice, a), keepdim=True),
    lambda dice, a: a.sum(_axis(dice, a)),
    lambda dice, a: torch.cat([a, _plain_like(a), a], _axis(dice, a)),
    lambda dice, a: torch.stack([a, a * 2], _axis(dice, a)),
    lambda dice, a: a.clone() @ _plain_like(a.new_empty(a.shape[-1], 3)),
    lambda dice, a: a[_plain_like(a) > 0],
    lambda dice, a: _rule_less(a),
    lambda dice, a: a.mul_(1.5),
    lambda dice, a: a.add_(_plain_like(a)),
    lambda dice, a: a.cumsum_(_axis(dice, a)),
    lambda dice, a: a.masked_fill_(_plain_like(a) > 0.5, 0),
    lambda dice, a: a.transpose_(0, -1),
]
BINARY = [_assigned, lambda dice, a, b: a + b, lambda dice, a, b: a.add_(b * 2), lambda dice, a, b: a.copy_(b + 0)]


def run_chain(seed, first, skipped):
    """Every tensor of the chain. A plain run adds the steps that torch refuses to `skipped`."""
    pool, is_plain = [first], type(first) is torch.Tensor
    for step in range(STEPS):
        dice = random.Random(f"{seed} {step}")
        operands = [dice.choice(pool[-4:]), *([dice.choice(pool)] if dice.random() < 0.25 else [])]
        operator = dice.choice(OPERATORS if len(operands) == 1 else BINARY)
        if step in skipped:
            continue
        try:
            result = operator(dice, *operands)
        except (RuntimeError, IndexError):
            if not is_plain:
                raise
            skipped.add(step)
        else:
            if result.ndim and 0 < result.numel() < 2000:
                pool.append(result)
    return pool


def outcome(seed, devices, skipped):
    leaf = (
        torch.randn(SHAPE, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)).cuda().requires_grad_()
    )
    if devices is None:
        pool = run_chain(seed, leaf.clone(), skipped)
    else:
        pool = nn.DataParallel(Runs(), devices)(run_chain, seed, spread(leaf, seed % 3, devices), skipped)
    loss = sum((tensor * _plain_like(tensor)).sum() for tensor in pool)
    (gradient,) = torch.autograd.grad(loss, leaf)
    return [tensor.detach().cpu() for tensor in pool], gradient


def check(seeds, devices):
    compared = 0
    for seed in seeds:
        skipped = set()
        try:
            outcome(seed, None, skipped)
        except RuntimeError:  # older releases save more for backward, so more in-place edits spoil a graph
            continue
        assert_equal(outcome(seed, devices, skipped), outcome(seed, None, skipped), where=f"seed {seed}")
        compared += 1
    assert compared > len(seeds) / 2


@pytest.mark.filterwarnings("ignore::dp_patch.DataParallelWarning")
@pytest.mark.parametrize("start", range(0, 4 * CHAINS, CHAINS))
def test_chains_equal_the_plain_run(start, exact):
    check(range(start, start + CHAINS), exact)


@pytest.mark.filterwarnings("ignore::dp_patch.DataParallelWarning")
def test_views_that_are_left_behind_are_found(exact, monkeypatch):
    monkeypatch.setattr(parts.Parts, "add_view", lambda self, view, step, detached=False: view)
    with pytest.raises(AssertionError, match="seed"):
        check(range(4 * CHAINS), exact)
