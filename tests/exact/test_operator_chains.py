"""Random chains of operators, views, edits, hooks and draws give the same values and gradients, spread or plain."""

import random

import pytest
import torch
import torch.nn.functional as F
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


def _views_of_views(dice, tensor):
    for _ in range(dice.randint(2, 12)):
        axis = _axis(dice, tensor)
        tensor = dice.choice([tensor.movedim(axis, 0), tensor.unsqueeze(axis).squeeze(axis), tensor[...]])
    return _narrowed(dice, tensor)


def _hooked(dice, tensor):
    """A hook may change the gradient of a tensor that has not been used yet."""
    fresh, factor = tensor * 1, dice.choice([-1, 2])
    fresh.register_hook(lambda gradient: gradient * factor + gradient.mean())
    return fresh


def _watched(dice, tensor):
    if not tensor.is_leaf:  # asking renews an edited view's node, without which torch itself crashes here
        tensor.register_hook(lambda gradient: None)
    return tensor


def _without_gradients(dice, tensor):
    with torch.no_grad():
        return dice.choice(OPERATORS)(dice, tensor * 1) * 1


OPERATORS = [
    _views_of_views,
    _hooked,
    _watched,
    _without_gradients,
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


def run_chain(seed, first, skipped, operators=OPERATORS):
    """Every tensor of the chain. A plain run adds the steps that torch refuses to `skipped`."""
    pool, is_plain = [first], type(first) is torch.Tensor
    for step in range(STEPS):
        dice = random.Random(f"{seed} {step}")
        operands = [dice.choice(pool[-4:]), *([dice.choice(pool)] if dice.random() < 0.25 else [])]
        operator = dice.choice(operators if len(operands) == 1 else BINARY)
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
@pytest.mark.slow
def test_chains_equal_the_plain_run(start, exact):
    check(range(start, start + CHAINS), exact)


@pytest.mark.filterwarnings("ignore::dp_patch.DataParallelWarning")
def test_views_that_are_left_behind_are_found(exact, monkeypatch):
    monkeypatch.setattr(parts.Parts, "add_view", lambda self, view, step, **traits: view)
    with pytest.raises(AssertionError, match="seed"):
        check(range(4 * CHAINS), exact)


DRAWS = [
    lambda dice, a: F.dropout(a * 1, 0.3),
    lambda dice, a: F.dropout(a * 1, 0.3, inplace=True),
    lambda dice, a: a + torch.randn_like(a),
    lambda dice, a: a * torch.bernoulli(a.detach().sigmoid()),
    lambda dice, a: a * torch.empty_like(a).uniform_(),
]


@pytest.mark.filterwarnings("ignore::dp_patch.DataParallelWarning")
@pytest.mark.parametrize("start", range(0, 2 * CHAINS, CHAINS))
@pytest.mark.slow
def test_chains_repeat_their_draws_however_they_are_spread(start, exact):
    """Each chain is run from one generator state: along each axis, and once without gradients and so without hooks."""
    operators, model, drew = [*OPERATORS, *DRAWS * 3], nn.DataParallel(Runs(), exact), 0
    for seed in range(start, start + CHAINS):
        leaf, skipped, runs = torch.randn(SHAPE, dtype=torch.float64).cuda().requires_grad_(), set(), []
        run_chain(seed, leaf.clone(), skipped, operators)  # a step that torch refuses may have drawn already
        state = torch.cuda.get_rng_state()
        for axis in (None, 0, 1, 2):
            first = leaf.clone() if axis is None else spread(leaf, axis, exact)
            torch.cuda.set_rng_state(state)
            runs.append([own.detach().cpu() for own in model(run_chain, seed, first, skipped, operators)])
        drew += not torch.equal(state, torch.cuda.get_rng_state())
        torch.cuda.set_rng_state(state)
        hookless = [
            (lambda dice, a: a * 1) if own is _hooked else (lambda dice, a: a) if own is _watched else own
            for own in operators
        ]
        with torch.no_grad():
            runs.append([own.cpu() for own in model(run_chain, seed, spread(leaf, 0, exact), skipped, hookless)])
        for run in runs[1:]:
            assert_equal(run, runs[0], where=f"seed {seed}")
    assert drew > CHAINS / 2
