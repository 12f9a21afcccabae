"""torchmetrics: a replica's metric only takes note of its calls, and the source's metric gets them."""

import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from dp_patch import _python
from dp_patch._common.arguments import moved_to
from dp_patch._integrations import deferred
from dp_patch._integrations.deferred import Arguments, frozen
from dp_patch._integrations.torchmetrics import replay
from dp_patch._patching import AnyFunction, Patches
from dp_patch._replicas.running import current_replica
from dp_patch._replicas.state.declarations import provide_rules
from dp_patch._replicas.state.rules import RULES, Rule
from dp_patch._torch import BUFFERS, CHILDREN, REPLICATE

_METHODS = ("update", "forward", "compute", "reset")
_BOOKKEEPING = (
    "_persistent",
    "_reductions",
    "_defaults",
    "_computed",
    "_forward_cache",
    "_cache",
    "_update_count",
    "_state_is_copy",
    "_groups",
)


def apply(package: ModuleType, patches: Patches) -> None:
    for kind in (package.Metric, package.MetricCollection):
        # `update` and `compute` are closures on each instance, out of reach for a patch of the class.
        patches.wrap(kind, REPLICATE, _replicate)
        patches.on_undo(provide_rules(kind, _rules))


def _rules(metric: Any) -> dict[str, Rule]:
    """States can be large, and most calls never read them on a replica. So they are not sent."""
    return dict.fromkeys((*_METHODS, *_BOOKKEEPING, *getattr(metric, "_defaults", ())), RULES["stock"])


def _replicate(wrapped: AnyFunction, source: Any) -> Any:
    replica: nn.Module = wrapped(source)
    for method in _METHODS:
        vars(replica)[method] = functools.partial(_call, source, weakref.ref(replica), method)
    return replica


def _call(source: Any, replica: Callable[[], Any], method: str, /, *args: Any, **kwargs: Any) -> Any:
    running = current_replica()
    call = deferred.DeferredCall(replay.plan, source, "", method, frozen(Arguments(args, kwargs)))
    if running is None:  # on a thread of the user's own, or recomputed for a checkpoint
        with _python.lock_for("metric", id(source)):
            result = replay.call_source(source, method, call.arguments)
        return moved_to(result, replay.device_of(replica()))
    result = None
    if method in ("forward", "compute"):
        with_history = method == "compute"
        earlier = [own for own in deferred.deferred_by(running) if own.target is source] if with_history else []
        stand_in = _StandIn(running.device, with_history)
        try:
            metric = stand_in.copy(replica())
            for own in earlier:
                getattr(metric, own.method)(*own.arguments.args, **own.arguments.kwargs)
            result = getattr(metric, method)(*args, **kwargs)
        finally:
            stand_in.dismantle()
        call.remember(result)
    deferred.defer(running, call)
    return result


class _StandIn:
    """Makes a working copy of a replica's metric, to give the replica the value for its shard."""

    def __init__(self, device: torch.device, with_history: bool) -> None:
        self._device = device
        self._with_history = with_history
        self._made: list[nn.Module] = []

    def copy(self, module: Any) -> Any:
        if module is None or not replay.metrics_in(module):
            return module  # such as the network of a perceptual metric
        attributes = {name: value for name, value in vars(module).items() if name not in _METHODS}
        if not self._with_history and isinstance(module, Metric):
            attributes |= module._defaults
        attributes |= {"_forward_cache": None, "_computed": None}
        attributes |= dict.fromkeys(("_to_sync", "sync_on_compute", "dist_sync_on_step"), False)  # the source syncs
        children = {name: self.copy(child) for name, child in attributes.pop(CHILDREN).items()}
        buffers = frozen(dict(attributes.pop(BUFFERS)))
        made = object.__new__(type(module))
        self._made.append(made)
        own = {name: self._private(value) for name, value in attributes.items()}
        made.__setstate__({**own, CHILDREN: children, BUFFERS: buffers})
        if isinstance(made, Metric):
            made._defaults = moved_to(made._defaults, self._device)
            vars(made)["forward"] = functools.partial(self._forward, made.forward)
        return made

    def dismantle(self) -> None:
        for made in self._made:
            vars(made).clear()  # its closures refer to it

    def _private(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return moved_to(value, self._device).clone()
        if type(value) is list:
            return list(moved_to(value, self._device))
        return value.copy() if type(value) in (dict, set) else value

    def _forward(self, forward: AnyFunction, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return forward(*args, **kwargs)
        except ValueError:  # the shard may be too short, as for R2Score. If the batch is at fault, the source says so.
            return torch.full((), torch.nan, device=self._device)
