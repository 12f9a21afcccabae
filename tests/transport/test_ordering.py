"""Every use of memory waits for what it has to, and for no transfer that it does not need."""

import pytest
import torch
from helpers import model_with
from ordering import recording
from torch import nn
from training import SCRIPTS, backward, batch, in_both_modes, no_sync, plain_steps, stack, train

import dp_patch

pytestmark = pytest.mark.usefixtures("small_buckets", "simulation")


def recorded(script, mode, ignored_wait=None, device_ids=(0, 1, 2), **options):
    with recording(ignored_wait) as log, dp_patch.enabled(mode=mode, **options):
        script(lambda net: nn.DataParallel(net, device_ids))
    return log


def forward_that_forks_a_stream(wrap):
    def forward(self, x):
        main, side, h = torch.cuda.current_stream(0), torch.cuda.Stream(0), self.a(x)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            out = self.b(h)
        main.wait_stream(side)
        return out

    model = wrap(model_with(forward, a=stack(2), b=stack()))
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16), dp_patch.enabled(broadcast="always"):
        return [model(batch()) for _ in range(3)]


def weight_made_on_a_forked_stream(wrap):
    def forward(self, x):
        main, side, h = torch.cuda.current_stream(0), torch.cuda.Stream(0), self.a(x)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            self.b[0].weight.mul_(2)
            out = self.b(h)
        main.wait_stream(side)
        return out

    with torch.no_grad():
        return wrap(model_with(forward, a=stack(1), b=stack(1)))(batch())


def gradients_held_on_other_streams(wrap):
    """The program knows nothing of what the other devices hold, so it orders only device 0's streams."""
    model = wrap(net := stack(2))
    with no_sync(model), torch.cuda.stream(torch.cuda.Stream(1)), torch.cuda.device(0):
        backward(model)
    return net[0].weight.grad


def under_autocast(wrap):
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=True):
        return train(wrap(stack()))


@in_both_modes
@pytest.mark.parametrize(
    "script", [*SCRIPTS.values(), under_autocast, gradients_held_on_other_streams], ids=lambda script: script.__name__
)
@pytest.mark.slow
def test_nothing_races(mode, script):
    assert recorded(script, mode).races == set()


@in_both_modes
def test_nothing_races_on_a_device_that_is_listed_twice(mode):
    log = recorded(plain_steps, mode, device_ids=[0, 0])
    assert log.waits and log.races == set()


@pytest.mark.parametrize("script", [forward_that_forks_a_stream, weight_made_on_a_forked_stream])
def test_nothing_races_when_an_exact_call_forks_a_stream(script):
    assert recorded(script, "exact").races == set()


@pytest.mark.parametrize(
    ("script", "mode", "device_ids", "count"),
    [
        (plain_steps, "replicas", [0, 1, 2], 2),
        (plain_steps, "exact", [0, 1, 2], 2),
        (gradients_held_on_other_streams, "replicas", [0, 1], 1),
        (weight_made_on_a_forked_stream, "exact", [0, 0], 2),
    ],
)
def test_each_wait_is_needed(script, mode, device_ids, count):
    """Which also shows that the other tests here would notice if one were taken out."""
    waits = recorded(script, mode, device_ids=device_ids).waits
    assert len(waits) == count
    assert [wait for wait in waits if not recorded(script, mode, wait, device_ids).races] == []


def third_step(mode, **options):
    """The large copies between devices and the matrix products, in the forward and in the backward."""
    with dp_patch.enabled(mode=mode, **options):
        model, x = nn.DataParallel(stack(16)), batch()
        for _ in range(2):
            backward(model)
        with recording() as forth:
            loss = model(x).sum()
        with recording() as back:
            loss.backward()
    return forth, back


def devices_that_compute_beside_a_copy(log):
    pairs = ((product, copy) for product in log.named("mm", "addmm") for copy in log.copies())
    return {
        product.streams[0].device_index
        for product, copy in pairs
        if product.streams[0].device in [stream.device for stream in copy.streams] and product.runs_beside(copy)
    }


def test_devices_compute_while_weights_go_out_in_an_exact_call():
    assert devices_that_compute_beside_a_copy(third_step("exact")[0]) == {0, 1, 2, 3}


@in_both_modes
def test_devices_compute_while_gradients_return(mode):
    assert devices_that_compute_beside_a_copy(third_step(mode)[1]) == {0, 1, 2, 3}


@in_both_modes
def test_nothing_runs_beside_a_copy_with_overlap_off(mode):
    assert not any(map(devices_that_compute_beside_a_copy, third_step(mode, overlap="off")))


def test_each_link_carries_the_weights_once():
    forth, _ = third_step("exact")
    sides = [copy for copy in forth.copies() if copy.streams[0] != torch.cuda.default_stream(copy.streams[0].device)]
    assert {tuple(sorted(stream.device_index for stream in copy.streams)) for copy in sides} == {(0, 1), (1, 2), (2, 3)}
