"""Connecting the copies of a tensor to it, so that their gradients add up on device 0."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from dp_patch._transport.copies import add_up
from dp_patch._transport.held import HeldGradients


@dataclass
class Route:
    """What the backward of one call does with its parameters' gradients.

    Attributes:
        held: where gradients wait during ``no_sync``. Weak, since a graph must not keep the model alive.
        hold: leave this call's gradients there.
        was_taken: a backward has come this way.
    """

    held: weakref.ref[HeldGradients]
    hold: bool
    was_taken: bool = False


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Sequence[Sequence[Tensor]], route: Route | None, *sources: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.count, ctx.home, ctx.route = len(sources), sources[0].device, route
        return tuple(chain.from_iterable(rows))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        rows = [gradients[start : start + ctx.count] for start in range(0, len(gradients), ctx.count)]
        held = None
        if route := ctx.route:
            route.was_taken, held = True, route.held()
        if held is None or not (route.hold or held):
            return None, None, *add_up(rows, ctx.home)
        nodes = [node for node, _ in ctx.next_functions]
        return None, None, *(held.hold if route.hold else held.close)(nodes, rows, ctx.home)


def link(sources: Sequence[Tensor], rows: Sequence[Sequence[Tensor]], route: Route | None) -> list[Sequence[Tensor]]:
    """Give ``rows`` a common graph node. Each is one device's copies of ``sources``, and device 0's comes first."""
    linked = _Link.apply(rows, route, *sources)
    return [linked[start : start + len(sources)] for start in range(0, len(linked), len(sources))]
