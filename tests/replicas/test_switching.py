"""Switching dp_patch on and off in the middle of a program."""

import pickle
import subprocess
import sys
import threading

import pytest
import torch
from helpers import FEATURES, ROWS, WIDTH, assert_equal, assert_like_one_device, gradients, model_with, rows
from scripts import each, no_sync, put
from torch import nn
from torch.nn import parallel
from torch.nn.parallel import replicate

import dp_patch

pytestmark = pytest.mark.distinct_devices


def keeps_state(model=None):
    model = model or nn.DataParallel(
        model_with(lambda self, x: x + put(self, "calls", self.calls + 1), calls=0), [0, 1]
    )
    before = model.module.calls
    model(rows())
    return model.module.calls > before


def test_switch_is_idempotent_and_works_on_a_model_that_is_wrapped_already(devices):
    model = nn.DataParallel(model_with(lambda self, x: x + put(self, "calls", self.calls + 1), calls=0), devices)
    on, off = dp_patch.enable, dp_patch.disable
    for switch in (off, on, on, off, off, on, off):
        switch()
        assert dp_patch.is_enabled() is keeps_state(model) is (switch is on)


def test_switch_is_process_wide(devices):
    thread = threading.Thread(target=dp_patch.enable)
    thread.start()
    thread.join()
    assert keeps_state()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, GeneratorExit])
def test_scopes_nest_and_restore_the_earlier_state(devices, error):
    with pytest.raises(error), dp_patch.enabled():
        with pytest.raises(error), dp_patch.disabled():
            with dp_patch.enabled():
                assert keeps_state()
            assert not keeps_state()
            raise error
        assert keeps_state()
        raise error
    assert not keeps_state()


def test_scopes_decorate_recursive_functions(devices):
    @dp_patch.enabled()
    def descend(depth):
        """Its own words."""
        return [*(descend(depth - 1) if depth else ()), keeps_state(), dp_patch.disabled()(keeps_state)()]

    assert descend(1) == [True, False] * 2 and descend.__doc__ == "Its own words."
    assert not keeps_state()


def test_scope_restores_the_earlier_option(patched):
    def skips():
        model = nn.DataParallel(nn.Linear(FEATURES, WIDTH).cuda(), patched)
        for _ in range(2):
            model(rows())
        return dp_patch.explain(model).bytes_skipped > 0

    with dp_patch.enabled(broadcast="changed"):
        with dp_patch.enabled(broadcast="always"):
            assert not skips()
        with dp_patch.disabled():
            assert not skips()
        assert skips()
    assert not skips()


@pytest.mark.parametrize("switch", [dp_patch.enable, dp_patch.enabled])
@each(
    "case", {"name": ({"brodcast": "always"}, "brodcast.*broadcast"), "value": ({"broadcast": True}, "always.*changed")}
)
def test_unknown_option_raises_at_once_and_lists_the_valid_ones(devices, switch, case):
    with pytest.raises((TypeError, ValueError), match=case[1]):
        switch(**case[0])
    assert not dp_patch.is_enabled() and not keeps_state()


def torch_namespaces():
    modules = [module for module in vars(parallel).values() if type(module) is type(torch)]
    owners = (
        nn.Module,
        nn.DataParallel,
        nn.Parameter,
        nn.Linear,
        torch.utils.hooks.RemovableHandle,
        parallel,
        *modules,
    )
    spaces = [*map(vars, owners), nn.DataParallel.forward.__globals__, globals()]
    return [{name: value for name, value in space.items() if callable(value) or name == "kept"} for space in spaces]


def test_disable_restores_torch_and_stops_the_workers(devices):
    dp_patch.enabled(mode="replicas")(keeps_state)()
    before, threads = torch_namespaces(), set(threading.enumerate())
    with dp_patch.enabled(mode="replicas"):
        net = model_with(lambda self, x: put(self.layer, "kept", self.layer(x)))
        model = nn.DataParallel(net, devices)
        with model.no_sync():
            model(rows()).sum().backward()
        assert set(threading.enumerate()) > threads and replicate is not before[-1]["replicate"]
    assert torch_namespaces() == before and set(threading.enumerate()) == threads


def test_torch_that_lacks_something_is_named_and_left_untouched(devices, monkeypatch):
    before = nn.DataParallel.forward
    monkeypatch.delattr(nn.Module, "_replicate_for_data_parallel")
    with pytest.raises(RuntimeError, match="_replicate_for_data_parallel") as caught:
        dp_patch.enable()
    assert torch.__version__ in str(caught.value)
    assert not dp_patch.is_enabled() and nn.DataParallel.forward is before


def test_disable_settles_state_and_delivers_held_gradients(devices):
    def script(wrap):
        net = model_with(lambda self, x: put(self, "total", self.layer(x) + self.total), total=0)
        model = wrap(net)
        with no_sync(model):
            model(rows()).square().sum().backward()
        with dp_patch.disabled():
            settled = vars(net)["total"], gradients(net)
        return settled, model(rows())

    assert_like_one_device(script, devices)


def test_backward_after_disable_is_complete(devices):
    def script(wrap):
        net = model_with(lambda self, x: self.layer(x))
        model = wrap(net)
        with no_sync(model):
            loss = model(rows()).square().sum()
        dp_patch.disable()
        loss.backward()
        return gradients(net)

    assert_like_one_device(script, devices)


def test_no_sync_stays_after_disable_and_is_inert(devices):
    dp_patch.enabled()(keeps_state)()
    net = nn.Linear(FEATURES, WIDTH).cuda()
    model = nn.DataParallel(net, devices)
    with model.no_sync():
        model(rows()).sum().backward()
    assert_equal(net.bias.grad, torch.full_like(net.bias, ROWS))


def test_patched_forward_can_be_pickled(by_default):
    model, x = nn.DataParallel(nn.Linear(FEATURES, WIDTH).cuda(), by_default), rows()
    assert_equal(pickle.loads(pickle.dumps(model.forward))(x), model(x))


def test_with_one_device_the_source_itself_runs(by_default):
    ran = []
    net = model_with(lambda self, x: ran.append((self, threading.current_thread())) or x)
    nn.DataParallel(net, [0])(rows())
    assert ran == [(net, threading.current_thread())]


def test_torch_that_works_in_another_way_is_named_and_left_untouched():
    script = """
import torch, dp_patch
torch.Tensor.__mul__ = torch.Tensor.__add__  # which saves no tensor for backward
try:
    dp_patch.enable()
except RuntimeError as error:
    print(error, dp_patch.is_enabled())
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "saved a tensor" in output and output.endswith("False\n")
