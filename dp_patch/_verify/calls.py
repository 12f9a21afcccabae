"""What is to be compared: a call that can be made again on a copy of the model, on all devices or on one."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from dp_patch import _torch
from dp_patch._choice import choose
from dp_patch._common import options
from dp_patch._common.arguments import Arguments, tensors_among
from dp_patch._common.placement import Placement
from dp_patch._common.values import lengths_on
from dp_patch._exact.arguments import on_device_0
from dp_patch._patching import AnyFunction, Patches
from dp_patch._replicas.run import jobs
from dp_patch._wrapper import forward, machine, methods, ways, without_wrapper
from dp_patch._wrapper.ways import Way


class NotCompared(Exception):
    """A fault could not have shown. Its text goes on from "because", and ends with the remedy."""


class ComparedCall(NamedTuple):
    """One call of a model.

    Attributes:
        run: makes it, given a copy of the model and the arguments.
        name: of the method.
        is_wrapped_by_us: the user has given ``model.module``.
    """

    model: nn.Module
    arguments: Arguments
    placement: Placement
    way: Way
    run: Callable[[Any, Arguments], Any]
    name: str = "forward"
    is_wrapped_by_us: bool = False

    def has_one_row(self) -> bool:
        return max(lengths_on(self.placement.dim, tensors_among(self.arguments)), default=2) < 2


def call_of(model: nn.Module, arguments: Arguments) -> ComparedCall:
    """``arguments.pass_to(model)``.

    A model that has no wrapper in it runs as the option ``devices`` would run it, or else is wrapped for all devices.
    """
    way = ways.of_call()
    if wrappers := wrappers_in(model):
        placement = max(map(_placement_of, wrappers), key=lambda placement: len(placement.devices))
        if isinstance(model, _torch.DataParallel):
            way = as_learned(way, model.module, arguments, placement)
    elif listed := without_wrapper.placement_for(model):
        placement = listed
    else:
        wrapper = _torch.DataParallel(nn.Identity())  # a new wrapper may move the module that it is given
        wrapper.module = model
        return call_of(wrapper, arguments)._replace(is_wrapped_by_us=True)
    return ComparedCall(model, arguments, placement, way, functools.partial(_call_model, way))


def as_learned(way: Way, model: nn.Module, arguments: Arguments, placement: Placement) -> Way:
    """A copy does not know that earlier calls have shown the model to be written for shards."""
    is_open = way == "auto" and options.current is not None and len(placement.devices) > 1
    return "replicas" if is_open and choose.is_for_shards(model, arguments, placement) else way


def wrappers_in(model: nn.Module) -> list[Any]:
    return [module for module in _torch.modules_of(model) if isinstance(module, _torch.DataParallel)]


def wrap_ways_to_devices(patches: Patches, replacement: AnyFunction) -> None:
    """``replacement`` gets the original, the module, its arguments, the placement and the way."""
    patches.wrap(forward, "run_on_devices", replacement)
    patches.wrap(methods, "run_step", replacement)


def keep_on_one_device(model: nn.Module, undo: contextlib.ExitStack) -> list[int]:
    """For a copy's calls on whichever thread. The list gains the id of each module that would have left one device."""
    # Ids alone: the patches lie in a reference cycle, and would keep the copy until a full collection.
    members = set(_torch.modules_by_id(model))
    kept: list[int] = []

    def stay(
        wrapped: AnyFunction,
        module: nn.Module,
        arguments: Arguments,
        placement: Placement,
        way: Way,
        **step: Any,
    ) -> Any:
        if members.isdisjoint(_torch.modules_by_id(module)):
            return wrapped(module, arguments, placement, way, **step)
        kept.append(id(module))
        if step:  # which gets its arguments where the framework has put them
            return arguments.pass_to(getattr(module, step["name"]))
        # Scatter moves all CPU tensors. An exact call leaves some where they are.
        with on_device_0(arguments, placement.devices[0], moves_all=way == "replicas") as arguments:
            return arguments.pass_to(module)

    for wrapper in wrappers_in(model):
        if options.current is None or ways.overrides(wrapper, "forward", *ways.STEPS):
            wrapper.device_ids = wrapper.device_ids[:1]
    patches = Patches()
    undo.callback(patches.undo)
    wrap_ways_to_devices(patches, stay)
    return kept


def _placement_of(wrapper: Any) -> Placement:
    if not (wrapper.device_ids and isinstance(wrapper.module, nn.Module)):
        return Placement(())
    return machine.fitted(machine.listed_placement(wrapper), wrapper.module)


def _call_model(way: Way, model: nn.Module, arguments: Arguments) -> Any:
    for wrapper in wrappers_in(model):
        if options.current is None:
            wrapper.parallel_apply = functools.partial(_stock_apply, wrapper.parallel_apply)
        elif way == "replicas":
            forward.drivers[wrapper] = functools.partial(forward.run_forward, way=way)
    return arguments.pass_to(model)


def _stock_apply(apply: AnyFunction, replicas: Sequence[nn.Module], *args: Any) -> Any:
    """Stock's threads do not come by our observer."""
    return apply(jobs.observed(replicas), *args)
