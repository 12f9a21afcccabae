"""Connecting the copies of a tensor to it, so that their gradients add up on device 0.

See Note [A weight's way out and back] in ``_exact.weights``. The way back that overlaps is in ``reduction``.
"""

import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._transport.copies import moved
from dp_patch._transport.held import HeldGradients, Place
from dp_patch._transport.kept import KeptCopies
from dp_patch._transport.packing import ByDevice, Devices
from dp_patch._transport.streams import CurrentStreams, lend_to_default_stream
from dp_patch._transport.sums import Row, add_up, reduce_add


@dataclass
class Route:
    """What the backward of one call does with its parameters' gradients.

    Attributes:
        held: where gradients wait during ``no_sync``. Weak, since a graph must not keep the model alive.
        hold: leave this call's gradients there. See Note [Held gradients].
        was_taken: a backward has come this way.
        kept: copies of weights that are kept only until then, for the calls that wait for the same backward.
        lasting: the ids of the weights whose copies stay after it all the same.
    """

    held: weakref.ref[HeldGradients]
    hold: bool
    was_taken: bool = False
    kept: weakref.ref[KeptCopies] | None = None
    lasting: Collection[int] = ()

    def take(self, nodes: Sequence[Any], rows: dict[Place, Row]) -> bool:
        """In backward: hold back some of these gradients, or add those that were held. False if neither applies."""
        self.was_taken = True
        if self.kept is not None and (kept := self.kept()) is not None:
            kept.keep_only(self.lasting)
        self.kept = None
        held = self.held()
        if held is None or not (self.hold or held):
            return False
        (held.hold if self.hold else held.join)(nodes, rows)
        return True


class WayBack:
    """The last stretch of some weights' gradients: from all devices to the graph nodes of the weights themselves."""

    def __init__(self, sources: Sequence[Tensor], devices: Devices, route: Route | None) -> None:
        self.devices = devices
        self.route = route
        self.dtypes = [source.dtype for source in sources]
        self.streams = CurrentStreams(devices)  # the forward's, on which the gradients are made

    def hand_over(self, ctx: Any, rows: Sequence[Row], *, like_stock: bool = False) -> list[Tensor | None]:
        """What the backward of ``ctx`` returns for the weights, given each device's gradients by their positions."""
        nodes = [node for node, _ in ctx.next_functions]
        by_place = dict(zip(enumerate(self.devices), rows, strict=True))
        if self.route is not None and self.route.take(nodes, by_place):
            like_stock = False  # some rows now lack weights
        if not _torch.HAS_NCCL and len(set(self.devices)) == len(rows):
            like_stock = False  # torch would warn, and then add in the same order as we do
        totals = (reduce_add if like_stock else add_up)(list(by_place.values()), self.devices[0])
        # The engine would cast those of 16-bit copies too, but into new memory that the next line could not protect.
        totals = {column: total.to(self.dtypes[column]) for column, total in totals.items()}
        lend_to_default_stream(totals.values(), self.devices[0])
        columns = range(len(nodes))
        for column in columns - totals.keys():
            _spare_hooks(nodes[column])
        return list(map(totals.get, columns))


class _Link(_torch.OwnFunction):
    @staticmethod
    def forward(
        ctx: Any, rows: ByDevice, route: Route | None, like_stock: bool, *sources: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.way_back = WayBack(sources, [row[0].device for row in rows], route)
        ctx.like_stock = like_stock
        ctx.set_materialize_grads(like_stock)
        return tuple(chain.from_iterable(rows))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        count = len(ctx.way_back.dtypes)
        rows = [
            {column: share for column, share in enumerate(gradients[start : start + count]) if share is not None}
            for start in range(0, len(gradients), count)
        ]
        with ctx.way_back.streams.restored():
            return None, None, None, *ctx.way_back.hand_over(ctx, rows, like_stock=ctx.like_stock)


def link(
    sources: Sequence[Tensor], rows: ByDevice, route: Route | None, *, like_stock: bool = False
) -> list[Sequence[Tensor]]:
    """Give ``rows`` a common graph node. Each is one device's copies of ``sources``, and device 0's comes first."""
    linked = _Link.apply(rows, route, like_stock, *sources)
    return [linked[start : start + len(sources)] for start in range(0, len(linked), len(sources))]


def copy_to(tensor: Tensor, devices: Devices) -> Sequence[Tensor]:
    """Copy a tensor that is no weight to each of these devices. The copies do not keep it alive."""
    values = tensor.detach()
    copies = [values, *(moved(values, device).detach() for device in devices[1:])]
    if tensor.requires_grad and torch.is_grad_enabled():
        return [row[0] for row in link([tensor], [[copy] for copy in copies], None)]
    return copies


def _spare_hooks(node: Any) -> None:
    """Keep the running backward from calling the hooks of this node's weight, unless a gradient comes another way.

    Backward comes to an unused weight that has travelled with others, with None for a gradient, and torch calls its
    hooks. On one device it would not.
    """
    weight = getattr(node, "variable", None)
    if weight is None or not _torch.has_gradient_hooks(weight):
        return
    _guards_in(_torch.gradient_hooks_of(weight))
    after_accumulation = _guards_in(_torch.accumulation_hooks_of(weight))

    def note(gradients: Sequence[Tensor | None]) -> None:
        handle.remove()
        if gradients[0] is None:
            for guard in after_accumulation:
                guard.spared_in = _torch.current_backward()

    handle = node.register_prehook(note)


@dataclass(eq=False)
class _Guard:
    """Stands in for a weight's hook, and calls it only in a backward that has brought a gradient.

    Attributes:
        spared_in: the last backward that has not, for a hook that gets the weight and so cannot tell.
    """

    hook: Callable[[Tensor], Any]
    spared_in: int | None = None

    def __call__(self, tensor: Tensor | None) -> Any:
        return None if tensor is None or self.spared_in == _torch.current_backward() else self.hook(tensor)


def _guards_in(hooks: dict[int, Any] | None) -> list[_Guard]:
    """Put a guard in the place of each hook that has none, and return all."""
    hooks = hooks or {}
    for key, hook in list(hooks.items()):
        if type(hook) is not _Guard and not _torch.counts_gradients(hook):
            hooks[key] = _Guard(hook)
    return [hook for hook in hooks.values() if type(hook) is _Guard]
