"""Loops that accumulate by hand, and calls or models that share weights, move and hold no more than they must."""

import copy

import pytest
import torch
import torch.distributed as dist
from helpers import assert_equal, gradients, rows
from torch import nn

import dp_patch
from dp_patch._record import record_of
from dp_patch._transport import channel

SIZE = 64
WAYS = ["auto", "exact", "devices"]


def enabled(way):
    return dp_patch.enabled(**{"devices": "all"} if way == "devices" else {"mode": way})


def wrapped(model, way):
    return model if way == "devices" else nn.DataParallel(model)


def layers(count=2):
    return nn.Sequential(*(nn.Linear(SIZE, SIZE) for _ in range(count))).cuda()


def size_of(model):
    return sum(weight.nbytes for weight in model.parameters())


def train(model, call, windows, after_backward=lambda: None, set_to_none=True):
    """Yields after each optimizer step."""
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for window in windows:
        optimizer.zero_grad(set_to_none)
        for _ in range(window):
            call(rows(8, SIZE)).square().mean().backward()
            after_backward()
        optimizer.step()
        yield


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("way", WAYS)
def test_a_loop_that_accumulates_by_hand_sends_weights_and_gradients_once_a_step(way, set_to_none, simulation):
    model = layers()
    reference = copy.deepcopy(model)
    list(train(reference, reference, [6] * 4))
    with enabled(way):
        moved = [simulation.bytes_moved for _ in train(model, wrapped(model, way), [6] * 4, set_to_none=set_to_none)]
    assert_equal(dict(model.state_dict()), dict(reference.state_dict()))
    once = 2 * 3 * size_of(model)
    assert moved[0] > 6 * once and moved[3] - moved[2] < 1.4 * once


@pytest.mark.parametrize("way", WAYS)
def test_nobody_sees_a_part_of_a_gradient_when_the_windows_change(way, simulation):
    def run(model, call):
        norms, backwards = [], iter(range(100))

        def look():
            if next(backwards) % 5 == 0:
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1e9))

        list(train(model, call, [4, 4, 2, 6, 1, 3], look))
        return norms, dict(model.state_dict()), gradients(model)

    model = layers()
    reference = copy.deepcopy(model)
    expected = run(reference, reference)
    with enabled(way):
        assert_equal(run(model, wrapped(model, way)), expected)


def unrolled(cell, call, steps=12, between=lambda step: None):
    torch.manual_seed(1)
    h = rows(8, SIZE)
    for step in range(steps):
        h = call(h).tanh()
        between(step)
    cell.zero_grad()
    h.sum().backward()
    return gradients(cell)


@pytest.mark.parametrize("way", ["exact", "devices"])
def test_calls_that_wait_for_one_backward_share_a_copy_and_its_gradient(way, simulation):
    cell = nn.Linear(512, 512).cuda()
    model = nn.Sequential(nn.Linear(SIZE, 512), cell, nn.Linear(512, SIZE)).cuda()
    expected = unrolled(model, model)
    with enabled(way):
        for _ in range(2):
            before = simulation.bytes_moved
            assert_equal(unrolled(model, wrapped(model, way)), expected)
    assert simulation.bytes_moved - before < 1.2 * 2 * 3 * size_of(model)


EDITS = {
    "in place through data": lambda model: model[1].bias.data.add_(1),
    "new data": lambda model: setattr(model[1].bias, "data", model[1].bias + 1),
    "freezing": lambda model: model[1].bias.requires_grad_(False),
    "a hook": lambda model: model[1].bias.register_hook(lambda gradient: gradient * 2),
    "a new weight": lambda model: setattr(model[0], "weight", nn.Parameter(model[0].weight * 2)),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("way", WAYS)
def test_an_edit_between_calls_that_wait_is_seen(way, edit, simulation):
    def run(model, call):
        return unrolled(model, call, between=lambda step: step == 5 and EDITS[edit](model))

    model = layers()
    reference = copy.deepcopy(model)
    expected = run(reference, reference)
    with enabled(way):
        assert_equal(run(model, wrapped(model, way)), expected)


@pytest.mark.parametrize("way", WAYS)
def test_calls_that_have_shared_a_copy_can_each_have_their_own_backward(way, simulation):
    def run(model, call):
        torch.manual_seed(1)
        losses, found = [call(rows(8, SIZE)).square().sum() for _ in range(5)], []
        for loss in losses[::-1]:
            model.zero_grad()
            loss.backward()
            found.append(gradients(model))
        return found

    model = layers()
    expected = run(model, model)
    with enabled(way):
        assert_equal([run(model, wrapped(model, way)) for _ in range(2)], [expected] * 2)


@pytest.mark.parametrize("way", [*WAYS, "replicas"])
def test_heads_share_the_copies_of_a_frozen_body_and_see_its_edits(way, simulation, monkeypatch):
    monkeypatch.setattr(channel, "LEAST_BYTES_KEPT", 1)
    body, x = layers(4).requires_grad_(False), rows(8, SIZE)
    tasks = [nn.Sequential(body, nn.Linear(SIZE, 1)).cuda() for _ in range(5)]
    for _ in range(2):
        expected = [task(x) for task in tasks]
        with enabled(way):
            before = simulation.bytes_moved
            assert_equal([wrapped(task, way)(x) for task in tasks], expected)
            assert simulation.bytes_moved - before < 1.5 * 3 * size_of(body)
            body[0].weight.data.neg_()
            edited = [wrapped(task, way)(x) for task in tasks]
        assert_equal(edited, [task(x) for task in tasks])


@pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed")
def test_under_torch_distributed_nothing_is_held_unasked(simulation):
    """DDP's reducer reads gradients in C++, where a read does not deliver what is held."""

    def run(model, call):
        found = []
        list(train(model, call, [3, 3, 2], lambda: found.append(torch.Tensor.grad.__get__(model[0].bias).clone())))
        return found

    model = layers()
    reference = copy.deepcopy(model)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with enabled("auto"):
            found = run(model, nn.DataParallel(model))
    finally:
        dist.destroy_process_group()
    assert_equal(found, run(reference, reference))


@pytest.mark.filterwarnings("error::UserWarning")
def test_weights_that_are_computed_from_others_are_not_asked_for_their_gradients(simulation):
    model = layers()
    with enabled("devices"):
        for _ in range(2):
            adapted = {name: weight * 0.9 for name, weight in model.named_parameters()}
            torch.func.functional_call(model, adapted, (rows(8, SIZE),)).sum().backward()


@pytest.mark.parametrize("way", WAYS)
def test_beside_a_frozen_body_the_copies_of_trained_weights_go_with_their_backward(way, simulation, monkeypatch):
    monkeypatch.setattr(channel, "LEAST_BYTES_KEPT", 1)
    body, head = layers().requires_grad_(False), layers()
    model, x = nn.Sequential(body, head), rows(8, SIZE)
    with enabled(way):
        for _ in range(3):
            (wrapped(model, way)(x) + wrapped(model, way)(x)).sum().backward()
            model.zero_grad()
        kept = record_of(model).channel._kept
        assert kept._entries.keys() == set(map(id, body.parameters()))
