"""Two faults of replicas that stock keeps silent. Neither check waits for a device."""

from collections.abc import Sequence
from typing import Any

import torch

from dp_patch import _torch
from dp_patch._common.values import is_container, is_tensor, items_of
from dp_patch._common.warnings import EXACT_REMEDY, Site, warn_once, was_announced
from dp_patch._replicas.state.merge import equal_constants


def check_split(site: Site, arguments: Sequence[Any]) -> None:
    """For a call in which no tensor was split. A subclass may have split something else."""
    if len(arguments) > 1 and not was_announced(site, "unsplit") and _are_alike(arguments, depth=0):
        problem = f"ran on {len(arguments)} devices, each with the same arguments, since none of them could be split"
        warn_once(site, problem, f"The outputs are repeated that often. {EXACT_REMEDY}", topic="unsplit")


def _are_alike(parts: Sequence[Any], depth: int) -> bool:
    first = parts[0]
    if equal_constants(parts) or (is_tensor(first) and not first.ndim):
        return True
    if depth > 8 or not all(is_container(part) and len(part) == len(first) for part in parts):
        return False
    return all(_are_alike(column, depth + 1) for column in zip(*map(items_of, parts), strict=True))


class Generators:
    """The random generators of the first two devices before a call. Their state lives on the host."""

    def __init__(self, site: Site, devices: Sequence[torch.device]) -> None:
        self._site = site
        watched = list(dict.fromkeys(devices))[:2] if not was_announced(site, "seed") else []
        self._generators = list(map(_torch.generator_of, watched))
        self._states = list(map(_torch.state_bytes, self._generators))

    def check(self) -> None:
        """After the call."""
        states = self._states
        is_one_seed = len(states) == 2 and states[0] == states[1]
        if is_one_seed and all(_torch.state_bytes(own) != states[0] for own in self._generators):
            problem = "drew the same random numbers on several devices, because they have one seed"
            remedy = f"Noise and dropout masks then repeat from shard to shard. {EXACT_REMEDY}"
            warn_once(self._site, problem, f"{remedy} Or give each device a seed of its own.", topic="seed")
