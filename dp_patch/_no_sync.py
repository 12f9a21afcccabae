"""``DataParallel.no_sync()``, and the guard against stepping before its gradients have arrived."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dp_patch import _cache, _torch
from dp_patch._lock import LOCK
from dp_patch._patching import Patches

# The ids of the wrappers inside `no_sync`. A flag on the wrapper would end up in its copies and pickles.
_inside: list[int] = []
_guard = Patches()
_guarded: set[type] = set()


@contextlib.contextmanager
def no_sync(self: nn.DataParallel[Any]) -> Iterator[None]:
    """Leave the gradients of the forwards made in this block on their devices.

    The backward of the first forward outside delivers them all. Does nothing while dp_patch is disabled.

    Example:
        >>> with model.no_sync():
        ...     model(first).sum().backward()
        >>> model(second).sum().backward()
        >>> optimizer.step()
    """
    _inside.append(id(self))
    try:
        yield
    finally:
        _inside.remove(id(self))


def is_inside(wrapper: nn.Module) -> bool:
    """Also arms the guard, so that programs that never hold a gradient do not pay for it."""
    inside = id(wrapper) in _inside
    if inside:
        with LOCK:
            _arm()
    return inside


def _arm() -> None:
    if not _guarded:
        _guarded.add(Optimizer)
        _guard.on_undo(_guarded.clear)
        _guard.on_undo(register_optimizer_step_pre_hook(_before_step).remove)
    for kind in set(_torch.optimizers_without_hooks()) - _guarded:
        _guarded.add(kind)
        _guard.wrap(kind, "step", _guarded_step)


def disarm() -> None:
    _guard.undo()


def _guarded_step(wrapped: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _before_step(args[0], args, kwargs) or (args, kwargs)
    return wrapped(*args, **kwargs)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # With a closure, the gradients that count are those it leaves.
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": functools.partial(_run_then_check, optimizer, kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], functools.partial(_run_then_check, optimizer, args[1]), *args[2:]), kwargs
    return _check(optimizer)


def _run_then_check(optimizer: Optimizer, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    loss = closure(*args, **kwargs)
    _check(optimizer)
    return loss


def _check(optimizer: Optimizer) -> None:
    for held in [cache.channel.held for cache in _cache.all_caches() if cache.channel.held]:
        if held.holds_any_of(parameter for group in optimizer.param_groups for parameter in group["params"]):
            raise RuntimeError(
                f"{type(optimizer).__name__}.step() was called while DataParallel.no_sync() holds gradients on other "
                "devices, which would be missing from the step, and have missed unscaling and clipping. Run the last "
                "forward and backward outside no_sync(), or call dp_patch.release(model) before unscaling and clipping."
            )
