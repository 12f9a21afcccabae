"""The devices of a call: those that are listed, fitted to this machine and to where the model lies."""

import contextlib
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from dp_patch import _torch
from dp_patch._common.placement import Placement
from dp_patch._common.values import MISSING
from dp_patch._common.warnings import Site, warn_once
from dp_patch._exact.model import Model
from dp_patch._wrapper.no_sync import is_inside_no_sync


def listed_placement(wrapper: Any) -> Placement:
    """What the wrapper asks for, whether or not it can be had."""
    devices = tuple(_torch.devices_of(wrapper.device_ids, wrapper.src_device_obj.type))
    return Placement(devices, wrapper.dim, wrapper.output_device, is_inside_no_sync(wrapper))


def fitted(listed: Placement, model: nn.Module) -> Placement:
    """Where a call of the model runs. That is ``listed`` itself if nothing has to change.

    A model on the CPU, or on a device that is not listed, gets that device alone. One that has no device of its own
    gets the listed ones that exist, which may be none.
    """
    first = listed.devices[0]
    home = _home_of(model, first)
    count = _torch.count_devices(first.type)
    output = _torch.output_index_of(listed.output_device, first)
    if home in (first, None) and max(output, *map(attrgetter("index"), listed.devices)) < count:
        return listed
    positions = positions_in_use(listed.devices, home)
    devices = tuple(listed.devices[position] for position in positions)
    if home is not None and not devices:
        devices = (home,)
    output_device = output if output < count and output != first.index else None
    return listed._replace(
        devices=devices,
        output_device=output_device,
        listed_count=len(listed.devices),
        positions=tuple(positions),
        form=None,
    )


def fitted_for_method(listed: Placement, model: nn.Module) -> Placement:
    """:func:`fitted`, with its warnings. A method that stays with a model off the listed devices needs none."""
    placement = fitted(listed, model)._replace(output_device=None)
    if placement.devices != listed.devices and not set(placement.devices).isdisjoint(listed.devices):
        warn_of_changes(listed._replace(output_device=None), placement, model)
    return placement


def placement_for_method(wrapper: Any) -> Placement:
    return fitted_for_method(listed_placement(wrapper), wrapper.module)


def positions_in_use(listed: Sequence[torch.device], home: torch.device | None) -> list[int]:
    """The places in the list of the devices that a call uses, in the call's order. The model's own comes first."""
    positions = [position for position, device in enumerate(listed) if exists(device)]
    if home is None:
        return positions
    if home not in listed:
        return []
    start = listed.index(home)
    return sorted(positions, key=lambda position: position != start)


def exists(device: torch.device) -> bool:
    return device.index < _torch.count_devices(device.type)


def _home_of(model: nn.Module, expected: torch.device) -> torch.device | None:
    """The device of the model's weights. None if it has none, or if they lie on several, which the call refuses.

    The usual call looks at one weight only, since both ways of running it check the others.
    """
    weight = _torch.first_weight_of(model)
    if weight is None:
        return None
    home = weight.device
    return home if home == expected or all(other.device == home for other in Model.of(model).weights()) else None


def warn_of_changes(listed: Placement, placement: Placement, model: nn.Module) -> None:
    """Say once, for each cause, why the call does not run as listed."""
    site = Site(type(model))
    warn_of_missing(listed.devices, model)
    output = _torch.output_index_of(listed.output_device, listed.devices[0])
    if output != listed.devices[0].index and placement.output_device is None:
        problem = f"returns on the model's device, since this machine lacks output_device={output}"
        warn_once(site, problem, "Wrap the model again without that argument.", topic="output")
    if placement.devices and (home := placement.devices[0]) != next(filter(exists, listed.devices), None):
        what = f"takes {home} for its first device" if home in listed.devices else f"runs on {home} alone"
        problem = f"{what}, since the model lies there and device_ids is {[own.index for own in listed.devices]}"
        remedy = "Move the model to the first of those with .to(), or put its own device first."
        warn_once(site, problem, remedy, topic=f"on {home.type}, listed: {home in listed.devices}")


def warn_of_missing(devices: Sequence[torch.device], model: nn.Module) -> None:
    if missing := [device.index for device in devices if not exists(device)]:
        problem = f"leaves out {missing} of device_ids={[device.index for device in devices]}, which this machine lacks"
        remedy = "Wrap the model again, with ids that the machine has or with none."
        warn_once(Site(type(model)), problem, remedy, topic="missing")


@contextlib.contextmanager
def wrapper_for(wrapper: Any, placement: Placement) -> Iterator[Any]:
    """A wrapper whose attributes name the call's devices, for steps that read them.

    Another thread may be calling the wrapper, so this is a shallow copy. What the steps set on it is passed on.
    """
    device_0 = placement.devices[0]
    fields = {
        "device_ids": [device.index for device in placement.devices],
        "output_device": device_0.index if placement.output_device is None else placement.output_device,
        "src_device_obj": device_0,
    }
    before = vars(wrapper) | fields
    copy = object.__new__(type(wrapper))
    vars(copy).update(before)
    try:
        yield copy
    finally:
        vars(wrapper).update({name: new for name, new in vars(copy).items() if new is not before.get(name, MISSING)})
        for name in before.keys() - vars(copy).keys():
            vars(wrapper).pop(name, None)
