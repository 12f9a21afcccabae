"""Exact or replicas? The wrapper, the adapters and ``verify`` all ask here.

1. A call inside another goes the way of that one.
2. Any other call that the user makes goes the way that the option ``mode`` names.
3. A framework's step, and a method of the model other than ``forward``, is exact unless the mode is "replicas".
4. Code that is written for shards stays on replicas in every mode.

What is left is a plain wrapper's call under "auto". ``_choice/choose.py`` judges the first of each kind, as an exact
call, and lets later ones run on replicas if that gives the same result.
"""

from typing import Any, Literal

from dp_patch import _torch
from dp_patch._common import options
from dp_patch._exact.scope import current_mode
from dp_patch._patching import without_our_wrapper
from dp_patch._replicas.running import current_replica

Way = Literal["auto", "exact", "replicas"]

STEPS = ("scatter", "replicate", "parallel_apply", "gather")
_FUNCTIONS = ("scatter_kwargs", "replicate", "parallel_apply", "gather")


def of_call() -> Way:
    """For a wrapper or ``data_parallel`` that the user calls."""
    if current_replica() is not None:
        return "replicas"
    if current_mode() is not None:
        return "exact"
    return options.value_of("mode")  # type: ignore[no-any-return]


def of_step(*, is_for_shards: bool = False, is_manual: bool = False) -> Way:
    """For a framework's step, or a method of the model.

    Args:
        is_for_shards: code that expects a result for each device is attached to it.
        is_manual: it steps its optimizers itself, which replicas would do once for each device.
    """
    if is_manual:
        return "exact"
    if is_for_shards or options.current is None or options.is_like_stock():
        return "replicas"
    return "exact"


def steps_are_exact() -> bool:
    return of_step() == "exact"


def goes_by_steps(way: Way, wrapper: Any = None) -> bool:
    """Whether the call has to run on replicas, through a scatter, replicate, parallel_apply or gather not of ours.

    A wrapper's own always count. Another library's patch of torch's counts unless the call is to be exact.
    """
    if wrapper is not None and has_own_steps(wrapper):
        return True
    return way != "exact" and not _are_steps_stock()


def has_own_steps(wrapper: Any) -> bool:
    """Whether a subclass or the instance has its own scatter, replicate, parallel_apply or gather."""
    if type(wrapper) is _torch.DataParallel and vars(wrapper).keys().isdisjoint(STEPS):  # every call asks
        return False
    return overrides(wrapper, *STEPS)


def overrides(wrapper: Any, *names: str) -> bool:
    """Whether a subclass or the instance has its own version of one of these methods."""
    stock = vars(_torch.DataParallel)
    classes = type(wrapper).__mro__
    namespaces = map(vars, (wrapper, *classes[: classes.index(_torch.DataParallel)]))
    return any(namespace.get(name, stock[name]) is not stock[name] for namespace in namespaces for name in names)


def _are_steps_stock() -> bool:
    steps = [vars(_torch.DataParallel)[name] for name in STEPS]
    steps += map(vars(_torch.parallel_module("data_parallel")).get, _FUNCTIONS)
    steps.append(_torch.parallel_module("scatter_gather").scatter)
    return all(_torch.is_stock(without_our_wrapper(step)) for step in steps)
