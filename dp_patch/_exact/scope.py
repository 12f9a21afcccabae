"""The surroundings of the operators in one exact call, and the mode through which they get there."""

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dp_patch import _torch
from dp_patch._common.arguments import Arguments
from dp_patch._common.placement import Placement
from dp_patch._exact.arguments import host_operands_moved, may_hold_host_tensors
from dp_patch._exact.copies import Copies
from dp_patch._exact.derived import Derived
from dp_patch._exact.log import WorkLog
from dp_patch._exact.model import Model
from dp_patch._exact.weights import Weights
from dp_patch._patching import Span
from dp_patch._record import Record
from dp_patch._sharded import dispatch, movement
from dp_patch._sharded.filling import NewTensors
from dp_patch._sharded.partition import Partition, Tensors, partitioner_for
from dp_patch._sharded.scope import OUTSIDE, Made, Scope
from dp_patch._sharded.splitting import Splitter, splitter_for
from dp_patch._sharded.tensor import devices_in_use
from dp_patch._transport.link import copy_to
from dp_patch._transport.streams import CurrentStreams

# The patches that only exact calls need, and those that must not outlast one.
first_exact_call = Span()
inside_exact_call = Span()


class CallScope(Scope):
    """The state of one exact call: how it splits, its copies of weights and other tensors, and its log.

    A graph that will run Python code of this call again keeps it, and with it the copies of the weights.

    Attributes:
        dispatch: runs each operator. Whoever judges the call comes in between.
        has_run_unseen_code: it has been :func:`paused`.
        may_move_in_backward: a CPU tensor was moved for an operator that a checkpoint may run again.
    """

    splitter: Splitter
    log: WorkLog
    has_run_unseen_code = False
    may_move_in_backward = False

    def __init__(self, model: Model, record: Record, arguments: Arguments, placement: Placement) -> None:
        devices = placement.devices
        self.splitter = splitter_for(partitioner_for(devices, placement.shares()), placement.dim, arguments)
        self.moves_host_tensors = may_hold_host_tensors(arguments)
        self.dispatch: Callable[..., Any] = dispatch.run_operator

        # What it knows of plain tensors: the weights, what comes from those, all others, and buffers to be filled.
        self.weights = Weights(model, devices, record.channel, placement.no_sync)
        self._copies = Copies()
        self._derived = Derived(self.weights.by_id, self._copies.stamp_of, devices[0])
        self.new_tensors = NewTensors(devices[0])
        self.from_weights = self._derived.from_weights

        self.log = WorkLog(model.source, record.log, self.splitter, self.from_weights)
        self.obstacles = self.log.obstacles
        self._made: dict[Hashable, Any] = {}
        self._entries: list[None] = []  # one for each thread that is inside

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Run this thread's operators in the call, with device 0 as the current one."""
        device_0 = self.splitter.devices[0]
        mode = ExactMode(self)
        devices_in_use.update(self.splitter.devices)
        self._entries.append(None)
        try:
            inside_exact_call.hold(mode)
            with _torch.on_device(device_0):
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
                self.new_tensors.clear()
                self._derived.outdate_all()

    @contextlib.contextmanager
    def resumed(self, streams: CurrentStreams) -> Iterator[None]:
        """Enter the call again on the forward's streams, for code of the forward that a backward runs again."""
        if not self._entries and _torch.current_backward() >= 0:
            _torch.after_backward(self._finish_backward)
        with _as_in_forward(streams), self.active():
            yield

    def _finish_backward(self) -> None:
        """Free the copies of the weights that a recomputation has used, though the graph may live on."""
        if not self._entries:
            self.weights.clear()
            self.log.write()

    def is_weight(self, tensor: Tensor) -> bool:
        return id(tensor) in self.weights.by_id or super().is_weight(tensor)

    def copies(self, tensor: Tensor, partition: Partition, is_cast: bool = False) -> Tensors:
        weights = self.weights
        if id(tensor) in weights.by_id and partition.devices == weights.devices:
            return weights.copies(tensor, partition.device_count, is_cast)

        def repeat_or_send() -> Tensors:
            devices = partition.devices[: partition.device_count]
            repeated = self._derived.repeat(tensor, devices, lambda operand: self.copies(operand, partition))
            return repeated or copy_to(tensor, devices)

        return self._copies.get(tensor, None, partition, repeat_or_send)

    def cut(self, tensor: Tensor, axis: int, partition: Partition) -> Tensors:
        return self._copies.get(tensor, axis, partition, lambda: movement.cut(tensor, axis, partition))

    def once(self, make: Callable[..., Made], *arguments: Hashable) -> Made:
        key = make, arguments
        return self._made.get(key) or self._made.setdefault(key, make(*arguments))  # type: ignore[no-any-return]

    def note_repeatable(self, function: Any, arguments: Any, tensors: Tensors, result: Any) -> None:
        self._derived.note_step(function, arguments, tensors, result)
        self.new_tensors.note_view(function, arguments, result)

    def note_write(self, tensors: Tensors, *, by_unknown_code: bool = False) -> None:
        if by_unknown_code:
            self.new_tensors.forget(tensors)
        # By its memory, which others may share, and by itself, since it may have been given other memory.
        for tensor, storage in zip(tensors, _torch.storage_keys(tensors), strict=True):
            self.weights.note_write(storage, tensor)
            self._copies.note_write(storage, tensor)
            self._derived.note_write(tensor)

    def note_watched(self, tensor: Tensor) -> None:
        self._derived.note_watched(tensor)

    def note_backward(self) -> None:
        """After a backward in mid-call, whose hooks may have edited what we have copied."""
        if _torch.current_backward() < 0:  # and not a checkpoint's, in the middle of the real one
            self.weights.note_backward()
            self._derived.outdate_all()

    def note_host_move(self) -> None:
        # A checkpoint's first run has saved-tensor hooks, or if it is reentrant, no grad mode.
        self.may_move_in_backward |= _torch.has_saved_tensor_hooks() or not torch.is_grad_enabled()

    def note_exchange(self) -> None:
        self.log.counts.exchanges += 1


