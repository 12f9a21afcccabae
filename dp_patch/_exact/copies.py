"""The copies of masks and other plain tensors that a call has made. Every layer asks for them again."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._sharded.movement import cut
from dp_patch._sharded.partition import Partition
from dp_patch._transport.copies import without_repeats
from dp_patch._transport.link import copy_to


class _Known:
    __slots__ = ("made", "storage", "version", "watcher")

    def __init__(self, tensor: Tensor, watcher: object) -> None:
        self.storage, self.version, self.watcher = _torch.storage_key(tensor), _torch.version(tensor), watcher
        self.made: dict[Hashable, Sequence[Tensor]] = {}


class _Saved:
    """Copies that a graph may have saved. It keeps none of them alive, and lives as long as device 0's."""

    def __init__(
        self, tensor: Tensor, copies: Sequence[Tensor], axis: int | None, on_death: Callable[..., Any]
    ) -> None:
        self._geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
        self._version, self._axis = _torch.version(tensor), axis
        self._sizes = [] if axis is None else [copy.shape[axis] for copy in copies]
        self._copies = [weakref.ref(copies[0], on_death), *map(weakref.ref, copies[1:])]

    def follow_hidden_edit(self) -> None:
        """On one device, backward computes with what was written past the version counter. So it does here."""
        device_0, *others = (reference() for reference in self._copies)
        if device_0 is None or _torch.version(device_0) != self._version:
            return
        whole = device_0.detach().as_strided(*self._geometry)
        rows = [whole] * len(self._copies) if self._axis is None else whole.split_with_sizes(self._sizes, self._axis)
        for copy, own in zip(others, rows[1:], strict=True):
            if copy is not None and copy.device != own.device:
                without_repeats(copy.data).copy_(without_repeats(own))


class Copies:
    """They go when their tensor dies, or may have been edited."""

    def __init__(self) -> None:
        self._known: dict[int, _Known] = {}
        self._by_storage: dict[int | None, set[int]] = {}
        self._saved: dict[int | None, dict[object, _Saved]] = {}  # by storage. They outlive a passing view.

    def get(self, tensor: Tensor, axis: int | None, partition: Partition) -> Sequence[Tensor]:
        """Each part's rows along ``axis``. Without one, all of the tensor for each device."""
        key = id(tensor)
        known = self._known.get(key)
        if known is None or known.version != _torch.version(tensor):
            self._forget(key)
            known = self._known[key] = _Known(tensor, weakref.ref(tensor, functools.partial(self._forget, key)))
            self._by_storage.setdefault(known.storage, set()).add(key)
        devices = partition.devices[: partition.reach]
        with_graph = tensor.requires_grad and torch.is_grad_enabled()
        way = devices if axis is None else (axis, partition), with_graph, torch.is_inference_mode_enabled()
        if way not in known.made:
            made = known.made[way] = copy_to(tensor, devices) if axis is None else cut(tensor, axis, partition)
            if torch.is_grad_enabled() and _torch.storage_key(made[0]) == known.storage:
                saved, token = self._saved.setdefault(known.storage, {}), object()
                saved[token] = _Saved(tensor, made, axis, functools.partial(saved.pop, token))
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
