"""The walk through tuples, lists and dicts, by path: :func:`map_leaves`, :func:`visit` and :func:`zip_leaves`.

It meets an object at each of its places, as stock's scatter does. The walk in ``arguments`` meets each object once.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

from torch import Tensor

from dp_patch._common.values import (
    Path,
    compound_mask,
    identical,
    is_atomic,
    is_bulk_without_tensors,
    is_container,
    is_dict,
    is_mutable,
    is_tensor,
    items_of,
    keys_of,
    rebuild,
)
from dp_patch._common.warnings import Site, warn_guess

MAX_DEPTH = 64
MAX_ITEMS = 100_000  # numbers and strings do not count
_REPEAT_COST = 200


class TooLarge(Exception):
    """A value goes beyond what we are willing to look through."""


class Budget:
    """Ends a walk that goes too deep or meets too many objects."""

    def __init__(self) -> None:
        self._left = MAX_ITEMS
        self._met: set[int] = set()

    def spend(self, items: int, depth: int, on: object = None) -> None:
        """Count these items, and raise :class:`TooLarge` beyond the limits.

        Meeting the container ``on`` again costs extra: nested repeats multiply, and would stall the walk.
        """
        self._left -= items + (_REPEAT_COST if on is not None and id(on) in self._met else 0)
        self._met.add(id(on))
        if self._left < 0 or depth > MAX_DEPTH:
            raise TooLarge


def warn_too_large(site: Site, consequence: str) -> None:
    limit = f"is nested deeper than {MAX_DEPTH} levels or holds more than {MAX_ITEMS:,} objects"
    warn_guess(
        site,
        f"{limit}, which is the limit for looking inside it, so {consequence}",
        site.advice("is only read", '"stock"'),
    )


def map_leaves(
    value: Any,
    leaf: Callable[[Path, Any], Any],
    *,
    copy_mutable: bool = False,
    tuples_only: bool = False,
    skips: Callable[[Any], bool] = lambda container: False,
) -> Any:
    """Apply ``leaf`` to all but numbers and strings, through tuples, lists and dicts.

    Containers in which nothing changes are kept, unless they are mutable and ``copy_mutable`` is set.
    Those that it ``skips`` are kept as they are.

    Raises:
        TooLarge: beyond the limits.
    """
    if not is_container(value):
        return value if is_atomic(value) else leaf((), value)
    budget = Budget()
    leaves = 0
    # What not to enter again, by id, with its result: the containers around the present one, and those without leaves.
    # The latter may occur many times over.
    done: dict[int, Any] = {}

    def walk(value: Any, path: Path) -> Any:
        nonlocal leaves
        if not is_container(value) or (tuples_only and is_mutable(value)):
            leaves += 1
            return leaf(path, value)
        if id(value) in done or skips(value):
            return done.get(id(value), value)
        leaves_before = leaves
        done[id(value)] = value
        items = items_of(value)
        positions = list(compress(range(len(items)), compound_mask(items)))
        budget.spend(len(positions), len(path), on=value)
        changed = copy_mutable and is_mutable(value)
        keys = keys_of(value) if positions else ()
        for position in positions:
            item = walk(items[position], (*path, keys[position]))  # noqa: F821
            changed |= item is not items[position]
            items[position] = item
        result = done[id(value)] = rebuild(value, items) if changed else value
        if leaves > leaves_before:
            del done[id(value)]
        return result

    try:
        return walk(value, ())
    finally:
        del walk  # it refers to itself, and would keep the leaves alive until the next collection


def visit(value: Any, *, tuples_only: bool = False) -> dict[Path, Any]:
    """The leaves of a value, by path. Numbers and strings are left out."""
    found: dict[Path, Any] = {}
    map_leaves(value, found.setdefault, tuples_only=tuples_only)
    return found


def tensors_in(value: Any) -> dict[Path, Tensor]:
    """The tensors in a value, by path. Empty if it is beyond the limits."""
    found: dict[Path, Any] = {}
    try:
        map_leaves(value, found.setdefault, skips=is_bulk_without_tensors)
    except TooLarge:
        return {}
    return {path: item for path, item in found.items() if is_tensor(item)}


def zip_items(values: Sequence[Any]) -> dict[Any, tuple[Any, ...]] | None:
    """For containers of one type with the same keys: their items, by key. None for any other values."""
    if not (is_container(values[0]) and have_same_keys(values)):
        return None
    if is_dict(values[0]):
        return {key: tuple(container[key] for container in values) for key in values[0]}
    return dict(enumerate(zip(*values, strict=True)))


def have_same_keys(containers: Sequence[Any]) -> bool:
    first = containers[0]
    if any(type(other) is not type(first) or len(other) != len(first) for other in containers):
        return False
    return not is_dict(first) or all(other.keys() == first.keys() for other in containers)


def zip_leaves(values: Sequence[Any], *, tuples_only: bool = False) -> Iterator[Sequence[Any]]:
    """The items at each place of several values, as far down as their containers are alike and not one object.

    Raises:
        TooLarge: beyond the limits.
    """
    budget = Budget()
    pending = [(values, 0)]
    while pending:
        column, depth = pending.pop()
        is_leaf = (len(column) > 1 and identical(column[1:], column[:-1])) or (
            tuples_only and type(column[0]) is not tuple
        )
        if is_leaf or (items := zip_items(column)) is None:
            yield column
        else:
            budget.spend(1, depth, on=column[0])
            pending += [(inner, depth + 1) for inner in reversed(items.values())]
