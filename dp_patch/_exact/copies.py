"""The copies of masks and other plain tensors that a call has made. Every layer asks for them again."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._sharded.partition import Partition
from dp_patch._transport.copies import without_repeats

_MOST_VIEWS = 8  # of one tensor. A loop over its slices would otherwise keep a copy of each.


class _CopiesOfTensor:
    """The copies of one version of one tensor, by the way in which they were asked for."""

    __slots__ = ("made", "storage", "version", "watcher")

    def __init__(self, tensor: Tensor, watcher: object) -> None:
        self.storage, self.version, self.watcher = _torch.storage_key(tensor), _torch.version(tensor), watcher
        self.made: dict[Hashable, Sequence[Tensor]] = {}


class _Saved:
    """Copies that a graph may have saved. It keeps none of them alive, and lives as long as device 0's."""

    def __init__(
        self, tensor: Tensor, copies: Sequence[Tensor], axis: int | None, on_death: Callable[..., Any]
    ) -> None:
        self._tensor = tensor.detach()
        self._version = _torch.version(tensor)
        self._axis = axis
        self._sizes = [] if axis is None else [copy.shape[axis] for copy in copies]
        self._copies = [weakref.ref(copies[0], on_death), *map(weakref.ref, copies[1:])]

    def follow_hidden_edit(self) -> None:
        """Repeat on the copies an edit that went past the version counter.

        On one device, backward would compute with the new values.
        """
        whole = self._tensor
        if _torch.version(whole) != self._version:
            return
        rows = [whole] * len(self._copies) if self._axis is None else whole.split_with_sizes(self._sizes, self._axis)
        for reference, edited in zip(self._copies, rows, strict=True):
            copy = reference()
            if copy is not None and _torch.storage_key(copy) != _torch.storage_key(whole):
                without_repeats(copy.data).copy_(without_repeats(edited))


class Copies:
    """A cache of plain tensors' copies on the devices. They go when their tensor dies, or may have been edited."""

    def __init__(self) -> None:
        self._known: dict[int, _CopiesOfTensor] = {}
        self._by_storage: dict[int | None, set[int]] = {}
        self._saved: dict[int | None, dict[object, _Saved]] = {}  # by storage. They outlive a passing view.

    def get(
        self, tensor: Tensor, axis: int | None, partition: Partition, make: Callable[[], Sequence[Tensor]]
    ) -> Sequence[Tensor]:
        """Each part's rows along ``axis``, or without one all of the tensor for each device, as ``make`` gives them."""
        with_graph = tensor.requires_grad and torch.is_grad_enabled()
        # Each layer makes its own view of a mask or a table of positions. They are kept under what they view.
        owner = tensor if with_graph else _owner_of(tensor)
        key = id(owner)
        known = self._known.get(key)
        if known is None or known.version != _torch.version(tensor) or len(known.made) > _MOST_VIEWS:
            self._forget(key)
            known = self._known[key] = _CopiesOfTensor(tensor, weakref.ref(owner, functools.partial(self._forget, key)))
            self._by_storage.setdefault(known.storage, set()).add(key)
        destination = partition.devices[: partition.reach] if axis is None else (axis, partition)
        view = None if owner is tensor else _view_of(tensor)
        way = destination, view, with_graph, torch.is_inference_mode_enabled()
        if way not in known.made:
            with _torch.outside_selective_checkpoints():
                made = make()
                if torch.is_grad_enabled() and _torch.storage_key(made[0]) == known.storage:
                    if axis is not None and tensor.ndim > 2:
                        made = [_apart_if_one_row(part, axis, tensor) for part in made]
                    saved, token = self._saved.setdefault(known.storage, {}), object()
                    saved[token] = _Saved(tensor, made, axis, functools.partial(saved.pop, token))
            known.made[way] = made
        return known.made[way]

    def note_write(self, storage: int | None, tensor_id: int) -> None:
        for saved in list(self._saved.get(storage, {}).values()):
            saved.follow_hidden_edit()
        self._forget(tensor_id)
        for key in self._by_storage.pop(storage, ()):
            self._known.pop(key, None)

    def clear(self) -> None:
        self._known.clear()
        self._by_storage.clear()
        for saved in self._saved.values():
            saved.clear()
        self._saved.clear()

    def _forget(self, key: int, dead: object = None) -> None:
        known = self._known.pop(key, None)
        if known is not None:
            others = self._by_storage.get(known.storage, set())
            others.discard(key)
            if not others:
                self._by_storage.pop(known.storage, None)


def _apart_if_one_row(part: Tensor, axis: int, whole: Tensor) -> Tensor:
    """A product saves a reshaped copy of a batch, which may then be edited. Of one row it would save a view."""
    if part.shape[axis] == 1 and part.device == whole.device and 0 not in part.stride():
        return part.clone()
    return part


def _owner_of(tensor: Tensor) -> Tensor:
    """What it is a view of, unless one of the two has been given other memory since."""
    base = _torch.base_of(tensor)
    return base if base is tensor or _torch.storage_key(base) == _torch.storage_key(tensor) else tensor


def _view_of(tensor: Tensor) -> Hashable:
    """What tells a view from every other."""
    place = _torch.storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
    return place, tensor.dtype, tensor.is_conj(), tensor.is_neg()
