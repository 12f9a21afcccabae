"""On a replica, whatever pointed into the source's tree, or at device 0, points at the replica's own."""

import collections
import dataclasses
import functools
import logging
import types
import weakref

import pytest
import torch
from helpers import (
    FEATURES,
    ROWS,
    WIDTH,
    assert_like_one_device,
    assert_like_stock,
    gradients,
    model_with,
    rows,
)
from scripts import assert_like_one_device_in, each, main_styles, on_devices, put, train, warns_once
from torch import nn
from torch.nn import functional as F

Stage = collections.namedtuple("Stage", "layer gain")


class Dispatcher(nn.Module):
    def __init__(self, refer, use=lambda target, x: target(x)):
        super().__init__()
        self.layer, self.child = nn.Linear(FEATURES, WIDTH), nn.Module()
        self.register_buffer("shift", torch.randn(WIDTH))
        self.cuda()
        vars(self.child).update(target=refer(self), use=use)

    def project(self, x, gain=1.0):
        return self.layer(x) * gain + self.shift

    def forward(self, x):
        return self.child.use(self.child.target, x)


class Helper:
    def __init__(self, owner):
        self.owner = owner

    def __call__(self, x):
        return self.owner.project(x)


class SlottedHelper:
    __slots__ = ("owner",)
    __init__, __call__ = Helper.__init__, Helper.__call__


@dataclasses.dataclass(frozen=True)
class FrozenHelper:
    owner: nn.Module
    __call__ = Helper.__call__


def recursive(net):
    def step(x, depth=2):
        return step(x * 2, depth - 1) if depth else net.project(x)

    return step


def closure_over_tensors(net):
    weight, shift = net.layer.weight, net.shift
    return lambda x: F.linear(x, weight, shift)


CALLABLES = {
    "bound method": lambda net: net.project,
    "forward of a child": lambda net: net.layer.forward,
    "__call__ of a child": lambda net: net.layer.__call__,
    "method of a parameter": lambda net: lambda x, mm=net.layer.weight.mm: mm(x.t()).t(),
    "MethodType": lambda net: types.MethodType(lambda self, x: self.project(x), net),
    "partial of a method": lambda net: functools.partial(net.project, gain=2.0),
    "partial with the model": lambda net: functools.partial(Dispatcher.project, net),
    "partial with a weight": lambda net: functools.partial(F.linear, weight=net.layer.weight),
    "closure": lambda net: lambda x: net.project(x),
    "closure over tensors": closure_over_tensors,
    "recursive closure": recursive,
    "default argument": lambda net: lambda x, layer=net.layer: layer(x),
    "keyword default": lambda net: lambda x, *, layer=net.layer: layer(x),
    "decorated method": lambda net: torch.enable_grad()(net.project),
    "autocast method": lambda net: torch.autocast("cuda", enabled=False)(net.project),
    "unregistered parent": lambda net: net.layer,
    "weak proxy": lambda net: weakref.proxy(net.layer),
    "helper": Helper,
    "helper with slots": SlottedHelper,
    "frozen dataclass": FrozenHelper,
}


@each("refer", CALLABLES)
def test_callable_follows_the_replica(devices, refer):
    def script(wrap):
        net = Dispatcher(refer)
        target = net.child.target
        return train(wrap(net), net), net.child.target is target

    assert_like_one_device(script, devices)


@pytest.mark.distinct_devices
def test_stock_runs_a_bound_method_on_the_source(devices):
    with pytest.raises(RuntimeError, match="same device"):
        nn.DataParallel(Dispatcher(CALLABLES["bound method"]), devices)(rows())


def cyclic(net):
    stages = [net.layer]
    stages.append(stages)
    return stages


