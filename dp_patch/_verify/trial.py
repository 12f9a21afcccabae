"""One run of a call, forward and backward, on a copy of the model."""

import contextlib
import functools
import math
import zlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._common.arguments import tensors_among
from dp_patch._common.values import is_tensor
from dp_patch._record import records_around
from dp_patch._replicas.run import jobs
from dp_patch._replicas.tracker import BOOKKEEPING
from dp_patch._verify.arithmetic import Arithmetic, widened
from dp_patch._verify.calls import Call, Run, Visits, visits
from dp_patch._verify.copies import copy_of
from dp_patch._verify.noise import Noise
from dp_patch._verify.trace import Trace, named_modules
from dp_patch._verify.values import flattened, leaves_of

KINDS = ("outputs", "arguments", "state", "draws", "gradients")
_LARGEST_MIX = 256  # as a norm. It keeps float16's gradients between underflow and overflow.

_logged: ContextVar[list[tuple[str, Any]] | None] = ContextVar("logged", default=None)


@dataclass
class Trial:
    """What a run has come to.

    Attributes:
        outputs, arguments, state, gradients: by place, after the run.
        draws: the parameters of the random draws. Their results are replayed, and so hide a difference in these.
        owners: for each place in the state or the gradients, the path of its module.
        is_differentiated: our own backward has run.
        backward_error: why it has not, if it failed.
        was_divided: some part of the model ran on several devices.
    """

    outputs: dict[str, Any] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)
    draws: dict[str, Any] = field(default_factory=dict)
    gradients: dict[str, Any] = field(default_factory=dict)
    owners: dict[str, str] = field(default_factory=dict)
    is_differentiated: bool = False
    backward_error: Exception | None = None
    was_divided: bool = False
    was_exact: bool = False
    visits: Visits = field(default_factory=Visits)

    def results(self) -> Iterator[tuple[str, str, Any]]:
        """Each value, with its kind and its place."""
        return ((kind, place, value) for kind in KINDS for place, value in getattr(self, kind).items())


class CallFailed(Exception):
    """The model's forward or backward has raised ``error``, in a run that had come as far as ``trial``."""

    def __init__(self, error: Exception, trial: Trial) -> None:
        super().__init__(error)
        self.error, self.trial = error, trial


def count_as_output(name: str, value: Any) -> None:
    """Compare a value that the copy hands to its framework, as a step does that logs."""
    if (logged := _logged.get()) is not None:
        logged.append((name, value))


def run_trial(
    call: Call,
    run: Run,
    noise: Noise,
    arithmetic: Arithmetic,
    trace: Trace | None = None,
    *,
    differentiates: bool = True,
) -> Trial:
    """Run the call forward and backward on a copy of the model, and collect what comes of it."""
    model, args, kwargs = copy_of(call.model, call.args, call.kwargs)
    trial, inputs = Trial(), _leaves_behind_arguments(args, kwargs)
    logged: list[tuple[str, Any]] = []
    with contextlib.ExitStack() as stack:
        stack.callback(torch.clear_autocast_cache)  # which would keep the copy's weights
        _set(stack, jobs.observer, functools.partial(_in_replica, trial, noise, arithmetic, trace))
        _set(stack, visits, trial.visits)
        _set(stack, _logged, logged if call.is_exact else None)  # on replicas, an adapter would have to merge them
        stack.enter_context(noise.in_process())
        with _as_call_failed(model, trial):
            if arithmetic.is_wide:
                model, args, kwargs = widened(model, args, kwargs)
                stack.enter_context(torch.autocast(call.devices[0].type, enabled=False))
            given = tensors_among((args, kwargs), in_objects=True)
            nodes = {id(tensor): tensor.grad_fn for tensor in given}
            if trace:
                trace.watch(model)
            with arithmetic.in_thread(), noise.in_thread():
                output = run(model, args, kwargs)
        arguments = {f"argument {key}": value for key, value in (*enumerate(args), *kwargs.items())}
        outputs = {"output": output} | {f"{name} (logged value {n})": value for n, (name, value) in enumerate(logged)}
        _read_gradients(model, inputs, trial)  # of a backward that the call has run by itself
        if differentiates and torch.is_grad_enabled():
            results = outputs | arguments | {place: value for place, _, value in _attributes_of(model)}
            with (
                arithmetic.in_thread(),
                noise.in_thread(is_backward=True),
                torch.autocast(call.devices[0].type, enabled=False),
            ):
                error = _backward(
                    _computed_among(results, nodes), {*map(id, _torch.parameters_of(model)), *map(id, inputs)}
                )
            if error is None:
                trial.is_differentiated = True
                _read_gradients(model, inputs, trial)
            elif not any(map(is_tensor, trial.gradients.values())):
                trial.backward_error = error
    for values, found in ((outputs, trial.outputs), (arguments, trial.arguments), (noise.parameters(), trial.draws)):
        found.update(item for place, value in values.items() for item in flattened(place, value))
    _read_state(model, trial)
    return trial


