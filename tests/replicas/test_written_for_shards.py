"""Code that is written for shards gets noise of its own on each device, and no gradient for what it did not use."""

import contextlib

import pytest
import torch
from exact_kit import own_gradients
from helpers import FEATURES, ROWS, WIDTH, assert_equal, assert_like_one_device, model_with, recorded_warnings, rows
from scripts import OwnForward, OwnThreads, ReplicatesFirst, by_hand, each, no_sync, on_devices
from torch import nn
from torch.nn import parallel

import dp_patch
from dp_patch._transport import packing


class OwnGather(nn.DataParallel):
    def gather(self, *args):
        return super().gather(*args)


STYLES = {
    "own gather": OwnGather,
    "own forward": OwnForward,
    "replicates first": ReplicatesFirst,
    "own threads": OwnThreads,
    "by hand": by_hand,
}


def noisy():
    return model_with(lambda self, x: torch.rand_like(x))


def draws(call, seed=1, calls=3):
    """Several calls' noise. No two devices have shards of different sizes."""
    x = rows(12)
    torch.manual_seed(seed)
    return torch.cat([call(x) for _ in range(calls)]).cpu()


def has_repeats(noise):
    return len(noise.unique(dim=0)) < len(noise)


@on_devices(2, 3)
@pytest.mark.distinct_devices
@each("style", STYLES)
def test_no_shard_repeats_anothers_noise_and_a_seed_repeats_the_run(devices, style):
    call = style(noisy(), devices)
    assert has_repeats(draws(call))
    with dp_patch.enabled():
        noise = draws(call)
        assert_equal(draws(call), noise, exact=True)
        assert not has_repeats(torch.cat([noise, draws(call, seed=2)]))


