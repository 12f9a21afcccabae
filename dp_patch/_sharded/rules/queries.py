"""Operators that ask about a tensor, or only read it. For a weight, knowing that keeps its copies valid."""

from dp_patch._sharded.operation import Operation
from dp_patch._sharded.plans import NoRule, Plan
from dp_patch._sharded.table import define, no_rule, rule
from dp_patch._sharded.tensor import example_of


@rule(
    "Tensor.requires_grad Tensor.is_cuda Tensor.is_cpu Tensor.is_meta Tensor.is_mps Tensor.is_xpu Tensor.is_xla "
    "Tensor.is_ipu Tensor.is_sparse Tensor.is_sparse_csr Tensor.is_quantized Tensor.is_nested Tensor.is_mkldnn "
    "Tensor.layout Tensor.dtype Tensor.itemsize Tensor._version Tensor.element_size Tensor.is_pinned "
    "is_floating_point is_complex is_signed is_inference is_conj is_neg",
    is_query=True,
)
def _like_any_part(operation: Operation) -> Plan:
    return lambda call: call.function(example_of(call.tensors[0]))


@rule(
    "Tensor.shape Tensor.ndim Tensor.nbytes Tensor.size Tensor.dim Tensor.ndimension Tensor.nelement Tensor.stride "
    "Tensor.is_contiguous Tensor.__len__ numel",
    "input dim * memory_format",
    is_query=True,
)
def _geometry(operation: Operation) -> Plan:
    if len(operation.operands) > 1:
        raise NoRule
    operation.set(0, operation.spread().meta_tensor())
    answer = operation.function(*operation.args, **operation.kwargs)
    return lambda call: answer


@rule("Tensor.device", is_query=True)
def _device(operation: Operation) -> Plan:
    return lambda call: call.tensors[0].device


@rule("get_device", is_query=True)
def _device_index(operation: Operation) -> Plan:
    return lambda call: call.tensors[0].device.index


@rule("Tensor.tolist")
def _to_list(operation: Operation) -> Plan:
    return lambda call: call.tensors[0].detach().cpu().tolist()


define(
    "Tensor.item Tensor.__bool__ Tensor.__int__ Tensor.__float__ Tensor.__index__ Tensor.__complex__ "
    "Tensor.__format__ Tensor.__repr__ Tensor.__contains__ Tensor.__reversed__ is_nonzero equal allclose result_type "
    "is_same_size unique unique_consecutive bincount histc trace dot vdot kron diag quantile pdist "
    "take nonzero argwhere diag_embed hstack vstack",
    "input other * rtol atol equal_nan weights minlength bins min max dim as_tuple",
    no_rule,
)
