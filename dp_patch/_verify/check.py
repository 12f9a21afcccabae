"""One comparison, from top to bottom."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from dp_patch import _torch
from dp_patch._common import warnings
from dp_patch._verify import report
from dp_patch._verify.calls import Call, may_divide_unseen, rows_of
from dp_patch._verify.comparison import Comparison
from dp_patch._verify.copies import CannotCopy, free_copies
from dp_patch._verify.judge import Difference
from dp_patch._verify.noise import Generators
from dp_patch._verify.report import Verdict
from dp_patch._verify.trace import Culprit
from dp_patch._verify.trial import CallFailed, Trial

# Of the nudges. Strong ones could hide a fault, so they wait until float64 has shown that there is none in the logic.
_GENTLE, _FURTHER, _STRONG = (1,), (2, 2), (2, 2, 4)
_NOT_COMPARABLE = 0.1  # of an output's scale, in this share of its entries


class _SecondOpinion(NamedTuple):
    """The comparison in float64, with its differences beyond rounding and within it."""

    comparison: Comparison
    faults: list[Difference]
    rounded: list[Difference]


def check(call: Call) -> Verdict:
    if len(call.devices) < 2:
        return report.has_one_device(call)
    if rows_of(call) == 1:
        return report.unverified(call, "one row runs on one device", "Verify a batch with a row for each device.")
    generators = Generators(call.devices)
    try:
        with warnings.rehearsal(), _torch.uncompiled(), _torch.outside_saved_tensor_hooks():
            return _compare(call, generators)
    except CannotCopy as error:
        remedy = "Remove it for this call, or leave it out in the class's __getstate__."
        return report.unverified(call, f"the model cannot be copied: copy.deepcopy fails for {error}", remedy)
    except CallFailed as failure:
        return report.unverified(call, "the call fails on one device", "Make it work there first.", failure.error)
    except Exception as error:  # under --verify, the program must go on
        if _torch.is_out_of_memory(error):
            return report.is_too_large(call)
        return report.unverified(call, "the check itself has failed", report.PLEASE_REPORT, error)
    finally:
        generators.restore()
        free_copies()


def _compare(call: Call, generators: Generators) -> Verdict:
    comparison = Comparison(call, generators)
    call, expected = comparison.call, comparison.expected
    if expected.was_divided:
        return report.divides_by_itself(call)
    try:
        trial = comparison.on_all_devices()
    except CallFailed as failure:
        return report.fails(call, failure.trial, failure.error)

    differences = comparison.judge.differences(trial)
    faults = comparison.beyond_rounding(differences, _GENTLE)
    is_clear = not faults and all(item.is_near_zero for item in differences)
    is_narrow = comparison.precision in (torch.float16, torch.bfloat16)  # so that a small fault passes for rounding
    second = _in_float64(comparison, generators) if is_narrow or not is_clear else None
    if second and second.faults:
        places = {item[:2] for item in second.faults}
        shown = [item for item in differences if item[:2] in places] or second.faults
        return _differs(second.comparison, trial, shown)
    if second and _may_overflow(comparison):
        faults = [item for item in faults if item.kind != "gradients" or item.gap.size < torch.inf]
    if faults := comparison.beyond_rounding(faults, _STRONG if second else _FURTHER, is_capped=bool(second)):
        return _differs(comparison, trial, faults)
    return _agrees_if_compared(comparison, second, trial, [item for item in differences if not item.is_near_zero])


def _in_float64(first: Comparison, generators: Generators) -> _SecondOpinion | None:
    """Compare again where rounding is a billion times smaller. None if the model cannot run so."""
    if first.precision is torch.float64:
        return None
    try:
        comparison = Comparison(first.call, generators, is_wide=True)
        differences = comparison.judge.differences(comparison.on_all_devices())
        if comparison.expected.is_differentiated != first.expected.is_differentiated:
            return None
        faults = comparison.beyond_rounding(differences, _GENTLE + _FURTHER[:1])
        rounded = [item for item in differences if not item.is_near_zero]
        is_blind = not faults and (comparison.without_numbers() or _results(comparison.unrepeatable(rounded)))
        return None if is_blind else _SecondOpinion(comparison, faults, rounded)
    except Exception as error:
        if isinstance(error, CallFailed) or _torch.is_out_of_memory(error):
            return None
        raise


def _differs(comparison: Comparison, trial: Trial, differences: Sequence[Difference]) -> Verdict:
    culprit = comparison.first_difference() or _owner_of(differences, comparison.expected.owners | trial.owners)
    return report.differs(comparison.call, trial, culprit, differences, comparison.had_same_noise)


def _owner_of(differences: Sequence[Difference], owners: dict[str, str]) -> Culprit:
    """Blame the module that owns the first difference. Among gradients that is the last, where backward starts."""
    first = differences[-1] if differences[0].kind == "gradients" else differences[0]
    return Culprit(owners.get(first.place, ""), report.describe(first))


def _agrees_if_compared(
    comparison: Comparison, second: _SecondOpinion | None, trial: Trial, rounded: Sequence[Difference]
) -> Verdict:
    """No fault was found. That is a pass only if there were results in which one would have shown."""
    call = comparison.call
    if not (trial.was_divided or may_divide_unseen(call)):
        remedy = "Verify a call that passes two or more rows through the wrapper."
        return report.unverified(call, "this call ran on one device", remedy)
    compared_in_float64 = ["gradients"] if second and _may_overflow(comparison) else []
    if blank := [(kind, place) for kind, place in comparison.without_numbers() if kind not in compared_in_float64]:
        return report.has_no_numbers(call, comparison.expected, blank)
    if not comparison.has_results():
        return report.unverified(call, "the call returns nothing and changes nothing", "Return what it computes.")
    unsettled = second.rounded if second else rounded
    noisy = (second.comparison if second else comparison).unrepeatable(unsettled)
    if _results(noisy):
        return report.is_noisy(call, _results(noisy))
    if lost := list(filter(_is_lost_in_rounding, unsettled)):
        return report.is_unstable(call, lost)
    places = {item[:2] for item in noisy}
    return report.agrees(comparison, trial, [item for item in rounded if item[:2] not in places], noisy)


def _may_overflow(comparison: Comparison) -> bool:
    """No ``GradScaler`` tunes our mix of the outputs, so its gradients can overflow where the program's do not."""
    return comparison.precision is torch.float16


def _is_lost_in_rounding(difference: Difference) -> bool:
    gap = difference.gap
    return difference.kind == "outputs" and gap.size > _NOT_COMPARABLE * gap.scale and gap.share > _NOT_COMPARABLE


def _results(differences: Sequence[Difference]) -> list[Difference]:
    """Without those in state, where a model may keep a time or an address."""
    return [item for item in differences if item.kind != "state"]
