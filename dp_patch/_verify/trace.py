"""What goes into and comes out of each module, to find the first that differs."""

import contextlib
import functools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._common.values import is_tensor
from dp_patch._verify.values import flattened


class Event(NamedTuple):
    """One entry to or exit from a module."""

    path: str
    is_entry: bool
    repeat: int


class Culprit(NamedTuple):
    """The module in whose own code the runs part, and what shows it."""

    path: str
    evidence: str


class _Thread(threading.local):
    def __init__(self) -> None:
        self.rank, self.running, self.counts = 0, list[str](), Counter[tuple[str, bool]]()


class Trace:
    """The tensors at each event, from each replica, and the module that was running then."""

    def __init__(self) -> None:
        self._tensors: dict[Event, dict[int, dict[str, Tensor]]] = defaultdict(dict)
        self._running: dict[Event, str] = {}
        self._thread = _Thread()

    def watch(self, model: nn.Module) -> None:
        for path, module in named_modules(model):
            if not _torch.is_scripted(type(module)):
                nn.Module.register_forward_pre_hook(module, functools.partial(self._enter, path))
                nn.Module.register_forward_hook(module, functools.partial(self._leave, path))

    @contextlib.contextmanager
    def replica(self, rank: int) -> Iterator[None]:
        thread = self._thread
        earlier, thread.rank = (thread.rank, thread.counts), rank
        thread.counts = Counter()
        try:
            yield
        finally:
            thread.rank, thread.counts = earlier

    def first_difference(self, expected: "Trace", differs: Callable[[Tensor, Tensor], str | None]) -> Culprit | None:
        for event, reference in expected._tensors.items():
            shards = [shard for _, shard in sorted(self._tensors.get(event, {}).items())]
            if not shards:
                continue
            for place, whole in reference[0].items():
                for value in _candidates([shard.get(place) for shard in shards], whole):
                    if description := differs(value, whole):
                        subject = f"what it passes to `{event.path}`" if event.is_entry else "its output"
                        return Culprit(expected._running[event], f"{subject} {description}")
        return None

    def _enter(self, path: str, module: nn.Module, args: Any) -> None:
        if self._thread.running:  # a table among the call's own arguments may be cut, and do no harm
            self._note(path, True, args)
        self._thread.running.append(path)

    def _leave(self, path: str, module: nn.Module, args: Any, output: Any) -> None:
        self._note(path, False, output)
        self._thread.running.pop()

    def _note(self, path: str, is_entry: bool, value: Any) -> None:
        thread = self._thread
        event = Event(path, is_entry, thread.counts[path, is_entry])
        thread.counts[path, is_entry] += 1
        self._running[event] = thread.running[-1]
        self._tensors[event][thread.rank] = {place: item for place, item in flattened("", value) if is_tensor(item)}


def _candidates(parts: Sequence[Tensor | None], whole: Tensor) -> list[Tensor]:
    """What should equal ``whole``: the shards joined, or each replica's own if it has no batch axis."""
    tensors = [part for part in parts if part is not None]
    if len(tensors) < len(parts) or any(part.ndim != whole.ndim for part in tensors):
        return []
    axes = {axis for part in tensors for axis in range(whole.ndim) if part.shape[axis] != whole.shape[axis]}
    return [torch.cat(tensors, axes.pop())] if len(axes) == 1 else tensors


def named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """The modules by their paths within the wrapped module. Wrappers are left out."""
    inner = model.module if isinstance(model, _torch.DataParallel) else model
    return [
        (path, module) for path, module in _torch.named_modules(inner) if not isinstance(module, _torch.DataParallel)
    ]
