"""A warning that a test does not expect fails it."""

import pytest

import dp_patch


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.filterwarnings("error::dp_patch.DataParallelWarning"), append=False)


@pytest.fixture
def exact(devices):
    """As `devices`, with exact calls."""
    with dp_patch.enabled(mode="exact"):
        yield devices
