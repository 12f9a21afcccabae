"""The report that ``verify`` returns, and its wording."""

import textwrap
import traceback
from dataclasses import dataclass

from dp_patch import _torch
from dp_patch._common import options
from dp_patch._common.warnings import EXACT_REMEDY
from dp_patch._verify.calls import ComparedCall, NotCompared
from dp_patch._verify.trace import named_modules
from dp_patch._verify.trial import Pair, Place
from dp_patch._verify.values import OPAQUE, describe_gap

_FOR_EXACT_CALLS = (
    "An exact call should not differ. If a function there is declared with dp_patch.rowwise, it looks across the "
    "batch: remove that declaration. Otherwise please report this as a fault in dp_patch."
)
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


def without_fault(call: ComparedCall, pair: Pair, unsettled: list[Place]) -> Verdict:
    """That is a pass only if there were results in which a fault would have shown."""
    expected = pair.expected
    opaque = [place for place, value in expected.results.items() if value is OPAQUE]
    if outputs := [place for place in opaque if place.kind == "outputs"]:
        raise NotCompared(f"it cannot look into {some(outputs)}. Return tensors in a list.")
    if pair.blank:
        raise NotCompared(
            f"on one device too there are only NaN or infinite values in {some(pair.blank)}. "
            "Verify a call whose results are finite."
        )
    if not expected.made:
        raise NotCompared("the call returns nothing and changes nothing. Return what it computes.")

    has_gradients = any(place.kind == "gradients" for place in expected.made)
    compared = "outputs, gradients and state" if has_gradients else "outputs and state"
    text = f"{_title(call)}: the {compared} {_way(call, pair)} agree with one device's."
    if unsettled or opaque:
        text += f"\nNot compared, since it never repeats or cannot be looked into: {some(unsettled + opaque)}."
    if expected.backward_error and not has_gradients:
        text += f"\nGradients were not compared, since a plain backward fails on one device: {expected.backward_error}"
    return Verdict(True, text)


def with_fault(call: ComparedCall, pair: Pair, faults: list[Place]) -> Verdict:
    """Name the first module that differs, unless its own noise may be the cause."""
    descriptions = {place: f"{place} {describe_gap(*pair.at(place))}" for place in faults}
    # If the forwards agree, the owner of the first result is to blame. Backward starts at the last gradient.
    place = faults[-1] if faults[0].kind == "gradients" else faults[0]
    trace = pair.expected.trace
    path, evidence = pair.got.trace.first_difference(trace) or (place.module, descriptions[place])
    module = dict(named_modules(call.model)).get(path)
    name = f"`{path}` ({type(module).__name__})" if path else "the model's own code"
    if path in trace.drawing:
        raise NotCompared(
            f"the runs part in {name}, which draws random numbers that cannot be seeded alike. "
            "Turn that noise off, as eval() may, and verify again."
        )

    text = f"{_title(call)}: the result {_way(call, pair)} is not one device's.\n"
    text += f"The first difference shows in {name}: {evidence}.\n"
    for kind in dict.fromkeys(place.kind for place in faults):
        first, *others = (descriptions[place] for place in faults if place.kind == kind)
        text += f"  {kind}: {first} (and {len(others)} more)\n" if others else f"  {kind}: {first}\n"
    if trace.drawing:
        text += "Another module draws random numbers. If those reach this one unseen, they may be the cause.\n"
    return Verdict(False, text + (_FOR_EXACT_CALLS if pair.got.was_exact else EXACT_REMEDY), path)


def fails(call: ComparedCall, error: Exception) -> Verdict:
    remedy = EXACT_REMEDY if call.way == "replicas" else ""
    text = f"{_title(call)}: the call works on one device, but fails on several.\n{_text_of(error)}{remedy}"
    return Verdict(False, text.rstrip())


def not_compared(call: ComparedCall, error: Exception) -> Verdict:
    cause = "a copy of the model fails on one device. Make it work there first."
    shown: BaseException | None = error
    if isinstance(error, NotCompared):
        cause = str(error)
        shown = error.__cause__
    elif _torch.is_out_of_memory(error):
        cause = (
            "the batch does not fit on one device, beside a copy of the model and its gradients. "
            "Verify a smaller batch, smaller samples or fewer layers."
        )
    return Verdict(False, f"{_title(call)}: not compared, because {cause}\n{_text_of(shown)}".rstrip())


def some(places: list[Place]) -> str:
    more = f" and {len(places) - _MOST_NAMED} more" if len(places) > _MOST_NAMED else ""
    return ", ".join(map(str, places[:_MOST_NAMED])) + more


def _title(call: ComparedCall) -> str:
    model = _torch.model_in(call.model)
    return f"dp_patch.verify, {type(model).__name__}.{call.name}"


def _way(call: ComparedCall, pair: Pair) -> str:
    replicas = "replicas" if options.current else "stock DataParallel"
    return f"on {len(call.placement.devices)} devices ({'an exact call' if pair.got.was_exact else replicas})"


def _text_of(error: BaseException | None) -> str:
    """Its class, its message and its notes, indented."""
    return textwrap.indent("".join(traceback.format_exception_only(error)), "  ") if error else ""
