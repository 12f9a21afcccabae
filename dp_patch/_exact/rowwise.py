"""Functions of which the user has declared that they treat rows independently. They run on each device's part."""

import copy
import functools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dp_patch import _torch
from dp_patch._common.arguments import map_arguments, tensors_among
from dp_patch._common.values import rebuild
from dp_patch._common.walk import zip_items
from dp_patch._exact import entries
from dp_patch._exact.scope import CallScope, current_scope, paused
from dp_patch._sharded import randomness
from dp_patch._sharded.gradients import rows_like
from dp_patch._sharded.partition import Partition, partition_of
from dp_patch._sharded.scope import Scope
from dp_patch._sharded.tensor import from_parts, live, map_operands, parts_of, whole_of

Function = TypeVar("Function", bound=Callable[..., Any])

_declared: "weakref.WeakSet[type]" = weakref.WeakSet()


def rowwise(function: Function) -> Function:
    """Declare that a function treats the rows of its tensors independently. It also serves as a decorator.

    An exact call then runs it on each device's part, instead of gathering the batch for it. Elsewhere nothing changes.
    Rows lie along the first axis, or along the wrapper's ``dim``. Each tensor argument with that many rows is split,
    except for the model's parameters and buffers. The others go whole to every device.

    Args:
        function: a callable, or a subclass of ``torch.autograd.Function``.

    Raises:
        TypeError: for anything else, and for a module.

    Example:
        >>> fused_gelu = dp_patch.rowwise(my_kernels.fused_gelu)
    """
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        _declared.add(function)
        return function
    if isinstance(function, nn.Module) or (isinstance(function, type) and issubclass(function, nn.Module)):
        raise TypeError("dp_patch.rowwise() takes a function, not a module. Put it on the module's forward instead.")
    if not callable(function):
        raise TypeError(
            f"dp_patch.rowwise() takes a function or a torch.autograd.Function, not a {type(function).__name__}."
        )
    return functools.update_wrapper(_Rowwise(_call, function), function, updated=())  # type: ignore[return-value]


def is_declared(function: type) -> bool:
    return function in _declared


