"""Finding what changed in thousands of dicts without a Python step for each.

Values are compared by identity: ``==`` would run their code.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, count, islice, repeat
from operator import is_, is_not, ne, not_
from typing import Any

from dp_patch._state.values import MISSING, identical

Table = dict[Any, Any]


def changed_values(dicts: Sequence[Table], copies: Sequence[Table]) -> set[int]:
    """The positions of the dicts whose sequence of values is not their copy's."""
    same = map(all, map(map, repeat(is_), map(dict.values, dicts), map(dict.values, copies)))  # type: ignore[arg-type]
    resized = map(ne, map(len, dicts), map(len, copies))
    return {*compress(count(), map(not_, same)), *compress(count(), resized)}


def changed_keys(dicts: Sequence[Table], keys: Sequence[tuple[Any, ...]]) -> Iterable[int]:
    return compress(count(), map(ne, map(tuple, dicts), keys))


def differing_names(now: Mapping[Any, Any], before: Mapping[Any, Any]) -> list[Any]:
    """The keys that were added, removed or given another object."""
    names = list(compress(now, map(is_not, now.values(), map(before.get, now, repeat(MISSING)))))
    return names + list(before.keys() - now.keys())


class TableWatch:
    """The contents of many small tables, most of them empty, at one moment."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self._filled, self._lengths, self._keys, self._values = self._read()

    def changes(self) -> Iterator[tuple[int, Table]]:
        """The position and the earlier contents of each table that has changed since."""
        filled, lengths, keys, values = self._read()
        if (
            filled == self._filled
            and lengths == self._lengths
            and keys == self._keys
            and identical(values, self._values)
        ):
            return
        items = zip(self._keys, self._values, strict=True)
        earlier = {
            position: dict(islice(items, length)) for position, length in zip(self._filled, self._lengths, strict=True)
        }
        for position in sorted({*filled, *earlier}):
            now, before = self._tables[position], earlier.get(position, {})
            if list(now) != list(before) or not identical(list(now.values()), list(before.values())):
                yield position, before

    def _read(self) -> tuple[list[int], list[int], list[Any], list[Any]]:
        positions = list(compress(range(len(self._tables)), self._tables))
        filled = list(map(self._tables.__getitem__, positions))
        return positions, list(map(len, filled)), list(chain.from_iterable(filled)), all_values(filled)


def all_values(tables: Iterable[Table]) -> list[Any]:
    # Not `dict.values`, which ignores the order of an OrderedDict.
    return [value for table in tables for value in table.values()]
