"""The report that ``explain`` returns."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from dp_patch._common.call_log import CallLog

_Line = tuple[str, str, str]


class Row(NamedTuple):
    """One attribute that was written or translated."""

    module: str  # its path within the wrapped module, which itself has ""
    attribute: str
    rule: str
    reason: str


class Gather(NamedTuple):
    """One place at which exact calls brought the batch together on device 0."""

    module: str
    operator: str
    times: int
    bytes: int


class Unshared(NamedTuple):
    """One place at which exact calls left work to device 0 alone."""

    module: str
    operator: str
    times: int
    multiply_adds: int


_Entry = TypeVar("_Entry", Row, Gather, Unshared)

# With these, a printed report has at most 24 lines of 120 columns.
_MOST_PLACES = 4
_WIDEST_NAME = 56
_WIDEST_LINE = 120

_NO_ROWS = "No attribute was written or translated."
_NO_CALLS = (
    "nothing to report. It has not been replicated under dp_patch, which takes dp_patch.enable(), a DataParallel over "
    "two or more devices, and a call. Without a wrapper, it takes the option `devices`."
)

_amount = operator.itemgetter(3)  # of a `Gather` or an `Unshared`


@dataclass(init=False, repr=False, unsafe_hash=True)
class Report:
    """What dp_patch did for a model. Print it for a summary, or read its fields for everything.

    Args:
        logs: that of each source in the model, with its path.
        more_rows: are added where no row names their attribute.

    Attributes:
        calls: how often the model was called on several devices.
        cache_hits: how often the replicas were there already.
        bytes_sent: parameters and buffers that were copied to other devices.
        bytes_skipped: parameters that did not have to be.
        shares: each device's share of the multiply-adds of exact calls, in the order of ``device_ids``, device 0 first.
        gathers: where exact calls gathered the batch, the most bytes first.
        unshared: where they left work to device 0, the most first.
    """

    title: str
    rows: tuple[Row, ...]
    calls: int
    cache_hits: int
    bytes_sent: int
    bytes_skipped: int
    shares: tuple[float, ...]
    gathers: tuple[Gather, ...]
    unshared: tuple[Unshared, ...]

    def __init__(self, title: str, logs: list[tuple[str, CallLog]], more_rows: Iterable[Row] = ()) -> None:
        def total(name: str) -> int:
            return sum(getattr(log, name) for _, log in logs)

        def entries(kind: type[_Entry], table: str) -> list[_Entry]:
            # Another thread may add to a log, so each table is copied first.
            return [
                kind(_joined(prefix, path), name, *rest)
                for prefix, log in logs
                for (path, name), rest in getattr(log, table).copy().items()
            ]

        self.title = title
        self.calls = total("calls")
        self.cache_hits = total("cache_hits")
        self.bytes_sent = total("bytes_sent")
        self.bytes_skipped = total("bytes_skipped")
        self._exact_calls = total("exact_calls")
        rows = entries(Row, "rows")
        written = {row.attribute for row in rows}
        self.rows = (*rows, *(row for row in more_rows if row.attribute not in written))
        self.gathers = tuple(sorted(entries(Gather, "gathers"), key=_amount, reverse=True))
        self.unshared = tuple(sorted(entries(Unshared, "unshared"), key=_amount, reverse=True))
        self._ways = [(_joined(prefix, kind), way, why) for prefix, log in logs for kind, way, why in _ways_of(log)]
        work: Counter[tuple[int, str]] = Counter()  # by rank and device
        for _, log in logs:
            work.update(log.work.copy())
        self._work = work.total()
        self._devices = [device for _, device in sorted(work)]
        self.shares = tuple(work[place] / (self._work or 1) for place in sorted(work))

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __repr__(self) -> str:
        if not self.calls:
            return f"{self.title}: {_NO_CALLS}"
        has_replicas = self.calls > self._exact_calls
        exact = f", {self._exact_calls} exact" if self._exact_calls else ""
        hits = f", {self.cache_hits} cache hits" if has_replicas else ""
        traffic = f"{_size(self.bytes_sent)} of weights sent, {_size(self.bytes_skipped)} skipped"
        lines = [f"{self.title}: {self.calls} calls{exact}{hits}; {traffic}"]
        lines += _table(("kind of call", "runs", "why"), self._ways)
        if has_replicas:
            room = (8 if exact else 21) - 6 * bool(self._ways)  # the lines that the other tables leave
            written = [(_joined(row.module, row.attribute), row.rule, row.reason) for row in self.rows]
            lines += _table(("attribute", "rule", "why"), _alike_joined(written), "rows", room) or [_NO_ROWS]
        if exact:
            divided = ", ".join(map("{} {:.0%}".format, self._devices, self.shares))
            lines.append(f"work: {divided if self._work else 'no product or convolution was seen'}")
            alone = _largest(self.unshared, lambda amount: f"{amount / self._work:.1%}")
            lines += _table(("device 0 alone in", "for", "of the work"), alone, "unshared")
            gathered = _largest(self.gathers, _size)
            lines += _table(("gathered in", "for", "total"), gathered, "gathers") or ["Nothing was gathered."]
        return "\n".join(lines)


def _ways_of(log: CallLog) -> list[_Line]:
    on_fewer = [
        (name, f"on {count} of {listed} devices", remedy)
        for count, name, listed, remedy in list(log.device_counts.values())
        if count < listed
    ]
    return [*on_fewer, *log.ways.values()]


def _joined(prefix: str, path: str) -> str:
    return ".".join(filter(None, (prefix, path)))


def _pattern_of(path: str) -> str:
    """The same for layers that differ only in their number."""
    return ".".join("*" if part.isdigit() else part for part in path.split("."))


def _alike_joined(lines: list[_Line]) -> list[_Line]:
    """One line in place of more than three that differ only in a layer's number."""
    alike: dict[_Line, list[str]] = {}
    for name, rule, reason in lines:
        alike.setdefault((_pattern_of(name), rule, reason), []).append(name)
    return [
        (name, rule, reason)
        for (pattern, rule, reason), names in alike.items()
        for name in ([f"{pattern} ({len(names)})"] if len(names) > 3 else names)
    ]


