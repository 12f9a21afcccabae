"""A hook that closes over the results so far costs the same however many there are, and still follows the model."""

import sys
from collections import OrderedDict, defaultdict, deque

import pytest
import torch
from helpers import FEATURES, WIDTH, assert_like_one_device, model_with, recorded_warnings, rows
from scripts import each
from torch import nn

import dp_patch
from dp_patch._common.walk import MAX_ITEMS

CONTAINERS = {
    "list": list,
    "deque": deque,
    "dict": lambda items: dict(enumerate(items)),
    "OrderedDict": lambda items: OrderedDict(enumerate(items)),
    "dict of lists": lambda items: defaultdict(list, scores=list(items)),
}
BETWEEN_STEPS = {
    "nothing": lambda net: None,
    "a declaration": lambda net: dp_patch.declare(net, calls="sum"),
    "a new buffer": lambda net: net.register_buffer("offset", torch.zeros(1).cuda()),
    "a new local dict": lambda net: setattr(net, "features", {}),
}


def add_to(results, item):
    if isinstance(results, defaultdict):
        results["scores"].append(item)
    elif isinstance(results, dict):
        results[object()] = item
    else:
        results.append(item)


def python_calls_of_a_step(devices, results, between_steps, refers):
    """Of the third step with a new hook, on the calling thread."""
    net, events, replaced = model_with(lambda self, x: self.layer(x), features={}), [], []
    dp_patch.declare(net, features="local")
    model, layer, x = nn.DataParallel(net, devices), net.layer if refers else None, rows()
    for _ in range(3):
        replaced.append((net.features, *net.buffers()))  # so that their successors have other ids
        between_steps(net)
        events.clear()
        with net.layer.register_forward_hook(lambda *_: add_to(results, (layer is None, []))):
            before = sys.getprofile()
            sys.setprofile(lambda frame, event, _: events.append(event))
            try:
                model(x)
            finally:
                sys.setprofile(before)
    return events.count("call")


@each("container", CONTAINERS)
@each("between_steps", BETWEEN_STEPS)
@pytest.mark.parametrize("refers", [False, True], ids=["results alone", "results and a layer"])
@pytest.mark.slow
def test_new_hook_does_not_walk_through_earlier_results(patched, container, between_steps, refers):
    few, many = (
        python_calls_of_a_step(patched, container((step, []) for step in range(size)), between_steps, refers)
        for size in (600, 3000)
    )
    assert many < few + 600


def test_results_beyond_the_limit_warn_once(patched):
    with recorded_warnings() as messages:
        python_calls_of_a_step(patched, [()] * (MAX_ITEMS + 1), BETWEEN_STEPS["nothing"], refers=False)
    assert len(messages) == 1 and "limit" in messages[0]


def calling_the_layers_in(items):
    def hook(module, args, out):
        entries = [*items, *items.values()] if isinstance(items, dict) else items
        return out + sum(entry(args[0]) for entry in entries if isinstance(entry, nn.Module) and entry.training)

    return hook


LATER_EDITS = {
    "appended": (lambda: [0.5] * 1000, list.append),
    "put in the middle": (lambda: [None] * 500, lambda items, layer: items.__setitem__(250, layer)),
    "inserted": (lambda: list(range(1000)), lambda items, layer: items.insert(500, layer)),
    "a new value": (lambda: dict.fromkeys(range(1000)), lambda items, layer: items.update(head=layer)),
    "a new key": (lambda: dict.fromkeys(range(1000)), dict.setdefault),
}


@each("case", LATER_EDITS)
def test_layer_that_is_put_among_the_results_is_followed(devices, case):
    def script(wrap):
        net, items = model_with(lambda self, x: self.layer(x), head=nn.Linear(FEATURES, WIDTH)), case[0]()
        model = wrap(net)
        with net.layer.register_forward_hook(calling_the_layers_in(items)):
            first = model(rows())
        case[1](items, net.head)
        with net.layer.register_forward_hook(calling_the_layers_in(items)):
            return first, model(rows())

    assert_like_one_device(script, devices)


def test_tensor_among_the_results_is_followed_once_it_has_become_a_buffer(devices):
    def script(wrap):
        net, items = model_with(lambda self, x: self.layer(x)), [torch.randn(WIDTH).cuda() for _ in range(600)]
        net.register_buffer("offset", torch.zeros(WIDTH).cuda())
        model = wrap(net)
        with net.layer.register_forward_hook(lambda module, args, out: out + len(items)):
            first = model(rows())
        net.offset = items[300]
        with net.layer.register_forward_hook(lambda module, args, out: out + items[300]):
            return first, model(rows())

    assert_like_one_device(script, devices)
