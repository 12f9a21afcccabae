"""One fixture supplies the devices: real ones if torch sees enough, else simulated ones."""

import contextlib

import pytest
import torch

import dp_patch
from dp_patch.testing import simulated_devices


def pytest_configure(config):
    config.addinivalue_line("markers", "devices(n): run the test on n devices instead of two")


@pytest.fixture
def devices(request):
    """The ids of two devices, or of as many as the `devices` marker asks for. dp_patch is off."""
    marker = request.node.get_closest_marker("devices")
    count = marker.args[0] if marker else 2
    real = torch.cuda.device_count() >= count
    with contextlib.nullcontext() if real else simulated_devices(count), dp_patch.disabled():
        torch.manual_seed(0)
        yield list(range(count))


@pytest.fixture
def patched(devices):
    """As `devices`, with dp_patch on."""
    with dp_patch.enabled():
        yield devices


@pytest.fixture
def simulation():
    """Four devices that are always simulated, for tests that count bytes. dp_patch is off."""
    with simulated_devices(4) as simulation, dp_patch.disabled():
        torch.manual_seed(0)
        yield simulation
