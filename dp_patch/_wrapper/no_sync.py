"""``DataParallel.no_sync()``."""

import contextlib
from collections.abc import Iterator

from dp_patch._exact.scope import current_mode

# What is inside `no_sync`, by the id of its `__dict__`, which a wrapper shares with its aliases.
# A flag on a wrapper would end up in its copies and pickles.
_inside: list[int] = []


@contextlib.contextmanager
def no_sync(self: object) -> Iterator[None]:
    """Leave the gradients of the forwards made in this block on their devices.

    The backward of the first forward outside delivers them all, and so does reading one. Does nothing while dp_patch
    is disabled.

    Example:
        >>> with model.no_sync():
        ...     model(first).sum().backward()
        >>> model(second).sum().backward()
        >>> optimizer.step()
    """
    mode = current_mode()  # a step that does its own optimization enters the block in the middle of its call
    _inside.append(id(vars(self)))
    try:
        with mode.scope.weights.holding() if mode else contextlib.nullcontext():
            yield
    finally:
        _inside.remove(id(vars(self)))


def is_inside_no_sync(owner: object) -> bool:
    return id(vars(owner)) in _inside
