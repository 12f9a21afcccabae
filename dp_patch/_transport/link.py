"""Connecting the copies of a tensor to it, so that their gradients add up on device 0."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._transport.copies import add_up, moved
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


class _Link(_torch.OwnFunction):
    @staticmethod
    def forward(
        ctx: Any, rows: Sequence[Sequence[Tensor]], route: Route | None, zeros_if_unused: bool, *sources: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.count, ctx.route, ctx.devices = len(sources), route, [row[0].device for row in rows]
        ctx.set_materialize_grads(zeros_if_unused)
        return tuple(chain.from_iterable(rows))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        used, rows = _used_columns(gradients, ctx.count, ctx.devices)
        held, device_0 = None, ctx.devices[0]
        if route := ctx.route:
            route.was_taken, held = True, route.held()
        if not used:
            totals: Sequence[Tensor] = ()
        elif held is None or not (route.hold or held):
            totals = add_up(rows, device_0)
        else:
            edges = ctx.next_functions
            totals = (held.hold if route.hold else held.close)([edges[column][0] for column in used], rows, device_0)
        return None, None, None, *map(dict(zip(used, totals, strict=True)).get, range(ctx.count))


def _used_columns(
    gradients: Sequence[Any], count: int, devices: Sequence[torch.device]
) -> tuple[Sequence[int], list[Sequence[Tensor]]]:
    """The sources that any device has a gradient for, and each device's gradients for those."""
    rows = [gradients[start : start + count] for start in range(0, len(gradients), count)]
    if all(gradient is not None for gradient in gradients):
        return range(count), rows
    examples = {column: row[column] for column in range(count) for row in rows if row[column] is not None}
    return list(examples), [
        [torch.zeros_like(like, device=device) if row[c] is None else row[c] for c, like in examples.items()]
        for row, device in zip(rows, devices, strict=True)
    ]


def link(
    sources: Sequence[Tensor], rows: Sequence[Sequence[Tensor]], route: Route | None, *, zeros_if_unused: bool
) -> list[Sequence[Tensor]]:
    """Give ``rows`` a common graph node. Each is one device's copies of ``sources``, and device 0's comes first."""
    linked = _Link.apply(rows, route, zeros_if_unused, *sources)
    return [linked[start : start + len(sources)] for start in range(0, len(linked), len(sources))]


def copy_to(tensor: Tensor, devices: Sequence[torch.device]) -> Sequence[Tensor]:
    """One tensor that is no weight on each of these devices. The copies do not keep it alive."""
    values = tensor.detach()
    copies = [values, *(moved(values, device).detach() for device in devices[1:])]
    if tensor.requires_grad and torch.is_grad_enabled():
        return [row[0] for row in link([tensor], [[copy] for copy in copies], None, zeros_if_unused=False)]
    return copies
