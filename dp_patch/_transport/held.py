"""Gradients that wait on their devices during ``no_sync``.

Device 0's share goes to ``.grad`` as usual. While other shares wait, ``nn.Parameter.grad`` is a property: reading it
delivers them first, and assigning to it discards them. So nobody sees a part of a gradient.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dp_patch import _python, _torch
from dp_patch._transport.copies import add_up
from dp_patch._transport.streams import current_stream, take_over

Place = tuple[int, torch.device]  # a device with its rank, since it may be listed twice
Shares = dict[Place, Tensor]

# Those that hold anything. They outlive their module for as long as its parameters do.
_holders: list["HeldGradients"] = []
_holders_lock = _python.fork_safe_lock()  # the property comes and goes with them


class Lent(NamedTuple):
    """The shares of one device that a backward has added to its own, by the id of their parameter."""

    place: Place
    shares: dict[int, Tensor]
    additions: int  # how often gradients had been held by then


class HeldGradients:
    """The held gradients of one wrapped module. True while there are any."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Tensor], Shares]] = {}  # by the id of their parameter
        self._streams: dict[torch.device, Any] = {}  # on which the shares were last used
        self._additions = 0
        self._lock = _python.fork_safe_lock()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def hold(self, nodes: Sequence[Any], rows: Sequence[Sequence[Tensor]], device_0: torch.device) -> list[Tensor]:
        """In the backward of a forward inside ``no_sync``: keep what can wait, and return the rest."""
        shares = _columns(rows)
        with self._lock:
            self._follow_streams(device for _, device in shares[0])
            self._additions += 1
            waiting = [
                (self._shares_of(node.variable), node.variable.dtype, column)
                for node, column in zip(nodes, shares, strict=True)
                if len(rows) > 1 and _can_wait(node)
            ]
            for place in list(shares[0])[1:]:
                self._add_to_held(place, [(held, dtype, column.pop(place)) for held, dtype, column in waiting])
        return _add_up_shares(shares, device_0)

    def close(self, nodes: Sequence[Any], rows: Sequence[Sequence[Tensor]], device_0: torch.device) -> list[Tensor]:
        """In the backward of a forward outside: send the held gradients along with its own, in one reduction."""
        shares = _columns(rows)
        with self._lock:
            self._follow_streams(self._streams)
            accumulating = [(node, column) for node, column in zip(nodes, shares, strict=True) if _accumulates(node)]
            held = [(column, self._take(id(node.variable))) for node, column in accumulating]
        for place in {place for _, taken in held for place in taken}:
            both = [(column, taken[place]) for column, taken in held if place in taken and place in column]
            sums = _added([share for _, share in both], [column[place] for column, _ in both])
            for (column, _), total in zip(both, sums, strict=True):
                column[place] = total
        for column, taken in held:
            column.update(taken | column)
        if accumulating:
            _torch.after_backward(self.deliver)
        return _add_up_shares(shares, device_0)

    def lend(self, place: Place, targets: dict[int, Tensor]) -> Lent:
        """Add one device's dense shares to these tensors, by the id of their parameter. They stay held all the same."""
        with self._lock:
            self._follow_streams([place[1]])
            found = ((key, self._share_at(key, place)) for key in targets)
            shares = {key: share for key, share in found if share is not None and not share.is_sparse}
            if shares:
                _torch.add_in_place(list(map(targets.__getitem__, shares)), list(shares.values()))
            return Lent(place, shares, self._additions)

    def give_up(self, loans: Sequence[Lent]) -> bool:
        """Stop holding what was lent, and say so. But if any of it has been read, discarded or added to, do nothing."""
        with self._lock:
            for place, shares, additions in loans:
                if shares and additions != self._additions:
                    return False
                if any(self._share_at(key, place) is not share for key, share in shares.items()):
                    return False
            for place, shares, _ in loans:
                for key in shares:
                    rest = self._entries[key][1]
                    del rest[place]
                    if not rest:
                        self._take(key)
            return True

    def close_after(self, outputs: Iterable[Tensor]) -> None:
        """Deliver once a backward has passed through these, even if it reaches none of the parameters."""
        for output in outputs:
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(functools.partial(_deliver_after_backward, weakref.ref(self)))

    def deliver(self) -> None:
        """Add whatever is held to ``.grad``. If that fails for lack of memory, it stays held."""
        with self._lock, _torch.outside_inference_mode(grad=False):
            self._follow_streams(self._streams)
            entries = [(reference(), shares) for reference, shares in list(self._entries.values())]
            held = [(parameter, shares) for parameter, shares in entries if parameter is not None and shares]
            for device_0 in {parameter.device for parameter, _ in held}:
                local = [(parameter, shares) for parameter, shares in held if parameter.device == device_0]
                parameters = [parameter for parameter, _ in local]
                rows = [{(0, device_0): _gradient_or_zeros(parameter, shares), **shares} for parameter, shares in local]
                for parameter, total in zip(parameters, _add_up_shares(rows, device_0), strict=True):
                    _store_gradient(parameter, total)
                    self._take(id(parameter))

    def _follow_streams(self, devices: Iterable[torch.device]) -> None:
        """Make the shares on these devices ready for the current streams, which may be others than last time."""
        if not self._entries:
            self._streams.clear()
        for device in list(devices):
            stream = current_stream(device)
            earlier, self._streams[device] = self._streams.get(device, stream), stream
            if earlier != stream:
                shares = [item for _, shares in list(self._entries.values()) for item in shares.items()]
                take_over([share for place, share in shares if place[1] == device], earlier, stream)

    def _share_at(self, key: int, place: Place) -> Tensor | None:
        entry = self._entries.get(key)
        return None if entry is None else entry[1].get(place)

    def _shares_of(self, parameter: Tensor) -> Shares:
        key = id(parameter)
        if key not in self._entries:
            self._entries[key] = weakref.ref(parameter, functools.partial(self._take, key)), {}
            with _holders_lock:
                if self not in _holders:
                    _holders.append(self)
                    _torch.govern_gradients(_GRAD)
        return self._entries[key][1]

    def _take(self, key: int, dead: object = None) -> Shares:
        """Remove and return a parameter's shares.

        It also runs when a parameter dies, which can be anywhere, so it does not wait for a delivery.
        """
        _, shares = self._entries.pop(key, (None, {}))
        with _holders_lock:
            if not self._entries and self in _holders:
                _holders.remove(self)
                if not _holders:
                    _torch.govern_gradients(None)
        return shares

    @staticmethod
    def _add_to_held(place: Place, additions: list[tuple[Shares, torch.dtype, Tensor]]) -> None:
        """Shares add up in their parameter's type, also where they come in 16 bits."""
        first = [addition for addition in additions if place not in addition[0]]
        later = [addition for addition in additions if place in addition[0]]
        # Copies, since backward may hand one tensor to several parameters.
        totals = _torch.copies_of([new for _, _, new in first], [dtype for _, dtype, _ in first])
        totals += _added([held[place] for held, _, _ in later], [new for _, _, new in later])
        for (held, _, _), total in zip(first + later, totals, strict=True):
            held[place] = total


