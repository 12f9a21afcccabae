"""Gradients that wait on their devices during ``no_sync``.

Device 0's share goes to ``.grad`` as usual. While other shares wait, ``nn.Parameter.grad`` is a property: reading it
delivers them first, and assigning to it discards them. So nobody sees a part of a gradient.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._transport.copies import add_up

Place = tuple[int, torch.device]  # a device with its rank, since it may be listed twice
Shares = dict[Place, Tensor]

_lock = threading.RLock()
# Those that hold anything. They outlive their module for as long as its parameters do.
_holders: list["HeldGradients"] = []


class HeldGradients:
    """The held gradients of one wrapped module. True while there are any."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Tensor], Shares]] = {}  # by the id of their parameter

    def __bool__(self) -> bool:
        return bool(self._entries)

    def hold(self, nodes: Sequence[Any], rows: Sequence[Sequence[Tensor]], device_0: torch.device) -> list[Tensor]:
        """In the backward of a forward inside ``no_sync``: keep what can wait, and return the rest."""
        shares = _columns(rows)
        with _lock:
            waiting = [(node.variable, own) for node, own in zip(nodes, shares, strict=True) if _can_wait(node)]
            for place in list(shares[0])[1:]:
                self._add_to_held(place, [(self._shares_of(parameter), own.pop(place)) for parameter, own in waiting])
        return _add_up_shares(shares, device_0)

    def close(self, nodes: Sequence[Any], rows: Sequence[Sequence[Tensor]], device_0: torch.device) -> list[Tensor]:
        """In the backward of a forward outside: send the held gradients along with its own, in one reduction."""
        shares = _columns(rows)
        with _lock:
            accumulating = [(node, own) for node, own in zip(nodes, shares, strict=True) if _accumulates(node)]
            held = [(own, self._take(id(node.variable))) for node, own in accumulating]
        for place in {place for _, taken in held for place in taken}:
            both = [(own, taken[place]) for own, taken in held if place in taken and place in own]
            sums = _added([share for _, share in both], [own[place] for own, _ in both])
            for (own, _), total in zip(both, sums, strict=True):
                own[place] = total
        for own, taken in held:
            own.update(taken | own)
        if accumulating:
            _torch.after_backward(self.deliver)
        return _add_up_shares(shares, device_0)

    def close_after(self, outputs: Iterable[Tensor]) -> None:
        """Deliver once a backward has passed through these, even if it reaches none of the parameters."""
        for output in outputs:
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(functools.partial(_deliver_after_backward, weakref.ref(self)))

    def deliver(self) -> None:
        """Add whatever is held to ``.grad``. If that fails for lack of memory, it stays held."""
        with _lock, _torch.outside_inference_mode(grad=False):
            entries = [(reference(), shares) for reference, shares in list(self._entries.values())]
            held = [(parameter, shares) for parameter, shares in entries if parameter is not None and shares]
            for device_0 in {parameter.device for parameter, _ in held}:
                local = [(parameter, shares) for parameter, shares in held if parameter.device == device_0]
                parameters = [parameter for parameter, _ in local]
                rows = [{(0, device_0): _gradient_or_zeros(parameter, shares), **shares} for parameter, shares in local]
                for parameter, total in zip(parameters, _add_up_shares(rows, device_0), strict=True):
                    _store_gradient(parameter, total)
                    self._take(id(parameter))

    def _shares_of(self, parameter: Tensor) -> Shares:
        key = id(parameter)
        if key not in self._entries:
            self._entries[key] = weakref.ref(parameter, functools.partial(self._take, key)), {}
            if self not in _holders:
                _holders.append(self)
                _torch.govern_gradients(_GRAD)
        return self._entries[key][1]

    def _take(self, key: int, dead: object = None) -> Shares:
        """It also runs when a parameter dies, which can be anywhere, so it takes no lock."""
        _, shares = self._entries.pop(key, (None, {}))
        if not self._entries and self in _holders:
            _holders.remove(self)
            if not _holders:
                _torch.govern_gradients(None)
        return shares

    @staticmethod
    def _add_to_held(place: Place, pairs: list[tuple[Shares, Tensor]]) -> None:
        first = [(held, new) for held, new in pairs if place not in held]
        later = [(held, new) for held, new in pairs if place in held]
        # Copies, since backward may hand one tensor to several parameters.
        totals = _torch.copies_of([new for _, new in first])
        totals += _added([held[place] for held, _ in later], [new for _, new in later])
        for (held, _), total in zip(first + later, totals, strict=True):
            held[place] = total


