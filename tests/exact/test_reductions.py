"""Totals over the split axis are rounded as one device's are."""

import pytest
import torch
from exact_kit import is_spread, spread

import dp_patch


@pytest.mark.devices(3)
@pytest.mark.parametrize("reduce", [torch.sum, torch.nansum, torch.mean])
@pytest.mark.parametrize(
    ("dtype", "values"),
    [(torch.float16, [3e4] * 3 + [-3e4] * 3 + [1, 2, 6]), (torch.bfloat16, [256, 256, 1, -256, -256, 0, 0, 0, 0])],
    ids=["overflow", "cancellation"],
)
def test_half_precision_total_is_rounded_once(reduce, dtype, values, exact):
    column = torch.tensor(values, dtype=dtype).cuda()
    torch.testing.assert_close(reduce(spread(column, 0, exact)), reduce(column))


def test_mean_of_ones_is_one_however_the_rows_are_dealt(simulation):
    # Simulated, since a GPU's own mean multiplies by a rounded reciprocal.
    with dp_patch.enabled(mode="exact"):
        means = {spread(torch.ones(count).cuda(), 0, [0, 1, 2]).mean().item() for count in range(3, 100)}
    assert means == {1}


def test_count_of_a_tensor_that_is_given_by_keyword(exact):
    tensor = spread(torch.ones(7, 2).cuda(), 0, exact)
    assert torch.numel(input=tensor) == 14
    assert is_spread(tensor + 1)


@pytest.mark.devices(3)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("order", [1, 2, 3])
def test_norm_and_its_derivatives_where_one_part_is_all_zeros(order, dtype, exact):
    def derivatives(prepare):
        leaf = torch.tensor([0, 0, 1, -2, 3, 0.5], dtype=dtype).cuda().requires_grad_()
        norm = prepare(leaf).norm(order)
        (slope,) = torch.autograd.grad(norm.square(), leaf, create_graph=True)
        return norm, slope, torch.autograd.grad(slope.sum(), leaf)

    tolerance = {"rtol": 0.05, "atol": 0.05} if dtype is torch.bfloat16 else {}
    torch.testing.assert_close(derivatives(lambda leaf: spread(leaf, 0, exact)), derivatives(torch.clone), **tolerance)
