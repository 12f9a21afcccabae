"""Announcing a merge that may not be what one device holds. A line to paste is offered only where it is right."""

from collections.abc import Sequence
from types import FunctionType
from typing import Any

from torch import Tensor

from dp_patch import _python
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
    first = next((parts for parts in firsts if (is_due or _is_on_the_host(parts[0])) and differ(parts)), None)
    if first is not None:
        warn_guess(site, "differs between devices, and shows only device 0's value", _advice(site, first[0]))
    elif is_due and (mean := next(filter(differ, means), None)):
        warn_guess(site, "differs between devices, and shows their mean weighted by shard size", _advice(site, mean[0]))


def announce_leaves(site: Site, tensors: Sequence[StoredTensor]) -> None:
    for entry in tensors:
        first = entry.parts[0]
        if entry.axis is None and len(entry.parts) > 1 and first.requires_grad and first.is_leaf:
            problem = "holds a tensor that requires a gradient and was made on each device, so each has a part of it"
            warn_guess(site, problem, "Or register it as a parameter before the first call.")


def _is_on_the_host(value: Any) -> bool:
    return not any(compound_mask(value if type(value) is list else [value]))


def _advice(site: Site, value: Any) -> str:
    if is_added_to(site):
        if type(value) is int:
            return site.advice("counts rows or events", '"sum"')
        return 'If the forward adds a sum over its rows to it, declare it "sum", and if a mean, "mean".'
    if isinstance(value, Tensor) and not value.ndim and type(value.grad_fn).__name__.startswith("Mean"):
        return site.advice("is a mean over the rows", '"mean"')
    return 'If you never read it on the wrapped module, declare it "auto" to silence this.'


def is_added_to(site: Site) -> bool:
    """Whether a method of its class has ``+=`` on this name. For a value that is set afresh, "sum" is wrong."""
    codes = (own.__code__ for kind in site.owner.__mro__ for own in vars(kind).values() if type(own) is FunctionType)
    return any(site.name in _python.names_added_to(code) for code in codes if site.name in code.co_names)
