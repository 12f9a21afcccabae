"""One attribute's per-device values, merged only when somebody reads it."""

import copy
import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

import torch
from torch import nn

from dp_patch import _torch
from dp_patch._lock import LOCK
from dp_patch._state import notes
from dp_patch._state.batch import Batch
from dp_patch._state.columns import Column, Columns, find_columns
from dp_patch._state.hidden import hidden_in
from dp_patch._state.inference import thaw
from dp_patch._state.merge import Guess, Merger, differ
from dp_patch._state.rules import AUTO, Rule
from dp_patch._state.stamp import Stamp
from dp_patch._state.values import (
    MISSING,
    Path,
    TooLarge,
    is_container,
    is_tensor,
    map_tensors,
    refill,
    tensors_in,
    warn_too_large,
)
from dp_patch._warnings import Site, warn, warn_guess

_UNREAD: Any = object()
NEVER_UNSET: Any = object()
_REMEDIES = {Guess.MEAN: '"mean"', Guess.FIRST: '"first"'}

live: "weakref.WeakSet[Shards]" = weakref.WeakSet()


class Shards:
    """Lies in the source's ``__dict__`` in place of a value. A descriptor on the class hides it.

    Attributes:
        parts: each replica's value, in which references to the model point at the source.
        columns: how the tensors in them are merged.
        refers: some part refers to the model, and must be translated for its replica.
        follow_first: every replica continues from device 0's part.
        origin: the source's own value, from which the parts were made.
        is_whole: there is one value for all, and we are here only to detach it for copies and pickles.
        unset_as: ``None`` or ``MISSING``, if that is what the source had before the replicas wrote.
        settled_as: the value that took its place on the source, which is no edit by the user.
    """

    def __init__(self, owner: nn.Module, site: Site, origin: Any = MISSING) -> None:
        self.owner, self.site, self.origin = weakref.ref(owner), site, origin
        self.settled_as: Any = _UNREAD
        self.parts: list[Any] = []
        self.devices: Sequence[torch.device] = ()
        self.columns: Columns = {}
        self.rule = AUTO
        self.refers = self.follow_first = self.is_whole = False
        self.unset_as: Any = NEVER_UNSET
        self._batch: Batch | None = None  # of the calls whose in-place additions have no columns yet
        self._shown = _UNREAD if origin is MISSING else origin
        self._stamp: Stamp | None = None
        self._guess: Guess | None = None
        self._outdated = self._edited = False
        self._may_hold_inference_tensors = True
        live.add(self)

    @property
    def has_batch_axis(self) -> bool:
        return any(column.axis is not None for column in self.columns.values())

    def note_call(self, batch: Batch) -> None:
        """The replicas have run with their parts, and may have edited them in place."""
        self._batch = batch if any(map(is_container, self.parts)) else None
        self._may_hold_inference_tensors |= torch.is_inference_mode_enabled()
        self._outdated = True
        if self._shown is not _UNREAD:
            self._stamp = Stamp(self._shown, bits=True)

    def replace_parts(self, parts: list[Any], devices: Sequence[torch.device], columns: Columns) -> None:
        self.parts, self.devices, self.columns = parts, devices, columns
        self._edited, self._may_hold_inference_tensors = False, True

    def update_columns(self, next_batch: Batch | None = None) -> None:
        """Account for what was put into the containers in place. That can wait while batches are split alike."""
        owner = self.owner()
        if self._batch is not None and self._batch != next_batch and owner is not None:
            self.columns = judge_columns(owner, self.site, self.rule, self.parts, self._batch, self.columns.values())
            self._batch = None

    def was_edited(self) -> bool:
        """Whether the user has changed the merged value in place, which outdates the parts."""
        self._edited = self._edited or (self._stamp is not None and self._stamp.changed())
        return self._edited

    def thaw(self) -> None:
        if self._may_hold_inference_tensors:
            columns = [column for column in self.columns.values() if column.first() is not None]
            firsts = [column.first() for column in columns]
            thaw([self.parts, firsts, *(column.dormant for column in columns)])
            for column, first in zip(columns, firsts, strict=True):
                column.first = weakref.ref(first)  # type: ignore[arg-type]
            self._may_hold_inference_tensors = False

    def merged(self) -> Any:
        """The value that one device would hold, or ``MISSING``."""
        if self.is_whole:
            return self.parts[0]
        with LOCK:
            if self._outdated and not self.was_edited():
                # With gradients whatever the reader's mode, or a first read for logging would cut a later loss off.
                with _torch.outside_inference_mode(grad=True):
                    self._show(self._merge())
                self._stamp, self._outdated = Stamp(self._shown, bits=True), False
            return self._shown

    def read(self) -> Any:
        """As :meth:`merged`, for the user, who is told of any guess."""
        value = self.merged()
        if self._guess and not self.rule.declared and not self._edited:
            problem = f'{self._guess.value} (rule "auto"). If each device holds a part of a total, declare "sum"'
            warn_guess(self.site, problem, _REMEDIES[self._guess])
        return value

    def _merge(self) -> Any:
        self.thaw()
        self.update_columns()
        merger = Merger(self.columns, self.devices[0])
        try:
            value = merger.merge(self.parts[:1] if self.follow_first else self.parts)
        except TooLarge:
            warn_too_large(self.site, "it shows device 0's value")
            return self.parts[0]
        self._guess = Guess.FIRST if self.follow_first and differ(self.parts) else merger.guess
        return value

    def _show(self, value: Any) -> None:
        """Keep the object that the user already has, where it can stand for the new value."""
        if self._shown is _UNREAD or not (refill(self._shown, value) or _interchangeable(self._shown, value)):
            self._shown = value

    def _detached(self) -> Any:
        return None if (value := self.read()) is MISSING else _detach(value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        value = self._detached()
        for tensor in filter(is_tensor, hidden_in(value)):
            if tensor.grad_fn is not None:
                memo.setdefault(id(tensor), tensor.detach().clone())
        return copy.deepcopy(value, memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        value = self._detached()
        if is_tensor(value):
            return value.__reduce_ex__(protocol)
        return operator.getitem, ((value,), 0)

    def __repr__(self) -> str:
        return f"<{self.site.name} on {len(self.parts)} devices; read it as an attribute to merge it>"


def judge_columns(
    owner: nn.Module, site: Site, rule: Rule, parts: Sequence[Any], batch: Batch, known: Iterable[Column]
) -> Columns:
    def judge(path: Path, tensors: Sequence[torch.Tensor]) -> int | None:
        return notes.axes_of(owner, site.name).judge(path, tensors, batch, rule, site)

    return find_columns(parts, known, batch, judge)


def _interchangeable(old: Any, new: Any) -> bool:
    if not is_tensor(old) and type(old) is not tuple:
        return False
    olds, news = tensors_in(old), tensors_in(new)
    same_graph = all(tensor.grad_fn is None for tensor in olds.values()) and [
        tensor.requires_grad for tensor in olds.values()
    ] == [tensor.requires_grad for tensor in news.values()]
    return bool(olds) and same_graph and not differ([old, new])


def _detach(value: Any) -> Any:
    try:
        return map_tensors(value, lambda tensor: tensor if tensor.grad_fn is None else tensor.detach())
    except TooLarge:
        return value


def settle(placeholders: Iterable[Shards], *, detach: bool = False) -> None:
    """Replace placeholders by their merged values. That is their last chance to announce a guess."""
    for shards in placeholders:
        owner, name = shards.owner(), shards.site.name
        if owner is not None and vars(owner).get(name) is shards:
            try:
                value = shards.read()
            except Exception as error:  # such as out of memory. The other attributes must still be settled.
                value = shards.parts[0]
                warn(f"{shards.site} could not be merged ({error!r}), and keeps only device 0's value.")
            shards.settled_as = _detach(value) if detach else value
            if shards.settled_as is MISSING:
                del vars(owner)[name]
            else:
                vars(owner)[name] = shards.settled_as
