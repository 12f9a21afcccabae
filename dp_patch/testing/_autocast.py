"""CUDA's autocast rules, by function name.

torch applies them only to tensors that really are on a GPU. The CPU's own autocast is no substitute:
it has other rules.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ._memory import Memory
from ._operators import tensors_in

# fmt: off
_LOWER_PRECISION = frozenset({
    "__matmul__", "__rmatmul__", "addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "chain_matmul", "conv1d",
    "conv2d", "conv3d", "conv_tbc", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "convolution",
    "einsum", "gru", "gru_cell", "linalg_multi_dot", "linalg_vecdot", "linear", "lstm", "lstm_cell", "matmul", "mm",
    "multi_head_attention_forward", "mv", "prelu", "rnn_relu", "rnn_relu_cell", "rnn_tanh", "rnn_tanh_cell",
    "scaled_dot_product_attention",
})
_FLOAT32 = frozenset({
    "__pow__", "__rdiv__", "__rpow__", "__rtruediv__", "acos", "asin", "binary_cross_entropy_with_logits", "cdist",
    "cosh", "cosine_embedding_loss", "cosine_similarity", "cross_entropy", "cumprod", "cumsum", "dist", "erfinv",
    "exp", "expm1", "group_norm", "hinge_embedding_loss", "huber_loss", "kl_div", "l1_loss", "layer_norm",
    "linalg_matrix_norm", "linalg_vector_norm", "log", "log10", "log1p", "log2", "log_softmax", "logsumexp",
    "margin_ranking_loss", "mse_loss", "multi_margin_loss", "multilabel_margin_loss", "nll_loss", "norm",
    "normalize", "pdist", "poisson_nll_loss", "pow", "prod", "reciprocal", "renorm", "rsqrt", "sinh",
    "smooth_l1_loss", "soft_margin_loss", "softmax", "softmin", "softplus", "sum", "tan", "triplet_margin_loss",
})
_WIDEST = frozenset({
    "addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "grid_sample", "index_put", "scatter_add",
    "tensordot", "vdot",
})
# fmt: on
_ELIGIBLE = (torch.float32, torch.float16, torch.bfloat16)


def cast_arguments(
    memory: Memory, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments as autocast, which must be on, would hand them to `func`."""
    name = getattr(func, "__name__", "")
    if kwargs.get("out") is not None or kwargs.get("dtype") is not None:
        return args, kwargs
    if name in _LOWER_PRECISION:
        dtype = torch.get_autocast_dtype("cuda")
    elif name in _FLOAT32:
        dtype = torch.float32
    elif name in _WIDEST:
        is_wide = any(tensor.dtype == torch.float32 for tensor in tensors_in((*args, *kwargs.values())))
        dtype = torch.float32 if is_wide else torch.get_autocast_dtype("cuda")
    else:
        return args, kwargs

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.dtype in _ELIGIBLE and memory.device_of(tensor) >= 0 else tensor

    return tree_map_only(Tensor, cast, (args, kwargs))  # type: ignore[no-any-return]
