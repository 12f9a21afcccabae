"""Which lengths may differ between a judged call and a replica that repeats it."""

from typing import Any

import torch

from dp_patch._choice.trace import FACTORIES, REPEATS, RESHAPES, Description, Result, Trace


class Lengths:
    """The rows follow the shard. Any other length has to follow an axis of the arguments, such as a text's length."""

    def __init__(self, judged: Trace, rows: int) -> None:
        self._judged = judged
        self._rows = rows
        self._changes: set[tuple[int, int]] = set()  # a length in the judged call, and what it is now

    def learn_from_argument(self, shape: torch.Size, judged: Result) -> None:
        self._changes.update(self._changes_in(shape, judged) or ())

    def explain(self, shape: torch.Size, judged: Result, function: Any) -> bool:
        """Whether the arguments' other axes account for a result that differs in more than its rows."""
        changes = self._changes_in(shape, judged)
        if not self._changes or changes is None:
            return False
        new = [change for change in changes if not self._follows(*change)]
        # An operator may work out lengths from its operands'. Of those that the program gives it, only one is implied.
        most = len(new)
        if function in RESHAPES:
            most = 1
        elif function in FACTORIES or function in REPEATS:
            most = 0
        if len(new) > most or any(self._may_be_rows(*change) for change in new):
            return False
        self._changes.update(new)
        return True

    def describe_the_same(self, description: Description, judged: Description) -> bool:
        return len(description) == len(judged) and all(map(self._is_same, description, judged))

    def _is_same(self, item: Any, judged: Any) -> bool:
        if type(judged) is type(item) is int and item != judged:
            return self._follows(abs(judged), abs(item))
        return bool(item == judged)

    def _changes_in(self, shape: torch.Size, judged: Result) -> list[tuple[int, int]] | None:
        """On the axis of the rows, what counts is the length for each row. None if that is no whole number."""
        if len(shape) != len(judged.shape):
            return None
        pairs = list(zip(judged.shape, shape, strict=True))
        if (axis := judged.axis) is not None:
            if shape[axis] % self._rows:
                return None
            pairs[axis] = judged.shape[axis] // self._judged.rows, shape[axis] // self._rows
        return [(old, new) for old, new in pairs if old != new]

    def _follows(self, old: int, new: int) -> bool:
        # An integer below 2 is more likely the number of an axis than a length.
        if min(old, new) < 2 or self._may_be_rows(old, new):
            return False
        return any(old * now == new * before for before, now in self._changes)

    def _may_be_rows(self, old: int, new: int) -> bool:
        """Whether a length has changed just as the rows have. A call that was repeated once has none that does."""
        judged = self._judged
        return not judged.was_repeated and old % judged.rows == 0 and old * self._rows == new * judged.rows
