"""Random draws on several devices.

Note [Random draws]
One seed gives all devices the same numbers, and a checkpoint restores only device 0's generator. So the parts on device
0 draw from that, and each other part from numbers of its own, whose seed is a hash of device 0's state. That state
lives on the host: reading it waits for no device.

Most kernels take no generator, so a part's numbers have to stand in its device's default generator while it draws.
Each device has a lock for that. It is held for one of torch's operators at a time, and never together with another
device's. Afterwards the generator is as it was, so threads that share a device do not see each other's numbers.

A rowwise function gets the same for each of torch's operators in it. But it may also draw in a kernel that we do not
see. If its first part has, the other parts' numbers stay in their generators for all of their run, with no lock held.
Whoever draws under the lock meanwhile puts their own in first.

A repeated pass must draw the same, though its tensors may lie otherwise: a hook makes one whole, and only in grad mode.
So shapes alone decide how a draw is shared out (``Splitter.may_draw_along``), a draw after the call is made on device
0, and the pass keeps its number of devices: see Note [Repeated passes keep their devices].
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dp_patch import _python, _torch
from dp_patch._sharded.partition import Partition


class _DefaultGenerator:
    """Whose numbers one device's default generator has.

    Attributes:
        borrowers: the parts that want theirs there. The last one has its way.
    """

    def __init__(self) -> None:
        self.lock = _python.fork_safe_lock()
        self.borrowers: list[Numbers] = []


_defaults: dict[torch.device, _DefaultGenerator] = {}


class Numbers:
    """What one part draws from inside ``with``. Without a seed, those are the device's own numbers."""

    has_drawn_unseen = False
    _last_seen: bytes | None = None  # their state after the last draw that we know of

    def __init__(self, device: torch.device, seed: int | None = None) -> None:
        self._default = _defaults.get(device) or _defaults.setdefault(device, _DefaultGenerator())
        self._generator = _torch.generator_of(device)
        self._seed = seed
        # While the default generator has our numbers, this one keeps the device's own.
        self._spare = None if seed is None else torch.Generator(self._generator.device).manual_seed(seed)

    def __enter__(self) -> None:
        self._default.lock.acquire()
        try:
            self._borrow()
        except BaseException:
            self._default.lock.release()
            raise

    def __exit__(self, *error: object) -> None:
        try:
            self._give_back()
        finally:
            self._default.lock.release()

    @contextlib.contextmanager
    def without_lock(self) -> Iterator[None]:
        """For the user's code. Afterwards ``has_drawn_unseen`` tells whether that drew outside :meth:`for_operator`."""
        with self._default.lock:
            self._borrow()
            self._last_seen = self.state()
        try:
            yield
        finally:
            with self._default.lock:
                self._look_for_unseen_draws()
                self._give_back()

    @contextlib.contextmanager
    def for_operator(self) -> Iterator[None]:
        """For one of torch's operators in the user's code."""
        with self:
            self._look_for_unseen_draws()
            yield
            self._last_seen = self.state()

    def _look_for_unseen_draws(self) -> None:
        self.has_drawn_unseen |= self._last_seen not in (None, self.state())

    def state(self) -> bytes:
        with self:
            return _torch.state_bytes(self._generator)

    def reseed_cudnn(self) -> None:
        """Have cuDNN build its RNNs' dropout state again, from these numbers. It waits for the device when it does."""
        if self._seed is not None:
            with self:
                self._generator.manual_seed(self._seed)

    def _borrow(self) -> None:
        self._pass_to([*self._default.borrowers, self])

    def _give_back(self) -> None:
        borrowers = self._default.borrowers[::-1]
        borrowers.remove(self)
        self._pass_to(borrowers[::-1])

    def _pass_to(self, borrowers: list["Numbers"]) -> None:
        leaving = self._default.borrowers[-1:]
        if leaving != borrowers[-1:]:
            for numbers in leaving + borrowers[-1:]:
                if numbers._spare is not None:
                    _torch.exchange_states(self._generator, numbers._spare)
        self._default.borrowers = borrowers


def draw(partition: Partition, pending: Iterator[Any]) -> list[Any]:
    """Compute the pending results of one of torch's operators, each part with its own numbers. Device 0's is first."""
    return _torch.in_turn(partition.places, _drawn(partition, pending, is_recurrent=False))


def draw_in_rnn(partition: Partition, pending: Iterator[Any]) -> list[Any]:
    """Like :func:`draw`. cuDNN's dropout has a state of its own, and uses the generator only after that was seeded.

    So the other devices start anew when device 0 does, and go on when it goes on.
    """
    results = _torch.in_turn(partition.places, _drawn(partition, pending, is_recurrent=True))
    advance(partition.device_0)
    return results


def _drawn(partition: Partition, pending: Iterator[Any], *, is_recurrent: bool) -> Iterator[Any]:
    generator = _torch.generator_of(partition.device_0)
    with Numbers(partition.device_0):  # in one turn, or two threads could give their other parts the same seeds
        start = _torch.state_bytes(generator)
        result = next(pending)
        reseeds = is_recurrent and _torch.state_bytes(generator) != start
    yield result
    for numbers in _numbers_of_parts(partition, start)[1:]:
        with numbers:
            if reseeds:
                numbers.reseed_cudnn()
            result = next(pending)
        yield result


def draw_in_users_code(partition: Partition, run_part: Callable[[int, Numbers], Any]) -> list[Any]:
    """Call ``run_part`` with each part's index and numbers. It asks those ``for_operator`` wherever one may draw."""
    own = Numbers(partition.device_0)
    start = own.state()
    all_numbers = _numbers_of_parts(partition, start)
    first = all_numbers[0]
    results = []
    has_drawn = False
    for index, numbers in enumerate(all_numbers):
        before = numbers.state()
        if has_drawn:  # perhaps for an RNN
            numbers.reseed_cudnn()
        with numbers.without_lock() if numbers is first or first.has_drawn_unseen else contextlib.nullcontext():
            results.append(run_part(index, numbers))
        has_drawn = has_drawn or numbers.state() != before
    if has_drawn and own.state() == start:
        advance(partition.device_0)
    return results


def _numbers_of_parts(partition: Partition, state: bytes) -> list[Numbers]:
    seed = int.from_bytes(hashlib.blake2b(state, digest_size=7).digest(), "little")
    return [
        Numbers(device) if device == partition.device_0 else Numbers(device, seed + index)
        for index, device in enumerate(partition.places)
    ]


def advance(device_0: torch.device) -> None:
    """Move device 0's generator on, or the next operator would give the other parts the same numbers."""
    with Numbers(device_0):
        torch.rand((), device=device_0)
