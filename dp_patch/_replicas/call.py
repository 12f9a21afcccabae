"""A call on replicas, and what replaces ``replicate`` and ``parallel_apply``."""

import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, TypeAlias

import torch
from torch import nn

from dp_patch import _torch
from dp_patch._common import options, warnings
from dp_patch._common.lock import LOCK
from dp_patch._common.values import tensors_in
from dp_patch._patching import without_our_wrapper
from dp_patch._replicas import lease as _lease
from dp_patch._replicas import running, scatter
from dp_patch._replicas.lease import Lease
from dp_patch._replicas.pool import Pool, Request, pool_of, release_all
from dp_patch._replicas.replica import is_replica
from dp_patch._replicas.run import faults
from dp_patch._replicas.run import threads as _run
from dp_patch._replicas.state.batch import Batch
from dp_patch._wrapper import no_sync

Wrapper: TypeAlias = "nn.DataParallel[Any]"


def forward(wrapper: Wrapper, inputs: Any, kwargs: Any) -> Any:
    replicas, inputs, module_kwargs = _scatter_and_replicate(wrapper, inputs, kwargs)
    lent = replicas.lent if isinstance(replicas, Replicas) else None
    try:
        outputs = _apply(wrapper, replicas, inputs, module_kwargs, lent and lent[1])
    finally:
        if lent and not lent[1].held_by_user:
            replicas.clear()  # the frames of a traceback may hold the list
        del replicas, inputs, module_kwargs
        if lent:
            lent[0].reclaim(just_used=lent[1])
        del lent
    return wrapper.gather(outputs, wrapper.output_device)


def _scatter_and_replicate(wrapper: Wrapper, inputs: Any, kwargs: Any) -> tuple[list[nn.Module], Any, Any]:
    """Stock checks the device of every tensor first. ``replicate`` does that faster, and we repeat it only to raise."""
    module, replicas = wrapper.module, None
    try:
        scatter.recent.forward = getattr(module, "forward", None)
        inputs, kwargs = wrapper.scatter(inputs, kwargs, wrapper.device_ids)
        if not inputs and not kwargs:
            inputs, kwargs = ((),), ({},)
        batch = Batch.of(list(zip(inputs, kwargs, strict=False)), wrapper.dim)
        request = Request(batch, wrapper.dim, no_sync.is_inside(wrapper), held_by_user=not _has_stock_steps(wrapper))
        replicas = _with_request(request, wrapper.replicate, module, wrapper.device_ids[: len(inputs)])
        return replicas, inputs, kwargs
    finally:
        scatter.recent.forward = None
        if not isinstance(replicas, Replicas):
            check_devices(chain(module.parameters(), module.buffers()), wrapper.src_device_obj)
            _check_replicas(module, replicas)


def _apply(wrapper: Wrapper, replicas: Sequence[nn.Module], inputs: Any, kwargs: Any, lease: Lease | None) -> Any:
    if lease is None or not lease.held_by_user or lease.replica_set.batch is None:
        return wrapper.parallel_apply(replicas, inputs, kwargs)
    # A subclass may run the replicas by its own means. Then we write back for it.
    runs, started = lease.runs, lease.begin(lease.replica_set.batch)
    outputs = wrapper.parallel_apply(replicas, inputs, kwargs)
    if lease.runs == runs:
        _commit(lease, started, outputs, threads=set())
    return outputs


class Replicas(list[nn.Module]):
    """The list that ``replicate`` returns. Dropping it frees the replicas' memory at once, as in stock."""

    lent: tuple[Pool, Lease] | None = None

    def __del__(self) -> None:
        lent, self.lent = self.lent, None
        self.clear()
        if lent:
            lent[1].list_dropped = True
        # A finalizer can run anywhere, so it must not wait. What it misses, the next call takes back.
        if lent and lent[1].held_by_user and LOCK.acquire(blocking=False):
            try:
                lent[0].reclaim()
            finally:
                LOCK.release()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)


@_torch.hidden_from_compiler
def replicate(
    wrapped: Callable[..., Any], /, network: nn.Module, devices: Sequence[Any], detach: bool = False
) -> list[nn.Module]:
    if devices and not is_replica(network):
        pool = pool_of(network)
        lease = pool.lend(network, _torch.devices_of(devices), detach, _pending.request or Request())
        if lease:
            replicas = Replicas(replica.modules[0] for replica in lease.replica_set.replicas)
            replicas.lent = pool, lease
            pool.await_return(lease)
            return replicas
    return wrapped(network, devices, detach)  # type: ignore[no-any-return]


