"""Comparing the bits of tensors on different devices without moving them.

Version counters cannot do this: fused optimizers, ``.data`` and ``vector_to_parameters`` all write past them.
A fingerprint is 64 bits, and is computed on the tensor's own device. The tensor's bytes, in rows, are multiplied by a
fixed matrix of random bytes. That is exact, reads them once, and takes one kernel. Each row's products are then
scrambled with its number, and summed.
"""

import contextlib
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._transport import packing

_ROW_BYTES = 1024  # so that a row's products are exact in float32 too
_KEY_COLUMNS = 8  # each lets a change pass once in 256 times
_TILE_BYTES = 32 * _ROW_BYTES  # cuBLAS refuses some other numbers of rows
# Smaller tensors are joined first. From this size on, that would take longer than a kernel of their own.
_READ_IN_PLACE = 1 << 22
# Joining needs scratch memory, so buckets scale with the model.
_SMALLEST_BUCKET = 1 << 16
_LARGEST_BUCKET = 1 << 25
_BUCKETS_PER_MODEL = 4
_MOST_BYTES_COPIED = 1 << 20
_MOST_NUMBERS_READ = 256
# Odd multipliers with well-spread bits, from the SplitMix64 generator, as signed integers.
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - (1 << 64), 0x94D049BB133111EB - (1 << 64))

form_of = attrgetter("dtype", "shape")

# A fact of the machine, so it holds for every model.
_multiplies_bytes: dict[torch.device, bool] = {}


