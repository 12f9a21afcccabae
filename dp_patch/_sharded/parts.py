"""What stands behind one spread tensor, and how it becomes whole together with all that shares its memory."""

import contextlib
import functools
import itertools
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

Step = Callable[[Tensor], Tensor]  # makes the same view of a plain tensor

_clock = itertools.count()
_joining = _python.fork_safe_lock()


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
        with _joining:
            if self.whole is not None:
                return 0
            aliases = self.aliases = self.aliases or Aliases(self)
            with _torch.outside_recorders():
                return aliases.make_whole()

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


class Aliases:
    """A spread tensor and its views. They become whole together, so that an edit of one goes on showing in all.

    Attributes:
        joined_at: the :func:`now` at which they did.
    """

    __slots__ = ("__weakref__", "_copies", "_members", "_owner", "_saved", "_values", "joined_at")

    def __init__(self, owner: Parts) -> None:
        self._owner = weakref.ref(owner)
        self._members = [self._owner]
        self._values: Parts | None = None
        self._saved: tuple[Tensor, int, Sequence[Tensor], int] | None = None
        self._copies: list[tuple[StorageWeakRef, weakref.ref[Tensor], int]] = []  # with a part and its version then
        self.joined_at = -1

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
        members, values = self.members(), self._values or self._owner()
        assert values is not None
        nbytes, device_0 = values.nbytes, values.partition.device_0 if values.partition.ranks[0] else None
        with _torch.outside_transforms(), torch.inference_mode(values.tensors[0].is_inference()), torch.enable_grad():
            memory = movement.joined_values(values.tensors, values.axis, values.layout.strides, device_0)
            try:
                for member in members:
                    member.take_whole(memory)
            except BaseException:
                for member in members:
                    member.whole = member.history = None
                raise
        self.joined_at = now()
        if any(member.tensors[0].grad_fn is not None or member.was_used for member in members):
            self._saved = memory.detach(), _torch.version(memory), [part.data for part in values.tensors], values.axis
            _by_memory[_torch.storage_key(memory)] = self
        if any(member.was_used for member in members):
            _joined_after_use.add(self)
        else:
            self._values = None
            for member in members:
                member.tensors = ()
        return nbytes

    def follow_hidden_edit(self) -> None:
        """Repeat on the parts an edit of the whole that went past the version counter.

        Backward reads the parts, and on one device it would compute with the new values.
        """
        assert self._saved is not None
        memory, version, parts, axis = self._saved
        if _torch.version(memory) == version:
            self.refuse_hidden_edit()
            for part, rows in zip(parts, memory.split_with_sizes([p.shape[axis] for p in parts], axis), strict=True):
                part.copy_(rows)


_joined_after_use: "weakref.WeakSet[Aliases]" = weakref.WeakSet()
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


@contextlib.contextmanager
def spread_as_at(moment: int) -> Iterator[None]:
    """Let what has become whole since then be spread again, so that a recomputation takes the first run's steps."""
    with _joining:
        groups = [(aliases, aliases.joined_at) for aliases in _joined_after_use if aliases.joined_at > moment]
        members = [(member, member.whole, member.history) for aliases, _ in groups for member in aliases.members()]
    try:
        for member, _, _ in members:
            member.whole = None
        yield
    finally:
        for member, whole, history in members:
            member.whole, member.history = whole, history
        for aliases, joined_at in groups:
            aliases.joined_at = joined_at
