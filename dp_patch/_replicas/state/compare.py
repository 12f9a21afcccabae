"""Whether the replicas' values are the same."""

from collections import deque
from enum import Enum
from numbers import Number
from typing import Any

from torch.utils.hooks import RemovableHandle

from dp_patch._common.values import MISSING, fields_of, identical, is_array, is_atomic, is_container, is_tensor
from dp_patch._common.walk import TooLarge, zip_leaves
from dp_patch._replicas.state.batch import PerReplica
from dp_patch._transport.fingerprint import same_bits

OBJECT_DEPTH = 3  # into objects that are not merged


def equal_constants(parts: PerReplica) -> bool:
    """Whether these are one and the same object, or equal and immutable."""
    if type(parts[0]) is not tuple:
        return _is_one_constant(parts)
    try:
        return all(map(_is_one_constant, zip_leaves(parts, tuples_only=True)))
    except TooLarge:
        return False


def _is_one_constant(parts: PerReplica) -> bool:
    first = parts[0]
    if len(parts) > 1 and first is parts[1] and identical(parts[1:], parts[:-1]):
        return True
    is_constant = is_atomic(first) or first is MISSING or issubclass(type(first), Enum)
    return is_constant and all(type(part) is type(first) and _equal(part, first) for part in parts)


def differ(parts: PerReplica, depth: int = 0) -> bool:
    """Whether the numbers or tensors in these values differ, so that showing the first one loses something."""
    try:
        return any(_leaves_differ(leaves, depth) for leaves in zip_leaves(parts))
    except Exception:  # too large, or a number whose comparison raises
        return True


def _leaves_differ(parts: PerReplica, depth: int) -> bool:
    first = parts[0]
    # The handles of a hook differ in their numbers, but all lead to the source's.
    if identical(parts[1:], parts[:-1]) or type(first) is RemovableHandle:
        return False
    if all(map(is_tensor, parts)):
        return not same_bits(parts)
    if all(issubclass(type(part), Number) for part in parts):
        return not all(_equal(part, first) for part in parts)
    if is_container(first) or any(type(part) is not type(first) for part in parts):
        return True
    if is_array(first):
        return any(part.shape != first.shape or part.tobytes() != first.tobytes() for part in parts)
    if issubclass(type(first), set | frozenset | tuple):
        return any(part != first for part in parts)
    contents = [list(part) if type(first) is deque else fields_of(part) for part in parts]
    return depth < OBJECT_DEPTH and differ(contents, depth + 1)


def _equal(one: Any, other: Any) -> bool:
    return bool(one == other or (one != one and other != other))
