"""Attribute values that are cyclic, deep, huge or hostile neither crash nor stall a call."""

import collections
import weakref

import pytest
import torch
from helpers import assert_equal, model_with, recorded_warnings, rows
from torch import nn

import dp_patch


def refuse(self, *arguments):
    raise RuntimeError("this object must not be asked that")


class Touchy:
    __eq__ = __ne__ = __bool__ = __len__ = __iter__ = __getattr__ = __repr__ = __hash__ = refuse


class Opaque:
    def __getattribute__(self, name):
        if name == "__class__":  # torch's own `Module.__setattr__` asks for it
            return Opaque
        refuse(self)

    __call__ = refuse


class TouchyList(list):
    __eq__ = __ne__ = __bool__ = __getattr__ = __repr__ = refuse


class TouchyDict(dict):
    __eq__ = __ne__ = __bool__ = __getattr__ = __repr__ = refuse


class TouchyTuple(tuple):
    __eq__ = __ne__ = __bool__ = __getattr__ = __repr__ = refuse


class TouchyNumber(float):
    __eq__ = __ne__ = __bool__ = refuse


class TouchyKey:
    __eq__, __bool__, __hash__ = refuse, refuse, object.__hash__


class Config(dict):
    """Answers for a missing attribute with a KeyError."""

    __getattr__ = dict.__getitem__


class Sealed(dict):
    __setitem__ = __delitem__ = clear = update = refuse


def dead_proxy(filling):
    holder = Touchy()
    return [weakref.proxy(holder), filling]


def cyclic_list(filling):
    value = [filling]
    value.append(value)
    return value


def cyclic_dict(filling):
    value = {"filling": filling}
    value["again"] = (value, [value])
    return value


def cyclic_object(filling):
    value = Touchy()
    value.filling, value.again = filling, value
    return value


def nested(container, depth):
    def make(filling):
        for _ in range(depth):
            filling = container([filling])
        return filling

    return make


def doubling(container):
    """Small, but with 2**40 paths through it."""

    def make(filling):
        for _ in range(40):
            filling = container([filling, filling])
        return filling

    return make


def chain_of_objects(filling):
    for _ in range(2000):
        link, filling = filling, Touchy()
        filling.next = link
    return filling


ODD = {
    "touchy object": lambda filling: Touchy(),
    "opaque object": lambda filling: Opaque(),
    "touchy in containers": lambda filling: (Touchy(), [Opaque(), {"key": Touchy()}], filling),
    "touchy list": lambda filling: TouchyList([filling]),
    "touchy dict": lambda filling: TouchyDict(key=filling),
    "touchy tuple": lambda filling: TouchyTuple([filling]),
    "touchy number": lambda filling: TouchyNumber(1),
    "touchy key": lambda filling: {TouchyKey(): filling},
    "config": lambda filling: Config(key=filling),
    "sealed dict": lambda filling: Sealed(key=filling),
    "default dict": lambda filling: collections.defaultdict(list, key=filling),
    "generator": lambda filling: (filling for _ in range(1)),
    "dead proxy": dead_proxy,
    "cyclic list": cyclic_list,
    "cyclic dict": cyclic_dict,
    "cyclic object": cyclic_object,
    "deep lists": nested(list, 2000),
    "deep tuples": nested(tuple, 2000),
    "chain of objects": chain_of_objects,
    "doubling tuples": doubling(tuple),
}
each_value = pytest.mark.parametrize("name", ODD)
pytestmark = pytest.mark.filterwarnings("ignore::dp_patch.DataParallelWarning")


def exercise(net, devices):
    """Calls of every kind, one that fails, and all that looks at a model."""
    model, x = nn.DataParallel(net, devices), rows()
    with torch.inference_mode():
        model(x)
    model(x[:1])
    with pytest.raises(RuntimeError, match="shapes"):
        model(rows(20, 4))
    assert_equal(model(x), net.layer(x))
    assert type(net.odd) is type(dp_patch.per_device(net, "odd")[0])
    assert str(dp_patch.explain(model))
    dp_patch.release(model)
    assert net.calls == 3


@each_value
@pytest.mark.parametrize("filling", ["tensor", "layer"])
def test_an_odd_value_on_the_source(patched, name, filling):
    def forward(self, x):
        self.calls += 1
        return self.layer(x)

    net = model_with(forward, calls=0)
    net.odd = value = ODD[name]({"tensor": rows(2), "layer": net.layer}[filling])
    net.layer.weight.odd = value
    exercise(net, patched)
    assert net.odd is value and net.layer.weight.odd is value


@each_value
@pytest.mark.parametrize("when", ["on every call", "once"])
@pytest.mark.slow
def test_an_odd_value_made_by_the_forward(patched, name, when):
    def forward(self, x):
        self.calls += 1
        output = self.layer(x)
        if when == "on every call" or "odd" not in vars(self):
            self.odd = ODD[name](output)
        return output

    net = model_with(forward, calls=0)
    exercise(net, patched)
    assert type(net.odd) is type(ODD[name](None))


def test_a_module_whose_operators_raise(patched):
    class Layer(nn.Linear):
        __eq__, __bool__, __len__, __hash__ = refuse, refuse, refuse, object.__hash__

        def forward(self, x):
            self.features = super().forward(x)
            return self.features

    net, x = Layer(3, 9).cuda(), rows()
    for _ in range(2):
        assert_equal(nn.DataParallel(net, patched)(x), net.features)
    assert len(dp_patch.per_device(net, "features")) == 2
    dp_patch.release(net)


def bottom_of(value):
    while type(value) is list:
        value = value[-1]
    return value


def test_values_within_the_limits_are_translated_and_merged_in_silence(patched):
    def forward(self, x):
        output = bottom_of(self.layers)(x)
        self.stored = nested(list, 60)(output)
        return output

    net, x = model_with(forward), rows()
    net.layers = nested(list, 60)(net.layer)
    with recorded_warnings() as messages:
        nn.DataParallel(net, patched)(x)
        assert_equal(bottom_of(net.stored), net.layer(x))
    assert messages == []


@pytest.mark.parametrize("who", ["user", "forward"])
@pytest.mark.parametrize(
    "make", [nested(list, 100), lambda filling: [*([] for _ in range(100_001)), filling]], ids=["deep", "wide"]
)
def test_reaching_a_limit_warns_once_and_states_it(patched, who, make):
    def forward(self, x):
        if who == "forward":
            self.large = make(x)
        return x

    net = model_with(forward)
    if who == "user":
        net.large = make(net.layer)
    with recorded_warnings() as messages:
        for _ in range(2):
            nn.DataParallel(net, patched)(rows())
            assert bottom_of(net.large) is not None
    (message,) = messages
    assert "large" in message and "64 levels" in message and "100,000 objects" in message
