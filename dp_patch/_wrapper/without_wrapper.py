"""The option ``devices``: the outermost call of a plain module is an exact call."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from dp_patch import _torch
from dp_patch._common import options
from dp_patch._common.placement import Placement
from dp_patch._common.values import MISSING
from dp_patch._common.warnings import Site, warn_once, was_announced
from dp_patch._exact import shortcut
from dp_patch._exact.call import call as exact_call
from dp_patch._exact.device_count import DeviceCount
from dp_patch._exact.model import Model
from dp_patch._exact.scope import current_mode
from dp_patch._replicas.replica_dicts import is_replica
from dp_patch._replicas.running import current_replica
from dp_patch._transport.streams import is_capturing
from dp_patch._wrapper import earlier_calls, machine

_EVERY_MODEL = Site(nn.Module, "", "forward")  # so that what concerns the process is said once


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


def replacement_for(owner: type[nn.Module]) -> Callable[..., Any]:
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
            first_node = _torch.next_node_number()
            if _is_free_to_share(module, placement):
                plain = functools.partial(stock, module)
                device_0 = placement.devices[0]
                form = shortcut.form_of(module, args, kwargs, device_0, options.value_of("shares"))
                if form and (output := shortcut.call(module, plain, args, kwargs, form, device_0)) is not MISSING:
                    earlier_calls.note_unshared(module, first_node)
                    return output
                model = Model.of(module)
                if _holds_wrapper(model):  # which keeps its own devices. The parts beside it decide for themselves.
                    _thread.is_inside = False
                    return stock(module, *args, **kwargs)
                if _is_on_one_device(model):
                    return share_out(model, args, kwargs, placement._replace(form=form), plain)
            output = stock(module, *args, **kwargs)
            earlier_calls.note_unshared(module, first_node)
            return output
        finally:
            _thread.is_inside = False

    return call


def share_out(model: Model, args: Any, kwargs: Any, placement: Placement, plain: Callable[..., Any]) -> Any:
    """Make an exact call of ``plain``, which is the model's own call. ``--verify`` wraps this."""
    first_node = _torch.next_node_number()
    earlier_calls.note_shared(model.source)
    chosen = DeviceCount(model, args, kwargs, placement)
    output = exact_call(model, plain, args, kwargs, placement, chosen)
    if chosen.count == 1:
        earlier_calls.note_unshared(model.source, first_node)
    return output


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
    site = Site(type(getattr(module, "_orig_mod", module)), "", "forward")
    if _torch.is_scripted(site.owner):  # all of these have one class
        problem = f"is the TorchScript of {module.original_name}, so `devices` leaves it on one device"
        remedy = "To share its work out, call the module that was scripted or traced."
    else:
        problem = "is compiled, so `devices` leaves it on one device"
        remedy = "To share its work out, leave out torch.compile."
    if not was_announced(site, problem) and not _holds_wrapper(Model.of(module)):
        warn_once(site, problem, remedy, topic=problem)


def _holds_wrapper(model: Model) -> bool:
    return any(issubclass(kind, _torch.DataParallel) for kind in set(map(type, model.modules.values())))


def _is_on_one_device(model: Model) -> bool:
    return len({parameter.device for parameter in model.parameters.values()}) == 1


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
            Site(type(module), "", "forward"),
            problem,
            "List only ids that the machine has, or use 'all'.",
            topic=f"lacks {missing}",
        )
    return [torch.device(kind, index) for index in (range(count) if ids == options.ALL else ids)]
