"""For subclasses and hand-written loops, which call ``scatter``, ``replicate`` and ``parallel_apply`` apart.

They reach the same verbs as ``call``. What one step knows has to get to the next through code that is not ours, so this
is the one module with hand-overs and a finalizer.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import nn

from dp_patch import _torch
from dp_patch._common import options
from dp_patch._common.lock import LOCK
from dp_patch._common.placement import check_devices
from dp_patch._common.values import MISSING
from dp_patch._common.walk import tensors_in
from dp_patch._common.warnings import Site, warn_once, warn_stays_on_replicas
from dp_patch._replicas.bind_weights import bind_weights
from dp_patch._replicas.copy_attributes.send import copy_again, copy_attributes
from dp_patch._replicas.pool import Pool, pool_of, release_if_disabled
from dp_patch._replicas.replica_dicts import is_replica
from dp_patch._replicas.replica_set import ReplicaSet, SentValue, mirror_source
from dp_patch._replicas.run import run_calls, start
from dp_patch._replicas.run.seeds import give_own_seeds
from dp_patch._replicas.running import RunningReplica
from dp_patch._replicas.scatter import describe_argument, describe_item, split, warn_if_nothing_was_split
from dp_patch._replicas.state.batch import Batch, PerReplica
from dp_patch._replicas.write_back import drop_writes, record_baseline, record_tensors, write_back


class Request(NamedTuple):
    """What a wrapper knows about the call that ``replicate`` serves."""

    batch: Batch | None = None
    dim: int | None = None
    no_sync: bool = False


class _HandOver(threading.local):
    request: Request | None = None
    dim = 0  # of the last scatter
    shapes: frozenset[torch.Size] = frozenset()  # of its first shards


_hand_over = _HandOver()
# The sets that `replicate` has made, each with its wrapper's dim.
_made: "weakref.WeakKeyDictionary[ReplicaSet, int | None]" = weakref.WeakKeyDictionary()


def forward(wrapper: Any, args: Any, kwargs: Any, no_sync: bool) -> Any:
    """Stock's forward, for a wrapper with steps of its own."""
    source = wrapper.module
    replicas = None
    warn_stays_on_replicas(type(source), "its wrapper has a scatter, replicate, parallel_apply or gather of its own")
    try:
        args, kwargs = wrapper.scatter(args, kwargs, wrapper.device_ids)
        if not args and not kwargs:
            args = ((),)
            kwargs = ({},)
        request = Request(Batch.of(list(zip(args, kwargs, strict=False)), wrapper.dim), wrapper.dim, no_sync)
        replicas = with_request(request, wrapper.replicate, source, wrapper.device_ids[: len(args)])
    finally:
        if not isinstance(replicas, _Replicas):  # ours checks the devices faster than stock, which does it first
            check_devices(_torch.weights_of(source), wrapper.src_device_obj)
            _check_origin(source, replicas)
    outputs = _apply(wrapper, replicas, args, kwargs)
    del replicas, args, kwargs  # which frees their memory before the gather needs its own
    return wrapper.gather(outputs, wrapper.output_device)


