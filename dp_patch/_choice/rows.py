"""Following the batch's rows from operator to operator, by what the rules of exact calls say."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from dp_patch._choice.trace import FACTORIES, REPEATS, Result, functions
from dp_patch._sharded.operands import replace
from dp_patch._sharded.row_axes import Rows

# The slot of an operand that only lends its dtype, its device or its shape.
_PATTERNS = {
    **dict.fromkeys(functions("new new_zeros new_ones new_empty new_full new_tensor"), 0),
    **dict.fromkeys(functions("to type_as view_as reshape_as expand_as"), 1),
}
_WITH_SHAPE = {Tensor.view_as: Tensor.view, Tensor.reshape_as: Tensor.reshape, Tensor.expand_as: Tensor.expand}


def sources_of(function: Any, operands: Iterable[Result]) -> dict[int, Result]:
    """The operands whose values the operator reads, by their slots."""
    return {slot: operand for slot, operand in enumerate(operands) if slot != _PATTERNS.get(function)}


class RowTracker:
    """Sets the ``axis`` of each :class:`Result`.

    A forward also makes rows of its own, all alike, as with ``zeros(len(x), 8)`` or ``token.expand(len(x), -1)``. But
    ``zeros(8)`` may be as long as the batch by chance. So such a *blank*, and what is computed from blanks alone, has
    rows only on trial. Meeting the batch's rows confirms that, and a use across the axis refutes it.
    """

    def __init__(self, count: int, device_0: torch.device) -> None:
        self._count = count
        self._rows = Rows(count, device_0)
        self._on_trial: dict[Result, set[Result]] = {}  # each with the blanks that it comes from

    def has_rows(self, result: Result) -> bool:
        """For certain, and not on trial."""
        return result.axis is not None and result not in self._on_trial

    def axes_after(self, function: Any, args: Any, kwargs: Any, sources: dict[int, Result]) -> tuple[int, ...] | None:
        """Before an operator runs: the axes of its results. Empty if it gets no rows, and None if it may mix them."""
        if function in _WITH_SHAPE:
            function = _WITH_SHAPE[function]
            args = (args[0], *replace((*args[1:], *kwargs.values()), Tensor, lambda other: other.shape))
            kwargs = {}

        def ask_rule() -> tuple[int, ...] | None:
            axes = {slot: source.axis for slot, source in sources.items() if source.axis is not None}
            return self._rows.axes_after(function, args, kwargs, axes) if axes else ()

        axes = ask_rule()
        if axes is None:
            self.decide(sources.values(), have_rows=False)
            return ask_rule()
        if any(map(self.has_rows, sources.values())):
            self.decide(sources.values(), have_rows=True)
        return axes

    def place(self, function: Any, result: Result, axis: int | None, first_shape: Sequence[int]) -> None:
        """After the operator: note where one result has rows. ``first_shape`` is that of the first operand."""
        if axis is not None:
            result.axis = axis
            blanks = self._blanks_behind(result.parents)
            if blanks and not any(map(self.has_rows, result.parents)):
                self._on_trial[result] = blanks
        elif function in FACTORIES or function in REPEATS:
            result.axis = self._repeated_axis(result.shape, first_shape if function in REPEATS else ())
            if result.axis is not None:
                self._on_trial[result] = {result}

    def decide(self, results: Iterable[Result], *, have_rows: bool) -> None:
        """End the trial of these, if they are on one, and that of all that come from the same blanks."""
        blanks = self._blanks_behind(results)
        for result in list(self._on_trial) if blanks else ():
            if blanks & self._on_trial[result]:
                del self._on_trial[result]
                if not have_rows:
                    result.axis = None

    def end_trials(self) -> None:
        """What has never met the batch has no rows."""
        self.decide(self._on_trial, have_rows=False)

    def _blanks_behind(self, results: Iterable[Result]) -> set[Result]:
        return {blank for result in results for blank in self._on_trial.get(result, ())}

    def _repeated_axis(self, shape: Sequence[int], original: Sequence[int]) -> int | None:
        """An axis along which the original is repeated once for each row, or else several times for each."""
        lengths = (*[1] * (len(shape) - len(original)), *original)
        times = [new // old if old else 0 for new, old in zip(shape, lengths, strict=True)]
        if self._count in times:
            return times.index(self._count)
        return next((axis for axis, count in enumerate(times) if count and not count % self._count), None)
