"""The copies of masks and other plain tensors that a call has made. Every layer asks for them again."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch


class _Known:
    __slots__ = ("made", "storage", "version", "watcher")

    def __init__(self, tensor: Tensor, watcher: object) -> None:
        self.storage, self.version, self.watcher = _torch.storage_key(tensor), _torch.version(tensor), watcher
        self.made: dict[Hashable, Sequence[Tensor]] = {}


class Copies:
    """They go when their tensor dies, or may have been edited."""

    def __init__(self) -> None:
        self._known: dict[int, _Known] = {}
        self._by_storage: dict[int | None, set[int]] = {}

    def get(self, tensor: Tensor, way: Hashable, make: Callable[..., Sequence[Tensor]], *args: Any) -> Sequence[Tensor]:
        """``make(tensor, *args)``, unless it was made in this way before."""
        key = id(tensor)
        known = self._known.get(key)
        if known is None or known.version != _torch.version(tensor):
            self._forget(key)
            known = self._known[key] = _Known(tensor, weakref.ref(tensor, functools.partial(self._forget, key)))
            self._by_storage.setdefault(known.storage, set()).add(key)
        way = way, tensor.requires_grad and torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        if way not in known.made:
            known.made[way] = make(tensor, *args)
        return known.made[way]

    def note_write(self, storage: int | None, tensor_id: int) -> None:
        self._forget(tensor_id)
        for key in self._by_storage.pop(storage, ()):
            self._known.pop(key, None)

    def clear(self) -> None:
        self._known.clear()
        self._by_storage.clear()

    def _forget(self, key: int, dead: object = None) -> None:
        known = self._known.pop(key, None)
        if known is not None:
            others = self._by_storage.get(known.storage, set())
            others.discard(key)
            if not others:
                self._by_storage.pop(known.storage, None)
