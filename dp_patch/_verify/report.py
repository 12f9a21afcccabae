"""The report that ``verify`` returns, and its wording."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dp_patch import _torch
from dp_patch._common import options
from dp_patch._common.warnings import EXACT_REMEDY
from dp_patch._verify.calls import ComparedCall
from dp_patch._verify.trace import named_modules
from dp_patch._verify.trial import Place, Trial
from dp_patch._verify.values import describe_gap

NEEDS_DEVICES = (
    "Move the model to a GPU, and give its wrapper two or more device_ids. On one GPU, device_ids=[0, 0] will do. "
    "Without a GPU, make the model and verify it inside dp_patch.testing.simulated_devices(2)."
)
_FOR_EXACT_CALLS = (
    "An exact call should not differ. If a function there is declared with dp_patch.rowwise, it looks across the "
    "batch: remove that declaration. Otherwise please report this as a fault in dp_patch."
)
_FOR_REPLICAS = (
    f"{EXACT_REMEDY}\nSome code stays on replicas in every mode: a wrapper with steps of its own, one whose "
    "forward does not call super().forward(), and a step that has a *_step_end hook."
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


def agrees(call: ComparedCall, expected: Trial, got: Trial, notes: dict[str, list[Place]]) -> Verdict:
    has_gradients = any(place.kind == "gradients" for place in expected.made)
    compared = "outputs, gradients and state" if has_gradients else "outputs and state"
    lines = [f"{_title(call)}: the {compared} {_way(call, got)} agree with one device's."]
    lines += [f"{note}: {some(places)}." for note, places in notes.items() if places]
    if expected.backward_error and not has_gradients:
        lines.append(
            f"Gradients were not compared, since a plain backward fails on one device: {expected.backward_error}"
        )
    return Verdict(True, "\n".join(lines))


def differs(
    call: ComparedCall, got: Trial, path: str, evidence: str, descriptions: dict[Place, str], *, may_be_noise: bool
) -> Verdict:
    lines = [
        f"{_title(call)}: the result {_way(call, got)} is not one device's.",
        f"The first difference shows in {name_of(call, path)}: {evidence}.",
    ]
    for kind in dict.fromkeys(place.kind for place in descriptions):
        first, *others = (description for place, description in descriptions.items() if place.kind == kind)
        lines.append(f"  {kind}: {first}" + (f" (and {len(others)} more)" if others else ""))
    if may_be_noise:
        lines.append("Another module draws random numbers. If those reach this one unseen, they may be the cause.")
    lines.append(_FOR_EXACT_CALLS if got.was_exact else _FOR_REPLICAS)
    return Verdict(False, "\n".join(lines), path)


def fails(call: ComparedCall, error: Exception) -> Verdict:
    lines = [f"{_title(call)}: the call works on one device, but fails on several.", *_lines_of(error)]
    if call.way == "replicas":
        lines.append(_FOR_REPLICAS)
    return Verdict(False, "\n".join(lines))


def not_compared(call: ComparedCall, cause: str, remedy: str, error: Exception | None = None) -> Verdict:
    details = _lines_of(error) if error else []
    return Verdict(False, "\n".join([f"{_title(call)}: not compared, because {cause}.", *details, remedy]))


def describe(place: Place, value: Any, expected: Any) -> str:
    return f"{place} {describe_gap(value, expected)}"


def name_of(call: ComparedCall, path: str) -> str:
    module = dict(named_modules(call.model)).get(path)
    return f"`{path}` ({type(module).__name__})" if path else "the model's own code"


def some(places: Sequence[Place]) -> str:
    more = f" and {len(places) - _MOST_NAMED} more" if len(places) > _MOST_NAMED else ""
    return ", ".join(map(str, places[:_MOST_NAMED])) + more


def _title(call: ComparedCall) -> str:
    model = call.model.module if isinstance(call.model, _torch.DataParallel) else call.model
    return f"dp_patch.verify, {type(model).__name__}.{call.name}"


def _way(call: ComparedCall, got: Trial) -> str:
    replicas = "replicas" if options.current else "stock DataParallel"
    return f"on {len(call.placement.devices)} devices ({'an exact call' if got.was_exact else replicas})"


def _lines_of(error: Exception) -> list[str]:
    """An error as one line, and its notes. Of a replica's failure, which has a traceback in it, the last line."""
    lines = str(error).strip().splitlines() or [""]
    text = lines[-1] if lines[0].startswith("Caught ") else f"{type(error).__name__}: {lines[0]}"
    return [f"  {line}" for line in (text, *getattr(error, "__notes__", ()))]