CONTAINERS = {
    "tuple": (lambda net: (net.layer,), lambda held, x: held[0](x)),
    "named tuple": (lambda net: Stage(net.layer, 2), lambda held, x: held.layer(x) * held.gain),
    "list of tensors": (lambda net: [net.layer.weight, net.shift], lambda held, x: F.linear(x, *held)),
    "dict of methods": (lambda net: {"a": [net.project]}, lambda held, x: held["a"][0](x)),
    "ordered dict": (lambda net: collections.OrderedDict(a=net.layer), lambda held, x: held["a"](x)),
    "dict keyed by layer": (lambda net: {net.layer: 2}, lambda held, x: sum(f(x) * g for f, g in held.items())),
    "set": (lambda net: {net.layer}, lambda held, x: next(iter(held))(x)),
    "cyclic list": (cyclic, lambda held, x: held[1][1][0](x)),
    "namespace": (lambda net: types.SimpleNamespace(layer=net.layer), lambda held, x: held.layer(x)),
    "weak reference": (weakref.ref, lambda held, x: held().project(x)),
}


@each("case", CONTAINERS)
def test_container_follows_the_replica(devices, case):
    assert_like_one_device(lambda wrap: train(wrap(net := Dispatcher(*case)), net), devices)


@main_styles
def test_forward_replaced_on_the_instance_follows_the_replica(devices, style):
    def script(wrap):
        net = Dispatcher(CALLABLES["bound method"])
        for module in (net, net.layer):
            module.forward = functools.wraps(module.forward)(lambda x, inner=module.forward: inner(x).tanh())
        return train(wrap(net), net)

    assert_like_one_device_in(style, script, devices)


EDITS = {
    "append": lambda net: net.stages.append(net.other),
    "replace": lambda net: net.stages.__setitem__(0, net.other),
    "add a function": lambda net: net.stages.append(lambda x: x[:, :1]),
    "helper's field": lambda net: setattr(net.helper, "gain", 5),
    "helper's layer": lambda net: setattr(net.helper, "layer", net.other),
    "swap the layer behind a closure": lambda net: setattr(net, "layer", nn.Linear(FEATURES, WIDTH).cuda()),
}


@each("edit", EDITS)
def test_edit_of_a_translated_object_reaches_the_replicas(devices, edit):
    def forward(self, x):
        return sum(stage(x) for stage in self.stages) + self.helper.layer(x) * self.helper.gain

    def script(wrap):
        net = model_with(forward, other=nn.Linear(FEATURES, WIDTH), third=nn.Linear(FEATURES, WIDTH))
        net.stages, net.helper = [net.third, lambda x: net.layer(x)], types.SimpleNamespace(layer=net.third, gain=2)
        model = wrap(net)
        model(rows())
        model(rows())
        edit(net)
        return model(rows())

    assert_like_one_device(script, devices)


@on_devices(3)
@each(
    "refer",
    {name: CALLABLES[name] for name in ("bound method", "closure", "partial with a weight", "helper", "weak proxy")},
)
def test_reference_made_in_a_forward_points_at_the_source_and_at_later_replicas(devices, refer):
    def script(wrap):
        net = Dispatcher(lambda net: None)
        net.register_forward_pre_hook(
            lambda self, args: None if self.child.target else vars(self.child).update(target=refer(self))
        )
        trained = train(wrap(net), net, sizes=(2, ROWS))
        return trained, net(rows())

    assert_like_one_device(script, devices)


def test_aliases_stay_identical_on_a_replica(patched):
    def forward(self, x):
        assert self.stages is self.layer.stages and self.stages[0] is self.layer and self.step.__self__ is self
        assert self.table is self.layer.table and self.log is log and self.stages[1] is log
        return x

    log, net = [], model_with(forward)
    net.stages = net.layer.stages = [net.layer, log]
    net.table = net.layer.table = rows()
    net.step, net.log = net.forward, log
    train(nn.DataParallel(nn.Sequential(net, nn.Linear(FEATURES, 1).cuda()), patched), net)


HOOKS = {
    "method": lambda net: net.layer.register_forward_hook(net.keep),
    "partial": lambda net: net.layer.register_forward_hook(functools.partial(type(net).keep, net)),
    "closure": lambda net: net.layer.register_forward_hook(lambda layer, args, out: setattr(net, "tapped", out)),
    "pre-hook": lambda net: net.layer.register_forward_pre_hook(lambda _, args: setattr(net, "tapped", args[0])),
    "with kwargs": lambda net: net.layer.register_forward_hook(
        lambda layer, args, kwargs, out: net.keep(layer, args, out), with_kwargs=True, always_call=True
    ),
    "method of a helper": lambda net: net.layer.register_forward_hook(put(net, "tap", Tap(net)).keep),
}


