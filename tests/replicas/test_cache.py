"""Replicas are reused, never changed under their holder, and run on threads that outlive the call."""

import copy
import gc
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import (
    FEATURES,
    ROWS,
    WIDTH,
    assert_equal,
    assert_like_one_device,
    assert_like_stock,
    gradients,
    model_with,
    rows,
)
from scripts import STYLES, each, every_style, on_devices, put, train
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import parallel
from torch.utils.checkpoint import checkpoint

import dp_patch


def watched(**attributes):
    """A model, and the list to which each of its replicas adds a weak reference to its layer."""
    seen = []
    net = model_with(lambda self, x: seen.append(weakref.ref(self.layer)) or self.layer(x), **attributes)
    return net, seen


@pytest.fixture
def without_collector():
    gc.disable()
    yield
    gc.enable()


@every_style
def test_replicas_are_reused(patched, style):
    net, seen = watched()
    model = style(net, patched)
    train(model, net, sizes=(ROWS, ROWS, 1, ROWS))
    earlier = {id(layer()) for layer in seen}
    seen.clear()
    train(model, net)
    assert all(layer() is not None for layer in seen) and {id(layer()) for layer in seen} <= earlier


def test_stock_builds_new_replicas(devices, without_collector):
    net, seen = watched()
    train(nn.DataParallel(net, devices), net)
    assert not any(layer() for layer in seen)


ODD = {
    "LSTM": lambda: nn.LSTM(1, 1),
    "fx": lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(1, 1))),
    "script": lambda: torch.jit.script(nn.Linear(1, 1)) if hasattr(torch.jit, "script") else nn.GRU(1, 1),
    "compiled": lambda: torch.compile(nn.Linear(1, 1), backend="eager"),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(1, 1)),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@each("build", ODD)
def test_one_odd_module_does_not_cost_the_tree_its_cache(patched, build):
    net, seen = watched(odd=build())
    train(nn.DataParallel(net, patched), net)
    assert len({layer() for layer in seen} - {None}) == len(patched)
    assert dp_patch.explain(net).cache_hits == 1


def with_references(net):
    net.step, net.stages, net.closure = net.forward, [net.layer], lambda: net
    net.layer.register_forward_hook(lambda layer, args, out: setattr(net, "tapped", out))


def with_state(net):
    net.register_buffer("steps", torch.zeros(()).cuda())
    net.register_forward_hook(lambda self, args, out: vars(self).update(kept=[out], fraction=0.5))
    net.register_forward_hook(lambda self, args, out: setattr(self, "steps", self.steps + 1))


def with_checkpoint(net):
    net.layer.forward = lambda x: checkpoint(nn.Linear.forward, net.layer, x.requires_grad_(), use_reentrant=True)


def with_declarations(net):
    dp_patch.declare(net, rows="sum", notes="local")
    net.rows, net.notes = 0, {}
    net.register_forward_hook(lambda self, args, out: self.notes.update(out=out, rows=put(self, "rows", len(out))))


def with_rnn(net):
    net.rnn = nn.LSTM(WIDTH, 2).cuda()
    net.register_forward_hook(lambda self, args, out: self.rnn(out[None])[0][0])


@pytest.mark.parametrize("equip", [with_references, with_state, with_checkpoint, with_declarations, with_rnn])
def test_replicas_of_a_stateful_model_are_reused(patched, equip):
    net, _ = watched()
    equip(net)
    train(nn.DataParallel(net, patched), net, sizes=[ROWS] * 4)
    assert dp_patch.explain(net).cache_hits >= 2


# torch's checkpoint leaves cycles of its own, also under stock.
@pytest.mark.parametrize("equip", [lambda net: None, with_references, with_state, with_declarations, with_rnn])
def test_calls_leave_no_reference_cycles(patched, equip, without_collector):
    net, _ = watched()
    equip(net)
    model = nn.DataParallel(net, patched)
    train(model, net)
    gc.collect(0)  # with the collector off, whatever is made from here on stays in the youngest generation
    for size in (ROWS, 1, ROWS):
        model(rows(size)).sum().backward()
    assert gc.collect(0) == 0


