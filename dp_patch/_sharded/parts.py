"""What stands behind one spread tensor, and how it becomes whole together with all that shares its memory.

Note [The life of a spread tensor]

1. Spread. Operators run on the parts, and the graph leads to those.
2. Whole, for good. It and its views are gathered into one piece of memory on device 0, which operators get from then
   on. That happens on whichever stream is current, so each other stream waits for it before its first use. If an
   operator has had the parts in grad mode they stay, for backward. Otherwise only device 0's stay: a stream of the
   program may still be reading those, and it would not know that they have gone.
3. Spread again, for one thread and a while. A checkpoint's recomputation has to take the first run's steps, so it sees
   as spread what has become whole since that run began. It gets the present values, and its edits reach the whole.
"""

import contextlib
import functools
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from dp_patch import _python, _torch
from dp_patch._sharded import geometry, movement
from dp_patch._sharded.partition import Partition
from dp_patch._transport.fingerprint import bits_of
from dp_patch._transport.streams import current_stream, is_capturing, take_over

Step = Callable[[Tensor], Tensor]  # makes the same view of a plain tensor

_clock = itertools.count()


# A chain of views: its last step, and the chain before that. Chains share their beginnings, as a loop makes thousands.
_Path = tuple[Step, "_Path | None"]


def _steps_of(path: "_Path | None") -> list[Step]:
    steps = []
    while path is not None:
        step, path = path
        steps.append(step)
    return steps[::-1]


class Parts:
    """The rows of one tensor, on their devices.

    Attributes:
        tensors: the parts. They are plain, and carry the autograd graph.
        aliases: all that shares their memory, once there is a view.
        base: what this is a view of, as autograd sees it. A detached tensor has none.
        path: the views that lead here from the tensor that owns the memory.
        whole: the plain tensor that has taken the parts' place for good.
        history: ``whole.grad_fn`` when it did. If that has changed, the tensor was edited in place since.
        bypassed_node: what has been read as ``.grad_fn``, if a graph leads to the parts.
        was_used: an operator has had the parts in grad mode, so a checkpoint may need them again.
        is_in_graph: a graph may lead to the parts, so they keep a share in the gradient after ``whole`` is made.
        is_some_rows: it is a view that leaves out rows of its base.
        is_stored: replicas have left the parts on their modules.
        version: that of ``whole`` when it took their place.
        bits: the values of a stored one at that time, since writes through ``.data`` leave no other trace.
        grad: what has been read or set as ``.grad``.
        on_measure: is called when its shape is read, which no mode sees.
    """

    # Every operator makes one, and most keep these values. So they stand on the class.
    aliases: "Aliases | None" = None
    base: "Parts | None" = None
    path: _Path | None = None
    whole: Tensor | None = None
    grad: Tensor | None = None
    bits: Tensor | None = None
    on_measure: Callable[[], None] | None = None
    history: Any = None
    bypassed_node: Any = None
    version = 0
    was_used = is_in_graph = is_some_rows = is_stored = retains_grad = made_with_grad = False

    def __init__(self, tensors: Sequence[Tensor], layout: geometry.Layout) -> None:
        self.tensors, self.layout, self.made_at = tensors, layout, next(_clock)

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
    def root(self) -> "Parts":
        """The first of its bases, or else itself. A use of any view counts as one of that too."""
        root = self
        while root.base is not None:
            root = root.base
        return root

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.tensors[0].element_size()

    @property
    def was_edited(self) -> bool:
        """Whether it has become whole, and has been edited in place since."""
        whole = self.whole
        return whole is not None and (whole.grad_fn is not self.history or _torch.version(whole) != self.version)

    def note_stored(self) -> None:
        """Mark the parts as left by replicas, which may have used them in any way."""
        self.is_stored = self.was_used = self.is_in_graph = True
        self.retains_grad = self.tensors[0].retains_grad

    def use(self, *, with_gradient: bool = True) -> Sequence[Tensor]:
        """The parts, for an operator. In grad mode, note that, and whether a graph may now lead to them."""
        if torch.is_grad_enabled():
            used: Parts | None = self
            while used is not None:
                used.was_used = True
                used.is_in_graph |= with_gradient
                used = used.base
        return self.tensors

    def note_copies(self, copies: Sequence[Tensor]) -> Sequence[Tensor]:
        """Remember that an operator gets these in place of the parts, and may save them for backward. Returns them."""
        if torch.is_grad_enabled():
            self.aliases = self.aliases or Aliases(self)
            self.aliases.note_copies(self.tensors, copies)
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
            held = [self.whole, *getattr(self.aliases, "on_device_0", ())]
        for tensor in held:
            tensor.record_stream(stream)

    def add_view(self, view: "Parts", step: Step, *, detached: bool = False) -> "Parts":
        aliases = self.aliases = self.aliases or Aliases(self)
        view.aliases, view.path, view.made_with_grad = aliases, (step, self.path), torch.is_grad_enabled()
        if self.is_some_rows:
            view.is_some_rows = True
        if detached:
            aliases.outlive_owner()
        else:
            view.base = self
        aliases.add(view)
        return view

    def make_whole(self) -> int:
        """Replace the parts by a plain tensor on device 0, and so for every view. Returns the bytes gathered."""
        nbytes = 0
        if self.whole is None:
            aliases = self.aliases or vars(self).setdefault("aliases", Aliases(self))  # one for all threads
            with _python.lock_for(aliases), _torch.outside_recorders(), _torch.outside_selective_checkpoints():
                if self.whole is None:
                    nbytes = aliases.make_whole()
        if self.aliases:
            self.aliases.wait_for_gathering(self.whole)
        return nbytes

    def take_whole(self, memory: Tensor) -> None:
        """Become the same view of the gathered ``memory`` that the parts were of theirs."""
        if self.path is None:
            whole = memory
        elif self.base is None:
            whole = functools.reduce(lambda tensor, step: step(tensor), _steps_of(self.path), memory.detach())
        else:
            assert self.base.whole is not None
            with torch.set_grad_enabled(self.made_with_grad):
                whole = self.path[0](self.base.whole)
        if self.tensors[0].requires_grad and not whole.requires_grad:
            if self.tensors[0].is_leaf and not self.is_in_graph:
                whole = whole.detach().requires_grad_()
            else:
                whole = movement.with_history_of(whole, self.tensors, self.axis, self.partition)
        if self.retains_grad and not whole.is_leaf:
            whole.retain_grad()
        self.whole, self.history, self.version = whole, whole.grad_fn, _torch.version(whole)
        self.bits = bits_of(whole) if self.is_stored else None