def can_fingerprint(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor or not _torch.overrides_torch_function(type(tensor))
    return plain and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


class _Constants(NamedTuple):
    """What a plan keeps on one device."""

    key: Tensor
    weights: Tensor
    zeros: dict[tuple[torch.dtype, int], Tensor]
    bounds: Tensor | None


class Plan:
    """How to fingerprint lists of tensors of given dtypes and shapes in few kernels.

    Attributes:
        order: for each fingerprint, the position of its tensor.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._sizes = [tensor.nbytes for tensor in tensors]
        # A large tensor is a kind of its own.
        kinds = [tensor.dtype if tensor.nbytes < _READ_IN_PLACE else object() for tensor in tensors]
        limit = min(max(sum(self._sizes) // _BUCKETS_PER_MODEL, _SMALLEST_BUCKET), _LARGEST_BUCKET)
        self._buckets = packing.grouped(kinds, self._sizes, limit)
        self._paddings: dict[int, tuple[torch.dtype, int]] = {}  # the zeros behind each tensor: their dtype and bytes
        self._bounds = [0]  # the rows at which tensors begin and end
        self._constants: dict[torch.device, _Constants] = {}
        end = 0
        for bucket in self._buckets:
            for position in bucket:
                # No row holds bytes of two tensors, each tensor has a row, and each bucket is a whole number of tiles.
                size = self._sizes[position]
                step = _TILE_BYTES if position == bucket[-1] else _ROW_BYTES
                padding = -(end + size) % step if size else step - end % step
                end += size + padding
                self._paddings[position] = tensors[position].dtype, padding
                self._bounds.append(end // _ROW_BYTES)
        self.order = list(self._paddings)

    def fingerprints(self, tensors: Sequence[Tensor]) -> Tensor:
        """One int64 for each entry of ``order``. The tensors are on one device, and are cast to the plan's dtypes."""
        device = tensors[0].device
        # The current device picks the kernels.
        guard = contextlib.nullcontext() if device.index is None else _torch.on_device(device)
        with guard, _torch.outside_inference_mode(grad=False), torch.autocast(device.type, enabled=False):
            if device not in self._constants:
                self._constants[device] = self._new_constants(device)
            key, weights, zeros, bounds = self._constants[device]
            products = [_product(block, key) for block in self._blocks(tensors, zeros)]
            rows = torch.cat(products).view(torch.int64).mul_(weights).sum(1)
            rows = _scramble(rows.add_(torch.arange(len(rows), device=device), alpha=_MULTIPLIERS[0]))
            if bounds is None:
                return rows.sum(0, keepdim=True)
            sums_before = torch.cat([rows.new_zeros(1), rows.cumsum(0)])
            return sums_before.index_select(0, bounds).diff()

    def _blocks(self, tensors: Sequence[Tensor], zeros: dict[tuple[torch.dtype, int], Tensor]) -> Iterator[Tensor]:
        """The bytes for each kernel, in whole tiles. They come one at a time, since they may be copies."""
        for bucket in self._buckets:
            dtype, padding = self._paddings[bucket[0]]
            size = self._sizes[bucket[0]]
            if size >= _READ_IN_PLACE:
                flat = _bytes_of(tensors[bucket[0]].to(dtype))
                end = size - size % _TILE_BYTES
                for start in range(0, end, _LARGEST_BUCKET):
                    yield flat[start : min(start + _LARGEST_BUCKET, end)]
                if padding:  # which would take a copy of it all, so the last tile overlaps the one before
                    yield flat[-_TILE_BYTES:]
                continue
            parts = []
            for position in bucket:
                tensor = tensors[position]
                parts.append(tensor if tensor.ndim == 1 else tensor.flatten())
                if self._paddings[position] in zeros:
                    parts.append(zeros[self._paddings[position]])
            yield _bytes_of(torch.cat(parts).to(dtype))

    def _new_constants(self, device: torch.device) -> _Constants:
        noise = _scramble(torch.arange(1, _ROW_BYTES + _KEY_COLUMNS // 2 + 1, device=device))
        key = noise[:_ROW_BYTES].view(torch.int8).view(_KEY_COLUMNS, _ROW_BYTES).t()  # the layout that cuBLAS wants
        blank = torch.zeros(_TILE_BYTES, dtype=torch.int8, device=device)
        zeros = {(dtype, size): blank[:size].view(dtype) for dtype, size in set(self._paddings.values()) if size}
        bounds = None  # a single tensor needs no copy from the host
        if len(self.order) > 1:
            bounds = torch.tensor(self._bounds, dtype=torch.int32, device="cpu").to(device, non_blocking=True)
        return _Constants(key, noise[_ROW_BYTES:] * 2 + 1, zeros, bounds)


def _bytes_of(tensor: Tensor) -> Tensor:
    """The tensor's bytes in logical order, so that the memory format plays no part."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().flatten()
    if flat.stride(0) != 1:  # a single element counts as contiguous whatever its stride
        flat = flat.as_strided((1,), (1,))
    return flat.view(torch.int8)


def _product(block: Tensor, key: Tensor) -> Tensor:
    """Multiply the rows of a block by the key, exactly.

    It uses torch's kernel for bytes where the device has one and it has proved right. Both ways give the same.
    """
    rows = (block.clone() if block.data_ptr() % packing.ALIGNMENT else block).view(-1, _ROW_BYTES)
    if rows.device not in _multiplies_bytes:
        sample = key.t().repeat(4, 1)
        _multiplies_bytes[rows.device] = torch.equal(_byte_product(sample, key), _float_product(sample, key))
    return _byte_product(rows, key) if _multiplies_bytes[rows.device] else _float_product(rows, key)


def _byte_product(rows: Tensor, key: Tensor) -> Tensor:
    try:
        return _torch.multiply_bytes(rows, key)
    except RuntimeError as error:  # the device has no such kernel, or cuBLAS none for this shape
        if _torch.is_out_of_memory(error):
            raise
    return _float_product(rows, key)


def _float_product(rows: Tensor, key: Tensor) -> Tensor:
    """The same product in floats. Bytes are exact even in TF32 and bfloat16, whose sums are float32."""
    return (rows.float() @ key.float()).int()


def _scramble(values: Tensor) -> Tensor:
    for multiplier in _MULTIPLIERS:
        values = values * multiplier
        values = values ^ (values >> 32)
    return values


def bits_of(tensor: Tensor) -> Tensor:
    """For comparing one tensor at two moments: a copy of a small one, and else its fingerprint, if it has one."""
    if not can_fingerprint(tensor) or not tensor.numel():
        return torch.empty(0, device="cpu")
    if tensor.nbytes <= _MOST_BYTES_COPIED:
        return _bytes_of(tensor.detach()).clone()
    return Plan([tensor]).fingerprints([tensor])


def same_bits(tensors: Sequence[Tensor]) -> bool:
    """Whether tensors on any devices are all the same. Waits for those devices."""
    dense = [tensor.detach().to_dense() if tensor.is_sparse else tensor for tensor in tensors]
    if not all(map(can_fingerprint, dense)) or len(set(map(form_of, dense))) > 1:
        return False
    if dense[0].numel() <= _MOST_NUMBERS_READ:
        first, *others = (tensor.tolist() for tensor in dense)
        return all(other == first or str(other) == str(first) for other in others)  # NaN is unequal to itself
    plan = Plan(dense[:1])
    fingerprints = [plan.fingerprints([tensor]) for tensor in dense]  # all are started before the first wait
    return len(set(map(int, fingerprints))) == 1
