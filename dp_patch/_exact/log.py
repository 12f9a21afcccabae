"""What one exact call did, for ``explain`` and for the warning about a call that gains little from its devices."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

from dp_patch import _torch
from dp_patch._common.arguments import tensors_among
from dp_patch._common.call_log import CallLog
from dp_patch._common.lock import LOCK
from dp_patch._exact.estimate import Counts
from dp_patch._sharded.partition import Devices, Partition
from dp_patch._sharded.splitting import Splitter
from dp_patch._sharded.work import Tally

# Gathering is heavy once it moves this many times the bytes of stock's call. Below a floor, launching costs more.
_HEAVY = 2
_FLOOR_BYTES = 1 << 14
# A call is lopsided once device 0 does this much of all the work on top of its share, and that is above a floor.
_EXCESS = 1 / 6
_FLOOR_WORK = 1 << 21
_MOST_TALLIES = 1024

Place = tuple[str, str]  # the path of a module, and an operator


class _Places:
    """Amounts, and how often each was added to."""

    def __init__(self) -> None:
        self.amounts: Counter[Place] = Counter()
        self._times: Counter[Place] = Counter()

    def add(self, place: Place, amount: int) -> None:
        self.amounts[place] += amount
        self._times[place] += 1

    def add_to(self, totals: dict[Place, tuple[int, int]]) -> None:
        for place, amount in self.amounts.items():
            earlier_times, earlier_amount = totals.get(place, (0, 0))
            totals[place] = earlier_times + self._times[place], earlier_amount + amount


class WorkLog:
    """Counts one call's work and gathers, until :meth:`write` adds them to the model's log.

    Attributes:
        work: the multiply-adds that were shared out, by their partition.
    """

    def __init__(self, source: nn.Module, call_log: CallLog, devices: Devices) -> None:
        self._source, self._title = weakref.ref(source), type(source).__name__
        self._call_log, self._devices = call_log, devices
        self._paths: dict[int, str] | None = None
        self.work: Counter[Partition] = Counter()
        self.counts = Counts()
        self._gathered, self._unshared = _Places(), _Places()
        self._on_rows: Counter[Place] = Counter()  # of the unshared work, what does not come from weights alone
        self._watched: set[Hashable] = set()

    def add_gather(self, operator: object, nbytes: int) -> None:
        self._gathered.add(self._place_of(operator), nbytes)

    def add_unshared(self, amount: int, operator: object, is_from_weights: bool) -> None:
        self._unshared.add(place := self._place_of(operator), amount)
        if not is_from_weights:
            self._on_rows[place] += amount

    def tally(self, code: object, arguments: Any, run: Callable[[], Any]) -> tuple[Any, int]:
        """The result of ``run()``, and its multiply-adds.

        Watching is slow, so only the first call that runs this code on these shapes does it. That call does it every
        time, or a checkpoint's second run might save other tensors than its first.
        """
        if not _torch.can_watch(code):
            return run(), 0
        shapes = (tensor.shape for tensor in tensors_among(arguments) if not tensor.is_nested)
        key, tallies = (id(code), *shapes), self._call_log.tallies
        if (known := tallies.get(key)) is not None and key not in self._watched:
            return run(), known
        with Tally() as tally:
            result = run()
        if len(tallies) >= _MOST_TALLIES:
            tallies.clear()
        self._watched.add(key)
        tallies[key] = tally.amount
        return result, tally.amount

    def lopsidedness(self, splitter: Splitter, weight_bytes: Callable[[], int], given: Any) -> tuple[str, str] | None:
        """The problem and its remedy, if the call has gathered so much or left so much to device 0 that it is slow.

        Args:
            given: its arguments and its output.
        """
        if problem := self._too_much_alone(splitter) or self._too_much_gathered(weight_bytes, given):
            return problem, (
                "dp_patch.explain(model) lists every place. If that code treats rows independently, declare its "
                "function or module with dp_patch.rowwise()."
            )
        return None

    def _too_much_alone(self, splitter: Splitter) -> str | None:
        alone = self._on_rows.total()
        if alone <= _FLOOR_WORK:
            return None
        rows = max(splitter.lengths, default=1) if splitter.has_lengths else len(self._devices)
        total, others = self.work.total() + self._unshared.amounts.total(), 1 - 1 / min(rows, len(self._devices))
        if alone * others <= _EXCESS * total:
            return None
        place, most = self._on_rows.most_common(1)[0]
        return (
            f"left {alone / total:.0%} of an exact call's work to one device, while the others waited. The most, "
            f"{most / total:.0%}, was {self._words_for(place)}"
        )

    def _too_much_gathered(self, weight_bytes: Callable[[], int], given: Any) -> str | None:
        total = self._gathered.amounts.total()
        if total <= _FLOOR_BYTES:
            return None
        rows = sum(tensor.numel() * tensor.dtype.itemsize for tensor in tensors_among(given))
        if total <= _HEAVY * (weight_bytes() * (len(self._devices) - 1) + rows):
            return None
        place, most = self._gathered.amounts.most_common(1)[0]
        return (
            f"gathered {total:,} bytes on one device in an exact call, far more than its weights and batch. "
            f"The most, {most:,} bytes, was {self._words_for(place)}"
        )

    def words_for_fault(self, operator: object, error: str) -> tuple[str, str]:
        """The problem and its remedy, for an operator that has raised this on the parts and not on device 0."""
        return (
            f"gathered the batch on one device in an exact call, {self._words_for(self._place_of(operator))}, because "
            f"sharing that out raised {error.rstrip('.')}",
            "The result is right, and only slower. Unless the GPUs differ in what they support, this is a fault of "
            'dp_patch: the logger "dp_patch" has its traceback at the level DEBUG.',
        )

    def _words_for(self, place: Place) -> str:
        return f"for `{place[1]}` in `{place[0] or self._title}`"

    def write(self) -> None:
        """Move what has been counted so far to the log."""
        work, gathered, unshared = self.work, self._gathered, self._unshared
        self.work, self._gathered, self._unshared, self._on_rows = Counter(), _Places(), _Places(), Counter()
        with LOCK:
            shares = self._call_log.work
            for rank, device in enumerate(self._devices):
                shares.setdefault((rank, str(device)), 0.0)
            shares[0, str(self._devices[0])] += unshared.amounts.total()
            for partition, amount in work.items():
                for rank, device, size in zip(partition.ranks, partition.places, partition.sizes, strict=True):
                    shares[rank, str(device)] = shares.get((rank, str(device)), 0.0) + amount * size / partition.total
            gathered.add_to(self._call_log.gathers)
            unshared.add_to(self._call_log.unshared)

    def _place_of(self, operator: object) -> Place:
        if self._paths is None:
            source = self._source()
            self._paths = (
                {id(module): path for path, module in _torch.named_modules(source)} if source is not None else {}
            )
        path = next((self._paths[id(inner)] for inner in _torch.running_modules() if id(inner) in self._paths), "")
        return path, name_of(operator)


def name_of(operator: object) -> str:
    name = getattr(operator, "__name__", str(operator))
    return name_of(operator.__self__) if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]
