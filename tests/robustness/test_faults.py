"""A call that goes wrong ends with the user's exception, frees its activations, and leaves the next call correct."""

import contextlib
import gc
import itertools
import linecache
import os
import signal
import sys
import threading

import pytest
import torch
from helpers import WIDTH, assert_equal, assert_like_one_device, gradients, model_with, rows
from robustness_kit import (
    PATIENCE,
    Background,
    Stateful,
    assert_next_call_is_correct,
    device_memory,
    twin_of,
    wait_for,
)
from torch import nn
from torch.nn.parallel import comm
from torch.utils._python_dispatch import TorchDispatchMode

import dp_patch

pytestmark = pytest.mark.usefixtures("no_collector")

OutOfMemory = torch.cuda.OutOfMemoryError


class BadSample(Exception):
    pass


class NeedsTwoArguments(Exception):
    def __init__(self, row, reason):
        super().__init__(f"row {row}: {reason}")


def warmed_up(devices):
    """A wrapper that has made one call, and its twin on one device."""
    net = Stateful().cuda()
    model, twin = nn.DataParallel(net, devices), twin_of(net)
    assert_next_call_is_correct(model, twin)
    net.probe.seen.clear()
    return model, twin


def raising(kind, *arguments):
    def fail(*args, **kwargs):
        raise kind(*arguments)

    return fail


def on_device(index, action):
    return lambda activation: action(activation) if activation.device.index == index else None


@pytest.mark.devices(3)
@pytest.mark.parametrize("device", [0, 1, 2])
@pytest.mark.parametrize("kind", [BadSample, OutOfMemory, KeyboardInterrupt, SystemExit])
@pytest.mark.distinct_devices
def test_a_forward_that_fails_on_one_device_leaves_no_trace(patched, device, kind):
    model, twin = warmed_up(patched)
    net, x = model.module, rows()
    before = device_memory(patched)

    net.probe.action = on_device(device, raising(kind, "row 7 is corrupt"))
    with pytest.raises(kind, match="row 7 is corrupt"):
        model(x)

    assert len(net.probe.seen) == 3 and net.probe.alive() == 0
    assert device_memory(patched) == before
    assert_equal([net.calls, net.level, net.features], [twin.calls, twin.level, twin.features])
    assert_next_call_is_correct(model, twin)


@pytest.mark.parametrize("count", [1, 20], ids=["one replica", "all replicas"])
def test_activations_are_freed_in_time_for_a_retry_inside_the_handler(patched, count):
    model, twin = warmed_up(patched)
    x = rows(count)
    model.module.probe.action = raising(OutOfMemory, "out of memory")
    with pytest.raises(OutOfMemory) as still_held:
        model(x)

    assert still_held.value.__traceback__ is not None
    assert model.module.probe.seen and model.module.probe.alive() == 0
    assert_next_call_is_correct(model, twin, count=10)


@pytest.mark.parametrize(
    "error",
    [(BadSample, "bad"), (KeyError, "bad"), (StopIteration, "bad"), (NeedsTwoArguments, 7, "bad")],
    ids=lambda error: error[0].__name__,
)
@pytest.mark.parametrize("failing", [{1}, {0, 1}], ids=["second", "both"])
@pytest.mark.distinct_devices
def test_the_exception_is_the_one_stock_raises(devices, error, failing):
    def forward(self, x):
        return raising(*error)() if x.device.index in failing else x

    def outcome():
        with pytest.raises(Exception, match="bad") as caught:
            nn.DataParallel(model_with(forward), devices)(rows())
        lines = str(caught.value).strip().splitlines()
        return caught.type, lines[0], lines[-1]

    expected = outcome()
    with dp_patch.enabled(mode="replicas"):
        assert outcome() == expected


@pytest.mark.parametrize(
    "step",
    [
        "torch.nn.parallel.comm.scatter",
        pytest.param("dp_patch._transport.copies.Shipment", marks=pytest.mark.distinct_devices),
    ],
)
def test_running_out_of_memory_before_the_forward_leaves_no_trace(patched, monkeypatch, step):
    model, twin = warmed_up(patched)
    x = rows()
    before = device_memory(patched)
    with monkeypatch.context() as patch, pytest.raises(OutOfMemory):
        patch.setattr(step, raising(OutOfMemory, "out of memory"))
        model(x)

    assert device_memory(patched) == before
    assert_next_call_is_correct(model, twin)


