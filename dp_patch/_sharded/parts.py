"""What stands behind one spread tensor, and how it becomes whole together with all that shares its memory.

Note [The life of a spread tensor]
The program holds a stand-in, which has no memory. Behind it is a :class:`Parts`, whose plain tensors have the values
and the graph. A tensor and its views form one :class:`Aliases`.

While it is spread, operators run on the parts, and its :class:`State` says what they may have left behind:

    UNUSED ---- an operator in grad mode ----> USED ---- one whose result needs a gradient ----> IN_GRAPH
                                                 ^------- an in-place edit renews its history -------'

A use of a view counts for its bases too. Too high a state costs memory or refuses a late hook. Too low a one would lose
a part of a gradient, so :meth:`Parts.use` assumes the highest, and whoever knows better takes that back.

Code that needs real memory makes it whole, for good: all the aliases are gathered into one piece of memory on device 0,
and operators get ``Parts.whole`` from then on. The state now decides what becomes of the parts:

- UNUSED: they are dropped, if no alias is in a higher state. Only device 0's memory stays, because a stream of the
  program may still be reading it, and would not know that it has gone.
- USED: they stay. A checkpoint's recomputation has to take the first run's steps, so it sees as spread what has become
  whole since that run began. That holds for its thread alone. It gets the present values, and its edits count.
- IN_GRAPH: as for USED, and the tensor's gradient arrives in pieces, at the parts. See ``gradients``.

The gathering runs on whichever stream is current, so each other stream waits for it before its first use.
"""

import contextlib
import enum
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from dp_patch import _python, _torch
from dp_patch._sharded import geometry, movement
from dp_patch._sharded.partition import Partition, Tensors
from dp_patch._transport.fingerprint import bits_of
from dp_patch._transport.streams import current_stream, is_capturing, take_over

Step = Callable[[Tensor], Tensor]  # makes the same view of a plain tensor
# A chain of views: its last step, and the chain before that. Chains share their beginnings, as a loop makes thousands.
_Path = tuple[Step, "_Path | None"]

# A number that is larger at each call. It orders spread tensors, gatherings, writes and the runs of checkpoints.
now = itertools.count().__next__


class State(enum.IntEnum):
    """What operators may have done with the parts. See Note [The life of a spread tensor]."""

    UNUSED = 0
    USED = 1
    IN_GRAPH = 2


# Every operator asks for these, and to look one up on its class takes longer than a call.
USED = State.USED
IN_GRAPH = State.IN_GRAPH


