"""Comparing the bits of tensors on different devices without moving them.

Version counters cannot do this: fused optimizers, ``.data`` and ``vector_to_parameters`` all write past them.
A fingerprint is 64 bits, depends on the position of every word, and is computed on the tensor's own device.
"""

from collections.abc import Iterator, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from dp_patch import _torch

_ROW_WORDS = 1024
# Hashing a block takes about three times its size in scratch memory, so blocks scale with the model.
_BLOCK_BYTES_RANGE = (1 << 16, 1 << 25)
_BLOCKS_PER_MODEL = 4
_MOST_BYTES_COPIED = 1 << 20
_MOST_NUMBERS_READ = 64
# Odd multipliers with well-spread bits, from the SplitMix64 generator, as signed integers.
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - (1 << 64), 0x94D049BB133111EB - (1 << 64))

form_of = attrgetter("dtype", "shape")


def can_fingerprint(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor or not _torch.overrides_torch_function(type(tensor))
    return plain and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


class Plan:
    """How to fingerprint lists of tensors of given dtypes and shapes in few kernels.

    Attributes:
        order: the positions of the tensors, in the order of their fingerprints.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        low, high = _BLOCK_BYTES_RANGE
        self._block_bytes = min(high, max(low, sum(tensor.nbytes for tensor in tensors) // _BLOCKS_PER_MODEL))
        alike: dict[object, list[int]] = {}
        for position, form in enumerate(map(form_of, tensors)):
            alike.setdefault(form, []).append(position)
        self._groups: list[list[int]] = []
        for positions in alike.values():
            step = max(1, self._block_bytes // max(1, tensors[positions[0]].nbytes))
            self._groups += [positions[start : start + step] for start in range(0, len(positions), step)]
        self.order = [position for group in self._groups for position in group]

    def fingerprints(self, tensors: Sequence[Tensor]) -> Tensor:
        """One int64 for each of these tensors, which are on one device."""
        with _torch.outside_inference_mode(grad=False), torch.autocast(tensors[0].device.type, enabled=False):
            weights = _scramble(torch.arange(1, _ROW_WORDS + 1, device=tensors[0].device)) * 2 + 1
            return torch.cat([self._hash(list(map(tensors.__getitem__, group)), weights) for group in self._groups])

    def _hash(self, group: list[Tensor], weights: Tensor) -> Tensor:
        if group[0].numel() == 0:
            return weights.new_zeros(len(group))
        # Words of at most 32 bits are widened to 64, so no change can vanish in the overflow.
        sums = [(block * weights[: block.shape[2]]).sum(2) for block in self._blocks(_as_words(group))]
        if len(sums) == 1 and sums[0].shape[1] == 1:
            return sums[0][:, 0]
        rows = torch.cat(sums, 1)
        return _scramble(rows + _scramble(torch.arange(rows.shape[1], device=rows.device))).sum(1)

    def _blocks(self, words: Tensor) -> Iterator[Tensor]:
        """Views of shape (tensors, rows, words in a row) that cover ``words``."""
        whole = words.shape[1] - words.shape[1] % _ROW_WORDS
        step = self._block_bytes // 4 // _ROW_WORDS * _ROW_WORDS
        for start in range(0, whole, step):
            yield words[:, start : min(start + step, whole)].unflatten(1, (-1, _ROW_WORDS))
        if whole < words.shape[1]:
            yield words[:, None, whole:]


def _as_words(group: list[Tensor]) -> Tensor:
    """One row of integers for each tensor, in logical order, so that the memory format plays no part."""
    joined = group[0] if len(group) == 1 else (torch.cat if group[0].ndim else torch.stack)(group)
    flat = joined.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    if flat.stride(0) != 1:  # a single element counts as contiguous whatever its stride
        flat = flat.as_strided((1,), (1,))
    if group[0].nbytes % 4:
        return flat.view(torch.uint8).view(len(group), -1)
    if flat.storage_offset() * flat.element_size() % 4:
        flat = flat.clone()
    return flat.view(torch.int32).view(len(group), -1)


def _scramble(values: Tensor) -> Tensor:
    for multiplier in _MULTIPLIERS:
        values = values * multiplier
        values = values ^ (values >> 32)
    return values


def bits_of(tensor: Tensor) -> Tensor:
    """For comparing one tensor at two moments: a copy of a small one, and else its fingerprint, if it has one."""
    if not can_fingerprint(tensor) or not tensor.numel():
        return torch.empty(0, device="cpu")
    return _as_words([tensor]).clone() if tensor.nbytes <= _MOST_BYTES_COPIED else Plan([tensor]).fingerprints([tensor])


def same_bits(tensors: Sequence[Tensor]) -> bool:
    """Whether tensors on any devices are all the same. Waits for those devices."""
    dense = [tensor.detach().to_dense() if tensor.is_sparse else tensor for tensor in tensors]
    if not all(map(can_fingerprint, dense)) or len(set(map(form_of, dense))) > 1:
        return False
    if dense[0].numel() <= _MOST_NUMBERS_READ:
        first, *others = (tensor.tolist() for tensor in dense)
        return all(other == first or str(other) == str(first) for other in others)  # NaN is unequal to itself
    plan = Plan(dense[:1])
    fingerprints = [plan.fingerprints([tensor]) for tensor in dense]
    return len({fingerprint.item() for fingerprint in fingerprints}) == 1
