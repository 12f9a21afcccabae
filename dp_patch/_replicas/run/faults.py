"""Two faults that stock keeps silent, and that `mode="replicas"` keeps. Neither check waits for a device."""

from collections.abc import Sequence
from typing import Any

import torch

from dp_patch import _torch
from dp_patch._common import options
from dp_patch._common.values import is_tensor
from dp_patch._common.walk import TooLarge, zip_leaves
from dp_patch._common.warnings import exact_remedy, warn_once, was_announced
from dp_patch._replicas.replica_set import ReplicaSet
from dp_patch._replicas.state.compare import equal_constants

_EVERY = 16  # calls


def warn_if_nothing_was_split(replica_set: ReplicaSet, shards: Sequence[Any], outputs: Sequence[Any]) -> None:
    """A subclass may have split something other than tensors, or have told the replicas apart by attributes."""
    if options.value_of("mode") != "replicas":
        return
    if len(shards) < 2 or (replica_set.batch and replica_set.batch.splits) or any(replica_set.presets):
        return
    site = replica_set.module_layout.site(0, "forward")
    if outputs[0] is not None and not was_announced(site, "unsplit") and _are_alike(shards):
        problem = f"ran on {len(shards)} devices, each with the same arguments, since none of them could be split"
        warn_once(site, problem, f"The outputs are repeated that often. {exact_remedy()}", topic="unsplit")


def _are_alike(shards: Sequence[Any]) -> bool:
    try:
        return all(equal_constants(own) or (is_tensor(own[0]) and not own[0].ndim) for own in zip_leaves(shards))
    except TooLarge:
        return False


class Generators:
    """The random generators of the first two devices before a call. Their state lives on the host."""

    def __init__(self, replica_set: ReplicaSet, devices: Sequence[torch.device]) -> None:
        self._site = site = replica_set.module_layout.site(0, "forward")
        watched = list(dict.fromkeys(devices))[:2] if not was_announced(site, "seed") else []
        self._generators = list(map(_torch.generator_of, watched))
        self._states = list(map(_torch.state_bytes, self._generators))

    @staticmethod
    def are_due(replica_set: ReplicaSet) -> bool:
        """A model that has drawn nothing so far is looked at more rarely."""
        calls = replica_set.log.calls
        return options.value_of("mode") == "replicas" and (calls <= _EVERY or calls % _EVERY == 0)

    def check(self) -> None:
        """After the call."""
        states = self._states
        is_one_seed = len(states) == 2 and states[0] == states[1]
        if is_one_seed and all(_torch.state_bytes(own) != states[0] for own in self._generators):
            problem = "drew the same random numbers on several devices, because they have one seed"
            remedy = f"Noise and dropout masks then repeat from shard to shard. {exact_remedy()}"
            warn_once(self._site, problem, f"{remedy} Or give each device a seed of its own.", topic="seed")
