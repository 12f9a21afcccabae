"""Connecting the copies of a tensor to it, so that their gradients add up on device 0."""

import weakref
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from dp_patch._transport.held import HeldGradients, add_up


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Sequence[Sequence[Tensor]], held: Any, hold: bool, *sources: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.count, ctx.home, ctx.held, ctx.hold = len(sources), sources[0].device, held, hold
        return tuple(chain.from_iterable(rows))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        rows = [gradients[start : start + ctx.count] for start in range(0, len(gradients), ctx.count)]
        held = ctx.held() if ctx.held else None
        if held is None or not (ctx.hold or held):
            return None, None, None, *add_up(rows, ctx.home)
        nodes = [node for node, _ in ctx.next_functions]
        return None, None, None, *(held.hold if ctx.hold else held.close)(nodes, rows, ctx.home)


def link(
    sources: Sequence[Tensor], rows: Sequence[Sequence[Tensor]], held: HeldGradients | None = None, hold: bool = False
) -> list[Sequence[Tensor]]:
    """Give ``rows``, each one device's copies of ``sources``, a common graph node.

    Args:
        sources: tensors that require gradients.
        rows: copies without a graph, device 0's first.
        held: where gradients wait during ``no_sync``. The graph must not keep it, or the model, alive.
        hold: leave this graph's gradients there.
    """
    linked = _Link.apply(rows, None if held is None else weakref.ref(held), hold, *sources)
    return [linked[start : start + len(sources)] for start in range(0, len(linked), len(sources))]
