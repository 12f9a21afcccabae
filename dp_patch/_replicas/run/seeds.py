"""``torch.manual_seed`` gives all devices one seed, so every shard would get the same noise.

Under ``mode="replicas"`` that stays as in stock, with a warning. Otherwise the devices get seeds of their own.
A generator's state lives on the host: nothing here waits for a device.
"""

import contextlib
import hashlib
from collections.abc import Iterator

import torch

from dp_patch import _torch
from dp_patch._common import options
from dp_patch._common.warnings import EXACT_REMEDY, warn_once
from dp_patch._replicas.replica_set import ReplicaSet
from dp_patch._replicas.state.batch import Devices
from dp_patch._transport.streams import is_capturing

# Reading the states takes a short call's time. So after this many calls, only every such call is looked at.
_EVERY = 16


def give_own_seeds(devices: Devices) -> None:
    """Reseed each device that has the seed of an earlier one, unless the mode asks for stock's draws.

    Seeds are compared and not states: a device that is ahead only draws now what the others will draw later.
    The new seed depends on nothing but the earlier device's state and this one's number, so a seeded run repeats.
    """
    if options.is_like_stock() or is_capturing(devices[0]):  # torch cannot seed during a capture
        return
    by_seed: dict[int, torch.Generator] = {}
    for device in dict.fromkeys(devices):
        generator = _torch.generator_of(device)
        earlier = by_seed.setdefault(generator.initial_seed(), generator)
        if earlier is not generator:
            digest = hashlib.blake2b(_torch.state_bytes(earlier), digest_size=7, key=str(device).encode()).digest()
            generator.manual_seed(int.from_bytes(digest, "little"))


@contextlib.contextmanager
def seeded(replica_set: ReplicaSet, devices: Devices) -> Iterator[None]:
    """For a block in which replicas of this set run on these devices."""
    give_own_seeds([*replica_set.devices, *devices])  # they may be only the later ones of their set
    calls = replica_set.log.calls
    is_due = options.is_like_stock() and (calls <= _EVERY or calls % _EVERY == 0)
    generators = list(map(_torch.generator_of, dict.fromkeys(devices)))[:2] if is_due else []
    before = list(map(_torch.state_bytes, generators))
    yield
    if len(before) == 2 and before[0] == before[1] and before[0] not in map(_torch.state_bytes, generators):
        problem = "drew the same random numbers on several devices, because they have one seed"
        remedy = f"Noise and dropout masks then repeat from shard to shard. {EXACT_REMEDY}"
        warn_once(replica_set.site(), problem, f"{remedy} Or give each device a seed of its own.", topic="seed")
