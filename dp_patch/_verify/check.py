"""One comparison, from top to bottom.

Note [Rounding or a fault]
Deep models magnify rounding, and it can flip a ReLU or a choice of expert, so no tolerance tells it from a fault.
The call therefore runs up to three times on one device and on all:

1. As it is. If the runs agree, that is the answer.
2. In float64, where rounding is a billion times smaller. If they agree there, the difference was rounding.
3. In float64 again, with other last digits in the weights and arguments, and with a hook on every module.

A fault shows in both 2 and 3, and is far larger than what those digits do on one device. That leaves out a clock's
reading, noise from outside, and the rounding of what the model casts back to a narrow type.
"""

import math

from dp_patch import _torch
from dp_patch._common import warnings
from dp_patch._verify import report
from dp_patch._verify.calls import ComparedCall
from dp_patch._verify.copies import CannotCopy, free_copies
from dp_patch._verify.report import Verdict
from dp_patch._verify.trial import Place, Trial
from dp_patch._verify.values import OPAQUE, TOLERANCE, has_no_numbers, is_inexact, largest_entry

_TIMES_THE_SPREAD = 30
_NEGLIGIBLE = 1e-5  # of the largest gradient, or of 1


class _Pair:
    """A run on one device, and the same on all."""

    def __init__(self, expected: Trial, got: Trial) -> None:
        if got.backward_error and not expected.backward_error:
            raise got.backward_error
        self.expected = expected
        self.got = got
        self.gaps = got.gaps_from(expected, TOLERANCE)
        if expected.backward_error and not got.backward_error:
            self.gaps = {place: gap for place, gap in self.gaps.items() if place.kind != "gradients"}
        # A placeholder, such as a best loss of infinity, is no result.
        self.blank = [place for place in expected.made if has_no_numbers(expected.results[place])]


def check(call: ComparedCall) -> Verdict:
    if len(call.placement.devices) < 2:
        return report.not_compared(call, "the call runs on one device anyway", report.NEEDS_DEVICES)
    if call.has_one_row():
        return report.not_compared(call, "one row runs on one device", "Verify a batch with a row for each device.")
    try:
        with warnings.rehearsal(), _torch.uncompiled(), _torch.outside_saved_tensor_hooks():
            return _compare(call)
    except Exception as error:  # under --verify, the program must go on
        if _torch.is_out_of_memory(error):
            cause = "the batch does not fit on one device, beside a copy of the model and its gradients"
            return report.not_compared(call, cause, "Verify a smaller batch, smaller samples or fewer layers.")
        if isinstance(error, CannotCopy):
            remedy = "Remove what copy.deepcopy refuses for this call, or leave it out in the class's __getstate__."
            return report.not_compared(call, "the model or an argument cannot be copied", remedy, error)
        return report.not_compared(call, "a copy of the model fails on one device", "Make it work there first.", error)
    finally:
        free_copies()


def _compare(call: ComparedCall) -> Verdict:
    """See Note [Rounding or a fault]."""
    expected = Trial(call, on_all=False)
    if expected.was_divided:
        cause = "the model's own code runs a part of it on several devices, so there is no run on one"
        return report.not_compared(call, cause, "Verify that part: dp_patch.verify(nn.DataParallel(part), ...).")
    if call.is_wrapped_by_us and expected.calls_kept > 1:  # it calls `data_parallel`, and needs no wrapper of ours
        call = call._replace(run=lambda wrapper, args, kwargs: wrapper.module(*args, **kwargs))
    try:
        first = _Pair(expected, Trial(call, on_all=True))
    except Exception as error:
        if _torch.is_out_of_memory(error):
            raise
        return report.fails(call, error)
    if not first.got.was_divided:
        return report.not_compared(call, "this call ran on one device", "Verify a call that goes through the wrapper.")
    if not (first.gaps or first.blank):
        return _without_fault(call, first)

    try:
        second = _in_float64(call, first, seed=0)
        third = _in_float64(call, first, seed=1, is_traced=True) if second.gaps else second
    except Exception as error:
        cause = f"only float64 could tell a fault from rounding in {report.some([*first.gaps, *first.blank])}"
        return report.not_compared(call, f"{cause}, and the model fails there", "Verify its parts one by one.", error)
    recurring = [place for place in second.gaps if place in third.gaps]
    spreads = third.expected.gaps_from(second.expected, 0) if recurring else {}
    if faults := [place for place in recurring if second.gaps[place] > _TIMES_THE_SPREAD * spreads.get(place, 0)]:
        return _with_fault(call, third, faults)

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
        return report.not_compared(call, cause, "Turn such noise off, as eval() may, and verify again.")
    notes = {
        "These differ only by rounding, as float64 has shown": [
            place for place in first.gaps if place not in unsettled
        ],
        "Not compared, since two runs on one device differ there too": unsettled,
    }
    return _without_fault(call, second, notes)


def _in_float64(call: ComparedCall, first: _Pair, seed: int, is_traced: bool = False) -> _Pair:
    expected = Trial(call, on_all=False, seed=seed, is_traced=is_traced)
    if expected.backward_error and not first.expected.backward_error:
        raise expected.backward_error
    return _Pair(expected, Trial(call, on_all=True, seed=seed, is_traced=is_traced))


def _is_negligible(place: Place, pair: _Pair) -> bool:
    """A value that should be zero is all rounding, as the gradient of a bias before a batch norm is."""
    results = pair.expected.results.items()
    gradients = [largest_entry(value) for other, value in results if other.kind == place.kind == "gradients"]
    return pair.gaps[place] < _NEGLIGIBLE * max(gradients, default=1)


def _with_fault(call: ComparedCall, pair: _Pair, faults: list[Place]) -> Verdict:
    descriptions = {place: report.describe(place, *pair.got.beside(pair.expected, place)) for place in faults}
    # If the forwards agree, the owner of the first result is to blame. Backward starts at the last gradient.
    place = faults[-1] if faults[0].kind == "gradients" else faults[0]
    path, evidence = pair.got.trace.first_difference(pair.expected.trace) or (place.module, descriptions[place])
    drawing = pair.expected.trace.drawing
    if path in drawing:
        cause = f"the runs part in {report.name_of(call, path)}, which draws random numbers that cannot be seeded alike"
        return report.not_compared(call, cause, "Turn that noise off, as eval() may, and verify again.")
    return report.differs(call, pair.got, path, evidence, descriptions, may_be_noise=bool(drawing))


def _without_fault(call: ComparedCall, pair: _Pair, notes: dict[str, list[Place]] | None = None) -> Verdict:
    """That is a pass only if there were results in which a fault would have shown."""
    results = pair.expected.results
    opaque = [place for place, value in results.items() if value is OPAQUE]
    if outputs := [place for place in opaque if place.kind == "outputs"]:
        return report.not_compared(call, f"it cannot look into {report.some(outputs)}", "Return tensors in a list.")
    if pair.blank:
        cause = f"on one device too there are only NaN or infinite values in {report.some(pair.blank)}"
        return report.not_compared(call, cause, "Verify a call whose results are finite.")
    if not pair.expected.made:
        return report.not_compared(call, "the call returns nothing and changes nothing", "Return what it computes.")
    notes = {**(notes or {}), "Not compared, since it cannot look into them": opaque}
    return report.agrees(call, pair.expected, pair.got, notes)
