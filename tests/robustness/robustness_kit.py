"""What the robustness tests have in common."""

import copy
import os
import subprocess
import sys
import textwrap
import threading
import weakref

import torch
from helpers import FEATURES, WIDTH, assert_equal, gradients, rows
from torch import nn

PATIENCE = 120  # seconds after which waiting counts as a hang


class Probe:
    """Shared by all replicas. It watches their activations, and calls `action(activation)` in their forward."""

    def __init__(self):
        self.action = None
        self.seen = []

    def __deepcopy__(self, memo):
        return Probe()

    def __call__(self, activation):
        self.seen.append(weakref.ref(activation))
        if self.action:
            self.action(activation)

    def alive(self):
        return sum(reference() is not None for reference in self.seen)


class Stateful(nn.Module):
    """Every output depends on a counter and a buffer from the calls before."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(FEATURES, WIDTH)
        self.register_buffer("level", torch.ones(WIDTH))
        self.calls = 0
        self.probe = Probe()

    def forward(self, x):
        self.calls += 1
        self.level = self.level + 0.5
        self.features = self.layer(x).tanh()
        hidden = (self.features * self.level).sigmoid()
        self.probe(hidden)
        return hidden * self.calls


def twin_of(net):
    twin = copy.deepcopy(net)
    twin.zero_grad()
    return twin


def assert_next_call_is_correct(model, twin, count=20):
    """One training call of the wrapper gives what it gives on `twin`, a `Stateful` on one device."""
    x, results = rows(count), []
    for call, net in ((model, model.module), (twin, twin)):
        net.probe.action = None
        net.zero_grad()
        output = call(x)
        (output.sum() + net.features.square().sum()).backward()
        results.append([output, net.calls, net.level, net.features, gradients(net)])
    assert_equal(*results)


def device_memory(devices):
    return [torch.cuda.memory_allocated(device) for device in devices]


def wait_for(event):
    assert event.wait(PATIENCE), "hung"


class Background(threading.Thread):
    """Runs a function on another thread. `result()` returns or raises what it did."""

    def __init__(self, function, *arguments):
        super().__init__(daemon=True)
        self._call, self._value, self._error = (function, arguments), None, None
        self.start()

    def run(self):
        function, arguments = vars(self).pop("_call")
        try:
            self._value = function(*arguments)
        except BaseException as error:
            self._error = error

    def result(self):
        self.join(PATIENCE)
        assert not self.is_alive(), "hung"
        if self._error is not None:
            raise self._error
        return self._value


ON_TWO_DEVICES = """
import atexit, torch, dp_patch, dp_patch.testing
if torch.cuda.device_count() < 2:
    simulation = dp_patch.testing.simulated_devices(2)
    simulation.__enter__()
    atexit.register(simulation.__exit__, None, None, None)
"""


def start_python(*parts, cwd=None):
    """A fresh interpreter that runs these pieces of a script. `finish` waits for it."""
    script = "\n".join(map(textwrap.dedent, parts))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("DP_PATCH")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", script], cwd=cwd, env=environment, text=True, **pipes)


def finish(process):
    try:
        output, errors = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)
