"""Which streams the work runs on. No other file makes a stream, records an event or waits for one.

Side streams only ever touch flat buffers of our own. Each is a :class:`Loan`: the compute stream that has allocated it
lends it to the side streams, and waits for them before it uses or frees it again. So nothing that the program can see
is in flight at any time, whatever it does to its weights and gradients, and however a call or a backward ends.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch

# A copy between two devices holds up a stream on both. For a device to receive one piece while it passes on another,
# consecutive pieces take different side streams.
_LANES = 3
# A device can pass on only what it has received in full, so large buffers travel in pieces.
PIECE_BYTES = 1 << 24

_turns = itertools.count()


def current_stream(device: torch.device) -> Any:
    return torch.accelerator.current_stream(device.index)  # as in `torch.cuda`, but faster


def is_capturing(device: torch.device) -> bool:
    """Whether this thread is recording a CUDA graph."""
    ask = getattr(_torch.backend_of(device), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())


@dataclass(init=False, unsafe_hash=True)
class CurrentStreams:
    """This thread's current stream on each of some devices, the first of which is device 0.

    Autograd's threads each take on the forward's stream for one device only. Code that runs there and touches the
    other devices needs the rest. It gets device 0 as its current device, and not the caller's, which may be a GPU that
    the program does not use: to enter one makes a context on it.

    Two are equal if they have the same streams, so one can be part of a cache's key.
    """

    _streams: tuple[Any, ...]

    def __init__(self, devices: Iterable[torch.device]) -> None:
        devices = list(dict.fromkeys(devices))
        self._backend = _torch.backend_of(devices[0])
        self._indices = [device.index for device in devices]
        self._streams = self._now()

    def are_current(self) -> bool:
        return self._now() == self._streams

    def is_current_on_device_0(self) -> bool:
        return bool(torch.accelerator.current_stream(self._indices[0]) == self._streams[0])

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Make them current again, on any thread."""
        displaced = self._displaced()
        with self._backend.device(self._indices[0]):
            try:
                for own, _ in displaced:
                    torch.accelerator.set_stream(own)
                    self._backend.set_device(self._indices[0])  # setting a stream has changed it
                yield
            finally:
                for _, present in displaced:
                    torch.accelerator.set_stream(present)

    @contextlib.contextmanager
    def visited(self) -> Iterator[None]:
        """Like :meth:`restored`, but the block also runs in order with the work on the streams that are current now."""
        displaced = self._displaced()
        for own, present in displaced:
            own.wait_stream(present)
        with self.restored() if displaced else contextlib.nullcontext():
            yield
        for own, present in displaced:
            present.wait_stream(own)

    def _displaced(self) -> list[tuple[Any, Any]]:
        """Each of them that is not current, with the one that is."""
        return [(own, present) for own, present in zip(self._streams, self._now(), strict=True) if own != present]

    def _now(self) -> tuple[Any, ...]:
        return tuple(map(torch.accelerator.current_stream, self._indices))


def take_over(tensors: Iterable[Tensor], earlier: Any, stream: Any) -> None:
    """Let ``stream`` go on with tensors that another stream of the same device has made."""
    stream.wait_stream(earlier)
    for tensor in tensors:
        if tensor.layout is torch.strided:
            tensor.record_stream(stream)


class Loan:
    """A flat buffer of the current stream, which side streams may use until it is taken back.

    The allocator hands freed memory to its stream's next tensor at once. So a loan that is dropped takes itself back.
    """

    def __init__(self, buffer: Tensor) -> None:
        self._returns: list[Any] = []
        self.buffer = buffer
        self._owner = current_stream(buffer.device)
        # The buffer is filled. Or, if it is to be filled, the tensor that had its memory before is no longer in use.
        self.ready = self._owner.record_event()

    def note_use(self, side: Any) -> None:
        self._returns.append(side.record_event())

    def take_back(self) -> Tensor:
        """Make the stream that has lent the buffer wait until the side streams are done with it."""
        while self._returns:
            self._owner.wait_event(self._returns[-1])
            self._returns.pop()
        return self.buffer

    __del__ = take_back


def pass_along(chain: Sequence[Loan], *, adds: bool) -> None:
    """On side streams, copy each buffer over the next one, or add it to that. Each link carries the bytes once."""
    count = -(-chain[0].buffer.nbytes // PIECE_BYTES)
    if len(chain) < 2 or not count:
        return
    devices = [loan.buffer.device for loan in chain]
    pieces = zip(*(loan.buffer.chunk(count) for loan in chain), strict=True)
    backend = _torch.backend_of(devices[0])
    earlier = list(map(current_stream, devices))
    lanes: dict[int, list[Any]] = {}
    with backend.device(devices[0].index):  # setting a stream changes the current device
        try:
            for piece in pieces:
                lane = next(_turns) % _LANES
                if lane not in lanes:
                    lanes[lane] = [_side_stream(backend.Stream, device, lane) for device in devices]
                    for side, loan in zip(lanes[lane], chain, strict=True):
                        side.wait_event(loan.ready)
                for side in lanes[lane]:
                    torch.accelerator.set_stream(side)
                for sender, receiver in itertools.pairwise(piece):
                    if adds:
                        receiver.add_(sender.to(receiver.device))  # what `to` makes lives and dies on the side stream
                    else:
                        receiver.copy_(sender)
        finally:
            for stream in earlier:
                torch.accelerator.set_stream(stream)
            for sides in lanes.values():
                for side, loan in zip(sides, chain, strict=True):
                    loan.note_use(side)


@functools.cache
def _side_stream(kind: Any, device: torch.device, lane: int) -> Any:
    """A stream for the whole process, since the allocator keeps memory apart for each. It may be left current.

    It has a high priority, so that a sum does not queue behind the model's kernels. And it is of the type that
    :func:`current_stream` gives: torch has two types of stream, and neither can wait for the other's events.
    """
    torch.accelerator.set_stream(kind(device, priority=-1))
    return current_stream(device)


def lend_to_default_stream(gradients: Iterable[Tensor], device: torch.device) -> None:
    """Keep gradients that were made on a user's stream from being reused while the default stream reads them.

    A program that leaves its stream to log or clip them waits for that stream, but rarely tells the allocator.
    """
    backend = _torch.backend_of(device)
    default = backend.default_stream(device)
    if backend.current_stream(device) != default:
        for gradient in gradients:
            if gradient.layout is torch.strided and not _torch.is_batched(gradient):
                gradient.record_stream(default)
