"""The surroundings of the operators in one exact call, and the mode through which they get there."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dp_patch import _torch
from dp_patch._exact import arguments
from dp_patch._exact.copies import Copies
from dp_patch._exact.derived import Derived
from dp_patch._exact.log import WorkLog, name_of
from dp_patch._exact.weights import Weights
from dp_patch._patching import Span, Trigger
from dp_patch._sharded import dispatch, movement
from dp_patch._sharded.filling import NewTensors
from dp_patch._sharded.partition import Partition
from dp_patch._sharded.scope import OUTSIDE, Made, Scope
from dp_patch._sharded.splitting import Splitter
from dp_patch._sharded.tensor import devices_in_use, is_stand_in, operands_in
from dp_patch._transport.link import copy_to
from dp_patch._transport.streams import CurrentStreams

# The patches that only exact calls need, and those that must not outlast one.
first_exact_call, inside_exact_call = Trigger(), Span()


class CallScope(Scope):
    """The state of one exact call: how it splits, its copies of weights and other tensors, and its log.

    A graph that will run Python code of this call again keeps it, and with it the copies of the weights.

    Attributes:
        obstacles: by topic, the problem and the remedy of each warning that waits for the call's end. Only then can
            we tell whether replicas are a remedy too.
        may_move_in_backward: a CPU tensor was moved for an operator that a checkpoint may run again.
    """

    splitter: Splitter

    def __init__(self, splitter: Splitter, weights: Weights, log: WorkLog, *, moves_host_tensors: bool) -> None:
        self.splitter, self.weights, self.log, self.moves_host_tensors = splitter, weights, log, moves_host_tensors
        self._derived = Derived(weights.by_id.keys(), splitter.devices[0])
        self.from_weights = self._derived.from_weights
        self._copies = Copies()
        self._new = NewTensors(splitter.devices[0])
        self._made: dict[Hashable, Any] = {}
        self.dispatch: Callable[..., Any] = dispatch.run  # whoever judges the call comes in between
        self.has_run_unseen_code = False
        self.may_move_in_backward = False
        self._entries: list[None] = []  # one for each thread that is inside
        self.obstacles: dict[str, tuple[str, str]] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Run this thread's operators in the call, with device 0 as the current one."""
        device_0, mode = self.splitter.devices[0], ExactMode(self)
        devices_in_use.update(self.splitter.devices)
        self._entries.append(None)
        try:
            inside_exact_call.hold(mode)
            with getattr(torch, device_0.type).device(device_0.index):
                try:
                    _torch.push_function_mode(mode)
                    yield
                finally:
                    _torch.remove_function_mode(mode)
                    inside_exact_call.let_go(mode)
        finally:
            # Again, in case Ctrl-C has come in the middle of those.
            _torch.remove_function_mode(mode)
            inside_exact_call.let_go(mode)
            self._entries.pop()
            if not self._entries:
                self._copies.clear()
                self._made.clear()
                self._new.clear()
                self._derived.outdate_all()

    @contextlib.contextmanager
    def resumed(self, streams: CurrentStreams) -> Iterator[None]:
        """Enter the call again on the forward's streams, for code of the forward that a backward runs again."""
        if not self._entries and _torch.current_backward() >= 0:
            _torch.after_backward(self._finish_backward)
        with as_in_forward(streams), self.active():
            yield

    def _finish_backward(self) -> None:
        if not self._entries:
            self.weights.clear()
            self.log.write()

    def is_weight(self, tensor: Tensor) -> bool:
        return id(tensor) in self.weights.by_id or super().is_weight(tensor)

    def copies(self, tensor: Tensor, partition: Partition, is_cast: bool = False) -> Sequence[Tensor]:
        weights = self.weights
        if id(tensor) in weights.by_id and partition.devices == weights.devices:
            return weights.copies(tensor, partition.reach, is_cast)
        return self._copies.get(tensor, None, partition, lambda: self._repeat_or_send(tensor, partition))

    def _repeat_or_send(self, tensor: Tensor, partition: Partition) -> Sequence[Tensor]:
        devices = partition.devices[: partition.reach]
        repeated = self._derived.repeat(tensor, devices, lambda operand: self.copies(operand, partition))
        return repeated or copy_to(tensor, devices)

    def cut(self, tensor: Tensor, axis: int, partition: Partition) -> Sequence[Tensor]:
        return self._copies.get(tensor, axis, partition, lambda: movement.cut(tensor, axis, partition))

    def once(self, make: Callable[..., Made], *arguments: Hashable) -> Made:
        key = make, arguments
        return self._made.get(key) or self._made.setdefault(key, make(*arguments))  # type: ignore[no-any-return]

    def note_repeatable(self, function: Any, arguments: Any, tensors: Sequence[Tensor], result: Any) -> None:
        self._derived.note_step(function, arguments, tensors, result)
        self._new.note_view(function, arguments[0], arguments[1], result)

    def note_new(self, result: Any) -> None:
        self._new.note_new(result)

    def note_computed(self, operands: Sequence[Tensor], result: Any) -> None:
        self._new.note_computed(operands, result)

    def spread_if_new(self, tensor: Tensor, axis: int, partition: Partition) -> bool:
        if tensor not in self._new:
            return False
        self.note_write([tensor, self._new.base_of(tensor)])  # which drops our own views of them
        return self._new.spread(tensor, axis, partition)

    def note_unknown(self, tensors: Sequence[Tensor]) -> None:
        self._new.forget(tensors)
        self.note_write(tensors)

    def note_opaque(self, classes: set[type]) -> None:
        self.opaque |= classes

    def note_watched(self, tensor: Tensor) -> None:
        self._derived.note_watched(tensor)

    def note_write(self, tensors: Sequence[Tensor]) -> None:
        # By its memory, which others may share, and by itself, since it may have been given other memory.
        for tensor, storage in zip(tensors, _torch.storage_keys(tensors), strict=True):
            self.weights.note_write(storage, id(tensor))
            self._copies.note_write(storage, id(tensor))
            self._derived.note_write(storage, tensor)

    def note_backward(self) -> None:
        if _torch.current_backward() < 0:  # and not a checkpoint's, in the middle of the real one
            self.weights.note_backward()
            self._derived.outdate_all()

    def note_operator(self, read: int, multiply_adds: int, is_half: bool) -> None:
        counts = self.log.counts
        counts.operators += 1
        counts.read += read
        if read > counts.most_read:
            counts.most_read = read
        if is_half:
            counts.half += multiply_adds
        else:
            counts.single += multiply_adds

    def note_host_move(self) -> None:
        self.may_move_in_backward |= _torch.has_saved_tensor_hooks() or not torch.is_grad_enabled()

    def note_exchange(self) -> None:
        self.log.counts.exchanges += 1

    def note_work(self, amount: int, partition: Partition) -> None:
        self.log.work[partition] += amount

    def note_unshared(self, amount: int, operator: object, operands: Sequence[Tensor]) -> None:
        if not (operands and all(tensor.is_cpu for tensor in operands)):
            is_from_weights = bool(operands) and all(id(tensor) in self.from_weights for tensor in operands)
            self.log.add_unshared(amount, operator, is_from_weights)

    def note_gather(self, operator: object, nbytes: int) -> None:
        self.log.add_gather(operator, nbytes)

    def note_fault(self, operator: object, error: str) -> None:
        self.obstacles.setdefault(f"fault of {name_of(operator)}", self.log.words_for_fault(operator, error))

    def note_transform(self) -> None:
        self.obstacles["transform"] = (
            "runs under a torch.func transform or with forward-mode derivatives, which an exact call leaves on one "
            "device",
            "The result is right. What is computed outside the transform is still shared out.",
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
            return self.scope.dispatch(func, types, args, kwargs, self.scope)
        except RuntimeError as error:
            moved = self.scope.moves_host_tensors and arguments.host_operands_moved(error, func, args, kwargs)
            if not moved:
                raise
        self.scope.note_host_move()
        return self.scope.dispatch(func, types, *moved, self.scope)


def current_mode() -> ExactMode | None:
    """The mode of the exact call that this thread is in."""
    for mode in reversed(_torch.function_modes()):
        if type(mode) is ExactMode:
            return mode
    return None


def current_scope() -> Scope:
    mode = current_mode()
    return OUTSIDE if mode is None or mode.is_paused else mode.scope


def resumption(scope: Scope, operands: Any) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """What brings back this thread's present surroundings in a backward: its streams, and its exact call if any."""
    if isinstance(scope, CallScope):
        return functools.partial(scope.resumed, CurrentStreams(scope.splitter.devices))
    spread = [tensor._parts for tensor in operands_in(operands) if is_stand_in(tensor)]
    spread = [parts for parts in spread if parts.tensors and not parts.tensors[0].is_cpu]  # or it has left the devices
    devices = [device for parts in spread for device in parts.partition.devices]
    return functools.partial(as_in_forward, CurrentStreams(devices)) if devices else contextlib.nullcontext


@contextlib.contextmanager
def as_in_forward(streams: CurrentStreams) -> Iterator[None]:
    """A backward from a tensor subclass runs with the ``__torch_function__`` of all classes off, and so of ours."""
    with _torch.asking_subclasses(), streams.restored():
        yield


@contextlib.contextmanager
def paused(*, changes_no_value: bool = False) -> Iterator[None]:
    """Leave this thread's plain tensors alone."""
    modes = [mode for mode in _torch.function_modes() if type(mode) is ExactMode and not mode.is_paused]
    try:
        for mode in modes:
            mode.is_paused = True
            mode.scope.has_run_unseen_code |= not changes_no_value
        yield
    finally:
        for mode in modes:
            mode.is_paused = False
