"""One comparison, from top to bottom."""

import dataclasses

from dp_patch import _torch
from dp_patch._common import warnings
from dp_patch._common.arguments import tensors_among
from dp_patch._common.values import is_tensor
from dp_patch._verify import report
from dp_patch._verify.calls import Call
from dp_patch._verify.copies import CannotCopy, free_copies
from dp_patch._verify.generators import Generators
from dp_patch._verify.judge import Difference, Judge, precision_of
from dp_patch._verify.noise import Noise
from dp_patch._verify.report import Verdict
from dp_patch._verify.trace import Culprit, Trace
from dp_patch._verify.trial import run_trial

_NOISE_NOT_ROUNDING = 0.1  # of an output's scale


def check(call: Call) -> Verdict:
    if len(call.devices) < 2:
        remedy = "Give the wrapper two or more device_ids. On one GPU, device_ids=[0, 0] will do."
        return report.unverified(call, "the call runs on one device anyway", remedy)
    if _has_one_row(call):
        return report.unverified(call, "one row runs on one device", "Verify a batch with a row for each device.")
    generators, token = Generators(call.devices), warnings.is_rehearsal.set(True)
    try:
        with _torch.uncompiled():
            return _compare(call, generators)
    except CannotCopy as error:
        remedy = "Remove it for this call, or leave it out in the class's __getstate__."
        return report.unverified(call, f"the model cannot be copied: copy.deepcopy fails for {error}", remedy)
    except Exception as error:
        if _torch.is_out_of_memory(error):
            cause = "the batch does not fit on one device, beside a copy of the model and its gradients"
            return report.unverified(call, cause, "Verify a smaller batch. Two rows for each device are enough.")
        return report.unverified(call, "the call fails on one device", "Make it work there first.", error)
    finally:
        warnings.is_rehearsal.reset(token)
        generators.restore()
        free_copies()


def _has_one_row(call: Call) -> bool:
    tensors = [own for own in tensors_among((call.args, call.kwargs)) if -own.ndim <= call.dim < own.ndim]
    return bool(tensors) and all(not own.is_nested and own.shape[call.dim] == 1 for own in tensors)


def _compare(call: Call, generators: Generators) -> Verdict:
    noise = Noise()
    expected, replay = run_trial(call, call.on_one_device, noise), Noise(noise.record)
    generators.restore()
    try:
        trial = run_trial(call, call.on_all_devices, replay)
    except Exception as error:
        if _torch.is_out_of_memory(error):
            raise
        return report.fails(call, error)
    call = dataclasses.replace(call, is_exact=trial.was_exact)
    if expected.backward_error:
        expected.gradients.clear()
        trial.gradients.clear()
    elif trial.backward_error:
        return report.fails(call, trial.backward_error)
    precision = precision_of(call, noise.dtypes)
    judge = Judge(expected, precision)
    if differences := judge.differences(trial, strict=True):
        again = run_trial(call, call.on_one_device, Noise(noise.record), nudge=precision)
        differences = judge.beyond_spread(differences, again)
    if differences:
        culprit = _trace(call, generators, noise, judge) or _owner_of(differences, expected.owners | trial.owners)
        return report.differs(call, culprit, differences, replay.is_complete)
    excused = judge.differences(trial)
    if any(own.kind == "outputs" and own.gap.size > _NOISE_NOT_ROUNDING * own.gap.scale for own in excused):
        cause = "two runs on one device differ as much, by noise that cannot be repeated"
        return report.unverified(call, cause, "Turn that noise off, as eval() may, and verify again.")
    has_gradients = any(map(is_tensor, expected.gradients.values()))
    return report.agrees(call, has_gradients, excused, judge.unused_weights(trial), expected.backward_error)


def _owner_of(differences: list[Difference], owners: dict[str, str]) -> Culprit:
    """Backward starts at the last layer."""
    first = differences[-1] if differences[0].kind == "gradients" else differences[0]
    return Culprit(owners.get(first.place, ""), report.describe(first))


def _trace(call: Call, generators: Generators, noise: Noise, judge: Judge) -> Culprit | None:
    """Both runs again, with a hook on every module."""
    traces = Trace(), Trace()
    for run, trace in zip((call.on_one_device, call.on_all_devices), traces, strict=True):
        generators.restore()
        run_trial(call, run, Noise(noise.record), trace)
    return traces[1].first_difference(traces[0], judge.describe)
