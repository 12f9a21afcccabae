"""The report that ``verify`` returns, and its wording."""

from collections.abc import Sequence
from dataclasses import dataclass

from dp_patch import _torch
from dp_patch._common import options
from dp_patch._common.warnings import EXACT_REMEDY
from dp_patch._verify.calls import Call, wrappers_in
from dp_patch._verify.judge import Difference
from dp_patch._verify.trace import Culprit, named_modules
from dp_patch._wrapper.forward import is_written_for_replicas

_NOUNS = {"outputs": "", "state": "", "gradients": "the gradient of "}
_MOST_NAMED = 3


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if the call gave one device's outputs, gradients and state. Print it to see why not.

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


def agrees(
    call: Call,
    has_gradients: bool,
    excused: Sequence[Difference],
    unused: Sequence[str],
    backward_error: Exception | None,
) -> Verdict:
    compared = "outputs, gradients and state" if has_gradients else "outputs and state"
    extent = ", as far as they could be compared" if excused else ""
    lines = [f"{_title(call)}: the {compared} {_way(call)} agree with one device's{extent}."]
    if excused:
        places = _some([_name(own) for own in excused])
        lines.append(f"Not compared, since noise or rounding moves them as far on one device: {places}.")
    if unused:
        lines.append(f"Unused weights get zero gradients, not None: {_some([f'`{place}`' for place in unused])}.")
    if backward_error:
        lines += ["Gradients were not compared, since a plain backward fails on one device:", _error(backward_error)]
    return Verdict(True, "\n".join(lines))


def differs(call: Call, culprit: Culprit, differences: Sequence[Difference], had_same_noise: bool) -> Verdict:
    module = dict(named_modules(call.model)).get(culprit.path)
    where = f"`{culprit.path}` ({type(module).__name__})" if culprit.path else "the model's own code"
    lines = [f"{_title(call)}: the result {_way(call)} is not one device's."]
    lines.append(f"The first difference shows in {where}: {culprit.evidence}.")
    for kind in _NOUNS:
        if own := [difference for difference in differences if difference.kind == kind]:
            more = f" (and {len(own) - 1} more)" if len(own) > 1 else ""
            lines.append(f"  {kind}: {describe(own[0])}{more}")
    if not had_same_noise:
        lines.append(
            "Some random draws could not be given to both runs, and may be the cause. Verify after eval() too."
        )
    return Verdict(False, "\n".join([*lines, _remedy(call)]), culprit.path)


def describe(difference: Difference) -> str:
    return f"{_name(difference)} {difference.gap.description}"


def fails(call: Call, error: Exception) -> Verdict:
    lines = f"{_title(call)}: the call works on one device, but fails {_way(call)}.", _error(error), _remedy(call)
    return Verdict(False, "\n".join(lines))


def unverified(call: Call, cause: str, remedy: str, error: Exception | None = None) -> Verdict:
    lines = [f"{_title(call)}: nothing was compared, because {cause}.", *([_error(error)] if error else ()), remedy]
    return Verdict(False, "\n".join(lines))


def _title(call: Call) -> str:
    model = call.model.module if isinstance(call.model, _torch.DataParallel) else call.model
    return f"dp_patch.verify, {type(model).__name__}.{call.name}"


def _way(call: Call) -> str:
    way = "an exact call" if call.is_exact else "replicas" if options.current else "stock DataParallel"
    return f"on {len(call.devices)} devices ({way})"


def _remedy(call: Call) -> str:
    if call.is_exact:
        return (
            "An exact call should not differ. If a function there is declared with dp_patch.rowwise, it looks across "
            "the batch: remove that declaration. Otherwise please report this as a fault in dp_patch."
        )
    if any(map(is_written_for_replicas, wrappers_in(call.model))):
        return f"This wrapper has steps of its own, which keep it on replicas. With a plain one, {EXACT_REMEDY}"
    return EXACT_REMEDY


def _name(difference: Difference) -> str:
    return f"{_NOUNS[difference.kind]}`{difference.place}`"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else "")


def _error(error: Exception) -> str:
    """Of a replica's failure, which has a traceback in it, the last line."""
    lines = str(error).strip().splitlines() or [""]
    text = lines[-1] if lines[0].startswith("Caught ") else f"{type(error).__name__}: {lines[0]}"
    return "\n".join([f"  {text}", *(f"  {note}" for note in getattr(error, "__notes__", ()))])
