"""The rules that can be declared for an attribute."""

import functools
import numbers
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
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
from dp_patch._common.walk import TooLarge, map_tensors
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


def reduce(
    rule: Rule, site: Site, old: Any, parts: Sequence[Any], weights: Sequence[int], device_0: torch.device
) -> Any:
    """Combine the replicas' values on device ``device_0``, item by item through tuples, lists and dicts."""
    if rule.reduce is _first:
        return parts[0]
    declaration = f'{site} is declared "{rule.label}"'
    try:
        return _combine(rule, declaration, device_0, old, parts, weights)
    except (TooLarge, RecursionError):
        raise _misfit(declaration, "is cyclic or too large to be reduced") from None


def _combine(
    rule: Rule, declaration: str, device_0: torch.device, old: Any, parts: Sequence[Any], weights: Sequence[int]
) -> Any:
    combine = functools.partial(_combine, rule, declaration, device_0)
    to_device_0 = functools.partial(moved_to, device=device_0)
    is_set = [not _is_unset(part) for part in parts]
    if not any(is_set):
        return parts[0]
    parts = list(compress(parts, is_set))
    weights = list(compress(weights, is_set))
    first = parts[0]
    if not is_container(first):
        _check_numbers(declaration, parts)
        assert rule.reduce is not None
        return rule.reduce(old, map_tensors(parts, to_device_0), weights)
    if any(type(part) is not type(first) for part in parts):
        raise _misfit(declaration, "the replicas left values of different types")
    before = old if type(old) is type(first) else None
    if isinstance(first, dict):
        result = shallow_copy(first)
        for key in dict.fromkeys(key for part in parts for key in part):
            column = [part.get(key, MISSING) for part in parts]
            result[key] = combine(None if before is None else before.get(key), column, weights)
        return result
    lengths = {len(part) for part in parts}
    if rule.reduce is _sum and before is not None and min(lengths) >= len(before) < max(lengths):  # it has grown
        appended = [item for part in parts[1:] for item in part[len(before) :]]
        return type(first)([*first, *map_tensors(appended, to_device_0)])
    if len(lengths) > 1:
        raise _misfit(declaration, f"the replicas left sequences of lengths {sorted(lengths)}")
    olds = before if before is not None and len(before) in lengths else [MISSING] * len(first)
    columns = zip(olds, *parts, strict=True)
    return rebuild(first, [combine(item, column, weights) for item, *column in columns])


def _check_numbers(declaration: str, parts: Sequence[Any]) -> None:
    shapes = set()
    for part in parts:
        if is_tensor(part) or is_array(part):
            shapes.add(tuple(part.shape))
        elif not issubclass(type(part), numbers.Number):
            raise _misfit(declaration, f"it holds a {type(part).__name__}, not numbers or tensors", TypeError)
    if len(shapes - {()}) > 1:
        raise _misfit(declaration, f"the replicas left shapes {sorted(shapes)}")


def _misfit(declaration: str, problem: str, kind: type[Exception] = ValueError) -> Exception:
    return kind(f"{declaration}, but {problem}. Choose another rule. {exact_remedy()}")


def _is_unset(value: object) -> bool:
    return value is None or value is MISSING
