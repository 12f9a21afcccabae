"""Which replica the current thread is running."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from dp_patch._replicas.state.batch import Batch
from dp_patch._replicas.tables import Table

if TYPE_CHECKING:  # a replica's translated functions ask which one is running
    from dp_patch._replicas.replica import Changes, Replica

# Gets the payloads of each replica, in device order.
Handler = Callable[[list[list[Any]], Batch], object]


@dataclass
class RunningReplica:
    """One replica, for the length of its forward.

    Attributes:
        rank: its place in ``device_ids``.
        data_aliases: what its parameters' ``.data`` has returned, by their ids. Each alias counts its own edits.
        data_replaced: the ids of the parameters whose ``.data`` it has assigned.
    """

    rank: int
    device: torch.device
    batch: Batch
    replica: "Replica"
    sources: Sequence[nn.Module]
    source_hook_tables: Sequence[Table]
    deferred: dict[Handler, list[Any]] = field(default_factory=dict)
    handles: list[RemovableHandle] = field(default_factory=list)  # of the hooks that it registered
    data_aliases: dict[int, list[Tensor]] = field(default_factory=dict)
    data_replaced: set[int] = field(default_factory=set)

    @functools.cached_property
    def places_of_source_hooks(self) -> dict[int, int]:
        return {id(table): place for place, table in enumerate(self.source_hook_tables)}

    @functools.cached_property
    def changes(self) -> "Changes":
        """What the forward has written. Ask once it has returned."""
        return self.replica.changes()

    def source_of(self, module: nn.Module) -> nn.Module:
        """The source's module for one of this replica's. Any other module is returned as it is."""
        return self.sources[self.replica.index[id(module)]] if id(module) in self.replica.index else module

    def defer(self, handler: Handler, payload: Any) -> None:
        """Have ``handler`` called once, on the calling thread, after all replicas' writes have reached the source."""
        self.deferred.setdefault(handler, []).append(payload)


class _Current(threading.local):
    replica: RunningReplica | None = None


current = _Current()


def current_replica() -> RunningReplica | None:
    """The replica whose forward is running on this thread, if any."""
    return current.replica


def run_deferred(replicas: Sequence[RunningReplica]) -> None:
    for handler in dict.fromkeys(handler for replica in replicas for handler in replica.deferred):
        handler([replica.deferred.get(handler, []) for replica in replicas], replicas[0].batch)
