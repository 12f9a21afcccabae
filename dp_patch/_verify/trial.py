"""One run of a call, forward and backward, on a copy of the model."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._common.arguments import tensors_among
from dp_patch._replicas.pool import pools_around
from dp_patch._replicas.run import jobs
from dp_patch._replicas.tracker import BOOKKEEPING
from dp_patch._verify.calls import Call, Run
from dp_patch._verify.copies import copy_of
from dp_patch._verify.noise import Noise
from dp_patch._verify.trace import Trace, named_modules
from dp_patch._verify.values import TOLERANCES, flattened

# In units of the last place. A narrow type needs only some of its weights rounded the other way.
_NUDGE, _NARROW_NUDGE = 4, 0.25


@dataclass
class Trial:
    """What a run has come to.

    Attributes:
        outputs, state, gradients: by place.
        owners: for each place in the state or the gradients, the path of its module.
        backward_error: why there are no gradients, if backward failed.
    """

    outputs: dict[str, Any] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)
    gradients: dict[str, Any] = field(default_factory=dict)
    owners: dict[str, str] = field(default_factory=dict)
    backward_error: Exception | None = None
    was_exact: bool = False


def run_trial(
    call: Call, run: Run, noise: Noise, trace: Trace | None = None, nudge: torch.dtype | None = None
) -> Trial:
    """``nudge`` changes the weights in that dtype's last digit, which shows how much rounding matters to the model."""
    model, args, kwargs = copy_of(call.model, call.args, call.kwargs)
    if nudge:
        _nudge(model, nudge)
    if trace:
        trace.watch(model)
    given = [tensor for tensor in tensors_among((args, kwargs)) if tensor.requires_grad]
    trial, inputs = Trial(), [(_torch.leaves_behind([tensor]) or [tensor])[0] for tensor in given]
    token = jobs.observer.set(functools.partial(_in_replica, noise, trace))
    try:
        with noise.in_process():
            with noise.in_thread():
                output = run(model, args, kwargs)
            if trace:
                trace.stop()
            if all(weight.grad is None for weight in model.parameters()):  # or the call has run its own backward
                with noise.in_thread(only_dropout=True), torch.autocast(call.devices[0].type, enabled=False):
                    trial.backward_error = _backward(output, {*map(id, model.parameters()), *map(id, inputs)})
    finally:
        jobs.observer.reset(token)
        torch.clear_autocast_cache()  # which would keep the copy's weights
    trial.was_exact = any(pool.log.exact_calls for pool in pools_around(model))
    trial.outputs.update(flattened("output", output))
    _read_model(model, trial)
    for number, tensor in enumerate(inputs):
        trial.gradients.update(flattened(f"input {number}", tensor.grad))
    return trial


def _in_replica(
    noise: Noise, trace: Trace | None, rank: int, replicas: int, run: Any, /, *args: Any, **kwargs: Any
) -> Any:
    with noise.in_thread(rank, replicas), trace.replica(rank) if trace else contextlib.nullcontext():
        return run(*args, **kwargs)


def _nudge(model: nn.Module, precision: torch.dtype) -> None:
    generator, digit = torch.Generator().manual_seed(0), torch.finfo(precision)
    size = digit.eps * (_NUDGE if digit.bits >= 32 else _NARROW_NUDGE)
    for weight in model.parameters():
        if weight.dtype in TOLERANCES and weight.layout is torch.strided and not _torch.is_uninitialized(type(weight)):
            factors = torch.randn(weight.shape, generator=generator, dtype=torch.float64, device="cpu") * size + 1
            weight.data.copy_(factors.mul_(weight.data.cpu()))


def _backward(output: Any, own: set[int]) -> Exception | None:
    """Of a random mix of the outputs. Their plain sum has no gradient after a softmax or a norm."""
    generator, terms = torch.Generator().manual_seed(0), []
    for result in tensors_among(output, in_objects=True):
        if result.requires_grad and result.layout is torch.strided and not result.is_nested:
            with _torch.outside_dispatch_modes():
                mix = torch.randn(result.shape, generator=generator, dtype=torch.float32, device="cpu")
            terms.append((result * mix.to(result.device) if result.ndim else result).sum().real)
    try:
        if terms and torch.is_grad_enabled():
            with _sparing_leaves(terms, own):
                torch.autograd.backward(terms, retain_graph=True)
    except Exception as error:  # a program that never differentiates this output need not be able to
        if _torch.is_out_of_memory(error):
            raise
        return error.with_traceback(None)
    return None


@contextlib.contextmanager
def _sparing_leaves(roots: list[Tensor], own: set[int]) -> Iterator[None]:
    """The copy may use tensors that were not copied, such as a global teacher's weights."""
    leaves = [leaf for leaf in _torch.leaves_behind(roots) if id(leaf) not in own]
    earlier = [leaf.grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        yield
    finally:
        for leaf, gradient in zip(leaves, earlier, strict=True):
            leaf.grad = gradient


def _read_model(model: nn.Module, trial: Trial) -> None:
    for path, module in named_modules(model):
        weights = dict(module.named_parameters(recurse=False))
        attributes = {name: value for name, value in vars(module).items() if name not in BOOKKEEPING}
        state = {**weights, **dict(module.named_buffers(recurse=False)), **attributes}
        gradients = {name: weight.grad for name, weight in weights.items()}
        for values, found in ((state, trial.state), (gradients, trial.gradients)):
            for name, value in values.items():
                for place, item in flattened(f"{path}.{name}".lstrip("."), value):
                    found[place], trial.owners[place] = item, path
