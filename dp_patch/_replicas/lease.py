"""One set of replicas, from being dressed for a call until nobody holds it any more."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from dp_patch import _torch
from dp_patch._common import warnings
from dp_patch._common.lock import LOCK
from dp_patch._common.values import MISSING
from dp_patch._replicas import bind_weights
from dp_patch._replicas.copy_attributes.sender import Handout
from dp_patch._replicas.replica import Changes, Namespace
from dp_patch._replicas.replica_set import Context, Restorer, Step
from dp_patch._replicas.run import diagnosis
from dp_patch._replicas.running import RunningReplica
from dp_patch._replicas.state.batch import Batch
from dp_patch._replicas.write_back import buffers, handles, shared
from dp_patch._replicas.write_back import structure as adoption
from dp_patch._replicas.write_back.attributes import AttributeWrites
from dp_patch._transport.channel import Transport


class Lease:
    """The steps of a call, in order: ``dress``, ``begin``, then ``commit`` or ``roll_back``, and at last ``strip``.

    Attributes:
        exposed: other code can get at the replicas outside their forward, so they must be checked for its writes.
        runs: how many forwards were committed. Hand-written loops may run the same replicas again and again.
    """

    def __init__(self, context: Context, transport: Transport, dim: int | None, exposed: bool) -> None:
        self.context, self.transport, self.dim, self.exposed = context, transport, dim, exposed
        self.runs = 0
        self.awaited_backward, self.is_stripped = -1, False
        self._last_batch: Batch | None = None
        self.list_dropped = False  # the caller has let go of the list that `replicate` returned
        self._shared_before: dict[Any, Any] = {}
        context.presets = [{} for _ in context.trees]

    def dress(self) -> None:
        """Refresh the trees from the source, bind the weights, and hand out what cannot be shared."""
        context = self.context
        with warnings.Postponed(), _torch.outside_inference_mode(grad=self.transport.differentiable):
            with LOCK, context:
                for tree in context.trees:
                    tree.refresh(context.snapshot, context.sources)
                bind_weights.bind(context, self.transport)
                Handout(context).give_all()
            for tree in context.trees:
                tree.seal()
            self._record()

    def live_with_replicas(self) -> None:
        """Whoever holds the replicas may run them at any time, so they keep us alive."""
        for tree in self.context.trees:
            if type(tree.spaces[0]) is Namespace:
                tree.spaces[0].lease = self

    def begin(self, batch: Batch) -> list[RunningReplica]:
        context = self.context
        if self.exposed:
            self._set_aside_presets()
            again, other_batch = self.runs > 0, self.runs == 0 and batch != context.batch
            context.batch = batch
            if again or other_batch:
                self._give_again(reductions=again)
        self._shared_before = shared.before_first_call(context)
        sources, tables = context.outline.modules(), context.snapshot.survey.hook_tables()
        pairs = zip(context.trees[: batch.replicas], context.devices, strict=False)
        return [RunningReplica(rank, device, batch, tree, sources, tables) for rank, (tree, device) in enumerate(pairs)]

    def commit(self, replicas: Sequence[RunningReplica], threads: set[int]) -> None:
        """Write back what the replicas did. If that cannot be done, nothing is."""
        context, batch = self.context, replicas[0].batch
        changes = [replica.tree.changes() for replica in replicas]
        with warnings.Postponed(), LOCK, context:
            bind_weights.refreeze(context)
            restorers = [Restorer(context, replica.tree) for replica in replicas]
            try:
                structure = adoption.Adoption(context, restorers[0], changes)
                buffer_writes = buffers.BufferWrites(context, batch, restorers, changes)
                steps = [*structure.plan(), *buffer_writes.plan()]
                steps += AttributeWrites(context, batch, restorers, structure, buffer_writes).plan(changes)
            except BaseException:
                self._undo(changes)
                raise
            _take_all(steps)
            handles.watch_tensor_hooks(replicas, functools.partial(_after_this_backward, weakref.ref(self)))
            handles.redirect_to_source(replicas, structure.rehooked)
            shared.after_first_call(context, batch, self._shared_before, threads)
            context.journal.last_batch = self._last_batch = batch
            self._finish(changes)

    def commit_after_backward(self) -> None:
        """Write back the attributes that were set during a backward, as Grad-CAM's tensor hooks do."""
        with warnings.Postponed(), LOCK:
            self.awaited_backward = -1
            if (batch := self._last_batch) is None or self.is_stripped:
                return
            # The rules have been applied to the forward's writes already.
            context = dataclasses.replace(self.context, attributes={}, buffers={})
            trees = context.trees[: batch.replicas]
            changes = [tree.changes() for tree in trees]
            with context:
                restorers = [Restorer(context, tree) for tree in trees]
                structure = adoption.Adoption(context, restorers[0], changes)
                buffer_writes = buffers.BufferWrites(context, batch, restorers, changes)
                attribute_writes = AttributeWrites(context, batch, restorers, structure, buffer_writes)
                _take_all([*buffer_writes.plan(), *attribute_writes.plan(changes)])
            for tree, own in zip(trees, changes, strict=True):
                tree.accept(own)

    def roll_back(self, error: BaseException, names_in_code: frozenset[str]) -> None:
        """Drop what the replicas wrote, and tell the user if an attribute is the likely cause."""
        context = self.context
        with LOCK, context:
            bind_weights.refreeze(context)
            diagnosis.annotate(error, context, names_in_code)
            context.snapshot.survey.look_at_everything_again()
        self._undo([tree.changes() for tree in context.trees])

    def abandon(self) -> None:
        """The replicas are in an unknown state, and may still be running. They are never used again."""
        for tree in self.context.trees:
            tree.tangled = True

    @property
    def is_tangled(self) -> bool:
        return any(tree.tangled for tree in self.context.trees)

    def is_held(self) -> bool:
        return any(tree.is_held() for tree in self.context.trees)

    def strip(self, waited: bool) -> list[bool]:
        """Empty the trees, which nobody holds. Returns for each whether it can be used again."""
        if waited or self.exposed:
            for tree in self.context.trees:
                tree.changes()  # made by their holder, or during backward
        self.leave_replicas()
        self.is_stripped = True
        self.context.attributes.clear()  # they refer to the replicas, and would be counted in the next call
        return [not self.is_tangled and tree.strip() for tree in self.context.trees]

    def give_up(self) -> None:
        """We stop waiting for these replicas.

        If a graph calls into a replica that stores a tensor of that graph, neither is ever freed: the garbage
        collector cannot see through autograd. Once backward has run, the replica can do without the history.
        """
        if self.runs and self.list_dropped and self.transport.route.was_taken:
            for tree in self.context.trees:
                tree.drop_histories()
            self.leave_replicas()

    def leave_replicas(self) -> None:
        for tree in self.context.trees:
            if type(tree.spaces[0]) is Namespace:
                tree.spaces[0].lease = None

    def rank_of(self, module: object) -> int | None:
        return next((rank for rank, tree in enumerate(self.context.trees) if id(module) in tree.index), None)

    def _record(self) -> None:
        buffers.record(self.context)
        adoption.record(self.context)

    def _set_aside_presets(self) -> None:
        """What was set on the replicas since they were made or last ran is not the forward's doing."""
        for tree, presets in zip(self.context.trees, self.context.presets, strict=True):
            changes = tree.changes()
            for position, names in changes.attributes.items():
                for name in names:
                    presets.setdefault((position, name), tree.baseline[position].get(name, MISSING))
            tree.accept(changes)
        self._record()

    def _give_again(self, reductions: bool) -> None:
        context = self.context
        if any(
            given.rule.reduce or given.depends_on_batch
            for given in (*context.attributes.values(), *context.buffers.values())
        ):
            with LOCK, context, _torch.outside_inference_mode(grad=torch.is_grad_enabled()):
                Handout(context).give_again(
                    lambda given: bool(given.rule.reduce) if reductions else given.depends_on_batch
                )
            for tree in context.trees:
                tree.accept(tree.changes())
            self._record()

    def _finish(self, changes: Sequence[Changes]) -> None:
        """Let go of the values from before the call. Through their graphs they could hold every earlier call's."""
        context = self.context
        self.runs += 1
        self._shared_before = {}
        for tree, own in zip(context.trees, changes, strict=False):
            tree.accept(own)
        for table in (context.attributes, context.buffers):
            for given in table.values():
                given.forget_call()

    def _undo(self, changes: Sequence[Changes]) -> None:
        for tree, own in zip(self.context.trees, changes, strict=False):
            tree.undo(own)


