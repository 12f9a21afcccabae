"""Finding what changed in thousands of dicts without a Python step for each value.

Values are compared by identity: ``==`` would run their code.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, count, islice, repeat
from operator import is_not, methodcaller
from typing import Any

from dp_patch._common.values import MISSING, identical

Table = dict[Any, Any]
Key = tuple[int, str]  # a module's position in the layout, and a name


def flat_items(table: Table) -> list[Any]:
    """Each key, followed by its value. A subclass's own methods are passed by: they may make new objects each time."""
    return list(chain.from_iterable(dict.items(table)))


def all_values(tables: Iterable[Table]) -> list[Any]:
    # Not `dict.values`, which ignores the order of an OrderedDict.
    return list(chain.from_iterable(map(methodcaller("values"), tables)))


def filled_copies(tables: list[Any]) -> dict[int, Any]:
    """Copies of those that are not empty, by their places."""
    return {place: tables[place].copy() for place in compress(count(), tables)}


def changed_values(dicts: Sequence[Table], copies: Sequence[Table]) -> set[int]:
    """The positions of the dicts whose sequence of values is not their copy's."""
    return {
        position
        for position, (now, before) in enumerate(zip(dicts, copies, strict=True))
        if len(now) != len(before) or any(map(is_not, dict.values(now), dict.values(before)))
    }


def differing_names(now: Mapping[Any, Any], before: Mapping[Any, Any]) -> list[Any]:
    """The keys that were added, removed or given another object."""
    if list(now) == list(before):  # as after most writes, and then no key has to be looked up
        return list(compress(now, map(is_not, now.values(), before.values())))
    assigned = compress(now, map(is_not, now.values(), map(before.get, now, repeat(MISSING))))
    return [*assigned, *(before.keys() - now.keys())]


class TableWatch:
    """The contents of many small tables, most of them empty, at one moment."""

    def start(self, tables: Sequence[Table]) -> list[Table]:
        """That moment is now. Returns those that are filled, of which it keeps only the ids."""
        filled = list(filter(None, tables))
        self._tables = tables
        self._outline, self._values = _contents_of(filled)
        return filled

    def changes(self) -> list[tuple[int, Table]]:
        """The place and the earlier contents of each table that has changed since."""
        outline, values = _contents_of(list(filter(None, self._tables)))
        if outline == self._outline and identical(values, self._values):
            return []
        earlier: dict[int, Table] = {table_id: {} for table_id in outline[0]}
        ids, lengths, keys = self._outline
        items = zip(keys, self._values, strict=True)
        for table_id, length in zip(ids, lengths, strict=True):
            earlier[table_id] = dict(islice(items, length))
        return [
            (place, before)
            for place, table in enumerate(self._tables)
            if (before := earlier.get(id(table))) is not None and not identical(flat_items(table), flat_items(before))
        ]


def _contents_of(filled: list[Table]) -> tuple[tuple[list[int], list[int], list[Any]], list[Any]]:
    """Their ids, lengths and keys, which can be compared by ``==``, and their values, which cannot."""
    keys = list(chain.from_iterable(map(dict.keys, filled)))
    values = list(chain.from_iterable(map(dict.values, filled)))
    return (list(map(id, filled)), list(map(len, filled)), keys), values


class TableLayout:
    """Where the children, the parameters or the buffers of a model are registered. It holds none of them.

    A member that is registered twice has two entries, and one place in the list of distinct members.

    Attributes:
        places: for each entry, its member's place, or -1 for ``None``.
        place_of: those places by ``id``.
        first_keys: for each place, the first of its entries.
    """

    def __init__(self, tables: Sequence[Table]) -> None:
        self._outline = _outline_of(tables)
        self.places: dict[Key, int] = {}
        self.place_of: dict[int, int] = {}
        self.first_keys: list[Key] = []
        for position, table in enumerate(tables):
            for name, member in table.items():
                key = position, name
                if member is not None and id(member) not in self.place_of:
                    self.place_of[id(member)] = len(self.first_keys)
                    self.first_keys.append(key)
                self.places[key] = self.place_of.get(id(member), -1)

    def fits(self, tables: Sequence[Table]) -> bool:
        """Whether the same objects are still registered under the same names."""
        return _outline_of(tables) == self._outline

    def members(self, tables: Sequence[Table]) -> list[Any]:
        return [tables[position][name] for position, name in self.first_keys]

    def entries(self, members: Sequence[Any]) -> Iterator[tuple[Key, Any]]:
        """Each entry, with its stand-in among those for the distinct members."""
        return zip(self.places, map([*members, None].__getitem__, self.places.values()), strict=True)

    def register(self, members: Sequence[Any], tables: Sequence[Table]) -> None:
        """Enter such stand-ins in another model's tables."""
        for (position, name), member in self.entries(members):
            tables[position][name] = member


def _outline_of(tables: Sequence[Table]) -> tuple[list[int], list[str], list[int]]:
    filled = list(filter(None, tables))
    return list(map(len, tables)), list(chain.from_iterable(filled)), list(map(id, all_values(filled)))
