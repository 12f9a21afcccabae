"""The report that ``explain`` returns."""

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
_MOST_ROWS, _MOST_PLACES, _WIDEST_NAME, _WIDEST_LINE = 8, 4, 56, 120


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
    shares: tuple[float, ...] = ()
    gathers: tuple[Gather, ...] = ()
    _devices: tuple[str, ...] = ()
    _exact_calls: int = 0
    unshared: tuple[Unshared, ...] = ()
    _work: float = 0
    _ways: tuple[_Line, ...] = ()

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __repr__(self) -> str:
        if not self.calls:
            return (
                f"{self.title}: nothing to report. It has not been replicated under dp_patch, "
                "which takes dp_patch.enable(), a DataParallel over two or more devices, and a call. "
                "Without a wrapper, it takes the option `devices`."
            )
        has_replicas = self.calls > self._exact_calls
        ways = [f"{self._exact_calls} exact"] * bool(self._exact_calls) + [
            f"{self.cache_hits} cache hits"
        ] * has_replicas
        lines = [
            f"{self.title}: {self.calls} calls, {', '.join(ways)}; "
            f"{_size(self.bytes_sent)} of weights sent, {_size(self.bytes_skipped)} skipped"
        ]
        lines += _table(("kind of call", "runs", "why"), self._ways, _MOST_PLACES, None)
        if has_replicas:
            lines += self._attribute_lines() or ["No attribute was written or translated."]
        if self._exact_calls:
            shares = (f"{device} {share:.0%}" for device, share in zip(self._devices, self.shares, strict=True))
            lines.append(f"work: {', '.join(shares) if self._work else 'no product or convolution was seen'}")
            unshared = _largest(self.unshared, lambda amount: f"{amount / self._work:.1%}")
            lines += _table(("device 0 alone in", "for", "of the work"), unshared, _MOST_PLACES, "unshared")
            gathers = _table(("gathered in", "for", "total"), _largest(self.gathers, _size), _MOST_PLACES, "gathers")
            lines += gathers or ["Nothing was gathered."]
        return "\n".join(lines)

    def _attribute_lines(self) -> list[str]:
        alike: dict[_Line, list[str]] = {}
        for row in self.rows:
            name = _joined(row.module, row.attribute)
            alike.setdefault((_pattern_of(name), row.rule, row.reason), []).append(name)
        lines = [
            (name, rule, reason)
            for (pattern, rule, reason), names in alike.items()
            for name in ([f"{pattern} ({len(names)})"] if len(names) > 3 else names)
        ]
        most = (_MOST_ROWS if self._exact_calls else 21) - 6 * bool(self._ways)
        return _table(("attribute", "rule", "why"), lines, most, "rows")


def report_of(logs: Iterable[CallLog], title: str | None = None, prefixes: Iterable[str] | None = None) -> Report:
    """One report for several sources, whose paths start with ``prefixes``."""
    logs = list(logs)
    named = list(zip(logs, prefixes or [""] * len(logs), strict=True))
    rows = [
        Row(_joined(prefix, path), name, rule, reason)
        for log, prefix in named
        for (path, name), (rule, reason) in list(log.rows.items())
    ]
    gathers = [
        Gather(_joined(prefix, path), operator, *amounts)
        for log, prefix in named
        for (path, operator), amounts in list(log.gathers.items())
    ]
    unshared = [
        Unshared(_joined(prefix, path), operator, *amounts)
        for log, prefix in named
        for (path, operator), amounts in list(log.unshared.items())
    ]
    work: Counter[tuple[int, str]] = Counter()
    for log in logs:
        work.update(dict(log.work))
    places = sorted(work)
    calls, cache_hits, bytes_sent, bytes_skipped, exact_calls = (
        sum(getattr(log, name) for log in logs)
        for name in ("calls", "cache_hits", "bytes_sent", "bytes_skipped", "exact_calls")
    )
    return Report(
        title or ", ".join(log.title for log in logs),
        tuple(rows),
        calls,
        cache_hits,
        bytes_sent,
        bytes_skipped,
        tuple(work[place] / (work.total() or 1) for place in places),
        tuple(sorted(gathers, key=lambda gather: -gather.bytes)),
        tuple(device for _, device in places),
        exact_calls,
        tuple(sorted(unshared, key=lambda place: -place.multiply_adds)),
        work.total(),
        tuple((_joined(prefix, kind), way, why) for log, prefix in named for kind, way, why in _ways_of(log)),
    )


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
    for (pattern, operator), group in alike.items():
        name = f"{pattern} ({len(group)})" if len(group) > 1 else group[0].module or "(top)"
        amount = sum(place[3] for place in group)
        lines.append((amount, (name, operator, f"{describe(amount)} ({sum(place.times for place in group)}x)")))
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
