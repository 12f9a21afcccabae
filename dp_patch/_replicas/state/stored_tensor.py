"""One tensor that every replica has stored, and what the source shows for it.

A list that collects results holds tensors from batches of many sizes, and from calls in which some replicas sat out.
So each remembers its own call.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._common.values import moved_to, weighted_mean
from dp_patch._replicas.state.axes import can_concatenate, sizes_along
from dp_patch._replicas.state.batch import Batch
from dp_patch._sharded.partition import dealer_for
from dp_patch._sharded.tensor import Sharded, from_parts, parts_of, whole_of
from dp_patch._transport.fingerprint import bits_of


class StoredTensor:
    """The tensors, in device order, and the axis along which they are joined, if any.

    Attributes:
        batch: of the call that stored them.
        shown: gives what the source shows, or None. It does not keep a spread tensor alive.
    """

    __slots__ = ("_marks", "axis", "batch", "parts", "shown")

    def __init__(self, parts: Sequence[Tensor], axis: int | None, batch: Batch) -> None:
        self.parts, self.axis, self.batch = parts, axis, batch
        self.shown: Callable[[], Tensor | None] = _nothing
        self._marks = _marks_of(parts) if axis is not None or not parts[0].ndim else []

    @property
    def is_mean(self) -> bool:
        parts = self.parts
        return self.axis is None and len(parts) > 1 and all(not own.ndim and own.is_floating_point() for own in parts)

    def show(self, tensor: Tensor, on_death: Callable[[Any], None] | None = None) -> Tensor:
        self.shown = weakref.ref(tensor, on_death) if type(tensor) is Sharded else lambda: tensor
        return tensor

    def merged(self, devices: Sequence[torch.device]) -> Tensor:
        """The tensor that one device would hold."""
        parts, axis = self.parts, self.axis
        if axis is not None and len(parts) > 1 and (sizes := sizes_along(parts, axis)) and _can_spread(parts, devices):
            spread = from_parts(parts, axis, dealer_for(tuple(devices)).partition(tuple(range(len(parts))), sizes))
            spread._parts.note_stored()
            return spread
        return self._joined(devices[0])

    def still_shown(self) -> Tensor | None:
        """After a call: what the source has shown so far, if that can stand for the parts as they are now."""
        shown = self.shown()
        if shown is None or shown is self.parts[0]:
            return None if self.axis is not None or self.is_mean else shown
        marks = _marks_of(self.parts)
        if [mark[1:] for mark in marks] != [mark[1:] for mark in self._marks]:
            return None
        was_edited = marks != self._marks
        return shown if self._is_alias(shown) or _can_overwrite(whole_of(shown)) or not was_edited else None

    def was_edited(self) -> bool:
        """Before a call: whether the source shows a spread tensor that has become whole, and has other values now."""
        shown = self.shown()
        if type(shown) is not Sharded or parts_of(shown):
            return False
        whole, known = whole_of(shown), shown._parts
        if known.was_edited or whole.shape != known.shape or whole.requires_grad != self.parts[0].requires_grad:
            return True
        return known.bits is None or not torch.equal(known.bits, bits_of(whole))

    def receive_edits(self) -> None:
        """After a call: give a copy that the source shows the values of the parts, which may have been edited."""
        shown, self._marks = self.shown(), self._marks and _marks_of(self.parts)
        if shown is not None and not self._is_alias(shown) and _can_overwrite(whole := whole_of(shown)):
            with torch.no_grad():
                whole.data.copy_(self._joined(whole.device))
            if type(shown) is Sharded:
                shown._parts.bits = bits_of(whole)

    def _is_alias(self, shown: Tensor) -> bool:
        spread = parts_of(shown)
        return shown is self.parts[0] or (spread is not None and spread.tensors[0] is self.parts[0])

    def _joined(self, device_0: torch.device) -> Tensor:
        parts = self.parts
        if self.axis is not None and len(parts) > 1 and can_concatenate(parts, self.axis):
            return torch.cat([moved_to(part, device_0) for part in parts], self.axis)
        if not self.is_mean:
            return parts[0]
        weights = self.batch.weights if self.batch.replicas == len(parts) else (1,) * len(parts)
        return weighted_mean([moved_to(part, device_0) for part in parts], weights)  # type: ignore[no-any-return]


def _nothing() -> None:
    return None


def _marks_of(parts: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    """The first of each shows any edit, and the others one that a copy of the values would not carry over."""
    return [(_torch.version(part), part.grad_fn, part.requires_grad, part.shape) for part in parts]


def _can_spread(parts: Sequence[Tensor], devices: Sequence[torch.device]) -> bool:
    first = parts[0]
    if len(parts) > len(devices) or first.layout is not torch.strided or first.is_quantized:
        return False
    kind = Tensor, first.dtype, first.requires_grad
    for part, device in zip(parts, devices, strict=False):
        if (type(part), part.dtype, part.requires_grad) != kind or part.device != device or not part.numel():
            return False
    return True


def _can_overwrite(tensor: Tensor) -> bool:
    is_plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_inference())
    return is_plain and 0 not in tensor.stride()
