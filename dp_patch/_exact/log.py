"""What one exact call did, for ``explain`` and for the warning about a call that gains little from its devices."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Container, Hashable
from typing import Any

from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._common.arguments import Arguments, tensors_among
from dp_patch._common.call_log import CallLog, Place
from dp_patch._common.lock import LOCK
from dp_patch._exact.estimate import Counts
from dp_patch._sharded.partition import Partition, Tensors
from dp_patch._sharded.scope import Log
from dp_patch._sharded.splitting import Splitter
from dp_patch._sharded.work import Tally
from dp_patch._transport.copies import bytes_in

# Gathering is heavy once it moves this many times the bytes of stock's call. Below a floor, launching costs more.
_HEAVY = 2
_FLOOR_BYTES = 1 << 14
# A call is lopsided once device 0 does this much of all the work on top of its share, and that is above a floor.
_EXCESS = 1 / 6
_FLOOR_WORK = 1 << 21


class WorkLog(Log):
    """Counts one call's work and gathers, and adds them to the model's log.

    Attributes:
        counts: for the choice of the number of devices.
        obstacles: by topic, the problem and the remedy of each warning that waits for the call's end. Only then can
            we tell whether replicas are a remedy too.
    """

    def __init__(self, source: nn.Module, call_log: CallLog, splitter: Splitter, from_weights: Container[int]) -> None:
        self._source = weakref.ref(source)  # a graph may keep the call
        self._call_log = call_log
        self._splitter = splitter
        self._from_weights = from_weights
        self.counts = Counts()
        self.obstacles: dict[str, tuple[str, str]] = {}
        self._shared: Counter[Partition] = Counter()  # multiply-adds, until they are written
        self._unshared = 0
        self._on_rows: Counter[Place] = Counter()  # of the unshared work, what does not come from weights alone
        self._gathered: Counter[Place] = Counter()  # bytes
        self._watched: set[Hashable] = set()

    def add_operator(self, read: int, amount: int, is_half: bool, partition: Partition | None) -> None:
        counts = self.counts
        counts.operators += 1
        counts.read += read
        counts.most_read = max(counts.most_read, read)
        if not amount:
            return
        if is_half:
            counts.half += amount
        else:
            counts.single += amount
        if partition:
            self._shared[partition] += amount

    def add_unshared(self, amount: int, operator: object, operands: Tensors) -> None:
        if not amount or (operands and all(tensor.is_cpu for tensor in operands)):
            return
        place = self._add_to(self._call_log.unshared, operator, amount)
        self._unshared += amount
        if not operands or any(id(tensor) not in self._from_weights for tensor in operands):
            self._on_rows[place] += amount

    def add_gather(self, operator: object, nbytes: int) -> None:
        if nbytes:
            self._gathered[self._add_to(self._call_log.gathers, operator, nbytes)] += nbytes

    def _add_to(self, totals: dict[Place, tuple[int, int]], operator: object, amount: int) -> Place:
        place = self._place_of(operator)
        with LOCK:
            times, earlier = totals.get(place, (0, 0))
            totals[place] = times + 1, earlier + amount
        return place

    def add_fault(self, operator: object, error: str) -> None:
        self.add_obstacle(
            f"fault of {name_of(operator)}",
            f"gathered the batch on one device in an exact call, {self._words_for(self._place_of(operator))}, because "
            f"sharing that out raised {error.rstrip('.')}",
            "The result is right, and only slower. Unless the GPUs differ in what they support, this is a fault of "
            'dp_patch: the logger "dp_patch" has its traceback at the level DEBUG.',
        )

    def add_obstacle(self, topic: str, problem: str, remedy: str) -> None:
        self.obstacles.setdefault(topic, (problem, remedy))

    def tally(self, code: object, function: Callable[..., Any], arguments: Arguments) -> tuple[Any, int]:
        """Watching is slow, so only the first call that runs this code on these shapes does it.

        That call does it every time, or a checkpoint's second run might save other tensors than its first.
        """
        if code is None or not _torch.can_watch(code):
            return arguments.pass_to(function), 0
        tallies = self._call_log.tallies
        key = id(code), *(tensor.shape for tensor in tensors_among(arguments) if not tensor.is_nested)
        if (known := tallies.get(key)) is not None and key not in self._watched:
            return arguments.pass_to(function), known
        with Tally() as tally:
            result = arguments.pass_to(function)
        self._watched.add(key)
        tallies[key] = tally.amount
        return result, tally.amount

    def check_balance(self, weights: Callable[[], list[Tensor]], given: Any) -> None:
        """Add an obstacle if the call has gathered so much or left so much to device 0 that it is slow.

        Args:
            weights: gives those that it has needed.
            given: its arguments and its output.
        """
        if self.obstacles:  # which explain a lopsided call already
            return
        splitter = self._splitter
        count = usable = len(splitter.devices)
        if splitter.has_lengths:  # there is work for as many devices as there are rows
            usable = min(count, max(splitter.lengths, default=1))
        work = self._shared.total() + self._unshared
        alone = self._on_rows.total()
        gathered = self._gathered.total()
        if alone > _FLOOR_WORK and alone * (1 - 1 / usable) > _EXCESS * work:
            problem = f"left {alone / work:.0%} of an exact call's work to one device, while the others waited"
            places = self._on_rows
        elif gathered > _FLOOR_BYTES and gathered > _HEAVY * bytes_in(weights() * (count - 1) + tensors_among(given)):
            problem = f"gathered {gathered:,} bytes on one device in an exact call, far more than its weights and batch"
            places = self._gathered
        else:
            return
        place, most = places.most_common(1)[0]
        self.add_obstacle(
            "lopsided",
            f"{problem}. The most, {most / places.total():.0%} of that, was {self._words_for(place)}",
            "dp_patch.explain(model) lists every place. If that code treats rows independently, declare its "
            "function or module with dp_patch.rowwise().",
        )

    def write(self) -> None:
        """Move the work that has been counted so far to the model's log, as each device's share."""
        totals = self._call_log.work
        with LOCK:
            for rank, device in enumerate(self._splitter.devices):
                totals[rank, str(device)] += 0 if rank else self._unshared
            for partition, amount in self._shared.items():
                CallLog.any_has_shared_out |= partition.device_count > 1
                for rank, device, size in zip(partition.ranks, partition.places, partition.sizes, strict=True):
                    totals[rank, str(device)] += amount * size / partition.total
        self._shared.clear()
        self._unshared = 0

    def _words_for(self, place: Place) -> str:
        return f"for `{place[1]}` in `{place[0] or self._call_log.title}`"

    def _place_of(self, operator: object) -> Place:
        paths = (self._paths[id(module)] for module in _torch.running_modules() if id(module) in self._paths)
        return next(paths, ""), name_of(operator)

    @functools.cached_property
    def _paths(self) -> dict[int, str]:
        source = self._source()
        return {} if source is None else {id(module): path for path, module in _torch.named_modules(source)}


def name_of(operator: object) -> str:
    name = getattr(operator, "__name__", str(operator))
    return name_of(operator.__self__) if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]
