"""`declare`, each of its rules, `per_device` and `release`."""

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
    rows,
)
from scripts import assert_like_one_device_in, each, main_styles, on_devices, put, shard_sizes
from torch import nn

import dp_patch
from dp_patch import Split

kinds = each("kind", {"attribute": setattr, "buffer": nn.Module.register_buffer})
SIZES = (ROWS, 1, 11)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = 0

    def forward(self, x):
        self.rows += len(x)
        return x


@on_devices(3)
@kinds
@each(
    "case",
    {
        "mean": ("mean", lambda old, x: old * 0.9 + x.mean(0) * 0.1),
        "mean in place": ("mean", lambda old, x: old.lerp_(x.mean(0), 0.1)),
        "min": ("min", lambda old, x: torch.minimum(old, x.amin(0))),
        "max": ("max", lambda old, x: torch.maximum(old, x.amax(0))),
        "max in place": ("max", lambda old, x: old.copy_(torch.maximum(old, x.amax(0)))),
        "sum": ("sum", lambda old, x: old + x.sum(0)),
        "sum in place": ("sum", lambda old, x: old.add_(x.sum(0))),
        "sum through data": ("sum", lambda old, x: (old.data.add_(x.sum(0)), old)[1]),
        "first": ("first", lambda old, x: old + x[0]),
        "first in place": ("first", lambda old, x: old.add_(x[0])),
    },
)
def test_reduced_tensor_is_handed_to_every_replica(devices, kind, case):
    rule, update = case

    def forward(self, x):
        out = x + self.value
        self.value = update(self.value, x)
        return out

    def script(wrap):
        net = model_with(forward)
        kind(net, "value", rows(1)[0])
        dp_patch.declare(net, value=rule)
        return [(wrap(net)(rows(size)), net.value.clone()) for size in SIZES]

    assert_like_one_device(script, devices)


@on_devices(3)
@main_styles
def test_reduced_numbers_are_handed_to_every_replica(devices, style):
    def forward(self, x):
        out = x + self.count + self.low + self.high + self.mean + self.first
        self.count += len(x)
        self.low, self.high = min(self.low, x.min().item()), max(self.high, x.max().item())
        self.mean, self.first = x.mean().item(), x[0, 0].item()
        return out

    def script(wrap):
        net = model_with(forward, count=5, low=0, high=0, mean=0, first=0)
        dp_patch.declare(net, count="sum", low="min", high="max", mean="mean", first="first")
        model = wrap(net)
        return [model(rows(size)) for size in SIZES], net.count, type(net.count)

    assert_like_one_device_in(style, script, devices)


@on_devices(3)
def test_sum_goes_through_containers_and_survives_a_reset(devices):
    def forward(self, x):
        self.totals["rows"] += len(x)
        self.totals["sums"][0] += x.sum()
        for label in (x[:, 0] > 1).tolist():
            self.totals[label] = self.totals.get(label, 0) + 1
        return x

    def script(wrap):
        net, seen = model_with(forward), []
        dp_patch.declare(net, totals="sum")
        for _ in range(2):
            net.totals = held = {"rows": 0, "sums": [torch.zeros(()).cuda()]}
            for size in SIZES:
                wrap(net)(rows(size))
            seen.append({str(key): held[key] for key in sorted(held, key=str)})
        return seen

    assert_like_one_device(script, devices)


@on_devices(3)
@each("case", {"sum": ("sum", torch.sum), "mean": ("mean", torch.mean), "max": ("max", torch.max)})
@pytest.mark.parametrize("start", [0, None])
def test_reduced_loss_has_gradients(devices, case, start):
    rule, reduce = case

    def script(wrap):
        net = model_with(lambda self, x: put(self, "loss", reduce(self.layer(x).square()))[None])
        dp_patch.declare(net, loss=rule)
        for _ in range(2):
            net.loss = start
            wrap(net)(rows())
            net.loss.backward()
        return net.loss, gradients(net)

    assert_like_one_device(script, devices)


def test_sum_of_a_counter_that_every_replica_advances_counts_them_all(patched):
    net = model_with(lambda self, x: x + put(self, "calls", self.calls + 1), calls=10)
    dp_patch.declare(net, calls="sum")
    nn.DataParallel(net, patched)(rows())
    assert net.calls == 10 + len(patched)


