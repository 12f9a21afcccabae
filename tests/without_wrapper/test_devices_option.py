"""With the option `devices`, a script for one GPU gives that GPU's result, and all devices do the work."""

import contextlib
import functools
import inspect
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from exact_kit import Work, is_plain, is_simulated, is_spread, own_gradients, with_head
from helpers import FEATURES, WIDTH, assert_equal, model_with, recorded_warnings, rows
from one_gpu_scripts import SCRIPTS
from torch import nn
from torch.utils.checkpoint import checkpoint

import dp_patch
from dp_patch._exact.scope import current_mode

STOCK_CALL = nn.Module.__call__


def layers():
    return nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 2)).cuda()


@pytest.fixture
def everywhere(devices):
    with dp_patch.enabled(devices=devices):
        yield devices


@pytest.mark.devices(4)
@pytest.mark.distinct_devices
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_gives_one_devices_result_with_the_work_even(devices, script):
    torch.manual_seed(0)
    expected = script()
    torch.manual_seed(0)
    with dp_patch.enabled(devices=devices), Work() as work:
        assert_equal(script(), expected)
    work.assert_shared_by(devices)


@pytest.mark.parametrize("mode", ["auto", "exact", "replicas"])
def test_only_the_outermost_call_counts_whatever_the_mode(devices, mode):
    net = layers()
    with dp_patch.enabled(devices=devices, mode=mode):
        assert is_spread(net(rows()))
        report = dp_patch.explain(net)
    assert report.calls == 1 and report.shares == pytest.approx((0.5, 0.5))


def test_the_option_and_its_patch_end_with_their_block(by_default):
    net = layers()
    with dp_patch.enabled(devices=by_default):
        assert inspect.signature(nn.Module.__call__) == inspect.signature(STOCK_CALL) and is_spread(net(rows()))
        with dp_patch.enabled(devices=None):
            assert nn.Module.__call__ is STOCK_CALL
        with dp_patch.enabled(overlap="off"):
            assert is_spread(net(rows()))
    assert nn.Module.__call__ is STOCK_CALL and is_plain(net(rows()))


@pytest.mark.devices(3)
@pytest.mark.distinct_devices
def test_the_models_own_device_comes_first_and_shares_follow_the_list(devices):
    net, x = layers().to("cuda:2"), rows(24).to("cuda:2")
    expected = net(x)
    with dp_patch.enabled(devices=[0, 9, 1, 2], shares=(1, 50, 2, 3)), recorded_warnings() as messages:
        assert_equal(net(x), expected)
        net(x)
    assert len(messages) == 1 and "[9]" in messages[0]
    assert dp_patch.explain(net).shares == pytest.approx((3 / 6, 1 / 6, 2 / 6))


def test_the_model_keeps_its_class_keys_and_pickles(everywhere):
    net, file = layers(), io.BytesIO()
    keys, attributes = list(net.state_dict()), set(vars(net))
    net(rows()).sum().backward()
    torch.save(net, file)
    assert type(net) is nn.Sequential and list(net.state_dict()) == keys and set(vars(net)) == attributes
    assert b"dp_patch" not in file.getvalue() + pickle.dumps(net)


def test_a_call_that_raises_leaves_the_next_one_shared_out(everywhere):
    net = layers()
    with pytest.raises(RuntimeError):
        net(rows(8, 7))
    assert is_spread(net(rows()))


def on_two_devices():
    def forward(self, x):
        hidden = checkpoint(self.layer, x, use_reentrant=False)
        return self.head(hidden.to("cuda:1"))

    model = with_head(forward)
    model.head.to("cuda:1")
    return model


AS_THEY_ARE = {
    "no parameters": lambda: (nn.Sequential(nn.BatchNorm1d(FEATURES, affine=False), nn.Dropout(0.1)).cuda(), rows()),
    "on the host": lambda: (layers().cpu(), rows().cpu()),
    "on several devices": lambda: (on_two_devices(), rows()),
    "on a device that is not listed": lambda: (layers().to("cuda:2"), rows().to("cuda:2")),
    "a wrapper of one device": lambda: (nn.DataParallel(layers(), [0]), rows()),
}


