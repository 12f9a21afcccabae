"""Connecting the copies of a tensor to it, so that their gradients add up on device 0."""

import functools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dp_patch import _torch
from dp_patch._common import options
from dp_patch._transport.copies import add_up, moved, reduce_add
from dp_patch._transport.held import HeldGradients
from dp_patch._transport.kept import KeptCopies
from dp_patch._transport.streams import CurrentStreams, lend_to_default_stream

_missed = WeakIdKeyDictionary()  # for each weight, the last backward that brought it no gradient


@dataclass
class Route:
    """What the backward of one call does with its parameters' gradients.

    Attributes:
        held: where gradients wait during ``no_sync``. Weak, since a graph must not keep the model alive.
        hold: leave this call's gradients there.
        was_taken: a backward has come this way.
        kept: copies of weights that are kept only until then, for the calls that wait for the same backward.
        lasting: the ids of the weights whose copies stay after it all the same.
    """

    held: weakref.ref[HeldGradients]
    hold: bool
    was_taken: bool = False
    kept: weakref.ref[KeptCopies] | None = None
    lasting: Collection[int] = ()

    def take(self) -> None:
        self.was_taken = True
        if self.kept is not None and (kept := self.kept()) is not None:
            kept.keep_only(self.lasting)
        self.kept = None


class _Link(_torch.OwnFunction):
    @staticmethod
    def forward(
        ctx: Any, rows: Sequence[Sequence[Tensor]], route: Route | None, like_stock: bool, *sources: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.count, ctx.route, ctx.devices = len(sources), route, [row[0].device for row in rows]
        ctx.streams, ctx.dtypes = CurrentStreams(ctx.devices), [source.dtype for source in sources]
        ctx.add_up = reduce_add if like_stock else add_up
        ctx.set_materialize_grads(like_stock)
        return tuple(chain.from_iterable(rows))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        count, nodes = ctx.count, [node for node, _ in ctx.next_functions]
        rows = [dict(enumerate(gradients[start : start + count])) for start in range(0, len(gradients), count)]
        if type(None) in map(type, gradients):
            rows = [{column: gradient for column, gradient in row.items() if gradient is not None} for row in rows]
        if ctx.route:
            ctx.route.take()
        with ctx.streams.restored():
            totals = sum_columns(rows, ctx.devices, nodes, ctx.route, ctx.add_up)
            return None, None, None, *hand_over(totals, ctx.dtypes, nodes, ctx.devices[0])


def hand_over(
    totals: dict[int, Tensor], dtypes: Sequence[torch.dtype], nodes: Sequence[Any], device_0: torch.device
) -> list[Tensor | None]:
    """What a backward returns for these nodes, given the sums of those that have any by their positions."""
    if not torch.is_grad_enabled() and _torch.is_plain_backward():  # the engine would cast them one by one
        narrow = [column for column, total in totals.items() if total.dtype is not dtypes[column]]
        widened = _torch.copies_of([totals[column] for column in narrow], [dtypes[column] for column in narrow])
        totals.update(zip(narrow, widened, strict=True))
    lend_to_default_stream(totals.values(), device_0)
    if len(totals) < len(nodes):
        for column in set(range(len(nodes))).difference(totals):
            _spare_hooks(nodes[column])
    return list(map(totals.get, range(len(nodes))))


def sum_columns(
    rows: Sequence[Mapping[int, Any]],
    devices: Sequence[torch.device],
    nodes: Sequence[Any],
    route: Route | None,
    add_up: Callable[..., Sequence[Tensor]] = add_up,
) -> dict[int, Tensor]:
    """Add up the devices' gradients on the current streams, but for what the route holds back or has held.

    Each row has one device's, by the position of their weight's node. A weight that none has one for is left out.
    """
    examples: dict[int, Tensor] = {}
    for row in reversed(rows):
        examples.update(row)
    if not examples:
        return {}
    used = sorted(examples)
    full = [
        list(map(row.__getitem__, used))
        if len(row) == len(used)
        else [row[column] if column in row else torch.zeros_like(examples[column], device=device) for column in used]
        for row, device in zip(rows, devices, strict=True)
    ]
    held = route.held() if route else None
    if route is None or held is None or not (route.hold or held):
        totals = add_up(full, devices[0])
    else:
        totals = (held.hold if route.hold else held.close)(list(map(nodes.__getitem__, used)), full, devices[0])
    return dict(zip(used, totals, strict=True))


def link(
    sources: Sequence[Tensor], rows: Sequence[Sequence[Tensor]], route: Route | None, *, like_stock: bool = False
) -> list[Sequence[Tensor]]:
    """Give ``rows`` a common graph node. Each is one device's copies of ``sources``, and device 0's comes first."""
    linked = _Link.apply(rows, route, like_stock, *sources)
    return [linked[start : start + len(sources)] for start in range(0, len(linked), len(sources))]


def are_replicas_like_stock() -> bool:
    """Whether replicas use stock's collectives, and all their weights get a gradient once backward reaches any.

    On one device an unused weight keeps None, and so an optimizer neither decays it nor moves it by its momentum.
    """
    return bool(options.value_of("mode") == "replicas")


def copy_to(tensor: Tensor, devices: Sequence[torch.device]) -> Sequence[Tensor]:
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
    _guard(_torch.gradient_hooks_of(weight), _unless_none)
    _guard(_torch.accumulation_hooks_of(weight), _unless_missed)

    def note(gradients: Sequence[Tensor | None]) -> None:
        handle.remove()
        if gradients[0] is None:
            _missed[weight] = _torch.current_backward()

    handle = node.register_prehook(note)


def _guard(hooks: dict[int, Any] | None, guard: Callable[..., Any]) -> None:
    if not hooks:
        return
    for key, hook in list(hooks.items()):
        if getattr(hook, "func", None) is not guard and not _torch.counts_gradients(hook):
            hooks[key] = functools.partial(guard, hook)


def _unless_none(hook: Callable[[Tensor], Any], gradient: Tensor | None) -> Any:
    return None if gradient is None else hook(gradient)


def _unless_missed(hook: Callable[[Tensor], Any], weight: Tensor) -> Any:
    return None if _missed.get(weight) == _torch.current_backward() else hook(weight)
