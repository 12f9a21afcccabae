"""The C++ collectives below `torch.nn.parallel.comm`, with the same aliasing as the real ones."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import _functions

from ._patches import Patches


def install(patches: Patches) -> None:
    patches.set(torch._C, "_broadcast", _broadcast)
    patches.set(torch._C, "_broadcast_out", _broadcast_out)
    patches.set(torch._C, "_broadcast_coalesced", _broadcast_coalesced)
    patches.set(torch._C, "_scatter", _scatter)
    patches.set(torch._C, "_scatter_out", _scatter_out)
    patches.set(torch._C, "_gather", _gather)
    patches.set(torch._C, "_gather_out", _gather_out)
    patches.replace(_functions, "_get_stream", torch.cuda.default_stream)
    # Without NCCL, torch reduces gradients by `to` and `add`.
    patches.replace(torch.cuda.nccl, "is_available", lambda tensors: False)


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.cuda(device) for device in devices]


def _broadcast_out(tensor: Tensor, out: Sequence[Tensor]) -> list[Tensor]:
    return [target.copy_(tensor) for target in out]


def _broadcast_coalesced(tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int) -> list[list[Tensor]]:
    source = torch.device("cuda", devices[0])
    if any(tensor.device != source for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
    copies = [list(tensors) for _ in devices]
    with torch.no_grad():
        for positions in _buckets(tensors, buffer_size):
            bucket = [tensors[position] for position in positions]
            flat = bucket[0] if bucket[0].is_sparse else torch._utils._flatten_dense_tensors(bucket)
            for device, outputs in zip(devices[1:], copies[1:], strict=True):
                sent = flat.cuda(device)
                parts = [sent] if sent.is_sparse else torch._utils._unflatten_dense_tensors(sent, bucket)
                for position, part in zip(positions, parts, strict=True):
                    # Unlike a view, `.data` has its own version counter.
                    outputs[position] = part.data
    return copies


def _buckets(tensors: Sequence[Tensor], limit: int) -> Iterator[list[int]]:
    """Positions of tensors that travel together: of one dtype, until they reach the limit."""
    filling: dict[torch.dtype, list[int]] = {}
    sizes: dict[torch.dtype, int] = {}
    for position, tensor in enumerate(tensors):
        if tensor.is_sparse:
            yield [position]
            continue
        dtype = tensor.dtype
        filling.setdefault(dtype, []).append(position)
        sizes[dtype] = sizes.get(dtype, 0) + tensor.nbytes
        if sizes[dtype] >= limit:
            del sizes[dtype]
            yield filling.pop(dtype)
    yield from filling.values()


def _scatter(
    tensor: Tensor, devices: Sequence[int], chunk_sizes: Sequence[int] | None, dim: int, streams: Any
) -> list[Tensor]:
    if chunk_sizes is not None and len(chunk_sizes) != len(devices):
        raise RuntimeError(
            "Expected devices and chunk_sizes to be of same length, but got "
            f"len(devices) = {len(devices)} and len(chunk_sizes) = {len(chunk_sizes)}"
        )
    chunks = tensor.chunk(len(devices), dim) if chunk_sizes is None else tensor.split_with_sizes(chunk_sizes, dim)
    return [chunk.cuda(device) for chunk, device in zip(chunks, devices, strict=False)]


def _scatter_out(tensor: Tensor, out: Sequence[Tensor], dim: int, streams: Any) -> list[Tensor]:
    chunks = tensor.split_with_sizes([target.size(dim) for target in out], dim)
    return [target.copy_(chunk) for target, chunk in zip(out, chunks, strict=True)]


def _gather(tensors: Sequence[Tensor], dim: int, destination: int) -> Tensor:
    shape = _gathered_shape(tensors, dim)
    is_channels_last = all(
        t.is_contiguous(memory_format=torch.channels_last) and not t.is_contiguous() for t in tensors
    )
    out = torch.empty(
        shape,
        dtype=tensors[0].dtype,
        device="cpu" if destination == -1 else torch.device("cuda", destination),
        memory_format=torch.channels_last if is_channels_last else torch.contiguous_format,
    )
    return _gather_out(tensors, out, dim)


def _gather_out(tensors: Sequence[Tensor], out: Tensor, dim: int) -> Tensor:
    shape = _gathered_shape(tensors, dim)
    if list(out.shape) != shape:
        raise RuntimeError(f"Expected out tensor to have shape {shape}, but got {list(out.shape)}")
    start = 0
    for tensor in tensors:
        out.narrow(dim, start, tensor.size(dim)).copy_(tensor)
        start += tensor.size(dim)
    return out


def _gathered_shape(tensors: Sequence[Tensor], dim: int) -> list[int]:
    if not tensors:
        raise RuntimeError("Expected at least one tensor to gather from")
    shape = list(tensors[0].shape)
    for index, tensor in enumerate(tensors):
        if not tensor.is_cuda:
            raise RuntimeError(f"Expected all input tensors to be CUDA tensors, but tensor at index {index} is not")
        if tensor.dim() != len(shape):
            raise RuntimeError(
                "Expected all input tensors to have the same number of dimensions, but "
                f"tensor at index {index} has {tensor.dim()} dimensions, (expected {len(shape)})"
            )
        shape[dim] = tensor.size(dim)
        if list(tensor.shape) != shape:
            raise RuntimeError(
                f"Input tensor at index {index} has invalid shape {list(tensor.shape)}, but expected {shape}"
            )
    shape[dim] = sum(tensor.size(dim) for tensor in tensors)
    return shape
