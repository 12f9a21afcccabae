"""Models that share a device, but not their device 0, neither change nor hold up each other's random draws."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_equal, model_with, rows
from torch import nn

import dp_patch

pytestmark = [pytest.mark.devices(3), pytest.mark.distinct_devices]

PATIENCE = 20  # seconds


def caller(ids, after_layer):
    """A function that calls a model on these devices, and returns its output on the host."""
    model = nn.DataParallel(model_with(lambda self, x: after_layer(self.layer(x))).to(ids[0]), ids)
    x = rows().to(ids[0])

    def call():
        output = model(x).cpu()
        assert dp_patch.explain(model).shares == (0.5, 0.5)
        return output

    return call


def in_thread(function):
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(function).result(PATIENCE)
    finally:
        pool.shutdown(wait=False)


def test_a_plain_draw_in_the_middle_of_a_call_gets_its_devices_own_numbers(exact):
    def draw():
        drawn.append(torch.rand(4, device=1))

    def after_layer(h):
        h = F.dropout(h)
        in_thread(draw)
        return F.dropout(h)

    drawn, call = [], caller([0, 1], after_layer)
    torch.manual_seed(0)
    call()
    draw()
    torch.manual_seed(0)
    assert_equal(drawn, [torch.rand(4, device=1), torch.rand(4, device=1)], exact=True)


def test_a_plain_draw_in_the_middle_of_a_rowwise_function_gets_its_devices_own_numbers(exact):
    @dp_patch.rowwise
    def waits(h):
        h = F.dropout(h)
        if h.device.index == 1:
            drawn.append(in_thread(lambda: torch.rand(4, device=1)))
        return F.dropout(h)

    drawn, call = [], caller([0, 1], waits)
    torch.manual_seed(0)
    call()
    torch.manual_seed(0)
    assert_equal(drawn, [torch.rand(4, device=1)], exact=True)


def native_dropout(h):
    """Like an extension's kernel, it takes from its device's generator by no function of torch's that we know."""
    return torch.ops.aten.native_dropout.default(h, 0.5, True)[0]


def test_a_native_kernel_draws_other_numbers_on_each_device_and_repeats_them(exact):
    call = caller([0, 1], dp_patch.rowwise(lambda h: native_dropout(torch.ones_like(h))))
    torch.manual_seed(0)
    state, first = torch.cuda.get_rng_state(0), call()
    torch.cuda.set_rng_state(state, 0)
    assert_equal(call(), first, exact=True)
    assert not torch.equal(*first.chunk(2))


@pytest.mark.parametrize("dropout", [F.dropout, native_dropout])
@pytest.mark.parametrize("ids", [[2, 1], [1, 2]], ids=str)
def test_a_model_draws_as_ever_while_a_rowwise_function_waits_for_it(exact, ids, dropout):
    outputs = []

    @dp_patch.rowwise
    def waits(h):
        h = dropout(h)
        if is_interrupted and h.device.index == 1:
            outputs.append(in_thread(other))
        return dropout(h)

    call, other = caller([0, 1], waits), caller(ids, F.dropout)
    torch.manual_seed(0)
    is_interrupted = False
    expected = [other(), call()]
    torch.manual_seed(0)
    is_interrupted = True
    outputs.append(call())
    assert_equal(outputs, expected, exact=True)


def test_two_rowwise_functions_that_take_turns_on_a_device_draw_as_each_does_alone(exact):
    barrier = threading.Barrier(1)

    @dp_patch.rowwise
    def noisy(h):
        for _ in range(3):
            if h.device.index == 1:
                barrier.wait(PATIENCE)
            h = F.dropout(h + torch.randn_like(h), 0.1)
        return h

    def seed():
        torch.manual_seed(0)
        torch.cuda.default_generators[2].manual_seed(1)

    calls = [caller([0, 1], noisy), caller([2, 1], noisy)]
    seed()
    expected = [call() for call in calls]
    seed()
    barrier, before = threading.Barrier(2), torch.cuda.get_rng_state(1)
    with ThreadPoolExecutor(2) as pool:
        assert_equal(list(pool.map(lambda call: call(), calls)), expected, exact=True)
    assert torch.equal(torch.cuda.get_rng_state(1), before)


def test_a_rowwise_function_that_raises_gives_the_generator_back(exact):
    @dp_patch.rowwise
    def fails(h):
        if native_dropout(h).device.index == 1:
            raise KeyError
        return h

    before = torch.cuda.get_rng_state(1)
    with pytest.raises(KeyError):
        caller([0, 1], fails)()
    assert torch.equal(torch.cuda.get_rng_state(1), before)
