"""Forked children, and the end of the interpreter."""

import copy
import multiprocessing
import threading

import pytest
import torch
from helpers import assert_equal, gradients, rows
from robustness_kit import (
    ON_TWO_DEVICES,
    PATIENCE,
    Background,
    Stateful,
    assert_next_call_is_correct,
    finish,
    start_python,
    twin_of,
    wait_for,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import dp_patch

needs_fork = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
needs_simulated_devices = pytest.mark.skipif(torch.cuda.is_available(), reason="real ones cannot be used after a fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")


def in_forked_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(PATIENCE)
    child.kill()
    return child.exitcode


@needs_fork
def test_data_loader_workers_fork_between_calls(by_default):
    net = Stateful().cuda()
    model, twin = nn.DataParallel(net, by_default), twin_of(net)
    data = torch.randn(34, 3)
    loader = DataLoader(data, batch_size=20, num_workers=1, multiprocessing_context="fork", timeout=PATIENCE)
    for _ in range(2):
        assert_next_call_is_correct(model, twin)
        for batch in loader:
            assert_equal(model(batch.cuda()), twin(batch.cuda()))
    assert net.calls == 6


@needs_fork
@pytest.mark.skipif(torch.cuda.is_available(), reason="real devices cannot be used after a fork")
def test_a_child_forked_during_a_call_starts_its_own_workers(patched):
    net = Stateful().cuda()
    model, twin = nn.DataParallel(net, patched), twin_of(net)
    assert_next_call_is_correct(model, twin)
    all_running, carry_on, x = threading.Barrier(3), threading.Event(), rows()
    net.probe.action = lambda hidden: (all_running.wait(PATIENCE), wait_for(carry_on))
    call = Background(model, x)
    all_running.wait(PATIENCE)
    nn.DataParallel(nn.Identity(), patched)(x)  # leaves idle workers too

    def child():
        net.probe.action = None
        with torch.no_grad():
            assert_equal([model(x), net.features, net.calls], [twin(x), twin.features, 2])
        dp_patch.disable()

    try:
        assert in_forked_child(child) == 0
    finally:
        carry_on.set()
    assert_equal(call.result(), twin(x))


class Checkpointed(Stateful):
    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False)

    def block(self, x):
        hidden = self.layer(x)
        self.probe(hidden)
        return hidden.tanh()


@needs_fork
@needs_simulated_devices
def test_a_child_recomputes_while_its_parent_does(devices):
    net, x = Checkpointed().cuda(), rows()
    in_child, twin = copy.deepcopy(net), copy.deepcopy(net)
    twin(x).sum().backward()
    recomputing, carry_on = threading.Event(), threading.Event()

    def child():
        nn.DataParallel(in_child, devices)(x).sum().backward()
        assert_equal(gradients(in_child), gradients(twin))

    with dp_patch.enabled(mode="exact"):
        loss = nn.DataParallel(net, devices)(x).sum()
        net.probe.action = lambda hidden: (recomputing.set(), wait_for(carry_on))
        backward = Background(loss.backward)
        try:
            wait_for(recomputing)
            assert in_forked_child(child) == 0
        finally:
            carry_on.set()
        backward.result()
    assert_equal(gradients(net), gradients(twin))


@needs_fork
@needs_simulated_devices
def test_a_child_switches_off_while_its_parent_switches_on(by_default):
    switching, carry_on = threading.Event(), threading.Event()

    class SlowIds(list):
        def __iter__(self):
            switching.set()
            wait_for(carry_on)
            return super().__iter__()

    def child():
        dp_patch.disable()
        assert not dp_patch.is_enabled()

    enabling = Background(lambda: dp_patch.enable(devices=SlowIds(by_default)))
    try:
        wait_for(switching)
        assert in_forked_child(child) == 0
    finally:
        carry_on.set()
    enabling.result()


@pytest.mark.distinct_devices
@pytest.mark.usefixtures("devices")  # so that it is counted, or skipped, as its process finds them
@pytest.mark.slow
def test_the_interpreter_exits_cleanly_with_idle_and_stuck_workers():
    process = start_python(
        ON_TWO_DEVICES,
        """
        import atexit, sys, threading

        atexit.register(lambda: print("at exit", model(x).shape[0], net.calls))
        dp_patch.enable(mode="replicas")
        all_running = threading.Barrier(3)

        class Net(torch.nn.Linear):
            calls = 0

            def forward(self, x, stuck=False):
                self.calls += 1
                self.features = super().forward(x)
                if stuck:
                    all_running.wait()
                    threading.Event().wait()
                return self.features

        net, x = Net(3, 9).cuda(), torch.randn(20, 3).cuda()
        model = torch.nn.DataParallel(net, [0, 1])
        threading.Thread(target=model, args=(x, True), daemon=True).start()
        all_running.wait()
        with model.no_sync():
            model(x).sum().backward()
        held = torch.nn.parallel.replicate(net, [0, 1])
        sys.exit(3)
        """,
    )
    result = finish(process)
    assert result.returncode == 3, result.stderr
    assert "Traceback" not in result.stderr and "Exception ignored" not in result.stderr, result.stderr
    assert result.stdout == "at exit 20 2\n" or "can't create new thread" in result.stderr
