"""Short batches use fewer replicas, and no row is ever dropped."""

import collections
import dataclasses

import pytest
import torch
from helpers import (
    FEATURES,
    ROWS,
    assert_equal,
    assert_like_one_device,
    assert_like_stock,
    gradients,
    model_with,
    recorded_warnings,
    rows,
)
from scripts import OwnForward, each, on_devices, put, shard_sizes, warns_once
from torch import nn
from torch.nn import parallel

Sample = collections.namedtuple("Sample", "x gain")
callers = each(
    "caller",
    {
        "DataParallel": lambda net, devices: nn.DataParallel(net, devices),
        "subclass": OwnForward,
        "data_parallel": lambda net, ids: (
            lambda *args, **kwargs: parallel.data_parallel(net, args, ids, None, 0, kwargs)
        ),
    },
)
CALLS = {
    "keyword": lambda model, x: model(x, gain=2.0),
    "positional": lambda model, x: model(x, 2.0),
    "only keywords": lambda model, x: model(x=x, gain=2.0),
    "tensor by keyword": lambda model, x: model(2.0, gain=x),
    "containers": lambda model, x: model(x, 2.0, names=["a", "b"], options={}, nothing=None),
}


@on_devices(4)
@callers
@each("call", CALLS)
def test_short_batch_uses_fewer_replicas(patched, caller, call):
    def forward(self, x, gain, **ignored):
        sizes.append(len(x * gain))
        return self.layer(x * gain)

    net = model_with(forward)
    for size in (1, 5):
        sizes, x = [], rows(size)
        assert_equal(call(caller(net, patched), x), net.layer(x * 2))
        assert sorted(sizes) == sorted(shard_sizes(patched, size))


def test_stock_fails_a_short_batch_with_a_keyword(devices):
    with pytest.raises(TypeError, match="missing"):
        nn.DataParallel(model_with(lambda self, x, gain: x), devices)(rows(1), gain=2.0)


@on_devices(4)
@each(
    "call",
    {
        "second": lambda model, x, one: model(x, one),
        "first": lambda model, x, one: model(one, x),
        "keyword": lambda model, x, one: model(x, b=one),
        "batch by keyword": lambda model, x, one: model(one, b=x),
        "on the host": lambda model, x, one: model(x, one.cpu() if isinstance(model, nn.DataParallel) else one),
    },
)
def test_argument_of_length_1_goes_whole_to_every_device(devices, call):
    def script(wrap):
        net, one = model_with(lambda self, a, b: put(self, "kept", self.layer(a * b))), rows(1).requires_grad_()
        outputs = [call(wrap(net), rows(size), one) for size in (2, 1, ROWS)]
        torch.cat(outputs).square().sum().backward()
        return outputs, one.grad, net.kept, gradients(net)

    assert_like_one_device(script, devices)


def test_stock_drops_rows_beside_an_argument_of_length_1(devices):
    assert len(nn.DataParallel(model_with(lambda self, a, b: a * b), devices)(rows(), rows(1))) == ROWS // 2


@on_devices(3)
@each(
    "pack",
    {
        "named tuple": (Sample, lambda sample: sample.x * sample.gain),
        "list": (lambda x, one: [x, [one]], lambda sample: sample[0] * sample[1][0]),
        "dict": (lambda x, one: {"x": x, "more": {"one": one}}, lambda sample: sample["x"] * sample["more"]["one"]),
    },
)
@pytest.mark.parametrize("dim", [0, 1, -2])
def test_argument_of_length_1_is_found_in_containers_and_along_any_dim(devices, pack, dim):
    def script(wrap):
        model = wrap(model_with(lambda self, sample: pack[1](sample)), dim=dim)
        shapes = [(ROWS, 5, FEATURES), (1, 5, FEATURES)] if dim == 0 else [(5, ROWS, FEATURES), (5, 1, FEATURES)]
        return model(pack[0](*(rows(*shape) for shape in shapes)))

    assert_like_one_device(script, devices)


@on_devices(4)
@callers
@pytest.mark.parametrize("sizes", [(ROWS, 2), (2, ROWS), (8, 9)])
def test_arguments_with_different_numbers_of_shards_raise_and_are_named(patched, caller, sizes):
    net = model_with(lambda self, images, targets: put(self, "ran", images))
    with pytest.raises(ValueError, match=rf"(images|args\[0\]).* {sizes[0]} rows.*targets.*boxes.* {sizes[1]} rows"):
        caller(net, patched)(rows(sizes[0]), targets={"boxes": rows(sizes[1])})
    assert not hasattr(net, "ran")


