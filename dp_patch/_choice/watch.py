"""Replicas that have to repeat a judged call. See Note [Judged and watched calls] in ``trace``.

Device 0's replica runs on the calling thread, so that it sees that thread's own variables as one device would. It is
always watched, since its tensors are on the source's memory. The others have copies, and can go on unwatched.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dp_patch import _torch
from dp_patch._choice import trace
from dp_patch._choice.judge import Assignment, results_of, tensors_at_ends, writes_to
from dp_patch._choice.lengths import Lengths
from dp_patch._choice.trace import UNKNOWN, Description, Origins, Result, Step, Trace, Write, Writes
from dp_patch._common import warnings
from dp_patch._common.arguments import Arguments
from dp_patch._common.call_log import CallLog
from dp_patch._common.placement import Placement
from dp_patch._common.snapshot import Snapshot
from dp_patch._common.values import is_mutable, is_tensor
from dp_patch._common.walk import tensors_in, visit
from dp_patch._exact.log import name_of
from dp_patch._replicas.call import call as call_on_replicas
from dp_patch._replicas.replica_set import ReplicaSet
from dp_patch._replicas.run import run_calls, start
from dp_patch._replicas.running import RunningReplica
from dp_patch._replicas.state.batch import Batch, Shard
from dp_patch._sharded.operands import find
from dp_patch._transport.faults import is_fault_of_machine

_PASSED_OVER = trace.NO_STEPS | _torch.RNN_FLATTENING


class TakenBack(NamedTuple):
    """The replicas have not repeated the judged call, and all is as it was before them.

    Attributes:
        step: the one that a replica was about to take, if that is what stopped it.
    """

    reason: str
    step: Step | None = None


class _Stop(BaseException):
    """Ends a replica's forward, past the program's ``except Exception``."""


def call(source: nn.Module, arguments: Arguments, placement: Placement, judged: Trace, log: CallLog) -> Any:
    """The output of the call on replicas, or :class:`TakenBack` if they do anything that the judged call has not."""
    watch = _Watch(judged)
    counts = log.calls, log.cache_hits
    try:
        with warnings.rehearsal():  # nothing is guessed, so there is nothing to warn of
            output = call_on_replicas(source, None, arguments, placement, watch.run)
    except (Exception, _Stop) as error:
        # An exact call may need less memory. The machine's other faults it would only hide.
        if watch.has_passed or (is_fault_of_machine(error) and not _torch.is_out_of_memory(error)):
            raise
        error.__traceback__ = None  # whose frames hold it in turn, and with it the model
        log.calls, log.cache_hits = counts
        return watch.stopped or TakenBack(f"a replica has raised {type(error).__name__}")
    judged.was_repeated = True
    if judged.aliases:
        # Scatter and gather copy. On one device, an attribute that was given an argument or an output is that tensor.
        modules = _torch.modules_of(source)
        tensors = tensors_at_ends(arguments, output)
        for (position, name, _), number in judged.aliases.items():
            if tensors[number].device == placement.devices[0]:
                vars(modules[position])[name] = tensors[number]
    return output


class _Watch:
    """One call. Beside the first replica, it watches any that has another number of rows, and all the first time."""

    def __init__(self, judged: Trace) -> None:
        self.judged = judged
        self.has_passed = False
        self.stopped: TakenBack | None = None

    def stop(self, reason: str, step: Step | None = None) -> NoReturn:
        self.stopped = self.stopped or TakenBack(reason, step)
        raise _Stop

    def run(
        self, replica_set: ReplicaSet, function: None, shards: Sequence[Shard], batch: Batch
    ) -> tuple[list[Any], list[RunningReplica]]:
        """Takes the place of the verb ``run``."""
        snapshot, shares_tensors = _snapshot_of(replica_set, shards[0])
        running = start(replica_set, batch)
        if snapshot.blind_spot:
            self.stop(snapshot.blind_spot)
        calls = [self._call_for(own, replica_set, snapshot) for own in running]
        # The others wait for the first where a stop is likely, or where they could edit a tensor of the source's.
        may_overlap = self.judged.was_repeated and not shares_tensors
        outputs = []
        try:
            for ranks in [slice(None)] if may_overlap else [slice(1), slice(1, None)]:
                group = calls[ranks], shards[ranks], replica_set.devices[ranks], running[ranks]
                outputs += run_calls(*group, [replica_set], first_runs_here=not ranks.start)
                self._check_shared(replica_set, snapshot)
        except (Exception, _Stop):
            snapshot.restore()
            raise
        finally:
            del snapshot, calls, group  # they hold parts of the replicas, which would then count as in use
        places = replica_set.module_layout.index
        replica_set.known_axes = {
            (places[key], name): axes for (key, name), axes in self.judged.axes.items() if key in places
        }
        self.has_passed = True
        return outputs, running

    def _call_for(self, running: RunningReplica, replica_set: ReplicaSet, snapshot: Snapshot) -> Callable[..., Any]:
        sizes = running.batch.weights
        if running.rank and self.judged.was_repeated and sizes[running.rank] == sizes[0]:
            return running.replica.modules[0]  # type: ignore[no-any-return]
        return _Follower(self, running, replica_set, snapshot).repeat

    def _check_shared(self, replica_set: ReplicaSet, snapshot: Snapshot) -> None:
        if snapshot.generators.have_moved():
            self.stop("it has drawn a random number")
        copies = (detector for sent in replica_set.attributes.values() for detector in sent.copies)
        if snapshot.changes() or any(detector.changed() for detector in copies):
            self.stop("it has edited an argument, or an object that replicas share")


def _snapshot_of(replica_set: ReplicaSet, shard: Shard) -> tuple[Snapshot, bool]:
    """Of what the first replica could edit in place. What it assigns stays on the replica until it is written back.

    Also whether all replicas reach a tensor that is not moved for each: one in a list, say, or on the host.
    """
    first = replica_set.replicas[0]
    own = tuple(dict.get(first.dicts[position], name) for position, name in replica_set.attributes)
    of_weights = (value for table in filter(None, map(vars, first.parameters)) for value in table.values())
    snapshot = Snapshot(
        replica_set.devices[0],
        values=[*replica_set.snapshot.tracker.shared.values(), *own, *filter(is_mutable, of_weights), shard],
        classes=replica_set.module_layout.classes_with_state,
        left_out={*first.index, *map(id, first.parameters), *map(id, first.buffers)},
    )
    leaves = (leaf for value in own for leaf in visit(value, tuples_only=True).values())
    moved = [*tensors_in(shard).values(), *(leaf for leaf in leaves if is_tensor(leaf) and not leaf.is_cpu)]
    return snapshot, bool(snapshot.tensors.keys() - map(id, moved))


class _Follower(TorchFunctionMode):
    """Holds one replica's forward to the judged steps, and stops it before it takes another."""

    def __init__(self, watch: _Watch, running: RunningReplica, replica_set: ReplicaSet, snapshot: Snapshot) -> None:
        super().__init__()
        self._watch = watch
        self._judged = watch.judged
        self._running = running
        self._replica_set = replica_set
        self._snapshot = snapshot
        self._origins = Origins(running.device)
        self._steps = iter(self._judged.steps)
        rows = running.batch.weights[running.rank]
        self._lengths = Lengths(self._judged, rows)
        self._shapes = self._judged.shapes_for(rows)

    def repeat(self, /, *args: Any, **kwargs: Any) -> Any:
        self._note_arguments((args, kwargs))
        self._origins.count_holders()
        self._note_state()
        self._state = set(self._origins.known)  # the ids of the tensors that may outlive the forward
        with self:
            output = [self._running.replica.modules[0](*args, **kwargs)]
        if self._watch.stopped:  # the forward has caught even that
            raise _Stop
        if not all(map(_is_lazy, self._steps)):
            self._watch.stop("it has left out operators")
        returned = self._origins.describe(output, [])
        if not self._lengths.describe_the_same(returned, self._judged.output):
            self._watch.stop("it has returned something else")
        writes = {(id(owner), name): self._origins.describe_write(old, new) for owner, name, old, new in self._writes()}
        self._check_writes(writes)
        self._state.update(id(alias) for aliases in self._running.data_aliases.values() for alias in aliases)
        if self._origins.has_any_escaped(output, returned, writes, self._state):
            self._watch.stop("it has kept a tensor outside the model")
        return output[0]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """It runs for every operator, so the usual case calls little."""
        kwargs = kwargs or {}
        if func in _PASSED_OVER:
            if func in trace.SIZE_QUERIES and args and not self._may_measure(args[0]):
                self._watch.stop("it has asked for a size that the judged call did not")
            return func(*args, **kwargs)
        description = self._origins.describe_step(func, args, kwargs)
        step = next(self._steps, None)
        if step is None or step.arguments != description or step.function != func:
            step = self._step_like(func, description, step)
        _, _, results, edits = step
        if edits and not self._running.rank:
            edited = list(map(find((args, kwargs), Tensor).__getitem__, edits))
            self._snapshot.keep(edited)
            self._state.update(map(id, edited))
        returned = func(*args, **kwargs)
        if type(returned) is Tensor and len(results) == 1 and returned.shape == self._shapes[results[0]]:
            self._origins.known[id(returned)] = weakref.ref(returned), results[0]
        else:
            self._note_results(step, results_of(func, args, returned))
        return returned

    def _may_measure(self, tensor: Tensor) -> bool:
        """An unknown tensor may be rows that an earlier call has stored, which a shard would not fit."""
        result = self._origins.find(tensor)
        return result is not None and (result.axis is None or result.was_measured)

    def _note_state(self) -> None:
        """One that has another shape by now stays unknown, and stops the replica if it is used."""
        replica = self._running.replica
        dicts = replica.dicts
        buffers = replica.tables[_torch.BUFFERS]
        for (position, name, path), result in self._judged.state.items():
            value = dicts[position][name] if name in dicts[position] else buffers[position].get(name)
            tensor = tensors_in(value).get(path) if path else value
            if isinstance(tensor, Tensor) and tensor.shape == result.shape:
                self._origins.note(tensor, result)

    def _note_results(self, step: Step, tensors: Sequence[Tensor]) -> None:
        if len(tensors) != len(step.results):
            self._watch.stop(f"`{name_of(step.function)}` has given another number of results")
        for tensor, result in zip(tensors, step.results, strict=True):
            if tensor.shape != self._shapes[result] and not self._lengths.explain(tensor.shape, result, step.function):
                self._watch.stop(f"`{name_of(step.function)}` has given a result of another shape")
            self._origins.note(tensor, result)

    def _note_arguments(self, arguments: Any) -> None:
        tensors = list(tensors_in(arguments).values())
        if len(tensors) != len(self._judged.arguments):
            self._watch.stop("it has got another number of tensors")
        for tensor, result in zip(tensors, self._judged.arguments, strict=True):
            self._lengths.learn_from_argument(tensor.shape, result)
            self._origins.note(tensor, result)

    def _step_like(self, function: Any, description: Description, step: Step | None) -> Step:
        """The next judged step, if it differs only in lengths. Those for a lazy attribute may be left out."""
        while step is not None:
            if step.function == function and self._lengths.describe_the_same(description, step.arguments):
                return step
            step = next(self._steps, None) if _is_lazy(step) else None
        reason = f"it has come to `{name_of(function)}` at another place or with other constants than the judged call"
        self._watch.stop(reason, Step(function, description))

    def _writes(self) -> Iterator[Assignment]:
        """As :func:`writes_to` gives them. Their owners are the source's modules and weights."""
        replica_set = self._replica_set
        replica = self._running.replica
        sources = self._running.sources
        changes = self._running.changes
        for position in changes.attributes:
            yield from writes_to(sources[position], replica.dicts[position], replica.baseline[position])
        for kind, position, before in changes.tables:
            if kind != _torch.BUFFERS:
                self._watch.stop("it has changed the model's structure or its hooks")
            yield from writes_to(sources[position], replica.tables[kind][position], before)
        if not self._running.rank and replica_set.tensor_attributes:  # the source takes only device 0's
            for place, before in replica_set.tensor_attributes.changes():
                source = [*replica_set.snapshot.parameters, *replica_set.snapshot.buffers][place]
                yield from writes_to(source, vars([*replica.parameters, *replica.buffers][place]), before)

    def _check_writes(self, writes: Writes) -> None:
        """A number may come from the size of the batch, once that was asked for. Then it must change as it did."""
        for key, write in writes.items():
            foreseen = self._judged.writes.get(key)
            if foreseen is None or UNKNOWN in write.value or not self._is_like(write, foreseen):
                self._watch.stop(f"it has written `{key[1]}` in another way than the judged call")
        required = {(id(self._running.sources[position]), name) for position, name, _ in self._judged.aliases}
        if self._judged.depends_on_size and not self._running.rank:
            required.update(key for key, foreseen in self._judged.writes.items() if foreseen.is_count)
        for _, name in required - writes.keys():
            self._watch.stop(f"it has not written `{name}`, as the judged call did")

    def _is_like(self, write: Write, foreseen: Write) -> bool:
        if not self._judged.depends_on_size:
            return self._lengths.describe_the_same(_tensors_in(write.value), _tensors_in(foreseen.value))
        if write.increase is not None and write.increase == foreseen.increase:
            return True
        return not foreseen.is_count and self._lengths.describe_the_same(write.value, foreseen.value)


def _is_lazy(step: Step) -> bool:
    return any(result.is_lazy for result in step.results)


def _tensors_in(description: Description) -> Description:
    """With the places of the other values left blank."""
    return [item if type(item) is Result or isinstance(item, type) else None for item in description]
