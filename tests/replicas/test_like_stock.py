"""What works under stock goes on working: replicas look as stock's do, and state leaves no trace in any class."""

import contextvars
import copy
import io
import threading
import types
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
from scripts import each, on_devices, put, train
from torch import nn
from torch.utils.checkpoint import checkpoint

import dp_patch


def test_a_replicas_weights_are_in_its_vars_and_have_a_graph(devices):
    def forward(self, x):
        found = {name: value for name, value in vars(self.layer).items() if torch.is_tensor(value)}
        assert all(weight.grad_fn is not None for weight in found.values())
        return x @ found["weight"].T + found["bias"]

    assert_like_stock(lambda wrap: train(wrap(net := model_with(forward)), net), devices)


def _through_its_table(self, x):
    own, self.layer._parameters["bias"] = self.layer.bias, self.layer.bias * 3
    try:
        return self.layer(x)
    finally:
        self.layer._parameters["bias"] = own


@each(
    "forward",
    {
        "functional_call": lambda self, x: torch.func.functional_call(self.layer, {"bias": self.layer.bias * 3}, (x,)),
        "its table": _through_its_table,
    },
)
def test_a_weight_that_is_swapped_for_one_call_is_used(devices, forward):
    assert_like_one_device(lambda wrap: train(wrap(net := model_with(forward)), net), devices)


@each(
    "hold",
    {
        "a view of its children": lambda self: self.branches.values(),
        "a shallow copy": lambda self: copy.copy(self.branches).children,
        "its attributes": lambda self: (lambda space: lambda: space["_modules"].values())(vars(self.branches)),
    },
)
def test_a_replica_stays_as_it_is_while_a_graph_holds_one_of_its_tables(devices, hold):
    def forward(self, x):
        held = hold(self)

        def block(h):
            return h + sum(branch(h) for branch in (held() if callable(held) else held))

        return checkpoint(block, self.layer(x), use_reentrant=True)

    def script(wrap):
        net = model_with(forward, branches=nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in "ab"}))
        (wrap(net)(rows()) * wrap(net)(rows())).sum().backward()
        return gradients(net)

    assert_like_one_device(script, devices)


def test_threads_call_a_model_whose_hook_closes_over_it(patched):
    net = model_with(lambda self, x: self.layer(x) * put(self, "level", self.level * 1), gain=2.0)
    net.register_buffer("level", torch.ones(WIDTH).cuda())
    net.layer.register_forward_hook(lambda layer, args, out: out * net.gain)
    model, x = nn.DataParallel(net, patched), rows()

    @torch.no_grad()
    def serve(client):
        return [model(x[: 1 + (client + request) % 3])[0] for request in range(25)]

    with ThreadPoolExecutor(4) as pool:
        assert_equal(list(pool.map(serve, range(4))), [[net(x)[0]] * 25] * 4)


class Cam(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.gradient, self.backwards = nn.Linear(FEATURES, WIDTH), nn.Linear(WIDTH, 2), None, 0

    def keep(self, gradient):
        self.gradient = gradient
        self.backwards += 1

    def forward(self, x):
        self.features = self.body(x)
        self.features.register_hook(self.keep)
        self.features.retain_grad()
        return self.head(self.features)


@on_devices(3)
@pytest.mark.parametrize("frozen", [False, True])
def test_what_a_tensor_hook_writes_arrives(devices, frozen):
    def script(wrap):
        net, seen = Cam().cuda().requires_grad_(not frozen), []
        for size in (ROWS, 1, 5):
            out = wrap(net)(rows(size).requires_grad_())
            for column in range(2):
                out[:, column].square().sum().backward(retain_graph=True)
                seen.append((net.gradient, net.backwards, net.features.grad.clone()))
        return seen

    assert_like_one_device(script, devices)


def test_a_stored_activation_can_be_differentiated_against(devices):
    def script(wrap):
        net = model_with(lambda self, x: put(self, "kept", self.layer(x)).tanh())
        return torch.autograd.grad(wrap(net)(rows()).sum(), net.kept)

    assert_like_one_device(script, devices)


class Keeps(nn.Linear):
    def __init__(self):
        super().__init__(FEATURES, WIDTH)
        self.features = torch.zeros(())

    def forward(self, x):
        self.features = nn.functional.linear(x, self.weight, self.bias) + self.features.detach()
        return self.features


def _saved_and_loaded(net):
    torch.save(net, file := io.BytesIO())
    with torch.serialization.safe_globals([Keeps, set]):
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda net: torch.compile(net, backend="eager", fullgraph=True), id="compile"),
        pytest.param(
            lambda net: torch.jit.script(net),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no TorchScript"),
            id="script",
        ),
        pytest.param(_saved_and_loaded, id="weights_only"),
    ],
)
def test_a_model_with_stored_state_is_converted(convert, request):
    if torch.cuda.device_count() < 2 and "weights_only" not in request.node.name:
        pytest.skip("compilers cannot see through simulated devices")
    devices = request.getfixturevalue("devices")

    def script(wrap):
        with torch.no_grad():
            wrap(net := Keeps().cuda())(rows())
            return convert(net)(rows())

    assert_like_one_device(script, devices)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_state_adds_nothing_to_any_class(patched):
    before = dict(vars(nn.Linear)), dict(vars(Keeps))
    net = nn.Sequential(Keeps(), nn.utils.weight_norm(nn.Linear(WIDTH, 2))).cuda()
    nn.DataParallel(net, patched)(rows())
    assert (dict(vars(nn.Linear)), dict(vars(Keeps))) == before
    assert type(vars(net[1])["weight"]) is torch.Tensor and vars(net[0])["features"].shape == (ROWS, WIDTH)


