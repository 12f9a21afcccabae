"""A pass that is repeated from the same state of device 0's generator gets the same draws, however its tensors lie."""

import gc
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from exact_kit import Runs, Work, assert_exact, is_spread, one_step, own_gradients, spread, with_head
from helpers import ROWS, WIDTH, assert_equal, rows
from torch import nn
from torch.utils.checkpoint import checkpoint

import dp_patch

pytestmark = [pytest.mark.devices(3), pytest.mark.filterwarnings("ignore:.*gathered")]

DRAWS = {
    "dropout": F.dropout,
    "dropout in place": lambda x: F.dropout(x, inplace=True),
    "dropout of a transposed view": lambda x: F.dropout(x.transpose(0, 1)),
    "channel dropout": F.dropout1d,
    "alpha dropout": lambda x: F.alpha_dropout(x, training=True),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "randn_like": torch.randn_like,
    "uniform_": lambda x: x.uniform_(),
    "bernoulli": torch.bernoulli,
    "bernoulli_ by a tensor": lambda x: torch.empty_like(x).bernoulli_(x),
    "normal": lambda x: torch.normal(x, x),
    "multinomial": lambda x: torch.multinomial(x[:, 0], 30, replacement=True),
    "gumbel_softmax": F.gumbel_softmax,
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
}
# Each gives the same values, and leaves them in another way on the devices.
PLACEMENTS = {
    "plain": lambda x, devices: x.clone(),
    "along another axis": lambda x, devices: spread(x, 1, devices),
    "in more parts": lambda x, devices: torch.cat([spread(x[:7], 0, devices), spread(x[7:], 0, devices)]),
    "made whole": lambda x, devices: (own := spread(x, 0, devices), own.data_ptr())[0],
}


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("inside", [True, False], ids=["in a call", "after it"])
@pytest.mark.slow
def test_draws_do_not_depend_on_how_the_operand_lies(draw, placement, inside, exact):
    x, results = rows(ROWS, 6, 8).sigmoid(), []
    for operand in (spread(x, 0, exact), PLACEMENTS[placement](x, exact)):
        torch.manual_seed(1)
        results.append(nn.DataParallel(Runs(), exact)(DRAWS[draw], operand) if inside else DRAWS[draw](operand))
    assert_equal(*results)


@pytest.mark.parametrize("placement", ["plain", "in more parts", "made whole"])
def test_draws_of_a_rowwise_function_do_not_depend_on_how_the_batch_lies(placement, exact):
    x, results = rows(ROWS, 6), []
    for operand in (spread(x, 0, exact), PLACEMENTS[placement](x, exact)):
        torch.manual_seed(1)
        results.append(nn.DataParallel(Runs(), exact)(dp_patch.rowwise(torch.rand_like), operand))
    assert_equal(*results)


@pytest.mark.parametrize("disturb", [lambda h: h.register_hook(torch.neg), lambda h: h.grad_fn], ids=["hook", "node"])
def test_cached_gradients_get_the_masks_of_the_pass_without_gradients(disturb, exact):
    def forward(self, x):
        h = self.layer(x)
        if h.requires_grad:
            disturb(h)
        return F.dropout(self.head(F.dropout(h)))

    model, chunks = nn.DataParallel(with_head(forward), exact), [rows(), rows(), rows(ROWS - 3)]
    with torch.no_grad():
        passes = [(torch.cuda.get_rng_state(), model(chunk)) for chunk in chunks]
    for chunk, (state, first) in zip(chunks, passes, strict=True):
        torch.cuda.set_rng_state(state)
        with Work() as work:
            again = model(chunk)
        assert_equal(again, first)
        assert is_spread(again)
        work.assert_shared_by(exact)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("inside", [True, False], ids=["dropout in the model", "dropout after it"])
def test_checkpoint_around_the_wrapper_differentiates_the_masks_that_it_used(reentrant, inside, exact):
    net = with_head(lambda self, x: F.dropout(self.layer(x), 0.5, inside))
    model = nn.DataParallel(net, exact)
    for _ in range(3):
        net.zero_grad()
        x = rows().requires_grad_()
        output = checkpoint(lambda x: F.dropout(model(x), 0.5, not inside), x, use_reentrant=reentrant)
        output.sum().backward()
        assert_equal(net.layer.bias.grad, 2.0 * (output != 0).sum(0))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.slow
