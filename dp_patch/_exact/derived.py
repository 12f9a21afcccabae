"""Views of weights, and tensors that are computed from weights alone.

The model gets them on device 0, as always. When the other devices need one, they repeat its steps on their copies of
the weights. So nothing is sent in mid-forward, and their gradients come back with those of the weights.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._sharded.operands import replace
from dp_patch._sharded.partition import Devices
from dp_patch._transport.streams import CurrentStreams

CopiesOf = Callable[[Tensor], Sequence[Tensor]]  # gives a plain tensor on each of some devices

_LONGEST_CHAIN = 24  # of steps. Beyond it, sending the result is cheaper than repeating them all.


class _Slot(int):
    """Stands for an operand among a step's arguments, which must not keep it alive."""


@dataclass(eq=False, slots=True)
class _Step:
    """One operator that has run on device 0.

    Attributes:
        sources: for each operand, how it was derived, or else the tensor itself.
        states: the operands' at the time.
        time: how many writes had been noted by then.
        repeated: its results, by the devices on which it has been repeated.
    """

    function: Any
    arguments: Any
    sources: Sequence["Tensor | _Result"]
    states: Sequence[Any]
    settings: Any
    with_grad: bool
    time: int
    depth: int
    repeated: dict[Devices, Sequence[Any]] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class _Watch:
    """Who could look at a derived tensor's gradient. A graph keeps this, and none of the steps.

    Attributes:
        may_have_hooks: the user has had the chance to put one on it.
    """

    tensor: "weakref.ref[Tensor]"
    may_have_hooks: bool = False

    def may_be_seen(self) -> bool:
        return self.may_have_hooks or self.tensor() is not None


@dataclass(eq=False, slots=True)
class _Result:
    """One tensor that a step has returned.

    Attributes:
        index: its place among them, if there were several.
        form: its shape and dtype.
    """

    step: _Step
    index: int | None
    watch: _Watch
    state: Any
    form: tuple[torch.Size, torch.dtype]