def replicate_method(wrapped: Callable[..., Any], wrapper: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """For subclasses with a forward of their own."""
    request = _pending.request or Request(None, getattr(wrapper, "dim", 0), no_sync.is_inside(wrapper))
    return _with_request(request, wrapped, wrapper, *args, **kwargs)


@_torch.hidden_from_compiler
def parallel_apply(
    wrapped: Callable[..., Any],
    /,
    modules: Sequence[nn.Module],
    inputs: Sequence[Any],
    kwargs_tup: Sequence[dict[str, Any]] | None = None,
    devices: Sequence[Any] | None = None,
) -> list[Any]:
    count = len(modules)
    if not count or any(sent is not None and len(sent) != count for sent in (inputs, kwargs_tup, devices)):
        return wrapped(modules, inputs, kwargs_tup, devices)  # type: ignore[no-any-return]
    kwargs = kwargs_tup or [{}] * count
    leases = _leases_of(modules)
    started: list[Any] = [None] * count
    for lease, positions in leases:
        batch = _batch_for(lease, [(inputs[position], kwargs[position]) for position in positions])
        for position, replica in zip(positions, lease.begin(batch), strict=True):
            started[position] = replica
    places = _devices_for(devices or [None] * count, started)
    site = leases[0][0].replica_set.module_layout.site(0, "forward") if leases and count > 1 else None
    generators = site and faults.Generators(site, places)
    try:
        outcomes = _run.run(modules, inputs, kwargs, places, started)
    except BaseException:
        for lease, _ in leases:
            lease.abandon()
        raise
    try:
        _raise_first_failure(outcomes, [lease for lease, _ in leases])
        outputs = [outcome.output for outcome in outcomes]
        for lease, positions in leases:
            _commit(
                lease, [started[position] for position in positions], outputs, {outcome.thread for outcome in outcomes}
            )
        if site and generators:
            generators.check()
            is_divided = started[leases[0][1][0]].batch.splits or any(leases[0][0].replica_set.presets)
            if not is_divided and outputs[0] is not None:
                faults.check_split(site, list(zip(inputs, kwargs, strict=True)))
        return outputs
    finally:
        outcomes.clear()


def _leases_of(modules: Sequence[nn.Module]) -> list[tuple[Lease, list[int]]]:
    if isinstance(modules, Replicas) and modules.lent and not modules.lent[1].held_by_user:
        return [(modules.lent[1], list(range(len(modules))))]
    return _lease.find(modules)


def _devices_for(sent: Sequence[Any], replicas: Sequence[running.RunningReplica | None]) -> list[torch.device]:
    """Where none is given, a replica runs on its own device. Stock takes the current one for all."""
    own = [
        replica.device
        for device, replica in zip(sent, replicas, strict=True)
        if replica and device in (None, replica.device.index)
    ]
    return own if len(own) == len(sent) else _torch.devices_of(sent)


def _batch_for(lease: Lease, arguments: list[Any]) -> Batch:
    if not lease.held_by_user and lease.replica_set.batch:
        return lease.replica_set.batch
    return Batch.of(arguments, scatter.dim_of(arguments[0]) if lease.dim is None else lease.dim)


def _raise_first_failure(outcomes: list[_run.Outcome], leases: list[Lease]) -> None:
    failure = next((outcome for outcome in outcomes if outcome.error is not None), None)
    if failure and failure.error is not None:
        for lease in leases:
            lease.roll_back(failure.error, failure.names_in_code)
        try:
            raise failure.error
        finally:
            del failure  # or the exception would hold itself, through this frame


def _commit(lease: Lease, replicas: list[running.RunningReplica], outputs: Any, threads: set[int]) -> None:
    lease.commit(replicas, threads)
    if lease.transport.closes:
        lease.transport.close_after(tensors_in(outputs).values())
    running.replay(replicas)
    if options.current is None:  # another thread has called `disable()` meanwhile
        with warnings.Postponed():
            release_all()


class _Pending(threading.local):
    request: Request | None = None


_pending = _Pending()


def _with_request(request: Request, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Tell ``replicate``, through whatever a subclass puts in between, about the call that it serves."""
    outer, _pending.request = _pending.request, request
    try:
        return function(*args, **kwargs)
    finally:
        _pending.request = outer


def _has_stock_steps(wrapper: Wrapper) -> bool:
    """Whether nothing but the forward touches the replicas."""
    module = _torch.parallel_module("data_parallel")
    methods = (getattr(step, "__func__", None) for step in (wrapper.replicate, wrapper.parallel_apply))
    return all(map(_torch.is_stock, map(without_our_wrapper, (*methods, module.replicate, module.parallel_apply))))


def check_devices(weights: Iterable[torch.Tensor], device_0: torch.device) -> None:
    for tensor in weights:
        if tensor.device != device_0:
            raise RuntimeError(
                f"module must have its parameters and buffers on device {device_0} (device_ids[0]) "
                f"but found one of them on device: {tensor.device}"
            ) from None


def _check_replicas(module: nn.Module, replicas: Sequence[nn.Module] | None) -> None:
    """A subclass or another library may make replicas without ever calling torch's ``replicate``."""
    if replicas and options.current is not None and replicas[0] is not module and not _lease.find(replicas):
        problem = "runs on replicas that were not made by torch.nn.parallel.replicate, so what it writes is dropped"
        warnings.warn_once(warnings.Site(type(module), "", "forward"), problem, "Let that function make them.")