class Parts:
    """The rows of one tensor, on their devices. Only this file changes its state, and what it is a view of.

    Attributes:
        tensors: the parts. They are plain, and carry the autograd graph.
        whole: the plain tensor that has taken their place for good.
        history: ``whole.grad_fn`` when it did. If that has changed, the tensor was edited in place since.
        aliases: all that shares their memory, once there is a view.
        base: what this is a view of, as autograd sees it. A detached tensor has none.
        is_some_rows: it is a view that leaves out rows of its base.
        is_stored: replicas have left the parts on their modules.

    The others are places where other modules keep what belongs to this tensor:
        bits: the values of a stored one when it became whole, since writes through ``.data`` leave no other trace.
        grad, bypassed_node: what the program has got as ``.grad`` and as ``.grad_fn``. See ``gradients``.
        on_measure: is called when its shape is read, which no mode sees.
    """

    # Every operator makes one, and most keep these values. So they stand on the class.
    state = State.UNUSED
    whole: Tensor | None = None
    history: Any = None
    _version = 0  # of `whole`, when it took the parts' place

    aliases: "Aliases | None" = None
    base: "Parts | None" = None
    _path: _Path | None = None  # the views that lead here from the tensor that owns the memory
    _was_made_with_grad = False
    is_some_rows = False
    is_stored = False

    bits: Tensor | None = None
    grad: Tensor | None = None
    bypassed_node: Any = None
    on_measure: Callable[[], None] | None = None

    def __init__(self, tensors: Tensors, layout: geometry.Layout) -> None:
        self.tensors = tensors
        self.layout = layout
        self.made_at = now()

    @property
    def axis(self) -> int:
        return self.layout.axis

    @property
    def partition(self) -> Partition:
        return self.layout.partition

    @property
    def shape(self) -> torch.Size:
        return self.layout.shape

    @property
    def requires_grad(self) -> bool:
        return (self.tensors[0] if self.whole is None else self.whole).requires_grad

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.layout.dtype.itemsize

    @property
    def was_edited(self) -> bool:
        """Whether it has become whole, and has been edited in place since."""
        whole = self.whole
        return whole is not None and (whole.grad_fn is not self.history or _torch.version(whole) != self._version)

    def note_stored(self) -> None:
        """Mark the parts as left by replicas, which may have used them in any way."""
        self.is_stored = True
        self.state = IN_GRAPH

    def use(self, state: State = IN_GRAPH) -> Tensors:
        """The parts, for an operator. In grad mode, this tensor and its bases reach at least that state."""
        if torch.is_grad_enabled():
            used: Parts | None = self
            while used is not None:
                if used.state < state:
                    used.state = state
                used = used.base
        return self.tensors

    def leave_graph(self) -> None:
        """Take note that no graph leads to the parts as they are now."""
        self.state = min(self.state, USED)

    def note_copies(self, copies: Tensors) -> Tensors:
        """Remember that an operator gets these in place of the parts, and may save them for backward. Returns them."""
        if torch.is_grad_enabled():
            self._own_aliases().note_copies(self.tensors, copies)
        return copies

    def gather(self, device: torch.device | None = None) -> Tensor:
        """A plain copy, for reading."""
        strides = geometry.without_gaps(self.shape, self.layout.strides)
        values = movement.joined_values(self.tensors, self.axis, strides, device or self.partition.device_0)
        return movement.with_history_of(values, self.use(), self.axis, self.partition)

    def record_stream(self, stream: Any) -> None:
        """For the memory on device 0. The other parts are read there by copies, for which their own streams wait."""
        if self.whole is None:
            held = [part for part in self.tensors if part.device == self.partition.device_0]
        else:
            held = [self.whole, *self._own_aliases().on_device_0]
        for tensor in held:
            tensor.record_stream(stream)

    def add_view(self, view: "Parts", step: Step, *, detached: bool = False, some_rows: bool = False) -> "Parts":
        """Take note that ``step`` has made the parts of ``view`` from ours."""
        aliases = view.aliases = self.aliases or self._own_aliases()
        view._path = step, self._path
        view._was_made_with_grad = torch.is_grad_enabled()
        view.is_some_rows = some_rows or self.is_some_rows
        if detached:
            aliases.keep_values()
        else:
            view.base = self
        aliases.add(view)
        return view

    def _own_aliases(self) -> "Aliases":
        """Made when they are first needed. Threads that come here at once get the same."""
        return self.aliases or vars(self).setdefault("aliases", Aliases(self))  # type: ignore[no-any-return]

    def make_whole(self) -> int:
        """Replace the parts by a plain tensor on device 0, and so for every view. Returns the bytes gathered."""
        aliases = self._own_aliases()
        nbytes = 0
        if self.whole is None:
            with _python.lock_for(aliases), _torch.outside_recorders(), _torch.outside_selective_checkpoints():
                if self.whole is None:
                    nbytes = aliases.make_whole()
        aliases.wait_for_gathering(self.whole)
        return nbytes

    def take_whole(self, memory: Tensor) -> None:
        """Become the same view of the gathered ``memory`` that the parts were of theirs."""
        whole = self._same_view_of(memory)
        first = self.tensors[0]
        if first.requires_grad and not whole.requires_grad:
            if first.is_leaf and self.state < IN_GRAPH:
                whole = whole.detach().requires_grad_()
            else:
                whole = movement.with_history_of(whole, self.tensors, self.axis, self.partition)
        if first.retains_grad and not whole.is_leaf:
            whole.retain_grad()
        self.set_whole(whole)

    def _same_view_of(self, memory: Tensor) -> Tensor:
        path = self._path
        if path is None:
            return memory
        if self.base is not None:  # which has become whole just before
            assert self.base.whole is not None
            with torch.set_grad_enabled(self._was_made_with_grad):
                return path[0](self.base.whole)
        # The tensors on the way to a detached one may be gone, so take all their steps.
        steps = []
        while path is not None:
            step, path = path
            steps.append(step)
        view = memory.detach()
        for step in reversed(steps):
            view = step(view)
        return view

    def set_whole(self, whole: Tensor) -> None:
        self.whole = whole
        self.history = whole.grad_fn
        self._version = _torch.version(whole)
        self.bits = bits_of(whole) if self.is_stored else None

    def settle(self, *, keeps_parts: bool) -> None:
        """Once all the aliases are whole."""
        if keeps_parts:
            self.__class__ = _WholeAfterUse
        else:
            self.tensors = ()