def with_request(request: Request, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Tell ``replicate`` about the call, through whatever a subclass puts in between. The outermost request counts."""
    outer = _hand_over.request
    try:
        _hand_over.request = outer or request
        return function(*args, **kwargs)
    finally:
        _hand_over.request = outer


def scatter(wrapped: Callable[..., Any], /, inputs: Any, target_gpus: PerReplica, dim: int = 0) -> Any:
    return _noted(split(wrapped, inputs, target_gpus, dim, describe_item), dim)


def scatter_kwargs(
    wrapped: Callable[..., Any], /, inputs: Any, kwargs: Any, target_gpus: PerReplica, dim: int = 0
) -> tuple[tuple[Any, ...], ...]:
    def stock(value: Any, targets: PerReplica, dim: int) -> list[Any]:
        # Stock can give fewer shards of keywords than of positional arguments.
        return [(args, keywords or {}) for args, keywords in zip_longest(*wrapped(*value, targets, dim))]

    shards = _noted(split(stock, (inputs, kwargs), target_gpus, dim, functools.partial(describe_argument, None)), dim)
    return tuple(zip(*shards, strict=True)) or ((), ())


@_torch.hidden_from_compiler
def replicate(
    wrapped: Callable[..., Any], /, network: nn.Module, devices: PerReplica, detach: bool = False
) -> list[nn.Module]:
    if not devices or not isinstance(network, nn.Module) or is_replica(network):
        return wrapped(network, devices, detach)  # type: ignore[no-any-return]
    if len(devices) > 1:
        warn_stays_on_replicas(type(network), "the program calls replicate itself")
    pool = pool_of(network)
    request = _hand_over.request or Request()
    with_grad = torch.is_grad_enabled() and not detach
    batch = request.batch or Batch(dim=0, replicas=0, splits=())  # `parallel_apply` will show it
    replica_set = pool.take(network, _torch.devices_of(devices), batch, with_grad, request.no_sync)
    if replica_set is None:
        return wrapped(network, devices, detach)  # type: ignore[no-any-return]
    replica_set.held_by_user = replica_set.is_wanted = True
    give_own_seeds(replica_set.devices)  # the program may run the replicas by its own means
    mirror_source(replica_set)
    bind_weights(replica_set)
    copy_attributes(replica_set)
    record_baseline(replica_set)
    replica_set.tie_to_replicas(True)
    replicas = _Replicas(replica.modules[0] for replica in replica_set.replicas)
    replicas.origin = pool, replica_set
    with LOCK:
        _made[replica_set] = request.dim
    pool.await_return(replica_set)
    return replicas


@_torch.hidden_from_compiler
def parallel_apply(
    wrapped: Callable[..., Any],
    /,
    modules: Sequence[nn.Module],
    inputs: PerReplica,
    kwargs_tup: Sequence[dict[str, Any]] | None = None,
    devices: PerReplica | None = None,
) -> list[Any]:
    count = len(modules)
    if not count or any(given is not None and len(given) != count for given in (inputs, kwargs_tup, devices)):
        return wrapped(modules, inputs, kwargs_tup, devices)  # type: ignore[no-any-return]
    positional = (args if isinstance(args, list | tuple) else (args,) for args in inputs)
    shards = list(zip(positional, kwargs_tup or [{}] * count, strict=True))
    found = _sets_of(modules)
    running: dict[int, RunningReplica] = {}
    for replica_set, positions in found.items():
        own = [shards[position] for position in positions]
        if (dim := _made[replica_set]) is None:
            dim = _dim_of(own[0])
        running.update(zip(positions, _start(replica_set, Batch.of(own, dim)), strict=True))
    in_order = list(map(running.get, range(count)))
    try:
        outputs = run_calls(modules, shards, _devices_for(devices or [None] * count, in_order), in_order, list(found))
        for replica_set, positions in found.items():
            write_back(replica_set, [running[position] for position in positions], outputs)
    except BaseException as error:
        for replica_set in found:
            drop_writes(replica_set, error)
        raise
    release_if_disabled()
    if found:
        warn_if_nothing_was_split(next(iter(found)), shards, outputs)
    return outputs


class _Replicas(list[nn.Module]):
    """The list that ``replicate`` returns. Dropping it frees the replicas' memory at once, as in stock."""

    origin: tuple[Pool, ReplicaSet] | None = None

    def __del__(self) -> None:
        self.clear()
        if self.origin:
            pool, replica_set = self.origin
            replica_set.is_wanted = False
            # A finalizer can run anywhere, so it must not wait. What it misses, the next call gives back.
            if replica_set.lock.acquire(blocking=False):
                try:
                    pool.give_back()
                finally:
                    replica_set.lock.release()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)


