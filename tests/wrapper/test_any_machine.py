"""The wrapper runs on the machine that it finds, and on the device where its model lies."""

import copy
import dataclasses
import io
import pickle
import warnings
from collections import OrderedDict

import pytest
import torch
from exact_kit import Work
from helpers import FEATURES, WIDTH, assert_equal, gradients, model_with, recorded_warnings, rows
from torch import nn

import dp_patch

pytestmark = pytest.mark.distinct_devices
ABSENT = 99


@pytest.fixture(params=["auto", "replicas", "exact"])
def enabled(request, devices):
    with dp_patch.enabled(mode=request.param):
        yield devices


def plain(device="cuda:0"):
    """Of a new class, which has had no warning yet."""
    return model_with(lambda self, x: self.layer(x).tanh()).to(device)


def assert_trains_like_the_model(model, x, *, warns, returns_on=None):
    """Two steps give the model's outputs and gradients, and one warning for each of these phrases."""
    twin = copy.deepcopy(model.module)
    home, ids = twin.layer.weight.device, list(model.device_ids)
    with recorded_warnings() as messages:
        for _ in range(2):
            got, expected = model(x), twin(x.to(home))
            assert_equal(got, expected.to(returns_on or home))
            got.sum().backward()
            expected.sum().backward()
    assert_equal(gradients(model.module), gradients(twin))
    assert len(messages) == len(warns) and all(map(str.__contains__, messages, warns)), messages
    assert model.device_ids == ids


def devices_used_by(model):
    """The indices of those that compute rows of its `layer`."""
    seen = set()
    note = dp_patch.rowwise(lambda part: seen.add(part.device.index) or part.clone())
    with model.layer.register_forward_hook(lambda layer, args, output: note(output)):
        model(rows())
    return seen


@pytest.mark.parametrize(
    ("ids", "used"),
    [([0, 1, ABSENT], {0, 1}), ([ABSENT, 0, 1], {0, 1}), ([0, ABSENT, 1], {0, 1}), ([0, ABSENT], {0})],
    ids=str,
)
def test_ids_that_the_machine_lacks_are_left_out(enabled, ids, used):
    with dp_patch.disabled(), pytest.raises((AssertionError, RuntimeError), match="device"):
        nn.DataParallel(plain(), ids)
    model = nn.DataParallel(plain(), ids)
    assert model.device_ids == ids
    assert_trains_like_the_model(model, rows(), warns=[f"leaves out [{ABSENT}]"])
    assert devices_used_by(model) == used


@pytest.mark.parametrize("home", ["cuda:1", "cpu"])
@pytest.mark.parametrize("ids", [[ABSENT], [ABSENT, ABSENT + 1]], ids=str)
def test_without_any_listed_device_the_model_runs_where_it_is(enabled, ids, home):
    assert_trains_like_the_model(nn.DataParallel(plain(home), ids), rows(), warns=["leaves out", f"on {home} alone"])


@pytest.mark.parametrize("ids", [[ABSENT], [ABSENT, 1], [ABSENT, 1, 0]], ids=str)
def test_a_model_without_weights_goes_by_the_devices_that_exist(enabled, ids):
    with recorded_warnings():
        assert_equal(nn.DataParallel(nn.ReLU(), ids)(x := rows()), x.relu().to(1 if 1 in ids else 0))


def test_a_wrapper_from_a_larger_machine_is_loaded_and_called(enabled):
    model = nn.DataParallel(nn.Sequential(OrderedDict(layer=nn.Linear(FEATURES, WIDTH))).cuda(), enabled)
    model.device_ids, model.output_device = [*enabled, ABSENT], ABSENT
    model, x = pickle.loads(pickle.dumps(model)), rows()
    with recorded_warnings():
        assert_equal(model(x), model.module(x))
    assert devices_used_by(model) == {0, 1}