class Tap:
    def __init__(self, owner):
        self.owner = owner

    def keep(self, layer, args, out):
        self.owner.tapped = out


@each("register", HOOKS)
def test_forward_hook_follows_the_replica(devices, register):
    class Net(nn.Module):
        def keep(self, layer, args, out):
            self.tapped = out

        def forward(self, x):
            return self.layer(x) * self.tapped[:, :1]

    def script(wrap):
        net = Net()
        net.layer = nn.Linear(FEATURES, WIDTH).cuda()
        register(net)
        return train(wrap(net), net), net.tapped

    assert_like_one_device(script, devices)


def test_each_replica_has_its_own_hook_tables(patched):
    tables = []
    net = model_with(lambda self, x: tables.extend([self._forward_hooks, self._forward_pre_hooks]) or x)
    nn.DataParallel(net, patched)(rows())
    assert len({*map(id, tables), id(net._forward_hooks), id(net._forward_pre_hooks)}) == 6


def test_hook_that_holds_the_model_and_an_outside_container_still_fills_it(devices):
    def script(wrap):
        net, sizes, count = model_with(lambda self, x: self.layer(x)), [], 0

        def hook(layer, args, out):
            nonlocal count
            count = 1
            sizes.append((len(out), net.training))

        net.layer.register_forward_hook(hook)
        train(wrap(net), net)
        return sizes, count

    assert_like_stock(script, devices)


def test_outside_recorder_that_holds_the_model_keeps_recording(devices):
    class Recorder:
        def __init__(self, model):
            self.model, self.last, self.sizes = model, None, []
            model.layer.register_forward_hook(self.record)
            model.layer.register_forward_hook(lambda *call: self.record(*call))

        def record(self, layer, args, out):
            self.last = len(out)
            self.sizes.append(len(out))

    def script(wrap):
        recorder = Recorder(model_with(lambda self, x: self.layer(x)))
        train(wrap(recorder.model), recorder.model)
        return recorder.last, recorder.sizes

    assert_like_stock(script, devices)


class Trainer(Helper):
    def __init__(self, owner):
        self.owner, self.loaders = owner, {"train": torch.utils.data.DataLoader([1])}


class Experiment(Helper):
    def __init__(self, owner):
        self.owner, self.optimizer = owner, torch.optim.SGD(owner.parameters(), lr=0.1)


@each(
    "build",
    {
        "trainer": Trainer,
        "object with an optimizer": Experiment,
        "optimizer": lambda net: torch.optim.Adam(net.parameters()),
        "scheduler": lambda net: torch.optim.lr_scheduler.StepLR(torch.optim.SGD(net.parameters(), lr=0.1), 1),
        "logger": lambda net: logging.getLogger("training"),
        "indirect holder": lambda net: types.SimpleNamespace(state=types.SimpleNamespace(model=net)),
        "helper in a list": lambda net: [Helper(net)],
        "list of other layers": lambda net: [nn.Linear(1, 1)],
    },
)
def test_other_objects_stay_shared(patched, build):
    seen = []
    net = model_with(lambda self, x: seen.append(self.other) or x)
    net.other = build(net)
    nn.DataParallel(net, patched)(rows())
    assert [other is net.other for other in seen] == [True, True]


