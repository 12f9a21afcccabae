"""One bucket of weights on its way from device 0 to the others.

See Note [A weight's way out and back] in ``_exact.weights``.
"""

import torch
from torch import Tensor

from dp_patch._transport.packing import Devices, Packing
from dp_patch._transport.streams import Loan, pass_along


class Shipment:
    """A broadcast of one bucket that has been started, like the ``Work`` of an asynchronous collective.

    Nobody may edit the packed buffer until :meth:`receive` has returned. Make it without gradients.
    With ``overlaps`` it goes from each device to the next on side streams, and else on the current ones.
    """

    def __init__(self, buffer: Tensor, packing: Packing, devices: Devices, *, overlaps: bool) -> None:
        self.packing = packing
        self._loans: list[Loan] = []
        if overlaps:
            self._buffers = [buffer, *(torch.empty_like(buffer, device=device) for device in devices[1:])]
            self._loans = list(map(Loan, self._buffers))
            pass_along(self._loans, adds=False)
        else:
            self._buffers = [buffer]
            while missing := devices[len(self._buffers) :]:  # each device that has it sends it to one that has not
                self._buffers += [own.to(to, copy=True) for own, to in zip(self._buffers, missing, strict=False)]

    def receive(self) -> list[Tensor]:
        """The buffer on each device. From here on, the streams that were current at the start may use them."""
        for loan in self._loans:
            loan.take_back()
        return self._buffers
