"""Operators that ask about a tensor, or only read it. For a weight, knowing that keeps its copies valid."""

from typing import Any

from dp_patch._sharded.operation import Operation
from dp_patch._sharded.table import define, no_rule, rule
from dp_patch._sharded.tensor import example_of, meta_like


@rule(
    "Tensor.requires_grad Tensor.is_cuda Tensor.is_cpu Tensor.is_meta Tensor.is_mps Tensor.is_xpu Tensor.is_xla "
    "Tensor.is_ipu Tensor.is_sparse Tensor.is_sparse_csr Tensor.is_quantized Tensor.is_nested Tensor.is_mkldnn "
    "Tensor.layout Tensor.dtype Tensor.itemsize Tensor._version Tensor.element_size Tensor.is_pinned "
    "is_floating_point is_complex is_signed is_inference is_conj is_neg"
)
def _like_any_part(operation: Operation) -> Any:
    return operation.function(example_of(operation.get(0)))


@rule(
    "Tensor.shape Tensor.ndim Tensor.nbytes Tensor.size Tensor.dim Tensor.ndimension Tensor.nelement Tensor.stride "
    "Tensor.is_contiguous Tensor.names Tensor.has_names Tensor.__len__ numel",
    "input dim * memory_format",
)
def _geometry(operation: Operation) -> Any:
    return operation.function(meta_like(operation.get(0)), *operation.args[1:], **operation.kwargs)


@rule("get_device")
def _device_index(operation: Operation) -> Any:
    return operation.get(0).device.index


@rule("Tensor.tolist")
def _to_list(operation: Operation) -> Any:
    return operation.get(0).detach().cpu().tolist()


define(
    "Tensor.device Tensor.item Tensor.__bool__ Tensor.__int__ Tensor.__float__ Tensor.__index__ Tensor.__complex__ "
    "Tensor.__format__ Tensor.__repr__ Tensor.__contains__ Tensor.__reversed__ is_nonzero equal allclose result_type "
    "is_same_size unique unique_consecutive bincount histc trace dot vdot inner kron diag cov corrcoef quantile pdist "
    "tensordot isin take",
    "input other * rtol atol equal_nan weights minlength bins min max dim",
    no_rule,
)
