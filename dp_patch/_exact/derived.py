"""Views of weights, and tensors that are computed from weights alone.

The model gets them on device 0, as always. When the other devices need one, they repeat its steps on their copies of
the weights. So nothing is sent in mid-forward, and their gradients come back with those of the weights. In any doubt
the tensor is sent like every other.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._exact.copies import Stamp
from dp_patch._sharded.operands import replace
from dp_patch._sharded.partition import Devices, Tensors
from dp_patch._transport.streams import CurrentStreams

CopiesOf = Callable[[Tensor], Tensors]  # gives a plain tensor on each of some devices

_LONGEST_CHAIN = 24  # of steps. Beyond it, sending the result is cheaper than repeating them all.


class _Operand:
    """Stands for each tensor among a step's arguments, which must not keep it alive."""


class _Step(NamedTuple):
    """One operator that has run on device 0.

    Attributes:
        sources: for each operand, how it was derived or else the tensor itself, and its stamp at the time.
        repeated: its results, by the devices on which it has been repeated.
    """

    function: Any
    arguments: Any
    sources: list[tuple["Tensor | _Result", Stamp]]
    settings: Any
    with_grad: bool
    depth: int
    repeated: dict[Devices, Sequence[Any]]


@dataclass(eq=False, slots=True)
class _Watch:
    """Who could look at a derived tensor's gradient. A graph keeps this, and none of the steps.

    Attributes:
        may_have_hooks: the user has had the chance to put one on it, or to edit it unseen.
    """

    tensor: "weakref.ref[Tensor]"
    may_have_hooks: bool = False


class _Result(NamedTuple):
    """One tensor that a step has returned, with its place among them, and its shape and dtype."""

    step: _Step
    place: int
    watch: _Watch
    stamp: Stamp
    form: tuple[torch.Size, torch.dtype]


