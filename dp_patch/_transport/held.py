"""Gradients that wait on their devices during ``no_sync``.

Note [Held gradients]

A weight's gradient is the sum of one *share* from each device. The backward of a forward inside ``no_sync`` gives
device 0's share to ``.grad`` as usual, and :meth:`HeldGradients.hold` adds each other share to those that wait on its
own device. The gradient is then ``.grad`` plus the held shares. Each of these leaves in exactly one of four ways:

1. The backward of a forward outside ``no_sync`` takes it along with its own shares, by :meth:`HeldGradients.join`.
   When that backward ends, it delivers the shares of the weights that it has not reached.
2. If that backward returns its gradients bucket by bucket, it *borrows* the share: it adds it to a bucket, and the
   share stays held until the sums have arrived. If it has been read, discarded or added to by then, the sums are void,
   and the backward falls back on the first way. So a backward that raises loses nothing.
3. Somebody reads ``.grad``, or calls ``release`` or ``disable``. :meth:`HeldGradients.deliver` adds all to ``.grad``.
4. Somebody assigns to ``.grad``, or the weight dies. The share is discarded.

For the last two, ``nn.Parameter.grad`` is a property for as long as any model holds a share. So nobody sees a part of
a gradient. Where the property could be got past, by a hook or by a reference to the gradient, nothing is held.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dp_patch import _python, _torch
from dp_patch._transport.streams import current_stream, take_over
from dp_patch._transport.sums import Row, add_into, add_up

Place = tuple[int, torch.device]  # a device with its rank, since it may be listed twice

# Those that hold anything. No record can own them: they outlive their module for as long as its parameters do.
_holders: list["HeldGradients"] = []
_holders_lock = _python.fork_safe_lock()  # the property comes and goes with them


class Borrowed(NamedTuple):
    """The shares of one device that a backward has added to its own, by the id of their parameter."""

    place: Place
    shares: Row
    additions: int  # how often gradients had been held by then


class HeldGradients:
    """The held gradients of one wrapped module. True while there are any. See Note [Held gradients]."""

    def __init__(self) -> None:
        self._parameters: dict[int, weakref.ref[Tensor]] = {}  # those that have shares, by id
        self._shares: dict[Place, Row] = {}  # by the same ids
        self._streams: dict[Place, Any] = {}  # on which the shares were last used
        self._additions = 0
        self._lock = _python.fork_safe_lock()

    def __bool__(self) -> bool:
        return bool(self._parameters)

    def hold(self, nodes: Sequence[Any], rows: dict[Place, Row]) -> None:
        """Take what can wait out of the rows after the first. They go by the positions of their weights' ``nodes``.

        A node is a weight's ``AccumulateGrad``, whose ``variable`` is the weight.
        """
        _, *others = rows
        with self._lock:
            self._follow_streams(rows)
            self._additions += 1
            columns = set[int]().union(*map(rows.__getitem__, others))
            waiting = {column: nodes[column].variable for column in columns if _can_wait(nodes[column])}
            dtypes = {self._register(parameter): parameter.dtype for parameter in waiting.values()}
            for place in others:
                held = self._shares[place]
                new = {id(waiting[column]): rows[place].pop(column) for column in waiting.keys() & rows[place]}
                # The first share is copied, since backward may hand one tensor to several parameters. The copy has the
                # parameter's own type, in which later ones then add up, also if they come in 16 bits.
                firsts = list(new.keys() - held)
                copies = _torch.copies_of(list(map(new.pop, firsts)), [dtypes[key] for key in firsts])
                add_into(held, new)
                held.update(zip(firsts, copies, strict=True))

    def join(self, nodes: Sequence[Any], rows: dict[Place, Row]) -> None:
        """Add to the rows what is held for their weights, so that one sum brings both."""
        used = set[int]().union(*rows.values())
        columns = {id(nodes[column].variable): column for column in used if _accumulates(nodes[column])}
        with self._lock:
            self._follow_streams(self._shares)
            taken = {
                place: {columns[key]: held[key] for key in columns.keys() & held}
                for place, held in self._shares.items()
            }
            for key in columns:
                self._forget(key)
        for place, row in taken.items():
            add_into(row, rows.get(place, {}))
            rows[place] = row
        if columns:
            _torch.after_backward(self.deliver)

    def borrow(self, place: Place, targets: Row) -> Borrowed:
        """Add one device's dense shares to these tensors, by the id of their parameter. They stay held all the same."""
        with self._lock:
            self._follow_streams([place])
            held = self._shares[place]
            shares = {key: held[key] for key in targets.keys() & held if not held[key].is_sparse}
            add_into(targets, shares)
            return Borrowed(place, shares, self._additions)

    def give_up(self, borrowed: Sequence[Borrowed]) -> bool:
        """Stop holding these, and say so. But if any has been read, discarded or added to, do nothing."""
        with self._lock:
            for place, shares, additions in borrowed:
                for key, share in shares.items():
                    if additions != self._additions or self._shares[place].get(key) is not share:
                        return False
            for place, shares, _ in borrowed:
                for key in shares:
                    del self._shares[place][key]
            for key in set(self._parameters).difference(*self._shares.values()):
                self._forget(key)
            return True

    def close_after(self, outputs: Iterable[Tensor]) -> None:
        """Deliver once a backward has passed through these, even if it reaches none of the parameters."""
        for output in outputs:
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(functools.partial(_deliver_after_backward, weakref.ref(self)))

    def deliver(self) -> None:
        """Add whatever is held to ``.grad``. If that fails for lack of memory, it stays held."""
        with self._lock, _torch.outside_inference_mode(grad=False):
            found = (reference() for reference in list(self._parameters.values()))
            parameters = [parameter for parameter in found if parameter is not None]
            for device_0 in {parameter.device for parameter in parameters}:
                self._follow_streams(self._shares)
                local = {id(parameter): parameter for parameter in parameters if parameter.device == device_0}
                gradients = {key: _torch.gradient_of(parameter) for key, parameter in local.items()}
                own = {key: gradient for key, gradient in gradients.items() if gradient is not None}
                others = [{key: held[key] for key in local.keys() & held} for held in self._shares.values()]
                totals = add_up([own, *others], device_0)
                for key, parameter in local.items():
                    if key in totals:  # unless a backward has failed before it held a share
                        _store_gradient(parameter, totals[key])
                    self._forget(key)

    def _follow_streams(self, places: Iterable[Place]) -> None:
        """Make the shares on these devices ready for the current streams, which may be others than last time."""
        if not self:
            self._streams.clear()
        for place in places:
            held = self._shares.setdefault(place, {})
            stream = current_stream(place[1])
            earlier = self._streams.get(place, stream)
            if earlier != stream:
                take_over(list(held.values()), earlier, stream)
            self._streams[place] = stream

    def _register(self, parameter: Tensor) -> int:
        """Before a share of it is held. Returns its key."""
        key = id(parameter)
        if key not in self._parameters:
            self._parameters[key] = weakref.ref(parameter, functools.partial(self._forget, key))
            with _holders_lock:
                if self not in _holders:
                    _holders.append(self)
                    _torch.govern_gradients(_GRAD)
        return key

    def _forget(self, key: int, dead: object = None) -> None:
        """Drop a parameter's shares.

        It also runs when a parameter dies, which can be anywhere, so it does not wait for a delivery.
        """
        for held in list(self._shares.values()):
            held.pop(key, None)
        self._parameters.pop(key, None)
        with _holders_lock:
            if not self and self in _holders:
                _holders.remove(self)
                if not _holders:
                    _torch.govern_gradients(None)