class _Rowwise(functools.partial[Any]):
    """A partial, so that replicas follow a method inside it. It is pickled as the function that it stands for."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self.args[0], types.FunctionType)
        return types.MethodType(self, instance) if binds else self

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        device_0: Any = sys.modules.get(self.__module__)
        if name and functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), device_0) is self:
            return name  # as a decorator, it has taken the function's name
        return operator.getitem, (self.args, 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return rowwise(copy.deepcopy(self.args[0], memo))

    def __prepare_scriptable__(self) -> Any:
        return self.args[0]


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not live and not isinstance(current_scope(), CallScope):
        return function(*args, **kwargs)
    return run(function, getattr(function, "__name__", type(function).__name__), args, kwargs)


def run(function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    scope = current_scope()
    with paused():
        tensors = tensors_among((args, kwargs))
        sharing = None if _torch.is_transforming() else _sharing_of(tensors, scope)
        if sharing is not None:
            return _on_parts(function, name, (args, kwargs), tensors, scope, *sharing)
    return entries.run_whole(name, function, args, kwargs)


def _sharing_of(tensors: Sequence[Tensor], scope: Scope) -> tuple[int, Partition] | None:
    """The axis of the rows, and their partition. Where a tensor happens to be split must not decide what a row is."""
    splitter = scope.splitter if isinstance(scope, CallScope) else None
    dim = splitter.dim if splitter else 0
    spread = list(filter(None, map(parts_of, tensors)))
    if spread:
        lead = max(spread, key=lambda parts: parts.shape.numel())
        is_batch_first = lead.axis == 0 and splitter is not None and splitter.batch_in(lead.partition.total)
        return (lead.axis, lead.partition) if lead.axis == dim % len(lead.shape) or is_batch_first else None
    for tensor in tensors if splitter else ():
        has_rows = -tensor.ndim <= dim < tensor.ndim and not scope.is_weight(tensor)
        if splitter and has_rows and tensor.device == splitter.devices[0] and tensor.shape[dim] in splitter.lengths:
            return dim % tensor.ndim, splitter.partition_for(tensor.shape[dim])
    return None


def _on_parts(
    function: Callable[..., Any],
    name: str,
    given: Any,
    tensors: Sequence[Tensor],
    scope: Scope,
    axis: int,
    partition: Partition,
) -> Any:
    pieces = {id(tensor): _Pieces(tensor, scope, axis, partition) for tensor in tensors}
    results = []
    with randomness.independent_draws(partition):
        for index, device in enumerate(partition.places):
            args, kwargs = map_arguments(lambda own, index=index: pieces[id(own)].tensors[index], given)  # type: ignore[misc]
            with getattr(torch, device.type).device(device.index), _OnDevice(scope, partition, index):
                results.append(function(*args, **kwargs))
    for own in pieces.values():
        own.write_back(name, results)
    return _joined(results, name, axis, partition, list(pieces.values()))


class _Pieces:
    """What each part gets of one argument."""

    def __init__(self, tensor: Tensor, scope: Scope, axis: int, partition: Partition) -> None:
        self.given, self._scope, self._axis = tensor, scope, axis
        parts = parts_of(tensor)
        self._has_rows = tensor.shape[axis : axis + 1] == (partition.total,) and not scope.is_weight(tensor)
        self._are_copies = not (parts and parts.axis == axis and parts.partition is partition)
        if not self._are_copies:
            self.tensors = rows_like(tensor, axis, partition)
        elif self._has_rows:
            rows = whole_of(tensor).split_with_sizes(partition.sizes, axis)
            places = [tensor.device] * len(rows) if tensor.is_cpu else partition.places
            self.tensors = [own.to(device, copy=True) for own, device in zip(rows, places, strict=True)]
        elif tensor.is_cpu:
            self.tensors = [tensor] * len(partition.ranks)
        else:
            self.tensors = list(map(scope.copies(whole_of(tensor), partition).__getitem__, partition.ranks))
        self._versions = _torch.versions(self.tensors)

    def write_back(self, name: str, results: Sequence[Any]) -> None:
        if not self._are_copies:
            return
        was_edited = _torch.versions(self.tensors) != self._versions
        if was_edited and not self._has_rows:
            raise RuntimeError(
                f"dp_patch: {name} is declared rowwise, but edited an argument that all rows share, of shape "
                f"{tuple(self.given.shape)}. Make that edit outside it, or remove the declaration."
            )
        # A native kernel writes past the version counter, and inference tensors have none.
        whole = whole_of(self.given)
        if self._has_rows and (was_edited or not whole.requires_grad) and 0 not in whole.stride():
            rows = torch.cat([own.to(whole.device) for own in self.tensors], self._axis)
            with torch.inference_mode(whole.is_inference()):
                (whole if was_edited else whole.data).copy_(rows)
            self._scope.note_write([whole])


def _joined(results: Sequence[Any], name: str, axis: int, partition: Partition, pieces: Sequence[_Pieces]) -> Any:
    first = results[0]
    if isinstance(first, Tensor):
        for own in pieces:
            if all(result is piece for result, piece in zip(results, own.tensors, strict=True)):
                return own.given
        if first.ndim > axis and len({(*own.shape[:axis], *own.shape[axis + 1 :]) for own in results}) == 1:
            return _rows_joined(results, axis, partition, pieces)
        problem = f"tensors of shapes {[tuple(own.shape) for own in results]}, which are no rows along axis {axis}"
    elif (columns := zip_items(results)) is not None:
        return rebuild(first, [_joined(column, name, axis, partition, pieces) for column in columns.values()])
    elif all(own is first or (own == first) is True for own in results):
        return first
    else:
        problem = f"different values, {results[0]!r:.40} and {results[-1]!r:.40}"
    raise RuntimeError(
        f"dp_patch: {name} is declared rowwise, but the devices' parts gave {problem}. Return a value for each row and "
        "reduce it outside, or remove the declaration."
    )


def _rows_joined(results: Sequence[Tensor], axis: int, partition: Partition, pieces: Sequence[_Pieces]) -> Tensor:
    sizes = tuple(own.shape[axis] for own in results)
    if 0 in sizes or tuple(own.device for own in results) != partition.places:
        return torch.cat([own.to("cpu" if results[0].is_cpu else partition.device_0) for own in results], axis)
    own_partition = partition if sizes == partition.sizes else partition_of(partition.devices, partition.ranks, sizes)
    result = from_parts(results, axis, own_partition)
    for own in pieces:
        if (parts := parts_of(own.given)) and results[0].is_set_to(parts.tensors[0]):
            parts.add_view(result._parts, Tensor.detach, detached=True)
    return result


class _OnDevice(TorchFunctionMode):
    """Gives a part the copies of the weights that the function reaches by other ways than its arguments."""

    def __init__(self, scope: Scope, partition: Partition, index: int) -> None:
        super().__init__()
        self._scope, self._partition, self._rank = scope, partition, partition.ranks[index]

    def local(self, tensor: Tensor) -> Tensor:
        if self._rank and self._scope.is_weight(tensor) and tensor.device == self._partition.device_0:
            return self._scope.copies(tensor, self._partition)[self._rank]
        return tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_operands(self.local, (args, kwargs or {}))
        return func(*args, **kwargs)


def on_this_device(args: Sequence[Any]) -> Any:
    """Inside a rowwise function, the arguments of a call that no mode sees."""
    mode = next((mode for mode in _torch.function_modes() if type(mode) is _OnDevice), None)
    if mode is None:
        return args
    _torch.remove_function_mode(mode)
    try:
        return map_operands(mode.local, args)
    finally:
        _torch.push_function_mode(mode)
