"""A machine whose NCCL cannot start works all the same. One whose copies or devices fail gives an error."""

import functools

import pytest
import torch
import torch.nn.functional as F
from exact_kit import assert_exact, one_step
from helpers import assert_equal, assert_like_one_device, assert_like_stock, model_with, recorded_warnings, rows
from torch import nn
from torch.nn.parallel import _functions, comm
from torch.overrides import TorchFunctionMode
from training import SCRIPTS, batch, stack

import dp_patch
from dp_patch import _torch
from dp_patch._transport import faults
from dp_patch._transport.shipment import Shipment

pytestmark = pytest.mark.devices(3)

MODES = ["auto", "exact", "replicas"]


@pytest.fixture
def collectives(devices, monkeypatch):
    """The names of the collectives that have been started."""
    started = []

    def noting(name, function):
        return lambda *args: started.append(name) or function(*args)

    monkeypatch.setattr(comm, "broadcast_coalesced", noting("broadcast", comm.broadcast_coalesced))
    monkeypatch.setattr(_functions.ReduceAddCoalesced, "apply", noting("reduce", _functions.ReduceAddCoalesced.apply))
    return started


@pytest.mark.parametrize("overlap", ["on", "off"])
@pytest.mark.parametrize("mode", ["auto", "exact"])
@pytest.mark.parametrize("name", ["plain_steps", "accumulation", "frozen_body", "second_derivatives"])
@pytest.mark.parametrize("is_large", [False, True], ids=["small", "large"])
@pytest.mark.slow
def test_only_replicas_by_request_start_a_collective(devices, collectives, request, is_large, name, mode, overlap):
    if is_large:
        request.getfixturevalue("small_buckets")
    with recorded_warnings():
        assert_like_one_device(SCRIPTS[name], devices, mode=mode, overlap=overlap)
    assert not collectives


def test_the_default_reaches_replicas_without_a_collective(by_default, collectives):
    model = nn.DataParallel(stack(), by_default)
    for _ in range(3):
        model(batch()).sum().backward()
    assert dp_patch.explain(model).cache_hits
    assert not collectives


def test_an_exact_call_starts_no_collective_where_wrappers_run_on_replicas(devices, collectives):
    net = stack()
    with dp_patch.enabled(mode="replicas", devices=devices):
        net(batch()).sum().backward()
        assert all(dp_patch.explain(net).shares)
    assert not collectives


@pytest.mark.distinct_devices
def test_replicas_by_request_keep_stocks_reduction(devices, collectives, monkeypatch):
    monkeypatch.setattr(_torch, "HAS_NCCL", True)

    def script(wrap):
        collectives.clear()
        return SCRIPTS["plain_steps"](wrap), "reduce" in collectives

    assert_like_stock(script, devices)


class ZerosBetween(TorchFunctionMode):
    """A link that gives zeros in one direction."""

    def __init__(self, sender, receiver):
        super().__init__()
        self.link = sender, receiver

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.Tensor.to and (args[0].device.index, result.device.index) == self.link:
            return torch.zeros_like(result)
        return result


@pytest.fixture
def untried(monkeypatch):
    monkeypatch.setattr(faults, "_check_copy", functools.cache(faults._check_copy.__wrapped__))