def test_a_wrapper_is_loaded_on_a_machine_without_gpus(by_default, monkeypatch):
    file, x = io.BytesIO(), torch.randn(4, FEATURES)
    torch.save(nn.DataParallel(nn.Linear(FEATURES, WIDTH).cuda(), by_default, output_device=1), file)
    file.seek(0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    model = torch.load(file, map_location="cpu", weights_only=False)
    with recorded_warnings():
        assert_equal(model(x), model.module(x))


@pytest.mark.devices(3)
@pytest.mark.parametrize("ids", [[0], [0, 1]], ids=str)
@pytest.mark.parametrize("home", ["cpu", "cuda:2"])
def test_a_model_off_the_listed_devices_runs_where_it_is(enabled, ids, home):
    model = nn.DataParallel(plain(), ids).to(home)
    with dp_patch.disabled(), pytest.raises(RuntimeError, match="must have its parameters"):
        model(rows())
    assert_trains_like_the_model(model, rows(), warns=[f"runs on {home} alone"])


@pytest.mark.devices(3)
def test_a_model_on_a_later_device_makes_that_the_first(enabled):
    model = nn.DataParallel(plain("cuda:2"), enabled)
    assert_trains_like_the_model(model, rows(), warns=["takes cuda:2 for its first device"])
    assert devices_used_by(model) == {0, 1, 2}


def test_a_model_moves_between_calls_and_keeps_its_state(enabled):
    def forward(self, x):
        self.calls += 1
        self.features = self.layer(x)
        return self.features

    model, x = nn.DataParallel(model_with(forward, calls=0), enabled), rows()
    with recorded_warnings():
        for home in ("cuda:0", "cuda:1", "cpu", "cuda:1", "cuda:0"):
            assert_equal([model.to(home)(x), model.features], [model.layer(x.to(home))] * 2)
    assert model.calls == 5


@pytest.mark.devices(3)
@pytest.mark.parametrize("home", ["cpu", "cuda:1"])
@pytest.mark.parametrize(("output_device", "returns_on"), [(0, None), (2, "cuda:2"), (-1, "cpu"), (ABSENT, None)])
def test_only_an_output_device_of_the_users_choice_counts(enabled, home, output_device, returns_on):
    model = nn.DataParallel(plain(home), [0, 1], output_device)
    warns = ["lacks output_device"] * (output_device == ABSENT) + ["since the model lies there"]
    assert_trains_like_the_model(model, rows(), warns=warns, returns_on=returns_on)


def test_with_one_id_the_output_device_is_ignored_as_in_stock(enabled):
    assert_trains_like_the_model(nn.DataParallel(plain(), [0], ABSENT), rows(), warns=[])


def test_all_arguments_are_moved_to_a_lone_model_and_its_edits_come_back(enabled):
    @dataclasses.dataclass
    class Extra:
        scale: torch.Tensor

    def forward(self, batch, *, extra):
        batch["seen"] = True
        return self.layer(batch["x"][0]) * extra.scale

    model, x, scale = nn.DataParallel(model_with(forward).cpu(), enabled), rows(), rows(1, WIDTH).to(1)
    with recorded_warnings():
        assert_equal(model(batch := {"x": [x]}, extra=Extra(scale)), model.layer(x.cpu()) * scale.cpu())
    assert batch["seen"] and batch["x"][0] is x


@pytest.mark.parametrize("ids", [[0], [0, 1], [0, ABSENT], [ABSENT]], ids=str)
@pytest.mark.parametrize("homes", [("cpu", "cuda:0"), ("cuda:0", "cpu"), ("cuda:1", "cuda:0"), ("cuda:0", "cuda:1")])
def test_a_model_on_several_devices_is_refused_as_in_stock(enabled, ids, homes):
    model = nn.DataParallel(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), ids)
    for layer, home in zip(model.module, homes, strict=True):
        layer.to(home)
    with recorded_warnings(), pytest.raises(RuntimeError, match=f"parameters and buffers on device cuda:{ids[0]} "):
        model(rows())


def test_the_functional_form_refuses_as_in_stock(enabled):
    with pytest.raises(RuntimeError, match="must have its parameters"):
        nn.parallel.data_parallel(plain("cpu"), rows(), enabled)


def test_a_warning_that_is_an_error_refuses_every_call(by_default):
    model = nn.DataParallel(plain("cpu"), by_default)
    for _ in range(2):
        with pytest.raises(dp_patch.DataParallelWarning, match="alone"):
            model(rows())


