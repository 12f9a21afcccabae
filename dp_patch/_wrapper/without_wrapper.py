"""The option ``devices``: the outermost call of a plain module is an exact call."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from dp_patch import _torch
from dp_patch._common import options
from dp_patch._common.arguments import Arguments, glance_at
from dp_patch._common.placement import Placement
from dp_patch._common.values import MISSING
from dp_patch._common.warnings import Site, warn_once, was_announced
from dp_patch._exact import shortcut
from dp_patch._exact.call import call as exact_call
from dp_patch._exact.device_count import DeviceCount
from dp_patch._exact.model import Model
from dp_patch._exact.scope import current_mode
from dp_patch._patching import AnyFunction
from dp_patch._record import record_of
from dp_patch._replicas.replica_dicts import is_replica
from dp_patch._replicas.running import current_replica
from dp_patch._transport.streams import is_capturing
from dp_patch._wrapper import earlier_calls, machine

_EVERY_MODEL = Site(nn.Module)  # so that what concerns the process is said once


class _Thread(threading.local):
    is_inside = False  # a module's call has been decided on, and that covers all the calls within it


_thread = _Thread()


@contextlib.contextmanager
def sharing(is_on: bool) -> Iterator[None]:
    """Let this thread's next calls count as outermost ones, or let them all run as they are."""
    was_inside = _thread.is_inside
    try:
        _thread.is_inside = not is_on
        yield
    finally:
        _thread.is_inside = was_inside


def replacement_for(owner: type[nn.Module]) -> AnyFunction:
    """What stands for ``Module.__call__`` while the option is set."""
    stock = vars(owner)["__call__"]

    @functools.wraps(stock)
    @_torch.passed_over_by_compiler
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _torch.is_compiling() or _thread.is_inside or _torch.is_compiler_on():
            return stock(module, *args, **kwargs)
        if _torch.first_parameter_of(module) is None:  # then the modules that it calls decide for themselves
            return stock(module, *args, **kwargs)
        try:
            _thread.is_inside = True
            placement = placement_for(module)
            if placement is None:
                return stock(module, *args, **kwargs)
            return _call_outermost(module, functools.partial(stock, module), Arguments(args, kwargs), placement)
        finally:
            _thread.is_inside = False

    return call


def _call_outermost(module: nn.Module, plain: AnyFunction, arguments: Arguments, placement: Placement) -> Any:
    """``plain`` is the module's call as it would be without the option."""
    first_node = _torch.next_node_number()
    output = MISSING
    if _is_free_to_share(module, placement):
        device_0 = placement.devices[0]
        single = _form_of_single_sample(module, arguments, device_0)
        form = single or shortcut.form_of(module, arguments, device_0, options.value_of("shares"))
        if form:
            output = shortcut.call(module, plain, arguments, form, device_0)
        if output is MISSING:
            model = Model.of(module)
            if _holds_wrapper(model):  # which keeps its own devices. The parts beside it decide for themselves.
                _thread.is_inside = False
                return arguments.pass_to(plain)
            if len({parameter.device for parameter in model.parameters.values()}) == 1:
                return share_out(model, arguments, placement._replace(form=form), plain, single)
    if output is MISSING:
        output = arguments.pass_to(plain)
    earlier_calls.note_unshared(module, first_node)
    return output


def share_out(model: Model, arguments: Arguments, placement: Placement, plain: AnyFunction, single: Hashable) -> Any:
    """Make an exact call of ``plain``. ``--verify`` wraps this.

    Args:
        single: the call's form, if it is of a single sample.
    """
    first_node = _torch.next_node_number()
    earlier_calls.note_shared(model.source)
    record = record_of(model.source)
    work_before = Counter(record.log.work)
    chosen = DeviceCount(model, arguments, placement)
    output = exact_call(model, plain, arguments, placement, chosen)
    work = Counter(record.log.work) - work_before
    if chosen.count == 1:
        earlier_calls.note_unshared(model.source, first_node)
    elif not any(rank for rank, _ in work):  # an exact call of the next such sample would only lose time
        shortcut.allow(record, single, work.total())
    return output


def _form_of_single_sample(module: nn.Module, arguments: Arguments, device_0: torch.device) -> Hashable:
    """None if an argument has two rows. The forward may yet make many of the one, perhaps as a number tells it."""
    tensors, is_complete = glance_at(arguments)
    if not is_complete or any(tensor.ndim and tensor.size(0) > 1 for tensor in tensors):
        return None
    numbers = [value for value in arguments.values() if isinstance(value, int)]
    return shortcut.form_of(module, Arguments(tensors, {}), device_0, "one row", *numbers)


def placement_for(module: nn.Module) -> Placement | None:
    """Where the option would run a call of this module, if on several devices."""
    weight = _torch.first_parameter_of(module)
    if weight is None or (listed := _listed_devices(module, weight.device)) is None:
        return None
    positions = machine.positions_in_use(listed, weight.device)
    if len(positions) < 2:
        return None
    return Placement(tuple(map(listed.__getitem__, positions)), listed_count=len(listed), positions=tuple(positions))


def _is_free_to_share(module: nn.Module, placement: Placement) -> bool:
    """Whether nothing else has a claim on how this call runs."""
    if isinstance(module, _torch.DataParallel) or is_replica(module) or current_replica() or current_mode():
        return False
    if isinstance(module, ParametrizationList):  # the program is reading a weight
        return False
    if _torch.is_recorded(module) or _torch.is_tracing_symbolically():
        return False
    if _torch.runs_compiled(module):
        _warn_of_compiled(module)
        return False
    if _torch.is_transforming() or is_capturing(placement.devices[0]):
        return False
    # A checkpoint may run a layer again that was part of a call on one device. It has to take the same steps.
    return _torch.current_backward() < 0 or earlier_calls.was_shared(module)


def _warn_of_compiled(module: nn.Module) -> None:
    site = Site(type(getattr(module, "_orig_mod", module)))
    # All TorchScript modules have one class.
    what = f"the TorchScript of {module.original_name}" if _torch.is_scripted(site.owner) else "compiled"
    if not was_announced(site, what) and not _holds_wrapper(Model.of(module)):
        remedy = "To share its work out, leave out torch.compile, or call the module that was scripted or traced."
        warn_once(site, f"is {what}, so `devices` leaves it on one device", remedy, topic=what)


def _holds_wrapper(model: Model) -> bool:
    return any(issubclass(kind, _torch.DataParallel) for kind in set(map(type, model.modules.values())))


def _listed_devices(module: nn.Module, home: torch.device) -> Sequence[torch.device] | None:
    """Those that the option names, for a model on this device. None if it is off."""
    ids = options.value_of("devices")
    kind = home.type
    if ids is None or home.index is None or kind == "cpu":
        return None
    if _torch.is_distributed():
        problem = "is not shared out: `devices` is off under torch.distributed, where each process has its own GPU"
        warn_once(_EVERY_MODEL, problem, "Leave the option out, or run the script in one process.", topic="distributed")
        return None
    count = _torch.count_devices(kind)
    if ids != options.ALL and (missing := [index for index in ids if index >= count]):
        problem = f"leaves out {missing} of devices={list(ids)}, which this machine lacks"
        warn_once(
            Site(type(module)),
            problem,
            "List only ids that the machine has, or use 'all'.",
            topic=f"lacks {missing}",
        )
    return [torch.device(kind, index) for index in (range(count) if ids == options.ALL else ids)]
