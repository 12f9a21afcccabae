"""The tensors that all rows of a rowwise call have in common, such as weights, and the call's edits of them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._sharded.partition import Partition
from dp_patch._sharded.scope import Scope


class PartTensors(NamedTuple):
    """What each part has got, with the versions and the memory that those tensors had then."""

    tensors: Sequence[Tensor]
    versions: list[int]
    storages: list[int | None]

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> "PartTensors":
        return cls(tensors, _torch.versions(tensors), _torch.storage_keys(tensors))


class CommonTensors:
    """Gives each part its copies. An edit that all parts make alike counts once, and any other is refused."""

    def __init__(self, scope: Scope, partition: Partition) -> None:
        self._scope = scope
        self._partition = partition
        self._given: dict[int, tuple[Tensor, PartTensors]] = {}
        self._aliases: list[Tensor] = []

    def copies_of(self, tensor: Tensor) -> Sequence[Tensor]:
        if id(tensor) not in self._given:
            by_rank = self._scope.copies(tensor, self._partition)
            copies = [by_rank[rank] for rank in self._partition.ranks]
            if not isinstance(tensor, nn.Parameter):  # which are large, and seldom edited
                copies = _each_in_own_memory(copies)
            self._given[id(tensor)] = tensor, PartTensors.of(copies)
        return self._given[id(tensor)][1].tensors

    def originals(self) -> dict[int, Tensor]:
        """By the id of the first part's copy."""
        return {id(copies.tensors[0]): tensor for tensor, copies in self._given.values()}

    def note_alias(self, alias: Tensor) -> None:
        """Take note of a result of ``.data``, which counts its edits by itself."""
        self._aliases.append(alias)

    def was_edited(self, copies: PartTensors) -> bool:
        if PartTensors.of(copies.tensors)[1:] != copies[1:]:
            return True
        written = [alias for alias in self._aliases if _torch.version(alias)]
        return not set(_torch.storage_keys(written)).isdisjoint(copies.storages)

    def write_back(self, name: str) -> None:
        for tensor, copies in self._given.values():
            if not self.was_edited(copies):
                continue
            first, storage = copies.tensors[0].detach(), _torch.storage_key(copies.tensors[0])
            if storage == copies.storages[0] and first.shape != tensor.shape:  # copies lie side by side in a bucket
                self._scope.note_write([tensor])
                raise RuntimeError(
                    f"dp_patch: {name} is declared rowwise, but changed the shape of a tensor that all rows share in "
                    "place. Assign it a new tensor instead, or remove the declaration."
                )
            if any(other is not tensor and _overlap(other, tensor) for other, _ in self._given.values()):
                self._scope.note_write([tensor])
                raise RuntimeError(
                    f"dp_patch: {name} is declared rowwise, but edited a tensor that shares its memory with another, "
                    "which their copies do not. Keep one name for it, or remove the declaration."
                )
            counts_once = len(set(map(id, copies.tensors))) == len(copies.tensors)
            is_good = counts_once and are_equal(copies.tensors)
            if is_good and storage != copies.storages[0]:
                _torch.set_data(tensor, first.to(tensor.device))
            elif is_good and storage != _torch.storage_key(tensor):  # device 0 has no part
                tensor.data.copy_(first)
            self._scope.note_write([tensor])
            if not is_good:
                raise refusal(name, f"edited a tensor of shape {tuple(tensor.shape)} that all rows share")


def _each_in_own_memory(copies: Sequence[Tensor]) -> list[Tensor]:
    """A device has several parts after a ``cat`` of batches."""
    storages = _torch.storage_keys(copies)
    return [copy.clone() if storages[index] in storages[:index] else copy for index, copy in enumerate(copies)]


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Whether they begin within each other's bytes. Weights that lie side by side in one buffer do not."""
    if (storage := _torch.storage_key(first)) is None or storage != _torch.storage_key(second):
        return False
    earlier, later = sorted((first, second), key=lambda tensor: tensor.storage_offset() * tensor.element_size())
    last = sum((length - 1) * stride for length, stride in zip(earlier.shape, earlier.stride(), strict=True))
    return (
        later.storage_offset() * later.element_size() < (earlier.storage_offset() + last + 1) * earlier.element_size()
    )


def are_equal(tensors: Sequence[Tensor]) -> bool:
    return all(torch.equal(tensors[0], other.to(tensors[0].device)) for other in tensors[1:])


def refusal(name: str, write: str) -> RuntimeError:
    return RuntimeError(
        f"dp_patch: {name} is declared rowwise, but {write}, with another result for each part. Do that outside it, "
        "or remove the declaration."
    )
