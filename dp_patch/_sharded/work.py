"""Counting the multiply-adds of code for which no rule can tell them, by watching the kernels that it starts."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from dp_patch import _torch


def _product(left: int) -> Callable[[Sequence[Any], Any], int]:
    return lambda args, result: result.numel() * args[left].shape[-1]


def _convolution(args: Sequence[Any], result: Tensor) -> int:
    is_transposed = args[6]
    return (args[0] if is_transposed else result).numel() * math.prod(args[1].shape[1:])  # type: ignore[no-any-return]


def _attention(args: Sequence[Any], result: Any) -> int:
    return 2 * args[0].numel() * args[1].shape[-2]  # type: ignore[no-any-return]


def _recurrent(args: Sequence[Any], result: Any) -> int:
    return math.prod(args[0].shape[:-1]) * sum(map(Tensor.numel, args[1]))  # type: ignore[no-any-return]


_AMOUNTS: dict[str, Callable[[Sequence[Any], Any], int]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "_int_mm", "_scaled_mm", "_grouped_mm"), _product(0)),
    **dict.fromkeys(("addmm", "baddbmm", "addmv", "_addmm_activation"), _product(1)),
    "addbmm": lambda args, result: args[1].numel() * result.shape[-1],
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    **{
        f"_scaled_dot_product_{kind}": _attention
        for kind in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
    },
    "_cudnn_rnn": _recurrent,
}


# Other operators need two operands to have a product in them.
_OF_ONE_OPERAND = frozenset({"cov", "corrcoef", "matrix_power", "linalg_matrix_power"})


def may_multiply(function: object, operands: Sequence[Tensor]) -> bool:
    """Whether an operator without a rule is worth watching."""
    return (len(operands) > 1 or getattr(function, "__name__", "") in _OF_ONE_OPERAND) and _torch.can_watch(function)


class Tally(_torch.WatchingMode):
    """Adds up the multiply-adds of this thread's kernels on devices. It does not see into a custom kernel."""

    amount = 0

    def note(self, name: str, args: Sequence[Any], result: Any) -> None:
        amount_of = _AMOUNTS.get(name) or _AMOUNTS.get(name.removesuffix("_"))
        if amount_of and not (args[0].is_nested or args[0].is_meta):
            self.amount += amount_of(args, result)