@pytest.mark.parametrize(("home", "ids"), [("cuda:0", [ABSENT, 0, 1]), ("cuda:1", [0, 1])], ids=str)
def test_another_method_uses_the_same_devices(by_default, home, ids):
    net, x = plain(home), rows().to(home)
    type(net).score = lambda self, x: self.layer(x).softmax(0)
    score = nn.DataParallel(net, ids).score
    model = nn.DataParallel(net, ids)
    with recorded_warnings() as messages:
        for method in (model.score, score):
            with Work() as work:
                got = method(x)
            work.assert_shared_by(by_default)
            assert_equal(got, net.score(x))
    assert len(messages) == 1


def test_gradients_are_held_and_delivered_on_the_devices_found(enabled):
    model, x = nn.DataParallel(plain("cuda:1"), [0, ABSENT, 1]), rows()
    twin = copy.deepcopy(model.module)
    with recorded_warnings():
        with model.no_sync():
            model(x).sum().backward()
        model(x).sum().backward()
    (2 * twin(x.to(1))).sum().backward()
    assert_equal(gradients(model.module), gradients(twin))


@pytest.mark.parametrize(("home", "ids"), [("cuda:0", [0, 1, ABSENT]), ("cuda:1", [0, 1])], ids=str)
def test_verify_compares_the_call_as_it_would_run(enabled, home, ids):
    assert dp_patch.verify(nn.DataParallel(plain(home), ids), rows())


class Doubling(nn.DataParallel):
    def scatter(self, inputs, kwargs, device_ids):
        self.seen = list(device_ids), list(self.device_ids)
        return super().scatter((2 * inputs[0],), kwargs, device_ids)


@pytest.mark.parametrize(("ids", "used"), [([0, ABSENT, 1], [1, 0]), ([0, ABSENT], [1])], ids=str)
def test_a_subclass_s_steps_see_the_devices_of_the_call(by_default, ids, used):
    model, x = Doubling(plain("cuda:1"), ids), rows()
    with recorded_warnings():
        assert_equal(model(x), model.module(2 * x.to(1)))
    assert model.seen == (used, used) and model.device_ids == ids


def test_a_subclass_s_forward_does_without_the_last_ids(by_default):
    class Own(nn.DataParallel):
        def forward(self, *inputs):
            inputs, kwargs = self.scatter(inputs, {}, self.device_ids)
            replicas = self.replicate(self.module, self.device_ids[: len(inputs)])
            return self.gather(self.parallel_apply(replicas, inputs, kwargs), self.output_device)

    assert_trains_like_the_model(Own(plain(), [*by_default, ABSENT]), rows(), warns=["leaves out"])


@pytest.mark.parametrize("ids", [[0], [0, 1]], ids=str)
@pytest.mark.parametrize(("given", "named"), [(lambda x: x, "a function"), (nn.ReLU, "the class ReLU")])
def test_what_stands_in_place_of_a_module_is_named(enabled, ids, given, named):
    for call in (lambda x: nn.DataParallel(given, ids)(x), lambda x: nn.parallel.data_parallel(given, x, ids)):
        with pytest.raises(TypeError, match=rf"needs an nn\.Module, but was given {named}"):
            call(rows())


@pytest.mark.parametrize("ids", [[], [0], [0, 1]], ids=str)
def test_what_passes_for_a_module_gives_stocks_result(enabled, ids):
    class Proxy:
        def __init__(self, module):
            self.inner = module

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __call__(self, x):
            return self.inner(x)

    model, x = nn.DataParallel(Proxy(plain()), enabled), rows()
    model.device_ids = ids
    with dp_patch.disabled():
        expected = model(x)
    assert_equal(model(x), expected, exact=True)


def test_a_subclass_and_a_hand_written_loop_say_nothing_of_nccl(by_default, without_nccl):
    net, x = plain(), rows()

    def by_hand():
        outputs = nn.parallel.parallel_apply(nn.parallel.replicate(net, by_default), nn.parallel.scatter(x, by_default))
        return nn.parallel.gather(outputs, 0)

    for call in (lambda: Doubling(net, by_default)(x), lambda: nn.parallel.data_parallel(net, x, by_default), by_hand):
        with dp_patch.disabled(), pytest.warns(UserWarning, match="NCCL"):
            call().sum().backward()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*NCCL")
            call().sum().backward()