@pytest.mark.distinct_devices
def test_a_device_that_is_ahead_with_the_same_seed_is_not_followed_by_the_others(devices):
    call, x = OwnGather(noisy(), devices), rows()

    def noise():
        torch.manual_seed(1)
        return torch.cat([torch.rand_like(x[: ROWS // 2]), call(x), call(x)]).cpu()

    assert has_repeats(noise())
    assert not has_repeats(dp_patch.enabled()(noise)())


@pytest.mark.distinct_devices
def test_a_seed_that_is_set_after_replicate_is_made_each_devices_own_too(by_default):
    replicas, shards = parallel.replicate(noisy(), by_default), parallel.scatter(rows(), by_default)
    torch.manual_seed(1)
    assert not has_repeats(parallel.gather(parallel.parallel_apply(replicas, shards), 0).cpu())


@pytest.mark.distinct_devices
@pytest.mark.parametrize("ids", [[0, 1], [1, 0]])
def test_the_first_device_draws_what_it_draws_under_stock(devices, ids):
    call = OwnGather(noisy().to(ids[0]), ids)
    stock = draws(call).view(3, 2, -1)
    own = dp_patch.enabled()(draws)(call).view(3, 2, -1)
    assert torch.equal(own[:, 0], stock[:, 0]) and not torch.equal(own[:, 1], stock[:, 1])


@pytest.mark.distinct_devices
def test_seeds_that_the_program_has_given_each_device_are_kept(devices):
    call, x = OwnGather(noisy(), devices), rows()

    def noise():
        for device in devices:
            torch.cuda.default_generators[device].manual_seed(10 + device)
        return call(x)

    assert_equal(dp_patch.enabled()(noise)(), noise(), exact=True)


def test_a_device_that_is_listed_twice_keeps_its_seed(by_default):
    assert not has_repeats(draws(OwnGather(noisy(), [0, 0]), seed=7))
    assert torch.cuda.initial_seed() == 7


@pytest.mark.distinct_devices
def test_the_mode_for_replicas_keeps_the_draws_of_stock_and_warns(devices):
    call = OwnGather(noisy(), devices)
    with dp_patch.enabled(mode="replicas"), pytest.warns(dp_patch.DataParallelWarning, match="one seed"):
        noise = draws(call)
    assert_equal(noise, draws(call), exact=True)


@pytest.mark.parametrize("mode", ["auto", "exact", "replicas"])
def test_only_the_mode_for_replicas_says_that_nothing_was_split(devices, mode):
    with dp_patch.enabled(mode=mode), recorded_warnings() as messages:
        OwnGather(model_with(lambda self, scale: self.layer.weight * scale), devices)(2)
    assert any("none of them could be split" in message for message in messages) is (mode == "replicas")


def with_heads():
    """Each row names the head that it takes, or none. One head and one buffer are never used."""

    def forward(self, x, choices):
        out = self.layer(x) * self.gain
        for number, head in enumerate(self.heads):
            if (choices == number).any():
                out = torch.where(choices[:, None] == number, head(x), out)
        return out

    net = model_with(forward, heads=nn.ModuleList(nn.Linear(FEATURES, WIDTH) for _ in range(4)))
    for name in ("gain", "spare"):
        net.register_buffer(name, torch.ones(WIDTH).cuda().requires_grad_())
    return net


def choosing(head, row):
    choices = torch.full((ROWS,), -1)
    choices[row] = head
    return choices.cuda()


@pytest.fixture(params=["one bucket", "several buckets"])
def buckets(request, monkeypatch):
    if request.param == "several buckets":
        monkeypatch.setattr(packing, "ONE_BUCKET_BYTES", 1 << 7)
    packing.buckets_of.cache_clear()
    yield
    packing.buckets_of.cache_clear()


@on_devices(2, 3)
@pytest.mark.usefixtures("buckets")
@pytest.mark.parametrize("accumulating", [no_sync, lambda call: contextlib.nullcontext()], ids=["no_sync", "by hand"])
@each("style", STYLES)
@pytest.mark.slow
def test_a_weight_that_no_replica_used_has_no_gradient_and_does_not_decay(devices, style, accumulating):
    def script(wrap):
        net, results = with_heads(), []
        call = net if wrap(net) is net else style(net, devices)
        optimizer = torch.optim.AdamW(net.parameters(), lr=0.1, weight_decay=0.5)
        # By step, the head and the row of each of its two calls. The last row is the last device's.
        for first, second in (((0, -1), (1, 0)), ((2, 0), (2, -1)), ((-1, 0), (1, -1))):
            optimizer.zero_grad()
            with accumulating(call):
                call(rows(), choosing(*first)).square().sum().backward()
            call(rows(), choosing(*second)).square().sum().backward()
            results.append(own_gradients(net))
            optimizer.step()
        return results, net.gain.grad, net.spare.grad, dict(net.state_dict())

    assert_like_one_device(script, devices, mode="auto")
    with pytest.raises(AssertionError, match="is not None"):
        assert_like_one_device(script, devices, mode="replicas")


@pytest.mark.usefixtures("buckets")
def test_the_hooks_of_a_weight_that_no_replica_used_are_not_called(devices):
    def script(wrap):
        net, called = with_heads(), []
        for name, weight in net.named_parameters():
            weight.register_hook(lambda gradient, name=name: called.append(name))
            weight.register_post_accumulate_grad_hook(lambda weight, name=name: called.append(name))
        call = net if wrap(net) is net else OwnGather(net, devices)
        call(rows(), choosing(1, -1)).sum().backward()
        return sorted(called)

    assert_like_one_device(script, devices, mode="auto")


@pytest.mark.usefixtures("buckets")
def test_a_window_is_closed_by_a_call_that_uses_no_weight(devices):
    def script(wrap):
        net = model_with(lambda self, x, skips: x * 2 if skips else self.layer(x), unused=nn.Linear(WIDTH, WIDTH))
        call = net if wrap(net) is net else OwnGather(net, devices)
        with no_sync(call):
            call(rows(), False).sum().backward()
        call(rows().requires_grad_(), True).sum().backward()
        return own_gradients(net)

    assert_like_one_device(script, devices, mode="auto")
