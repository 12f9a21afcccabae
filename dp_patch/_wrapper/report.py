"""The report that ``explain`` returns."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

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


# With these, a printed report has at most 24 lines of 120 columns.
_MOST_ROWS = 8
_MOST_PLACES = 4
_WIDEST_NAME = 56
_WIDEST_LINE = 120

_NO_ROWS = "No attribute was written or translated."
_NO_CALLS = (
    "nothing to report. It has not been replicated under dp_patch, which takes dp_patch.enable(), a DataParallel over "
    "two or more devices, and a call. Without a wrapper, it takes the option `devices`."
)

_amount = operator.itemgetter(3)  # of a `Gather` or an `Unshared`


@dataclass(frozen=True, repr=False)
class Report:
    """What dp_patch did for a model. Print it for a summary, or read its fields for everything.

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
    _exact_calls: int
    _text: str

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __repr__(self) -> str:
        return self._text


def report_of(title: str, logs: Iterable[tuple[str, CallLog]], more_rows: Iterable[Row] = ()) -> Report:
    """One report for several sources, each given by its path and its log.

    Args:
        more_rows: are added where no row names their attribute.
    """
    rows: list[Row] = []
    gathers: list[Gather] = []
    unshared: list[Unshared] = []
    ways: list[_Line] = []
    work: Counter[tuple[int, str]] = Counter()  # by rank and device
    total = CallLog(title)
    for prefix, log in logs:  # another thread may add to a log, so each table is copied first
        rows += [Row(_joined(prefix, path), name, *rest) for (path, name), rest in log.rows.copy().items()]
        gathers += [Gather(_joined(prefix, path), name, *rest) for (path, name), rest in log.gathers.copy().items()]
        unshared += [Unshared(_joined(prefix, path), name, *rest) for (path, name), rest in log.unshared.copy().items()]
        ways += [(_joined(prefix, kind), way, why) for kind, way, why in _ways_of(log)]
        work.update(log.work.copy())
        for name in ("calls", "cache_hits", "bytes_sent", "bytes_skipped", "exact_calls"):
            vars(total)[name] += getattr(log, name)
    written = {row.attribute for row in rows}
    rows += [row for row in more_rows if row.attribute not in written]
    gathers.sort(key=_amount, reverse=True)
    unshared.sort(key=_amount, reverse=True)
    shares = {place: work[place] / (work.total() or 1) for place in sorted(work)}

    has_replicas = total.calls > total.exact_calls
    exact = f", {total.exact_calls} exact" if total.exact_calls else ""
    hits = f", {total.cache_hits} cache hits" if has_replicas else ""
    traffic = f"{_size(total.bytes_sent)} of weights sent, {_size(total.bytes_skipped)} skipped"
    lines = [f"{title}: {total.calls} calls{exact}{hits}; {traffic}"]
    lines += _table(("kind of call", "runs", "why"), ways, _MOST_PLACES, None)
    if has_replicas:
        most = (_MOST_ROWS if total.exact_calls else 21) - 6 * bool(ways)
        lines += _table(("attribute", "rule", "why"), _alike_joined(rows), most, "rows") or [_NO_ROWS]
    if total.exact_calls:
        divided = ", ".join(f"{device} {share:.0%}" for (_, device), share in shares.items())
        lines.append(f"work: {divided if work.total() else 'no product or convolution was seen'}")
        alone = _largest(unshared, lambda amount: f"{amount / work.total():.1%}")
        lines += _table(("device 0 alone in", "for", "of the work"), alone, _MOST_PLACES, "unshared")
        gathered = _table(("gathered in", "for", "total"), _largest(gathers, _size), _MOST_PLACES, "gathers")
        lines += gathered or ["Nothing was gathered."]
    return Report(
        title,
        tuple(rows),
        total.calls,
        total.cache_hits,
        total.bytes_sent,
        total.bytes_skipped,
        tuple(shares.values()),
        tuple(gathers),
        tuple(unshared),
        total.exact_calls,
        "\n".join(lines) if total.calls else f"{title}: {_NO_CALLS}",
    )


def _alike_joined(rows: Iterable[Row]) -> list[_Line]:
    """A line for each row, or one for more than three that differ only in a layer's number."""
    alike: dict[_Line, list[str]] = {}
    for row in rows:
        name = _joined(row.module, row.attribute)
        alike.setdefault((_pattern_of(name), row.rule, row.reason), []).append(name)
    return [
        (name, rule, reason)
        for (pattern, rule, reason), names in alike.items()
        for name in ([f"{pattern} ({len(names)})"] if len(names) > 3 else names)
    ]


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


def _largest(places: Iterable[Gather | Unshared], describe: Callable[[int], str]) -> list[_Line]:
    """A line for each place, or for layers that are alike, the largest first."""
    alike: dict[tuple[str, str], list[Gather | Unshared]] = {}
    for place in places:
        alike.setdefault((_pattern_of(place.module), place.operator), []).append(place)
    lines = []
    for (pattern, called), group in alike.items():
        name = f"{pattern} ({len(group)})" if len(group) > 1 else group[0].module or "(top)"
        amount = sum(map(_amount, group))
        lines.append((amount, (name, called, f"{describe(amount)} ({sum(place.times for place in group)}x)")))
    return [line for _, line in sorted(lines, key=lambda pair: -pair[0])]


def _table(heading: _Line, rows: Sequence[_Line], most: int, field: str | None) -> list[str]:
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