def deliver_all() -> None:
    for held in list(_holders):
        held.deliver()


def deliver_for(parameters: Iterable[Tensor]) -> None:
    for key in map(id, parameters) if _holders else ():
        for held in list(_holders):
            if key in held._entries:
                held.deliver()


def _read(parameter: Tensor) -> Tensor | None:
    deliver_for([parameter])
    return _torch.gradient_of(parameter)


def _replace(parameter: Tensor, gradient: Tensor | None = None) -> None:
    with _lock:
        _torch.set_gradient(parameter, gradient)
        for held in list(_holders):
            held._take(id(parameter))


_GRAD = property(_read, _replace, _replace, Tensor.grad.__doc__)


def _accumulates(node: Any) -> bool:
    return bool(node.variable.requires_grad) and _torch.will_accumulate(node)


def _can_wait(node: Any) -> bool:
    """Whether the property is the only way to this gradient. And a graph of gradients must stay connected."""
    parameter = node.variable
    return (
        _accumulates(node)
        and not torch.is_grad_enabled()
        and issubclass(type(parameter), nn.Parameter)
        and type(parameter).grad in (Tensor.grad, _GRAD)
        and not _torch.has_gradient_hooks(parameter)
        and not _torch.is_gradient_shared(parameter)
    )


def _gradient_or_zeros(parameter: Tensor, shares: Shares) -> Tensor:
    """Device 0's share is missing if a backward failed, or is still on its way."""
    gradient = _torch.gradient_of(parameter)
    return torch.zeros_like(next(iter(shares.values())), device=parameter.device) if gradient is None else gradient


def _store_gradient(parameter: Tensor, total: Tensor) -> None:
    gradient = _torch.gradient_of(parameter)
    if gradient is not None and not (gradient.is_sparse or total.is_sparse):
        gradient.copy_(total)  # it keeps its strides, which fused optimizers rely on
    else:
        _torch.set_gradient(parameter, total)


def _added(held: list[Tensor], new: list[Tensor]) -> list[Tensor]:
    """The sums, in the memory of ``held`` where that is possible."""
    if held and not torch.is_grad_enabled() and not any(own.is_sparse for own in (*held, *new)):
        _torch.add_in_place(held, new)
        return held
    return [other + own if own.is_sparse else own + other for own, other in zip(held, new, strict=True)]


def _columns(rows: Sequence[Sequence[Tensor]]) -> list[Shares]:
    places = [(rank, row[0].device) for rank, row in enumerate(rows)]
    return [dict(zip(places, column, strict=True)) for column in zip(*rows, strict=True)]


def _add_up_shares(shares: Sequence[Shares], device_0: torch.device) -> list[Tensor]:
    alike: dict[tuple[Place, ...], list[int]] = {}
    for position, own in enumerate(shares):
        if len({share.layout for share in own.values()}) > 1:
            own.update({place: share.to_dense() for place, share in own.items()})
        alike.setdefault(tuple(own), []).append(position)
    totals: dict[int, Tensor] = {}
    for places, positions in alike.items():
        rows = [[shares[position][place] for position in positions] for place in places]
        totals.update(zip(positions, add_up(rows, device_0), strict=True))
    return [totals[position] for position in range(len(shares))]


def _deliver_after_backward(reference: Callable[[], HeldGradients | None], gradients: Any) -> None:
    if (held := reference()) and _torch.is_plain_backward():
        _torch.after_backward(held.deliver)
