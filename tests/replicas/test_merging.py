"""What the source shows of the values that its replicas stored, by the rule "auto"."""

import collections
import copy
import pickle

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
    recorded_warnings,
    rows,
)
from scripts import assert_like_one_device_in, each, main_styles, on_devices, put, shard_sizes, train, warns_once
from torch import nn

import dp_patch

Pair = collections.namedtuple("Pair", "one two")


def storing(value, **attributes):
    """A model that keeps ``value(its output)`` as `kept`."""

    def forward(self, x):
        out = self.layer(x)
        self.kept = value(out)
        return out

    return model_with(forward, **attributes)


VALUES = {
    "tensor": lambda out: out,
    "last axis": lambda out: out.t(),
    "middle axis": lambda out: out.expand(11, -1, -1),
    "one axis": lambda out: out.sum(1),
    "integers": lambda out: out.argmax(1),
    "booleans": lambda out: out > 0,
    "on the host": lambda out: out.detach().cpu(),
    "tuple": lambda out: (out, None, "name", -out),
    "named tuple": lambda out: Pair(out, 3),
    "result of max": lambda out: out.max(1),
    "list": lambda out: [out, out.t()],
    "ordered dict": lambda out: collections.OrderedDict(b=out, a=-out),
    "default dict": lambda out: collections.defaultdict(list, a=[out]),
    "nested": lambda out: {"maps": [(out, {"size": out.shape[1:]})], 2: []},
    "equal floats": lambda out: 0.1 * out.shape[1],
    "equal scalars": lambda out: out.new_tensor(0.1),
    "equal tensors": lambda out: torch.arange(WIDTH, device=out.device),
    "equal sets": lambda out: {out.shape[1]},
    "device": lambda out: out.device,
    "dtype": lambda out: out.dtype,
}


@on_devices(3)
@each("value", VALUES)
def test_stored_value_reads_as_on_one_device(devices, value):
    def script(wrap):
        net = storing(value)
        model = wrap(net)
        return [(model(rows(size)), net.kept, torch.is_tensor(net.kept) or type(net.kept)) for size in (ROWS, 2, 1)]

    assert_like_one_device(script, devices)


def test_stock_loses_a_stored_value(devices):
    net = storing(lambda out: out)
    nn.DataParallel(net, devices)(rows())
    assert not hasattr(net, "kept")


@on_devices(3)
@main_styles
def test_merged_values_carry_gradients(devices, style):
    def script(wrap):
        net = storing(lambda out: {"features": out.t(), "penalty": out.square().mean()})
        dp_patch.declare(net, kept="auto")
        wrap(net)(rows())
        with torch.no_grad():
            logged = net.kept["penalty"].item()
        (net.kept["features"].cumsum(1).sum() + net.kept["penalty"]).backward()
        return round(logged, 4), gradients(net)

    assert_like_one_device_in(style, script, devices)


@on_devices(3)
@pytest.mark.parametrize("value", [0.1, 1 / 3, float("inf"), -0.0, 1e-40])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_equal_scalars_give_that_value_exactly(patched, value, dtype):
    net = storing(lambda out: (out.sum() * 0 + 1).to(dtype) * value)
    nn.DataParallel(net, patched)(rows())
    assert_equal(net.kept, torch.ones((), dtype=dtype).cuda() * value, exact=True)


@on_devices(3)
def test_differing_scalars_give_the_weighted_mean_and_warn(patched):
    net = storing(lambda out: out.mean())
    model = nn.DataParallel(net, patched)
    with warns_once("kept", "mean"):
        for size in (ROWS, 5):
            assert_equal(model(rows(size)).mean(), net.kept)


@on_devices(3)
@each(
    "value",
    {
        "int": len,
        "float": lambda out: out.sum().item(),
        "integer scalar": lambda out: out.new_tensor(len(out)).long(),
        "no batch axis": lambda out: out.detach().mean(0),
        "list of numbers": lambda out: out.sum(1).tolist(),
        "in a dict": lambda out: {"rows": len(out)},
    },
)
def test_anything_else_is_device_0s_and_warns(patched, value):
    net = storing(value)
    with warns_once("kept", "device 0"):
        for _ in range(2):
            out = nn.DataParallel(net, patched)(rows())
            assert_equal(net.kept, value(out[: shard_sizes(patched)[0]]))


