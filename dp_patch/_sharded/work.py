"""Counting the multiply-adds of code for which no rule can tell them, by watching the kernels that it starts."""

# mypy: no-warn-return-any

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dp_patch import _torch

# Other operators need two operands to have a product in them.
_OF_ONE_OPERAND = frozenset({"cov", "corrcoef", "matrix_power", "linalg_matrix_power"})


def may_multiply(function: object, operands: Sequence[Tensor]) -> bool:
    """Whether an operator without a rule is worth watching."""
    return (len(operands) > 1 or getattr(function, "__name__", "") in _OF_ONE_OPERAND) and _torch.can_watch(function)


class Tally(_torch.WatchingMode):
    """Adds up the multiply-adds of this thread's kernels on devices. It does not see into a custom kernel."""

    amount = 0

    def note(self, name: str, args: Sequence[Any], result: Any) -> None:
        if args and isinstance(args[0], Tensor) and not (args[0].is_nested or args[0].is_meta):
            self.amount += _multiply_adds(name.removesuffix("_"), args, result)


def _multiply_adds(kernel: str, args: Sequence[Any], result: Any) -> int:
    match kernel:
        case "mm" | "bmm" | "mv" | "dot" | "_int_mm" | "_scaled_mm" | "_grouped_mm":
            return result.numel() * args[0].shape[-1]
        case "addmm" | "baddbmm" | "addmv" | "_addmm_activation":
            return result.numel() * args[1].shape[-1]
        case "addbmm":
            return args[1].numel() * result.shape[-1]
        case "convolution" | "_convolution":
            is_transposed = args[6]
            return (args[0] if is_transposed else result).numel() * args[1].shape[1:].numel()
        case "_cudnn_rnn":
            return args[0].shape[:-1].numel() * sum(map(Tensor.numel, args[1]))
    is_attention = re.fullmatch(r"_scaled_dot_product_\w+_attention(_for_cpu)?", kernel)
    return 2 * args[0].numel() * args[1].shape[-2] if is_attention else 0