class _WholeAfterUse(Parts):
    """Parts that a recomputation may need again. The class tells, so that all others pay nothing for the question."""

    @property
    def whole(self) -> Tensor | None:  # type: ignore[override]
        rerun = _thread.rerun
        assert self.aliases
        if rerun is not None and rerun.time_of_joining(self.aliases) == math.inf:
            return None
        return vars(self)["whole"]  # type: ignore[no-any-return]


class Aliases:
    """A spread tensor and its views. They become whole together, so that an edit of one goes on showing in all.

    Attributes:
        joined_at: the :func:`now` at which they did.
        on_device_0: the values that the parts there had then. See Note [The life of a spread tensor].
    """

    on_device_0: Sequence[Tensor] = ()
    joined_at = -1
    _values: Parts | None = None
    _saved: "_TwoForms | None" = None
    _streams: tuple[Any, ...] = ()  # the one that has gathered them, and those that have waited for it

    def __init__(self, owner: Parts) -> None:
        self._owner = weakref.ref(owner)
        self._members = [self._owner]
        self._copies: list[tuple[StorageWeakRef, weakref.ref[Tensor], int]] = []  # with a part and its version then

    def add(self, member: Parts) -> None:
        count = len(self._members)
        if count >= 64 and count.bit_count() == 1:  # a tensor that lives long may be viewed without end
            self._members = [reference for reference in self._members if reference() is not None]
        self._members.append(weakref.ref(member))

    def members(self) -> list[Parts]:
        """Those that are still alive. Bases come before their views."""
        return [member for reference in self._members if (member := reference()) is not None]

    def note_copies(self, parts: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
        shared, first = set(map(_torch.storage_key, parts)), parts[0]
        self._copies = [entry for entry in self._copies if not entry[0].expired()] + [
            (StorageWeakRef(copy.untyped_storage()), weakref.ref(first), _torch.version(first))
            for copy in copies
            if _torch.storage_key(copy) not in shared
        ]

    def refuse_hidden_edit(self) -> None:
        """After an edit: raise if it went past the version counter, and a graph still holds a copy from before it."""
        for memory, reference, version in self._copies:
            part = reference()
            if part is not None and _torch.version(part) == version and not memory.expired():
                raise RuntimeError(
                    "dp_patch: a tensor was edited through .data after an operator saved a copy of it for backward. "
                    "One device would compute that gradient from the new values, and an exact call cannot. Make the "
                    "edit before the tensor is used, or on a clone()."
                )

    def outlive_owner(self) -> None:
        """Keep the owner's memory but not its graph, as a detached tensor must."""
        if self._values is None:
            owner = self._owner()
            assert owner is not None
            detached = [part.detach() for part in owner.tensors]
            self._values = Parts(detached, owner.layout)

    def make_whole(self) -> int:
        if _thread.rerun is not None and self.joined_at >= 0:
            _thread.rerun.rejoin(self)
            return 0
        members, values = self.members(), self._values or self._owner()
        assert values is not None
        device_0 = values.partition.device_0 if values.partition.ranks[0] else None
        nbytes = values.nbytes
        with _as_when_made(values.tensors[0]):
            memory = movement.joined_values(values.tensors, values.axis, values.layout.strides, device_0)
            if not memory.is_cpu:
                self._streams = (current_stream(memory.device),)
                with _torch.natively():  # they may have been made on other streams, and can be freed at any time
                    for part in values.tensors:
                        part.record_stream(current_stream(part.device))
                    self.on_device_0 = [part.detach() for part in values.tensors if part.device == memory.device]
            try:
                for member in members:
                    member.take_whole(memory)
            except BaseException:
                for member in members:
                    member.whole = member.history = None
                raise
        self.joined_at = now()
        if any(member.tensors[0].grad_fn is not None or member.was_used for member in members):
            self._saved = _TwoForms(memory, values)
            _by_memory[_torch.storage_key(memory)] = self
        if any(member.was_used for member in members):
            for member in members:
                member.__class__ = _WholeAfterUse
        else:
            self._values = None
            for member in members:
                member.tensors = ()
        return nbytes

    def wait_for_gathering(self, whole: Any) -> None:
        """Before the current stream uses a whole. The program knows of no kernel that it would have to wait for."""
        if not self._streams or whole.is_cpu:  # as when simulated devices have gone
            return
        first = self._streams[0]
        stream = current_stream(first.device)
        if stream not in self._streams and not is_capturing(first.device):  # a capture begins with a synchronization
            take_over([whole], first, stream)
            self._streams += (stream,)

    def spread_again(self) -> None:
        assert self._saved is not None
        self._saved.update_parts()

    def join_again(self) -> None:
        """After :meth:`spread_again`. Views that were made meanwhile become whole too."""
        assert self._saved is not None
        self._saved.update_whole()
        with _as_when_made(self._saved.memory):
            for member in self.members():
                if type(member) is Parts:
                    member.take_whole(self._saved.memory)
                    member.__class__ = _WholeAfterUse

    def follow_hidden_edit(self) -> None:
        """Repeat on the parts an edit of the whole that went past the version counter.

        Backward reads the parts, and on one device it would compute with the new values.
        """
        assert self._saved is not None
        if not self._saved.has_counted_edit:
            self.refuse_hidden_edit()
            for part, rows in self._saved.pairs():
                part.data.copy_(rows)


class _TwoForms:
    """The values of a tensor that has become whole, and of its parts that a graph may have saved."""

    def __init__(self, memory: Tensor, values: Parts) -> None:
        self.memory = memory.detach()
        self._parts = [part.detach() for part in values.tensors]
        self._axis = values.axis
        self._version_at_first = _torch.version(memory)
        self._note_equal()

    @property
    def has_counted_edit(self) -> bool:
        return _torch.version(self.memory) != self._version_at_first

    def pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each part, with its rows of the whole."""
        sizes = [part.shape[self._axis] for part in self._parts]
        return zip(self._parts, self.memory.split_with_sizes(sizes, self._axis), strict=True)

    def update_parts(self) -> None:
        if _torch.version(self.memory) != self._whole_version:
            self._copy(self.pairs())

    def update_whole(self) -> None:
        if _torch.versions(self._parts) != self._part_versions:
            self._copy((rows, part) for part, rows in self.pairs())

    def _copy(self, pairs: Iterator[tuple[Tensor, Tensor]]) -> None:
        with _torch.natively(), _torch.outside_selective_checkpoints():
            for target, source in pairs:
                target.copy_(source)
        self._note_equal()

    def _note_equal(self) -> None:
        self._whole_version = _torch.version(self.memory)
        self._part_versions = _torch.versions(self._parts)


@contextlib.contextmanager
def _as_when_made(tensor: Tensor) -> Iterator[None]:
    """The whole gets the parts' history, in whatever mode it is first asked for."""
    with _torch.outside_transforms(), torch.inference_mode(tensor.is_inference()), torch.enable_grad():
        yield


# Those that have become whole, and whose parts a graph may have saved.
_by_memory: "weakref.WeakValueDictionary[int | None, Aliases]" = weakref.WeakValueDictionary()


def note_edits(tensors: Sequence[Tensor]) -> None:
    """Pass in-place edits of these plain tensors on to the parts that they were gathered from."""
    if not _by_memory:
        return
    for tensor in tensors:
        if aliases := _by_memory.get(_torch.storage_key(tensor)):
            aliases.follow_hidden_edit()


def now() -> int:
    """A number that is larger at each call. It orders the making and the gathering of spread tensors."""
    return next(_clock)


class _Rerun:
    """What one recomputation sees as spread. It finds those tensors as it meets them."""

    def __init__(self, first_run: int, outer: "_Rerun | None") -> None:
        self._first_run = first_run
        self._start = now()
        self._outer = outer
        self._times: dict[Aliases, float] = {}

    def time_of_joining(self, aliases: Aliases) -> float:
        """When they became whole, as this recomputation sees it. Infinite while they are spread."""
        if aliases in self._times:
            return self._times[aliases]
        time = self._outer.time_of_joining(aliases) if self._outer else aliases.joined_at
        if not self._first_run < time < self._start:
            return time
        self._times[aliases] = math.inf
        aliases.spread_again()
        return math.inf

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
