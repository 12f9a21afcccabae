"""Plain attributes, children and hooks flow from the source to the replicas and back."""

import copy
import functools
import threading

import pytest
import torch
from helpers import (
    FEATURES,
    ROWS,
    WIDTH,
    assert_equal,
    assert_like_one_device,
    gradients,
    model_with,
    recorded_warnings,
    rows,
)
from scripts import assert_like_one_device_in, each, every_style, main_styles, on_devices, put, shard_sizes, train
from torch import nn

import dp_patch


def counting(self, x):
    self.calls += 1
    return self.layer(x) / self.calls


@on_devices(3)
@every_style
def test_counter_advances_through_short_batches(devices, style):
    def script(wrap):
        net = model_with(counting, calls=0)
        return train(wrap(net), net, sizes=(ROWS, 1, ROWS)), net.calls

    assert_like_one_device_in(style, script, devices)


def test_stock_drops_the_counter(devices):
    net = model_with(counting, calls=0)
    nn.DataParallel(net, devices)(rows())
    assert net.calls == 0


def editable():
    def forward(self, x):
        out = self.blocks(self.layer(x.to(self.layer.weight.dtype))) * self.gain + getattr(self, "shift", 0)
        return out * self.scale + self.offset + self.mask + self.training + self.blocks[0].training

    net = model_with(forward, gain=2.0, shift=1, blocks=nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()))
    net.scale, net.mask = nn.Parameter(rows(1, WIDTH)), rows(1, WIDTH)
    net.register_buffer("offset", rows(1, WIDTH))
    net.handle = net.layer.register_forward_hook(lambda layer, args, out: out * 3)
    return net


def swap_first_two(net):
    net.blocks[0], net.blocks[1] = net.blocks[1], net.blocks[0]


def parameter_to_buffer(net):
    value = net.scale.detach() * 2
    del net.scale
    net.register_buffer("scale", value)


def buffer_to_attribute(net):
    del net.offset
    net.offset = 4.0


EDITS = {
    "set": lambda net: setattr(net, "gain", 5.0),
    "set through __dict__": lambda net: vars(net).update(gain=5.0),
    "delete": lambda net: delattr(net, "shift"),
    "rename": lambda net: vars(net).update(other=vars(net).pop("shift")),
    "eval": lambda net: net.eval(),
    "eval of a grandchild": lambda net: net.blocks[0].eval(),
    "new hook": lambda net: net.blocks.register_forward_pre_hook(lambda blocks, args: (-args[0],)),
    "prepended hook": lambda net: net.layer.register_forward_hook(lambda layer, args, out: out + 1, prepend=True),
    "hook with kwargs": lambda net: net.register_forward_hook(lambda m, args, kwargs, out: -out, with_kwargs=True),
    "backward hook": lambda net: net.blocks.register_full_backward_hook(lambda m, into, out: (into[0] * 2,)),
    "removed hook": lambda net: net.handle.remove(),
    "new child": lambda net: net.blocks.append(nn.Linear(WIDTH, WIDTH).cuda()),
    "inserted child": lambda net: net.blocks.insert(0, nn.ReLU()),
    "deleted child": lambda net: net.blocks.__delitem__(1),
    "replaced child": lambda net: setattr(net, "layer", nn.Linear(FEATURES, WIDTH).cuda()),
    "children exchanged": swap_first_two,
    "child used twice": lambda net: net.blocks.append(net.blocks[0]),
    "class of a child": lambda net: setattr(net.blocks[1], "__class__", nn.Sigmoid),
    "forward of a child": lambda net: setattr(net.blocks[1], "forward", torch.cos),
    "replaced parameter": lambda net: setattr(net, "scale", nn.Parameter(rows(1, WIDTH))),
    "parameter set to None": lambda net: setattr(net.layer, "bias", None),
    "tied parameter": lambda net: setattr(net.layer, "bias", net.blocks[0].bias),
    "parameter becomes a buffer": parameter_to_buffer,
    "buffer becomes an attribute": buffer_to_attribute,
    "frozen": lambda net: net.layer.requires_grad_(False),
    "dtype": lambda net: net.double(),
    "load_state_dict": lambda net: net.load_state_dict(editable().state_dict()),
    "load_state_dict with assign": lambda net: net.load_state_dict(editable().state_dict(), assign=True),
    "parameter in place": lambda net: net.scale.data.add_(1),
    "buffer in place": lambda net: net.offset.data.add_(1),
    "replaced buffer": lambda net: setattr(net, "offset", rows(1, WIDTH)),
    "plain tensor in place": lambda net: net.mask.data.add_(1),
    "trip to the host": lambda net: net.cpu().scale.data.add_(1) is net.cuda(),
}


