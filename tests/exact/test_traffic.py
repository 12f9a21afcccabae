"""What exact calls send, what they skip, and what `explain` says of it."""

import contextlib

import pytest
import torch
from exact_kit import assert_exact, no_sync, own_gradients, with_head
from helpers import ROWS, WIDTH, model_with, recorded_warnings, rows
from torch import nn

import dp_patch
from dp_patch._exact import sending
from dp_patch._transport.shipment import Shipment


def stack(layers=6, width=128):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))).cuda()


def bytes_in(model):
    return sum(parameter.nbytes for parameter in model.parameters())


@contextlib.contextmanager
def moved(simulation):
    start, result = simulation.bytes_moved, []
    yield result
    result.append(simulation.bytes_moved - start)


def test_a_step_moves_one_broadcast_and_one_reduction(simulation):
    model = stack()
    with dp_patch.enabled(mode="exact"), moved(simulation) as traffic:
        nn.DataParallel(model)(rows(8, 128)).square().mean().backward()
    assert 6 * bytes_in(model) <= traffic[0] <= 6.03 * bytes_in(model)


def test_weights_go_in_buckets(simulation, monkeypatch):
    buckets = []
    monkeypatch.setattr(sending, "Shipment", lambda *args, **kwargs: buckets.append(1) or Shipment(*args, **kwargs))
    with dp_patch.enabled(mode="exact"):
        model = nn.DataParallel(stack(64, 64))
        model(rows(8, 64))
        first = len(buckets)
        model(rows(8, 64))
    assert first <= 6 and len(buckets) == first + 1


def test_weights_that_the_call_does_not_need_stay(simulation):
    model = model_with(lambda self, x, name: getattr(self, name)(x), small=stack(1), large=stack(2, 512))
    call = nn.DataParallel(model)
    with dp_patch.enabled(mode="exact"):
        for name, width in [("small", 128), ("large", 512)] * 2:
            before = dp_patch.explain(call).bytes_sent
            call(rows(8, width), name)
            assert dp_patch.explain(call).bytes_sent - before == 3 * bytes_in(getattr(model, name))


def test_a_mask_is_sent_once_for_all_layers(simulation):
    def forward(self, x, mask, times):
        h = self.layer(x)
        for _ in range(times):
            h = h * mask

    call, traffic = nn.DataParallel(model_with(forward)), []
    for times in (1, 5):
        with dp_patch.enabled(mode="exact"), moved(simulation) as own:
            call(rows(), rows(ROWS, WIDTH), times)
        traffic += own
    assert traffic[0] == traffic[1]


def accumulate(model, call, batches=8):
    with no_sync(call):
        for _ in range(batches - 1):
            call(rows(4, 128)).square().mean().backward()
    call(rows(4, 128)).square().mean().backward()
    return own_gradients(model)


def test_no_sync_gives_the_same_gradients_for_the_traffic_of_one_step(simulation):
    with moved(simulation) as traffic:
        assert_exact(lambda wrap: accumulate(model := stack(), wrap(model)), [0, 1, 2, 3])
    assert traffic[0] <= 1.05 * 6 * bytes_in(stack())


@pytest.mark.distinct_devices
@pytest.mark.parametrize("modes", [("exact", "replicas"), ("replicas", "exact")], ids=" then ".join)
def test_either_way_closes_the_others_window(modes, devices):
    def script(wrap):
        call = wrap(model := stack(2))
        with dp_patch.enabled(mode=modes[0]), no_sync(call):
            call(rows(4, 128)).square().sum().backward()
        with dp_patch.enabled(mode=modes[1]):
            call(rows(4, 128)).square().sum().backward()
        return own_gradients(model)

    assert_exact(script, devices, shared=False)


def test_unchanged_weights_are_skipped_and_changed_ones_sent(simulation):
    model = stack()
    call = nn.DataParallel(model)
    with dp_patch.enabled(mode="exact", broadcast="changed"), torch.no_grad():
        call(x := rows(4, 128))
        model[2].weight.data.mul_(2)
        torch.testing.assert_close(call(x).cpu(), model(x).cpu())
    report = dp_patch.explain(call)
    assert report.bytes_sent == 3 * (bytes_in(model) + model[2].weight.nbytes)
    assert report.bytes_skipped == 3 * (bytes_in(model) - model[2].weight.nbytes)


def test_the_fullest_device_holds_its_share_of_the_activations(simulation):
    def peak(wrap):
        model, x = stack(8, 16), rows(4096, 16)
        torch.cuda.reset_peak_memory_stats(0)
        wrap(model)(x).square().mean().backward()
        return torch.cuda.max_memory_allocated(0)

    alone = peak(lambda model: model)
    with dp_patch.enabled(mode="exact"):
        assert peak(nn.DataParallel) < 0.4 * alone


def test_the_other_devices_are_empty_after_a_step_with_a_checkpoint(simulation):
    model = with_head(lambda self, x: torch.utils.checkpoint.checkpoint(self.head, self.layer(x), use_reentrant=True))
    with dp_patch.enabled(mode="exact"):
        loss = nn.DataParallel(model)(rows()).sum()
        loss.backward()
        assert torch.cuda.memory_allocated(1) == 0


class Sorts(nn.Module):
    def forward(self, h):
        return h.sort(0).values


def test_explain_shows_the_shares_and_each_gather(simulation):
    model = nn.Sequential(nn.Linear(3, WIDTH), nn.Sequential(Sorts()), nn.Linear(WIDTH, 2)).cuda()
    with dp_patch.enabled(mode="exact"):
        for _ in range(2):
            nn.DataParallel(model)(rows(10))
    report = dp_patch.explain(model)
    assert report.calls == 2 and report.shares == pytest.approx([0.3, 0.3, 0.2, 0.2])
    assert report.gathers == (("1.0", "sort", 2, 2 * 10 * WIDTH * 4),)
    assert "cuda:3 20%" in str(report) and "1.0          sort  720 bytes (2x)" in str(report)


def test_heavy_gathering_warns_once_with_the_place_and_both_remedies(simulation):
    model = with_head(lambda self, x: [self.sorts(self.layer(x)) for _ in range(8)][-1], sorts=Sorts())
    with dp_patch.enabled(mode="exact"), recorded_warnings() as messages:
        for _ in range(2):
            nn.DataParallel(model)(rows(512))
    (message,) = messages
    assert all(part in message for part in ("`sort` in `sorts`", "rowwise", 'mode="replicas"'))