def _largest(places: Iterable[Gather | Unshared], describe: Callable[[int], str]) -> list[_Line]:
    """A line for each place, or for layers that are alike, the largest first."""
    alike: dict[tuple[str, str], list[Gather | Unshared]] = {}
    for place in places:
        alike.setdefault((_pattern_of(place.module), place.operator), []).append(place)
    amounts = Counter({key: sum(map(_amount, group)) for key, group in alike.items()})
    lines = []
    for (pattern, called), amount in amounts.most_common():
        group = alike[pattern, called]
        name = f"{pattern} ({len(group)})" if len(group) > 1 else group[0].module or "(top)"
        lines.append((name, called, f"{describe(amount)} ({sum(place.times for place in group)}x)"))
    return lines


def _table(heading: _Line, rows: list[_Line], field: str = "", most: int = _MOST_PLACES) -> list[str]:
    """The lines of a table, or none without rows. What does not fit is left to the report's ``field``."""
    if not rows:
        return []
    shown = [
        (name if len(name) <= _WIDEST_NAME else f"...{name[3 - _WIDEST_NAME :]}", second, third)
        for name, second, third in (heading, *rows[:most])
    ]
    first_width, second_width = (max(len(line[column]) for line in shown) for column in (0, 1))
    lines = [f"{name:{first_width}}  {second:{second_width}}  {third}" for name, second, third in shown]
    lines = [line if len(line) <= _WIDEST_LINE else f"{line[: _WIDEST_LINE - 3]}..." for line in lines]
    if len(rows) > most:
        lines.append(f"... and {len(rows) - most} more" + (f", in .{field}" if field else ""))
    return lines


def _size(count: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.1f} GB"