@each("edit", EDITS)
def test_edit_of_the_source_reaches_every_replica(devices, edit):
    def script(wrap):
        net = editable()
        model, x = wrap(net), rows()
        model(x)
        edit(net)
        model(x[:1])  # the others sit this one out
        out = model(x)
        out.sum().backward()
        return out, gradients(net)

    assert_like_one_device(script, devices)


@on_devices(4)
@main_styles
def test_lazy_attribute_is_built_once_per_device(patched, style):
    built = []

    def forward(self, x):
        if not hasattr(self, "table"):
            built.append(x.device.index)
            self.table = torch.arange(WIDTH, device=x.device)
        return self.layer(x) + self.table

    net = model_with(forward)
    model = style(net, patched)
    for size in (ROWS, 1, ROWS):
        model(rows(size))
        assert_equal(net.table, torch.arange(WIDTH).cuda())
    assert sorted(built) == sorted(patched)


@on_devices(3)
@each("build", {"tensor": lambda t: t, "tuple": lambda t: (t,), "list": lambda t: [t], "dict": lambda t: {0: t}})
def test_lazy_attribute_built_in_a_short_batch_serves_a_full_one(devices, build):
    def forward(self, x):
        if self.table is None:
            self.table = build(torch.arange(WIDTH, device=x.device))
        return self.layer(x) + self.table[0]

    def script(wrap):
        net = model_with(forward, table=None)
        return train(wrap(net), net, sizes=(1, 2, ROWS)), net.table

    assert_like_one_device(script, devices)


def shifted_by(shift):
    return lambda out: out + shift


@each(
    "build",
    {
        "distribution": lambda x: torch.distributions.Normal(x.new_zeros(WIDTH), x.new_ones(WIDTH)).log_prob,
        "closure": lambda x: shifted_by(x.new_ones(WIDTH)),
    },
)
@pytest.mark.parametrize(("first", "counts"), [(ROWS, False), (1, False), (ROWS, True)])
def test_lazy_object_with_tensors_inside_stays_on_its_device(devices, build, first, counts):
    def forward(self, x):
        if self.prior is None:
            self.prior = build(x)
        if counts:
            self.steps += 1
        return self.prior(self.layer(x))

    def script(wrap):
        net = model_with(forward, prior=None)
        net.register_buffer("steps", torch.zeros(()).cuda())
        return train(wrap(net), net, sizes=(first, ROWS))

    assert_like_one_device(script, devices)


def test_cached_property_is_built_once_per_device(patched):
    built = []

    class Net(nn.Linear):
        @functools.cached_property
        def table(self):
            built.append(self.weight.device.index)
            return torch.ones(WIDTH, device=self.weight.device)

        def forward(self, x):
            return super().forward(x) + self.table

    net = Net(FEATURES, WIDTH).cuda()
    train(nn.DataParallel(net, patched), net)
    assert_equal(net.table, torch.ones(WIDTH).cuda())
    assert sorted(built) == sorted(patched)


@on_devices(3)
@every_style
def test_stored_tensor_keeps_its_shard_and_its_graph(devices, style):
    def forward(self, x, first):
        return put(self.layer, "fake", self.layer(x)).detach() if first else self.layer.fake * x[:, :1]

    def script(wrap):
        net = model_with(forward)
        model, x = wrap(net), rows()
        model(x, True)
        out = model(x, False)
        out.square().sum().backward()
        return out, gradients(net)

    assert_like_one_device_in(style, script, devices)


@on_devices(3)
def test_replica_that_sat_out_catches_up_with_what_the_others_wrote(devices):
    def forward(self, x):
        self.history = [*self.history, len(self.history)]
        self.log.append(1) if hasattr(self, "log") else put(self, "log", [])
        self.decay = self.decay * 0.5
        return self.layer(x) * self.decay + len(self.history) + len(self.log)

    def script(wrap):
        net = model_with(forward, history=[], decay=rows(1, WIDTH)[0])
        return train(wrap(net), net, sizes=(ROWS, 1, 2, ROWS, 1, 1, ROWS)), net.history, net.log, net.decay

    assert_like_one_device(script, devices)


def test_deletion_in_a_forward_reaches_the_source(devices):
    def forward(self, x):
        for name in ("once", "tensor", "child", "weight", "buffer"):
            if hasattr(self, name):
                delattr(self, name)
                x = x + 1
        return self.layer(x)

    def script(wrap):
        net = model_with(forward, once=1, tensor=rows(), child=nn.Linear(1, 1), weight=nn.Parameter(rows(1)))
        net.register_buffer("buffer", rows(1))
        return train(wrap(net), net), [hasattr(net, name) for name in ("once", "tensor", "child", "weight", "buffer")]

    assert_like_one_device(script, devices)