@pytest.mark.parametrize("equip", [lambda net: None, with_state, with_declarations, with_rnn])
@each("style", {name: STYLES[name] for name in ("DataParallel", "keeps its replicas", "by hand")})
def test_dropped_model_is_freed_at_once(patched, equip, style, without_collector):
    net, seen = watched()
    equip(net)
    model = style(net, patched)
    for _ in range(2):
        model(rows()).sum().backward()
    references = [weakref.ref(net), weakref.ref(net.layer.weight), *seen]
    del net, model
    assert not any(reference() is not None for reference in references)


def test_dropped_model_that_refers_to_itself_is_collected(patched):
    net, seen = watched()
    with_references(net)
    with_state(net)
    with nn.DataParallel(net, patched).no_sync():
        nn.DataParallel(net, patched)(rows()).sum().backward()
    seen.append(weakref.ref(net))
    del net
    gc.collect()
    assert not any(reference() for reference in seen)


def test_what_the_source_drops_is_not_kept_alive(patched, without_collector):
    net, _ = watched(child=nn.Linear(1, 1), table=rows(), results=[rows()], config=threading.Event())
    net.register_buffer("buffer", rows())
    train(nn.DataParallel(net, patched), net)
    dropped = {name: weakref.ref(getattr(net, name)) for name in ("child", "table", "buffer")}
    dropped["weight"] = weakref.ref(net.child.weight)
    del net.child, net.table, net.buffer
    assert [name for name, reference in dropped.items() if reference() is not None] == []
    dropped = [weakref.ref(net.results[0]), weakref.ref(net.config)]
    del net.results, net.config
    nn.DataParallel(net, patched)(rows())
    assert not any(reference() is not None for reference in dropped)


def test_cache_stays_out_of_state_dicts_pickles_and_copies(patched):
    net = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.BatchNorm1d(WIDTH)).cuda()
    model, names = nn.DataParallel(net, patched), list(net.state_dict())
    train(model, net)
    assert list(net.state_dict()) == names and b"dp_patch" not in pickle.dumps(model)
    for twin in (copy.deepcopy(net), copy.copy(net), pickle.loads(pickle.dumps(net))):
        assert dp_patch.explain(twin).calls == 0
        twin.register_forward_hook(lambda *call: None).remove()
        twin.training = None
        nn.DataParallel(twin, patched)(rows())
        assert (dp_patch.explain(twin).calls, dp_patch.explain(net).calls) == (1, 2)


def test_shallow_copy_of_the_source_is_replicated_as_itself(devices):
    def script(wrap):
        net = model_with(lambda self, x: self.layer(x) * put(self, "gain", self.gain + 1), gain=1)
        wrap(net)(rows())
        twin = copy.copy(net)
        twin.gain = 10
        return wrap(twin)(rows()), wrap(net)(rows()), twin.gain, net.gain

    assert_like_one_device(script, devices)


@each(
    "leave",
    {
        "cpu": lambda model: model.module.cpu(),
        "cpu of the wrapper": lambda model: model.to("cpu"),
        "to_empty": lambda model: model.to_empty(device="meta"),
        "release": dp_patch.release,
        "disable": lambda model: dp_patch.disable(),
    },
)
@pytest.mark.parametrize("broadcast", ["always", "changed"])
@pytest.mark.distinct_devices
def test_nothing_stays_on_the_other_devices_once_the_source_has_left(patched, leave, broadcast, without_collector):
    def forward(self, x):
        self.kept, self.table = self.layer(x).detach(), torch.ones(WIDTH, device=x.device)
        if x.device.index:
            made.extend(map(weakref.ref, (self.kept, self.table, self.layer)))
            copies.append(StorageWeakRef(self.layer.weight.untyped_storage()))
        return self.layer(x)

    made, copies, net = [], [], model_with(forward)
    model = nn.DataParallel(net, patched)
    dp_patch.enable(mode="replicas", broadcast=broadcast)
    with model.no_sync():
        model(rows()).sum().backward()
    assert made[0]() is not None and not copies[0].expired()
    leave(model)
    assert [reference() is None for reference in made] == [True] * 3 and copies[0].expired()
    assert net.kept.shape == (ROWS, WIDTH)


