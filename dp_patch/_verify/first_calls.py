"""``--verify``: the first call of each kind is compared before it runs.

Another kind of call runs other code: training after an evaluation, another method, another way to the devices.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from dp_patch import _torch
from dp_patch._common import options, warnings
from dp_patch._common.placement import Placement
from dp_patch._exact.arguments import on_device_0
from dp_patch._exact.scope import current_mode
from dp_patch._patching import Trigger
from dp_patch._replicas.running import current_replica
from dp_patch._verify.calls import (
    Call,
    Run,
    call_by,
    call_inside,
    call_of,
    has_own_forward,
    rows_of,
    stays_on_one_device,
    visits,
)
from dp_patch._verify.check import check
from dp_patch._wrapper import forward

# The patches that only `--verify` needs.
started = Trigger()

_is_on, _count = False, 0
_seen: weakref.WeakKeyDictionary[nn.Module, set[tuple[Any, ...]]] = weakref.WeakKeyDictionary()


def start() -> None:
    """Turn ``--verify`` on for the rest of the process."""
    global _is_on
    _is_on = True
    forward.add_observer(_before_forward)
    started.fire()


def is_on() -> bool:
    return _is_on


def were_any() -> bool:
    return _count > 0


def before_call(
    run: Run, model: nn.Module, name: str, args: Any, kwargs: Any, placement: Placement, *, is_exact: bool
) -> None:
    """Verify a call of a model without a wrapper, if it is the first of its kind. It is about to be made by ``run``."""
    if _is_watching():
        _verify_if_first(model, call_by(run, model, name, args, kwargs, placement, is_exact=is_exact))


def may_share_out(run: Run, model: nn.Module, args: Any, kwargs: Any, placement: Placement) -> bool:
    """Come before each call that the option ``devices`` would share out. A comparison may need it on one device."""
    if stays_on_one_device():
        return False
    before_call(run, model, "forward", args, kwargs, placement, is_exact=True)
    return True


@_torch.hidden_from_compiler
def call_wrapper(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Replace ``DataParallel.__call__``, for the subclasses whose own forward may never reach ours."""
    if _is_watching() and has_own_forward(wrapper) and len(wrapper.device_ids) > 1:
        _verify_if_first(wrapper.module, call_of(wrapper, args, kwargs))
    return super(_torch.DataParallel, wrapper).__call__(*args, **kwargs)


@_torch.hidden_from_compiler
def data_parallel(
    wrapped: Callable[..., Any],
    /,
    module: nn.Module,
    inputs: Any,
    device_ids: Sequence[Any] | None = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Come before our ``data_parallel``, which has no wrapper through which a comparison could see or steer it."""
    current, is_watching = visits.get(), _is_watching()
    ids = (_torch.all_device_ids() if device_ids is None else device_ids) if current or is_watching else None

    def run(model: nn.Module, args: Any, kwargs: Any) -> Any:
        return forward.data_parallel(wrapped, model, args, device_ids, output_device, dim, kwargs)

    if ids and len(ids) > 1 and isinstance(module, nn.Module):
        placement = Placement(tuple(_torch.devices_of(ids)), dim, output_device)
        args = forward.as_arguments(inputs)
        is_exact = forward.exactly_by_mode() is not False
        if current and stays_on_one_device():
            current.devices_of_the_functional = placement.devices
            with on_device_0(args, module_kwargs or {}, placement.devices[0], moves_all=not is_exact) as moved:
                return module(*moved[0], **moved[1])
        before_call(run, module, "forward", args, module_kwargs or {}, placement, is_exact=is_exact)
    return run(module, inputs, module_kwargs)


def _before_forward(wrapper: Any, args: Any, kwargs: Any, exactly: bool | None) -> None:
    if _is_watching():
        _verify_if_first(wrapper.module, call_inside(wrapper, args, kwargs, exactly))


def _is_watching() -> bool:
    """Whether ``--verify`` is on, and a call that starts now is the program's own, and an outermost one."""
    if not _is_on or options.current is None or warnings.is_rehearsal():
        return False
    return not (current_replica() or current_mode() or _torch.is_recording() or _torch.is_transforming())


def _verify_if_first(source: nn.Module, call: Call) -> None:
    """The kinds are kept by source, since frameworks and some programs make a new wrapper for each use."""
    global _count
    kind = (
        (id(type(call.model)), call.name, tuple(call.devices), call.dim, call.is_exact),
        tuple(module.training for module in _torch.modules_of(source)),
        torch.is_grad_enabled() and (True, any(weight.requires_grad for weight in _torch.parameters_of(source))),
        rows_of(call) == 1,  # which compares nothing
    )
    layers = list(source) if type(source) is nn.Sequential else []  # a slice is a new module each time
    key = kind, *map(id, layers)
    if key not in (seen := _seen.setdefault(layers[0] if layers else source, set())):
        seen.add(key)
        _count += 1
        print(check(call), file=sys.stderr, flush=True)
