"""Running what has been declared rowwise on each device's part, and joining its results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dp_patch import _torch
from dp_patch._common.arguments import map_arguments, tensors_among
from dp_patch._common.values import rebuild
from dp_patch._common.walk import zip_items
from dp_patch._exact import entries
from dp_patch._exact.common_tensors import CommonTensors, PartTensors
from dp_patch._exact.scope import CallScope, current_scope, paused
from dp_patch._exact.twins import Twins, can_have_twins
from dp_patch._sharded import randomness, subclasses
from dp_patch._sharded.gradients import rows_like
from dp_patch._sharded.partition import Partition
from dp_patch._sharded.scope import Scope
from dp_patch._sharded.table import RULES
from dp_patch._sharded.tensor import from_parts, map_operands, operands_in, parts_of, uncovered, whole_of

_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


def call_on_rows(
    function: Callable[..., Any], name: str, args: Any, kwargs: Any, module: nn.Module | None = None
) -> Any:
    """Call a declared function on each device's rows, or on whole tensors if there are no rows to share out.

    Args:
        module: whose forward the function is. Each part gets a twin of it.
    """
    scope = current_scope()
    with paused():
        given, tensors = (args, kwargs), tensors_among((args, kwargs))
        sharing = None if _torch.is_transforming() else _sharing_of(list(map(uncovered, tensors)), scope)
        if sharing is not None and (module is None or can_have_twins(module)):
            return _on_parts(function, name, module, given, tensors, scope, *sharing)
    return entries.run_whole(name, function, args, kwargs, code=_code_of(function, module))


def _code_of(function: Any, module: nn.Module | None) -> object:
    """What stays the same from call to call, as a bound method does not."""
    return getattr(function, "__self__", function) if module is None else module


def _sharing_of(tensors: Sequence[Tensor], scope: Scope) -> tuple[int, Partition] | None:
    """The axis of the rows, and their partition. Where a tensor happens to be split must not decide what a row is."""
    splitter = scope.splitter if isinstance(scope, CallScope) else None
    dim = splitter.dim if splitter else 0
    spread = [parts for parts in map(parts_of, tensors) if parts and not parts.partition.is_one_sample]
    if spread:
        lead = max(spread, key=lambda parts: parts.shape.numel())
        is_batch_first = lead.axis == 0 and splitter is not None and splitter.batch_in(lead.partition.total)
        if lead.axis != dim % len(lead.shape) and not is_batch_first:
            return None
        # As for a plain batch below, so that the function's draws do not depend on how its operands lie.
        is_batch = (
            splitter is not None
            and lead.partition.total in splitter.lengths
            and lead.partition.devices == splitter.devices
        )
        return lead.axis, splitter.partition_for(lead.partition.total) if splitter and is_batch else lead.partition
    if splitter is None:
        return None
    for tensor in tensors:
        has_rows = -tensor.ndim <= dim < tensor.ndim and not scope.is_weight(tensor)
        if has_rows and tensor.device == splitter.devices[0] and tensor.shape[dim] in splitter.lengths:
            return dim % tensor.ndim, splitter.partition_for(tensor.shape[dim])
    return None


def _on_parts(
    function: Callable[..., Any],
    name: str,
    module: nn.Module | None,
    given: Any,
    tensors: Sequence[Tensor],
    scope: Scope,
    axis: int,
    partition: Partition,
) -> Any:
    if isinstance(scope, CallScope):
        scope.weights.expose()
    pieces = {id(tensor): _Pieces(tensor, scope, axis, partition) for tensor in tensors}

    def rows_of(stored: Tensor) -> Sequence[Tensor]:
        if id(stored) not in pieces:
            pieces[id(stored)] = _Pieces(stored, scope, axis, partition)
        return pieces[id(stored)].shown

    common = CommonTensors(scope, partition)
    twins = None if module is None else Twins(module, scope, axis, partition, common, rows_of)

    def on_part(index: int, numbers: randomness.Numbers) -> Any:
        device = partition.places[index]
        args, kwargs = map_arguments(lambda tensor: pieces[id(tensor)].shown[index], given)
        local = function if twins is None else twins.local(function, index)
        with getattr(torch, device.type).device(device.index), _OnDevice(scope, partition, common, index, numbers):
            if index or not isinstance(scope, CallScope):
                return local(*args, **kwargs)
            result, amount = scope.log.tally(_code_of(function, module), (args, kwargs), lambda: local(*args, **kwargs))
        amount = amount * partition.total // partition.sizes[0]
        scope.note_work(amount, partition)
        read = sum(piece.numel() * piece.element_size() for own in pieces.values() for piece in own.tensors)
        scope.note_operator(read, amount, is_half=tensors[0].dtype.itemsize <= 2)
        return result

    results = randomness.draw_in_users_code(partition, on_part)
    for argument in pieces.values():
        argument.write_back(name, common)
    common.write_back(name)
    result = _joined(results, name, axis, partition, list(pieces.values()))
    if twins is not None:
        wholes = {id(parts.tensors[0]): tensor for tensor in tensors_among(result) if (parts := parts_of(tensor))}
        twins.write_back(name, wholes | {id(argument.shown[0]): argument.given for argument in pieces.values()})
    return result


class _Pieces:
    """What each part gets of one argument.

    Attributes:
        plain, tensors: the argument and its pieces, without their subclass.
        shown: the pieces with it.
    """

    def __init__(self, tensor: Tensor, scope: Scope, axis: int, partition: Partition) -> None:
        self.given, self._scope, self._axis = tensor, scope, axis
        self.plain = tensor = uncovered(tensor) if scope.is_weight(tensor) else subclasses.without_class(tensor)
        parts = parts_of(tensor)
        self._has_rows = tensor.shape[axis : axis + 1] == (partition.total,) and not scope.is_weight(tensor)
        self._are_copies = not (parts and parts.axis == axis and parts.partition is partition)
        if not self._are_copies:
            self.tensors = rows_like(tensor, axis, partition)
        elif self._has_rows:
            rows = whole_of(tensor).split_with_sizes(partition.sizes, axis)
            places = [tensor.device] * len(rows) if tensor.is_cpu else partition.places
            self.tensors = [part.to(device, copy=True) for part, device in zip(rows, places, strict=True)]
        elif tensor.is_cpu:
            self.tensors = [tensor] * len(partition.ranks)
        else:
            self.tensors = list(map(scope.copies(whole_of(tensor), partition).__getitem__, partition.ranks))
        self._as_given = PartTensors.of(self.tensors)
        self.shown = [subclasses.dressed_like(self.given, piece) for piece in self.tensors]

    def write_back(self, name: str, common: CommonTensors) -> None:
        """Pass the function's edits of the pieces on to the argument, if they were copies of it."""
        if not self._are_copies:
            return
        was_edited = common.was_edited(self._as_given)
        if was_edited and not self._has_rows:
            raise RuntimeError(
                f"dp_patch: {name} is declared rowwise, but edited an argument that all rows share, of shape "
                f"{tuple(self.given.shape)}. Make that edit outside it, or remove the declaration."
            )
        # A native kernel writes past the version counter, and inference tensors have none.
        whole = whole_of(self.plain)
        if self._has_rows and (was_edited or not whole.requires_grad) and 0 not in whole.stride():
            rows = torch.cat([piece.to(whole.device) for piece in self.tensors], self._axis)
            with torch.inference_mode(whole.is_inference()):
                was_counted = _torch.versions(self.tensors) != self._as_given.versions
                (whole if was_counted else whole.data).copy_(rows)
            self._scope.note_write([whole])