@pytest.mark.distinct_devices
@pytest.mark.parametrize("link", [(0, 1), (2, 0), (1, 2)], ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_a_link_that_gives_zeros_is_refused_at_every_call(devices, untried, mode, link):
    model = nn.DataParallel(model_with(lambda self, x: pytest.fail("the forward has run")), devices)
    with dp_patch.enabled(mode=mode), ZerosBetween(*link):
        for _ in range(2):
            with pytest.raises(RuntimeError, match=f"from cuda:{link[0]} to cuda:{link[1]} .* IOMMU"):
                model(rows())


@pytest.mark.distinct_devices
@pytest.mark.parametrize("mode", MODES)
def test_the_link_to_an_output_device_is_tried_too(devices, untried, mode):
    model = nn.DataParallel(stack(), devices[:2], output_device=2)
    with dp_patch.enabled(mode=mode), ZerosBetween(0, 2), pytest.raises(RuntimeError, match="IOMMU"):
        model(batch())


@pytest.mark.distinct_devices
def test_a_hand_written_loop_is_refused_too(patched, untried):
    with ZerosBetween(0, 1), pytest.raises(RuntimeError, match="IOMMU"):
        nn.parallel.replicate(stack(), patched)


@pytest.mark.distinct_devices
def test_each_link_is_tried_once(devices, untried, monkeypatch):
    tried, check = [], faults._check_copy.__wrapped__
    monkeypatch.setattr(faults, "_check_copy", functools.cache(lambda *link: tried.append(link) or check(*link)))
    with dp_patch.enabled(mode="exact"):
        for ids in devices[:2], devices, devices:
            nn.DataParallel(stack(), ids)(batch())
    assert len(tried) == len(set(tried)) == 6


def fail_once(monkeypatch, owner, name, error):
    """A second try would succeed, so only an error that is not caught shows."""
    function = getattr(owner, name)

    def fail(*args, **kwargs):
        monkeypatch.setattr(owner, name, function)
        raise error

    monkeypatch.setattr(owner, name, fail)


@pytest.mark.parametrize(("mode", "earlier_calls"), [("exact", 0), ("auto", 0), ("auto", 2)])
def test_an_error_of_the_transport_is_raised_and_teaches_nothing(devices, monkeypatch, mode, earlier_calls):
    net, x = stack(), batch()
    model = nn.DataParallel(net, devices)
    with dp_patch.enabled(mode=mode):
        for _ in range(earlier_calls):
            model(x)
        fail_once(monkeypatch, Shipment, "receive", ValueError("the link is down"))
        with pytest.raises(ValueError, match="the link is down"):
            model(x)
        assert_equal(model(x), net(x))
        report = dp_patch.explain(model)
    assert "for shards" not in str(report) and "taken back" not in str(report)


class FailsOnDevice1(TorchFunctionMode):
    def __init__(self, function, error):
        super().__init__()
        self.function = function
        self.error = error

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is self.function and args[0].device.index == 1:
            raise self.error
        return func(*args, **(kwargs or {}))


DEVICE_ERRORS = [
    "CUDA error: an illegal memory access was encountered",
    "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
    "NCCL Error 2: unhandled system error",
]


@pytest.mark.distinct_devices
@pytest.mark.parametrize("message", DEVICE_ERRORS)
@pytest.mark.parametrize("mode", ["auto", "exact"])
def test_an_error_of_a_device_is_raised(devices, mode, message):
    model = nn.DataParallel(stack(), devices)
    failing = FailsOnDevice1(F.linear, RuntimeError(message))
    with dp_patch.enabled(mode=mode), failing, pytest.raises(RuntimeError, match=message):
        model(batch())


@pytest.mark.distinct_devices
@pytest.mark.parametrize("message", ["No available kernel", "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"])
def test_a_rule_that_fails_is_named_once_with_its_error(devices, rule_faults, message):
    script = one_step(lambda self, x: self.head(self.layer(x).tanh()))
    with recorded_warnings() as said, FailsOnDevice1(torch.Tensor.tanh, RuntimeError(message)):
        assert_exact(script, devices)
    assert len(said) == 1 and "`tanh`" in said[0] and f"RuntimeError: {message}" in said[0]
    assert "Traceback" in rule_faults.pop()


def test_an_error_that_one_device_has_too_gets_no_warning(devices):
    model = nn.DataParallel(model_with(lambda self, x: self.layer(x) @ x), devices)
    with dp_patch.enabled(mode="exact"), pytest.raises(RuntimeError, match="20x9 and 20x3"):
        model(rows())