def test_weights_do_not_stay_on_the_other_devices_between_calls(patched, without_collector):
    copies = []
    net = model_with(lambda self, x: copies.append(weakref.ref(self.layer.weight)) or self.layer(x))
    train(nn.DataParallel(net, patched), net)
    assert not any(weight() is not None for weight in copies)


HOLDS = {
    "the list": (lambda replicas: replicas, lambda held, x: held[1](x)),
    "one replica": (lambda replicas: replicas[1], lambda held, x: held(x)),
    "a child": (lambda replicas: replicas[1].layer, lambda held, x: held(x) * held.gain),
    "a method": (lambda replicas: replicas[1].forward, lambda held, x: held(x)),
    "a translated closure": (lambda replicas: replicas[1].closure, lambda held, x: held(x)),
    "a translated list": (lambda replicas: replicas[1].stages, lambda held, x: held[0](x) * held[0].gain),
    "a generator": (lambda replicas: replicas[1].parameters(), lambda held, x: x @ next(held).t() * 2),
}


@each("case", HOLDS)
@pytest.mark.distinct_devices
def test_replica_that_a_caller_holds_is_never_changed(patched, case):
    hold, use = case
    net = model_with(lambda self, x: self.layer(x) * self.layer.gain)
    net.layer.gain, net.layer.bias, net.closure, net.stages = 2, None, lambda x: net(x), [net.layer]
    model, x = nn.DataParallel(net, patched), rows()
    expected = model(x)
    held = hold(parallel.replicate(net, patched))
    net.layer.gain = 3
    train(model, net)
    dp_patch.release(net)
    assert_equal(use(held, x.cuda(1)).cuda(0), expected)


@pytest.mark.distinct_devices
def test_replica_that_a_forward_gave_away_is_never_changed(patched):
    escaped = []
    net = model_with(lambda self, x: escaped.append(self) or self.layer(x) * self.gain)
    model, x = nn.DataParallel(net, patched), rows()
    outputs = [model(x) for net.gain in (1, 2, 3)]
    assert_equal([replica(x) for replica in escaped[:] if replica.layer.weight.device == x.device], outputs)


@on_devices(3)
def test_replicas_that_are_run_again_and_again_carry_their_state(devices):
    def forward(self, x):
        self.calls += 1
        self.rows += len(x)
        self.scale = self.scale * 2
        return put(self, "state", self.layer(x) * self.scale / self.calls + self.state)

    def script(wrap):
        net = model_with(forward, calls=0, rows=0, state=0)
        net.register_buffer("scale", torch.ones(1).cuda())
        dp_patch.declare(net, rows="sum")
        replicas = parallel.replicate(net, devices) if dp_patch.is_enabled() else [net]
        for _ in range(3):
            out = parallel.gather(
                parallel.parallel_apply(replicas, parallel.scatter(rows(), devices[: len(replicas)])), 0
            )
        out.sum().backward()
        return out, net.state, net.calls, net.rows, net.scale, gradients(net)

    assert_like_one_device(script, devices)


@pytest.mark.distinct_devices
def test_shards_of_any_sizes_are_merged(devices):
    def script(wrap):
        net, x = model_with(lambda self, x: put(self, "kept", [self.layer(x), x.mean()])[0]), rows()
        dp_patch.declare(net, kept="auto")
        if dp_patch.is_enabled():
            parallel.parallel_apply(parallel.replicate(net, devices), [x[:4], x[4:].cuda(1)])
        else:
            net(x)
        return net.kept

    assert_like_one_device(script, devices)