class ExactMode(TorchFunctionMode):
    """Sees every operator of the thread, so that it can split plain tensors and notice edits of those it has copied."""

    is_paused = False

    def __init__(self, scope: CallScope) -> None:
        self.scope = scope

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return func(*args, **kwargs)
        try:
            return self.scope.dispatch(func, types, args, kwargs, self.scope)
        except RuntimeError as error:
            if not self.scope.moves_host_tensors:
                raise
            args, kwargs = host_operands_moved(error, func, args, kwargs)
        self.scope.note_host_move()
        return self.scope.dispatch(func, types, args, kwargs, self.scope)


def current_mode() -> ExactMode | None:
    """The mode of the exact call that this thread is in."""
    return _torch.function_mode_of(ExactMode)


def current_scope() -> Scope:
    mode = current_mode()
    return OUTSIDE if mode is None or mode.is_paused else mode.scope


def resumption(scope: Scope, devices: Collection[torch.device]) -> Callable[[], _torch.Context]:
    """What brings back this thread's present surroundings in a backward: its exact call, or its streams on these."""
    if isinstance(scope, CallScope):
        return functools.partial(scope.resumed, CurrentStreams(scope.splitter.devices))
    return functools.partial(_as_in_forward, CurrentStreams(devices)) if devices else contextlib.nullcontext


@contextlib.contextmanager
def _as_in_forward(streams: CurrentStreams) -> Iterator[None]:
    """A backward from a tensor subclass runs with the ``__torch_function__`` of all classes off, and so of ours."""
    with _torch.asking_subclasses(), streams.restored():
        yield


@contextlib.contextmanager
def paused(*, changes_no_value: bool = False) -> Iterator[None]:
    """Leave this thread's plain tensors alone, for code that has to run as it is.

    Unless it ``changes_no_value``, the call can then no longer be judged fit for replicas.
    """
    modes = [mode for mode in _torch.function_modes() if type(mode) is ExactMode and not mode.is_paused]
    try:
        for mode in modes:
            mode.is_paused = True
            mode.scope.has_run_unseen_code |= not changes_no_value
        yield
    finally:
        for mode in modes:
            mode.is_paused = False
