"""`torch.func` inside a forward, over layers that store what they compute."""

import copy
import threading

import pytest
import torch
from helpers import FEATURES, ROWS, WIDTH, assert_equal, assert_like_stock, gradients, model_with, rows
from scripts import each
from torch import func, nn

import dp_patch

_one_at_a_time = threading.Lock()  # torch keeps the level of forward-mode derivatives in a global


def jvp(layer, x):
    with _one_at_a_time:
        return func.jvp(layer, (x,), (torch.ones_like(x),))[1]


def per_sample_gradients(layer, x):
    def loss(weights, row):
        return func.functional_call(layer, weights, (row,)).square().sum()

    weights = {"weight": layer.weight, "bias": layer.bias}
    return func.vmap(func.grad(loss), in_dims=(None, 0))(weights, x)["bias"]


UNBATCHED = {
    "grad": lambda layer, x: func.grad(lambda x: layer(x).square().sum())(x),
    "jvp": jvp,
    "functionalize": lambda layer, x: func.functionalize(layer)(x),
}
BATCHED = {
    "vmap": lambda layer, x: func.vmap(layer)(x),
    "vmap of jacrev": lambda layer, x: func.vmap(func.jacrev(layer))(x),
    "per-sample gradients": per_sample_gradients,
}
STORES = {
    "attribute": lambda layer, out: setattr(layer, "last", out),
    "buffer": lambda layer, out: setattr(layer, "kept", out.detach()),
    "new list": lambda layer, out: setattr(layer, "last", [out, {"twice": out * 2}]),
    "own list": lambda layer, out: vars(layer).setdefault("own", []).append(out),
    "shared list": lambda layer, out: layer.shared.append(out),
    "local list": lambda layer, out: layer.local.append(out),
    "attribute of a weight": lambda layer, out: setattr(layer.weight, "last", out),
}


def storing(transform, store):
    class Stores(nn.Linear):
        def forward(self, x):
            out = super().forward(x)
            self.calls += 1
            store(self, out)
            return out

    layer = Stores(FEATURES, WIDTH)
    layer.calls, layer.last, layer.shared, layer.local = 0, None, [], []
    layer.register_buffer("kept", torch.zeros(WIDTH))
    return model_with(lambda self, x: transform(self.layer, x), layer=layer)


@each("transform", BATCHED | UNBATCHED)
@each("store", STORES)
@pytest.mark.slow
def test_calls_give_what_stock_gives(devices, transform, store):
    def script(wrap):
        net = storing(transform, store)
        dp_patch.declare(net, local="local")
        model, outputs = wrap(net), []
        for size in (ROWS, ROWS, 1, ROWS):
            outputs.append(model(rows(size)))
            outputs[-1].sum().backward()
        return outputs, gradients(net)

    if store is STORES["buffer"] and transform in UNBATCHED.values():
        with pytest.warns(dp_patch.DataParallelWarning, match="shapes the state_dict"):
            assert_like_stock(script, devices)
    else:
        assert_like_stock(script, devices)


@each("transform", UNBATCHED)
@each("store", {name: STORES[name] for name in ("attribute", "new list", "own list")})
def test_tensors_that_have_a_value_outside_the_transform_reach_the_source(patched, transform, store):
    net = storing(transform, store)
    model, layer = nn.DataParallel(net, patched), net.layer
    for calls in (1, 2):
        model(x := rows())
        last = layer.last[0] if store is STORES["new list"] else vars(layer).get("own", [layer.last])[-1]
        assert_equal([last, layer.calls], [nn.Linear.forward(layer, x), calls])


@each("transform", BATCHED)
def test_batched_tensors_do_not_reach_the_source_but_other_writes_do(patched, transform):
    def store(layer, out):
        layer.last, layer.kept, layer.pair = out, out.detach(), (out, "label")

    net = storing(transform, store)
    nn.DataParallel(net, patched)(rows())
    layer = copy.deepcopy(net).layer
    assert (layer.calls, layer.last, layer.pair, layer.kept.tolist()) == (1, None, (None, "label"), [0] * WIDTH)
    assert "inside vmap" in str(dp_patch.explain(net))
