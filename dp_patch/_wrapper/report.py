"""The report that ``explain`` returns."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dp_patch._common.call_log import CallLog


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


@dataclass(frozen=True, repr=False)
class Report:
    """What dp_patch did for a model. Print it for a table, or read its fields.

    Attributes:
        calls: how often the model was called on several devices.
        cache_hits: how often the replicas were there already.
        bytes_sent: parameters and buffers that were copied to other devices.
        bytes_skipped: parameters that did not have to be.
        shares: each device's share of the multiply-adds of exact calls, in the order of ``device_ids``.
        gathers: where exact calls gathered the batch, the most bytes first.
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

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __repr__(self) -> str:
        if not self.calls:
            return (
                f"{self.title}: nothing to report. It has not been replicated under dp_patch, "
                "which takes dp_patch.enable(), a DataParallel over two or more devices, and a call."
            )
        has_replicas = self.calls > self._exact_calls
        ways = [f"{self._exact_calls} exact"] * bool(self._exact_calls) + [
            f"{self.cache_hits} cache hits"
        ] * has_replicas
        lines = [
            f"{self.title}: {self.calls} calls, {', '.join(ways)}; "
            f"{_size(self.bytes_sent)} of weights sent, {_size(self.bytes_skipped)} skipped"
        ]
        if has_replicas:
            rows = [(_joined(row.module, row.attribute), row.rule, row.reason) for row in self.rows]
            lines += _table(("attribute", "rule", "why"), rows) or ["No attribute was written or translated."]
        if self._exact_calls:
            shares = (f"{device} {share:.0%}" for device, share in zip(self._devices, self.shares, strict=True))
            lines.append(f"work: {', '.join(shares)}")
            rows = [(own.module or "(top)", own.operator, f"{_size(own.bytes)} ({own.times}x)") for own in self.gathers]
            lines += _table(("gathered in", "for", "total"), rows) or ["Nothing was gathered."]
        return "\n".join(lines)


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
    )


def _joined(prefix: str, path: str) -> str:
    return ".".join(filter(None, (prefix, path)))


def _table(heading: tuple[str, str, str], rows: Iterable[tuple[str, str, str]]) -> list[str]:
    """Layers that differ only in their number share a line. Without rows there are no lines."""
    alike: dict[tuple[str, str, str], list[str]] = {}
    for name, second, third in rows:
        pattern = ".".join("*" if part.isdigit() else part for part in name.split("."))
        alike.setdefault((pattern, second, third), []).append(name)
    lines = [heading]
    for (pattern, second, third), names in alike.items():
        lines += [(name, second, third) for name in ([f"{pattern} ({len(names)})"] if len(names) > 3 else names)]
    first_width, second_width = (max(len(line[column]) for line in lines) for column in (0, 1))
    return [f"{name:{first_width}}  {second:{second_width}}  {third}" for name, second, third in lines] if alike else []


def _size(count: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.1f} GB"
