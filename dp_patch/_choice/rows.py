"""Following the batch's rows from operator to operator, by what the rules of exact calls say."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dp_patch._choice.trace import FACTORIES, REPEATS, Result
from dp_patch._sharded.operands import replace
from dp_patch._sharded.row_axes import Rows
from dp_patch._sharded.table import functions_named

# The slot of an operand that only lends its dtype, its device or its shape.
_PATTERNS = {
    function: slot
    for slot, names in enumerate(
        ("new new_zeros new_ones new_empty new_full new_tensor", "to type_as view_as reshape_as expand_as")
    )
    for name in names.split()
    for function in functions_named(name)
}
_WITH_SHAPE = {Tensor.view_as: Tensor.view, Tensor.reshape_as: Tensor.reshape, Tensor.expand_as: Tensor.expand}


class RowTracker:
    """Sets the ``axis`` of each :class:`Result`.

    A forward also makes rows of its own, all alike, as with ``zeros(len(x), 8)`` or ``token.expand(len(x), -1)``. But
    ``zeros(8)`` may be as long as the batch by chance. So such a *blank*, and what is computed from blanks alone, has
    rows only on trial. Meeting the batch's rows confirms that, and a use across the axis refutes it.

    Attributes:
        mixed: the results that come from several rows, each with the operator that has mixed them.
    """

    def __init__(self, count: int, device_0: torch.device) -> None:
        self._count = count
        self._rows = Rows(count, device_0)
        self.mixed: dict[Result, str] = {}
        self._blanks_behind: dict[Result, frozenset[Result]] = {}
        self._confirmed: set[Result] = set()
        self._refuted: set[Result] = set()

    def has_rows(self, result: Result) -> bool:
        """For certain, and not on trial."""
        return self._may_have_rows(result) and not self._trial_of(result)

    def sources_of(self, function: Any, operands: Sequence[Result]) -> dict[int, Result]:
        """The operands whose values the operator reads, by their slots."""
        pattern = _PATTERNS.get(function)
        return {slot: operand for slot, operand in enumerate(operands) if slot != pattern}

    def axes_after(self, function: Any, args: Any, kwargs: Any, sources: dict[int, Result]) -> tuple[int, ...] | None:
        """Before an operator runs: the axes of its results. Empty if it gets no rows, and None if it may mix them."""
        if function in _WITH_SHAPE:
            function = _WITH_SHAPE[function]
            args = (args[0], *replace((*args[1:], *kwargs.values()), Tensor, lambda other: other.shape))
            kwargs = {}
        possible = {slot: source for slot, source in sources.items() if self._may_have_rows(source)}
        certain = {slot: source for slot, source in possible.items() if self.has_rows(source)}
        on_trial = frozenset().union(*map(self._trial_of, possible.values()))
        axes = self._ask(function, args, kwargs, possible)
        if axes is not None and certain:
            self._confirmed |= on_trial
        elif axes is None and on_trial:
            self._refuted |= on_trial
            axes = self._ask(function, args, kwargs, certain)
        return axes

    def place(self, function: Any, result: Result, axis: int | None, first_shape: Sequence[int]) -> None:
        """After the operator: note where one result has rows. ``first_shape`` is that of the first operand."""
        if axis is not None:
            result.axis = axis
            if not any(map(self.has_rows, result.parents)):
                parents = filter(self._may_have_rows, result.parents)
                self._blanks_behind[result] = frozenset().union(*map(self._trial_of, parents))
        elif function in FACTORIES or function in REPEATS:
            result.axis = self._repeated_axis(result.shape, first_shape if function in REPEATS else ())
            self._blanks_behind[result] = frozenset([result])

    def confirm(self, result: Result) -> None:
        self._confirmed |= self._trial_of(result)

    def end_trials(self) -> None:
        """What has never met the batch has no rows."""
        for result in [result for result in self._blanks_behind if not self.has_rows(result)]:
            result.axis = None

    def _may_have_rows(self, result: Result) -> bool:
        return result.axis is not None and self._refuted.isdisjoint(self._blanks_behind.get(result, ()))

    def _trial_of(self, result: Result) -> frozenset[Result]:
        """The blanks on which its rows still depend."""
        blanks = self._blanks_behind.get(result, frozenset())
        return blanks if self._confirmed.isdisjoint(blanks) else frozenset()

    def _ask(self, function: Any, args: Any, kwargs: Any, sources: dict[int, Result]) -> tuple[int, ...] | None:
        axes = {slot: source.axis for slot, source in sources.items() if source.axis is not None}
        return self._rows.axes_after(function, args, kwargs, axes) if axes else ()

    def _repeated_axis(self, shape: Sequence[int], original: Sequence[int]) -> int | None:
        """An axis along which the original is repeated once for each row, or else several times for each."""
        lengths = (*[1] * (len(shape) - len(original)), *original)
        times = [new // old if old else 0 for new, old in zip(shape, lengths, strict=True)]
        if self._count in times:
            return times.index(self._count)
        return next((axis for axis, count in enumerate(times) if count and not count % self._count), None)
