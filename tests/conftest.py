"""One fixture supplies the devices: real ones if torch sees enough, else simulated ones."""

import contextlib
import logging
import sys
import warnings

import pytest
import torch

import dp_patch
from dp_patch.testing import simulated_devices


def pytest_addoption(parser):
    parser.addoption("--one-gpu", action="store_true", help="replicate onto the one real GPU, with device_ids=[0, 0]")
    parser.addoption("--exhaustive", action="store_true", help="try every case where tests take a sample")


def pytest_configure(config):
    torch.backends.cudnn.allow_tf32 = False  # on a GPU, its rounding would hide what the comparisons look for
    config.addinivalue_line("markers", "devices(n): run the test on n devices instead of two")
    config.addinivalue_line("markers", "distinct_devices: device_ids=[0, 0] will not do, so --one-gpu simulates them")


@pytest.fixture(autouse=True)
def rule_faults():
    """A rule that fails where torch does not costs users only time, so only this list shows it. It must stay empty."""
    faults, logger, handler = [], logging.getLogger("dp_patch"), logging.Handler()
    handler.emit = lambda record: faults.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    yield faults
    logger.removeHandler(handler)
    assert not faults, faults[0]


@pytest.fixture
def devices(request, monkeypatch):
    """The ids of two devices, or of as many as the `devices` marker asks for. dp_patch is off."""
    marker = request.node.get_closest_marker("devices")
    count = marker.args[0] if marker else 2
    ids, real = list(range(count)), torch.cuda.device_count() >= count
    if request.config.getoption("--one-gpu") and not request.node.get_closest_marker("distinct_devices"):
        if not torch.cuda.is_available():
            pytest.fail("--one-gpu needs a GPU, and torch sees none")
        ids, real = [0] * count, True
    if real:  # for wrappers without `device_ids`, on a machine that has more
        monkeypatch.setattr(sys.modules["torch.nn.parallel.data_parallel"], "_get_all_device_indices", ids.copy)
    with contextlib.nullcontext() if real else simulated_devices(count), dp_patch.disabled():
        torch.manual_seed(0)
        yield ids


@pytest.fixture
def patched(devices):
    """As `devices`, with every call of a wrapper on replicas."""
    with dp_patch.enabled(mode="replicas"):
        yield devices


@pytest.fixture
def by_default(devices):
    """As `devices`, with dp_patch on and no option set."""
    with dp_patch.enabled():
        yield devices


@pytest.fixture
def without_nccl(devices, monkeypatch):
    """Makes torch look like a build without NCCL, whose reductions warn."""

    def unavailable(tensors):
        warnings.warn("PyTorch is not compiled with NCCL support", stacklevel=2)
        return False

    unavailable.__module__ = "torch.cuda.nccl"
    monkeypatch.delattr(torch._C, "_nccl_all_reduce", raising=False)
    monkeypatch.setattr(torch.cuda.nccl, "is_available", unavailable)


@pytest.fixture
def simulation():
    """Four devices that are always simulated, for tests that count bytes. dp_patch is off."""
    with simulated_devices(4) as simulation, dp_patch.disabled():
        torch.manual_seed(0)
        yield simulation
