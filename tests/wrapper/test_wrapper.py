"""The wrapper stands where the model stood."""

import copy
import gc
import inspect
import pickle
import types
import weakref

import pytest
import torch
from exact_kit import Work
from helpers import FEATURES, WIDTH, assert_equal, assert_like_one_device, assert_like_stock, rows
from torch import nn

import dp_patch


@pytest.fixture
def patched(by_default):
    return by_default


class Net(nn.Module):
    tau = 1.0

    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(FEATURES, WIDTH), nn.BatchNorm1d(WIDTH)
        self.config, self.dim, self.device_ids = {"width": WIDTH}, "the model's", "the model's"
        self.cuda().eval()

    @property
    def device(self):
        return self.fc.weight.device

    def forward(self, x):
        return self.norm(self.fc(x)) / self.tau

    def score(self, x, power=2):
        """Looks across the batch."""
        return self.fc(x).softmax(0) ** power

    def on_the_host(self, x):
        return x.numpy().sum().item()


def test_the_models_names_are_read_set_and_deleted(devices):
    def script(wrap):
        model = wrap(net := Net())
        model.tau, model.fc, model.note = 0.5, nn.Linear(FEATURES, WIDTH).cuda(), "anything"
        results = [model.config, model.fc.weight, model.device, model(rows()), model.note, list(net.state_dict())]
        del model.tau
        return results, model(rows())

    assert_like_one_device(script, devices, mode="auto")
    with pytest.raises(AttributeError, match="config"):
        script(nn.DataParallel)


@pytest.mark.parametrize("count", [1, 2])
def test_the_wrappers_own_names_win(patched, count):
    model = nn.DataParallel(net := Net(), patched[:count])
    model.dim, model.note, model.device = 1, "the wrapper's", "read-only on the model"
    model.score = net.score
    assert (model.dim, model.device_ids, model.device) == (1, patched[:count], "read-only on the model")
    assert (net.dim, net.device_ids) == ("the model's",) * 2
    assert vars(net).keys().isdisjoint(["note", "score"])
    with pytest.raises(AttributeError, match="'DataParallel' object has no attribute 'absent'"):
        _ = model.absent


def test_without_any_device_the_names_are_there_too(monkeypatch):
    monkeypatch.setattr(inspect.getmodule(nn.DataParallel), "_get_available_device_type", lambda: None)
    with dp_patch.enabled():
        model = nn.DataParallel(layer := nn.Linear(2, 2))
        assert model.weight is layer.weight and model.reset_parameters() is None


def test_a_subclass_keeps_its_own_names(patched):
    class Own(nn.DataParallel):
        def __init__(self, module, device_ids):
            super().__init__(module, device_ids)
            self.fc = nn.Identity()
            for name, value in {"tau": "own"}.items():
                setattr(self, name, value)

        @property
        def config(self):
            return self.absent

        def score(self):
            return "own"

    model = Own(net := Net(), patched)
    assert (model.tau, model.score(), type(model.fc)) == ("own", "own", nn.Identity)
    assert (net.tau, type(net.fc)) == (1, nn.Linear) and not hasattr(model, "config")


def test_a_function_is_not_taken_for_a_method_by_its_name(patched):
    def train(model):
        model.tau = 0.1

    class Own(nn.DataParallel):
        def __init__(this, net):
            super().__init__(net)
            this.config = "own"
            this.__prepare()

        def __prepare(this):
            this.fc = nn.Identity()

    train(Own(net := Net()))
    assert (net.tau, net.config, type(net.fc)) == (0.1, {"width": WIDTH}, nn.Linear)


def test_a_subclass_s_names_are_those_that_its_methods_assign_to_it(patched):
    class Own(nn.DataParallel):
        def forward(self, x):
            self.config = "own"
            return super().forward(x)

        def cool(self, other):
            self.module.tau = other.tau = self.tau / 2

    model = Own(net := Net(), patched)
    model(rows())
    model.tau = 0.25
    assert (model.config, net.config, net.tau) == ("own", {"width": WIDTH}, 0.25)


@pytest.mark.distinct_devices
def test_another_method_is_an_exact_call(patched):
    model, x = nn.DataParallel(net := Net(), patched), rows()
    with Work() as work:
        got = model.score(x, power=3)
    work.assert_shared_by(patched)
    assert_equal(got, net.score(x, power=3))
    assert inspect.signature(model.score) == inspect.signature(net.score)
    assert model.score.__doc__ == "Looks across the batch."


def test_a_method_that_computes_nothing_sends_nothing_and_gets_its_arguments_as_they_are(simulation):
    model = nn.DataParallel(Net())
    with dp_patch.enabled():
        before = simulation.bytes_moved
        assert model.on_the_host(torch.ones(4)) == 4
        assert simulation.bytes_moved == before


def test_methods_stay_on_one_device_on_request_and_off_the_gpu(devices):
    model = nn.DataParallel(net := Net(), devices)
    with dp_patch.enabled(mode="replicas"):
        assert type(model.score(rows())) is torch.Tensor
    with dp_patch.enabled():
        assert model.cpu().score(torch.ones(4, FEATURES)).is_cpu
    assert dp_patch.explain(net).calls == 0


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("saved_wrapped", [True, False])
def test_a_checkpoint_loads_in_both_directions(devices, saved_wrapped, strict):
    def script(wrap):
        nets = [Net(), Net()]
        for net in nets:
            net.fc = nn.utils.spectral_norm(net.fc).eval()  # which reads its version from the checkpoint
        source, target = (wrap(nets[0]), nets[1]) if saved_wrapped else (nets[0], wrap(nets[1]))
        state = source.state_dict()
        keys = list(state)
        result = target.load_state_dict(state, strict=strict)
        assert list(state) == keys
        return result.missing_keys, result.unexpected_keys, dict(nets[1].state_dict())

    assert_like_one_device(script, devices, mode="auto")
    assert all(key.startswith("module.") for key in nn.DataParallel(Net(), devices).state_dict())