def test_detached_replicas_send_no_gradients(patched):
    net, x = model_with(lambda self, x: self.layer(x)), rows().requires_grad_()
    replicas = parallel.replicate(net, patched, detach=True)
    parallel.gather(parallel.parallel_apply(replicas, parallel.scatter(x, patched)), 0).sum().backward()
    assert_equal(x.grad, net.layer.weight.sum(0).expand(ROWS, -1))
    assert net.layer.weight.grad is None


def test_replicas_called_one_by_one_run_as_under_stock(devices):
    def script(wrap):
        net = model_with(lambda self, x: self.layer(x))
        for _ in range(2):
            pairs = zip(parallel.replicate(net, devices), parallel.scatter(rows(), devices), strict=True)
            parallel.gather([replica(shard) for replica, shard in pairs], 0).square().sum().backward()
        return gradients(net)

    assert_like_stock(script, devices)


@pytest.mark.parametrize("reentrant", [False, True])
@each("style", {name: STYLES[name] for name in ("DataParallel", "by hand")})
@each(
    "part",
    {
        "method": lambda self: self.inner,
        "child": lambda self: self.block,
        "lambda": lambda self: lambda h: self.inner(h),
    },
)
def test_checkpoint_recomputes_with_the_replicas_of_its_own_call(devices, reentrant, style, part):
    class Net(nn.Module):
        def inner(self, h):
            return self.block(h * self.gain).tanh()

        def forward(self, x):
            return checkpoint(part(self), self.layer(x), use_reentrant=reentrant)

    def script(wrap):
        net = Net()
        net.layer, net.block = nn.Linear(FEATURES, WIDTH).cuda(), nn.Linear(WIDTH, WIDTH).cuda()
        model = style(net, devices)
        losses = [model(rows()).square().sum() for net.gain in (1, 2)]
        if dp_patch.is_enabled():
            dp_patch.release(net)
        for loss in losses:
            loss.backward()
        return gradients(net)

    assert_like_stock(script, devices, exact=False)


def test_calls_from_two_threads_run_side_by_side_on_replicas_of_their_own(patched):
    meeting = threading.Barrier(2 * len(patched), timeout=30)

    def forward(self, x):
        self.kept = self.layer(x)
        meeting.wait()
        return self.kept

    net, batches = model_with(forward), [rows() for _ in range(6)]
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(nn.DataParallel(net, patched), batches))
    assert_equal(outputs, [net.layer(x) for x in batches])
    assert any(torch.equal(net.kept, out) for out in outputs)


@on_devices(3)
@each("style", {name: style for name, style in STYLES.items() if name != "own threads"})
@pytest.mark.distinct_devices
def test_each_device_keeps_its_thread_and_none_is_started_per_call(patched, style, monkeypatch):
    threads = {device: set() for device in patched}
    net = model_with(lambda self, x: threads[x.device.index].add(threading.current_thread()) or self.layer(x))
    model = style(net, patched)
    model(rows())
    monkeypatch.setattr(threading.Thread, "start", lambda thread: pytest.fail("a thread was started"))
    train(model, net, sizes=(ROWS, 2, ROWS))
    assert [len(own) for own in threads.values()] == [1, 1, 1]
    assert all(thread.is_alive() and thread.daemon for thread in set().union(*threads.values()))


def settings(self, x):
    out = self.layer(x)
    flags = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), out.requires_grad, out.is_inference()
    host = torch.ones(1, 1) @ torch.ones(1, 1)
    self.seen.add((*flags, out.dtype, host.dtype, torch.cuda.current_device() == x.device.index))
    return out


MODES = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "bfloat16": lambda: torch.autocast("cuda", torch.bfloat16),
    "float16": lambda: torch.autocast("cuda", torch.float16),
    "autocast on the host": lambda: torch.autocast("cpu", torch.bfloat16),
}