@kinds
def test_mean_of_equal_integers_stays_an_integer(devices, kind):
    def script(wrap):
        net = model_with(lambda self, x: x + put(self, "steps", self.steps + 1))
        kind(net, "steps", torch.tensor(2**40 + 1).cuda())
        dp_patch.declare(net, steps="mean")
        wrap(net)(rows(11))
        return net.steps.item(), net.steps.dtype

    assert_like_one_device(script, devices)


@pytest.mark.distinct_devices
def test_batch_norm_mean_can_cover_the_whole_batch(devices):
    def script(wrap):
        net = nn.Sequential(nn.BatchNorm1d(FEATURES)).cuda()
        dp_patch.declare(net, running_mean="mean")
        for size in (11, ROWS):
            wrap(net)(rows(size))
        return net[0].running_mean, net[0].num_batches_tracked

    assert_like_one_device(script, devices)


@on_devices(3)
@kinds
@pytest.mark.parametrize("dim", [1, -2])
@pytest.mark.parametrize("in_place", [False, True])
def test_split_goes_in_by_shards_and_comes_out_whole(devices, kind, dim, in_place):
    def forward(self, x):
        self.state = self.state.add_(x) if in_place else self.state + x
        return self.state.sum(0)

    def script(wrap):
        net, seen = model_with(forward), []
        dp_patch.declare(net, state=Split(dim))
        for size in (ROWS, 2):
            kind(net, "state", rows(2, size, FEATURES))
            seen += [wrap(net)(rows(size)), wrap(net)(rows(size)), net.state.clone()]
        return seen

    assert_like_one_device(script, devices)


@on_devices(3)
@main_styles
def test_split_value_that_is_only_read_gets_gradients_and_stays_the_user_s(devices, style):
    def script(wrap):
        net = model_with(lambda self, x: self.layer(x * self.context["scale"][0]))
        dp_patch.declare(net, context=Split(0))
        scale, model = rows().requires_grad_(), wrap(net)
        net.context = {"scale": (scale, None)}
        for _ in range(2):
            model(rows()).sum().backward()
            scale.data.mul_(2)
        return scale.grad, net.context, net.context["scale"][0] is scale

    assert_like_one_device_in(style, script, devices)


def test_split_settles_an_ambiguous_axis(devices):
    def script(wrap):
        net = model_with(lambda self, x: put(self, "kept", self.layer(x).t()).t())
        dp_patch.declare(net, kept=Split(dim=1))
        return wrap(net)(rows(2 * WIDTH)), net.kept

    assert_like_one_device(script, devices)


class Extractor(nn.Module):
    def __init__(self, hook):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.Tanh())
        self.features = {}
        for name, layer in self.body.named_children():
            layer.register_forward_hook(hook(self, name))

    def keep(self, name, layer, args, out):
        self.features[name] = out

    def forward(self, x):
        self.body(x)
        return self.features["0"] * self.features["1"]


def closure_over_the_dict(net, name):
    features = net.features
    return lambda layer, args, out: features.update({name: out})


HOOKS = {
    "closure over the model": lambda net, name: lambda *call: net.keep(name, *call),
    "closure over the dict": closure_over_the_dict,
    "default argument": lambda net, name: lambda layer, args, out, kept=net.features: kept.update({name: out}),
}


@on_devices(3)
@each("hook", HOOKS)
@each("between", {"nothing": lambda net: None, "read": lambda net: net.features, "clear": lambda n: n.features.clear()})
def test_local_container_is_followed_by_its_hooks_and_merged(devices, hook, between):
    def script(wrap):
        net, seen = Extractor(hook).cuda(), []
        dp_patch.declare(net, features="local")
        model = wrap(net)
        for call, size in ((model, ROWS), (model, 1), (net, 5), (model, 11), (model, 2)):
            between(net)
            seen.append(call(rows(size)))
        net.features["1"].sum().backward()
        return seen, dict(net.features), gradients(net)

    assert_like_one_device(script, devices)