def _apply(wrapper: Any, replicas: Sequence[nn.Module], args: Any, kwargs: Any) -> Any:
    """A subclass may run the replicas by its own means. Then we write back for it."""
    replica_set = replicas.origin[1] if isinstance(replicas, _Replicas) and replicas.origin else None
    if replica_set is None or not replica_set.batch.replicas:
        return wrapper.parallel_apply(replicas, args, kwargs)
    runs = replica_set.runs
    running = _start(replica_set, replica_set.batch)
    outputs = wrapper.parallel_apply(replicas, args, kwargs)
    if replica_set.runs == runs:
        write_back(replica_set, running, outputs)
        release_if_disabled()
    return outputs


def _start(replica_set: ReplicaSet, batch: Batch) -> list[RunningReplica]:
    """What was set on the replicas since they were made or last ran is not the forward's doing."""
    for replica, presets in zip(replica_set.replicas, replica_set.presets, strict=True):
        changes = replica.changes()
        for position, names in changes.attributes.items():
            for name in names:
                presets.setdefault((position, name), replica.baseline[position].get(name, MISSING))
        replica.accept(changes)
    is_other_batch = batch != replica_set.batch
    replica_set.batch = batch

    def is_outdated(sent: SentValue) -> bool:
        if replica_set.runs:  # they have their own values by now, except where a rule has combined them
            return sent.rule.reduce is not None
        return is_other_batch and sent.depends_on_batch

    if any(map(is_outdated, (*replica_set.attributes.values(), *replica_set.buffers.values()))):
        copy_again(replica_set, is_outdated)
        for replica in replica_set.replicas:
            replica.accept(replica.changes())
    record_tensors(replica_set)
    return start(replica_set, batch)


def _sets_of(modules: PerReplica) -> dict[ReplicaSet, list[int]]:
    """The sets to which these modules, or the owners of these methods, belong, each with their positions.

    Only the first replicas of a set, each once, can stand for a batch.
    """
    owners = [module if isinstance(module, nn.Module) else getattr(module, "__self__", module) for module in modules]
    with LOCK:
        candidates = [replica_set for replica_set in _made if not replica_set.is_cleared]
    found = {}
    for replica_set in candidates:
        replicas = list(enumerate(replica_set.replicas))
        ranks = {place: rank for place, owner in enumerate(owners) for rank, own in replicas if id(owner) in own.index}
        if ranks and sorted(ranks.values()) == list(range(len(ranks))):
            found[replica_set] = sorted(ranks, key=ranks.__getitem__)
        elif ranks:
            problem = f"runs on replicas {list(ranks.values())} of one set, so what it writes is dropped, as in stock"
            warn_once(replica_set.site(), problem, "Pass parallel_apply the first replicas of a set, each once.")
    return found


def _devices_for(given: PerReplica, running: Sequence[RunningReplica | None]) -> list[torch.device]:
    """Where none is given, a replica runs on its own device. Stock takes the current one for all."""
    pairs = zip(given, running, strict=True)
    own = [replica.device for device, replica in pairs if replica and device in (None, replica.device.index)]
    return own if len(own) == len(given) else _torch.devices_of(given)


def _check_origin(source: nn.Module, replicas: Sequence[nn.Module] | None) -> None:
    """A subclass or another library may make replicas without ever calling torch's ``replicate``."""
    if replicas and options.current is not None and replicas[0] is not source and not _sets_of(replicas):
        problem = "runs on replicas that were not made by torch.nn.parallel.replicate, so what it writes is dropped"
        warn_once(Site(type(source)), problem, "Let that function make them.")


def _noted(shards: list[Any], dim: int) -> list[Any]:
    if dim or _hand_over.dim:
        _hand_over.dim = dim
        _hand_over.shapes = _shapes(shards[:1])
    return shards


def _dim_of(first_shard: Any) -> int:
    """The axis along which a hand-written loop has split this, as far as we can tell."""
    return _hand_over.dim if _hand_over.dim and not _hand_over.shapes.isdisjoint(_shapes(first_shard)) else 0


def _shapes(value: Any) -> frozenset[torch.Size]:
    return frozenset(tensor.shape for tensor in tensors_in(value).values() if not tensor.is_nested)
