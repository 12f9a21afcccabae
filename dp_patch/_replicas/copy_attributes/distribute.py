"""Making one replica's version of a value that lives on device 0."""

import copy
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dp_patch._common.arguments import moved_to
from dp_patch._common.values import Path, fields_of, is_array, is_tensor
from dp_patch._common.walk import map_leaves, tensors_in
from dp_patch._common.warnings import Site
from dp_patch._replicas.state.axes import Axes, existing_axis, split_error
from dp_patch._replicas.state.batch import Batch, Sizes
from dp_patch._replicas.state.rules import Rule
from dp_patch._replicas.state.stored import Ownership
from dp_patch._sharded.tensor import whole_of

NOTHING_KNOWN = Ownership(set(), set())


class Cut(NamedTuple):
    axis: int
    sizes: Sizes


def find_cuts(value: Any, rule: Rule, axes: Axes | None, batch: Batch, site: Site) -> dict[Path, Cut]:
    """Where to split the tensors in a value: where it is declared, or where a batch axis is known and fits."""
    cuts = {}
    for path, tensor in tensors_in(value).items():
        if tensor.is_nested:
            continue
        axis = axes.known.get(path) if axes else None
        if rule.dim is not None:
            axis = existing_axis(tensor, rule.dim, site)
        if axis is None or axis >= tensor.ndim:
            continue
        sizes = batch.split_of(tensor.shape[axis])
        if sizes:
            cuts[path] = Cut(axis, sizes)
            continue
        # What an earlier batch left is no mistake of the user's, and the forward may well overwrite it.
        left_over = axes is not None and axes.produced.get(path) == tuple(tensor.shape)
        if rule.dim is not None and (batch.splits or batch.replicas > 1) and not left_over:
            rows = f"has {sum(batch.weights)} rows" if batch.splits else "has no tensor argument"
            raise split_error(site, rule.dim, f"it has shape {tuple(tensor.shape)} and the call {rows}")
    return cuts


@dataclass(frozen=True)
class Distributor:
    """Moves values from one device to one replica.

    Attributes:
        is_member: recognises the model's own tensors, which are translated later instead.
    """

    origin: torch.device
    device: torch.device
    rank: int
    is_member: Callable[[object], bool]
    _copied_objects: dict[int, Any] = field(default_factory=dict)  # by the id of the original, which may hold itself

    def move(self, value: Any) -> Any:
        """Tensors and devices in a plain attribute or in tuples."""
        return map_leaves(value, lambda path, item: self._moved(item), tuples_only=True)

    def copy(
        self,
        value: Any,
        cuts: Mapping[Path, Cut],
        private: bool,
        ready: Mapping[int, Tensor] | None = None,
        ownership: Ownership = NOTHING_KNOWN,
    ) -> Any:
        """A value that the replica may keep and edit.

        Args:
            value: the original.
            cuts: the tensors of which it gets only its shard.
            private: not even device 0 edits the original.
            ready: tensors to take in place of copies, by the id of the original.
            ownership: which of its objects are copied too, and which of its containers are not.
        """

        def own(path: Path, item: Any) -> Any:
            if ready and id(item) in ready:
                return moved_to(ready[id(item)], self.device)
            if path in cuts:
                axis, sizes = cuts[path]
                return self._tensor_copy(whole_of(item).narrow(axis, sum(sizes[: self.rank]), sizes[self.rank]))
            if is_tensor(item) and (private or self.rank) and not self.is_member(item):
                return self._tensor_copy(whole_of(item))
            is_own = bool(self.rank) and id(item) in ownership.objects
            if (private or is_own) and id(item) not in ownership.shared:
                if type(item) is deque:
                    return deque(self.copy(list(item), {}, private=True, ownership=ownership), item.maxlen)
                if type(item) in (set, bytearray) or is_array(item):
                    return item.copy()
            return self._moved(self.copy_object(item, ownership) if is_own else item)

        return map_leaves(value, own, copy_mutable=True, skips=lambda container: id(container) in ownership.shared)

    def copy_object(self, value: Any, ownership: Ownership = NOTHING_KNOWN) -> Any:
        """A private copy of an ordinary object, and of the containers and tensors that it holds."""
        if issubclass(type(value), nn.Module) or callable(value) or is_tensor(value) or not fields_of(value):
            return value
        if id(value) not in self._copied_objects:
            try:
                duplicate = copy.copy(value)
            except Exception:  # its own code may raise anything
                return value
            self._copied_objects[id(value)] = duplicate
            for name, item in fields_of(duplicate).items() if duplicate is not value else ():
                object.__setattr__(duplicate, name, self.copy(item, {}, private=True, ownership=ownership))
        return self._copied_objects[id(value)]

    def _moved(self, item: Any) -> Any:
        if is_tensor(item):
            item = whole_of(item)
            stays = self.rank == 0 or item.device != self.origin or self.is_member(item)
            return item if stays else item.to(self.device, copy=True)
        return self.device if type(item) is torch.device and item == self.origin else item

    def _tensor_copy(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, copy=True) if tensor.device == self.origin else tensor.clone()
