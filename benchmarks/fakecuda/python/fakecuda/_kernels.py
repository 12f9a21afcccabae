"""Operators that torch only reaches on CUDA, written with ordinary operators.

Each has the name and the arguments of the operator. They run below autograd, so their derivatives are torch's own.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., object])

_library = torch.library.Library("aten", "IMPL")


def _kernel(function: _Function) -> _Function:
    _library.impl(function.__name__, function, "CUDA")
    return function


def _single_launch(function: _Function) -> _Function:
    """For the operators that kernels.cpp lists in kInPython. A trace does not show the operators that they call."""
    _library.impl(function.__name__, function, "XLA")
    return function


def _plus(tensor: Tensor, other: Tensor | None) -> Tensor:
    return tensor if other is None else tensor + other


# Dropout. The CPU's kernel would draw from the CPU's generator.


@_single_launch
def native_dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    keep = torch.ones_like(input, dtype=torch.bool)
    if train is False:
        return input.clone(), keep
    keep.bernoulli_(1 - p)
    scale = 0.0 if p == 1 else 1 / (1 - p)
    return input * keep * scale, keep


# The kernels of SyncBatchNorm


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _by_channel(vector: Tensor, input: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (input.ndim - 2))


def _all_but_channels(input: Tensor) -> list[int]:
    return [0, *range(2, input.ndim)]


def _scale(invstd: Tensor, weight: Tensor | None, input: Tensor) -> Tensor:
    invstd = _by_channel(invstd, input)
    return invstd if weight is None else invstd * _by_channel(weight, input)


def _check_counts(counts: Tensor, dtype: torch.dtype) -> None:
    if counts.dtype != dtype:
        raise RuntimeError(f"Expected counts to have type {dtype} but got {counts.dtype}")


@_single_launch
def batch_norm_stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_widened(input), _all_but_channels(input), correction=0)
    return mean, (variance + eps).rsqrt()


@_single_launch
def batch_norm_gather_stats_with_counts(
    input: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    _check_counts(counts, input.dtype if running_mean is None else running_mean.dtype)
    total = counts.sum()
    weights = (counts / total).to(means.dtype)[:, None]
    mean = (weights * means).sum(0)
    variance = (weights * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    unbiased = variance * total / (total - 1)
    for running, new in ((running_mean, mean), (running_var, unbiased)):
        if running is not None:
            running.data.lerp_(new.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


@_single_launch
def batch_norm_elemt(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    output = (input - _by_channel(mean, input)) * _scale(invstd, weight, input)
    if bias is not None:
        output = output + _by_channel(bias, input)
    return output.to(input.dtype)


@_single_launch
def batch_norm_backward_reduce(
    grad: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    for_input: bool,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor | None, ...]:
    total = _widened(grad).sum(_all_but_channels(input))
    moment = (grad * (input - _by_channel(mean, input))).sum(_all_but_channels(input))
    dtype = total.dtype if weight is None else weight.dtype
    return (
        total if for_input else None,
        moment if for_input else None,
        (moment * invstd).to(dtype) if for_weight else None,
        total.to(dtype, copy=True) if for_bias else None,
    )


@_single_launch
def batch_norm_backward_elemt(
    grad: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    total: Tensor,
    moment: Tensor,
    counts: Tensor,
) -> Tensor:
    _check_counts(counts, torch.int32)
    by_variance = (input - _by_channel(mean, input)) * _by_channel(invstd, input) ** 2 * _by_channel(moment, input)
    centred = grad - (_by_channel(total, input) + by_variance) / counts.sum()
    return (centred * _scale(invstd, weight, input)).to(input.dtype)


# Recurrent layers. The letters are those of the formulas in the documentation of `nn.LSTM` and `nn.GRU`.


@_kernel
def _thnn_fused_lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = (_plus(input_gates, input_bias) + _plus(hidden_gates, hidden_bias)).chunk(4, 1)
    i = gates[0].sigmoid()
    f = gates[1].sigmoid()
    g = gates[2].tanh()
    o = gates[3].sigmoid()
    cy = f * cx + i * g
    return o * cy.tanh(), cy, torch.cat([i, f, g, o], 1)


@_kernel
def _thnn_fused_lstm_cell_backward_impl(
    grad_hy: Tensor | None, grad_cy: Tensor | None, cx: Tensor, cy: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    i, f, g, o = workspace.chunk(4, 1)
    squashed = cy.tanh()
    dh = torch.zeros_like(cy) if grad_hy is None else grad_hy
    dc = _plus(dh * o * (1 - squashed * squashed), grad_cy)
    di = dc * g * i * (1 - i)
    df = dc * cx * f * (1 - f)
    dg = dc * i * (1 - g * g)
    do = dh * squashed * o * (1 - o)
    gates = torch.cat([di, df, dg, do], 1)
    return gates, dc * f, gates.sum(0) if has_bias else None


@_kernel
def _thnn_fused_gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    xr, xz, xn = _plus(input_gates, input_bias).chunk(3, 1)
    hr, hz, hn = _plus(hidden_gates, hidden_bias).chunk(3, 1)
    r = (xr + hr).sigmoid()
    z = (xz + hz).sigmoid()
    n = (xn + r * hn).tanh()
    return n + z * (hx - n), torch.cat([r, z, n, hx, hn], 1)


@_kernel
def _thnn_fused_gru_cell_backward(grad_hy: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    r, z, n, hx, hn = workspace.chunk(5, 1)
    dn = grad_hy * (1 - z) * (1 - n * n)
    dr = dn * hn * r * (1 - r)
    dz = grad_hy * (hx - n) * z * (1 - z)
    input_gates = torch.cat([dr, dz, dn], 1)
    hidden_gates = torch.cat([dr, dz, dn * r], 1)
    biases = (input_gates.sum(0), hidden_gates.sum(0)) if has_bias else (None, None)
    return input_gates, hidden_gates, grad_hy * z, *biases


@_kernel
def _cudnn_rnn_flatten_weight(weights: list[Tensor], *layout: object) -> Tensor:
    """Moves the weights into one new buffer, and points them at it in place."""
    flat = torch.cat([weight.reshape(-1) for weight in weights])
    parts = flat.split([weight.numel() for weight in weights])
    for weight, part in zip(weights, parts, strict=True):
        weight.set_(part.view_as(weight))
    return flat


# CTC loss asks these whether a vendor's library can take it.
for _name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
    if hasattr(torch.ops.aten, _name):
        for _overload in ("", ".Tensor"):
            _library.impl(_name + _overload, lambda *args: False, "CUDA")