class _WholeAfterUse(Parts):
    """Parts that a recomputation may need again. The class tells, so that all others pay nothing for the question."""

    @property
    def whole(self) -> Tensor | None:  # type: ignore[override]
        rerun = _thread.rerun
        if rerun is not None and rerun.time_of_joining(self._own_aliases()) == math.inf:
            return None
        return vars(self)["whole"]  # type: ignore[no-any-return]


class Aliases:
    """A spread tensor and its views. They become whole together, so that an edit of one goes on showing in all.

    Attributes:
        joined_at: the :func:`now` at which they did.
        on_device_0: the memory that the parts there had then.
    """

    joined_at = -1
    on_device_0: Tensors = ()
    _values: Parts | None = None  # the owner's parts, without their graph
    _streams: tuple[Any, ...] = ()  # the one that has gathered them, and those that have waited for it

    def __init__(self, owner: Parts) -> None:
        self._members = [weakref.ref(owner)]
        self._copies: list[tuple[StorageWeakRef, weakref.ref[Tensor], int]] = []  # with a part and its version then

    def add(self, member: Parts) -> None:
        count = len(self._members)
        if count >= 64 and count.bit_count() == 1:  # a tensor that lives long may be viewed without end
            self._members = list(map(weakref.ref, self.members()))
        self._members.append(weakref.ref(member))

    def members(self) -> list[Parts]:
        """Those that are still alive. Bases come before their views."""
        return [member for reference in self._members if (member := reference()) is not None]

    def keep_values(self) -> Parts:
        """Keep the owner's memory but not its graph, as a detached tensor must. Until then, its views keep it alive."""
        if self._values is None:
            owner = self._members[0]()
            assert owner is not None
            self._values = Parts([part.detach() for part in owner.tensors], owner.layout)
        return self._values

    def make_whole(self) -> int:
        if _thread.rerun is not None and self.joined_at >= 0:  # only this recomputation has seen them as spread
            _thread.rerun.rejoin(self)
            return 0
        members = self.members()
        with _as_when_made(members[0].tensors[0]):
            values = self.keep_values()
            memory = self._gather(values)
            try:
                for member in members:
                    member.take_whole(memory)
            except BaseException:
                for member in members:  # if one of them cannot become whole, none may
                    member.whole = member.history = None
                raise
            self.joined_at = now()
            was_used = any(member.state >= USED for member in members)
            # An operator may have saved its own result, which is no use of that.
            if was_used or any(member.tensors[0].grad_fn for member in members):
                self._keep_both(memory.detach(), values)
        for member in members:
            member.settle(keeps_parts=was_used)
        if not was_used:
            self._values = None
        return values.nbytes

    def _gather(self, values: Parts) -> Tensor:
        # Without a device it goes where the first part is, which also holds after simulated devices have gone.
        device = values.partition.device_0 if values.partition.ranks[0] else None
        memory = movement.joined_values(values.tensors, values.axis, values.layout.strides, device)
        if not memory.is_cpu:
            self._streams = (current_stream(memory.device),)
            with _torch.natively():  # they may have been made on other streams, and can be freed at any time
                for part in values.tensors:
                    part.record_stream(current_stream(part.device))
                self.on_device_0 = [part for part in values.tensors if part.device == memory.device]
        return memory

    def wait_for_gathering(self, whole: Any) -> None:
        """Before the current stream uses a whole. The program knows of no kernel that it would have to wait for."""
        if not self._streams or whole.is_cpu:  # as when simulated devices have gone
            return
        first = self._streams[0]
        stream = current_stream(first.device)
        if stream not in self._streams and not is_capturing(first.device):  # a capture begins with a synchronization
            take_over([whole], first, stream)
            self._streams += (stream,)

    def _keep_both(self, memory: Tensor, values: Parts) -> None:
        """A graph may have saved the parts, so the values exist twice from now on, and have to be kept equal."""
        rows = memory.split_with_sizes(values.partition.sizes, values.axis)
        self._memory = memory
        self._pairs = list(zip(values.tensors, rows, strict=True))  # each part, with its rows of that memory
        self._version_at_first = _torch.version(memory)
        self._last_equal = self._versions()  # when the memory and the parts were last made equal
        _by_memory[_torch.storage_key(memory)] = self

    def _versions(self) -> tuple[int, list[int]]:
        return _torch.version(self._memory), [_torch.version(part) for part, _ in self._pairs]

    def spread_again(self) -> None:
        """For a recomputation: give the parts the present values."""
        if self._versions()[0] != self._last_equal[0]:
            self._make_equal(self._pairs)

    def join_again(self) -> None:
        """Pass a recomputation's edits on to the whole. The views that it has made become whole too."""
        if self._versions()[1] != self._last_equal[1]:
            self._make_equal([(rows, part) for part, rows in self._pairs])
        with _as_when_made(self._memory):
            for member in self.members():
                if type(member) is Parts:
                    member.take_whole(self._memory)
                    member.settle(keeps_parts=True)

    def _make_equal(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        with _torch.natively(), _torch.outside_selective_checkpoints():
            for target, source in pairs:
                target.copy_(source)
        self._last_equal = self._versions()

    def note_copies(self, parts: Tensors, copies: Tensors) -> None:
        """For :meth:`refuse_hidden_edit`. It keeps no copy alive."""
        self._copies = [entry for entry in self._copies if not entry[0].expired()]
        own_memory = _torch.storage_keys(parts)
        for copy in copies:
            if _torch.storage_key(copy) not in own_memory:
                memory = StorageWeakRef(copy.untyped_storage())
                self._copies.append((memory, weakref.ref(parts[0]), _torch.version(parts[0])))

    def refuse_hidden_edit(self) -> None:
        """After an edit: raise if it was a hidden one, and a graph still holds a copy from before it."""
        for memory, reference, version in self._copies:
            part = reference()
            if part is not None and _torch.version(part) == version and not memory.expired():
                raise RuntimeError(
                    "dp_patch: a tensor was edited through .data after an operator saved a copy of it for backward. "
                    "One device would compute that gradient from the new values, and an exact call cannot. Make the "
                    "edit before the tensor is used, or on a clone()."
                )

    def follow_hidden_edit(self) -> None:
        """After an edit of the whole. See Note [Hidden edits] in ``movement``."""
        if _torch.version(self._memory) == self._version_at_first:
            self.refuse_hidden_edit()
            for part, rows in self._pairs:
                movement.repeat_edit(rows, part)


@contextlib.contextmanager
def _as_when_made(tensor: Tensor) -> Iterator[None]:
    """The whole gets the parts' history, in whatever mode it is first asked for."""
    with _torch.outside_transforms(), torch.inference_mode(tensor.is_inference()), torch.enable_grad():
        yield


# Those that have become whole, and whose parts a graph may have saved.
_by_memory: "weakref.WeakValueDictionary[int | None, Aliases]" = weakref.WeakValueDictionary()


def note_edits(tensors: Tensors) -> None:
    """Pass in-place edits of these plain tensors on to the parts that they were gathered from, if any."""
    for storage in _torch.storage_keys(tensors) if _by_memory else ():
        if aliases := _by_memory.get(storage):
            aliases.follow_hidden_edit()


class _Rerun:
    """What one recomputation sees as spread. It finds those tensors as it meets them.

    Args:
        first_run: the :func:`now` at which the run that it repeats began.
        outer: the recomputation that this thread was in, if checkpoints are nested.
    """

    def __init__(self, first_run: int, outer: "_Rerun | None") -> None:
        self._first_run = first_run
        self._start = now()
        self._outer = outer
        self._times: dict[Aliases, float] = {}

    def time_of_joining(self, aliases: Aliases) -> float:
        """When they became whole, as this recomputation sees it. Infinite while they are spread."""
        if aliases not in self._times:
            time = self._outer.time_of_joining(aliases) if self._outer else aliases.joined_at
            if not self._first_run < time < self._start:
                return time
            self._times[aliases] = math.inf
            aliases.spread_again()
        return self._times[aliases]

    def rejoin(self, aliases: Aliases) -> None:
        self._times[aliases] = now()
        aliases.join_again()

    def finish(self) -> None:
        for aliases, time in list(self._times.items()):
            if time == math.inf:
                self.rejoin(aliases)


class _Thread(threading.local):
    rerun: _Rerun | None = None


_thread = _Thread()


@contextlib.contextmanager
def spread_as_at(moment: int) -> Iterator[None]:
    """For this thread alone, let what has become whole since then be spread again."""
    outer = _thread.rerun
    rerun = _Rerun(moment, outer)
    try:
        _thread.rerun = rerun
        yield
    finally:
        try:
            rerun.finish()
        finally:
            _thread.rerun = outer
