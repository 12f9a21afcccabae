"""Nothing grows with the number of steps, and cost follows the number of modules alone."""

import contextlib
import gc
import itertools
import sys
import threading
import tracemalloc

import pytest
import torch
from helpers import assert_equal, model_with, rows
from robustness_kit import device_memory
from torch import nn

import dp_patch


class Small(nn.Module):
    """Has one of each kind of state, and as few operators as can be."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))
        self.register_buffer("level", torch.zeros(()))
        self.calls, self.rows, self.scale = 0, 0, self.scaled
        dp_patch.declare(self, rows="sum")

    def scaled(self, x):
        return x * self.gain

    def forward(self, x):
        self.calls += 1
        self.rows += x.shape[0]
        self.level = self.level + 1
        self.features = self.scale(x)
        return self.features


def count_objects():
    """Those that the collector tracks, and what they hold, so that a growing list of numbers counts too."""
    objects = gc.get_objects()
    return len(objects) + len(gc.get_referents(*objects))


@pytest.mark.usefixtures("no_collector")
@pytest.mark.slow
def test_two_thousand_steps_leave_memory_objects_and_threads_flat(patched):
    gc.freeze()  # not to count torch's own million objects
    try:
        net, sizes = Small().cuda(), itertools.cycle([*range(1, 100), 20])
        batches = {size: rows(size) for size in range(1, 100)}
        for step in range(1, 2001):
            model, x = nn.DataParallel(net, patched), batches[next(sizes)]
            if step % 10 == 0:
                model(x).sum().backward()
                assert len(net.features) == len(x)
            else:
                with torch.no_grad() if step % 2 else contextlib.nullcontext():
                    model(x)
            if step == 200:
                memory, threads = device_memory(patched), threading.active_count()
                gc.collect()  # torch's memory statistics leave a cycle
                objects = count_objects()
        garbage, final_memory = gc.collect(), device_memory(patched)
        gc.collect()
        final_objects = count_objects()
    finally:
        gc.unfreeze()

    assert (net.calls, net.rows, net.level.item()) == (2000, 20 * (sum(range(100)) + 20), 2000)
    assert final_memory == memory
    assert threading.active_count() == threads
    assert garbage + final_objects - objects < 100


def test_a_new_model_for_every_step_leaves_nothing_behind(patched):
    def figures_after(steps):
        for _ in range(steps):
            net = model_with(Small.forward, calls=0, rows=0, level=0, scale=torch.tanh)
            dp_patch.declare(type(net), rows="sum")
            nn.DataParallel(net, patched)(x)
        del net
        gc.collect()
        memory = device_memory(patched)
        gc.collect()  # the class dies one pass after what refers to it weakly
        return memory, threading.active_count(), count_objects()

    x = rows()
    gc.freeze()
    try:
        first, last = figures_after(10), figures_after(60)
    finally:
        gc.unfreeze()
    assert last[:2] == first[:2]
    assert last[2] - first[2] < 60


def python_steps(function):
    """The lines of dp_patch that this thread runs. Unlike time, that does not depend on the machine."""
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    def follow(frame, event, argument):
        return count if frame.f_globals.get("__name__", "").startswith("dp_patch._") else None

    earlier = sys.gettrace()
    sys.settrace(follow)
    try:
        function()
    finally:
        sys.settrace(earlier)
    return lines


class Counts(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x


class Refers(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = self.identity
        self.register_forward_hook(self.identity_hook)

    def identity(self, x):
        return x

    def identity_hook(self, module, inputs, output):
        return output

    def forward(self, x):
        return self.step(x)


class StoresBesideABuffer(nn.Module):
    def __init__(self, buffer):
        super().__init__()
        self.register_buffer("mask", buffer)
        self.seen = None

    def forward(self, x):
        self.seen = []
        return x


class DeclaresItsBuffer(nn.Identity):
    def __init__(self, buffer):
        super().__init__()
        self.register_buffer("peak", buffer.clone())
        dp_patch.declare(self, peak="first")


def test_cost_is_linear_from_500_to_5000_modules(patched):
    mask, x = torch.ones(1).cuda(), rows()

    def first_and_later_call(modules):
        layers = []
        while len(layers) < modules:
            layers += [Counts(), Refers(), StoresBesideABuffer(mask), DeclaresItsBuffer(mask)]
            layers += [nn.Identity() for _ in range(16)]
        model = nn.DataParallel(nn.Sequential(*layers), patched)
        return python_steps(lambda: model(x)), python_steps(lambda: model(x))

    for small, large in zip(first_and_later_call(500), first_and_later_call(5000), strict=True):
        assert 0 < large <= 10.1 * small


class CountsLookups(type):
    """Whatever sorts values by their type, even in C, has to hash the class."""

    lookups = 0

    def __hash__(cls):
        CountsLookups.lookups += 1
        return 0


class Tripwire(metaclass=CountsLookups):
    pass


PLACES = {
    "attribute": lambda net, table: table,
    "beside a layer": lambda net, table: {"table": table, "layer": net.layer},
}


@pytest.fixture(scope="module")
def million():
    table = dict.fromkeys(range(10**6), 0)
    table[500_000] = Tripwire()
    return table


def peak_of_python_memory(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("place", PLACES)
def test_calls_are_blind_to_a_dict_with_a_million_entries(patched, million, place):
    def forward(self, x):
        self.calls += 1
        self.features = self.layer(x)
        return self.features

    def calls(model):
        for mode in (torch.enable_grad, torch.inference_mode, torch.enable_grad, torch.no_grad):
            model.train(mode is torch.enable_grad)
            with mode():
                model(x)

    def cost(table):
        net = model_with(forward, calls=0)
        net.vocabulary = PLACES[place](net, table)
        model = nn.DataParallel(net, patched)
        model(x), model(x)  # it is inspected when assigned, and after its first call
        CountsLookups.lookups = 0
        return python_steps(lambda: calls(model)), peak_of_python_memory(lambda: calls(model)), CountsLookups.lookups

    x = rows()
    (steps, memory, _), (large_steps, large_memory, traversals) = cost(dict.fromkeys(range(5000), 0)), cost(million)
    assert traversals == 0
    assert large_steps < 1.1 * steps
    # A copy of its values would take 8 MB.
    assert large_memory < memory + 10**6


def test_the_limit_on_nested_values_does_not_apply_to_nested_modules(patched):
    net = leaf = Counts()
    for _ in range(100):
        net = nn.Sequential(net)
    x = rows()
    assert_equal(nn.DataParallel(net, patched)(x), x)
    assert leaf.calls == 1
