"""Hook handles, which point at the tables of one module or tensor, and so must be led across to the other model."""

import copy
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.utils.hooks import RemovableHandle

from dp_patch import _torch
from dp_patch._replicas.running import RunningReplica, current_replica
from dp_patch._replicas.tables import Table


def create(wrapped: Callable[..., None], handle: RemovableHandle, /, *args: Any, **kwargs: Any) -> None:
    wrapped(handle, *args, **kwargs)
    if replica := current_replica():
        replica.handles.append(handle)


def remove(wrapped: Callable[..., None], handle: RemovableHandle, /) -> None:
    """A replica removes its own copy of a hook. The source follows device 0 afterwards."""
    if replica := current_replica():
        handle = _redirected(handle, replica.places_of_source_hooks, replica.replica.hook_tables) or handle
    wrapped(handle)


def redirect_to_source(replicas: Sequence[RunningReplica], rehooked: Mapping[int, RemovableHandle]) -> None:
    """Let the handles of adopted hooks remove them from the source, wherever the forward has put those handles.

    Args:
        replicas: that have run.
        rehooked: the source's handles for gradient hooks, by the ids of device 0's.
    """
    first = replicas[0]
    for number, handle in enumerate(first.handles):
        redirected = rehooked.get(handle.id) or _redirected(
            handle, first.replica.places_of_hooks, first.source_hook_tables
        )
        for replica in replicas if redirected else ():
            if replica is first or len(replica.handles) == len(first.handles):
                vars(replica.handles[number]).update(vars(redirected))


def watch_tensor_hooks(replicas: Sequence[RunningReplica], on_run: Callable[[], None]) -> None:
    """Have ``on_run`` called before each hook that the forward has put on a tensor or a graph node."""
    for replica in replicas:
        for handle in replica.handles:
            table = handle.hooks_dict_ref()
            is_modules = id(table) in replica.replica.places_of_hooks or id(table) in replica.places_of_source_hooks
            if table and handle.id in table and not (is_modules or _torch.serves_module_hook(table[handle.id])):
                table[handle.id] = functools.partial(_run_hook, on_run, table[handle.id])


def _run_hook(on_run: Callable[[], None], hook: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    on_run()
    return hook(*args, **kwargs)


def _redirected(handle: RemovableHandle, old: Mapping[int, int], new: Sequence[Table]) -> RemovableHandle | None:
    """A handle for the same hook in the corresponding tables. None unless the hook is in one of ``old``, by id."""

    def across(reference: Any) -> Any:
        place = old.get(id(reference()))
        return reference if place is None else weakref.ref(new[place])

    table: Any = handle.hooks_dict_ref()
    if id(table) not in old or handle.id not in table:
        return None
    redirected = copy.copy(handle)
    redirected.hooks_dict_ref = across(handle.hooks_dict_ref)
    redirected.extra_dict_ref = tuple(map(across, handle.extra_dict_ref))
    return redirected
