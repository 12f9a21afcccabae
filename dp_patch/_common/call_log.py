"""What happened in the calls of one wrapped module. It holds only numbers and words."""

from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass
class CallLog:
    title: str
    calls: int = 0
    cache_hits: int = 0
    bytes_sent: int = 0
    bytes_skipped: int = 0
    exact_calls: int = 0
    work: dict[tuple[int, str], float] = field(default_factory=dict)  # multiply-adds, by rank and device
    gathers: dict[tuple[str, str], tuple[int, int]] = field(default_factory=dict)  # (module, operator) -> times, bytes
    unshared: dict[tuple[str, str], tuple[int, int]] = field(default_factory=dict)  # the same -> times, multiply-adds
    tallies: dict[Hashable, int] = field(default_factory=dict)  # the multiply-adds of calls that were watched once
    # (module path, attribute) -> (rule, reason)
    rows: dict[tuple[str, str], tuple[str, str]] = field(default_factory=dict)
    ways: dict[Hashable, tuple[str, str, str]] = field(default_factory=dict)  # by kind of call: its name, its way, why
    # by kind of exact call: how many devices pay, its name, how many are listed, and what would make more pay
    device_counts: dict[Hashable, tuple[int, str, int, str]] = field(default_factory=dict)

    def add_work_alone(self, device_0: object, amount: float) -> None:
        place = 0, str(device_0)
        self.work[place] = self.work.get(place, 0) + amount

    def has_shared_out(self) -> bool:
        return self.calls > self.exact_calls or any(amount for (rank, _), amount in self.work.items() if rank)
