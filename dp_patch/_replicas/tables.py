"""Finding what changed in thousands of dicts without a Python step for each value.

Values are compared by identity: ``==`` would run their code.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, compress, count, islice, repeat
from operator import is_not, methodcaller, ne
from typing import Any

from dp_patch._common.values import MISSING, identical

Table = dict[Any, Any]


def changed_values(dicts: Sequence[Table], copies: Sequence[Table]) -> set[int]:
    """The positions of the dicts whose sequence of values is not their copy's."""
    return {
        position
        for position, (now, before) in enumerate(zip(dicts, copies, strict=True))
        if len(now) != len(before) or any(map(is_not, dict.values(now), dict.values(before)))
    }


def changed_keys(dicts: Sequence[Table], keys: Sequence[tuple[Any, ...]]) -> Iterable[int]:
    return compress(count(), map(ne, map(tuple, dicts), keys))


def differing_names(now: Mapping[Any, Any], before: Mapping[Any, Any]) -> list[Any]:
    """The keys that were added, removed or given another object."""
    if list(now) == list(before):  # as after most writes, and then no key has to be looked up
        return list(compress(now, map(is_not, now.values(), before.values())))
    names = list(compress(now, map(is_not, now.values(), map(before.get, now, repeat(MISSING)))))
    return names if before.keys() <= now.keys() else names + list(before.keys() - now.keys())


class TableWatch:
    """The contents of many small tables, most of them empty, at one moment."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self.filled, self._lengths, self._keys, self._values = self._read()

    def changes(self) -> list[tuple[int, Table]]:
        """The position and the earlier contents of each table that has changed since."""
        filled, lengths, keys, values = self._read()
        same_keys = lengths == self._lengths and keys == self._keys
        if same_keys and identical(values, self._values) and identical(filled, self.filled):
            return []
        items = zip(self._keys, self._values, strict=True)
        earlier = {id(table): dict(islice(items, n)) for table, n in zip(self.filled, self._lengths, strict=True)}
        candidates = list({id(table): table for table in (*self.filled, *filled)}.values())
        befores = [earlier.get(id(table), {}) for table in candidates]
        places = changed_values(candidates, befores).union(changed_keys(candidates, list(map(tuple, befores))))
        changed = {id(candidates[place]): befores[place] for place in places}
        positions = compress(count(), map(changed.__contains__, map(id, self._tables)))
        return [(position, changed[id(self._tables[position])]) for position in positions]

    def _read(self) -> tuple[list[Table], list[int], list[Any], list[Any]]:
        filled = list(filter(None, self._tables))
        keys, values = chain.from_iterable(map(dict.keys, filled)), chain.from_iterable(map(dict.values, filled))
        return filled, list(map(len, filled)), list(keys), list(values)


def all_values(tables: Iterable[Table]) -> list[Any]:
    # Not `dict.values`, which ignores the order of an OrderedDict.
    return list(chain.from_iterable(map(methodcaller("values"), tables)))
