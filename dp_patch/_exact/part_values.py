"""What each part of a rowwise call gets in place of a tensor, and how the parts' edits and results come back.

A tensor with the rows is split. Any other is *shared*: each part gets a copy. An edit of a shared tensor that all parts
make alike counts once, and any other is refused.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._common.values import is_tensor, rebuild
from dp_patch._common.walk import zip_items
from dp_patch._sharded.partition import Partition, Tensors
from dp_patch._sharded.scope import Scope
from dp_patch._sharded.subclasses import with_class_of, without_class
from dp_patch._sharded.tensor import from_parts, parts_of, uncovered, whole_of


class _Copied(NamedTuple):
    """A plain tensor, and each part's copy of it or of its rows, with the versions and the memory that those had."""

    tensor: Tensor
    copies: Tensors
    versions: list[int]
    storages: list[int | None]
    has_rows: bool
    is_argument: bool


@dataclass
class PartValues:
    """The values of one call of what is declared rowwise under this name."""

    _name: str
    scope: Scope
    _axis: int
    partition: Partition

    def __post_init__(self) -> None:
        # What the parts have got, by the id of the program's tensor and whether it may be split.
        self._given: dict[tuple[int, bool], Tensors] = {}
        self._wholes: dict[tuple[int, ...], Any] = {}  # what the parts' values stand for, by their ids
        self._copied: list[_Copied] = []
        self.data_aliases: list[Tensor] = []  # the results of `.data`, which count their edits by themselves

    def for_parts(self, tensor: Tensor, *, is_argument: bool = False) -> Tensors:
        """What each part gets. Only an argument is split: a module's tensor may be as long as the batch by chance."""
        is_weight = self.scope.is_weight(tensor)
        may_have_rows = is_argument and not is_weight
        key = id(tensor), may_have_rows  # a module's table stays whole, though it may be an argument too
        if key not in self._given:
            plain = uncovered(tensor) if is_weight else without_class(tensor)
            pieces = self._pieces_of(plain, is_argument, may_have_rows)
            self._given[key] = [with_class_of(tensor, piece) for piece in pieces]
            self.note_whole(self._given[key], tensor)
        return self._given[key]

    def note_whole(self, values: Sequence[Any], whole: Any) -> None:
        self._wholes[tuple(map(id, values))] = whole

    def _pieces_of(self, tensor: Tensor, is_argument: bool, may_have_rows: bool) -> Tensors:
        axis = self._axis
        partition = self.partition
        parts = parts_of(tensor)
        if parts and parts.axis == axis and parts.partition is partition:
            return parts.use()
        tensor = whole_of(tensor)
        copies: Tensors
        has_rows = may_have_rows and tensor.shape[axis : axis + 1] == (partition.total,)
        if has_rows:
            rows = zip(tensor.split_with_sizes(partition.sizes, axis), partition.places, strict=True)
            copies = [part.clone() if part.is_cpu else part.to(device, copy=True) for part, device in rows]
        elif tensor.is_cpu:
            copies = [tensor] * len(partition.ranks)
        else:
            copies = partition.by_part(self.scope.copies(tensor, partition))
            # A device has several parts after a `cat` of batches, and each may edit a buffer. Parameters are large.
            if not isinstance(tensor, nn.Parameter):
                storages = _torch.storage_keys(copies)
                copies = [
                    own.clone() if storages[place] in storages[:place] else own for place, own in enumerate(copies)
                ]
        self._copied.append(_Copied(tensor, copies, *_marks_of(copies), has_rows, is_argument))
        return copies

    def write_back(self) -> None:
        """Pass the function's edits of copies on to the tensors that they were made from."""
        written = set(_torch.storage_keys([alias for alias in self.data_aliases if _torch.version(alias)]))
        for copied in self._copied:
            versions, storages = _marks_of(copied.copies)
            was_counted = versions != copied.versions
            was_edited = was_counted or storages != copied.storages or not written.isdisjoint(storages)
            whole = copied.tensor
            # A native kernel writes past the version counter, and inference tensors have none. So rows always return.
            if copied.has_rows and (was_edited or not whole.requires_grad) and 0 not in whole.stride():
                rows = torch.cat([copy.to(whole.device) for copy in copied.copies], self._axis)
                with torch.inference_mode(whole.is_inference()):
                    (whole if was_counted else whole.data).copy_(rows)
                self.scope.note_write([whole])
            elif was_edited and not copied.has_rows:
                try:
                    self._write_shared(copied, has_new_memory=storages[0] != copied.storages[0])
                finally:
                    self.scope.note_write([whole])  # device 0's copy is the tensor's own memory

    def _write_shared(self, copied: _Copied, has_new_memory: bool) -> None:
        tensor = copied.tensor
        first = copied.copies[0].detach()
        if copied.is_argument:
            raise self._refusal(f"edited an argument that all rows share, of shape {tuple(tensor.shape)}")
        if first.shape != tensor.shape and not has_new_memory:  # copies lie side by side in a bucket
            raise self._refusal("changed the shape of a tensor that all rows share in place", "Assign it a new tensor")
        if any(other is not copied and _overlap(other.tensor, tensor) for other in self._copied):
            raise self._refusal("edited a tensor that shares its memory with another", "Keep one name for it")
        is_met_twice = len(set(map(id, copied.copies))) < len(copied.copies)
        if is_met_twice or not _are_equal(copied.copies):
            raise self._refusal(
                f"edited a tensor of shape {tuple(tensor.shape)} that all rows share, with another result for each part"
            )
        if has_new_memory:
            _torch.set_data(tensor, first.to(tensor.device))
        elif copied.storages[0] != _torch.storage_key(tensor):  # device 0 has no part
            tensor.data.copy_(first)

    def joined(self, values: Sequence[Any], attribute: str | None = None) -> Any:
        """One value for those that the parts have returned, or have set as this attribute."""
        key = tuple(map(id, values))
        if key not in self._wholes:
            self._wholes[key] = values[0] if len(set(key)) == 1 < len(key) else self._join(values, attribute)
        return self._wholes[key]

    def _join(self, values: Sequence[Any], attribute: str | None) -> Any:
        first = values[0]
        if all(map(is_tensor, values)):
            axis = self._axis
            if first.ndim > axis and len({value.shape[:axis] + value.shape[axis + 1 :] for value in values}) == 1:
                sizes = tuple(value.shape[axis] for value in values)
                # A result may have any number of rows. An attribute with other lengths is a table or the like.
                if attribute is None or sizes == self.partition.sizes:
                    return with_class_of(first, self._joined_rows(list(map(without_class, values)), sizes))
            if attribute and _are_equal(values):
                return first
            found = f"tensors of shapes {[tuple(value.shape) for value in values]}, which are no rows along axis {axis}"
        elif (columns := zip_items(values)) is not None:
            return rebuild(first, [self.joined(column, attribute) for column in columns.values()])
        elif all(value is first or (value == first) is True for value in values):
            return first
        else:
            found = f"different values, {first!r:.40} and {values[-1]!r:.40}"
        if attribute:
            raise self._refusal(f"set `{attribute}`, with another result for each part")
        raise self._refusal(f"the devices' parts gave {found}", "Return a value for each row and reduce it outside")

    def _joined_rows(self, rows: Tensors, sizes: tuple[int, ...]) -> Tensor:
        partition = self.partition
        if 0 in sizes or tuple(part.device for part in rows) != partition.places:
            return torch.cat([part.to("cpu" if rows[0].is_cpu else partition.device_0) for part in rows], self._axis)
        if sizes != partition.sizes:
            partition = partition.partitioner.partition(partition.ranks, sizes)
        result = from_parts(rows, self._axis, partition)
        for whole in self._wholes.values():
            if (parts := parts_of(uncovered(whole))) and rows[0].is_set_to(parts.tensors[0]):
                parts.add_view(result._parts, Tensor.detach, detached=True)  # so that an edit of one shows in both
                break
        return result

    def _refusal(self, problem: str, remedy: str = "Do that outside it") -> RuntimeError:
        return RuntimeError(
            f"dp_patch: {self._name} is declared rowwise, but {problem}. {remedy}, or remove the declaration."
        )


def _marks_of(tensors: Tensors) -> tuple[list[int], list[int | None]]:
    return _torch.versions(tensors), _torch.storage_keys(tensors)


def _are_equal(tensors: Tensors) -> bool:
    return all(torch.equal(tensors[0], other.to(tensors[0].device)) for other in tensors[1:])


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Whether one begins within the other's bytes. Weights that lie side by side in one buffer do not."""
    if (storage := _torch.storage_key(first)) is None or storage != _torch.storage_key(second):
        return False
    earlier, later = sorted((first, second), key=Tensor.data_ptr)
    last = sum((length - 1) * stride for length, stride in zip(earlier.shape, earlier.stride(), strict=True))
    return later.data_ptr() <= earlier.data_ptr() + last * earlier.itemsize
