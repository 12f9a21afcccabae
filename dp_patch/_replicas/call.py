"""One call on replicas, from top to bottom. Note [The life of a replica] in ``pool`` goes with it."""

from collections.abc import Callable
from typing import Any

from torch import nn

from dp_patch._common.arguments import Arguments
from dp_patch._common.placement import Placement
from dp_patch._replicas.bind_weights import bind_weights
from dp_patch._replicas.copy_attributes.send import copy_attributes
from dp_patch._replicas.gather import gather
from dp_patch._replicas.pool import pool_of
from dp_patch._replicas.replica_set import mirror_source
from dp_patch._replicas.run import run
from dp_patch._replicas.scatter import scatter, warn_if_nothing_was_split
from dp_patch._replicas.write_back import record_baseline, write_back


def call(
    source: nn.Module,
    function: Callable[..., Any] | None,
    arguments: Arguments,
    placement: Placement,
    run: Callable[..., Any] = run,
) -> Any:
    """``function(replica, *args, **kwargs)`` for each shard. Without a function, the replica is called.

    A watched call passes a ``run`` of its own, which holds the forwards to the judged call.
    """
    shards, batch = scatter(source, arguments, placement)
    with pool_of(source).borrow(source, batch, placement) as replica_set:  # on an error, drops their writes
        mirror_source(replica_set)
        bind_weights(replica_set)
        copy_attributes(replica_set)
        record_baseline(replica_set)
        outputs, running = run(replica_set, function, shards, batch)
        write_back(replica_set, running, outputs)
    warn_if_nothing_was_split(replica_set, shards, outputs)
    return gather(outputs, placement)
