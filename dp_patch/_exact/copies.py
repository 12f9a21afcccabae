"""The copies of masks and other plain tensors that a call has made. Every layer asks for them again."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._sharded.movement import repeat_edit
from dp_patch._sharded.partition import Partition, Tensors
from dp_patch._sharded.parts import now
from dp_patch._transport.copies import without_repeats

_MOST_VIEWS = 8  # of one tensor. A loop over its slices would otherwise keep a copy of each.

Stamp = tuple[int, bool, int | None]  # a tensor's version, whether it needs a gradient, and the time of the last write


class _Known(NamedTuple):
    """The copies of one tensor and of its views, by the way in which they were asked for."""

    stamp: Stamp
    storage: int | None
    made: dict[tuple[Any, ...], Tensors]
    watcher: object  # the weak reference whose callback drops this


class _Saved(NamedTuple):
    """Copies that a graph may have saved, each with what it is a copy of. It lives as long as device 0's does."""

    version: int
    pairs: list[tuple[Tensor, "weakref.ref[Tensor]"]]
    watcher: object


class Copies:
    """A cache of plain tensors' copies on the devices. They go when their tensor dies, or may have been edited."""

    def __init__(self) -> None:
        # By storage. A version counter misses the writes through `.data`, and those of unknown code.
        # These are times, since a count could be the same again for a tensor that is given other memory.
        self._writes: dict[int | None, int] = {}
        self._known: dict[int, _Known] = {}  # by the id of the tensor
        self._saved: dict[int | None, dict[object, _Saved]] = {}  # by storage. They outlive a passing view.

    def stamp_of(self, tensor: Tensor) -> Stamp:
        """It stays the same for as long as the tensor does."""
        time = self._writes.get(_torch.storage_key(tensor)) if self._writes else None
        return _torch.version(tensor), tensor.requires_grad, time

    def get(self, tensor: Tensor, axis: int | None, partition: Partition, make: Callable[[], Tensors]) -> Tensors:
        """Each part's rows along ``axis``, or without one all of the tensor for each device, as ``make`` gives them."""
        with_graph = tensor.requires_grad and torch.is_grad_enabled()
        # Each layer makes its own view of a mask or a table of positions. They are kept under what they view.
        owner = tensor if with_graph else _torch.base_of(tensor)
        stamp = self.stamp_of(tensor)
        known = self._known.get(id(owner))
        if known is None or known.stamp != stamp or len(known.made) > _MOST_VIEWS:
            watcher = weakref.ref(owner, functools.partial(self._known.pop, id(owner)))
            known = self._known[id(owner)] = _Known(stamp, _torch.storage_key(tensor), {}, watcher)
        destination = partition.devices[: partition.device_count] if axis is None else partition
        view = None if owner is tensor else _view_of(tensor)
        way = axis, destination, view, with_graph, torch.is_inference_mode_enabled()
        if way not in known.made:
            with _torch.outside_selective_checkpoints():
                made = make()
                storage = _torch.storage_key(tensor)
                if torch.is_grad_enabled() and storage and storage == _torch.storage_key(made[0]):
                    made = self._prepare_for_edits(tensor.detach(), made, axis, partition)
            known.made[way] = made
        return known.made[way]

    def _prepare_for_edits(self, values: Tensor, copies: Tensors, axis: int | None, partition: Partition) -> Tensors:
        """For copies that a graph may save, and of which device 0's is on the tensor's own memory."""
        sources = [values] * len(copies) if axis is None else values.split_with_sizes(partition.sizes, axis)
        if axis is not None and values.ndim > 2:
            copies = [_apart_if_one_row(part, axis, values) for part in copies]
        saved = self._saved.setdefault(_torch.storage_key(values), {})
        token = object()
        watcher = weakref.ref(copies[0], functools.partial(saved.pop, token))
        pairs = list(zip(sources, map(weakref.ref, copies), strict=True))
        saved[token] = _Saved(_torch.version(values), pairs, watcher)
        return copies

    def note_write(self, storage: int | None, tensor: Tensor) -> None:
        """See Note [Hidden edits] in ``movement``. The copies of other tensors on that memory are outdated by stamp."""
        self._writes[storage] = now()
        for saved in list(self._saved.get(storage, {}).values()):
            for source, reference in saved.pairs:
                if _torch.version(source) == saved.version and (copy := reference()) is not None:
                    repeat_edit(without_repeats(source), without_repeats(copy.detach()))
        known = self._known.pop(id(tensor), None)
        if known is not None and known.storage != storage:
            _follow_to_new_memory(tensor.detach(), known)

    def clear(self) -> None:
        """Each table is in a reference cycle with its entries' callbacks."""
        self._known.clear()
        while self._saved:
            self._saved.popitem()[1].clear()


def _follow_to_new_memory(values: Tensor, known: _Known) -> None:
    """After an assignment to ``.data``, which a graph that has saved the tensor sees. Its views keep the old memory."""
    for (axis, partition, view, *_), copies in known.made.items():
        if view is None and axis is None:
            rows: Tensors = [values] * len(copies)
        elif view is None and values.shape[axis : axis + 1] == (partition.total,):
            rows = values.split_with_sizes(partition.sizes, axis)
        else:
            continue
        for copy, own in zip(copies, rows, strict=True):
            _torch.set_data(copy, own.to(copy.device))


def _apart_if_one_row(part: Tensor, axis: int, whole: Tensor) -> Tensor:
    """A product saves a reshaped copy of a batch, which may then be edited. Of one row it would save a view."""
    if part.shape[axis] == 1 and part.device == whole.device and 0 not in part.stride():
        return part.clone()
    return part


def _view_of(tensor: Tensor) -> Hashable:
    """What tells a view from every other."""
    place = _torch.storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
    return place, tensor.dtype, tensor.is_conj(), tensor.is_neg()
