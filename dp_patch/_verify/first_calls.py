"""``--verify``: the first call of each kind is compared before it runs.

Another kind of call runs other code: training after an evaluation, another method, another way to the devices.
Calls know nothing of this file. It wraps the functions through which they reach several devices.
"""

import sys
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from dp_patch import _torch
from dp_patch._common import options, warnings
from dp_patch._common.arguments import Arguments
from dp_patch._common.placement import Placement
from dp_patch._exact.model import Model
from dp_patch._exact.scope import current_mode
from dp_patch._patching import AnyFunction, Patches, Span
from dp_patch._replicas.running import current_replica
from dp_patch._verify.calls import ComparedCall, as_learned, call_of, wrap_ways_to_devices
from dp_patch._verify.check import check
from dp_patch._wrapper import forward, methods, ways, without_wrapper

# The one name of torch that it patches is in the table of patches, since `disable()` has to restore that.
started = Span()
patches = Patches()
has_verified = False

_seen: weakref.WeakKeyDictionary[nn.Module, set[Hashable]] = weakref.WeakKeyDictionary()


def start() -> None:
    """Turn ``--verify`` on for the rest of the process."""
    wrap_ways_to_devices(patches, _run_on_devices)
    patches.wrap(without_wrapper, "share_out", _share_out)
    started.hold()


@_torch.hidden_from_compiler
def call_wrapper(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Replace ``DataParallel.__call__``, for the subclasses whose own forward or steps may never come by ours."""
    if _is_watching() and ways.overrides(wrapper, "forward", *ways.STEPS):
        _verify_if_first(wrapper.module, call_of(wrapper, Arguments(args, kwargs)))
    return super(_torch.DataParallel, wrapper).__call__(*args, **kwargs)


def _run_on_devices(
    wrapped: AnyFunction,
    model: nn.Module,
    arguments: Arguments,
    placement: Placement,
    way: ways.Way,
    **step: Any,
) -> Any:
    if _is_watching():
        learned = as_learned(way, model, arguments, placement)

        def run(copy: nn.Module, arguments: Arguments) -> Any:
            # Not `wrapped`, since the run on one device wraps these functions once more.
            function = methods.run_step if step else forward.run_on_devices
            return function(copy, arguments, placement, learned, **step)

        _verify_if_first(model, ComparedCall(model, arguments, placement, learned, run, step.get("name", "forward")))
    return wrapped(model, arguments, placement, way, **step)


def _share_out(wrapped: AnyFunction, model: Model, arguments: Arguments, *how: Any) -> Any:
    if _is_watching():
        _verify_if_first(model.source, call_of(model.source, arguments))
    return wrapped(model, arguments, *how)


def _is_watching() -> bool:
    """Whether a call that starts now is the program's own, and an outermost one."""
    if options.current is None or warnings.is_rehearsal():
        return False
    return not (current_replica() or current_mode() or _torch.is_recording() or _torch.is_transforming())


def _verify_if_first(source: nn.Module, call: ComparedCall) -> None:
    """The kinds are kept by source, since frameworks and some programs make a new wrapper for each use."""
    global has_verified
    layers = list(source) if type(source) is nn.Sequential else []  # a slice is a new module each time
    kind = (
        (call.name, call.placement.devices, call.placement.dim, call.way, *map(id, layers)),
        tuple(module.training for module in _torch.modules_of(source)),
        torch.is_grad_enabled() and (True, any(weight.requires_grad for weight in _torch.parameters_of(source))),
        call.has_one_row(),  # which compares nothing
    )
    seen = _seen.setdefault(layers[0] if layers else source, set())
    if len(call.placement.devices) > 1 and kind not in seen:
        seen.add(kind)
        has_verified = True
        print(check(call), file=sys.stderr, flush=True)
