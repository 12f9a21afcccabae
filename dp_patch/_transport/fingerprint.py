"""Comparing the bits of tensors on different devices without moving them.

Version counters cannot do this: fused optimizers, ``.data`` and ``vector_to_parameters`` all write past them.
A fingerprint is 64 bits, and is computed on the tensor's own device. The tensor's bytes, in rows, are multiplied by a
fixed matrix of random bytes. That is exact, reads them once, and takes one kernel. Each row's products are then
scrambled with its number, and summed.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from dp_patch import _torch

_ROW_BYTES = 1024  # so that a row's products are exact in float32 too
_KEY_COLUMNS = 8  # each lets a change pass once in 256 times
_TILE_BYTES = 32 * _ROW_BYTES  # cuBLAS refuses some other numbers of rows
# Smaller tensors are joined first. From this size on, that would take longer than a kernel of their own.
_READ_IN_PLACE = 1 << 22
# Joining needs scratch memory, so blocks scale with the model.
_BLOCK_BYTES_RANGE = (1 << 16, 1 << 25)
_BLOCKS_PER_MODEL = 4
_MOST_BYTES_COPIED = 1 << 20
_MOST_NUMBERS_READ = 256
# Odd multipliers with well-spread bits, from the SplitMix64 generator, as signed integers.
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - (1 << 64), 0x94D049BB133111EB - (1 << 64))
_JOINED_AS_THEY_ARE = (torch.float32, torch.float16, torch.bfloat16, torch.float64)

form_of = attrgetter("dtype", "shape")

_multiplies_bytes: dict[torch.device, bool] = {}


def can_fingerprint(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor or not _torch.overrides_torch_function(type(tensor))
    return plain and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


class _Piece(NamedTuple):
    """A tensor, or a range of its bytes, and the zeros that fill its last row."""

    position: int
    span: slice | None
    padding: int


class _Constants(NamedTuple):
    """What a plan keeps on one device."""

    key: Tensor
    weights: Tensor
    zeros: dict[tuple[torch.dtype, int], Tensor]
    last_rows: Tensor | None


class Plan:
    """How to fingerprint lists of tensors of given dtypes and shapes in few kernels.

    Attributes:
        order: for each fingerprint, the position of its tensor. A large tensor has several, and an empty one none.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        low, high = _BLOCK_BYTES_RANGE
        limit = min(high, max(low, sum(tensor.nbytes for tensor in tensors) // _BLOCKS_PER_MODEL))
        blocks = list(_blocks_of(tensors, limit))
        self._blocks = [(dtype, _padded(pieces)) for dtype, pieces in blocks]
        sizes = [size for _, pieces in blocks for _, _, size in pieces]
        pieces = [piece for _, block in self._blocks for piece in block]
        self.order = [piece.position for piece in pieces]
        self._ends = list(accumulate(size + piece.padding for size, piece in zip(sizes, pieces, strict=True)))
        self._dtypes = [tensor.dtype for tensor in tensors]
        self._constants: dict[torch.device, _Constants] = {}

    def fingerprints(self, tensors: Sequence[Tensor]) -> Tensor:
        """One int64 for each entry of ``order``. The tensors are on one device, and are cast to the plan's dtypes."""
        return self.fingerprints_of(self.blocks(tensors), tensors[0].device)

    def blocks(self, tensors: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
        """The flat tensors that make up each block. They are views of those that are contiguous and need no cast."""
        zeros, dtypes = self._constants_on(tensors[0].device).zeros, self._dtypes

        def cast(position: int) -> Tensor:
            tensor = tensors[position]
            return tensor if tensor.dtype is dtypes[position] else tensor.to(dtypes[position])

        bytes_at = functools.lru_cache(1)(lambda position: _bytes_of(cast(position)))  # which may copy
        for dtype, pieces in self._blocks:
            parts = []
            for position, span, padding in pieces:
                tensor = bytes_at(position)[span] if span else cast(position)
                parts.append(tensor if tensor.ndim == 1 else tensor.flatten())
                if padding:
                    parts.append(zeros[dtype, padding])
            yield parts

    def fingerprints_of(self, blocks: Iterable[Sequence[Tensor]], device: torch.device) -> Tensor:
        # The current device picks the kernels.
        guard = contextlib.nullcontext() if device.index is None else getattr(torch, device.type).device(device.index)
        with guard, _torch.outside_inference_mode(grad=False), torch.autocast(device.type, enabled=False):
            if not self.order:
                return torch.zeros(0, dtype=torch.int64, device=device)
            constants = self._constants_on(device)
            products = [_product(_joined(parts), constants.key) for parts in blocks]
            rows = torch.cat(products).view(torch.int64).mul_(constants.weights).sum(1)
            rows = _scramble(rows.add_(torch.arange(len(rows), device=device), alpha=_MULTIPLIERS[0]))
            if constants.last_rows is None:
                return rows.sum(0, keepdim=True)
            totals = rows.cumsum(0).index_select(0, constants.last_rows)
            return totals.diff(prepend=totals.new_zeros(1))

    def _constants_on(self, device: torch.device) -> _Constants:
        return self._constants.get(device) or self._constants.setdefault(device, self._new_constants(device))

    def _new_constants(self, device: torch.device) -> _Constants:
        noise = _scramble(torch.arange(1, _ROW_BYTES + _KEY_COLUMNS // 2 + 1, device=device))
        key = noise[:_ROW_BYTES].view(torch.int8).view(_KEY_COLUMNS, _ROW_BYTES).t()  # the layout that cuBLAS wants
        blank = torch.zeros(_TILE_BYTES + _ROW_BYTES, dtype=torch.int8, device=device)
        paddings = {(dtype, piece.padding) for dtype, pieces in self._blocks for piece in pieces if piece.padding}
        zeros = {(dtype, size): blank[:size].view(dtype) for dtype, size in paddings}
        last_rows = [end // _ROW_BYTES - 1 for end in self._ends]
        table = torch.tensor(last_rows, dtype=torch.int32, device="cpu")
        ends = table.to(device, non_blocking=True) if len(last_rows) > 1 else None
        return _Constants(key, noise[_ROW_BYTES:] * 2 + 1, zeros, ends)


_Sized = tuple[int, slice | None, int]  # a piece, with its size in place of its padding


def _blocks_of(tensors: Sequence[Tensor], limit: int) -> Iterator[tuple[torch.dtype, list[_Sized]]]:
    """The pieces that are multiplied in one kernel, and the dtype in which they are joined."""
    filling: dict[torch.dtype, list[_Sized]] = {}
    sizes: dict[torch.dtype, int] = {}
    for position, tensor in enumerate(tensors):
        size, dtype = tensor.nbytes, tensor.dtype
        in_place = size - size % _TILE_BYTES if size >= _READ_IN_PLACE else 0
        for start in range(0, in_place, _BLOCK_BYTES_RANGE[1]):
            stop = min(start + _BLOCK_BYTES_RANGE[1], in_place)
            yield torch.int8, [(position, slice(start, stop), stop - start)]
        if size == in_place:
            continue
        span = slice(in_place, size) if in_place or dtype not in _JOINED_AS_THEY_ARE else None
        dtype = torch.int8 if span else dtype
        filling.setdefault(dtype, []).append((position, span, size - in_place))
        sizes[dtype] = sizes.get(dtype, 0) + size - in_place
        if sizes[dtype] >= limit:
            del sizes[dtype]
            yield dtype, filling.pop(dtype)
    yield from filling.items()


def _padded(block: list[_Sized]) -> list[_Piece]:
    """Pad the pieces, so that no row holds bytes of two tensors and the block is a whole number of tiles."""
    pieces = [_Piece(position, span, -size % _ROW_BYTES) for position, span, size in block]
    total = sum(size + -size % _ROW_BYTES for _, _, size in block)
    return [*pieces[:-1], pieces[-1]._replace(padding=pieces[-1].padding + -total % _TILE_BYTES)]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """The rows of a block."""
    if len(parts) > 1:
        return torch.cat(list(parts)).view(torch.int8).view(-1, _ROW_BYTES)
    flat = parts[0] if parts[0].dtype is torch.int8 else _bytes_of(parts[0])
    return (flat.clone() if flat.data_ptr() % 16 else flat).view(-1, _ROW_BYTES)


def _bytes_of(tensor: Tensor) -> Tensor:
    """The tensor's bytes in logical order, so that the memory format plays no part."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    if flat.stride(0) != 1:  # a single element counts as contiguous whatever its stride
        flat = flat.as_strided((1,), (1,))
    return flat.view(torch.int8)


def _product(rows: Tensor, key: Tensor) -> Tensor:
    """Multiply the rows by the key, exactly.

    It uses torch's kernel for bytes where the device has one and it has proved right. Both ways give the same.
    """
    device = rows.device
    if device not in _multiplies_bytes:
        sample, is_right = key.t().repeat(4, 1), False
        with _unless_unsupported():
            is_right = torch.equal(_torch.multiply_bytes(sample, key), _float_product(sample, key))
        _multiplies_bytes[device] = is_right
    if _multiplies_bytes[device]:
        with _unless_unsupported():  # cuBLAS may have no kernel for this shape
            return _torch.multiply_bytes(rows, key)
    return _float_product(rows, key)


@contextlib.contextmanager
def _unless_unsupported() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if _torch.is_out_of_memory(error):
            raise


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
    return _bytes_of(tensor).clone() if tensor.nbytes <= _MOST_BYTES_COPIED else Plan([tensor]).fingerprints([tensor])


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
    return len({tuple(fingerprint.tolist()) for fingerprint in fingerprints}) == 1