class Derived:
    """How the plain tensors of one call were derived.

    Attributes:
        from_weights: the ids of the weights, and of the live tensors that come from those alone.
    """

    def __init__(self, weights: Iterable[int], stamp_of: Callable[[Tensor], Stamp], device_0: torch.device) -> None:
        self.from_weights = set(weights)
        self._stamp_of = stamp_of
        self._device_0 = device_0
        self._results: dict[int, _Result] = {}  # by the id of their tensor

    def note_step(self, function: Any, arguments: Any, operands: Tensors, returned: Any) -> None:
        """For an operator that each device could run for itself."""
        is_from_weights = not self.from_weights.isdisjoint(map(id, operands))
        step = None
        for place, tensor in enumerate(_as_tuple(returned)):
            key = id(tensor)
            if type(tensor) is not Tensor or key in map(id, operands) or tensor.device != self._device_0:
                return
            # Of another tensor, only a view that has all of it is worth repeating, and only to save on gradients.
            if not (is_from_weights or (tensor.requires_grad and tensor.numel() >= operands[0].numel())):
                return
            if step is None:
                sources = [(self._intact_result(operand) or operand, self._stamp_of(operand)) for operand in operands]
                depth = 1 + max((source.step.depth for source, _ in sources if type(source) is _Result), default=0)
                if depth > _LONGEST_CHAIN or _torch.is_transforming():
                    return
                arguments = replace(arguments, Tensor, lambda _: _Operand())
                step = _Step(function, arguments, sources, self._settings(), torch.is_grad_enabled(), depth, {})
            watch = _Watch(weakref.ref(tensor, functools.partial(_forget, self._results, self.from_weights, key)))
            self._results[key] = _Result(step, place, watch, self._stamp_of(tensor), (tensor.shape, tensor.dtype))
            if is_from_weights:
                self.from_weights.add(key)

    def note_watched(self, tensor: Tensor) -> None:
        if result := self._results.get(id(tensor)):
            result.watch.may_have_hooks = True

    def note_write(self, tensor: Tensor) -> None:
        if result := self._results.get(id(tensor)):
            result.watch.may_have_hooks = True  # an unknown operator may have done anything
            # One that it has only read must go on counting, or a recomputation would split other tensors.
            if self._stamp_of(tensor)[:2] != result.stamp[:2]:
                self.from_weights.discard(id(tensor))

    def outdate_all(self) -> None:
        """Before code runs, or after it has, whose edits and hooks we do not see."""
        for result in list(self._results.values()):
            result.watch.may_have_hooks = True
            result.step.repeated.clear()

    def repeat(self, tensor: Tensor, devices: Devices, copies_of: CopiesOf) -> Tensors | None:
        """The tensor on each of these devices, without sending it. None if its steps cannot be repeated."""
        result = self._intact_result(tensor)
        if result is None:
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

    def _repeat(self, result: _Result, devices: Devices, copies_of: CopiesOf) -> Tensors | None:
        step = result.step
        if result.watch.may_have_hooks:
            return None
        if devices not in step.repeated:
            if step.settings != self._settings():
                return None
            with torch.set_grad_enabled(step.with_grad):
                columns = [self._operand(source, stamp, devices, copies_of) for source, stamp in step.sources]
                if any(column is None for column in columns):
                    return None
                step.repeated[devices] = self._run(step, columns, devices)
        tensors = [_as_tuple(returned)[result.place] for returned in step.repeated[devices]]
        # A step may name its device, or follow a default that has changed since.
        forms = [(tensor.device, tensor.shape, tensor.dtype) for tensor in tensors]
        return tensors if forms == [(device, *result.form) for device in devices] else None

    def _operand(self, source: Tensor | _Result, stamp: Stamp, devices: Devices, copies_of: CopiesOf) -> Any:
        """One operand of a step as it was, on each of these devices. None if that cannot be had."""
        tensor: Any = source
        if type(source) is _Result and (tensor := source.watch.tensor()) is None:
            return self._repeat(source, devices, copies_of)
        if self._stamp_of(tensor) != stamp or tensor.layout is not torch.strided:
            return None
        if tensor.device != self._device_0:  # as a CPU tensor that serves as a number
            return None if tensor.ndim else [tensor] * len(devices)
        return copies_of(tensor)

    def _run(self, step: _Step, columns: Sequence[Tensors], devices: Devices) -> list[Any]:
        """Run a step on each device. A column has one operand for all of them."""
        all_operands = {id(operand) for column in columns for operand in column}

        def pack(tensor: Tensor) -> Tensor:
            """An operand may yet be given other memory. A result would keep its own graph alive."""
            return tensor if id(tensor) in all_operands else tensor.detach()

        def run_on(device: torch.device, *operands: Tensor) -> Any:
            remaining = iter(operands)
            arguments = replace(step.arguments, _Operand, lambda _: next(remaining))
            args, kwargs = replace(arguments, torch.device, lambda own: device if own == self._device_0 else own)
            return step.function(*args, **kwargs)

        # Hooks of our own hide what they save from a checkpoint, whose recomputation may find them repeated already.
        hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
        with hooks if step.with_grad else contextlib.nullcontext():
            return _torch.in_turn(devices, map(run_on, devices, *columns))

    def _intact_result(self, tensor: Tensor) -> _Result | None:
        result = self._results.get(id(tensor))
        return result if result and not result.watch.may_have_hooks and self._stamp_of(tensor) == result.stamp else None

    def _settings(self) -> Any:
        return _torch.autocast_state(self._device_0.type), torch.is_inference_mode_enabled()


def _as_tuple(returned: Any) -> tuple[Any, ...]:
    return returned if type(returned) is tuple else (returned,)


def _forget(results: dict[int, _Result], from_weights: set[int], key: int, dead: object) -> None:
    results.pop(key, None)
    from_weights.discard(key)


class _Repeated(_torch.OwnFunction):
    """Each device's gradient of a derived tensor goes back through that device's own steps.

    But whoever still holds the tensor, or has put a hook on it, must see all of its gradient. Then they add up there.
    """

    @staticmethod
    def forward(ctx: Any, watch: _Watch, derived: Tensor, *copies: Tensor) -> tuple[Tensor, ...]:
        ctx.watch = watch
        ctx.device_0 = derived.device
        ctx.streams = CurrentStreams(tensor.device for tensor in (derived, *copies))
        ctx.set_materialize_grads(False)
        return tuple(map(Tensor.detach, copies))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        terms = [gradient for gradient in gradients if gradient is not None]
        may_be_seen = ctx.watch.may_have_hooks or ctx.watch.tensor() is not None
        if not (terms and may_be_seen):
            return None, None, *gradients
        with ctx.streams.restored():
            total = functools.reduce(torch.add, [term.to(ctx.device_0) for term in terms])
        return None, total, *[None] * len(gradients)
