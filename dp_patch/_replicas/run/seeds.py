"""``torch.manual_seed`` gives all devices one seed, so every shard would get the same noise.

A generator's state lives on the host: nothing here waits for a device.
"""

import hashlib
from collections.abc import Sequence

import torch

from dp_patch import _torch
from dp_patch._common import options
from dp_patch._transport.streams import is_capturing


def give_own_seeds(devices: Sequence[torch.device]) -> None:
    """Reseed each device that has the seed of an earlier one, unless the mode asks for stock's draws.

    Seeds are compared and not states: a device that is ahead only draws now what the others will draw later.
    The new seed depends on nothing but the earlier device's state and this one's number, so a seeded run repeats.
    """
    if options.value_of("mode") == "replicas" or is_capturing(devices[0]):  # torch cannot seed during a capture
        return
    by_seed: dict[int, torch.Generator] = {}
    for device in dict.fromkeys(devices):
        generator = _torch.generator_of(device)
        earlier = by_seed.setdefault(generator.initial_seed(), generator)
        if earlier is not generator:
            digest = hashlib.blake2b(_torch.state_bytes(earlier), digest_size=7, key=str(device).encode()).digest()
            generator.manual_seed(int.from_bytes(digest, "little"))
