"""One fixture supplies the devices: real ones if torch sees enough, else simulated ones. The summary says which."""

import collections
import contextlib
import logging
import sys
import warnings

import pytest
import torch

import dp_patch
from dp_patch.testing import simulated_devices
from dp_patch.testing._machine import Machine

REAL = "on real devices"
REPEATED = "on real devices, with an id repeated"
SIMULATED = "on simulated devices"
OTHER = "without asking for devices"

# In these folders, a warning that a test does not expect fails it.
STRICT = {"exact", "replicas", "transport", "verify", "without_wrapper", "wrapper"}


def pytest_addoption(parser):
    parser.addoption("--gpus", action="store_true", help="simulate nothing, and repeat ids if there are too few GPUs")
    parser.addoption("--sanitize", action="store_true", help="fail a test in which real streams race for a tensor")
    parser.addoption("--exhaustive", action="store_true", help="try every case where tests take a sample")


def pytest_configure(config):
    torch.set_num_threads(1)  # idle OpenMP threads spin, and take the cores from the other workers
    torch.backends.cudnn.allow_tf32 = False  # on a GPU, its rounding would hide what the comparisons look for
    config.addinivalue_line("markers", "devices(n): run the test on n devices instead of two")
    config.addinivalue_line("markers", "distinct_devices: no id may be repeated, so --gpus skips it on too few GPUs")
    config.addinivalue_line("markers", "out_of_bounds: always simulated, since a GPU is lost after a kernel's assert")
    if config.getoption("--gpus") and not torch.cuda.is_available():
        raise pytest.UsageError("--gpus needs a GPU, and torch sees none")
    if config.getoption("--sanitize"):
        if not config.getoption("--gpus"):
            raise pytest.UsageError("--sanitize needs --gpus: simulated devices have no streams for it to watch")
        config.pluginmanager.import_plugin("sanitizer")


def pytest_itemcollected(item):
    if item.path.parent.name in STRICT:
        item.add_marker(pytest.mark.filterwarnings("error::dp_patch.DataParallelWarning"), append=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Notice every simulation, also one that a test or an example starts by itself."""
    start = Machine.__init__

    def noticed(machine, count):
        if item.config.getoption("--gpus"):
            pytest.skip("needs simulated devices")
        item.user_properties.append(("devices", SIMULATED))
        start(machine, count)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Machine, "__init__", noticed)
        return (yield)


def pytest_terminal_summary(terminalreporter):
    reports = [report for outcome in ("passed", "failed") for report in terminalreporter.getreports(outcome)]
    counts = collections.Counter(dict(report.user_properties).get("devices", OTHER) for report in reports)
    terminalreporter.section(f"GPUs that torch sees: {torch.cuda.device_count()}")
    for where in (REAL, REPEATED, SIMULATED, OTHER):
        terminalreporter.line(f"{counts[where]:6} tests ran {where}")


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
    gpus = torch.cuda.device_count()
    ids = list(range(count))
    is_short = gpus < count and not request.config.getoption("--gpus")
    if is_short or request.node.get_closest_marker("out_of_bounds"):
        machine = simulated_devices(count)
    elif gpus < count and request.node.get_closest_marker("distinct_devices"):
        pytest.skip(f"needs {count} distinct GPUs")
    else:
        machine = contextlib.nullcontext()
        ids = [index % gpus for index in ids]
        request.node.user_properties.append(("devices", REPEATED if gpus < count else REAL))
        if torch.version.cuda:  # on GPUs, the tests' small models would run on one
            monkeypatch.setenv("DP_PATCH_SHARES", "even")
        # For wrappers without `device_ids`, on a machine that has another number.
        monkeypatch.setattr(sys.modules["torch.nn.parallel.data_parallel"], "_get_all_device_indices", ids.copy)
    with machine, dp_patch.disabled():
        torch.manual_seed(0)
        yield ids
        monkeypatch.undo()  # now, or it would put the simulator's functions back after the simulation


@pytest.fixture
def patched(devices):
    """As `devices`, with every call of a wrapper on replicas."""
    with dp_patch.enabled(mode="replicas"):
        yield devices


@pytest.fixture
def exact(devices):
    """As `devices`, with exact calls."""
    with dp_patch.enabled(mode="exact"):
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
    monkeypatch.setattr("dp_patch._torch.HAS_NCCL", False)
    monkeypatch.setattr(torch.cuda.nccl, "is_available", unavailable)


@pytest.fixture
def simulation(monkeypatch):
    """Four devices that are always simulated, for tests that count bytes. dp_patch is off."""
    # Only the first test of a process would count the bytes that try each link.
    monkeypatch.setattr("dp_patch._transport.faults._check_copy", lambda sender, receiver: None)
    with simulated_devices(4) as simulation, dp_patch.disabled():
        torch.manual_seed(0)
        yield simulation
        monkeypatch.undo()
