"""The rules that can be declared for an attribute."""

import functools
import numbers
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dp_patch._common.values import (
    MISSING,
    is_array,
    is_container,
    is_tensor,
    moved_to,
    rebuild,
    shallow_copy,
    weighted_mean,
)
from dp_patch._common.walk import Budget, TooLarge, map_tensors
from dp_patch._common.warnings import Site, exact_remedy

# (the value before the call, the replicas' values, their weights) -> the value after it
Reduction = Callable[[Any, Sequence[Any], Sequence[int]], Any]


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


def _first(old: Any, parts: Sequence[Any], weights: Sequence[int]) -> Any:
    return parts[0]


def _sum(old: Any, parts: Sequence[Any], weights: Sequence[int]) -> Any:
    total = parts[0]
    for part in parts[1:]:
        total = total + (part if _is_unset(old) else part - old)
    return total


def _mean(old: Any, parts: Sequence[Any], weights: Sequence[int]) -> Any:
    mean, first = weighted_mean(parts, weights), parts[0]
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


def check_reducible(rule: Rule, site: Site, value: Any) -> None:
    """Raise before the replicas run if the source's value is of no use to the rule."""
    if not is_tensor(value) and not is_container(value):
        reduce(rule, site, MISSING, [value], [1], torch.device("cpu"))


def reduce(
    rule: Rule, site: Site, old: Any, parts: Sequence[Any], weights: Sequence[int], device_0: torch.device
) -> Any:
    """Combine the replicas' values on device ``device_0``, item by item through tuples, lists and dicts."""
    if rule.reduce is _first:
        return parts[0]
    try:
        return _Reducer(rule, site, device_0).combine(old, parts, weights, depth=0)
    except TooLarge:
        raise ValueError(f'{site} is declared "{rule.label}", but is cyclic or too large to be reduced.') from None


class _Reducer:
    def __init__(self, rule: Rule, site: Site, device_0: torch.device) -> None:
        self._rule, self._site, self._device_0 = rule, site, device_0
        self._budget = Budget()

    def combine(self, old: Any, parts: Sequence[Any], weights: Sequence[int], depth: int) -> Any:
        present = [rank for rank, part in enumerate(parts) if not _is_unset(part)]
        if not present:
            return parts[0]
        parts, weights = [parts[rank] for rank in present], [weights[rank] for rank in present]
        if not is_container(parts[0]):
            return self._combine_numbers(old, parts, weights)
        self._budget.spend(1, depth)
        if any(type(part) is not type(parts[0]) for part in parts):
            raise self._error("the replicas left values of different types")
        before = old if type(old) is type(parts[0]) else None
        if isinstance(parts[0], dict):
            result = shallow_copy(parts[0])
            for key in dict.fromkeys(key for part in parts for key in part):
                column = [part.get(key, MISSING) for part in parts]
                result[key] = self.combine(MISSING if before is None else before.get(key), column, weights, depth + 1)
            return result
        lengths = {len(part) for part in parts}
        if self._rule.reduce is _sum and before is not None and min(lengths) >= len(before) < max(lengths):
            appended = [self._to_device_0(item) for part in parts[1:] for item in part[len(before) :]]
            return type(parts[0])([*parts[0], *appended])
        if len(lengths) > 1:
            raise self._error(f"the replicas left sequences of lengths {sorted(lengths)}")
        olds = before if before is not None and len(before) in lengths else [MISSING] * len(parts[0])
        columns = zip(olds, *parts, strict=True)
        return rebuild(parts[0], [self.combine(item, column, weights, depth + 1) for item, *column in columns])

    def _combine_numbers(self, old: Any, parts: Sequence[Any], weights: Sequence[int]) -> Any:
        for part in parts:
            if not (is_tensor(part) or is_array(part) or issubclass(type(part), numbers.Number)):
                raise TypeError(str(self._error(f"it holds a {type(part).__name__}, not numbers or tensors")))
        shapes = {tuple(part.shape) for part in parts if is_tensor(part) or is_array(part)} - {()}
        if len(shapes) > 1:
            raise self._error(f"the replicas left shapes {sorted(shapes)}")
        assert self._rule.reduce is not None
        return self._rule.reduce(old, [self._to_device_0(part) for part in parts], weights)

    def _to_device_0(self, value: Any) -> Any:
        return map_tensors(value, lambda tensor: moved_to(tensor, self._device_0))

    def _error(self, problem: str) -> ValueError:
        remedy = f"Choose another rule. {exact_remedy()}"
        return ValueError(f'{self._site} is declared "{self._rule.label}", but {problem}. {remedy}')


def _is_unset(value: object) -> bool:
    return value is None or value is MISSING