def test_a_guess_that_a_later_call_disproves_is_dropped(patched):
    net = model_with(lambda self, x: put(self, "centre", self.layer(x).mean(0))[None])
    dp_patch.declare(net, centre="auto")
    shapes = [(nn.DataParallel(net, patched)(rows(size)), len(net.centre))[1] for size in (2 * WIDTH, ROWS, 2 * WIDTH)]
    assert shapes == [2 * WIDTH, WIDTH, WIDTH]


@each(
    "case",
    {
        "an object": (lambda x: types.SimpleNamespace(level=x.new_ones(())), lambda own: own.level, "rebind"),
        "a tensor": (lambda x: x.new_ones(WIDTH), lambda own: own, "data"),
        "a tensor in a dict": (lambda x: {"level": x.new_ones(WIDTH)}, lambda own: own["level"], "data"),
    },
)
def test_what_the_replicas_made_is_edited_from_outside(devices, case):
    make, read, edit = case

    def forward(self, x):
        self.state = make(x) if self.state is None else self.state
        return self.layer(x) * read(self.state)

    def script(wrap):
        wrap(net := model_with(forward, state=None))(rows())
        if edit == "rebind":
            net.state.level = 3.0
        else:
            read(net.state).data.mul_(3)
        return wrap(net)(rows())

    assert_like_one_device(script, devices)


def test_a_list_that_the_user_has_emptied_is_still_the_replicas_own(devices):
    def forward(self, x):
        self.history = [] if self.history is None else self.history
        self.history.append(self.layer(x).detach())
        return x

    def script(wrap):
        wrap(net := model_with(forward, history=None))(rows())
        (history := net.history).clear()
        wrap(net)(rows())
        return history

    assert_like_one_device(script, devices)


def test_a_stored_loss_beside_a_buffer_edit_covers_the_batch(devices):
    def script(wrap):
        net = model_with(lambda self, x: put(self, "loss", self.layer(x).square().mean()) + self.steps.add_(1) + x)
        net.register_buffer("steps", torch.zeros(()).cuda())
        dp_patch.declare(net, loss="auto")
        wrap(net)(rows())
        net.loss.backward()
        return gradients(net)

    assert_like_one_device(script, devices)


def test_a_helper_is_followed_whatever_its_name(devices):
    def script(wrap):
        net = model_with(lambda self, x: self.helper.layer(x), helper=type("LatentOptimizer", (), {})())
        net.helper.layer = net.layer
        return wrap(net)(rows())

    assert_like_one_device(script, devices)


class _Comparable(type):
    def __eq__(cls, other):
        return cls is other


class Unhashable(metaclass=_Comparable):
    pass


@each("make", {"unhashable class": Unhashable, "nested": lambda: torch.nested.nested_tensor([torch.ones(2)] * 2)})
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_an_odd_attribute_is_no_error(devices, make):
    def script(wrap):
        net = model_with(lambda self, x: (put(self, "made", [make()]), self.layer(x))[1], given=make(), inside=[make()])
        dp_patch.declare(net, made="auto")
        return train(wrap(net), net)

    assert_like_stock(script, devices)


def test_workers_take_on_the_callers_context_variables_and_default_device(devices):
    gain = contextvars.ContextVar("gain", default=1)

    def script(wrap):
        net, x = model_with(lambda self, x: self.layer(x) * gain.get() + torch.arange(WIDTH)), rows()
        gain.set(3)
        with torch.device("cuda", devices[0]):
            return wrap(net)(x)

    assert_like_one_device(lambda wrap: contextvars.copy_context().run(script, wrap), devices)


def test_workers_keep_nothing_and_start_no_daemons(patched):
    variable, seen = contextvars.ContextVar("variable", default=0), []

    def forward(self, x):
        seen.append((variable.get(), torch.ones(1).device.type, threading.Thread().daemon))
        variable.set(1)
        torch.overrides._push_mode(torch.utils._device.DeviceContext("meta"))
        return x

    for _ in range(2):
        nn.DataParallel(model_with(forward), patched)(rows())
    assert seen == [(0, "cpu", False)] * 4


def test_scopes_that_overlap_in_two_threads_leave_the_state_from_before_both(devices):
    first, second = dp_patch.enabled(), dp_patch.enabled(mode="exact")
    with ThreadPoolExecutor(1) as other:
        with first:
            other.submit(second.__enter__).result()
        assert dp_patch.is_enabled()
        other.submit(second.__exit__).result()
    assert not dp_patch.is_enabled()


def test_a_name_that_can_match_nothing_raises_and_one_that_has_not_is_listed(patched):
    net = model_with(lambda self, x: put(self, "kept", x))
    with pytest.raises(ValueError, match=r'get_submodule\("layer"\)'):
        dp_patch.declare(net, **{"layer.kept": "first"})
    dp_patch.declare(net, kept="auto", kpet="sum")
    nn.DataParallel(net, patched)(rows())
    assert [row.attribute for row in dp_patch.explain(net) if "matched nothing" in row.reason] == ["kpet"]
