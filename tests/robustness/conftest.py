import gc

import pytest

try:
    from hypothesis import settings
except ImportError:
    pass
else:
    # pytest tests/robustness/test_differential.py --hypothesis-profile=long
    settings.register_profile("long", max_examples=300, stateful_step_count=50, derandomize=False, print_blob=True)


@pytest.fixture
def no_collector():
    """Only reference counting frees anything, so that a cycle shows as a leak."""
    gc.disable()
    yield
    gc.enable()