@pytest.mark.devices(3)
@pytest.mark.distinct_devices
@pytest.mark.parametrize("make", AS_THEY_ARE.values(), ids=AS_THEY_ARE)
def test_what_is_not_shared_out_runs_as_it_is(devices, make):
    model, x = make()
    with dp_patch.enabled(devices=[0, 1]):
        output = model(x.requires_grad_())
        output.sum().backward()
        assert is_plain(output) and not dp_patch.explain(model).calls


def test_single_samples_stay_plain_and_a_later_batch_is_shared_out(everywhere):
    net = layers().eval()
    assert all(is_plain(net(rows(1))) for _ in range(3))
    assert is_spread(net(rows()))


MANY_OF_ONE = {
    "by a count": (lambda self, x, count: self.layer(x.expand(count, -1)), lambda count: (rows(1), count)),
    "by its second axis": (lambda self, x: self.layer(x[0]), lambda count: (rows(count)[None],)),
    "in a nested list": (
        lambda self, batch: self.layer(torch.cat(batch["rows"])),
        lambda count: ({"rows": list(rows(count).split(1))},),
    ),
}


@pytest.mark.parametrize(("forward", "arguments_for"), MANY_OF_ONE.values(), ids=MANY_OF_ONE)
def test_rows_that_the_forward_makes_of_single_samples_are_shared_out(everywhere, forward, arguments_for):
    model = model_with(forward)
    assert [is_spread(model(*arguments_for(count))) for count in (1, 8, 1, 8)] == [False, True, False, True]


def test_reading_a_parametrized_weight_is_no_call_of_a_model(everywhere):
    layer = nn.utils.parametrizations.orthogonal(nn.Linear(WIDTH, WIDTH)).cuda()
    assert is_plain(layer.weight) and is_spread(layer(rows(8, WIDTH)))


def test_one_device_changes_nothing(devices):
    with dp_patch.enabled(devices=[0], shares=(1, 3)):
        assert is_plain(layers()(rows()))


class Broken(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        torch._dynamo.graph_break()
        return x.sin()


COMPILED = {
    "a module": torch.compile,
    "in place": lambda net, **options: net.compile(**options) or net,
    "a function": lambda net, **options: torch.compile(lambda x: net(x) + 1, **options),
    "its call": lambda net, **options: torch.compile(net.__call__, **options),
    "its forward": lambda net, **options: setattr(net, "forward", torch.compile(net.forward, **options)) or net,
}


@pytest.mark.parametrize("compile_", COMPILED.values(), ids=COMPILED)
@pytest.mark.parametrize("first", [nn.Linear, Broken])
@pytest.mark.filterwarnings("ignore:.*is compiled")
def test_compiled_code_gives_the_same_graphs(devices, compile_, first):
    if is_simulated(rows()):
        pytest.skip("nothing is compiled for simulated devices")

    def graphs_with(switch):
        graphs, net = [], with_head(lambda self, x: self.head(self.first(x)), first=first(FEATURES, WIDTH))
        torch._dynamo.reset_code_caches()
        with switch:
            run = compile_(net, backend=lambda graph, _: graphs.append(len(graph.graph.nodes)) or graph)
            assert all(is_plain(run(rows())) for _ in range(2))
        assert not dp_patch.explain(net).calls
        return graphs

    assert graphs_with(dp_patch.enabled(devices=devices)) == graphs_with(contextlib.nullcontext())


LEFT_ON_ONE = {
    "compiled": lambda net: torch.compile(net, backend="eager"),
    "compiled in place": lambda net: net.compile(backend="eager") or net,
    "TorchScript": torch.jit.script,
    "TorchScript by tracing": lambda net: torch.jit.trace(net, rows()),
}


@pytest.mark.parametrize("how", LEFT_ON_ONE)
def test_each_compiled_or_scripted_model_is_told_so_once_at_its_first_call(everywhere, how):
    for name in ("First", "Second"):
        net, x = type(name, (nn.Linear,), {})(FEATURES, WIDTH).cuda(), rows()
        with recorded_warnings() as when_made:
            model = LEFT_ON_ONE[how](net)
        with recorded_warnings() as at_first:
            output = model(x)
        model(x)
        assert not when_made and len(at_first) == 1 and name in at_first[0] and how.split()[0] in at_first[0]
        assert is_plain(output)
        assert_equal(output, nn.functional.linear(x, net.weight, net.bias))


def test_a_compiled_wrapper_is_not_told_that_it_stays_on_one_device(everywhere):
    with dp_patch.enabled(mode="replicas"):
        model = nn.DataParallel(net := layers(), everywhere)
        torch.compile(model, backend="eager")(rows())
    assert dp_patch.explain(net).calls == 1


@pytest.mark.filterwarnings("ignore:.*jit.*", "ignore:.*TorchScript of")
def test_tracing_and_transforms_see_one_device(everywhere):
    net, x = layers().eval(), rows()
    programs = (
        torch.jit.trace(net, x),
        torch.fx.symbolic_trace(nn.Sequential(net)),
        torch.func.vmap(lambda row: net(row[None])[0]),
    )
    assert not dp_patch.explain(net).calls
    for program in programs:
        assert_equal(program(x), net(x))


@pytest.mark.devices(3)
@pytest.mark.distinct_devices
def test_a_wrapper_keeps_its_own_devices_and_mode(devices):
    model = with_head(lambda self, x: self.head(self.layer(x)))
    model.layer = nn.DataParallel(model.layer, [0, 1])
    with dp_patch.enabled(devices="all", mode="replicas"):
        for _ in range(2):
            model(rows())
        assert dp_patch.explain(model.layer).cache_hits == 1 and len(dp_patch.explain(model.head).shares) >= 3


def with_dropout():
    return nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.Dropout(0.5), nn.Linear(WIDTH, 2)).cuda()


