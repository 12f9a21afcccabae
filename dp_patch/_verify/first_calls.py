"""``--verify``: each wrapper's first call, and the first of each kind of step, is compared before it runs."""

import sys
import weakref
from collections.abc import Hashable
from typing import Any

from torch import nn

from dp_patch import _torch
from dp_patch._common import options, warnings
from dp_patch._common.placement import Placement
from dp_patch._exact.scope import current_mode
from dp_patch._replicas.running import current_replica
from dp_patch._verify.calls import Call, Run, call_of, has_own_forward
from dp_patch._verify.check import check
from dp_patch._wrapper import forward

_is_on, _count = False, 0
_seen: weakref.WeakKeyDictionary[nn.Module, set[Hashable]] = weakref.WeakKeyDictionary()


def start() -> None:
    """For the rest of the process."""
    global _is_on
    _is_on, forward.observer = True, _before_forward
    _torch.DataParallel.__call__ = _call


def were_any() -> bool:
    return _count > 0


def before_step(
    model: nn.Module, name: str, args: Any, kwargs: Any, placement: Placement, on_all: Run, is_exact: bool
) -> None:
    """For a framework that is about to run this method by ``on_all``."""
    if _is_on and _is_first(model, name):

        def on_one(twin: nn.Module, args: Any, kwargs: Any) -> Any:
            return getattr(twin, name)(*args, **kwargs)

        _report(Call(model, args, kwargs, placement.devices, on_one, on_all, is_exact, placement.dim, name))


def _before_forward(wrapper: Any, args: Any, kwargs: Any, exactly: bool) -> None:
    # A framework makes a new wrapper for each evaluation.
    key = (wrapper.module, wrapper.module.training) if wrapper in forward.drivers else (wrapper, None)
    if _is_first(*key):
        _report(call_of(wrapper, args, kwargs, exactly))


@_torch.hidden_from_compiler
def _call(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A subclass's own forward may never reach ours."""
    if has_own_forward(wrapper) and len(wrapper.device_ids) > 1 and _is_first(wrapper, None):
        _report(call_of(wrapper, args, kwargs))
    return super(_torch.DataParallel, wrapper).__call__(*args, **kwargs)


def _is_first(module: nn.Module, kind: Hashable) -> bool:
    is_nested = warnings.is_rehearsal.get() or current_replica() is not None or current_mode() is not None
    if is_nested or options.current is None or kind in _seen.get(module, ()):
        return False
    _seen.setdefault(module, set()).add(kind)
    return True


def _report(call: Call) -> None:
    global _count
    _count += 1
    print(check(call), file=sys.stderr, flush=True)
