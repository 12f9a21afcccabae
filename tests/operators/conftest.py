import pytest

import dp_patch


@pytest.fixture
def exact(devices):
    with dp_patch.enabled(mode="exact"):
        yield devices
