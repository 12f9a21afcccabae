"""The report that ``explain`` returns."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dp_patch._journal import Journal


class Row(NamedTuple):
    """One attribute that was written or translated."""

    module: str  # its path within the wrapped module, which itself has ""
    attribute: str
    rule: str
    reason: str


@dataclass(frozen=True, repr=False)
class Report:
    """What dp_patch did for a model. Print it for a table, or read its fields.

    Attributes:
        calls: how often the model was replicated.
        cache_hits: how often the replicas were there already.
        bytes_sent: parameters and buffers that were copied to other devices.
        bytes_skipped: parameters that did not have to be.
    """

    title: str
    rows: tuple[Row, ...]
    calls: int
    cache_hits: int
    bytes_sent: int
    bytes_skipped: int

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __repr__(self) -> str:
        if not self.calls:
            return (
                f"{self.title}: nothing to report. It has not been replicated under dp_patch, "
                "which takes dp_patch.enable(), a DataParallel over two or more devices, and a call."
            )
        summary = (
            f"{self.title}: {self.calls} calls, {self.cache_hits} cache hits; "
            f"{_size(self.bytes_sent)} of weights sent, {_size(self.bytes_skipped)} skipped"
        )
        return "\n".join([summary, *(_table(self.rows) if self.rows else ["No attribute was written or translated."])])


def report_of(journals: Iterable[Journal], title: str | None = None, prefixes: Iterable[str] | None = None) -> Report:
    """One report for several sources, whose paths start with ``prefixes``."""
    journals = list(journals)
    rows = [
        Row(".".join(filter(None, (prefix, path))), name, rule, reason)
        for journal, prefix in zip(journals, prefixes or [""] * len(journals), strict=True)
        for (path, name), (rule, reason) in list(journal.rows.items())
    ]
    totals = (
        sum(getattr(journal, name) for journal in journals)
        for name in ("calls", "cache_hits", "bytes_sent", "bytes_skipped")
    )
    return Report(title or ", ".join(journal.title for journal in journals), tuple(rows), *totals)


def _table(rows: Iterable[Row]) -> list[str]:
    """Layers that differ only in their number share a line."""
    alike: dict[tuple[str, str, str], list[str]] = {}
    for row in rows:
        name = ".".join(filter(None, (row.module, row.attribute)))
        pattern = ".".join("*" if part.isdigit() else part for part in name.split("."))
        alike.setdefault((pattern, row.rule, row.reason), []).append(name)
    lines = [("attribute", "rule", "why")]
    for (pattern, rule, reason), names in alike.items():
        lines += (
            [(f"{pattern} ({len(names)})", rule, reason)]
            if len(names) > 3
            else [(name, rule, reason) for name in names]
        )
    name_width, rule_width = (max(len(line[column]) for line in lines) for column in (0, 1))
    return [f"{name:{name_width}}  {rule:{rule_width}}  {reason}" for name, rule, reason in lines]


def _size(count: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.1f} GB"