def test_strings_and_objects_that_differ_are_device_0s_without_a_warning(patched):
    net = storing(lambda out: (str(out.device), object()))
    nn.DataParallel(net, patched)(rows())
    assert net.kept[0] == "cuda:0"


def test_object_that_hides_shards_warns(patched):
    net = storing(lambda out: torch.distributions.Normal(out, 1.0))
    with warns_once("kept", "device 0"):
        out = nn.DataParallel(net, patched)(rows())
        assert_equal(net.kept.mean, out[: ROWS // 2])


@on_devices(3)
@main_styles
def test_list_that_replicas_made_and_keep_appending_to_is_merged(devices, style):
    def forward(self, x):
        if self.history is None:
            self.history = []
        self.history.append(self.layer(x).detach())
        return x

    def script(wrap):
        net = model_with(forward, history=None)
        model = wrap(net)
        for size in (ROWS, 11, 14):
            model(rows(size))
        return net.history

    assert_like_one_device_in(style, script, devices)


@on_devices(3)
def test_list_that_replicas_made_survives_a_short_last_batch(devices):
    def forward(self, x):
        self.history = [*self.history, self.layer(x).detach()]
        return x

    def script(wrap):
        net = model_with(forward, history=[])
        model = wrap(net)
        for size in (ROWS, 2, 1, 11):
            model(rows(size))
        return net.history

    assert_like_one_device(script, devices)


@on_devices(3)
def test_value_from_an_earlier_call_is_merged_by_that_call_s_shards(devices):
    def forward(self, x, keep):
        return put(self, "kept", self.layer(x)) if keep else x

    def script(wrap):
        net = model_with(forward)
        model = wrap(net)
        for size, keep in ((ROWS, True), (1, False), (11, False)):
            model(rows(size), keep)
        return net.kept

    assert_like_one_device(script, devices)


@on_devices(3)
@pytest.mark.parametrize("dim", [1, -2])
def test_wrapper_s_dim_is_preferred_when_two_axes_match(devices, dim):
    def script(wrap):
        net = storing(lambda out: out)
        wrap(net, dim=dim)(rows(4, 12, FEATURES))
        return net.kept

    assert_like_one_device(script, devices)


def test_two_matching_axes_warn_if_neither_is_the_wrapper_s(patched):
    net = storing(lambda out: out[None])
    with warns_once("kept", "Split(dim=1)"):
        out = nn.DataParallel(net, patched)(rows(2 * WIDTH))
        assert_equal(net.kept, out[None])


def test_name_keeps_a_known_batch_axis_when_another_matches_or_shards_are_equal(devices):
    def script(wrap):
        net = storing(lambda out: out.t())
        model = wrap(net)
        return [(model(x), net.kept) for x in (rows(), rows(2 * WIDTH), rows(1).expand(ROWS, -1))]

    assert_like_one_device(script, devices)


@each("kind", {"attribute": setattr, "buffer": nn.Module.register_buffer})
def test_tensor_with_the_shape_that_the_user_put_there_has_no_batch_axis(patched, kind):
    net = model_with(lambda self, x: put(self, "mean", self.mean * 0.9 + self.layer(x).detach().mean(0)))
    kind(net, "mean", torch.zeros(WIDTH).cuda())
    dp_patch.declare(net, mean="auto")
    for _ in range(3):
        nn.DataParallel(net, patched)(rows(2 * WIDTH))
        assert net.mean.shape == (WIDTH,)


def test_equal_tensors_as_long_as_a_shard_have_no_batch_axis_and_warn(patched):
    net = storing(lambda out: torch.arange(WIDTH, device=out.device))
    with warns_once("kept", "declare"):
        nn.DataParallel(net, patched)(rows(2 * WIDTH))
        assert net.kept.shape == (WIDTH,)


def test_call_with_one_replica_teaches_nothing(devices):
    def forward(self, x):
        if self.table is None:
            self.table = x.new_ones(1, FEATURES)
        return x @ self.table.t()

    def script(wrap):
        net = model_with(forward, table=None)
        model = wrap(net)
        model(rows(1))
        net.table = rows()
        return model(rows())

    assert_like_one_device(script, devices)


@pytest.mark.distinct_devices
def test_call_without_a_tensor_argument_teaches_nothing(patched):
    net = model_with(lambda self, count: put(self, "kept", self.layer.bias[:count] + torch.cuda.current_device()))
    with recorded_warnings() as messages:
        nn.DataParallel(net, patched)(1)
    assert_equal(net.kept, net.layer.bias[:1])
    assert "kept" in messages[0] and "device 0" in messages[0]


@on_devices(3)
def test_buffer_with_a_batch_axis_is_concatenated_and_warns_once(devices):
    def script(wrap):
        net = model_with(lambda self, x: put(self, "state", self.layer(x).detach() + self.state))
        net.register_buffer("state", torch.zeros(1).cuda())
        model = wrap(net)
        return [model(rows()) for _ in range(3)], net.state_dict()

    with warns_once("state", "state_dict"):
        assert_like_one_device(script, devices)


def test_value_that_nobody_reads_moves_no_bytes(simulation):
    def moved(net, read):
        before = simulation.bytes_moved
        for _ in range(3):
            nn.DataParallel(net)(rows(64)).sum().backward()
        read(net)
        return simulation.bytes_moved - before

    stock = moved(storing(lambda out: (out, out.mean(1))), lambda net: None)
    with dp_patch.enabled(mode="replicas"):
        net = storing(lambda out: (out, out.mean(1)))
        dp_patch.declare(net, kept="auto")
        assert moved(net, lambda net: (repr(net), net.state_dict(), net.train(), dp_patch.explain(net))) == stock
        assert moved(net, lambda net: net.kept[0].cuda(3)) >= stock + 48 * WIDTH * 4


@on_devices(3)
@each(
    "update",
    {
        "shards": lambda self, out: self.kept * 0.5 + out,
        "scalars": lambda self, out: self.kept * 0.5 + out.mean(),
        "statistics": lambda self, out: self.kept * 0.5 + out.mean(0),
        "numbers": lambda self, out: self.kept + len(out),
    },
)
def test_reading_never_changes_a_result(patched, update):
    def run(read):
        torch.manual_seed(0)
        net = model_with(
            lambda self, x: self.layer(x) * put(self, "kept", update(self, self.layer(x).detach())), kept=0
        )
        dp_patch.declare(net, kept="auto")
        return [(train(nn.DataParallel(net, patched), net, sizes=[ROWS])[0], read(net))[0] for _ in range(3)]

    unread = run(lambda net: None)
    for read in (lambda net: net.kept, copy.deepcopy, lambda net: dp_patch.per_device(net, "kept")):
        assert_equal(run(read), unread, exact=True)


class Storing(nn.Linear):
    kept = None

    def forward(self, x):
        out = super().forward(x)
        self.kept, self.nested = out, {"pair": (out.t(), 1)}
        return out


class OwnState(Storing):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "logger"}


class OwnGetattr(Storing):
    def __getattr__(self, name):
        return None if name.startswith("optional") else super().__getattr__(name)


@pytest.mark.parametrize("kind", [Storing, OwnState, OwnGetattr])
@each("duplicate", {"deepcopy": copy.deepcopy, "pickle": lambda net: pickle.loads(pickle.dumps(net))})
def test_copies_get_merged_values_detached(patched, kind, duplicate):
    net = kind(FEATURES, WIDTH).cuda()
    out = nn.DataParallel(net, patched)(rows())
    twin = duplicate(net)
    assert_equal([vars(twin)["kept"], vars(twin)["nested"]], [out, {"pair": (out.t(), 1)}])
    assert twin.kept.grad_fn is None and net.kept.grad_fn is not None
    assert kind.kept is None and kind(1, 1).kept is None and not hasattr(kind(1, 1), "nested")


@each(
    "case",
    {
        "declared": ("loss", lambda self, out: out.mean()),
        "view of a weight": ("kept", lambda self, out: self.layer.weight.t()),
        "object": ("kept", lambda self, out: torch.distributions.Normal(out, 1.0)),
    },
)
def test_model_that_stores_a_graph_can_be_copied_after_training_as_under_stock(devices, case):
    def forward(self, x):
        out = self.layer(x)
        setattr(self, case[0], case[1](self, out))
        return out

    def script(wrap):
        net = model_with(forward)
        dp_patch.declare(net, loss="mean", kept="auto")
        train(wrap(net), net)
        return copy.deepcopy(net)(rows())

    assert_like_stock(script, devices)


def test_shallow_copy_keeps_the_value_of_its_time(devices):
    def script(wrap):
        net = storing(lambda out: out)
        wrap(net)(rows())
        twin = copy.copy(net)
        wrap(net)(rows())
        return twin.kept, net.kept

    assert_like_one_device(script, devices)


def test_value_read_after_each_call_is_not_changed_by_the_next(devices):
    def script(wrap):
        net, collected = storing(lambda out: [out, {"a": -out}]), []
        for _ in range(3):
            wrap(net)(rows())
            collected.append(net.kept)
        return collected

    assert_like_one_device(script, devices)


def recurrent():
    def forward(self, x):
        out, self.hidden = self.rnn(x, self.hidden)
        return out

    return model_with(forward, rnn=nn.LSTM(FEATURES, WIDTH, batch_first=True), hidden=None)


def repackage(net):
    net.hidden = tuple(state.detach() for state in net.hidden)


def zero_rows(net):
    repackage(net)
    net.hidden[0][:, ::3] = 0


def reorder(net):
    net.hidden = tuple(state.detach().flip(1) for state in net.hidden)


def start_again(net):
    net.hidden = rows(1, ROWS, WIDTH), rows(1, ROWS, WIDTH)


def reset(net):
    net.hidden = None


def detach_in_place(net):
    for state in net.hidden:
        state.detach_()


def as_list(net):
    net.hidden = [state.data for state in net.hidden]


@pytest.mark.parametrize("edit", [repackage, zero_rows, reorder, start_again, reset, detach_in_place, as_list])
def test_full_batch_value_given_to_a_known_name_is_split_again(devices, edit):
    def script(wrap):
        net = recurrent()
        model = wrap(net)
        for _ in range(2):
            model(rows(ROWS, 1, FEATURES)).square().sum().backward()
            edit(net)
        return net.hidden, gradients(net)

    assert_like_one_device(script, devices)


@on_devices(3)
@main_styles
@each(
    "edit",
    {
        "zero_": lambda net: net.state.zero_(),
        "rows": lambda net: net.state[-2:].fill_(1),
        "data": lambda net: net.state.data.mul_(2),
        "data assigned": lambda net: setattr(net.state, "data", net.state.flip(0)),
        "fewer rows": lambda net: setattr(net, "state", net.state[:-6]),
    },
)
def test_full_batch_value_edited_in_place_is_split_again(devices, style, edit):
    def script(wrap):
        net = model_with(lambda self, x: put(self, "state", self.layer(x).detach() + self.state), state=0)
        model = wrap(net)
        model(rows())
        edit(net)
        return model(rows(len(net.state))), net.state

    assert_like_one_device_in(style, script, devices)


@on_devices(3)
def test_state_that_replicas_edit_in_place_is_merged_afresh(devices):
    def forward(self, x):
        if self.state is None:
            self.state = self.layer(x).detach()
        return self.state.add_(x[:, :1]).clone()

    def script(wrap):
        net = model_with(forward, state=None)
        model = wrap(net)
        return [(model(rows()), net.state.clone(), net.state.mul_(factor).clone()) for factor in (1, 2, 1, 3)]

    assert_like_one_device(script, devices)


def test_gradient_reaches_a_full_batch_value_that_was_split(devices):
    def script(wrap):
        net = model_with(lambda self, x: put(self, "state", self.layer(x) * self.state), state=1)
        model = wrap(net)
        model(rows())
        net.state = start = rows(ROWS, WIDTH).requires_grad_()
        model(rows()).sum().backward()
        return start.grad

    assert_like_one_device(script, devices)


def test_other_tensors_are_never_split_by_guessing(devices):
    def script(wrap):
        net = model_with(lambda self, x: x @ self.prototypes.t() + x @ self.bank.t(), prototypes=rows())
        net.register_buffer("bank", rows())
        return wrap(net)(rows())

    assert_like_one_device(script, devices)


def test_gradient_of_a_stored_activation_can_be_taken(devices):
    """Class activation maps differentiate the output with respect to what a layer has stored."""

    def script(wrap):
        net = model_with(lambda self, x: put(self, "kept", self.layer(x)).tanh())
        out = wrap(net)(rows())
        shards = dp_patch.per_device(net, "kept")
        return torch.cat([gradient.cuda(0) for gradient in torch.autograd.grad(out.sum(), shards)])

    assert_like_one_device(script, devices)
