"""On how many of its devices an exact call runs: as many as pay. The first of each kind uses all, and is measured."""

from operator import attrgetter

import torch

from dp_patch import _torch
from dp_patch._common import options, warnings
from dp_patch._common.arguments import Arguments, glance_at
from dp_patch._common.placement import Placement
from dp_patch._exact.estimate import Device, Estimate
from dp_patch._exact.model import Model
from dp_patch._exact.passes import Pass
from dp_patch._exact.scope import CallScope
from dp_patch._record import record_of
from dp_patch._transport.copies import bytes_in

_MOST_GROWTH = 2  # a larger call is measured anew, since attention grows faster than its arguments

_requires_grad = attrgetter("requires_grad")


class DeviceCount:
    """The choice for one call.

    Attributes:
        count: how many of the devices it runs on.
    """

    def __init__(
        self,
        model: Model,
        arguments: Arguments,
        placement: Placement,
        *,
        method: str = "forward",
        uses_all: bool = False,
    ) -> None:
        record = record_of(model.source)
        devices = placement.devices
        self._record = record
        self._model = model
        self._devices = devices
        self._size = _size_of(arguments)
        self._method = method
        self._with_grad = torch.is_grad_enabled()
        self._trained = list(filter(_requires_grad, model.parameters.values())) if self._with_grad else []
        self._name = f"{method}, {'training' if model.source.training else 'evaluation'}"
        if not self._with_grad:
            self._name += ", no_grad"
        # The work of calls of one kind differs only by their size.
        autocast = torch.is_autocast_enabled(devices[0].type)
        self._kind = self._name, autocast, len(model.parameters), len(self._trained), devices
        self._estimate: Estimate | None = record.estimates.get(self._kind)
        if self._estimate is not None and self._size > _MOST_GROWTH * self._estimate.size:
            self._estimate = None
        self.this_pass = Pass(record, devices[0])
        earlier = self.this_pass.earlier_count
        self.count = len(devices) if uses_all else min(earlier or self._paying(), len(devices))

    def _paying(self) -> int:
        listed = len(self._devices)
        estimate = self._estimate
        # For the hooks, see Note [Repeated passes keep their devices].
        if estimate is None or options.value_of("shares") or warnings.is_rehearsal() or self.this_pass.has_hooks:
            return listed
        window = self._record.channel.accumulation.window_at(self._trained) if self._trained else 1
        count = estimate.best_count(listed, self._size, window)
        reported = self._record.log.device_counts
        if reported.get(self._kind, (listed,))[0] == count:
            return count

        # The choice is new, so say what would make more devices pay.
        factors = (2**power for power in range(1, 21))
        factor = next((f for f in factors if estimate.best_count(listed, f * self._size, window) > count), None)
        remedy = f"more pay from about {factor} times this batch" if factor else "no batch would make more pay"
        reported[self._kind] = count, self._name, listed, remedy
        if count < listed:
            warnings.warn_once(
                warnings.Site(type(self._model.source), "", self._method),
                f"runs on {count} of its {listed} devices, since by an estimate of its work more would be slower",
                f'The result is the same; {remedy}. shares="even" uses them all, and says nothing.',
                topic="fewer devices",
            )
        return count

    def expected_work(self) -> float:
        """In multiply-adds, for ``explain``. A call on one device counts nothing itself."""
        if self._estimate is None:
            return 0
        counts = self._estimate.counts
        return (counts.single + counts.half) * self._size / self._estimate.size

    def learn_from(self, scope: CallScope) -> None:
        counts = scope.log.counts
        device_0 = self._devices[0]
        if self._estimate is not None or not (counts.single or counts.half or counts.read):
            return
        if self._with_grad and scope.may_move_in_backward:  # after a call on one device, nothing would move it
            return
        device = Device.of(device_0)
        if _torch.may_use_tf32(self._model.modules.values(), device_0):
            device = device._replace(single=max(device.single, device.half / 2))
        needed = scope.weights.needed()
        staying = scope.weights.transport.staying if scope.weights.transport else ()
        kept = [weight for weight in needed if id(weight) in staying and not (self._trained and weight.requires_grad)]
        trained = bytes_in(list(filter(_requires_grad, needed))) if self._trained else 0
        # Under autocast, weights of 32 bits travel in 16.
        narrowing = 2 if counts.half > counts.single and any(w.dtype.itemsize == 4 for w in needed[:1]) else 1
        # The call's rows are in this figure too, as far as device 0 has them. Adam is yet to make its two moments.
        occupied = _torch.backend_of(device_0).memory_allocated(device_0) + 3 * trained
        self._record.estimates[self._kind] = Estimate(
            counts,
            self._size,
            has_backward=self._with_grad,
            sent=(bytes_in(needed) - bytes_in(kept)) // narrowing,
            trained=trained // narrowing,
            occupied=occupied,
            device=device,
        )


def _size_of(arguments: Arguments) -> int:
    """The number of values among the arguments. Without tensors, as in ``sample(64)``, numbers and lengths stand in."""
    if tensors := glance_at(arguments).tensors:
        return max(1, sum(tensor.numel() for tensor in tensors))
    values = arguments.values()
    numbers = [abs(value) for value in values if type(value) is int]
    lengths = [len(value) for value in values if type(value) in (list, tuple)]
    return max([1, *numbers, *lengths])
