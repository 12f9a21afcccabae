"""The rules that can be declared for an attribute."""

import functools
import numbers
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch

from dp_patch._common.arguments import moved_to
from dp_patch._common.values import (
    MISSING,
    is_array,
    is_container,
    is_tensor,
    rebuild,
    shallow_copy,
    weighted_mean,
)
from dp_patch._common.warnings import EXACT_REMEDY, Site
from dp_patch._replicas.state.batch import PerReplica

# (the value before the call, the replicas' values, their weights) -> the value after it
Reduction = Callable[[Any, PerReplica, Sequence[int]], Any]


@dataclass(frozen=True)
class Split:
    """The rule for per-sample state: split along ``dim`` on the way in, concatenated on the way out.

    Example:
        >>> dp_patch.declare(net, hidden=dp_patch.Split(dim=1))
    """

    __module__ = "dp_patch"

    dim: int = 0


@dataclass(frozen=True)
class Rule:
    """What happens to an attribute on the way to the replicas and back."""

    label: str
    declared: bool = True  # the user chose it, so there is no guess to announce
    private: bool = False  # each replica gets a copy, containers and device 0 included
    shared: bool = False  # replicas get the source's own object, and their writes are dropped
    reduce: Reduction | None = None
    dim: int | None = None


def _first(old: Any, parts: PerReplica, weights: Sequence[int]) -> Any:
    return parts[0]


def _sum(old: Any, parts: PerReplica, weights: Sequence[int]) -> Any:
    total = parts[0]
    for part in parts[1:]:
        total = total + (part if _is_unset(old) else part - old)
    return total


def _mean(old: Any, parts: PerReplica, weights: Sequence[int]) -> Any:
    mean = weighted_mean(parts, weights)
    first = parts[0]
    if is_tensor(first) and mean.is_floating_point() and not first.is_floating_point():
        return first if all(torch.equal(first, part) for part in parts) else mean
    return mean


def _extreme(builtin: Callable[[Any, Any], Any], elementwise: str) -> Reduction:
    def pick(one: Any, other: Any) -> Any:
        if is_tensor(one) or is_tensor(other):
            device = (one if is_tensor(one) else other).device
            return getattr(torch, elementwise)(
                torch.as_tensor(one, device=device), torch.as_tensor(other, device=device)
            )
        if is_array(one) or is_array(other):
            return getattr(sys.modules["numpy"], elementwise)(one, other)
        return builtin(one, other)

    return lambda old, parts, weights: functools.reduce(pick, parts)


AUTO = Rule("auto", declared=False)
RULES = {
    rule.label: rule
    for rule in (
        Rule("auto"),
        Rule("first", private=True, reduce=_first),
        Rule("mean", private=True, reduce=_mean),
        Rule("min", private=True, reduce=_extreme(min, "minimum")),
        Rule("max", private=True, reduce=_extreme(max, "maximum")),
        Rule("sum", private=True, reduce=_sum),
        Rule("local", private=True),
        Rule("stock", shared=True),
    )
}


def parse(name: str, rule: object) -> Rule:
    if "." in name or not name:
        raise ValueError(
            f"`{name}` can match no attribute, so nothing was declared. Give the attribute's own name, which covers "
            f'all descendants, or declare it on its module, which is net.get_submodule("{name.rpartition(".")[0]}").'
        )
    if isinstance(rule, Split):
        if type(rule.dim) is not int:
            raise TypeError(f"The rule for `{name}` is {rule}, but its dim must be an integer, as in Split(dim=0).")
        return Rule(repr(rule), dim=rule.dim)
    if isinstance(rule, str) and rule in RULES:
        return RULES[rule]
    valid = ", ".join(map(repr, RULES))
    raise ValueError(f"{rule!r} is not a rule, so `{name}` was not declared. Use {valid} or dp_patch.Split(dim).")


def reduce(rule: Rule, site: Site, old: Any, parts: PerReplica, weights: Sequence[int], device_0: torch.device) -> Any:
    """Combine the replicas' values on device ``device_0``, item by item through tuples, lists and dicts."""
    if rule.reduce is _first:  # which takes any value
        return parts[0]
    assert rule.reduce
    try:
        return _combine(rule.reduce, device_0, old, parts, weights)
    except (RecursionError, TypeError, ValueError) as error:
        problem = f'{site} is declared "{rule.label}", but its values cannot be reduced: {error!r}'
        raise ValueError(f"{problem}. Choose another rule. {EXACT_REMEDY}") from None


def _combine(reduction: Reduction, device_0: torch.device, old: Any, parts: PerReplica, weights: Sequence[int]) -> Any:
    combine = functools.partial(_combine, reduction, device_0)
    is_set = [not _is_unset(part) for part in parts]
    if not any(is_set):
        return parts[0]
    parts = list(compress(parts, is_set))
    weights = list(compress(weights, is_set))
    first = parts[0]
    if not is_container(first):
        if len(shapes := set(map(_shape_of, parts)) - {()}) > 1:
            raise ValueError(f"the replicas left shapes {sorted(shapes)}")
        return reduction(old, moved_to(parts, device_0), weights)
    if any(type(part) is not type(first) for part in parts):
        raise TypeError("the replicas left values of different types")
    before = old if type(old) is type(first) else None
    if isinstance(first, dict):
        result = shallow_copy(first)
        for key in dict.fromkeys(key for part in parts for key in part):
            column = [part.get(key, MISSING) for part in parts]
            result[key] = combine(None if before is None else before.get(key), column, weights)
        return result
    lengths = set(map(len, parts))
    if reduction is _sum and before is not None and min(lengths) >= len(before) < max(lengths):  # it has grown
        appended = [item for part in parts[1:] for item in part[len(before) :]]
        return type(first)([*first, *moved_to(appended, device_0)])
    olds = before if before is not None and len(before) in lengths else [MISSING] * len(first)
    columns = zip(olds, *parts, strict=True)  # which refuses sequences of different lengths
    return rebuild(first, [combine(item, column, weights) for item, *column in columns])


def _shape_of(value: Any) -> tuple[int, ...]:
    if is_tensor(value) or is_array(value) or issubclass(type(value), numbers.Number):
        return tuple(getattr(value, "shape", ()))
    raise TypeError(f"a {type(value).__name__} is no number or tensor")


def _is_unset(value: object) -> bool:
    return value is None or value is MISSING
