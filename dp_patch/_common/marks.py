"""A mark on a module that survives ``deepcopy`` and is in no pickle."""

from collections.abc import Iterable
from typing import Any, SupportsIndex

from torch import nn

from dp_patch import _torch


class Marks(set[str]):
    """Stands in for a module's set of non-persistent buffers, and pickles as that plain set.

    An attribute of our own would show in ``vars()`` and pickles. A global table would miss copies, and keep alive any
    model that refers to itself, as through a bound method. And this is the one table of a module that no hook handle
    points at, so it can be exchanged.
    """

    def __init__(self, names: Iterable[str] = ()) -> None:
        super().__init__(names)
        self.is_rowwise: bool = getattr(names, "is_rowwise", False)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return set, (list(self),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Marks":
        return Marks(self)

    def __repr__(self) -> str:
        return repr(set(self))


def mark_rowwise(module: nn.Module) -> None:
    marks = vars(module)[_torch.NON_PERSISTENT]
    if not isinstance(marks, Marks):
        marks = vars(module)[_torch.NON_PERSISTENT] = Marks(marks)
    marks.is_rowwise = True


def is_marked_rowwise(module: nn.Module) -> bool:
    return getattr(vars(module).get(_torch.NON_PERSISTENT), "is_rowwise", False)
