"""Starting and stopping a simulation."""

import threading
from collections.abc import Iterator
from contextlib import _GeneratorContextManager, contextmanager

import torch

from . import _autograd, _backends, _batch_norm, _comm, _constructors, _runtime, _serialization, _threads
from ._machine import Machine
from ._memory import spans_devices
from ._patches import Patches

_MAX_DEVICES = 64
_in_use = threading.Lock()
_here = threading.local()


class Simulation:
    """What `simulated_devices` yields."""

    __slots__ = ("_machine",)

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    @property
    def bytes_moved(self) -> int:
        """The bytes copied from one simulated device to another so far. Host copies do not count."""
        return self._machine.memory.bytes_moved


def simulated_devices(n: int) -> "_GeneratorContextManager[Simulation]":
    """Make torch see `n` CUDA devices, in place of any real ones. A context manager and decorator.

    `torch.nn.DataParallel` scatters, replicates and runs threads as it does on GPUs, and mixing
    devices raises. The work is done by CPU kernels, so results are meaningful and timings are not.
    Afterwards torch is as it was, and the tensors that remain are ordinary CPU tensors.

    A simulation covers the whole process. A nested one with the same `n` joins it.

    Args:
        n: The number of devices, from 1 to 64.

    Raises:
        TypeError: If `n` is not an int.
        ValueError: If `n` is out of range.
        RuntimeError: On entry, if another thread runs a simulation, or this one does with another `n`.

    Example::

        with simulated_devices(2) as sim:
            model = nn.DataParallel(nn.Linear(4, 4).cuda())
            model(torch.randn(8, 4).cuda()).sum().backward()
            print(sim.bytes_moved)
    """
    check_count(n)
    return _simulate(n)


def check_count(n: int) -> None:
    if not isinstance(n, int) or isinstance(n, bool):
        raise TypeError(f"the number of simulated devices must be an int, as in simulated_devices(2), not {n!r}")
    if not 1 <= n <= _MAX_DEVICES:
        raise ValueError(f"the number of simulated devices must be from 1 to {_MAX_DEVICES}, not {n}")


@contextmanager
def _simulate(n: int) -> Iterator[Simulation]:
    outer: Machine | None = getattr(_here, "machine", None)
    if outer is not None:
        if outer.count != n:
            raise RuntimeError(f"cannot simulate {n} device(s) inside a simulation of {outer.count}")
        yield Simulation(outer)
        return
    with start(n) as (patches, machine):
        _threads.install(patches, machine)
        _constructors.install(patches, machine)
        _autograd.install(patches, machine)
        _serialization.install(patches, machine)
        patches.set(_here, "machine", machine)
        with _threads.taking_part():
            try:
                yield Simulation(machine)
            finally:
                for kind in filter(spans_devices, torch.Tensor.__subclasses__()):
                    kind._leave_devices()  # type: ignore[attr-defined]


@contextmanager
def start(n: int) -> Iterator[tuple[Patches, Machine]]:
    """Claim the process for one machine, and undo its patches at the end."""
    if not _in_use.acquire(blocking=False):
        raise RuntimeError("devices are already being simulated in this process, and only one simulation can run")
    with Patches() as patches:
        patches.callback(_in_use.release)
        machine = Machine(n)
        patches.callback(machine.stop)
        _backends.install(patches)
        _batch_norm.install(patches)
        _runtime.install(patches, machine)
        _comm.install(patches)
        yield patches, machine