@each("mode", MODES)
@pytest.mark.parametrize("size", [1, ROWS])
def test_replicas_get_the_caller_s_modes_for_that_call_only(devices, mode, size):
    def script(wrap):
        net = model_with(settings, seen=set())
        with mode():
            wrap(net)(rows(size))
        inside = set(net.seen)
        wrap(net)(rows(size))
        return inside, net.seen

    assert_like_one_device(script, devices)


def test_autocast_never_reuses_the_weights_of_an_earlier_step(devices):
    def script(wrap):
        net = model_with(lambda self, x: self.layer(x))
        return train(torch.autocast("cuda", torch.float16)(wrap(net)), net)

    assert_like_stock(script, devices)


@each(
    "leak", {"grad mode": lambda: torch.set_grad_enabled(False), "autocast": lambda: torch.set_autocast_enabled(True)}
)
def test_mode_that_a_forward_leaves_on_its_thread_does_not_reach_the_next_call(devices, leak):
    def script(wrap):
        wrap(model_with(lambda self, x: (leak(), x)[1]))(rows())
        net = model_with(settings, seen=set())
        wrap(net)(rows())
        return net.seen

    assert_like_stock(script, devices)


@pytest.mark.distinct_devices
def test_replicas_run_on_the_caller_s_streams(patched):
    seen = {}
    net = model_with(lambda self, x: seen.update({x.device.index: torch.cuda.current_stream()}) or x)
    model, side = nn.DataParallel(net, patched), [torch.cuda.Stream(device) for device in patched]
    with torch.cuda.stream(side[1]), torch.cuda.stream(side[0]):
        model(rows())
    assert seen == dict(enumerate(side))
    model(rows())
    assert seen == {device: torch.cuda.default_stream(device) for device in patched}


SIMULATOR = ("dp_patch.testing", "torch.storage", "torch.multiprocessing")  # and what it tracks storages with


def python_calls(function):
    """The module of each Python function that this thread calls, the simulator's apart."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_globals.get("__name__") or ""))
    try:
        function()
    finally:
        sys.setprofile(None)
    return [name for name in names if not name.startswith(SIMULATOR)]


@each(
    "grow",
    {
        "numbers and strings": lambda net, name: setattr(net, name, name),
        "shared containers": lambda net, name: setattr(net, name, {"sizes": [1, 2]}),
        "functions": lambda net, name: setattr(net, name, lambda x: x),
        "tuples": lambda net, name: setattr(net, name, (3, len(name))),
        "children": lambda net, name: setattr(net, name, nn.Dropout()),
        "parameters": lambda net, name: setattr(net, name, nn.Linear(1, 1).cuda()),
        "buffers": lambda net, name: setattr(net, name, nn.BatchNorm1d(1).cuda()),
        "parameter flags": lambda net, name: setattr(net.layer.weight, name, True),
    },
)
def test_no_python_call_is_made_per_unchanged_attribute(patched, grow, without_collector):
    def calls(count):
        net = model_with(lambda self, x: x * put(self, "calls", self.calls + 1), calls=0)
        for number in range(count):
            grow(net, f"item{number}")
        model, x = nn.DataParallel(net, patched), rows()
        for _ in range(3):
            model(x)
        return sum(name.startswith("dp_patch") for name in python_calls(lambda: model(x)))

    assert 0 < calls(8) <= calls(2)


def test_model_that_is_not_wrapped_makes_no_more_python_calls(devices, without_collector):
    wrapped = nn.utils.spectral_norm(nn.Linear(FEATURES, WIDTH)).cuda()
    other, x = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.BatchNorm1d(WIDTH)).cuda(), rows()
    other(x)
    stock = len(python_calls(lambda: other(x)))
    with dp_patch.enabled(mode="replicas"):
        train(nn.DataParallel(wrapped, devices), wrapped)
        assert 0 < len(python_calls(lambda: other(x))) <= stock
