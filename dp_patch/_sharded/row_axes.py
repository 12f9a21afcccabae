"""Asking an operator's rule whether each row of the result comes from that row alone. Nothing is run."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dp_patch._sharded import geometry
from dp_patch._sharded.operands import Keywords, Operand, is_dense, replace
from dp_patch._sharded.operation import Operation
from dp_patch._sharded.partition import Partitioner
from dp_patch._sharded.plans import RowAxes, first_operand, row_axes_of
from dp_patch._sharded.table import RULES


class Rows:
    """A batch that is supposed to be cut after its first row. What survives that cut survives every other."""

    def __init__(self, count: int, device_0: torch.device) -> None:
        sizes = (1, count - 1)
        self._partition = Partitioner((device_0, device_0), sizes).partition((0, 1), sizes)

    def axes_after(self, function: Any, args: Sequence[Any], kwargs: Keywords, axes: Mapping[int, int]) -> RowAxes:
        """Where the results have the rows, given the axis of each operand that has them, by its slot."""
        operands: list[Operand] = []

        def describe(tensor: Tensor) -> Operand:
            slot = len(operands)
            operand = Operand(slot, tensor.shape, tensor.dtype, tensor.device, is_dense=is_dense(tensor))
            if slot in axes:
                partition = self._partition.resized(tensor.shape[axes[slot]])
                assert partition is not None
                layout = geometry.layout_of(tensor.shape, tensor.stride(), tensor.dtype, axes[slot], partition)
                operand = Operand.spread(slot, layout)
            operands.append(operand)
            return operand

        try:
            rule = RULES[function]
            described_args, described_kwargs = replace((args, kwargs), Tensor, describe)
            operation = Operation(function, rule, described_args, described_kwargs, operands)
            if not operation.is_known:
                return None
            plan = rule.apply(operation)
        except Exception:  # there is no rule, it does not apply, or torch is about to refuse the arguments too
            return None
        if any(getattr(step, "is_some_rows", False) for step in operation.preparations):
            return None
        return (axes[0],) if plan is first_operand else row_axes_of(plan)
