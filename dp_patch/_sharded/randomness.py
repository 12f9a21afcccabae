"""Random draws. One seed gives all devices the same numbers, so the others' are derived from device 0's."""

import contextlib
import hashlib
import threading
from collections.abc import Iterator

import torch

from dp_patch import _torch
from dp_patch._sharded.partition import Partition

_generators_in_use = threading.RLock()


class _Records(threading.local):
    open: tuple[list[object], ...] = ()


_records = _Records()


@contextlib.contextmanager
def recorded(*, anew: bool) -> Iterator[list[object]]:
    """Gives a list of how this thread's draws are shared out, since the numbers depend on that.

    Args:
        anew: keep them out of the lists that are open already.
    """
    earlier, record = _records.open, list[object]()
    try:
        _records.open = (record,) if anew else (*earlier, record)
        yield record
    finally:
        _records.open = earlier


@contextlib.contextmanager
def independent_draws(partition: Partition, shape: object = None) -> Iterator[None]:
    """Inside, each device draws a stream of its own that depends only on the state of device 0's generator.

    So a seed repeats a run, and a checkpoint, which restores only that generator, repeats its draws.
    The state lives on the host: reading it waits for no device.
    """
    for record in _records.open:
        record.append((partition.ranks, partition.sizes, shape))
    device_0 = _torch.generator_of(partition.device_0)
    others = {device: _torch.generator_of(device) for device in partition.places if device != partition.device_0}
    with _generators_in_use:
        start = _torch.state_bytes(device_0)
        digest = hashlib.blake2b(start, digest_size=7).digest()
        saved = [(generator, generator.get_state()) for generator in others.values()]
        try:
            for number, generator in enumerate(others.values()):
                generator.manual_seed(int.from_bytes(digest, "little") + number)
            yield
        finally:
            for generator, state in saved:
                generator.set_state(state)
        if _torch.state_bytes(device_0) == start:  # or the next operator would get the same streams
            torch.rand((), device=partition.device_0)
