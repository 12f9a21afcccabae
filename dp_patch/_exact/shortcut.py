"""Running a call on device 0 with next to no thought, because the last one of the same form has run there.

The calls that one device serves best are the shortest, so a look at the model would take a good part of their time.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._common.arguments import Arguments
from dp_patch._common.values import MISSING, is_container, is_tensor
from dp_patch._exact.passes import Pass
from dp_patch._record import Record, find_record
from dp_patch._sharded.dispatch import gathers_operands

_CALLS = 32  # then the choice is made anew, since the model may have changed


def form_of(module: nn.Module, arguments: Arguments, device_0: torch.device, *others: Hashable) -> Hashable | None:
    """What calls have in common that one choice serves. None unless all arguments can be passed as they are."""
    forms: list[Hashable] = []
    has_tensor = False
    for value in arguments.values():
        kind = type(value)
        if kind is Tensor and value.device == device_0:
            has_tensor = True
            size = value.numel()
            digits = size.bit_length()
            forms.append((digits, size >> max(digits - 3, 0)))  # to within a quarter
        elif kind is bool or kind is str or value is None:
            forms.append(value)
        elif is_tensor(value) or is_container(value) or dataclasses.is_dataclass(kind):
            return None
        else:
            forms.append(id(kind))
    if not has_tensor:
        return None
    modes = module.training, torch.is_grad_enabled(), torch.is_autocast_enabled(device_0.type)
    return *forms, *arguments.kwargs, modes, device_0, others


def allow(record: Record, form: Hashable | None, work: float) -> None:
    """For the next calls of this form, each of which has about so many multiply-adds."""
    if form is not None:
        record.shortcuts[form] = _CALLS, work


def call(
    module: nn.Module, function: Callable[..., Any], arguments: Arguments, form: Hashable, device_0: torch.device
) -> Any:
    """The output, or ``MISSING`` if the call has to go the long way."""
    record = find_record(module)
    if record is None:
        return MISSING
    calls_left, work = record.shortcuts.get(form, (0, 0))
    if not calls_left:
        return MISSING
    this_pass = Pass(record, device_0)
    if this_pass.has_hooks or this_pass.earlier_count not in (None, 1):
        return MISSING
    record.shortcuts[form] = calls_left - 1, work
    record.log.work[0, str(device_0)] += work
    record.log.calls += 1
    record.log.exact_calls += 1
    try:
        return run_on(device_0, function, arguments)
    finally:
        this_pass.finish(1)


def run_on(device_0: torch.device, function: Callable[..., Any], arguments: Arguments) -> Any:
    token = gathers_operands.set(True)
    try:
        with _torch.on_device(device_0):
            return arguments.pass_to(function)
    finally:
        gathers_operands.reset(token)