def gradients_by(run, net, x):
    torch.manual_seed(1)
    net.zero_grad()
    run(x.clone().requires_grad_()).square().sum().backward()
    return own_gradients(net)


CALLS = {"the model": lambda net, x: net(x), "slices of it": lambda net, x: net[2:](net[:2](x))}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_checkpoint_around_the_model_draws_the_same_masks(everywhere, call, count, reentrant):
    net, x = with_dropout(), rows(count)
    checkpointed = gradients_by(lambda x: checkpoint(call, net, x, use_reentrant=reentrant), net, x)
    assert_equal(checkpointed, gradients_by(lambda x: call(net, x), net, x))


@pytest.mark.distinct_devices
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_part_that_was_shared_out_before_is_recomputed_as_its_caller_ran_it(everywhere, reentrant):
    def forward(self, x, run):
        return self.head(run(self.body, x).to("cuda:1"))

    model, x = model_with(forward, body=with_dropout(), head=nn.Linear(2, 2)), rows()
    model.head.to("cuda:1")
    assert is_spread(model.body(x))
    checkpointed = gradients_by(lambda x: model(x, functools.partial(checkpoint, use_reentrant=reentrant)), model, x)
    assert_equal(checkpointed, gradients_by(lambda x: model(x, lambda body, x: body(x)), model, x))


def test_verify_and_release_take_the_model(everywhere):
    def forward(self, x):
        self.stored = self.layer(x)
        return self.stored - self.stored.mean(0)

    model = model_with(forward)
    assert (report := dp_patch.verify(model, rows())) and "exact" in str(report), report
    assert not dp_patch.explain(model).calls
    model(rows())
    dp_patch.release(model)
    assert is_plain(model.stored)

    falsely_declared = model_with(lambda self, x: dp_patch.rowwise(lambda h: h - h.mean(0))(self.layer(x)))
    assert not dp_patch.verify(falsely_declared, rows())


@pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed")
def test_it_is_off_under_torch_distributed_and_says_so_once(everywhere):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with recorded_warnings() as messages:
            outputs = [net(rows()) for net in (layers(), nn.Linear(FEATURES, 2).cuda())]
    finally:
        dist.destroy_process_group()
    assert all(map(is_plain, outputs)) and len(messages) == 1 and "torch.distributed" in messages[0]


@pytest.mark.distinct_devices
@pytest.mark.parametrize("pack", [lambda x: x, lambda x: {"x": x}], ids=["tensor", "dict"])
def test_single_samples_run_as_they_are_after_the_first_and_a_batch_is_still_shared_out(devices, pack):
    is_watched = []

    class Policy(nn.Linear):
        def forward(self, x):
            is_watched.append(current_mode() is not None)
            return super().forward((x["x"] if isinstance(x, dict) else x).view(-1, 8))

    net = Policy(8, 2).cuda()
    with dp_patch.enabled(devices=devices), torch.no_grad():
        for shape in [(1, 8), (1, 8), (1, 8), (2, 4)]:
            net(pack(torch.ones(shape).cuda()))
    assert is_watched == [True, False, False, True]