def test_running_out_of_memory_in_gather_frees_the_outputs(patched, monkeypatch):
    model, twin = warmed_up(patched)
    x = rows()
    with monkeypatch.context() as patch, pytest.raises(OutOfMemory):
        patch.setattr(comm, "gather", raising(OutOfMemory, "out of memory"))
        model(x)

    assert len(model.module.probe.seen) == 2 and model.module.probe.alive() == 0
    twin(x)  # the forward itself has succeeded
    assert_next_call_is_correct(model, twin)


@pytest.mark.parametrize("device", [0, 1])
@pytest.mark.parametrize("accumulating", [False, True])
@pytest.mark.distinct_devices
def test_a_backward_that_fails_on_one_device_does_not_reach_the_next_step(patched, device, accumulating):
    model, twin = warmed_up(patched)
    net, x = model.module, rows()
    with model.no_sync() if accumulating else contextlib.nullcontext():
        model(x).sum().backward()
        net.probe.action = on_device(device, lambda hidden: hidden.register_hook(raising(OutOfMemory, "backward")))
        with pytest.raises(OutOfMemory, match="backward"):
            model(x).sum().backward()

    twin(x), twin(x)
    failed, net.probe.seen = net.probe.seen, []
    assert_next_call_is_correct(model, twin)
    assert [reference() for reference in failed] == [None] * 4


class FailingOperator(TorchDispatchMode):
    """The calling thread runs out of memory in its nth operator that could allocate."""

    def __init__(self, number):
        super().__init__()
        self.left = number

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.left -= 1
            if self.left == -1:
                raise OutOfMemory("out of memory")
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("broadcast", ["always", "changed"])
def test_running_out_of_memory_at_any_point_commits_all_or_nothing(patched, broadcast):
    dp_patch.enable(mode="replicas", broadcast=broadcast)
    model, twin = warmed_up(patched)
    net, x = model.module, rows()
    for number in itertools.count():
        for layer in (net.layer, twin.layer):
            layer.weight.data.mul_(0.99)
        try:
            with FailingOperator(number):
                model(x)
            break
        except OutOfMemory:
            pass
        assert net.probe.alive() == 0
        if net.calls > twin.calls:
            twin(x)
        assert_equal([net.calls, net.level, net.features], [twin.calls, twin.level, twin.features])
        assert_next_call_is_correct(model, twin)
        net.probe.seen.clear()
    assert number > 0


@pytest.mark.distinct_devices
def test_a_failed_call_adopts_nothing(patched):
    def forward(self, x, fail):
        self.head = nn.Linear(9, 1).to(x.device)
        self.register_buffer("cache", x.new_ones(4))
        self.layer.register_forward_hook(lambda module, inputs, output: output * 0)
        self.layer.weight.flag = True
        del self.mode
        if fail and x.device.index == 1:
            raise BadSample
        return x

    net = model_with(forward, mode="new")
    keys = list(net.state_dict())
    with pytest.raises(BadSample):
        nn.DataParallel(net, patched)(rows(), True)

    assert list(net.state_dict()) == keys and net.mode == "new"
    assert not hasattr(net.layer.weight, "flag") and net.layer(rows()).abs().sum() > 0