def _leaves_behind_arguments(args: Any, kwargs: Any) -> list[Tensor]:
    tensors = tensors_among((args, kwargs), in_objects=True)
    return [(_torch.leaves_behind([tensor]) or [tensor])[0] for tensor in tensors if tensor.requires_grad]


def _set(stack: contextlib.ExitStack, variable: ContextVar[Any], value: Any) -> None:
    stack.callback(variable.reset, variable.set(value))


@contextlib.contextmanager
def _as_call_failed(model: nn.Module, trial: Trial) -> Iterator[None]:
    """Tell the model's errors from ours. Either way, note how the call has run."""
    try:
        yield
    except Exception as error:
        if _torch.is_out_of_memory(error):
            raise
        raise CallFailed(error.with_traceback(None), trial) from None
    finally:
        logs = [record.log for record in records_around(model)]
        trial.was_exact = any(log.exact_calls for log in logs)
        trial.was_divided |= trial.was_exact


def _in_replica(
    trial: Trial,
    noise: Noise,
    arithmetic: Arithmetic,
    trace: Trace | None,
    rank: int,
    replicas: int,
    job: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    trial.was_divided = True
    with (
        arithmetic.in_thread(),
        noise.in_thread(rank, replicas),
        trace.replica(rank) if trace else contextlib.nullcontext(),
    ):
        return job(*args, **kwargs)


def _computed_among(values: dict[str, Any], nodes: dict[int, Any]) -> dict[str, Tensor]:
    """The tensors to which the call has given a graph. ``nodes`` has those that the arguments had before, by id."""
    leaves = (leaf for named in values.items() for leaf in leaves_of(*named))
    tensors = {place: leaf for place, leaf in leaves if is_tensor(leaf) and leaf.requires_grad}
    return {place: tensor for place, tensor in tensors.items() if tensor.grad_fn is not nodes.get(id(tensor))}


def _backward(results: dict[str, Tensor], copied_ids: set[int]) -> Exception | None:
    """Differentiate a random mix of the results, and return the error if that fails.

    A plain sum has no gradient after a softmax or a norm. Each result weighs the same, or logits would drown a loss.
    """
    terms, largest = [], max((result.numel() for result in results.values()), default=0)
    for place, result in results.items():
        with _torch.outside_dispatch_modes():
            generator = torch.Generator().manual_seed(zlib.crc32(place.encode()))
            mix = torch.randn(result.shape, generator=generator, dtype=torch.float32, device="cpu")
            mix *= min(math.sqrt(largest), _LARGEST_MIX) / math.sqrt(result.numel() or 1)
        dense = result if result.layout is torch.strided else result.to_dense()
        terms.append((dense * mix.to(dense)).sum().real)
    try:
        if terms:
            with _sparing_leaves(terms, copied_ids):
                torch.autograd.backward(terms, retain_graph=True)
    except Exception as error:  # a program that never differentiates this output need not be able to
        if _torch.is_out_of_memory(error):
            raise
        return error.with_traceback(None)
    return None


@contextlib.contextmanager
def _sparing_leaves(roots: list[Tensor], copied_ids: set[int]) -> Iterator[None]:
    """Keep the gradients of leaves that were not copied, such as a global teacher's weights, as they are."""
    leaves = [leaf for leaf in _torch.leaves_behind(roots) if id(leaf) not in copied_ids]
    earlier = [leaf.grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        yield
    finally:
        for leaf, gradient in zip(leaves, earlier, strict=True):
            leaf.grad = gradient


def _attributes_of(model: nn.Module) -> Iterator[tuple[str, str, Any]]:
    """The place, the module's path and the value of each plain attribute."""
    for path, module in named_modules(model):
        for name, value in list(vars(module).items()):
            if name not in BOOKKEEPING:
                yield _torch.dotted(path, name), path, value


def _read_state(model: nn.Module, trial: Trial) -> None:
    tensors = [
        (_torch.dotted(path, name), path, tensor)
        for path, module in named_modules(model)
        for name, tensor in _torch.own_weights(module).items()
    ]
    for name, path, value in (*tensors, *_attributes_of(model)):
        for place, item in flattened(name, value):
            trial.state[place], trial.owners[place] = item, path


def _read_gradients(model: nn.Module, inputs: Sequence[Tensor], trial: Trial) -> None:
    for path, module in named_modules(model):
        for name, weight in _torch.own_weights(module, [_torch.PARAMETERS]).items():
            trial.gradients.update(flattened(_torch.dotted(path, name), weight.grad))
    for number, tensor in enumerate(inputs):
        trial.gradients.update(flattened(f"input {number}", tensor.grad))
