"""Reference counting alone frees what a call made, and a model that was dropped."""

import functools
import gc
import time
import weakref
from types import SimpleNamespace

import pytest
import torch
from helpers import rows
from robustness_kit import Probe, device_memory
from torch import nn
from torch.autograd import Variable
from torch.nn.parallel import gather, parallel_apply, scatter
from torch.utils.checkpoint import checkpoint

import dp_patch

pytestmark = pytest.mark.usefixtures("no_collector")


class Plain(nn.Module):
    refers_to_itself = False  # then it needs the collector on one device too

    def __init__(self):
        super().__init__()
        self.first, self.second, self.probe = nn.Linear(3, 9), nn.Linear(9, 9), Probe()

    def block(self, hidden):
        hidden = self.second(hidden).tanh()
        self.probe(hidden)
        return hidden * 2

    def forward(self, x):
        return self.block(self.first(x))


class StoresActivations(Plain):
    def forward(self, x):
        hidden = self.first(x)
        self.features, self.named = hidden, {"pair": (hidden.tanh(), [hidden.sin()])}
        return self.block(hidden)


class RebindsBuffer(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(9))

    def forward(self, x):
        self.level = self.level * 0.9
        return super().forward(x) * self.level


class ReentrantCheckpoint(Plain):
    reentrant = True

    def forward(self, x):
        hidden = self.first(x)
        return checkpoint(self.block, hidden, use_reentrant=self.reentrant) if hidden.requires_grad else hidden


class NonReentrantCheckpoint(ReentrantCheckpoint):
    reentrant = False


class CheckpointThatStores(NonReentrantCheckpoint):
    refers_to_itself = True  # through the stored tensor's graph

    def forward(self, x):
        self.features = super().forward(x)
        return self.features * 2


class ReentrantCheckpointThatStores(CheckpointThatStores):
    reentrant = True


def ignore(*arguments):
    pass


class BackwardHooks(Plain):
    def __init__(self):
        super().__init__()
        self.second.register_full_backward_hook(ignore)
        self.second.register_full_backward_pre_hook(ignore)


class TensorHookOnAMethod(Plain):
    def on_gradient(self, gradient):
        self.gradient = gradient

    def forward(self, x):
        hidden = self.first(x)
        if hidden.requires_grad:
            hidden.register_hook(self.on_gradient)
        return self.block(hidden)


class GradCam(TensorHookOnAMethod):
    refers_to_itself = True

    def forward(self, x):
        self.features = super().forward(x)
        return self.features * 2


class BoundMethods(Plain):
    refers_to_itself = True

    def __init__(self):
        super().__init__()
        self.step, self.partial = self.block, functools.partial(type(self).block, self)
        self.steps = [lambda hidden: self.block(hidden), self.second]
        self.second.register_forward_hook(self.remember)

    def remember(self, module, inputs, output):
        self.features = output

    def forward(self, x):
        return self.steps[0](self.partial(self.step(self.first(x))))


class Recurrent(Plain):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(3, 3)

    def forward(self, x):
        return super().forward(self.cell(x.unsqueeze(0))[0][0])


MODELS = [
    Plain,
    StoresActivations,
    RebindsBuffer,
    ReentrantCheckpoint,
    NonReentrantCheckpoint,
    CheckpointThatStores,
    ReentrantCheckpointThatStores,
    BackwardHooks,
    TensorHookOnAMethod,
    GradCam,
    BoundMethods,
    Recurrent,
]
each_model = pytest.mark.parametrize("kind", MODELS, ids=lambda kind: kind.__name__)


def by_wrapper(net, x, devices):
    return nn.DataParallel(net, devices)(x)


def by_hand(net, x, devices):
    replicas = nn.parallel.replicate(net, devices)
    return gather(nn.parallel.parallel_apply(replicas, scatter(x, devices)), devices[0])


def modules_alive(kind):
    return sum(type(thing) is kind for thing in gc.get_objects())


@pytest.fixture
def young_objects_only():
    """Keeps the collector's passes short, by hiding all that torch and earlier tests have made."""
    gc.freeze()
    yield
    gc.unfreeze()


@each_model
@pytest.mark.parametrize("call", [by_wrapper, by_hand])
@pytest.mark.usefixtures("young_objects_only")
def test_training_steps_pile_nothing_up(patched, kind, call):
    net, x, memory, replicas = kind().cuda(), rows(), [], []
    for step in range(9):
        loss = call(net, x, patched).sum()  # the earlier graph lives until here, as in most loops
        loss.backward()
        if step % 3 == 2:
            with torch.no_grad():
                call(net, x, patched)
            memory.append(device_memory(patched))
            replicas.append(modules_alive(kind))

    assert memory[-1] == memory[1]
    assert replicas[-1] == replicas[1]