def _joined(results: Sequence[Any], name: str, axis: int, partition: Partition, pieces: Sequence[_Pieces]) -> Any:
    """Join what the function has returned for each part into one result."""
    first = results[0]
    if isinstance(first, Tensor):
        for argument in pieces:
            if all(result is piece for result, piece in zip(results, argument.shown, strict=True)):
                return argument.given
        if first.ndim > axis and len({(*result.shape[:axis], *result.shape[axis + 1 :]) for result in results}) == 1:
            rows = _rows_joined(list(map(subclasses.without_class, results)), axis, partition, pieces)
            return subclasses.dressed_like(first, rows)
        problem = (
            f"tensors of shapes {[tuple(result.shape) for result in results]}, which are no rows along axis {axis}"
        )
    elif (columns := zip_items(results)) is not None:
        return rebuild(first, [_joined(column, name, axis, partition, pieces) for column in columns.values()])
    elif all(result is first or (result == first) is True for result in results):
        return first
    else:
        problem = f"different values, {results[0]!r:.40} and {results[-1]!r:.40}"
    raise RuntimeError(
        f"dp_patch: {name} is declared rowwise, but the devices' parts gave {problem}. Return a value for each row and "
        "reduce it outside, or remove the declaration."
    )


def _rows_joined(results: Sequence[Tensor], axis: int, partition: Partition, pieces: Sequence[_Pieces]) -> Tensor:
    sizes = tuple(part.shape[axis] for part in results)
    if 0 in sizes or tuple(part.device for part in results) != partition.places:
        return torch.cat([part.to("cpu" if results[0].is_cpu else partition.device_0) for part in results], axis)
    new_partition = partition if sizes == partition.sizes else partition.dealer.partition(partition.ranks, sizes)
    result = from_parts(results, axis, new_partition)
    for argument in pieces:
        if (parts := parts_of(argument.plain)) and results[0].is_set_to(parts.tensors[0]):
            parts.add_view(result._parts, Tensor.detach, detached=True)
    return result


class _OnDevice(TorchFunctionMode):
    """Gives a part the copies of the weights that the function reaches by other ways than its arguments."""

    def __init__(
        self, scope: Scope, partition: Partition, common: CommonTensors, index: int, numbers: randomness.Numbers
    ) -> None:
        super().__init__()
        self._numbers = numbers
        self._scope, self._partition, self._common, self._index = scope, partition, common, index
        self._elsewhere = None if partition.places[index] == partition.device_0 else partition.device_0

    def local(self, tensor: Tensor) -> Tensor:
        if not self._scope.is_weight(tensor) or tensor.device != self._partition.device_0:
            return tensor
        copies = self._common.copies_of(tensor)  # also for the first part, which may be about to edit it
        return tensor if self._index == self._partition.ranks[self._index] == 0 else copies[self._index]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The compiler traces this method. It must see nothing of ours, unless an operand is on the wrong device.
        if _torch.is_compiling() and not any(
            tensor.device == self._elsewhere for tensor in operands_in((args, kwargs))
        ):
            return func(*args, **(kwargs or {}))
        return self._run(func, args, kwargs or {})

    @_torch.hidden_from_compiler
    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_operands(self.local, (args, kwargs))
        if _torch.is_seeded(func) or (func in RULES and RULES[func].is_random):
            with self._numbers.for_operator():
                return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if func == _GET_DATA:
            self._common.note_alias(result)
        return result


def on_this_device(args: Sequence[Any]) -> Any:
    """Inside a rowwise function, swap weights for this part's copies, for a call that no mode sees."""
    mode = next((mode for mode in _torch.function_modes() if type(mode) is _OnDevice), None)
    if mode is None:
        return args
    _torch.remove_function_mode(mode)
    try:
        return map_operands(mode.local, args)
    finally:
        _torch.push_function_mode(mode)
