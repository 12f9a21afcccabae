"""Lists in which a module collects its steps' results.

Shared as they are, they would fill in the order in which the replicas happen to finish, so that a list of
predictions would not line up with a list of labels, and they would hold tensors of every device.
"""

import contextlib
from collections.abc import Iterator
from operator import is_
from typing import Any

import torch
from torch import nn

from dp_patch._integrations.common.nested import moved
from dp_patch._seams import current_replica


class Collectors:
    """The collecting lists of one module, for one call."""

    def __init__(self, module: nn.Module, known: set[str]) -> None:
        """``known`` gains the names of the lists that are empty now. Others may be huge, and are left alone."""
        lists = {name: value for name, value in vars(module).items() if type(value) is list}
        known.update(name for name, value in lists.items() if not value)
        self._lists = {name: value for name, value in lists.items() if name in known}
        self._before = {name: list(value) for name, value in self._lists.items()}
        self._copies: dict[str, dict[int, list[Any]]] = {name: {} for name in self._lists}

    @contextlib.contextmanager
    def lent_to(self, replica: nn.Module) -> Iterator[None]:
        """Let a replica work on copies, and leave no trace of that on it."""
        running, attributes = current_replica(), vars(replica)
        assert running
        own = {name: list(self._before[name]) for name, shared in self._lists.items() if attributes[name] is shared}
        attributes.update(own)
        try:
            yield
        finally:
            for name, copy in own.items():
                if attributes.get(name) is copy:
                    attributes[name] = self._lists[name]
                    self._copies[name][running.rank] = copy

    def collect(self, home: torch.device) -> None:
        """Add what the replicas added, in the order of their shards. Other edits are device 0's."""
        for name, copies in self._copies.items():
            shared, before = self._lists[name], self._before[name]
            for rank, copy in sorted(copies.items()):
                if len(copy) >= len(before) and all(map(is_, copy, before)):
                    shared.extend(moved(copy[len(before) :], home))
                elif rank == 0:
                    shared[:] = copy
                else:
                    old = set(map(id, before))
                    shared.extend(moved([item for item in copy if id(item) not in old], home))
