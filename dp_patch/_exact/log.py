"""What one exact call did, for ``explain`` and for the warnings about calls that gain little from their devices."""

import weakref
from collections import Counter
from typing import Any

from torch import nn

from dp_patch import _torch
from dp_patch._common.arguments import tensors_among
from dp_patch._common.call_log import CallLog
from dp_patch._common.lock import LOCK
from dp_patch._common.warnings import Site, warn_once
from dp_patch._sharded.partition import Devices, Partition

# Replicas are clearly faster once gathering moves this many times their bytes. Below a floor, launching costs more.
_HEAVY = 2
_FLOOR_BYTES = 1 << 14


class WorkLog:
    def __init__(self, source: nn.Module, call_log: CallLog, devices: Devices) -> None:
        self._source, self.kind = weakref.ref(source), type(source)
        self._call_log, self.devices = call_log, devices
        self._paths: dict[int, str] | None = None
        self._work: Counter[Partition | None] = Counter()
        self.gathered: Counter[tuple[str, str]] = Counter()
        self._times: Counter[tuple[str, str]] = Counter()

    def add_work(self, amount: int, partition: Partition | None) -> None:
        self._work[partition] += amount

    def add_gather(self, operator: object, nbytes: int) -> None:
        place = self._running_path(), _name_of(operator)
        self.gathered[place] += nbytes
        self._times[place] += 1

    def warn_unshared(self, topic: str, problem: str, remedy: str) -> None:
        warn_once(Site(self.kind, "", "forward"), problem, remedy, topic=topic)

    def write(self) -> None:
        """Move what has been counted so far to the log."""
        work, self._work = self._work, Counter()
        gathered, times, self.gathered, self._times = self.gathered, self._times, Counter(), Counter()
        with LOCK:
            shares = self._call_log.work
            for rank, device in enumerate(self.devices):
                shares.setdefault((rank, str(device)), 0.0)
            for partition, amount in work.items():
                rows = zip(partition.ranks, partition.places, partition.sizes, strict=True) if partition else ()
                for rank, device, size in rows or [(0, self.devices[0], 1)]:
                    share = amount * size / (partition.total if partition else 1)
                    shares[rank, str(device)] = shares.get((rank, str(device)), 0.0) + share
            for place, nbytes in gathered.items():
                earlier_times, earlier_bytes = self._call_log.gathers.get(place, (0, 0))
                self._call_log.gathers[place] = earlier_times + times[place], earlier_bytes + nbytes

    def _running_path(self) -> str:
        if self._paths is None:
            source = self._source()
            self._paths = {id(module): path for path, module in source.named_modules()} if source is not None else {}
        return next((self._paths[id(own)] for own in _torch.running_modules() if id(own) in self._paths), "")


def warn_about_gathers(log: WorkLog, weight_bytes: int, arguments_and_output: Any) -> None:
    """Compares what was gathered with what replicas would have had to move."""
    total = log.gathered.total()
    if total <= _FLOOR_BYTES:
        return
    rows = sum(tensor.numel() * tensor.dtype.itemsize for tensor in tensors_among(arguments_and_output))
    if total > _HEAVY * (weight_bytes * (len(log.devices) - 1) + rows):
        (path, operator), most = log.gathered.most_common(1)[0]
        log.warn_unshared(
            "gathering",
            f"gathered {total:,} bytes on one device in an exact call, so replicas would be faster. The most, "
            f"{most:,} bytes, was for `{operator}` in `{path or log.kind.__name__}`",
            "If that code treats rows independently, wrap it in dp_patch.rowwise(). Otherwise use "
            'mode="replicas". dp_patch.explain(model) lists every place.',
        )


def _name_of(operator: object) -> str:
    name = getattr(operator, "__name__", str(operator))
    return _name_of(operator.__self__) if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]
