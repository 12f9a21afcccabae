"""Operators that look along some axes, keep the number of axes, and treat all others alike."""

import functools
from collections.abc import Callable
from typing import Any

from dp_patch._sharded.operation import EVERYWHERE, Key, Operation
from dp_patch._sharded.plans import NoRule, OperatorCall, Plan
from dp_patch._sharded.rules.helpers import call_once
from dp_patch._sharded.table import all_but, define, dims_of, ndim_of, rule
from dp_patch._sharded.tensor import spread_copy


def along(operation: Operation, default: Any = None, name: str = "dim", matching: str = "", whole: str = "") -> Plan:
    """``matching`` names the operands that have the input's rows, and ``whole`` those that every part needs."""
    ndim = operation.get(0).ndim
    dims = dims_of(operation.get(name, default), ndim)
    keys: list[Key] = [0, *matching.split()]
    if not dims or any(ndim_of(operation.get(key)) not in (0, ndim) for key in keys):
        raise NoRule
    axes = {key: all_but(ndim, *dims) if ndim_of(operation.get(key)) else EVERYWHERE for key in keys}
    return operation.share(axes | dict.fromkeys(whole.split(), EVERYWHERE))


def _along(default: Any = None, **options: Any) -> Callable[[Operation], Plan]:
    return functools.partial(along, default=default, **options)


define("softmax log_softmax softmin special.softmax special.log_softmax", "input dim dtype", along)
define("cumsum cumprod cummax cummin logcumsumexp", "input dim * dtype", along, in_place=True)
define("argsort", "input dim descending * stable", _along(-1))
define("topk", "input k dim largest sorted", _along(-1))
define("roll", "input shifts dims", _along(name="dims"))
define("normalize", "", _along(1))
define("prelu", "input weight", _along(1, whole="weight"))
define("glu", "input dim", _along(-1))
define("diff", "input n dim prepend append", _along(-1, matching="prepend append"))
define("gather", "input dim index * sparse_grad", _along(matching="index"))
define("take_along_dim", "input indices dim", _along(matching="indices"))
define(
    "scatter scatter_add scatter_reduce",
    "input dim index src reduce * value include_self",
    _along(matching="index src"),
    in_place=True,
)
define("index_fill", "input dim index value", _along(whole="index value"), in_place=True)
define("linalg.cross", "input other * dim", _along(-1, matching="other"))
define("cross", "input other dim", _along(matching="other"))
# Linear attention solves a small system for each chunk of each sample.
define("linalg.solve linalg.solve_triangular", "A B * left upper unitriangular", _along((-2, -1), matching="B"))
define("rot90", "input k dims", _along((0, 1), name="dims"))
define("fft.fft fft.ifft fft.rfft fft.irfft", "input n dim norm", _along(-1))
define("fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2", "input s dim norm", _along((-2, -1)))
define("fft.fftn fft.ifftn fft.rfftn fft.irfftn", "input s dim norm", along)
define("fft.fftshift fft.ifftshift", "input dim", along)


@rule("sort", "input dim descending * stable")
def _sort(operation: Operation) -> Plan:
    layout = operation.spread()
    if len(layout.shape) > 1 or layout.dtype.is_floating_point:
        return along(operation, -1)

    def plan(call: OperatorCall) -> Any:
        """Sorted ids, such as the tokens' experts, go on to pick rows of weights. So they are spread again."""
        result = call_once(operation, lambda ids: call.gathered(call[ids]))
        return type(result)((spread_copy(result.values, 0, layout.partition), result.indices))

    return plan


@rule("flip", "input dims")
def _flip(operation: Operation) -> Plan:
    if len(operation.args) > 2:
        operation.args[1:] = [operation.args[1:]]
    return along(operation, name="dims")
