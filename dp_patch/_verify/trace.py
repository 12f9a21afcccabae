"""What goes into and comes out of each module, to find the first that differs."""

import functools
from collections import Counter
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._common.snapshot import Generators
from dp_patch._common.values import is_tensor
from dp_patch._verify.values import describe_gap, frozen_leaves, gap_between

is_later_replica = ContextVar("is_later_replica", default=False)


class Trace:
    """The tensors at each entry to and exit from a module, in one run. Of replicas it follows the first.

    Attributes:
        drawing: the paths of the modules whose own code has drawn random numbers. Only for a run on one device.
    """

    def __init__(self, model: nn.Module, device_0: torch.device) -> None:
        self.drawing: set[str] = set()
        # By what is passed, for which time, and the place in it: the tensor, and the module that was running.
        self._tensors: dict[tuple[str, int, str], tuple[Tensor, str]] = {}
        self._times = Counter[str]()
        self._running = [""]  # replicas mix this up, so only that of a run on one device is read
        self._device_0 = device_0
        self._generators = Generators(device_0)
        for path, module in named_modules(model):
            if path and not _torch.is_scripted(type(module)):
                nn.Module.register_forward_pre_hook(module, functools.partial(self._enter, path), with_kwargs=True)
                nn.Module.register_forward_hook(module, functools.partial(self._leave, path))

    def first_difference(self, expected: "Trace") -> tuple[str, str] | None:
        """The module in whose own code the runs part, and what shows it."""
        for key, (whole, path) in expected._tensors.items():
            shard, _ = self._tensors.get(key, (whole, path))
            if shard.ndim == whole.ndim:
                first_rows = whole[tuple(map(slice, shard.shape))]
                if gap_between(shard, first_rows):
                    return path, f"{key[0]} {describe_gap(shard, first_rows)}"
        return None

    def note_draws(self) -> None:
        if self._generators.have_moved():
            self.drawing.add(self._running[-1])
            self._generators = Generators(self._device_0)

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._note(f"what is passed to `{path}`", (args, kwargs))
        self._running.append(path)

    def _leave(self, path: str, module: nn.Module, args: Any, output: Any) -> None:
        self._note(f"the output of `{path}`", output)
        self._running.pop()

    def _note(self, passed: str, value: Any) -> None:
        # Also when a checkpoint runs the module again, which has to meet the same operators.
        tensors = {place: leaf for place, leaf in frozen_leaves("", value) if is_tensor(leaf)}
        if _torch.current_backward() < 0 and not is_later_replica.get():
            self.note_draws()
            self._times[passed] += 1
            for place, tensor in tensors.items():
                self._tensors[passed, self._times[passed], place] = tensor, self._running[-1]


def named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """The modules by their paths within the wrapped module. Wrappers are left out."""
    inner = _torch.model_in(model)
    return [
        (path, module) for path, module in _torch.named_modules(inner) if not isinstance(module, _torch.DataParallel)
    ]
