"""A warning that a test does not expect fails it."""

import pytest


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.filterwarnings("error::dp_patch.DataParallelWarning"), append=False)