def test_deleting_a_stored_tensor_between_calls_reaches_the_replicas(devices):
    def forward(self, x):
        seen = hasattr(self, "kept")
        return put(self, "kept", self.layer(x)) + seen

    def script(wrap):
        net = model_with(forward)
        model, outputs = wrap(net), []
        for delete in (False, True, False):
            outputs.append(model(rows()))
            if delete:
                del net.kept
            outputs.append(hasattr(net, "kept"))
        return outputs

    assert_like_one_device(script, devices)


def test_mode_switched_in_a_forward_stays(devices):
    def script(wrap):
        net = model_with(lambda self, x: self.norm.eval()(self.layer(x)), norm=nn.BatchNorm1d(WIDTH))
        return train(wrap(net), net), net.norm.training, net.training

    assert_like_one_device(script, devices)


def test_state_of_a_layer_used_twice_advances_twice(devices):
    def script(wrap):
        inner = model_with(counting, calls=0)
        net = model_with(lambda self, x: self.a(x) + self.b[0](x), a=inner, b=nn.ModuleList([inner]))
        return train(wrap(net), net), inner.calls

    assert_like_one_device(script, devices)


def test_direct_calls_and_wrappers_around_children_share_one_state(devices):
    def script(wrap):
        inner = model_with(counting, calls=0)
        outer = nn.Sequential(inner, nn.Tanh())
        calls = [wrap(outer), inner, wrap(inner), outer, wrap(outer), wrap(inner)]
        return [call(rows()) for call in calls], inner.calls

    assert_like_one_device(script, devices)


def test_direct_call_continues_from_stored_shards(devices):
    def script(wrap):
        net = model_with(lambda self, x: put(self, "total", self.layer(x) + self.total), total=0)
        model = wrap(net)
        return [call(rows()) for call in (model, net, model, model, net)], net.total

    assert_like_one_device(script, devices)


def test_property_setter_is_kept(devices):
    class Net(nn.Linear):
        _features = None
        features = property(lambda self: self._features, lambda self, value: setattr(self, "_features", value * 2))

        def forward(self, x):
            return put(self, "features", super().forward(x))

    def script(wrap):
        net = Net(FEATURES, WIDTH).cuda()
        wrap(net)(rows())
        return net.features, Net._features, Net(1, 1).features

    assert_like_one_device(script, devices)


class Marking(nn.DataParallel):
    marks = True

    def replicate(self, module, device_ids):
        replicas = super().replicate(module, device_ids)
        for rank, replica in enumerate(replicas if self.marks else ()):
            replica.rank, replica.layer.extra = rank, rank
            replica.helper = nn.Identity()
            replica.register_buffer("marked", torch.ones(1))
            replica.layer.register_forward_hook(lambda layer, args, out: out * 0)
            replica.layer.weight.flag = True
            del replica.doomed
        return replicas


@pytest.mark.distinct_devices
def test_what_a_subclass_sets_on_replicas_is_not_copied_back_and_does_not_linger(patched):
    def state(net):
        present = [hasattr(net, name) for name in ("helper", "marked", "doomed")]
        return net.rank, *present, hasattr(net.layer, "extra"), hasattr(net.layer.weight, "flag")

    seen = []
    net = model_with(lambda self, x: seen.append(state(self)) or self.layer(x), rank=None, doomed=1)
    model, x, before = Marking(net, patched), rows(), state(net)
    assert not model(x).any()
    assert sorted(seen) == [(rank, True, True, False, True, True) for rank in patched]
    assert state(net) == before
    model.marks = False
    assert_equal(model(x), net.layer(x))
    assert seen[len(patched) :] == [before] * len(patched)


@each("kind", {"attribute": setattr, "buffer": nn.Module.register_buffer})
def test_name_changed_on_the_source_during_the_call_keeps_the_source_value(patched, kind):
    sources, theirs = [], rows(1)

    class Meddling(nn.DataParallel):
        def parallel_apply(self, *arguments):
            sources[0].value = theirs
            return super().parallel_apply(*arguments)

    net = model_with(lambda self, x: put(self, "value", x[:1] * 0) + put(self, "other", 1))
    kind(net, "value", rows(1))
    sources.append(net)
    Meddling(net, patched)(rows())
    assert net.value is theirs and theirs.all() and net.other == 1