def test_checkpoint_around_the_wrapper_is_recomputed_once(nested, devices):
    def script(wrap):
        runs = []
        # The pause lets every device's backward thread arrive.
        net = with_head(lambda self, x: (runs.append(time.sleep(0.05)), self.layer(x).tanh())[1])
        model = wrap(net)
        inner = (lambda x: checkpoint(model, x, use_reentrant=False)) if nested else model
        for _ in range(2):  # the first begins before any call, and so before the patches
            gc.collect()
            checkpoint(lambda x: inner(x).sin(), rows().requires_grad_(), use_reentrant=False).sum().backward()
        return len(runs), own_gradients(net)

    assert_exact(script, devices)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("around", [True, False], ids=["around the wrapper", "in the model"])
def test_recomputation_runs_on_the_callers_streams(reentrant, around, exact):
    side, seen = torch.cuda.Stream(0), []

    def block(h):
        seen.append((torch.cuda.current_stream(0) == side, torch.cuda.current_device()))
        return net.head(h).tanh()

    def forward(self, h):
        for _ in range(8):
            h = block(h) if around else checkpoint(block, h, use_reentrant=reentrant)
        return h

    net, x = with_head(forward), rows(ROWS, WIDTH).requires_grad_()
    model = nn.DataParallel(net, exact)
    side.wait_stream(torch.cuda.current_stream(0))
    with torch.cuda.stream(side):
        (checkpoint(model, x, use_reentrant=reentrant) if around else model(x)).sum().backward()
    side.synchronize()
    assert seen == [(True, 0)] * 16


@pytest.mark.skipif(torch.__version__ < "2.8", reason="older releases do not show which checkpoints a call is inside")
def test_checkpoints_of_other_models_do_not_wait_for_each_other(exact):
    nn.DataParallel(with_head(lambda self, x: self.layer(x)), exact)(rows())
    gc.collect()
    both = threading.Barrier(2, timeout=20)

    def step():
        x = torch.ones(3, requires_grad=True)
        checkpoint(lambda x: (both.wait(), x.sin())[1], x, use_reentrant=False).sum().backward()

    other = threading.Thread(target=step)
    other.start()
    step()
    other.join()
    assert not both.broken


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoint_drops_the_same_places_of_a_weight_that_is_its_argument(reentrant, exact):
    def block(h, weight):
        dropped.append(F.dropout(weight))
        return (h @ dropped[-1]).sin()

    dropped = []
    net = with_head(lambda self, x: checkpoint(block, self.layer(x), self.head.weight, use_reentrant=reentrant))
    nn.DataParallel(net, exact)(rows()).sum().backward()
    first, second = dropped
    assert torch.equal(first, second)


@pytest.mark.parametrize("keeps", ["mm", ""], ids=["products", "everything"])
def test_selective_checkpoint_runs_the_same_operators_twice(keeps, devices):
    def contexts():
        return torch.utils.checkpoint.create_selective_checkpoint_contexts(
            lambda _, operator, *args, **kwargs: keeps in str(operator)
        )

    def forward(self, x):
        product, shift = self.head.weight @ self.head.weight, self.head.bias.sin()

        def block(h):
            return (((h.t() * 2).t() @ product).sin() @ (product @ product) + shift).sin()

        h = self.head(self.layer(x)) @ self.head.weight
        return checkpoint(block, h, use_reentrant=False, context_fn=contexts)

    assert assert_exact(one_step(forward), devices, shared=False).gathers == ()


def test_selective_checkpoint_does_not_count_the_sending_of_weights(devices):
    def contexts():
        return torch.utils.checkpoint.create_selective_checkpoint_contexts(lambda *args, **kwargs: True)

    def forward(self, x):
        return checkpoint(lambda h: self.head(self.layer(h).sin()).sin(), x, use_reentrant=False, context_fn=contexts)

    assert_exact(one_step(forward), devices)