def test_keys_are_left_alone_if_one_matches_or_none_would(patched):
    net = Net()
    partly = {"fc.bias": net.fc.bias, "module.fc.weight": net.fc.weight}
    assert net.load_state_dict(partly, strict=False).unexpected_keys == ["module.fc.weight"]
    assert net.load_state_dict({"module.other": net.fc.bias}, strict=False).unexpected_keys == ["module.other"]


def test_a_wrapper_is_copied_pickled_printed_and_listed(devices):
    model, x = nn.DataParallel(Net(), devices), rows()
    stock = repr(model), set(dir(model)), model(x)
    with dp_patch.enabled():
        for twin in (copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert type(twin) is nn.DataParallel and twin.config == model.config
            assert_equal(twin(x), stock[2])
        assert b"dp_patch" not in pickle.dumps(model)
        assert repr(model) == stock[0] and stock[1] | {"config", "score"} <= set(dir(model))


def test_a_wrapper_is_compiled(patched):
    model, x = nn.DataParallel(Net(), patched), rows()
    compiled = torch.compile(model, backend="eager")
    assert_equal([compiled(x), compiled.score(x)], [model(x), model.module.score(x)])


def test_disable_takes_it_all_back(devices):
    before = dict(vars(nn.DataParallel)), nn.Module.load_state_dict
    with dp_patch.enabled():
        score = (model := nn.DataParallel(Net(), devices)).score
    assert not hasattr(model, "config") and type(score(rows())) is torch.Tensor
    assert ({**vars(nn.DataParallel), "no_sync": None}, nn.Module.load_state_dict) == (
        {**before[0], "no_sync": None},
        before[1],
    )


def test_apply_and_registering_treat_wrapper_and_model_as_two_modules(devices):
    def script(wrap):
        model, calls = wrap(nn.Linear(3, 2).cuda()), []
        model.apply(lambda module: module.register_buffer("operations", torch.zeros(1).cuda()))
        model.apply(lambda module: setattr(module, "handle", module.register_forward_hook(lambda *_: calls.append(1))))
        model.apply(lambda module: module.handle.remove())
        model.apply(lambda module: delattr(module, "handle"))
        model.add_module("bias", nn.Identity())
        model(rows())
        return calls, list(model.state_dict()), type(model.bias)

    assert_like_stock(script, devices)


class Encoder(nn.Linear):
    def encode(self, x):
        return self(x)


def test_a_method_is_equal_to_itself_and_its_deep_copy_uses_the_copied_weights(patched):
    model, x = nn.DataParallel(Encoder(3, 2).cuda(), patched), rows()
    assert model.encode == model.encode == weakref.WeakMethod(model.encode)()
    twin, encode = copy.deepcopy((model, model.encode))
    nn.init.zeros_(twin.weight)
    assert_equal(encode(x), twin.bias.expand(len(x), 2))
    assert len(dp_patch.explain(twin).shares) == len(patched)


def test_a_function_that_apply_runs_on_the_layers_reaches_the_model_through_the_wrapper(patched):
    model = nn.DataParallel(Net(), patched)
    model.apply(lambda module: isinstance(module, nn.Linear) and setattr(model, "tau", model.tau * 2))
    assert model.module.tau == 2


def test_a_model_whose_method_closes_over_its_wrapper_can_be_freed(patched):
    def make():
        model = nn.DataParallel(Net(), patched)
        model.module.predict = types.MethodType(lambda self, x: model(x), model.module)
        assert model.predict == model.predict
        return weakref.ref(model)

    reference = make()
    gc.collect()
    assert reference() is None


class Penalized(Net):
    def penalty(self):
        return self.fc.weight.square().sum()


WALKS = {
    "modules": lambda model: model.modules(),
    "named_modules": lambda model: (module for _, module in model.named_modules(remove_duplicate=False)),
    "a list made first": lambda model: reversed(list(model.modules())),
    "a parent's modules": lambda model: nn.Sequential(model).modules(),
}


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("walk", WALKS.values(), ids=WALKS)
def test_a_loop_over_the_modules_meets_the_models_names_once(devices, walk, count):
    def script(wrap):
        model = wrap(net := Penalized())
        for module in walk(model):
            assert model.config["width"] == WIDTH
            if hasattr(module, "tau"):
                module.tau *= 2
        return net.tau, sum(module.penalty() for module in walk(model) if hasattr(module, "penalty"))

    assert_like_one_device(script, devices[:count], mode="auto")


def test_what_a_loop_meets_first_serves_as_the_wrapper(devices):
    model, seen = nn.DataParallel(Net(), devices), []
    made_before = {model: "found"}
    with dp_patch.enabled():
        names = {module: name for name, module in model.named_modules()}
        first = next(iter(names))
        first.register_forward_hook(lambda module, *_: seen.append(names[module]))
        first.note = "kept"
        model(rows())
        assert type(first) is nn.DataParallel and first == model != copy.copy(model)
        assert (seen, model.note, made_before[first], made_before[model]) == ([""], "kept", "found", "found")
        assert copy.deepcopy(first).config == model.config and model.apply(id) is model


def test_a_model_that_keeps_a_list_of_its_wrappers_modules_can_be_freed(patched):
    model = nn.DataParallel(Net(), patched)
    model.module.members = list(model.modules())
    reference = weakref.ref(model.module)
    del model
    gc.collect()
    assert reference() is None