def _after_this_backward(reference: Callable[[], Lease | None]) -> None:
    lease, backward = reference(), _torch.current_backward()
    if lease is not None and backward >= 0 and lease.awaited_backward != backward:
        lease.awaited_backward = backward
        _torch.after_backward(lease.commit_after_backward)


def _take_all(steps: Sequence[Step]) -> None:
    """Ctrl-C waits until the source is whole again."""
    taken = 0
    try:
        for step in steps:
            step()
            taken += 1
    except KeyboardInterrupt:
        _take_all(steps[taken:])
        raise


live: "weakref.WeakSet[Lease]" = weakref.WeakSet()


def find(modules: Sequence[nn.Module]) -> list[tuple[Lease, list[int]]]:
    """The leases to which these modules, or the owners of these methods, belong, each with their positions."""
    owners = [
        getattr(module, "__self__", module) if not isinstance(module, nn.Module) else module for module in modules
    ]
    with LOCK:
        leases = list(live)
    found = []
    for lease in leases:
        ranks = {position: rank for position, owner in enumerate(owners) if (rank := lease.rank_of(owner)) is not None}
        if sorted(ranks.values()) == list(range(len(ranks))) and ranks:
            found.append((lease, sorted(ranks, key=ranks.__getitem__)))
        elif ranks:
            site = lease.context.outline.site(0, "forward")
            problem = f"runs on replicas {list(ranks.values())} of one set, so what it writes is dropped, as in stock"
            warnings.warn_once(site, problem, "Pass parallel_apply the first replicas of a set, each once.")
    return found
