"""One comparison, from top to bottom."""

from dp_patch import _python, _torch
from dp_patch._common import warnings
from dp_patch._common.values import is_tensor
from dp_patch._verify import report
from dp_patch._verify.calls import Call
from dp_patch._verify.copies import CannotCopy
from dp_patch._verify.judge import Judge
from dp_patch._verify.noise import Generators, Noise
from dp_patch._verify.report import Verdict
from dp_patch._verify.trace import Culprit, Trace
from dp_patch._verify.trial import run_trial


def check(call: Call) -> Verdict:
    if len(call.devices) < 2:
        remedy = "Give the wrapper two or more device_ids. On one GPU, device_ids=[0, 0] will do."
        return report.unverified(call, "the call runs on one device anyway", remedy)
    generators, token = Generators(call.devices), warnings.is_rehearsal.set(True)
    try:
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
        _python.collect_garbage()  # a copy that refers to itself would keep its device memory


def _compare(call: Call, generators: Generators) -> Verdict:
    noise = Noise()
    expected, after_one = run_trial(call, call.on_one_device, noise), Generators(call.devices)
    generators.restore()
    try:
        trial = run_trial(call, call.on_all_devices, Noise(noise.record))
    except Exception as error:
        if _torch.is_out_of_memory(error):
            raise
        return report.fails(call, error)
    judge = Judge(call, expected)
    differences = found = judge.differences(trial)
    # Each replica draws its own from Python's and NumPy's generators, which cannot be replayed.
    is_noisy = Generators(call.devices).others() != after_one.others()
    if found:
        if not is_noisy:
            generators.restore(only_others=True)
        again = run_trial(call, call.on_one_device, Noise(noise.record), nudged=True)
        differences = judge.beyond_spread(found, again, is_noisy)
    if not differences:
        has_gradients = any(map(is_tensor, expected.gradients.values()))
        return report.agrees(call, has_gradients, found, judge.unused_weights(trial))
    # Backward starts at the last layer.
    first = differences[-1] if differences[0].kind == "gradients" else differences[0]
    culprit = _trace(call, generators, noise, judge) if first.kind != "state" else None
    owner = (expected.owners | trial.owners).get(first.place, "")
    return report.differs(call, culprit or Culprit(owner, report.describe(first)), differences)


def _trace(call: Call, generators: Generators, noise: Noise, judge: Judge) -> Culprit | None:
    """Both runs again, with a hook on every module."""
    traces = Trace(), Trace()
    for run, trace in zip((call.on_one_device, call.on_all_devices), traces, strict=True):
        generators.restore()
        run_trial(call, run, Noise(noise.record), trace)
    return traces[1].first_difference(traces[0], judge.describe)
