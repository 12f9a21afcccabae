"""Binding the source's parameters and buffers to the replicas."""

from collections.abc import Callable, Sequence
from itertools import compress, count
from operator import attrgetter, not_
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._common import options
from dp_patch._replicas import parameter
from dp_patch._replicas.replica_set import ReplicaSet
from dp_patch._transport.channel import Transport
from dp_patch._transport.copies import with_own_storage
from dp_patch._transport.link import link

_requires_grad = attrgetter("requires_grad")
_is_leaf = attrgetter("is_leaf")


def bind_weights(replica_set: ReplicaSet) -> None:
    transport = replica_set.transport
    copies = transport.send_parameters(replica_set.snapshot.parameters, replica_set.devices)  # may wait for devices
    with replica_set.lock, _torch.outside_inference_mode(grad=transport.differentiable):
        rows = zip(_parameters(replica_set, transport, copies), _buffers(replica_set, transport), strict=True)
        for replica, (parameters, buffers) in zip(replica_set.replicas, rows, strict=True):
            replica.bind(replica_set.snapshot, parameters, buffers)


def _parameters(replica_set: ReplicaSet, transport: Transport, others: list[list[Tensor]]) -> list[list[Tensor]]:
    sources = replica_set.snapshot.parameters
    # Device 0 shares the source's storage and version counter, but is a tensor object of its own.
    rows = [list(map(Tensor.detach, sources)), *others]
    trainable = list(map(_requires_grad, sources))
    if transport.differentiable:
        _connect(sources, rows, transport.link_parameters)
    else:
        # Only device 0 gets the real flag, as in stock. Kernels are chosen by it, so the results' bits depend on it.
        with torch.inference_mode(any(map(Tensor.is_inference, sources))):
            for copy in compress(rows[0], trainable):
                copy.requires_grad_()
    kinds = list(map(type, sources))
    by_kind = {kind: parameter.replica_class(kind) for kind in set(kinds)}  # and not a Python call for each weight
    classes = list(map(by_kind.__getitem__, kinds))
    replica_set.frozen = list(compress(count(), map(not_, trainable)))
    for row in rows:
        parameter.make_replica_parameters(row, classes)
        if transport.differentiable:
            for place in replica_set.frozen:
                vars(row[place])[parameter.GRADIENT_TARGET] = sources[place]
        elif row is not rows[0]:
            for copy in compress(row, trainable):
                vars(copy)[parameter.WANTS_GRAD] = True
    return rows


def _buffers(replica_set: ReplicaSet, transport: Transport) -> list[list[Tensor]]:
    """Those that have a rule or a batch axis are replaced later, by ``copy_attributes``."""
    sources = replica_set.snapshot.buffers
    if not sources:
        return [[] for _ in replica_set.replicas]
    rows = [list(map(Tensor.detach, sources)), *transport.send_buffers(sources, replica_set.devices)]
    for place in replica_set.snapshot.resizable_buffers:
        for row in rows[1:]:  # `resize_` would overwrite its neighbours in the bucket
            row[place] = with_own_storage(row[place])
    if transport.differentiable:
        _connect(sources, rows, _link_plainly)
    return rows


def _link_plainly(sources: Sequence[Tensor], rows: Sequence[Sequence[Tensor]]) -> list[Sequence[Tensor]]:
    return link(sources, rows, None, like_stock=options.is_like_stock())


def _connect(sources: Sequence[Tensor], rows: list[list[Tensor]], link_leaves: Callable[..., Any]) -> None:
    """Let gradients flow from the copies of those sources that need one."""
    if sources and all(map(_requires_grad, sources)) and all(map(_is_leaf, sources)):
        rows[:] = map(list, link_leaves(sources, rows))
        return
    wanted = list(compress(count(), map(_requires_grad, sources)))
    leaves = [place for place in wanted if sources[place].is_leaf]
    inner = [place for place in wanted if not sources[place].is_leaf]
    # A tensor with a history gets a node of its own: if it goes unused, no backward must enter that history.
    for places, connect in [(leaves, link_leaves), *(([place], _link_plainly) for place in inner)]:
        if places:
            chosen = [list(map(row.__getitem__, places)) for row in (sources, *rows)]
            for row, linked in zip(rows, connect(chosen[0], chosen[1:]), strict=True):
                for place, copy in zip(places, linked, strict=True):
                    row[place] = copy


def refreeze(replica_set: ReplicaSet) -> None:
    """Unfreezing a replica's parameter has unfrozen the source's at once. Take that back, for write_back to decide."""
    sources = replica_set.snapshot.parameters
    for place in compress(replica_set.frozen, map(_requires_grad, map(sources.__getitem__, replica_set.frozen))):
        if any(parameter.WANTS_GRAD in vars(replica.parameters[place]) for replica in replica_set.replicas):
            sources[place].requires_grad_(False)