@on_devices(3)
@each(
    "arguments",
    {
        "other length, as many shards": lambda: (rows(), rows(12)),
        "one row for each device": lambda: (rows(), rows(3)),
        "no tensors": lambda: (1, "a"),
        "none": lambda: (),
        "empty containers": lambda: (rows(), [], {}, ()),
        "empty batch": lambda: (rows(0),),
        "empty beside a batch": lambda: (rows(), rows(0)),
        "object that holds a tensor": lambda: (rows(), collections.UserDict(x=rows(2))),
    },
)
def test_what_stock_scatters_is_scattered_the_same(devices, arguments):
    def forward(self, *given):
        return self.layer.bias.new_tensor([[len(given), *(len(item) for item in given if torch.is_tensor(item))]])

    def script(wrap):
        try:
            with recorded_warnings():
                return wrap(model_with(forward))(*arguments())
        except RuntimeError as error:
            return str(error)

    assert_like_stock(script, devices)


@on_devices(3)
@callers
def test_scalar_tensor_goes_to_every_device(patched, caller):
    net, x, gain = model_with(lambda self, x, gain, more: x * gain + more[0]), rows(), rows().sum().requires_grad_()
    out = caller(net, patched)(x, gain, more=[torch.tensor(2.0)])
    assert_equal([out, *torch.autograd.grad(out.sum(), gain)], [x * gain + 2, x.sum()])


def test_an_argument_without_the_axis_is_named(patched):
    with pytest.raises(IndexError) as caught:
        nn.DataParallel(model_with(lambda self, x, lengths: x), patched, dim=1)(rows(), lengths=rows()[:, 0])
    assert "`lengths`" in caught.value.__notes__[0] and 'mode="exact"' in caught.value.__notes__[0]


@on_devices(4)
@pytest.mark.parametrize("size", [1, 2, 5, ROWS])
@each("repeat", {"expanded": lambda table: table.expand(4, -1, -1), "repeated": lambda table: table.repeat(4, 1, 1)})
def test_a_table_that_is_repeated_for_each_device_loses_its_spare_copies(devices, repeat, size):
    def script(wrap):
        return wrap(model_with(lambda self, table, x: x @ table[0]))(repeat(rows(FEATURES)), rows(size))

    assert_like_stock(script, devices)


@dataclasses.dataclass(frozen=True)
class Result:
    rows: torch.Tensor
    extras: dict


@dataclasses.dataclass
class DictResult(collections.OrderedDict):
    rows: torch.Tensor
    absent: None = None

    def __post_init__(self):
        self["rows"] = self.rows


@on_devices(3)
@each(
    "case",
    {
        "dataclass": (lambda y: Result(y, {"twice": 2 * y}), vars),
        "dataclass that is a dict": (DictResult, lambda result: [result.rows, result["rows"], result.absent]),
        "numbers and strings": (lambda y: (y, 0, 0.5, "name", y.dtype), list),
        "on the host": (lambda y: [y.cpu()], list),
        "default dict": (lambda y: collections.defaultdict(list, rows=y), dict),
    },
)
def test_outputs_that_stock_refuses_or_mangles_are_joined(devices, case):
    def script(wrap):
        return case[1](wrap(model_with(lambda self, x: case[0](self.layer(x))))(rows()))

    assert_like_one_device(script, devices)


@on_devices(3)
@each(
    "odd",
    {
        "numbers that differ": len,
        "strings that differ": lambda y: str(len(y)),
        "an object": lambda y: torch.distributions.Normal(y, 1.0),
        "a packed sequence": lambda y: nn.utils.rnn.pack_sequence([y]),
    },
)
def test_an_output_that_cannot_be_joined_is_named(patched, odd):
    with pytest.raises((TypeError, AssertionError)) as caught:
        nn.DataParallel(model_with(lambda self, x: {"odd": odd(x)}), patched)(rows())
    assert "['odd']" in caught.value.__notes__[0] and 'mode="exact"' in caught.value.__notes__[0]


def test_a_call_in_which_nothing_is_split_warns(patched):
    model = nn.DataParallel(model_with(lambda self, names: self.layer.weight[: len(names)]), patched)
    with warns_once("same arguments", 'mode="exact"'):
        assert len(model(["a", "b", "c"])) == len(model(["d", "e", "f"])) == 6


@pytest.mark.distinct_devices
def test_devices_that_draw_the_same_numbers_warn(patched):
    model = nn.DataParallel(model_with(lambda self, x: torch.rand_like(x)), patched)
    torch.cuda.default_generators[1].manual_seed(1)
    assert not torch.equal(*(own.cuda(0) for own in model(rows()).chunk(2)))
    torch.manual_seed(0)
    with warns_once("same random numbers", 'mode="exact"'):
        assert torch.equal(*model(rows()).chunk(2))


@on_devices(3)
def test_outputs_have_the_structure_that_stock_gives_them(devices):
    def forward(self, x):
        return {"pair": Sample(self.layer(x), None), "loss": x.sum(), "list": [x]}

    with pytest.warns(UserWarning, match="scalars"):
        assert_like_stock(lambda wrap: [wrap(model_with(forward))(rows(size)) for size in (ROWS, 2, 1)], devices)


@on_devices(3)
def test_scatter_called_by_hand_drops_no_row(patched):
    x, one = rows(), rows(1)
    shards = parallel.scatter((x, one), patched)
    assert_equal(parallel.gather([a * b for a, b in shards], 0), x * one)