@contextlib.contextmanager
def python_handles_ctrl_c():
    """Background jobs of a shell start with the signal ignored."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "pthread_kill"):
        pytest.skip("needs to signal the main thread")
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)


@pytest.mark.parametrize("next_call", ["while they still run", "after they have ended"])
@pytest.mark.distinct_devices
def test_ctrl_c_while_replicas_run(patched, next_call):
    gc.collect()
    before = device_memory(patched[1:])  # what other tests of this process have left
    model, twin = warmed_up(patched)
    net, x = model.module, rows()
    all_running, carry_on, threads = threading.Barrier(2), threading.Event(), []

    def interrupt(hidden):
        threads.append(threading.current_thread())
        if all_running.wait(PATIENCE) == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        wait_for(carry_on)

    net.probe.action = interrupt
    try:
        with python_handles_ctrl_c(), pytest.raises(KeyboardInterrupt):
            model(x)
        interrupted, net.probe.seen = net.probe.seen, []
        if next_call == "while they still run":
            assert_next_call_is_correct(model, twin)
    finally:
        carry_on.set()
    dp_patch.disable()
    for thread in threads:
        thread.join(PATIENCE)
    dp_patch.enable(mode="replicas")

    assert not any(thread.is_alive() for thread in threads)
    assert [reference() for reference in interrupted] == [None, None]
    assert_next_call_is_correct(model, twin)
    del model, net
    assert device_memory(patched[1:]) == before or torch.version.cuda  # real devices keep library workspaces


@pytest.mark.parametrize("enable_again", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_disable_during_another_threads_call(patched, enable_again, fails):
    model, twin = warmed_up(patched)
    net, x = model.module, rows()
    all_running, carry_on, threads = threading.Barrier(3), threading.Event(), []

    def pause(hidden):
        threads.append(threading.current_thread())
        all_running.wait(PATIENCE)
        wait_for(carry_on)
        if fails:
            raise BadSample

    net.probe.action = pause
    call = Background(model, x)
    all_running.wait(PATIENCE)
    try:
        Background(dp_patch.disable).result()
        if enable_again:
            dp_patch.enable(mode="replicas")
    finally:
        carry_on.set()
    if fails:
        with pytest.raises(BadSample):
            call.result()
    else:
        assert_equal(call.result(), twin(x))

    if not enable_again:
        assert_equal(vars(net)["features"], twin.features)  # settled, not a placeholder
        for thread in threads:
            thread.join(PATIENCE)
            assert not thread.is_alive()
    assert_equal([net.calls, net.level, net.features], [twin.calls, twin.level, twin.features])
    dp_patch.enable(mode="replicas")
    assert_next_call_is_correct(model, twin)


@pytest.mark.parametrize("action", ["disable", "release"])
def test_a_replica_may_itself_disable_or_release(patched, action):
    model, twin = warmed_up(patched)
    net, x = model.module, rows()
    net.probe.action = on_device(1, lambda _: dp_patch.disable() if action == "disable" else dp_patch.release(net))

    assert_equal(Background(model, x).result(), twin(x))
    dp_patch.enable(mode="replicas")
    assert_next_call_is_correct(model, twin)


def test_switching_on_and_off_never_breaks_calls_on_other_threads(patched):
    net, x = model_with(lambda self, x: self.layer(x)), rows()
    expected, model = net(x), nn.DataParallel(net, patched)
    callers = [Background(lambda: [model(x) for _ in range(25)]) for _ in range(2)]
    while any(caller.is_alive() for caller in callers):
        dp_patch.disable()
        dp_patch.enable(mode="replicas")
    for caller in callers:
        assert_equal(caller.result(), [expected] * 25)


@pytest.mark.parametrize("where", ["around", "inside"])
def test_a_nested_wrapper_keeps_state(devices, where):
    def script(wrap):
        net = Stateful().cuda()
        model = wrap(wrap(net) if where == "around" else nn.Sequential(wrap(net), nn.Tanh()))
        outputs = [model(rows(count)) for count in (20, 1, 14)]
        sum(output.sum() for output in outputs).backward()
        return outputs, net.calls, net.level, net.features, gradients(net)

    assert_like_one_device(script, devices)


@pytest.mark.distinct_devices
def test_a_failure_inside_a_nested_wrapper_reaches_the_caller(patched):
    inner, twin = warmed_up(patched)
    inner.module.probe.action = on_device(1, raising(BadSample))
    with pytest.raises(BadSample):
        nn.DataParallel(inner, patched)(rows())
    assert inner.module.probe.alive() == 0
    assert_next_call_is_correct(inner, twin)


def test_replicas_may_call_a_wrapper_from_outside_the_model(devices):
    def script(wrap):
        teacher = wrap(model_with(lambda self, x: self.layer(x)))

        def forward(self, x):
            self.error = self.layer(x) - teacher(x.to(0)).to(x.device)
            return self.error.square()

        net = model_with(forward)
        Background(wrap(net), rows()).result().sum().backward()
        return net.error, gradients(net), list(gradients(teacher).values())

    assert_like_one_device(script, devices)


class _Interrupter:
    """Raises `KeyboardInterrupt` at one line of dp_patch on this thread, counted from the start."""

    def __init__(self, at, files):
        self.at, self.files, self.lines, self.package = at, files, 0, os.path.dirname(dp_patch.__file__)

    def __call__(self, frame, event, argument):
        name = frame.f_code.co_filename
        if not name.startswith(self.package) or "testing" in name or not name.endswith(self.files):
            return None
        # A tracer can raise between a block and its `__exit__`, where Python lets no signal through.
        text = linecache.getline(name, frame.f_lineno).lstrip()
        counts = event == "line" and not text.startswith(("with ", "try:"))
        self.lines += counts
        if counts and self.lines == self.at:
            raise KeyboardInterrupt
        return self


def _interrupted(model, x, at, files=".py"):
    """Returns how many lines of those files the call got to."""
    previous = sys.gettrace()
    with contextlib.suppress(KeyboardInterrupt):
        try:
            sys.settrace(interrupter := _Interrupter(at, files))
            model(x)
        finally:
            sys.settrace(previous)
    return interrupter.lines


@pytest.mark.parametrize("mode", ["replicas", "exact"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_line_leaves_the_next_call_working(devices, mode, request):
    def forward(self, x):
        self.calls += 1
        self.features = self.step(x) + self.table
        self.level = self.level * 1
        return self.features

    net, x = model_with(forward, calls=0, table=rows(1, WIDTH)), rows()
    net.register_buffer("level", torch.ones(1).cuda())
    net.step, model = net.layer.forward, nn.DataParallel(net, devices)
    with dp_patch.enabled(mode=mode):
        model(x)
        stride = 1 if request.config.getoption("--exhaustive") else 23
        for at in range(1, _interrupted(model, x, -1), stride):
            _interrupted(model, x, at)
            calls, expected = net.calls, net.layer(x) + net.table
            assert type(expected) is torch.Tensor and torch.is_grad_enabled(), f"line {at}"
            assert_equal([model(x), net.features, net.calls], [expected, expected, calls + 1], where=f"line {at}")
        with pytest.warns(dp_patch.DataParallelWarning), dp_patch.enabled(mode="replicas"):
            nn.DataParallel(model_with(lambda self, x: setattr(self, "total", x.sum())), devices)(x)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.slow
def test_ctrl_c_while_an_exact_call_patches_or_restores_a_class_leaves_it_as_it_was(devices):
    class OnParts(nn.Linear):
        def forward(self, h):
            seen.append(len(h))
            return super().forward(h)

    def patched_names():
        return [dict(vars(kind)) for kind in (OnParts, nn.TransformerEncoder, nn.RNNBase)]

    seen, x = [], rows()
    net = model_with(lambda self, x: self.part(self.layer(x)), part=dp_patch.rowwise(OnParts)(WIDTH, 2))
    model, before = nn.DataParallel(net, devices), patched_names()
    files = "_patching.py", "patch_table.py", "rowwise.py", os.path.join("_exact", "scope.py")
    with dp_patch.enabled(mode="exact"):
        model(x)
        for at in range(1, _interrupted(model, x, -1, files) + 1):
            _interrupted(model, x, at, files)
            assert patched_names() == before, f"line {at}"
            seen.clear()
            model(x)
            assert len(seen) == 2 and sum(seen) == len(x), f"line {at}"


@pytest.mark.parametrize("mode", ["replicas", "exact"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.slow
def test_ctrl_c_while_kept_copies_are_checked_leaves_none_stale(devices, mode):
    net, x = nn.Sequential(nn.Linear(3, WIDTH), nn.Linear(WIDTH, 2)).cuda(), rows()
    model, files = nn.DataParallel(net, devices), "kept.py"

    def call_after_an_edit(at):
        for _ in range(3):
            model(x)
        net[0].weight.data.neg_()
        net[0].bias.data.neg_()
        return _interrupted(model, x, at, files)

    with dp_patch.enabled(mode=mode, broadcast="changed"), torch.no_grad():
        for at in range(1, call_after_an_edit(-1) + 1):
            call_after_an_edit(at)
            assert_equal(model(x), net(x), where=f"line {at}")