@pytest.mark.parametrize("register", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_backward_hooks_are_not_translated(patched, register):
    owners, net = [], model_with(lambda self, x: self.layer(x))
    getattr(net.layer, register)(lambda *call: owners.append(net))
    nn.DataParallel(net, patched)(rows().requires_grad_()).sum().backward()
    assert owners == [net, net]


@each(
    "case",
    {
        "list": (lambda net: [net.layer], lambda held: held.append(1)),
        "dict": (lambda net: {"layer": net.layer, "calls": 0}, lambda held: held.update(calls=1)),
        "nested list": (lambda net: ([net.layer],), lambda held: held[0].append(1)),
        "helper": (Helper, lambda held: setattr(held, "calls", 1)),
    },
)
def test_write_to_a_translated_copy_warns_once(patched, case):
    build, write = case
    net = model_with(lambda self, x: write(self.held) or self.layer(x))
    net.held = build(net)
    with warns_once("held", "copy"):
        train(nn.DataParallel(net, patched), net)


@each(
    "case",
    {
        "tensor": (lambda: rows(1), lambda held: held),
        "scalar": (lambda: rows(1).sum(), lambda held: held),
        "tuple": (lambda: (None, (rows(1), 2)), lambda held: held[1][0]),
        "named tuple": (lambda: Stage(rows(1), 2), lambda held: held.layer),
        "device": (lambda: torch.device("cuda:0"), lambda held: torch.ones(1, device=held)),
        "current device": (lambda: torch.device("cuda"), lambda held: torch.ones(1, device=held)),
    },
)
def test_what_names_device_0_moves_with_the_replica(devices, case):
    build, use = case

    def script(wrap):
        net = model_with(lambda self, x: self.layer(x - use(self.held)), held=(held := build()))
        return train(wrap(net), net), net.held is held

    assert_like_one_device(script, devices)


def test_moved_tensor_gets_its_gradient(devices):
    def script(wrap):
        leaf = rows(1).requires_grad_()
        net = model_with(lambda self, x: self.layer(x * self.leaf) * self.derived.sum(), leaf=leaf)
        for _ in range(2):
            net.derived = leaf.exp()
            wrap(net)(rows()).sum().backward()
        return leaf.grad

    assert_like_one_device(script, devices)


def test_moved_tensor_with_a_spent_graph_that_the_forward_does_not_use_is_harmless(devices):
    def script(wrap):
        net = model_with(lambda self, x: self.layer(x))
        model = wrap(net)
        for _ in range(3):
            net.last_loss = model(rows()).square().mean()
            net.last_loss.backward()
        return gradients(net)

    assert_like_stock(script, devices)


@on_devices(3)
@pytest.mark.distinct_devices
def test_tensors_and_devices_elsewhere_stay(patched):
    held = {"a": torch.ones(2), "b": rows().cuda(2), "c": torch.device("cpu"), "d": torch.device("cuda", 2)}
    seen = []
    net = model_with(lambda self, x: seen.extend(getattr(self, name) is held[name] for name in held) or x, **held)
    nn.DataParallel(net, patched)(rows())
    assert seen == [True] * 12


def test_in_place_write_to_a_host_tensor_is_shared_as_under_stock(devices):
    def forward(self, x):
        self.sizes[x.device.index] += len(x)
        return x

    def script(wrap):
        net = model_with(forward, sizes=torch.zeros(2))
        wrap(net)(rows())
        return net.sizes

    assert_like_stock(script, devices)


@each(
    "write",
    {
        "method": lambda held: held.add_(1),
        "item": lambda held: held.__setitem__(0, 1),
        "data": lambda held: held.data.add_(1),
    },
)
def test_in_place_write_to_a_moved_tensor_warns_once_and_keeps_device_0s(patched, write):
    net = model_with(lambda self, x: (write(self.held), self.layer(x))[1], held=torch.zeros(2).cuda())
    with warns_once("held", '"stock"'):
        train(nn.DataParallel(net, patched), net)
    assert net.held[0] > 0


def test_augmented_assignment_to_a_moved_tensor_warns_once(patched):
    def forward(self, x):
        self.total += x.sum(0)
        return self.layer(x)

    net = model_with(forward, total=torch.zeros(FEATURES).cuda())
    with warns_once("total", '"stock"'):
        train(nn.DataParallel(net, patched), net)


@pytest.mark.parametrize("extra", [0, 1])
def test_moving_a_tensor_over_16_mb_warns_once(patched, extra):
    size = 2**24 + 1 if extra else 16 * 10**6
    net = model_with(lambda self, x: x, bank=torch.zeros(size, dtype=torch.uint8, device="cuda"))
    with warns_once("bank", '"stock"') if extra else torch.no_grad():
        for _ in range(2):
            nn.DataParallel(net, patched)(rows())