class Derived:
    """How the plain tensors of one call were derived.

    Attributes:
        from_weights: the ids of the weights, and of the live tensors that come from those alone.
    """

    def __init__(self, weights: Iterable[int], device_0: torch.device) -> None:
        self.from_weights, self._device_0 = set(weights), device_0
        self._results: dict[int, _Result] = {}  # by the id of their tensor
        self._last_writes: dict[int | None, int] = {}  # by storage
        self._time = self._valid_from = 0

    def note_step(self, function: Any, arguments: Any, operands: Sequence[Tensor], returned: Any) -> None:
        results: list[Any] = (
            [(None, returned)]
            if type(returned) is Tensor
            else list(enumerate(returned))
            if type(returned) is tuple
            else []
        )
        results = [
            (index, result)
            for index, result in results
            if type(result) is Tensor and id(result) not in map(id, operands)
        ]
        is_from_weights = any(id(operand) in self.from_weights for operand in operands)
        if not results or _torch.is_transforming() or any(result.device != self._device_0 for _, result in results):
            return
        # Of another tensor, only a view that has all of it is worth repeating, and only to save on gradients.
        if not (is_from_weights or (results[0][1].requires_grad and results[0][1].numel() >= operands[0].numel())):
            return
        sources = [self._intact_result(operand) or operand for operand in operands]
        depth = 1 + max((source.step.depth for source in sources if type(source) is _Result), default=0)
        if depth > _LONGEST_CHAIN:
            return
        slots = map(_Slot, range(len(operands)))
        arguments = replace(arguments, Tensor, lambda _: next(slots))
        states = list(map(_state_of, operands))
        step = _Step(function, arguments, sources, states, self._settings(), torch.is_grad_enabled(), self._time, depth)
        for index, result in results:
            key = id(result)
            reference = weakref.ref(result, functools.partial(_forget, self._results, self.from_weights, key))
            self._results[key] = _Result(
                step, index, _Watch(reference), _state_of(result), (result.shape, result.dtype)
            )
            if is_from_weights:
                self.from_weights.add(key)

    def note_watched(self, tensor: Tensor) -> None:
        if result := self._results.get(id(tensor)):
            result.watch.may_have_hooks = True

    def note_write(self, storage: int | None, tensor: Tensor) -> None:
        if self._results:
            self._time += 1
            self._last_writes[storage] = self._time
            if result := self._results.get(id(tensor)):
                result.watch.may_have_hooks = True  # an unknown operator may have done anything
                if _state_of(tensor) != result.state:
                    self.from_weights.discard(id(tensor))

    def outdate_all(self) -> None:
        """Before code runs, or after it has, whose edits and hooks we do not see."""
        self._time = self._valid_from = self._time + 1
        for result in list(self._results.values()):
            result.watch.may_have_hooks = True
            result.step.repeated.clear()

    def repeat(self, tensor: Tensor, devices: Devices, copies_of: CopiesOf) -> Sequence[Tensor] | None:
        """The tensor on each of these devices, without sending it. None if its steps cannot be repeated."""
        result = self._intact_result(tensor)
        if result is None or result.watch.may_have_hooks:
            return None
        with_graph = tensor.requires_grad and torch.is_grad_enabled()
        # A loop makes a new view at each turn, with a gradient as large as the weight. If the devices' ways back met
        # at each, those would pile up on the device that is ahead. So device 0 gets a view of its own too.
        is_apart = with_graph and _torch.base_of(tensor).is_leaf
        ranks = slice(0 if is_apart else 1, len(devices))
        repeated = self._repeat(result, devices[ranks], lambda operand: copies_of(operand)[ranks])
        if repeated is None:
            return None
        if is_apart:
            return [_Repeated.apply(result.watch, tensor, own)[0] for own in repeated]
        if with_graph:
            return _Repeated.apply(result.watch, tensor, tensor, *repeated)  # type: ignore[no-any-return]
        return [copy.detach() for copy in (tensor, *repeated)]

    def _repeat(self, result: _Result, devices: Devices, copies_of: CopiesOf) -> Sequence[Tensor] | None:
        step = result.step
        if devices not in step.repeated:
            if step.settings != self._settings():
                return None
            with torch.set_grad_enabled(step.with_grad):
                columns = [
                    self._operand(*pair, step, devices, copies_of)
                    for pair in zip(step.sources, step.states, strict=True)
                ]
                if any(column is None for column in columns):
                    return None
                with _unseen_by_checkpoints(columns) if step.with_grad else contextlib.nullcontext():
                    rows = zip(zip(*columns, strict=True), devices, strict=True)
                    step.repeated[devices] = _torch.in_turn(devices, (self._run(step, *row) for row in rows))
        others = [each if result.index is None else each[result.index] for each in step.repeated[devices]]
        # A step may name its device, or follow a default that has changed since.
        forms = [(other.device, other.shape, other.dtype) for other in others]
        return others if forms == [(device, *result.form) for device in devices] else None

    def _operand(self, source: Tensor | _Result, state: Any, step: _Step, devices: Devices, copies_of: CopiesOf) -> Any:
        """One operand of the step as it was, on each of these devices. None if that cannot be had."""
        tensor: Any = source
        if type(source) is _Result and (tensor := source.watch.tensor()) is None:
            return None if source.watch.may_have_hooks else self._repeat(source, devices, copies_of)
        if not self._is_unchanged(tensor, state, step.time) or tensor.layout is not torch.strided:
            return None
        if tensor.device != self._device_0:
            return None if tensor.ndim else [tensor] * len(devices)
        return copies_of(tensor)

    def _run(self, step: _Step, operands: Sequence[Tensor], device: torch.device) -> Any:
        def local(value: Any) -> Any:
            return operands[value] if type(value) is _Slot else device if value == self._device_0 else value

        args, kwargs = replace(step.arguments, (_Slot, torch.device), local)
        return step.function(*args, **kwargs)

    def _intact_result(self, tensor: Tensor) -> _Result | None:
        result = self._results.get(id(tensor))
        return result if result and self._is_unchanged(tensor, result.state, result.step.time) else None

    def _is_unchanged(self, tensor: Tensor, state: Any, time: int) -> bool:
        if time < self._valid_from or _state_of(tensor) != state:
            return False
        return time == self._time or self._last_writes.get(_torch.storage_key(tensor), 0) <= time

    def _settings(self) -> Any:
        return _torch.autocast_state(self._device_0.type), torch.is_inference_mode_enabled()


def _state_of(tensor: Tensor) -> tuple[int, bool]:
    return _torch.version(tensor), tensor.requires_grad


def _forget(results: dict[int, _Result], from_weights: set[int], key: int, dead: object) -> None:
    results.pop(key, None)
    from_weights.discard(key)


def _unseen_by_checkpoints(columns: Sequence[Sequence[Tensor]]) -> contextlib.AbstractContextManager[Any]:
    """A recomputation must save the same tensors as its forward, and may find the steps repeated already."""
    operands = {id(operand) for column in columns for operand in column}

    def pack(tensor: Tensor) -> Tensor:
        """An operand may yet be given other memory. A result would keep its own graph alive."""
        return tensor if id(tensor) in operands else tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)


class _Repeated(_torch.OwnFunction):
    """Each device's gradient of a derived tensor goes back through that device's own steps.

    But whoever still holds the tensor, or has put a hook on it, must see all of its gradient. Then they add up there.
    """

    @staticmethod
    def forward(ctx: Any, watch: _Watch, derived: Tensor, *copies: Tensor) -> tuple[Tensor, ...]:
        ctx.watch, ctx.device_0 = watch, derived.device
        ctx.streams = CurrentStreams(tensor.device for tensor in (derived, *copies))
        ctx.set_materialize_grads(False)
        return tuple(map(Tensor.detach, copies))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        terms = [gradient for gradient in gradients if gradient is not None]
        if not (terms and ctx.watch.may_be_seen()):
            return None, None, *gradients
        with ctx.streams.restored():
            total = functools.reduce(torch.add, [term.to(ctx.device_0) for term in terms])
        return None, total, *[None] * len(gradients)
