"""What a forward has made stays each replica's own, whatever is done to the model between calls."""

import copy
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ROWS, WIDTH, assert_like_one_device, assert_like_stock, model_with, rows
from scripts import each, on_devices, put, warns_once
from torch import nn

import dp_patch


def lazily(make, use):
    def forward(self, x):
        if self.state is None:
            self.state = make(self, x)
        return self.layer(x) + use(self.state, x)

    return model_with(forward, state=None)


def test_a_stored_input_that_was_read_never_overwrites_the_caller_s_tensor(devices):
    def script(wrap):
        net = model_with(lambda self, x: self.layer(put(self, "last", x)), last=None)
        model, data = wrap(net), rows(2 * ROWS)
        model(data[:ROWS])
        if net.last is not None:
            net.last.data_ptr()
        data.data.add_(1)
        return model(data[ROWS:]), data

    assert_like_stock(script, devices)


@each("rules", {"undeclared": {}, "local": {"features": "local"}})
def test_items_of_a_long_container_go_on_growing(devices, rules):
    def forward(self, x):
        self.features = {} if self.features is None else self.features
        for layer in range(70):
            self.features.setdefault(layer, []).append(x + layer)
        return self.layer(x)

    def script(wrap):
        net = model_with(forward, features={} if rules else None)
        dp_patch.declare(net, **rules)
        model = wrap(net)
        for _ in range(3):
            model(rows())
        return net.features

    assert_like_one_device(script, devices)


def counted(array):
    array += 1
    return float(array[0])


COUNTERS = {
    "array": (lambda: np.zeros(1), counted, lambda array: array.fill(0)),
    "deque": (deque, lambda queue: queue.append(0) or len(queue), deque.clear),
    "set": (set, lambda seen: seen.add(len(seen)) or len(seen), set.clear),
    "nested object": (
        lambda: SimpleNamespace(inner=SimpleNamespace(count=0)),
        lambda outer: put(outer.inner, "count", outer.inner.count + 1),
        lambda outer: put(outer.inner, "count", 10),
    ),
}


@on_devices(3)
@each("counter", COUNTERS)
def test_a_counter_of_any_type_counts_each_call_once_after_an_edit_or_a_release(devices, counter):
    make, count, edit = counter

    def script(wrap):
        net = lazily(lambda self, x: make(), lambda state, x: count(state))
        model, outputs = wrap(net), []
        for between in (lambda: model(rows(1)), lambda: edit(net.state), lambda: dp_patch.release(net)):
            outputs.append(model(rows()))
            between()
        return outputs, model(rows())

    assert_like_one_device(script, devices)


@pytest.mark.parametrize("first_batch", [1, ROWS])
def test_a_shared_container_inside_a_stored_one_stays_shared_after_an_edit(devices, first_batch):
    def script(wrap):
        net = lazily(
            lambda self, x: {"settings": self.settings, "step": 0}, lambda state, x: state["settings"]["shift"]
        )
        net.settings = {"shift": 1}
        model = wrap(net)
        model(rows(first_batch))
        net.state["step"] = 1
        model(rows())
        net.settings["shift"] = 5
        return model(rows())

    assert_like_one_device(script, devices)


def test_a_list_under_two_names_stays_one(devices):
    def script(wrap):
        net = lazily(lambda self, x: put(self, "alias", []), lambda state, x: state.append(x) or 0)
        model = wrap(net)
        model(rows())
        net.alias.clear()
        model(rows())
        return net.state is net.alias, net.alias

    assert_like_one_device(script, devices)


def ones_like_output(x):
    return torch.ones(WIDTH, device=x.device)


TABLES = {
    "dict": (lambda self, x: {"shift": ones_like_output(x)}, lambda state, x: state["shift"]),
    "distribution": (lambda self, x: torch.distributions.Normal(ones_like_output(x), 1), lambda state, x: state.mean),
    "closure": (lambda self, x: lambda shift=ones_like_output(x): shift, lambda state, x: state()),  # noqa: B008
    "device name": (lambda self, x: str(x.device), lambda state, x: torch.ones(WIDTH, device=state)),
    "view of a weight": (lambda self, x: [self.layer.weight.detach().T], lambda state, x: x @ state[0]),
}


@on_devices(3)
@each("table", TABLES)
@each(
    "between",
    {
        "nothing": lambda model: model,
        "deepcopy": copy.deepcopy,
        "release": lambda model: dp_patch.release(model) or model,
    },
)
@pytest.mark.parametrize("first_batch", [1, ROWS])
def test_a_lazily_built_table_works_on_every_device(devices, table, between, first_batch):
    def script(wrap):
        model = wrap(lazily(*table))
        model(rows(first_batch))
        model = between(model)
        return model(rows()), model(rows())

    assert_like_one_device(script, devices)


def test_a_deep_copy_can_leave_out_what_cannot_be_copied(patched):
    net = lazily(lambda self, x: [(step for step in ())], lambda state, x: 0)
    nn.DataParallel(net, patched)(rows())
    with pytest.raises(TypeError, match="generator"):
        copy.deepcopy(net)
    type(net).__getstate__ = lambda self: {**vars(self), "state": None}
    assert copy.deepcopy(net).state is None


def test_a_write_through_data_in_a_short_batch_reaches_the_replicas_that_sat_out(devices):
    def script(wrap):
        model = wrap(lazily(lambda self, x: ones_like_output(x), lambda state, x: state.data.add_(1)))
        return [model(rows(size)) for size in (ROWS, 1, ROWS)]

    assert_like_one_device(script, devices)


def test_a_tensor_that_requires_a_gradient_and_is_made_in_the_forward_warns(patched):
    net = lazily(lambda self, x: ones_like_output(x).requires_grad_(), lambda state, x: state)
    with warns_once("`state`", "requires a gradient", 'mode="exact"'):
        nn.DataParallel(net, patched)(rows())


def test_a_tensor_that_requires_a_gradient_and_is_made_in_the_forward_gets_all_of_it_by_default(devices):
    def script(wrap):
        net = lazily(lambda self, x: ones_like_output(x).requires_grad_(), lambda state, x: state)
        model = wrap(net)
        for _ in range(3):
            model(rows()).sum().backward()
        return net.state.grad

    assert_like_one_device(script, devices, mode="auto")


@each(
    "make", {"object": lambda self, x: SimpleNamespace(t=ones_like_output(x)), "tuple": lambda self, x: (self.bank, x)}
)
def test_after_a_release_nothing_keeps_a_dropped_value_alive(simulation, make):
    net, x = lazily(make, lambda state, x: 0), rows()
    before, net.bank = torch.cuda.memory_allocated(), [rows()]
    with dp_patch.enabled(mode="replicas"):
        nn.DataParallel(net)(x)
        dp_patch.release(net)
        net.state = net.bank = None
        assert torch.cuda.memory_allocated() == before


def test_a_parametrized_module_s_copy_keeps_what_the_replicas_made(devices):
    def script(wrap):
        net = lazily(*TABLES["dict"])
        net.scale = nn.Parameter(torch.ones(1).cuda())
        nn.utils.parametrize.register_parametrization(net, "scale", nn.Identity())
        model = wrap(net)
        model(rows())
        return copy.deepcopy(model)(rows())

    assert_like_one_device(script, devices)
