"""The signs by which a program shows that it is written for stock's shards. Each gives its reason, or None."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dp_patch import _torch
from dp_patch._choice.judge import Judge
from dp_patch._choice.kinds import hooks_of
from dp_patch._common.arguments import Arguments, tensors_among
from dp_patch._common.placement import Placement
from dp_patch._common.values import has_axis, lengths_on
from dp_patch._common.walk import tensors_in
from dp_patch._common.warnings import DataParallelWarning
from dp_patch._exact.model import Model
from dp_patch._replicas.scatter import is_repeated
from dp_patch._sharded.native import is_refusal
from dp_patch._sharded.operands import is_dense
from dp_patch._transport.faults import is_fault_of_machine

_MARK = "dp_patch"


def may_be_for_shards(error: Exception) -> bool:
    """Whether replicas are worth a try after an exact call has raised this. Our own errors name their remedy."""
    if is_fault_of_machine(error) or _torch.ends_recomputation(error) or isinstance(error, DataParallelWarning):
        return False
    return is_refusal(error) or not str(error).startswith("dp_patch")


def repeated_table(arguments: Any, placement: Placement) -> str | None:
    dim = placement.dim
    count = len(placement.devices)
    tensors = [
        tensor
        for tensor in tensors_in(arguments).values()
        if has_axis(tensor, dim) and is_dense(tensor) and tensor.numel()
    ]
    if len(set(lengths_on(dim, tensors)) - {1}) < 2:
        return None
    tables = [tensor for tensor in tensors if is_repeated(tensor, count, dim) and not _is_constant(tensor)]
    # The batch is an argument that is not repeated. One of its length, such as a mask, may be so by chance.
    batch = next((tensor for tensor in tensors if tensor.shape[dim] > 1 and id(tensor) not in map(id, tables)), None)
    if batch is not None and any(table.shape[dim] != batch.shape[dim] for table in tables):
        return "an argument is one table, repeated once for each device"
    return None


def _is_constant(tensor: Tensor) -> bool:
    return bool((tensor == tensor.flatten()[0]).all())


def after_first_call(judge: Judge, model: Model, arguments: Any, output: Any, placement: Placement) -> str | None:
    count = len(placement.devices)
    rows = judge.trace.rows
    lengths = lengths_on(placement.dim, tensors_among(output))
    if rows > 1 and -(-rows // count) in lengths and rows not in lengths and not judge.returns_rows:
        if rows == count:
            return "it returns one row for a batch that has a row for each device"
        if judge.has_met_strangers and hooks_of(model.modules.values()):
            return "a hook puts one shard's rows in the place of the batch's"
    if judge.trace.arguments and not judge.reads_arguments and _has_list_of(count, arguments):
        return "it reads none of its tensor arguments, and gets a list with an item for each device"
    return None


def _has_list_of(count: int, arguments: Arguments) -> bool:
    values = arguments.values()
    values += [item for value in values if isinstance(value, dict) for item in value.values()]
    return any(isinstance(value, list | tuple) and len(value) == count for value in values)


@dataclass(eq=False)
class _Awaited:
    """Stands on the graph node of a scalar output, until a backward shows what the caller has made of that."""

    count: int
    report: Callable[[bool], None]


# Those whose graphs are alive. While there are none, a backward is not looked at.
_awaited: weakref.WeakSet[_Awaited] = weakref.WeakSet()


def await_backward(output: Any, count: int, report: Callable[[bool], None]) -> bool:
    """Have ``report`` told whether the caller divides the sum of a scalar output by ``count``. False without any."""
    scalars = [tensor for tensor in tensors_among(output) if type(tensor) is Tensor and tensor.numel() == 1]
    nodes: list[Any] = [tensor.grad_fn for tensor in scalars if tensor.grad_fn is not None]
    for node in nodes:
        node.metadata[_MARK] = _Awaited(count, report)
        _awaited.add(node.metadata[_MARK])
    return bool(nodes)


def before_backward(wrapped: Callable[..., Any], /, roots: Any, *args: Any, **kwargs: Any) -> Any:
    if _awaited:
        for mark, is_divided in list(_marks_behind(roots)):
            _awaited.discard(mark)
            mark.report(is_divided)
    return wrapped(roots, *args, **kwargs)


def _marks_behind(roots: Any) -> Iterator[tuple[_Awaited, bool]]:
    """Each mark that the graph leads to, and whether its output is summed and divided by its count on the way."""
    pending: list[tuple[Any, frozenset[Any], bool]] = [
        (root.grad_fn, frozenset(), False) for root in roots if type(root) is Tensor
    ]
    seen = set()
    while pending:
        node, divisors, is_summed = entry = pending.pop()
        if node is None or entry in seen:
            continue
        seen.add(entry)
        if (mark := node.metadata.get(_MARK)) is not None:
            yield mark, is_summed and mark.count in divisors
            continue
        name = node.name()
        if name.startswith("SumBackward"):
            is_summed = _torch.summed_count(node) == 1
            divisors = divisors if is_summed else frozenset()
        elif name.startswith("DivBackward"):
            divisors |= {_torch.saved_divisor(node)}
        elif not name.startswith(("AddBackward", "MulBackward")):  # which make a weighted total of several losses
            divisors = frozenset()
            is_summed = False
        pending += [(earlier, divisors, is_summed) for earlier, _ in node.next_functions]
