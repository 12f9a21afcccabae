"""One run of a call, forward and backward, on a copy of the model."""

import contextlib
import functools
import math
import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._common.arguments import Arguments, tensors_among
from dp_patch._common.snapshot import Generators
from dp_patch._common.values import MISSING, is_tensor
from dp_patch._patching import AnyFunction
from dp_patch._record import records_around
from dp_patch._replicas.run import jobs
from dp_patch._replicas.tracker import BOOKKEEPING
from dp_patch._verify import copies, trace
from dp_patch._verify.calls import ComparedCall, keep_on_one_device, wrappers_in
from dp_patch._verify.operators import WithoutDropout
from dp_patch._verify.values import TOLERANCE, frozen_leaves, gap_between, has_no_numbers, leaves_of
from dp_patch._wrapper import ways, without_wrapper

TRACED_SEED = 1  # a run with this one has a hook on every module
_LARGEST_MIX = 256  # as a norm. It keeps float16's gradients between underflow and overflow.


class Place(NamedTuple):
    """Where a result lies. Its kind is "outputs", "arguments", "state" or "gradients"."""

    kind: str
    name: str
    module: str = ""  # the path of its owner

    def __str__(self) -> str:
        return f"the gradient of `{self.name}`" if self.kind == "gradients" else f"`{self.name}`"


Results = dict[Place, Any]


class Trial:
    """Runs the call when it is made, and leaves the random generators as they were, so that all runs draw alike.

    Args:
        seed: with one, the copy is converted to float64. See :func:`copies.in_float64`.

    Attributes:
        results: as they were after the run.
        made: the places of the results that the call has made or changed.
        backward_error: why our own backward has failed, if it has.
        was_divided: some part of the model has run on several devices.
        calls_kept: in a run on one device, how many calls would have gone to several.
    """

    def __init__(self, call: ComparedCall, *, on_all: bool, seed: int | None = None) -> None:
        self.backward_error: Exception | None = None
        self.was_divided = False
        stack = contextlib.ExitStack()
        self._operators = functools.partial(WithoutDropout, call.placement.devices, seed is not None, stack)
        device_0 = call.placement.devices[0]

        model, arguments = copies.copy_of(call)
        given = tensors_among(arguments, in_objects=True)
        inputs = [(_torch.leaves_behind([tensor]) or [tensor])[0] for tensor in given if tensor.requires_grad]
        with stack:
            stack.callback(Generators(*call.placement.devices).restore)
            stack.callback(torch.clear_autocast_cache)  # which would keep the copy's weights
            stack.callback(jobs.observer.reset, jobs.observer.set(self._run_replica))
            if seed is not None:
                arguments = copies.in_float64(model, arguments, seed)
                stack.enter_context(torch.autocast(device_0.type, enabled=False))
            before = _frozen(_state_of(model, arguments))
            self.trace = trace.Trace(model if seed == TRACED_SEED else nn.Module(), device_0)
            stack.enter_context(without_wrapper.sharing(on_all))
            kept = [] if on_all else keep_on_one_device(model, stack)
            with self._operators():
                output = call.run(model, arguments)
            self.calls_kept = len(kept)
            self.trace.note_draws()
            results = {Place("outputs", "output"): output} | _state_of(model, arguments)
            self.results = _frozen(results | _gradients_of(model, inputs))  # the call may have run a backward itself
            if torch.is_grad_enabled():
                with torch.autocast(device_0.type, enabled=False), self._operators():
                    self._backward(results, [*_torch.parameters_of(model), *inputs])
                if self.backward_error is None:
                    self.results |= _frozen(_gradients_of(model, inputs))

        self.made = [place for place, value in self.results.items() if gap_between(value, before.get(place), 0)]
        self.was_exact = any(record.log.exact_calls for record in records_around(model))
        # A wrapper with steps of its own may run its replicas by means that we cannot see.
        self.was_divided |= self.was_exact or (on_all and any(map(ways.has_own_steps, wrappers_in(model))))

    def _run_replica(self, rank: int, count: int, job: AnyFunction, /, *args: Any, **kwargs: Any) -> Any:
        self.was_divided = True
        trace.is_later_replica.set(rank > 0)
        with self._operators():
            return job(*args, **kwargs)

    def _backward(self, results: Results, copied: list[Tensor]) -> None:
        """Differentiate a random mix of the results. A plain sum has no gradient after a softmax or a norm."""
        leaves = (leaf for place, value in results.items() for leaf in leaves_of(place.name, value))
        computed = {name: leaf for name, leaf in leaves if is_tensor(leaf) and leaf.grad_fn is not None}
        terms = []
        for name, tensor in computed.items():
            with _torch.outside_dispatch_modes():
                generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
                mix = torch.randn(tensor.shape, generator=generator, dtype=torch.float32, device="cpu")
                mix *= _LARGEST_MIX / math.sqrt(tensor.numel() or 1)  # or logits would drown a loss
            terms.append((tensor.to_dense() * mix.to(tensor)).sum().real)
        # What was not copied, such as a global teacher's weights, keeps its gradients.
        own = set(map(id, copied))
        foreign = {leaf: leaf.grad for leaf in _torch.leaves_behind(terms) if id(leaf) not in own}
        try:
            for leaf in foreign:
                leaf.grad = None
            if terms:
                torch.autograd.backward(terms, retain_graph=True)
        except Exception as error:  # a program that never differentiates this output need not be able to
            if _torch.is_out_of_memory(error):
                raise
            self.backward_error = error.with_traceback(None)
        finally:
            for leaf, gradient in foreign.items():
                leaf.grad = gradient


