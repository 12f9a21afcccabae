"""`explain` counts all the work and fits one screen, and a lopsided call warns once."""

import contextlib

import pytest
import torch
from exact_kit import with_head
from helpers import FEATURES, WIDTH, model_with, recorded_warnings, rows
from torch import nn

import dp_patch

COLUMNS = 27  # so that a product with the table is nine times the first layer's work


def product(hidden, table):
    return hidden @ table


WHOLE = {
    "an operator without a rule": lambda h, table: torch.ops.aten.mm.default(h, table),
    "one that consists of others": lambda h, table: torch.ops.aten.linear.default(h, table.t()),
    "a keyword without a rule": lambda h, table: torch.mm(h, table, out=h.new_empty(len(h), table.shape[1])),
    "TorchScript": lambda h, table: torch.jit.script(product)(h, table),
}


@pytest.mark.filterwarnings("ignore:.*jit.*")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("multiply", WHOLE.values(), ids=WHOLE)
def test_work_on_whole_tensors_counts_for_device_0(exact, multiply, mode):
    model = model_with(lambda self, x: multiply(self.layer(x), self.table), table=rows(WIDTH, COLUMNS))
    with mode():
        for _ in range(3):
            nn.DataParallel(model, exact)(rows())
    report = dp_patch.explain(model)
    assert report.shares == pytest.approx((0.95, 0.05))
    assert [(place.times, place.multiply_adds) for place in report.unshared] == [(3, 3 * 20 * WIDTH * COLUMNS)]
    assert "90.0% (3x)" in str(report)


OUT_OF_SIGHT = {
    "a covariance": torch.cov,
    "a power": lambda h: torch.linalg.matrix_power(h[:, None].expand(-1, WIDTH, -1), 2),
    "a transform": torch.vmap(lambda row: row[:, None] @ row[None].repeat(1, 5)),
}


@pytest.mark.parametrize("multiply", OUT_OF_SIGHT.values(), ids=OUT_OF_SIGHT)
def test_products_of_one_operand_and_under_a_transform_count_too(exact, multiply):
    model, x = model_with(lambda self, x: multiply(self.layer(x))), rows()
    with recorded_warnings():
        torch.testing.assert_close(nn.DataParallel(model, exact)(x), model(x))
    assert dp_patch.explain(model).shares[0] > 0.9


def test_the_work_of_a_rowwise_function_counts_for_all(exact):
    def forward(self, x):
        return WHOLE["an operator without a rule"](dp_patch.rowwise(self.layer.forward)(x), self.table)

    model = model_with(forward, table=rows(WIDTH, FEATURES))
    for _ in range(2):
        nn.DataParallel(model, exact)(rows())
    assert dp_patch.explain(model).shares == pytest.approx((0.75, 0.25))


class Unknown(nn.Linear):
    def forward(self, x):
        return torch.ops.aten.linear.default(x, self.weight)


def lopsided():
    return model_with(lambda self, x: self.wide(self.layer(x)), wide=Unknown(WIDTH, 2048))


def test_a_lopsided_call_warns_once_and_its_remedies_work(exact):
    model, x = lopsided(), rows(256)
    with recorded_warnings() as messages:
        for _ in range(2):
            nn.DataParallel(model, exact)(x)
    (message,) = messages
    assert all(words in message for words in ("100% of", "in `wide`", "rowwise()", 'mode="replicas"')), message

    declared = lopsided()
    dp_patch.rowwise(declared.wide)
    nn.DataParallel(declared, exact)(x)
    assert dp_patch.explain(declared).shares == pytest.approx((0.5, 0.5))
    with dp_patch.enabled(mode="replicas"):
        torch.testing.assert_close(nn.DataParallel(model, exact)(x), model(x))


def test_work_that_no_way_could_share_out_does_not_warn(exact):
    one_row = model_with(lambda self, x: self.wide(x), wide=nn.Linear(FEATURES, 1 << 20))
    from_weights = model_with(
        lambda self, x: self.layer(x) + (self.a.weight @ self.a.weight).mean(), a=nn.Linear(199, 199)
    )
    for model, x in ((one_row, rows(1)), (from_weights, rows())):
        nn.DataParallel(model, exact)(x)
        assert dp_patch.explain(model).shares[0] > 0.99


def test_the_printed_report_fits_a_screen_and_the_fields_keep_everything(exact):
    layers = nn.ModuleDict({f"{'long_' * 20}layer_{size}": Unknown(WIDTH, size) for size in range(1, 41)})
    model = with_head(lambda self, x: [layer(self.layer(x)) for layer in self.layers.values()], layers=layers)
    with contextlib.suppress(dp_patch.DataParallelWarning):
        nn.DataParallel(model, exact)(rows())
    report = dp_patch.explain(model)
    lines = str(report).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 120
    assert len(report.gathers) == len(report.unshared) == 40
    assert "layer_40 " in lines[3] and "36 more" in str(report)
