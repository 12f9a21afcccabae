"""Buffers and caches that a forward makes and then fills. The first write of a spread tensor spreads them too.

Until then they are plain, so one that is meant for a native kernel stays fit for that. The program goes on with the
object that it holds, which has become a :class:`Cover`.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dp_patch import _sharded, _torch
from dp_patch._sharded.operands import Keywords, replace
from dp_patch._sharded.partition import Partition, Tensors
from dp_patch._sharded.tensor import Cover, blank_cover, parts_of, put_over, spread_copy


class _View(NamedTuple):
    """How a view was made of ``args[0]``."""

    function: Any
    args: Sequence[Any]
    kwargs: Keywords


class NewTensors:
    """The plain tensors that one call has made blank, what it has computed from them, and views of those.

    No other tensor may be replaced: somebody may have kept its address, as a CUDA graph does. Without a device
    it knows of none.
    """

    def __init__(self, device_0: torch.device | None) -> None:
        self._device_0 = device_0
        self._known: dict[int, tuple[weakref.ref[Tensor], _View | None]] = {}

    def note(self, tensor: Any, made_from: Tensors = (), view: _View | None = None) -> None:
        """What is made from others counts if the first of those does, as in ``torch.ones(...) * -1``."""
        if made_from and (made_from[0] not in self or id(tensor) in map(id, made_from)):
            return
        if type(tensor) is Tensor and tensor not in self and tensor.device == self._device_0:
            self._known[id(tensor)] = weakref.ref(tensor, functools.partial(self._known.pop, id(tensor))), view

    def note_view(self, function: Any, arguments: Any, result: Any) -> None:
        args = arguments[0]
        if args and args[0] in self and self.base_of(args[0]) is args[0]:
            copied = replace(arguments, Tensor, lambda tensor: tensor)  # the program may edit its lists
            self.note(result, view=_View(function, *copied))

    def forget(self, tensors: Tensors) -> None:
        """For those that unknown code has had."""
        for tensor in tensors if self._known else ():
            _, view = self._known.pop(id(tensor), (None, None))
            if view:
                self._known.pop(id(view.args[0]), None)

    def clear(self) -> None:
        self._known.clear()

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._known

    def base_of(self, tensor: Tensor) -> Tensor:
        view = self._known[id(tensor)][1]
        return view.args[0] if view else tensor  # type: ignore[no-any-return]

    def spread(self, tensor: Tensor, axis: int, partition: Partition) -> bool:
        """Spread one of them along this axis, together with its base. False if that cannot be done."""
        _, view = self._known[id(tensor)]
        base = self.base_of(tensor)
        if base not in self or not _torch.can_be_replaced([base, tensor] if view else [base]):
            return False
        # An axis of the base is the view's if it has the same length and stride.
        rows = tensor.shape[axis], tensor.stride(axis)
        axes = list(zip(base.shape, base.stride(), strict=True))
        if rows not in axes:
            return False
        with _torch.outside_selective_checkpoints(), torch.inference_mode(base.is_inference()):
            replacements = [(base, spread_copy(base, axes.index(rows), partition))]
            if view:
                args = replacements[0][1], *view.args[1:]
                replacements.append((tensor, _sharded.dispatch.run_operator(view.function, (), args, view.kwargs)))
        if not all(parts_of(new) for _, new in replacements):
            return False
        self.forget([tensor])
        for old, new in replacements:
            _torch.exchange(old, blank_cover(Cover, new))
            put_over(old, new)  # type: ignore[arg-type]
        return True
