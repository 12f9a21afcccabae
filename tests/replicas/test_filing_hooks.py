"""A hook that files its results under a layer that it holds files them where its owner looks, as Captum needs."""

import collections
import functools
import gc
import weakref

import pytest
import torch
from helpers import FEATURES, ROWS, WIDTH, assert_equal, assert_like_one_device, gradients, model_with, rows
from scripts import each, every_style, warns_once
from torch import nn
from torch.utils.checkpoint import checkpoint

import dp_patch

pytestmark = pytest.mark.distinct_devices


def network():
    return nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 2)).cuda()


def joined(by_device):
    return torch.cat([by_device[index].to(0) for index in sorted(by_device)])


def file(results, layer, module, args, out):
    results.setdefault(layer, {})[out.get_device()] = out


def in_a_closure(layer, results):
    return lambda *call: file(results, layer, *call)


def in_defaults(layer, results):
    return lambda module, args, out, layer=layer, *, results=results: file(results, layer, module, args, out)


def through_another_function(layer, results):
    def keep(key, *call):
        file(results, key, *call)

    return lambda *call: keep(layer, *call)


class Recorder:
    def __init__(self, results):
        self.results = results

    def keep(self, layer, *call):
        file(self.results, layer, *call)


def in_an_object(layer, results):
    recorder = Recorder(results)
    return lambda *call: file(recorder.results, layer, *call)


def in_an_inner_dict(layer, results):
    by_pass = {"forward": results}
    return lambda *call: file(by_pass["forward"], layer, *call)


HOOKS = {
    "closure": in_a_closure,
    "defaults": in_defaults,
    "partial": lambda layer, results: functools.partial(file, results, layer),
    "another function": through_another_function,
    "object": in_an_object,
    "method of an object": lambda layer, results: functools.partial(Recorder(results).keep, layer),
    "inner dict": in_an_inner_dict,
}


@each("make_hook", HOOKS)
@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, weakref.WeakKeyDictionary])
def test_results_are_found_under_the_owners_layers_call_after_call(devices, make_hook, kind):
    def script(wrap):
        net, results, found = network(), kind(), []
        for layer in net:
            layer.register_forward_hook(make_hook(layer, results))
        for _ in range(3):
            wrap(net)(rows())
            assert list(results) == list(net)
            found.append([joined(results[layer]) for layer in net])
        return found

    assert_like_one_device(script, devices)


@every_style
def test_a_hook_that_is_registered_for_one_call_files_an_output_that_can_be_differentiated(devices, style):
    def attribution(net, call, x):
        results, layer = collections.defaultdict(dict), net[0]
        with layer.register_forward_hook(lambda _, args, out: results[layer].update({out.get_device(): out})):
            total = call(x).square().sum()
        return joined(dict(zip(results[layer], torch.autograd.grad(total, list(results[layer].values())), strict=True)))

    net, x = network(), rows()
    with dp_patch.enabled(mode="replicas"):
        for _ in range(2):
            assert_equal(attribution(net, style(net, devices), x), attribution(net, net, x))


def test_the_layer_is_still_the_replicas_own(devices):
    def script(wrap):
        net, results = network(), {}
        layer = net[0]

        def hook(module, args, out):
            assert module is layer and isinstance(results, dict)
            layer.kept = out = out * layer.bias
            file(results, layer, module, args, out)
            return out

        layer.register_forward_hook(hook)
        wrap(net)(rows()).square().sum().backward()
        return joined(results[layer]), layer.kept, gradients(net)

    assert_like_one_device(script, devices)


def test_a_dict_that_has_the_layers_already_is_read_written_and_looped_over(devices):
    def script(wrap):
        net = network()
        first, last = net[0], net[2]
        gains, widths, stale = {first: 2.0, last: 3.0}, dict.fromkeys(net), {first: "stale", last: "stale"}

        def hook(module, args, out):
            assert first in gains and net[1] not in gains and gains.get(net[1]) is None
            widths[first] = widths[last, "input"] = out.shape[1]
            stale.pop(first, None)
            return out * gains[module] + sum(gain * layer.bias.sum() for layer, gain in gains.items())

        first.register_forward_hook(hook)
        return wrap(net)(rows()), widths[first], widths[last, "input"], len(widths), list(stale) == [last]

    assert_like_one_device(script, devices)


def test_rows_are_counted_under_the_layer_by_a_pre_hook(devices):
    def script(wrap):
        net, counts = network(), collections.Counter()
        layer = net[2]
        layer.register_forward_pre_hook(lambda _, args: counts.update([(layer, args[0].device)] * len(args[0])))
        for _ in range(2):
            wrap(net)(rows())
        return sum(count for (key, _), count in counts.items() if key is layer)

    assert_like_one_device(script, devices)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_gradient_is_filed_during_backward(devices, is_checkpointed):
    def forward(self, x):
        return checkpoint(self.layer, x, use_reentrant=True) if is_checkpointed else self.layer(x)

    def script(wrap):
        net, results = model_with(forward), {}
        layer = net.layer

        def hook(module, args, out):
            if out.requires_grad:
                out.register_hook(lambda gradient: file(results, layer, None, None, gradient))

        layer.register_forward_hook(hook)
        wrap(net)(rows().requires_grad_()).square().sum().backward()
        return joined(results[layer])

    assert_like_one_device(script, devices)


def test_dict_that_a_hook_takes_out_is_a_plain_one(patched):
    net, results, done = network(), {}, []
    layer = net[0]

    def hook(module, args, out):
        results[layer, out.device] = {"rows": len(out)}
        done.append(results.pop((layer, out.device)))

    layer.register_forward_hook(hook)
    nn.DataParallel(net, patched)(rows())
    assert list(map(type, done)) == [dict, dict]


def test_rebinding_the_dict_is_lost_and_warns(patched):
    net, results = model_with(lambda self, x: self.layer(x)), {}

    def hook(module, args, out):
        nonlocal results
        results = {net: out}

    net.register_forward_hook(hook)
    with warns_once("write to that copy was lost"):
        nn.DataParallel(net, patched)(rows())


def test_filed_results_hold_no_replica_and_the_model_can_be_freed(patched):
    net, results = network(), {}
    net[0].register_forward_hook(in_a_closure(net[0], results))
    with torch.no_grad():
        for _ in range(3):
            nn.DataParallel(net, patched)(rows())
    assert dp_patch.explain(net).cache_hits == 2 and len(joined(results[net[0]])) == ROWS
    model = weakref.ref(net)
    del net
    gc.collect()
    assert model() is None
