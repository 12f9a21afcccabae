"""The pytest plugin. It is loaded into every suite, so torch and wrapt are imported only by the tests that ask."""

import numbers
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

import dp_patch

if TYPE_CHECKING:
    from dp_patch.testing._simulation import Simulation

_DEFAULT_DEVICES = 2


def pytest_configure(config: "pytest.Config") -> None:
    config.addinivalue_line(
        "markers",
        "dp_patch(devices=None, **options): run the test with dp_patch.enabled(**options), "
        "on that many simulated devices if `devices` is a number",
    )


@pytest.fixture
def dp_patch_enabled(request: "pytest.FixtureRequest") -> Iterator[None]:
    """Enable dp_patch for this test, with the options of its ``dp_patch`` marker."""
    _, options = _marked(request)
    # Disabling gathers state from the devices, so they have to outlast the patch.
    if "dp_patch_devices" in request.fixturenames:
        request.getfixturevalue("dp_patch_devices")
    with dp_patch.enabled(**options):
        yield


@pytest.fixture
def dp_patch_devices(request: "pytest.FixtureRequest") -> Iterator["Simulation"]:
    """Simulate devices for this test, and give the simulation. It does not enable dp_patch.

    Their number is the fixture's indirect parameter, else a number in the marker's ``devices``, else two.
    """
    count = getattr(request, "param", _marked(request)[0])
    with dp_patch.testing.simulated_devices(_DEFAULT_DEVICES if count is None else count) as simulation:
        yield simulation


@pytest.fixture(autouse=True)
def _dp_patch_marker(request: "pytest.FixtureRequest") -> None:
    """Automatic, so that the marker covers the test's other fixtures too."""
    if request.node.get_closest_marker("dp_patch"):
        if _marked(request)[0] is not None:
            request.getfixturevalue("dp_patch_devices")
        request.getfixturevalue("dp_patch_enabled")


def _marked(request: "pytest.FixtureRequest") -> tuple[Any, dict[str, Any]]:
    """The number of devices that the test's markers ask to simulate, if any, and their options.

    A function's marker wins over its class's, and that over its module's.
    """
    markers = list(request.node.iter_markers("dp_patch"))
    if any(marker.args for marker in markers):
        raise TypeError("The dp_patch marker takes keywords only, as in @pytest.mark.dp_patch(devices=2).")
    options = {name: value for marker in reversed(markers) for name, value in marker.kwargs.items()}
    is_count = isinstance(options.get("devices"), numbers.Number | None)  # anything else is the option of that name
    return options.pop("devices", None) if is_count else None, options
