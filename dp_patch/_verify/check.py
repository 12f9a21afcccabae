"""One comparison, from top to bottom.

Note [Rounding or a fault]
Deep models magnify rounding, and it can flip a ReLU or a choice of expert, so no tolerance tells it from a fault.
The call therefore runs up to three times on one device and on all:

1. As it is. If the runs agree, that is the answer.
2. In float64, where rounding is a billion times smaller. If they agree there, the difference was rounding.
3. In float64 again, with other last digits in the weights and arguments, and with a hook on every module.

A fault shows in both 2 and 3, and is far larger than what those digits do on one device. That leaves out a clock's
reading, noise from outside, and the rounding in tensors that the model makes in a narrow type.
"""

import math

from dp_patch import _torch
from dp_patch._common import warnings
from dp_patch._verify import report
from dp_patch._verify.calls import ComparedCall, NotCompared
from dp_patch._verify.copies import free_copies
from dp_patch._verify.report import Verdict
from dp_patch._verify.trial import TRACED_SEED, Pair, Place, Trial
from dp_patch._verify.values import is_inexact, largest_entry

_TIMES_THE_SPREAD = 30
_NEGLIGIBLE = 1e-5  # of the largest gradient, or of 1


def check(call: ComparedCall) -> Verdict:
    try:
        with warnings.rehearsal(), _torch.uncompiled(), _torch.outside_saved_tensor_hooks():
            return _compare(call)
    except Exception as error:  # under --verify, the program must go on
        return report.not_compared(call, error)
    finally:
        free_copies()


def _compare(call: ComparedCall) -> Verdict:
    """See Note [Rounding or a fault]."""
    if len(call.placement.devices) < 2:
        raise NotCompared(
            "the call runs on one device anyway. Move the model to a GPU, and give its wrapper two or more device_ids. "
            "On one GPU, device_ids=[0, 0] will do. "
            "Without a GPU, make the model and verify it inside dp_patch.testing.simulated_devices(2)."
        )
    if call.has_one_row():
        raise NotCompared("one row runs on one device. Verify a batch with a row for each device.")
    expected = Trial(call, on_all=False)
    if expected.was_divided:
        raise NotCompared(
            "the model's own code runs a part of it on several devices, so there is no run on one. "
            "Verify that part: dp_patch.verify(nn.DataParallel(part), ...)."
        )
    if call.is_wrapped_by_us and expected.calls_kept > 1:  # it calls `data_parallel`, and needs no wrapper of ours
        call = call._replace(run=lambda wrapper, arguments: arguments.pass_to(wrapper.module))
    try:
        first = Pair(expected, Trial(call, on_all=True))
    except Exception as error:
        if _torch.is_out_of_memory(error):
            raise
        return report.fails(call, error)
    if not first.got.was_divided:
        raise NotCompared("this call ran on one device. Verify a call that goes through the wrapper.")
    if not (first.gaps or first.blank):
        return report.without_fault(call, first, unsettled=[])

    try:
        second = _in_float64(call, first, seed=0)
        third = _in_float64(call, first, seed=TRACED_SEED) if second.gaps else second
    except Exception as error:
        cause = f"only float64 could tell a fault from rounding in {report.some([*first.gaps, *first.blank])}"
        raise NotCompared(f"{cause}, and the model fails there. Verify its parts one by one.") from error
    recurring = [place for place in second.gaps if place in third.gaps]
    spreads = Pair(second.expected, third.expected, tolerance=0).gaps if recurring else {}
    if faults := [place for place in recurring if second.gaps[place] > _TIMES_THE_SPREAD * spreads.get(place, 0)]:
        return report.with_fault(call, third, faults)

    unsettled = [place for place in recurring if not _is_negligible(place, second)]
    # Rounding makes no NaN, and changes no type.
    unsettled += [
        place
        for place, gap in first.gaps.items()
        if gap == math.inf and place.kind == "outputs" and is_inexact(expected.results.get(place))
    ]
    # A model may keep a time or an address in its state.
    if noisy := [place for place in unsettled if place.kind != "state"]:
        cause = f"{report.some(noisy)} differs, but may do so by noise that cannot be repeated, or by a narrow type"
        raise NotCompared(f"{cause}. Turn such noise off, as eval() may, and verify again.")
    return report.without_fault(call, second, unsettled)


def _in_float64(call: ComparedCall, first: Pair, seed: int) -> Pair:
    expected = Trial(call, on_all=False, seed=seed)
    if expected.backward_error and not first.expected.backward_error:
        raise expected.backward_error
    return Pair(expected, Trial(call, on_all=True, seed=seed))


def _is_negligible(place: Place, pair: Pair) -> bool:
    """A value that should be zero is all rounding, as the gradient of a bias before a batch norm is."""
    results = pair.expected.results.items()
    gradients = [largest_entry(value) for other, value in results if other.kind == place.kind == "gradients"]
    return pair.gaps[place] < _NEGLIGIBLE * max(gradients, default=1)
