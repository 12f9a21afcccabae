"""What happened in the calls of one wrapped module. It holds only numbers and words."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dp_patch._replicas.state.batch import Batch


@dataclass
class CallLog:
    title: str
    calls: int = 0
    cache_hits: int = 0
    bytes_sent: int = 0
    bytes_skipped: int = 0
    last_batch: "Batch | None" = None
    exact_calls: int = 0
    work: dict[tuple[int, str], float] = field(default_factory=dict)  # multiply-adds, by rank and device
    gathers: dict[tuple[str, str], tuple[int, int]] = field(default_factory=dict)  # (module, operator) -> times, bytes
    # (module path, attribute) -> (rule, reason)
    rows: dict[tuple[str, str], tuple[str, str]] = field(default_factory=dict)
