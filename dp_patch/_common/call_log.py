"""What happened in the calls of one wrapped module. It holds only numbers and words."""

from collections import defaultdict

from dp_patch._common.cache import Cache

Place = tuple[str, str]  # the path of a module, and an operator or an attribute

MOST_KINDS = 64  # of call, for one model


class CallLog:
    """The figures behind ``explain``.

    Attributes:
        work: multiply-adds, by rank and device.
        gathers: by module and operator: the times, and the bytes.
        unshared: by the same: the times, and the multiply-adds.
        tallies: the multiply-adds of calls that were watched once.
        rows: by module and attribute: the rule, and the reason.
        ways: by kind of call: its name, its way, and why.
        device_counts: by kind of exact call: how many devices pay, its name, how many are listed, and what would make
            more pay.
    """

    calls = 0
    exact_calls = 0
    cache_hits = 0
    bytes_sent = 0
    bytes_skipped = 0
    any_has_shared_out = False  # of all models: a call in this process has given work to a second device

    def __init__(self, title: str) -> None:
        self.title = title
        self.work = defaultdict[tuple[int, str], float](float)
        self.gathers: dict[Place, tuple[int, int]] = {}
        self.unshared: dict[Place, tuple[int, int]] = {}
        self.tallies = Cache(1024)
        self.rows: dict[Place, tuple[str, str]] = {}
        self.ways = Cache(MOST_KINDS)
        self.device_counts = Cache(MOST_KINDS)