@on_devices(3)
def test_local_list_collects_whole_batches(devices):
    def script(wrap):
        net = model_with(lambda self, x: self.outputs.append(self.layer(x).detach()) or x, outputs=[])
        dp_patch.declare(net, outputs="local")
        model, seen = wrap(net), []
        for _ in range(2):
            for size in (ROWS, 11, 2, 1, 14):
                model(rows(size))
            seen.append(torch.cat(net.outputs))
            net.outputs.clear()
        return seen

    assert_like_one_device(script, devices)


def test_local_container_of_the_user_s_tensors_is_moved_and_follows_edits(devices):
    def script(wrap):
        net = model_with(lambda self, x: x + self.tables["a"], tables={"a": rows(1)})
        dp_patch.declare(net, tables="local")
        model, held = wrap(net), net.tables
        first = model(rows())
        held["a"] = rows(1)
        second = model(rows())
        held["a"].mul_(2)
        return first, second, model(rows()), net.tables

    assert_like_one_device(script, devices)


def test_stock_rule_shares_does_not_move_and_drops_writes(devices):
    def forward(self, x):
        self.count += 1
        self.new, self.buffer = x, self.buffer + 1
        return x.new_tensor(
            [self.count, self.table.device.index, self.where.index, self.owner[0].layer.bias.device.index]
        )

    def script(wrap):
        net = model_with(forward, count=0, table=rows(), where=torch.device("cuda", 0))
        net.register_buffer("buffer", rows(1))
        net.owner = [net]
        dp_patch.declare(net, **dict.fromkeys(("count", "new", "buffer", "table", "where", "owner"), "stock"))
        return [wrap(net)(rows()) for _ in range(2)], net.count, net.buffer, hasattr(net, "new")

    assert_like_stock(script, devices)


