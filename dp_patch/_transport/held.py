"""Gradients that wait on their devices during ``no_sync``.

Device 0's share goes to ``.grad`` as usual. What the user then does to ``.grad`` shows what they want
done with the other shares: if it is cleared, they are dropped.
"""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._transport.copies import add_up
from dp_patch._warnings import warn

Shares = dict[tuple[int, torch.device], Tensor]  # by replica and device


@dataclass
class _Entry:
    parameter: Tensor
    node: Any  # its gradient accumulator, which lives, with our hook, only while something refers to it
    hook: Any
    shares: Shares = field(default_factory=dict)
    seen: tuple[weakref.ref[Tensor], int] | None = None  # `.grad` and its version after the last backward


class HeldGradients:
    """The held gradients of one wrapped module. True while there may be any."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._lock = threading.RLock()
        # Running backward passes, by the callback that ends each. A pass that fails drops its callback.
        self._passes: weakref.WeakValueDictionary[int, Callable[[], None]] = weakref.WeakValueDictionary()
        self._norms: tuple[list[int], Tensor] | None = None  # of `.grad` after the last backward

    def __bool__(self) -> bool:
        return bool(self._entries)

    def hold(self, nodes: Sequence[Any], rows: Sequence[Sequence[Tensor]], home: torch.device) -> list[Tensor]:
        """In the backward of a forward inside ``no_sync``: keep what can wait, and return the rest."""
        with self._lock:
            self._enter_backward()
            shares = _columns(rows)
            for node, own in zip(nodes, shares, strict=True):
                # A hook must see the whole gradient, and a graph of gradients must stay connected.
                if _accumulates(node) and not _torch.has_gradient_hooks(node.variable) and not torch.is_grad_enabled():
                    for key in list(own)[1:]:
                        held = self._entry(node).shares
                        held[key] = _add(held[key], own.pop(key)) if key in held else own.pop(key).clone()
            return _add_up_shares(shares, home)

    def close(self, nodes: Sequence[Any], rows: Sequence[Sequence[Tensor]], home: torch.device) -> list[Tensor]:
        """In the backward of a forward outside: send the held gradients along with its own, in one reduction."""
        with self._lock:
            self._enter_backward()
            shares = _columns(rows)
            accumulating = [(node, own) for node, own in zip(nodes, shares, strict=True) if _accumulates(node)]
            for node, own in accumulating:
                for key, held in self._take(id(node.variable)).items():
                    own[key] = _add(held, own[key]) if key in own else held
            if accumulating:
                _torch.after_backward(self.deliver)
            return _add_up_shares(shares, home)

    def close_after(self, outputs: Iterable[Tensor]) -> None:
        """Deliver once a backward has passed through these, even if it reaches none of the parameters."""
        for output in outputs:
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(_weakly(self._deliver_after_backward))

    def deliver(self) -> None:
        """Add whatever is held to ``.grad``."""
        with self._lock, _torch.outside_inference_mode(grad=False):
            self._drop_discarded()
            for key, entry in list(self._entries.items()):
                parameter = entry.parameter
                if parameter.grad is not None:
                    for share in self._take(key).values():
                        parameter.grad = _add(parameter.grad, share.to(parameter.device))

    def discard(self) -> None:
        for key in list(self._entries):
            self._take(key)

    def holds_any_of(self, parameters: Iterable[Tensor]) -> bool:
        with self._lock:
            if self._entries.keys().isdisjoint(ids := set(map(id, parameters))):
                return False
            self._drop_discarded()
            return not self._entries.keys().isdisjoint(ids)

    def _entry(self, node: Any) -> _Entry:
        parameter = node.variable
        if id(parameter) not in self._entries:
            # Any other backward into `.grad` would cover up that it was cleared, so we look just before.
            self._entries[id(parameter)] = _Entry(parameter, node, node.register_prehook(_weakly(self._enter_backward)))
        return self._entries[id(parameter)]

    def _take(self, key: int) -> Shares:
        entry = self._entries.pop(key, None)
        if entry is None:
            return {}
        entry.hook.remove()
        if not self._entries:
            self._norms = None
        return entry.shares

    def _deliver_after_backward(self) -> None:
        if self._entries and _torch.is_plain_backward():
            _torch.after_backward(self.deliver)

    def _enter_backward(self) -> None:
        with self._lock:
            backward = _torch.current_backward()
            if backward not in self._passes:
                self._drop_discarded()
                self._norms = None
                self._passes[backward] = leave = functools.partial(self._leave_backward, backward)
                _torch.after_backward(leave)

    def _leave_backward(self, backward: int) -> None:
        with self._lock:
            del self._passes[backward]
            if self._passes:  # reentrant checkpoints run passes inside and beside each other
                return
            self._drop_cleared()
            _negate_zeros([_gradient(entry.parameter) for entry in self._entries.values()])
            for entry in self._entries.values():
                gradient = _gradient(entry.parameter)
                entry.seen = weakref.ref(gradient), _torch.version(gradient)
            self._norms = (list(self._entries), self._measure()) if self._entries else None

    def _drop_cleared(self) -> None:
        for key in [key for key, entry in self._entries.items() if entry.parameter.grad is None]:
            self._take(key)

    def _drop_discarded(self) -> None:
        """Forget the shares of every ``.grad`` that was set to None or zeroed, through ``.data`` too."""
        if self._passes:
            return
        self._drop_cleared()
        if not self._entries:
            return
        if self._norms is None:  # the last backward failed, so there is nothing to compare with
            now = dict(zip(self._entries, self._measure().tolist(), strict=True))
            zeroed = [key for key in now if now[key] == 0]  # believed only if that is all of them
        else:
            norms = torch.cat([self._measure(), self._norms[1]]).tolist()
            now = dict(zip(self._entries, norms, strict=False))
            before = dict(zip(self._norms[0], norms[len(now) :], strict=True))
            zeroed = [key for key in now if now[key] == 0 and (before[key] != 0 or _touched(self._entries[key]))]
            if any(_rescaled(before[key], now[key]) for key in now):
                warn(
                    "Gradients were scaled or clipped while no_sync() held the other devices' shares, which missed it. "
                    "Do that after the backward of a forward outside no_sync()."
                )
        for key in zeroed if self._norms or not any(now.values()) else ():
            self._take(key)

    def _measure(self) -> Tensor:
        gradients = [_gradient(entry.parameter).detach() for entry in self._entries.values()]
        dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        return torch.stack(_torch.absolute_sums(dense)).float()


def _gradient(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return parameter.grad


def _touched(entry: _Entry) -> bool:
    gradient = _gradient(entry.parameter)
    if entry.seen is None or entry.seen[0]() is not gradient or entry.seen[1] != _torch.version(gradient):
        return True
    return any(not first.signbit() for first in _first_elements([gradient]))


def _negate_zeros(gradients: Sequence[Tensor]) -> None:
    """Turn a leading 0.0 into -0.0, which is as good, but lets ``.data.zero_()`` show on a gradient of all zeros."""
    if firsts := _first_elements(gradients):
        _torch.negate_zeros(firsts)


def _first_elements(gradients: Sequence[Tensor]) -> list[Tensor]:
    dense = [gradient.data for gradient in gradients if not gradient.is_sparse and gradient.numel()]
    return [(gradient.real if gradient.is_complex() else gradient).as_strided((), ()) for gradient in dense]


def _rescaled(before: float, now: float) -> bool:
    return now != 0 and math.isfinite(before) and not math.isclose(now, before, rel_tol=1e-3)


def _accumulates(node: Any) -> bool:
    return bool(node.variable.requires_grad) and _torch.will_accumulate(node)


def _add(held: Tensor, gradient: Tensor) -> Tensor:
    if held.is_sparse and not gradient.is_sparse:
        return gradient + held
    return held + gradient if torch.is_grad_enabled() else held.add_(gradient)


def _columns(rows: Sequence[Sequence[Tensor]]) -> list[Shares]:
    keys = [(rank, row[0].device) for rank, row in enumerate(rows)]
    return [dict(zip(keys, column, strict=True)) for column in zip(*rows, strict=True)]


def _add_up_shares(shares: Sequence[Shares], home: torch.device) -> list[Tensor]:
    alike: dict[tuple[Any, ...], list[int]] = {}
    for position, own in enumerate(shares):
        alike.setdefault(tuple(own), []).append(position)
    totals: dict[int, Tensor] = {}
    for keys, positions in alike.items():
        rows = [[shares[position][key] for position in positions] for key in keys]
        totals.update(zip(positions, add_up(rows, home), strict=True))
    return [totals[position] for position in range(len(shares))]


def _weakly(method: Callable[[], None]) -> Callable[[Any], None]:
    """An autograd hook that calls ``method`` without keeping its object alive."""
    return functools.partial(_call_if_alive, weakref.WeakMethod(method))


def _call_if_alive(reference: Callable[[], Callable[[], None] | None], gradients: Any) -> None:
    if method := reference():
        method()