@pytest.mark.parametrize("kind", [kind for kind in MODELS if not hasattr(kind, "reentrant")], ids=lambda k: k.__name__)
@pytest.mark.usefixtures("young_objects_only")
def test_a_call_leaves_no_cycles_to_collect(patched, kind):
    net, x = kind().cuda(), rows()

    def garbage_of(call):
        for _ in range(2):
            gc.collect()
            for _ in range(4):
                call(x).sum().backward()
        return gc.collect()

    on_one_device = garbage_of(net)
    assert garbage_of(nn.DataParallel(net, patched)) <= on_one_device * len(patched)


@pytest.mark.parametrize(
    "kind", [Plain, RebindsBuffer, ReentrantCheckpoint, NonReentrantCheckpoint, TensorHookOnAMethod, Recurrent]
)
def test_activations_die_with_the_output(patched, kind):
    net = kind().cuda()
    output = nn.DataParallel(net, patched)(rows())
    output.sum().backward(retain_graph=True)
    del output
    assert net.probe.seen and net.probe.alive() == 0


# GradCam's cycle runs through autograd's C++ objects, so it is never freed on one device either.
@pytest.mark.parametrize("kind", [kind for kind in MODELS if kind is not GradCam], ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("how", ["plainly", "with kept weights", "in a no_sync window"])
@pytest.mark.usefixtures("young_objects_only")
def test_a_dropped_model_is_freed_as_on_one_device(patched, kind, how):
    dp_patch.enable(mode="replicas", broadcast="changed" if how == "with kept weights" else "always")
    x = rows()
    nn.DataParallel(Plain().cuda(), patched)(x).sum().backward()  # real devices allocate workspaces once
    before = device_memory(patched)
    model = nn.DataParallel(kind().cuda(), patched)
    for _ in range(2):
        model(x).sum().backward()
    if how == "in a no_sync window":
        with model.no_sync():
            model(x).sum().backward()

    references = [weakref.ref(thing) for thing in (*model.modules(), *model.parameters())]
    del model
    for _ in range(100):  # one of autograd's threads may hold the last graph for a moment after backward returns
        if kind.refers_to_itself:
            gc.collect()
        if all(reference() is None for reference in references) and device_memory(patched) == before:
            break
        time.sleep(0.05)
    assert [reference() for reference in references] == [None] * len(references)
    assert device_memory(patched) == before


@each_model
@pytest.mark.parametrize("leave", [nn.Module.cpu, dp_patch.release], ids=["cpu", "release"])
@pytest.mark.distinct_devices
def test_no_replica_holds_memory_once_the_model_has_left(patched, kind, leave):
    dp_patch.enable(mode="replicas", broadcast="changed")
    x = rows()
    nn.DataParallel(Plain().cuda(), patched)(x).sum().backward()
    before = device_memory(patched[1:])
    net = kind().cuda()
    for _ in range(2):
        nn.DataParallel(net, patched)(x).sum().backward()
    assert device_memory(patched[1:]) > before

    leave(net)
    for name in ("features", "named"):  # their graphs are the user's to keep
        vars(net).pop(name, None)
    assert device_memory(patched[1:]) == before


@pytest.mark.distinct_devices
def test_callbacks_that_autograd_keeps_after_backward_hold_no_memory(patched, monkeypatch):
    engine, kept = Variable._execution_engine, []

    def queue_and_keep(callback):  # as a device's thread does, until it is next scheduled
        kept.append(callback)
        engine.queue_callback(callback)

    keeping = SimpleNamespace(run_backward=engine.run_backward, queue_callback=queue_and_keep)
    nn.DataParallel(Plain().cuda(), patched)(rows()).sum().backward()
    before, net = device_memory(patched[1:]), TensorHookOnAMethod().cuda()
    with monkeypatch.context() as patch:
        patch.setattr(Variable, "_execution_engine", keeping)
        nn.DataParallel(net, patched)(rows()).sum().backward()

    dp_patch.release(net)
    assert kept and device_memory(patched[1:]) == before


def test_held_replicas_do_not_keep_a_dropped_model_alive(patched):
    net, x = Plain().cuda(), rows()
    expected, reference = net(x).detach(), weakref.ref(net)
    replicas = nn.parallel.replicate(net, patched)
    del net
    assert reference() is None
    outputs = parallel_apply(replicas, scatter(x, patched))
    torch.testing.assert_close(gather(outputs, 0), expected)