def new_child(self, x):
    self.head = nn.Linear(WIDTH, WIDTH).to(x.device)


def new_child_in_a_list(self, x):
    self.heads.append(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)).to(x))


def new_copy_of_a_child(self, x):
    self.heads.append(copy.deepcopy(self.heads[0]))


def new_parameter(self, x):
    self.gain = nn.Parameter(torch.randn(WIDTH, device=x.device))


def new_child_around_an_old_one(self, x):
    self.head = nn.Sequential(self.heads[0], nn.Linear(WIDTH, WIDTH).to(x.device))


def replaced_child(self, x):
    self.layer = nn.Linear(FEATURES, WIDTH).to(x.device)


@pytest.mark.parametrize(
    "build",
    [new_child, new_child_in_a_list, new_copy_of_a_child, new_parameter, new_child_around_an_old_one, replaced_child],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_members_that_device_0_registers_are_adopted_and_replicated(patched, build, mode):
    def forward(self, x):
        if not self.built:
            self.built = build(self, x) or True
        out = self.layer(x)
        for head in (*self.heads, getattr(self, "head", torch.tanh)):
            out = head(out)
        return out * getattr(self, "gain", 1)

    net = model_with(forward, built=False, heads=nn.ModuleList([nn.Linear(WIDTH, WIDTH)]))
    model, x, before = nn.DataParallel(net, patched), rows(), list(net.parameters())
    with recorded_warnings(), mode():
        model(x)
    assert {*map(id, net.parameters())} - {*map(id, before)}
    assert all(type(p) is nn.Parameter and p.is_leaf and p.requires_grad for p in net.parameters())
    model(x).square().sum().backward()
    in_parallel = gradients(net)
    net.zero_grad()
    net(x).square().sum().backward()
    assert_equal(in_parallel, gradients(net))


@each(
    "register",
    {
        "forward": lambda self: self.layer.register_forward_hook(lambda layer, args, out: out + self.layer.bias),
        "pre": lambda self: self.layer.register_forward_pre_hook(lambda layer, args: (args[0] * 2,)),
        "kwargs": lambda self: self.layer.register_forward_hook(lambda m, args, kwargs, out: -out, with_kwargs=True),
        "backward": lambda self: self.layer.register_full_backward_pre_hook(lambda layer, out: (out[0] * 2,)),
    },
)
def test_hook_registered_in_a_forward_is_adopted_once_and_can_be_removed(devices, register):
    def forward(self, x):
        if self.handle is None:
            self.handle = register(self)
        return self.layer(x.requires_grad_())

    def script(wrap):
        net = model_with(forward, handle=None)
        model = wrap(net)
        hooked = copy.deepcopy(train(model, net))
        net.handle.remove()
        return hooked, train(model, net)

    assert_like_one_device(script, devices)


def test_temporary_hook_sees_only_its_own_replica(devices):
    def forward(self, x):
        seen = []
        with self.layer.register_forward_hook(lambda layer, args, out: seen.append(out)):
            self.layer(x)
        (out,) = seen
        return out

    def script(wrap):
        net = model_with(forward)
        return train(wrap(net), net), len(net.layer._forward_hooks)

    assert_like_one_device(script, devices)


def test_hook_that_removes_itself_runs_in_one_call_on_every_device(devices):
    def script(wrap):
        net = model_with(lambda self, x: self.layer(x))
        handle = net.layer.register_forward_hook(lambda layer, args, out: handle.remove() or out + 1)
        return train(wrap(net), net)

    assert_like_one_device(script, devices)


@on_devices(3)
@pytest.mark.parametrize("failing", [0, 2])
@pytest.mark.distinct_devices
def test_failed_forward_copies_nothing_back_but_in_place_writes_remain(patched, failing):
    def forward(self, x, fail):
        self.calls += 1
        self.total = self.layer(x).detach() + self.total
        self.rebound = self.rebound + 1
        self.in_place += 1
        if fail:
            del self.doomed
            self.child, self.layer.weight.flag = nn.Identity(), True
            self.layer.bias.requires_grad = False
            self.layer.register_forward_hook(lambda layer, args, out: out * 0)
            if x.device.index == failing:
                raise KeyError("no such sample")
            return x
        return self.total + self.calls + self.rebound + self.doomed

    net = model_with(forward, calls=0, total=0, doomed=0)
    net.register_buffer("rebound", torch.zeros(()).cuda())
    net.register_buffer("in_place", torch.zeros(()).cuda())
    model, x = nn.DataParallel(net, patched), rows()
    model(x, False)
    with pytest.raises(KeyError, match=f"(?s)in replica {failing} on device {failing}.*no such sample"):
        model(x, True)
    assert (net.calls, net.rebound.item(), net.in_place.item()) == (1, 1, 2)
    assert not hasattr(net, "child") and not hasattr(net.layer.weight, "flag") and net.layer.bias.requires_grad
    assert_equal(model(x, False), net.layer(x) * 2 + 4)


class NeedsTwoArguments(Exception):
    def __init__(self, one, two):
        super().__init__(one, two)


@pytest.mark.parametrize("error", [ValueError("bad"), StopIteration(), NeedsTwoArguments(1, 2), OSError(2, "gone")])
@pytest.mark.parametrize("size", [1, ROWS])
def test_exception_is_the_one_stock_raises(devices, error, size):
    def forward(self, x):
        raise copy.copy(error)

    def raised():
        with pytest.raises(Exception) as caught:
            nn.DataParallel(model_with(forward), devices)(rows(size))
        lines = str(caught.value).strip().splitlines()
        return caught.type, lines[0], lines[-1]

    assert raised() == dp_patch.enabled(mode="replicas")(raised)()


CACHES = {
    "attribute": lambda self, table: put(self, "table", table),
    "tuple": lambda self, table: put(self, "table", (table,)),
    "dict": lambda self, table: put(self, "table", {0: table}),
    "buffer": lambda self, table: self.register_buffer("table", table),
    "existing buffer": lambda self, table: put(self, "old", table),
}


@each("store", CACHES)
@pytest.mark.parametrize("size", [1, ROWS])
def test_tensor_cached_under_inference_mode_does_not_break_training(patched, store, size):
    def forward(self, x):
        if not self.ready:
            self.ready = store(self, torch.full((WIDTH,), 2.0, device=x.device)) is not False
        table = getattr(self, "table", self.old)
        return self.layer(x) * (table if torch.is_tensor(table) else table[0])

    net = model_with(forward, ready=False)
    net.register_buffer("old", torch.zeros(WIDTH).cuda())
    model, x = nn.DataParallel(net, patched), rows(size)
    with torch.inference_mode():
        model(x)
    for call in (model, net):
        net.zero_grad()
        call(rows(14)).sum().backward()
        assert_equal(net.layer.bias.grad, torch.full((WIDTH,), 28.0).cuda())


def test_tensor_cached_in_a_shared_dict_under_inference_mode_does_not_break_training(patched):
    def forward(self, x):
        return self.layer(x) * self.tables.setdefault(x.device, torch.full((WIDTH,), 2.0, device=x.device))

    net = model_with(forward, tables={})
    model = nn.DataParallel(net, patched)
    with torch.inference_mode():
        model(rows())
    model(rows()).sum().backward()
    assert_equal(net.layer.bias.grad, torch.full((WIDTH,), 2.0 * ROWS).cuda())


@on_devices(3)
@pytest.mark.distinct_devices
def test_mutable_objects_of_the_source_stay_shared(patched):
    class Config:
        lock, seen = threading.Lock(), 0

    def forward(self, x):
        self.sizes.append(len(x))
        self.sizes_too += [len(x)]
        self.outputs.append(self.layer(x))
        self.by_device[x.device.index] = x
        self.names.add(str(x.device))
        with self.config.lock:
            self.config.seen += len(x)
        return x

    shared = {"sizes": [], "sizes_too": [], "outputs": [], "by_device": {}, "names": set(), "config": Config()}
    net = model_with(forward, **shared)
    for _ in range(3):
        nn.DataParallel(net, patched)(rows())
    assert all(getattr(net, name) is value for name, value in shared.items())
    assert sorted(net.sizes) == sorted(net.sizes_too) == sorted(shard_sizes(patched) * 3)
    assert (len(net.outputs), len(net.by_device), len(net.names), net.config.seen) == (9, 3, 3, 3 * ROWS)


def test_shared_container_is_not_inspected_on_every_call(patched):
    looks = []

    class Watched(list):
        def __iter__(self):
            looks.append(1)
            return super().__iter__()

    net = model_with(counting, calls=0, vocabulary=Watched([[1], [2]]))
    model = nn.DataParallel(net, patched)
    train(model, net)
    assert looks
    looks.clear()
    train(model, net)
    assert not looks


def test_container_that_gained_a_layer_in_its_first_call_is_inspected_again(devices):
    def script(wrap):
        net = model_with(lambda self, x: self.stages[0](x) if self.stages else self.layer(x), stages=[])
        model = wrap(net)
        model(rows())
        net.stages.append(net.layer)
        return model(rows())

    assert_like_one_device(script, devices)