def deliver_all() -> None:
    for held in list(_holders):
        held.deliver()


def deliver_for(parameters: Iterable[Tensor]) -> None:
    if not _holders:
        return
    for key in map(id, parameters):
        for held in list(_holders):
            if key in held._entries:
                held.deliver()


def _read(parameter: Tensor) -> Tensor | None:
    deliver_for([parameter])
    return _torch.gradient_of(parameter)


def _replace(parameter: Tensor, gradient: Tensor | None = None) -> None:
    holders = [held for held in list(_holders) if id(parameter) in held._entries]
    with contextlib.ExitStack() as locks:
        for held in sorted(holders, key=id):
            locks.enter_context(held._lock)
        _torch.set_gradient(parameter, gradient)
        for held in holders:
            held._take(id(parameter))


_GRAD = property(_read, _replace, _replace, Tensor.grad.__doc__)


def _accumulates(node: Any) -> bool:
    return bool(node.variable.requires_grad) and _torch.will_accumulate(node)


def _can_wait(node: Any) -> bool:
    """Whether this parameter's gradient may be held.

    The property must be the only way to read it, and a graph of gradients must stay connected.
    """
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
    """Device 0's share, or zeros if a backward failed or is still on its way."""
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
    if held and not torch.is_grad_enabled() and not any(tensor.is_sparse for tensor in (*held, *new)):
        _torch.add_in_place(held, new)
        return held
    return [other + share if share.is_sparse else share + other for share, other in zip(held, new, strict=True)]


def _columns(rows: Sequence[Sequence[Tensor]]) -> list[Shares]:
    places = [(rank, row[0].device) for rank, row in enumerate(rows)]
    return [dict(zip(places, column, strict=True)) for column in zip(*rows, strict=True)]


def _add_up_shares(shares: Sequence[Shares], device_0: torch.device) -> list[Tensor]:
    alike: dict[tuple[Place, ...], list[int]] = {}
    for position, column in enumerate(shares):
        if len({share.layout for share in column.values()}) > 1:
            column.update({place: share.to_dense() for place, share in column.items()})
        if len(dtypes := {share.dtype for share in column.values()}) > 1:
            widest = functools.reduce(torch.promote_types, dtypes)
            column.update({place: share.to(widest) for place, share in column.items()})
        alike.setdefault(tuple(column), []).append(position)
    totals: dict[int, Tensor] = {}
    for places, positions in alike.items():
        rows = [[shares[position][place] for position in positions] for place in places]
        totals.update(zip(positions, add_up(rows, device_0), strict=True))
    return [totals[position] for position in range(len(shares))]


def _deliver_after_backward(reference: Callable[[], HeldGradients | None], gradients: Any) -> None:
    if (held := reference()) and _torch.is_plain_backward():
        _torch.after_backward(held.deliver)
