"""Announcing a merge that may not be what one device holds."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dp_patch._common.values import compound_mask
from dp_patch._common.warnings import Site, warn_guess, was_announced
from dp_patch._replicas.state.compare import differ
from dp_patch._replicas.state.stored_tensor import StoredTensor

# Comparing tensors waits for the devices. So after this many calls without a difference, it is done ever more rarely.
_ALWAYS_COMPARED = 16


def announce(site: Site, means: Sequence[Sequence[Tensor]], firsts: Sequence[Sequence[Any]], merges: int) -> None:
    """Warn if the replicas' values differ where the source shows their mean, or device 0's."""
    if not (means or firsts) or was_announced(site):
        return
    is_due = merges <= _ALWAYS_COMPARED or merges.bit_count() == 1
    if any(differ(parts) for parts in firsts if is_due or _is_on_the_host(parts[0])):
        problem = "differs between devices, and shows only device 0's value"
        if_unread = 'If you never read it on the wrapped module, declare it "auto" to silence this.'
        if_total = site.advice("is a running total, to which the forward adds a count or a sum over its rows", '"sum"')
        warn_guess(site, problem, f"{if_unread} {if_total}")
    elif is_due and any(map(differ, means)):
        problem = "differs between devices, and shows their mean weighted by shard size"
        if_total = 'If it is a running total, to which the forward adds a sum over its rows, declare it "sum".'
        if_mean = site.advice("is a mean over the rows", '"mean"')
        warn_guess(site, problem, f"{if_total} {if_mean}")


def announce_leaves(site: Site, tensors: Sequence[StoredTensor]) -> None:
    for entry in tensors:
        first = entry.parts[0]
        if entry.axis is None and len(entry.parts) > 1 and first.requires_grad and first.is_leaf:
            problem = "holds a tensor that requires a gradient and was made on each device, so each has a part of it"
            warn_guess(site, problem, "Or register it as a parameter before the first call.")


def _is_on_the_host(value: Any) -> bool:
    return not any(compound_mask(value if type(value) is list else [value]))
