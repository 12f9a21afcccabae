"""The report that ``verify`` returns, and its wording."""

from collections.abc import Sequence
from dataclasses import dataclass

from dp_patch import _torch
from dp_patch._common import options
from dp_patch._common.values import is_tensor
from dp_patch._common.warnings import EXACT_REMEDY
from dp_patch._verify.calls import Call, has_own_forward, idle_devices, rows_of, wrappers_in
from dp_patch._verify.comparison import Comparison
from dp_patch._verify.judge import Difference
from dp_patch._verify.trace import Culprit, named_modules
from dp_patch._verify.trial import KINDS, Trial
from dp_patch._verify.values import OPAQUE, has_nan
from dp_patch._wrapper.forward import is_written_for_replicas

PLEASE_REPORT = "Please report this as a fault in dp_patch."

_MOST_NAMED = 3


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if the call was compared, and gave one device's outputs, gradients and state. Print it to see why not.

    Attributes:
        module: the path of the first module that differs, which is ``""`` for the model itself. None if none does.
    """

    _agrees: bool
    _text: str
    module: str | None = None

    def __bool__(self) -> bool:
        return self._agrees

    def __repr__(self) -> str:
        return self._text


def agrees(comparison: Comparison, trial: Trial, rounded: Sequence[Difference], noisy: Sequence[Difference]) -> Verdict:
    call, expected = comparison.call, comparison.expected
    has_gradients = any(map(is_tensor, expected.gradients.values()))
    compared = "outputs, gradients and state" if has_gradients else "outputs and state"
    opaque = [_name(kind, place) for kind, place, value in expected.results() if value is OPAQUE]
    with_nan = [_name(kind, place) for kind, place, value in expected.results() if has_nan(value)]
    extent = ", as far as they could be compared" if noisy or opaque else ""
    lines = [f"{_title(call)}: the {compared} {_way(call, trial)} agree with one device's{extent}."]
    if rounded:
        lines.append(f"These differ, but no more than rounding moves them on one device: {_names(rounded)}.")
    if noisy:
        lines.append(f"Not compared, since two runs on one device differ there too: {_names(noisy)}.")
    if opaque:
        lines.append(f"Not compared, since it cannot look into them: {_some(opaque)}.")
    if with_nan:
        lines.append(f"On one device too, there is NaN in {_some(with_nan)}.")
    if unused := comparison.judge.unused_weights(trial):
        lines.append(f"Unused weights get zero gradients, not None: {_some([f'`{place}`' for place in unused])}.")
    if error := expected.backward_error:
        lines += ["Gradients were not compared, since a plain backward fails on one device:", _error(error)]
    return Verdict(True, "\n".join(lines))


def differs(
    call: Call, trial: Trial, culprit: Culprit, differences: Sequence[Difference], had_same_noise: bool
) -> Verdict:
    module = dict(named_modules(call.model)).get(culprit.path)
    where = f"`{culprit.path}` ({type(module).__name__})" if culprit.path else "the model's own code"
    lines = [f"{_title(call)}: the result {_way(call, trial)} is not one device's."]
    lines.append(f"The first difference shows in {where}: {culprit.evidence}.")
    for kind in KINDS:
        if of_kind := [difference for difference in differences if difference.kind == kind]:
            more = f" (and {len(of_kind) - 1} more)" if len(of_kind) > 1 else ""
            lines.append(f"  {kind}: {describe(of_kind[0])}{more}")
    if not had_same_noise:
        advice = " Verify after eval() too." if _is_training(call) else ""
        lines.append(f"Some random draws could not be given to both runs, and may be the cause.{advice}")
    return Verdict(False, "\n".join([*lines, _remedy(call, trial)]), culprit.path)


def describe(difference: Difference) -> str:
    return f"{_name(difference.kind, difference.place)} {difference.gap.description}"


def fails(call: Call, trial: Trial, error: Exception) -> Verdict:
    lines = [f"{_title(call)}: the call works on one device, but fails {_way(call, trial)}.", _error(error)]
    is_refusal = trial.was_exact and "dp_patch" in lines[-1]  # which has named its own remedy
    return Verdict(False, "\n".join(lines if is_refusal else [*lines, _remedy(call, trial)]))


def unverified(call: Call, cause: str, remedy: str, error: Exception | None = None) -> Verdict:
    lines = [f"{_title(call)}: nothing was compared, because {cause}.", *([_error(error)] if error else ()), remedy]
    return Verdict(False, "\n".join(lines))


def has_one_device(call: Call) -> Verdict:
    if not _torch.all_device_ids():
        remedy = "Without a GPU, make the model and verify it inside dp_patch.testing.simulated_devices(2)."
    elif idle := idle_devices(call):
        remedy = f"The model lies on none of the call's devices. Move it to {idle[0]}."
    elif call.is_wrapped_by_us:
        remedy = "Verify nn.DataParallel(model, device_ids=[0, 0])."
    else:
        remedy = "Give the wrapper two or more device_ids. On one GPU, device_ids=[0, 0] will do."
    return unverified(call, "the call runs on one device anyway", remedy)


def is_too_large(call: Call) -> Verdict:
    cause = "the batch does not fit on one device, beside a copy of the model and its gradients"
    rows = rows_of(call)
    if rows is None or rows > 2 * len(call.devices):
        return unverified(call, cause, "Verify a smaller batch. Two rows for each device are enough.")
    return unverified(call, cause, "Verify smaller samples, or a model with fewer layers.")


def divides_by_itself(call: Call) -> Verdict:
    cause = "the model's own code runs a part of it on several devices, so there is no run on one"
    return unverified(call, cause, "Verify that part: dp_patch.verify(nn.DataParallel(part), ...).")


def has_no_numbers(call: Call, expected: Trial, places: Sequence[tuple[str, str]]) -> Verdict:
    if opaque := [f"`{place}`" for _, place in places if expected.outputs.get(place) is OPAQUE]:
        return _undecided(call, f"it cannot look into {_some(opaque)}", "Return the tensors in a list or a dict.")
    cause = f"on one device too there are only NaN or infinite values in {_some([_name(*own) for own in places])}"
    return _undecided(call, cause, "Verify a call whose results are finite.")


def is_noisy(call: Call, differences: Sequence[Difference]) -> Verdict:
    cause = f"two runs on one device differ as much, by noise that cannot be repeated, in {_names(differences)}"
    means = ", as eval() may," if _is_training(call) else ""
    return _undecided(call, cause, f"Turn that noise off{means} and verify again.")


def is_unstable(call: Call, differences: Sequence[Difference]) -> Verdict:
    cause = f"on one device too, rounding alone changes {_names(differences)} by more than a tenth"
    return _undecided(call, cause, "Verify another batch, or the parts of the model one by one.")


def _undecided(call: Call, cause: str, remedy: str) -> Verdict:
    return Verdict(False, f"{_title(call)}: no fault was found, but not all was compared: {cause}.\n{remedy}")


def _title(call: Call) -> str:
    model = call.model.module if isinstance(call.model, _torch.DataParallel) else call.model
    return f"dp_patch.verify, {type(model).__name__}.{call.name}"


def _way(call: Call, trial: Trial) -> str:
    way = "an exact call" if trial.was_exact else "replicas" if options.current else "stock DataParallel"
    return f"on {len(call.devices)} devices ({way})"


def _remedy(call: Call, trial: Trial) -> str:
    mode = options.current and options.value_of("mode")
    wrappers = wrappers_in(call.model)
    if any(map(is_written_for_replicas, wrappers)):
        change = "This wrapper has steps of its own, which keep it on replicas. Use a plain nn.DataParallel."
    elif any(map(has_own_forward, wrappers)) and mode and not trial.visits.has_reached_our_forward:
        change = "This wrapper's own forward keeps it on replicas. Let it call super().forward()."
    elif trial.was_exact:
        return (
            "An exact call should not differ. If a function there is declared with dp_patch.rowwise, it looks across "
            "the batch: remove that declaration. Otherwise please report this as a fault in dp_patch."
        )
    elif mode == "exact" or (mode == "auto" and call.name != "forward"):
        return "This call stays on replicas, since code for per-device results is attached to it. Remove that code."
    else:
        return EXACT_REMEDY
    return change if mode == "exact" else f"{change} Then {EXACT_REMEDY}"


def _is_training(call: Call) -> bool:
    return any(module.training for _, module in named_modules(call.model))


def _name(kind: str, place: str) -> str:
    return f"the gradient of `{place}`" if kind == "gradients" else f"`{place}`"


def _names(differences: Sequence[Difference]) -> str:
    return _some([_name(difference.kind, difference.place) for difference in differences])


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else "")


def _error(error: Exception) -> str:
    """An error as one line, with its notes. Of a replica's failure, which has a traceback in it, the last line."""
    lines = str(error).strip().splitlines() or [""]
    text = lines[-1] if lines[0].startswith("Caught ") else f"{type(error).__name__}: {lines[0]}"
    return "\n".join([f"  {text}", *(f"  {note}" for note in getattr(error, "__notes__", ()))])
