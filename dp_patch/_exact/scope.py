"""The surroundings of the operators in one exact call, and the mode through which they get there."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dp_patch import _torch
from dp_patch._exact import arguments
from dp_patch._exact.copies import Copies
from dp_patch._exact.log import WorkLog
from dp_patch._exact.splitting import Splitter
from dp_patch._exact.weights import Weights
from dp_patch._sharded import dispatch
from dp_patch._sharded.partition import Partition
from dp_patch._sharded.scope import OUTSIDE, Candidate, Scope


@dataclass(eq=False)
class CallScope(Scope):
    """A graph that will run Python code of this call again keeps it, and with it the copies of the weights."""

    splitter: Splitter
    weights: Weights
    log: WorkLog
    moves_host_tensors: bool = False
    _copies: Copies = field(default_factory=Copies)
    _entries: list[None] = field(default_factory=list)  # one for each thread that is inside

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Run this thread's operators in the call, with device 0 as the current one."""
        device_0, mode = self.splitter.devices[0], ExactMode(self)
        self._entries.append(None)
        try:
            with getattr(torch, device_0.type).device(device_0.index):
                try:
                    _torch.push_function_mode(mode)
                    yield
                finally:
                    _torch.remove_function_mode(mode)
        finally:
            _torch.remove_function_mode(mode)  # again, in case Ctrl-C has come in the middle of that
            self._entries.pop()
            if not self._entries:
                self._copies.clear()

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """:meth:`active`, for what a backward runs again."""
        if not self._entries and _torch.current_backward() >= 0:
            _torch.after_backward(self._finish_backward)
        with self.active():
            yield

    def _finish_backward(self) -> None:
        if not self._entries:
            self.weights.clear()
            self.log.write()

    def choose_split(self, candidates: Sequence[Candidate], optional: bool) -> tuple[int, Partition] | None:
        return self.splitter.choose(candidates, optional)

    def balanced(self, partition: Partition) -> Partition:
        if partition.is_balanced or partition.devices != self.splitter.devices:
            return super().balanced(partition)
        return self.splitter.partition_for(partition.total)

    def is_weight(self, tensor: Tensor) -> bool:
        return tensor in self.weights or super().is_weight(tensor)

    def copies(self, tensor: Tensor, partition: Partition) -> Sequence[Tensor]:
        if tensor in self.weights and partition.devices == self.weights.devices:
            return self.weights.copies(tensor, partition.reach)
        return self._copies.get(tensor, None, partition)

    def cut(self, tensor: Tensor, axis: int, partition: Partition) -> Sequence[Tensor]:
        return self._copies.get(tensor, axis, partition)

    def note_write(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            # By its memory, which others may share, and by itself, since it may have been given other memory.
            storage = _torch.storage_key(tensor)
            self.weights.note_write(storage, id(tensor))
            self._copies.note_write(storage, id(tensor))

    def note_backward(self) -> None:
        if _torch.current_backward() < 0:  # and not a checkpoint's, in the middle of the real one
            self.weights.note_backward()

    def note_work(self, amount: int, partition: Partition | None) -> None:
        self.log.add_work(amount, partition)

    def note_gather(self, operator: object, nbytes: int) -> None:
        self.log.add_gather(operator, nbytes)

    def note_transform(self) -> None:
        self.log.warn_unshared(
            "transform",
            "runs under a torch.func transform or with forward-mode derivatives, which an exact call leaves on one "
            "device",
            'The result is right. If the transform is inside the forward, mode="replicas" shares it out.',
        )


class ExactMode(TorchFunctionMode):
    """Sees every operator of the thread, so that it can split plain tensors and notice edits of those it has copied."""

    def __init__(self, scope: CallScope) -> None:
        super().__init__()
        self.scope = scope
        self.is_paused = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return func(*args, **kwargs)
        try:
            return dispatch.run(func, types, args, kwargs, self.scope)
        except RuntimeError as error:
            moved = self.scope.moves_host_tensors and arguments.host_operands_moved(error, func, args, kwargs)
            if not moved:
                raise
        return dispatch.run(func, types, *moved, self.scope)


def current_mode() -> ExactMode | None:
    """The mode of the exact call that this thread is in."""
    for mode in reversed(_torch.function_modes()):
        if type(mode) is ExactMode:
            return mode
    return None


def current_scope() -> Scope:
    mode = current_mode()
    return OUTSIDE if mode is None or mode.is_paused else mode.scope


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Leave this thread's plain tensors alone."""
    modes = [mode for mode in _torch.function_modes() if type(mode) is ExactMode and not mode.is_paused]
    try:
        for mode in modes:
            mode.is_paused = True
        yield
    finally:
        for mode in modes:
            mode.is_paused = False