class Pair:
    """Two runs. The first is on one device.

    Attributes:
        gaps: the places at which they differ, each with the size of that.
        blank: the results of the first that are all NaN or infinite. A placeholder that it did not make is none.
    """

    def __init__(self, expected: Trial, got: Trial, tolerance: float = TOLERANCE) -> None:
        if got.backward_error and not expected.backward_error:
            raise got.backward_error
        self.expected = expected
        self.got = got
        lacks_gradients = expected.backward_error and not got.backward_error
        self.gaps = {
            place: gap
            for place in expected.results | got.results
            if not (lacks_gradients and place.kind == "gradients") and (gap := gap_between(*self.at(place), tolerance))
        }
        self.blank = [place for place in expected.made if has_no_numbers(expected.results[place])]

    def at(self, place: Place) -> tuple[Any, Any]:
        """What was got, and what was expected. Zeros, which stock gives an unused weight, count as no gradient."""
        value = self.got.results.get(place, MISSING)
        expected = self.expected.results.get(place, MISSING)
        if place.kind == "gradients" and expected is None and is_tensor(value):
            return value, torch.zeros_like(value)
        return value, expected


def _state_of(model: nn.Module, arguments: Arguments) -> Results:
    """All that a call may edit: its arguments, and the model's weights and attributes."""
    state = {
        Place("arguments", f"argument {key}"): value
        for key, value in (*enumerate(arguments.args), *arguments.kwargs.items())
    }
    for path, module in trace.named_modules(model):
        for name, value in (_torch.own_weights(module) | vars(module)).items():
            if name not in BOOKKEEPING:
                state[Place("state", _torch.dotted(path, name), path)] = value
    return state


def _gradients_of(model: nn.Module, inputs: list[Tensor]) -> Results:
    gradients = {Place("gradients", f"input {number}"): tensor.grad for number, tensor in enumerate(inputs)}
    for path, module in trace.named_modules(model):
        for name, weight in _torch.own_weights(module, [_torch.PARAMETERS]).items():
            gradients[Place("gradients", _torch.dotted(path, name), path)] = weight.grad
    return gradients


def _frozen(values: Results) -> Results:
    return {
        place._replace(name=name): leaf
        for place, value in values.items()
        for name, leaf in frozen_leaves(place.name, value)
    }