def deliver_all() -> None:
    for held in list(_holders):
        held.deliver()


def deliver_for(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        for held in _holders_of(parameter):
            held.deliver()


def _holders_of(parameter: Tensor) -> list[HeldGradients]:
    """There are several if models share it."""
    return [held for held in list(_holders) if id(parameter) in held._parameters]


def _read(parameter: Tensor) -> Tensor | None:
    deliver_for([parameter])
    return _torch.gradient_of(parameter)


def _replace(parameter: Tensor, gradient: Tensor | None = None) -> None:
    holders = sorted(_holders_of(parameter), key=id)
    with contextlib.ExitStack() as locks:
        for held in holders:
            locks.enter_context(held._lock)
        _torch.set_gradient(parameter, gradient)
        for held in holders:
            held._forget(id(parameter))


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


def _store_gradient(parameter: Tensor, total: Tensor) -> None:
    """A dense gradient keeps its strides, or gets the parameter's. Fused optimizers rely on those."""
    if not total.is_sparse:
        gradient = _torch.gradient_of(parameter)
        if gradient is None or gradient.is_sparse:
            gradient = torch.empty_like(parameter)
        total = gradient.copy_(total)
    _torch.set_gradient(parameter, total)


def _deliver_after_backward(reference: Callable[[], HeldGradients | None], gradients: Any) -> None:
    if (held := reference()) and _torch.is_plain_backward():
        _torch.after_backward(held.deliver)
