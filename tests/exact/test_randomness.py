"""Random operators give one device's distribution. No two rows get the same draw, and a seed repeats a run."""

import pytest
import torch
import torch.nn.functional as F
from exact_kit import is_spread
from helpers import ROWS, assert_equal, model_with, rows
from torch import nn

pytestmark = pytest.mark.devices(4)

DRAWS = {
    "dropout": F.dropout,
    "dropout in place": lambda ones: F.dropout(ones, inplace=True),
    "channel dropout": lambda ones: F.dropout1d(ones[..., None]),
    "randn_like": torch.randn_like,
    "uniform_": lambda ones: ones.uniform_(),
    "bernoulli": lambda ones: torch.bernoulli(ones / 2),
    "normal": lambda ones: torch.distributions.Normal(ones, ones).sample(),
    "multinomial": lambda ones: torch.multinomial(ones, 30, replacement=True),
    "gumbel_softmax": F.gumbel_softmax,
    "attention": lambda ones: F.scaled_dot_product_attention(*[ones.view(-1, 1, 100, 2)] * 3, dropout_p=0.5),
}


def drawn(draw, devices):
    def forward(self, x):
        return [draw(torch.ones_like(self.layer(x)[:, :1].repeat(1, 200))) for _ in range(2)]

    return nn.DataParallel(model_with(forward), devices)(rows())


@pytest.mark.parametrize("name", DRAWS)
def test_rows_differ_and_a_seed_repeats_them(name, exact):
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws = drawn(DRAWS[name], exact)
        assert all(map(is_spread, draws))
        runs.append(torch.cat([own.cpu() for own in draws]).flatten(1).float())
    assert_equal(runs[1], runs[0], exact=True)
    assert len(torch.cat(runs[1:]).unique(dim=0)) == 4 * ROWS
    expected = DRAWS[name](torch.ones(2 * ROWS, 200)).float()
    assert abs(runs[0].mean() - expected.mean()) < 0.2 * expected.std()
    assert 0.8 < runs[0].std() / expected.std() < 1.25


def test_rows_that_are_all_on_other_devices_get_fresh_draws(exact):
    first, second = drawn(lambda ones: torch.rand_like(ones[ROWS // 2 :]), exact)
    assert not torch.equal(first, second)


@pytest.mark.distinct_devices
def test_the_other_devices_generators_are_left_as_they_were(exact):
    before = torch.cuda.get_rng_state(1)
    drawn(F.dropout, exact)
    assert torch.equal(torch.cuda.get_rng_state(1), before)


def test_a_generator_that_is_given_draws_one_devices_numbers(exact):
    def draw(ones):
        return ones.normal_(generator=torch.Generator("cuda").manual_seed(3))

    assert_equal(drawn(draw, exact)[0], draw(torch.ones(ROWS, 200).cuda()), exact=True)
