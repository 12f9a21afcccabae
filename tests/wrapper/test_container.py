"""The wrapper is a container if its model is one, and otherwise is not taken for one."""

import collections.abc
import inspect

import pytest
import torch
from helpers import FEATURES, WIDTH, assert_equal, assert_like_one_device, rows
from torch import nn

import dp_patch

METHODS = ("__len__", "__getitem__", "__setitem__", "__delitem__")


def stack():
    return nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.Tanh(), nn.ReLU(), nn.Linear(WIDTH, 2)).cuda()


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("mode", ["auto", "replicas", "exact"])
def test_layers_are_read_sliced_replaced_deleted_and_looped_over(devices, mode, count):
    def script(wrap):
        model, x = wrap(stack()), rows()
        before = model(x)
        model[-1] = nn.Linear(WIDTH, 5).cuda()
        del model[2]
        kinds = [type(layer) for layer in (*model, *reversed(model), model[:-1])]
        return before, model(x), model[:-1](x), model[0].weight, len(model), kinds, model[1] in model

    assert_like_one_device(script, devices[:count], mode=mode)
    with pytest.raises(TypeError):
        script(nn.DataParallel)


def test_a_dict_of_modules_is_indexed_by_name_through_two_wrappers(by_default):
    model = nn.DataParallel(nn.DataParallel(heads := nn.ModuleDict({"a": nn.Tanh()}), by_default), by_default)
    model["b"] = nn.ReLU()
    assert model["b"] is heads["b"] and len(model) == 2 and list(model.keys()) == ["a", "b"]


def test_without_a_container_the_methods_are_denied_and_fail_as_in_stock(by_default):
    model = nn.DataParallel(nn.DataParallel(nn.Linear(2, 2).cuda(), by_default), by_default)
    assert not any(hasattr(model, name) or name in dir(model) for name in METHODS)
    assert all(hasattr(model, name) for name in dir(model)) and inspect.getmembers(nn.DataParallel)
    for use in (len, list, lambda model: model[0], lambda model: 0 in model):
        with pytest.raises(TypeError):
            use(model)
    with pytest.raises(TypeError, match="since its model has none"):
        model[0] = nn.Tanh()


@pytest.mark.parametrize("make", [nn.Sequential, stack, nn.Tanh])
def test_a_wrapper_is_true_and_no_iterable_and_keeps_its_type(by_default, make):
    model = nn.DataParallel(make(), by_default)
    assert model and not isinstance(model, collections.abc.Iterable) and type(model) is nn.DataParallel


def test_a_subclass_s_methods_win_and_so_do_its_other_bases(by_default):
    class Counted:
        def __len__(self):
            return 7

    class Own(nn.DataParallel, Counted):
        def __getitem__(self, index):
            return "own", super().__getitem__(index)

    model = Own(net := stack(), by_default)
    assert (len(model), model[1]) == (7, ("own", net[1]))


def test_compiled_code_indexes_a_wrapper(by_default):
    model, x = nn.DataParallel(stack(), by_default), rows()

    def first_layer(x):
        return model[0](x) * len(model) if model else x

    assert_equal(torch.compile(first_layer, backend="eager")(x), first_layer(x))


def test_after_disable_it_is_no_container(devices):
    model = nn.DataParallel(stack(), devices)
    assert not isinstance(model, collections.abc.Sized)
    with dp_patch.enabled():
        assert isinstance(model, collections.abc.Sized)
    assert not isinstance(model, collections.abc.Sized)
    with pytest.raises(TypeError, match="not iterable"):
        iter(model)