def test_declaration_covers_a_module_and_its_descendants_only(patched):
    net = nn.Sequential(nn.Sequential(Counter()), Counter())
    dp_patch.declare(net, rows="first")
    dp_patch.declare(net[0], rows="sum")
    net[0].append(Counter())
    nn.DataParallel(net, patched)(rows())
    assert [net[0][0].rows, net[0][1].rows, net[1].rows] == [ROWS, ROWS, ROWS // 2]


def test_child_with_a_dot_in_its_name_inherits_from_its_parent_alone(patched):
    net = nn.Sequential(Counter())
    dp_patch.declare(net, rows="sum")
    dp_patch.declare(net[0], rows="first")
    setattr(net, "0.5", Counter())
    nn.DataParallel(net, patched)(rows())
    assert [net[0].rows, net[1].rows] == [ROWS // 2, ROWS]


def test_declaration_on_a_class_covers_subclasses_and_yields_to_one_on_a_module(patched):
    base = type("Base", (Counter,), {})
    net = nn.Sequential(base(), type("Derived", (base,), {})(), base())
    dp_patch.declare(net[2], rows="stock")
    dp_patch.declare(base, rows="sum")
    nn.DataParallel(net, patched)(rows())
    assert [layer.rows for layer in net] == [ROWS, ROWS, 0]


@each("target", {"module": lambda model: model.module, "wrapper": lambda model: model})
def test_declaration_after_a_call_and_a_change_of_rule_take_effect(patched, target):
    model = nn.DataParallel(Counter(), patched)
    model(rows())
    for rule, expected in (("sum", 1.5), ("stock", 1.5), ("first", 2), ("sum", 3)):
        dp_patch.declare(target(model), rows=rule)
        model(rows())
        assert model.module.rows == ROWS * expected


def test_declarations_survive_deepcopy_and_disable_but_stay_out_of_pickles(patched):
    net = nn.Sequential(Counter())
    dp_patch.declare(net, rows="sum")
    with dp_patch.disabled():
        twin, child = copy.deepcopy(net), copy.deepcopy(net[0])
    dp_patch.declare(net, rows="stock")
    for model in (net, twin, child):
        nn.DataParallel(model, patched)(rows())
        assert b"dp_patch" not in pickle.dumps(model)
    assert (net[0].rows, twin[0].rows, child.rows) == (0, ROWS, ROWS)


@pytest.mark.parametrize("rule", ["summ", "SUM", None, 1, sum, Split, ["sum"], Split("0"), Split(None)])
def test_unknown_rule_names_the_attribute_and_declares_nothing(patched, rule):
    net = Counter()
    with pytest.raises((TypeError, ValueError), match="`hidden`"):
        dp_patch.declare(net, rows="stock", hidden=rule)
    nn.DataParallel(net, patched)(rows(1))
    assert net.rows == 1


def test_unknown_rule_lists_the_valid_ones():
    with pytest.raises(ValueError, match=r"first.*mean.*min.*max.*sum.*local.*stock.*Split"):
        dp_patch.declare(Counter(), rows="total")


@pytest.mark.parametrize("target", [None, "net", dict, torch.zeros(1), [Counter()]])
def test_target_that_is_no_module_is_refused(target):
    with pytest.raises(TypeError, match=r"`rows`.*Module"):
        dp_patch.declare(target, rows="sum")
    for function in (dp_patch.release, dp_patch.explain, lambda module: dp_patch.per_device(module, "rows")):
        with pytest.raises(TypeError, match="Module"):
            function(target)


MISFITS = {
    "no such axis": (Split(2), lambda: rows(), lambda self, x: self.state),
    "no such negative axis": (Split(-3), lambda: rows(), lambda self, x: self.state),
    "scalar": (Split(0), lambda: rows().sum(), lambda self, x: self.state),
    "other length": (Split(0), lambda: rows(ROWS + 2), lambda self, x: self.state),
    "wrong axis": (Split(1), lambda: rows(), lambda self, x: self.state),
    "no such axis on the way out": (Split(2), lambda: None, lambda self, x: x),
    "wrong axis on the way out": (Split(1), lambda: None, lambda self, x: x),
    "sum of a string": ("sum", lambda: "a", lambda self, x: self.state + "b"),
    "sum of a string on the way out": ("sum", lambda: 0, lambda self, x: "b"),
    "mean of strings in a list": ("mean", lambda: ["a"], lambda self, x: ["b"]),
    "max of different shapes": ("max", lambda: None, lambda self, x: x[: x.device.index + 2]),
}


@each("case", MISFITS)
@pytest.mark.distinct_devices
def test_rule_that_does_not_fit_names_the_attribute_and_leaves_the_state(patched, case):
    rule, initial, update = case

    def forward(self, x):
        self.before, self.buffer, self.state, self.after = 1, self.buffer + 1, update(self, x), x
        return x

    state = initial()
    net = model_with(forward, before=0, state=state)
    net.register_buffer("buffer", torch.zeros(1).cuda())
    dp_patch.declare(net, state=rule)
    with pytest.raises((TypeError, ValueError), match=r"`state`.* declared"):
        nn.DataParallel(net, patched)(rows())
    assert net.state is state and (net.before, net.buffer.item(), hasattr(net, "after")) == (0, 0, False)
    dp_patch.declare(net, state="stock")
    nn.DataParallel(net, patched)(rows())
    assert (net.before, net.buffer.item()) == (1, 1)


@on_devices(3)
@pytest.mark.distinct_devices
def test_per_device_gives_the_replicas_own_values_in_device_order(patched):
    def forward(self, x):
        self.size, self.calls, self.layer.kept = len(x), 1, x
        return x

    net, order, x = model_with(forward), [0, 2, 1], rows()
    dp_patch.declare(net, size="auto")
    nn.DataParallel(net, order)(x)
    for _ in range(2):
        assert dp_patch.per_device(net, "size") == shard_sizes(patched)
        assert dp_patch.per_device(net, "calls") == [1, 1, 1]
        assert_equal(
            dp_patch.per_device(net.layer, "kept"), [p.cuda(d) for p, d in zip(x.chunk(3), order, strict=True)]
        )
        assert_equal((net.size, net.layer.kept), (shard_sizes(patched)[0], x))
    with pytest.raises(AttributeError, match="missing"):
        dp_patch.per_device(net, "missing")


@each("target", {"wrapper": lambda m: m, "source": lambda m: m.module, "container": nn.Sequential})
def test_release_leaves_plain_values_and_a_model_that_carries_on(devices, target):
    def script(wrap):
        net = model_with(lambda self, x: put(self.layer, "total", self.layer(x) + self.layer.total))
        net.layer.total = 0
        model = wrap(net)
        model(rows())
        dp_patch.release(net if model is net else target(model))
        settled = vars(net.layer)["total"]
        model(rows()).sum().backward()
        return settled, net.layer.total, gradients(net)

    assert_like_one_device(script, devices)
