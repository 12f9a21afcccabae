"""Running what has been declared rowwise on each device's part."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dp_patch import _torch
from dp_patch._common.arguments import Arguments, map_arguments, tensors_among
from dp_patch._common.values import has_axis
from dp_patch._exact import entries, part_modules
from dp_patch._exact.part_values import PartValues
from dp_patch._exact.scope import CallScope, current_scope, paused
from dp_patch._sharded import randomness
from dp_patch._sharded.operands import Function, find, is_dense, map_operands
from dp_patch._sharded.partition import Partition, Tensors
from dp_patch._sharded.scope import Scope
from dp_patch._sharded.table import RULES
from dp_patch._sharded.tensor import parts_of, uncovered
from dp_patch._transport.copies import bytes_in

_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


def call_on_rows(function: Function, name: str, arguments: Arguments, module: nn.Module | None = None) -> Any:
    """Call a declared function on each device's rows, or on whole tensors if there are no rows to share out.

    Args:
        module: whose forward the function is. Each part gets a copy of it.
    """
    scope = current_scope()
    # What stays the same from call to call, as a bound method does not.
    code = getattr(function, "__self__", function) if module is None else module
    with paused():
        tensors = tensors_among(arguments)
        sharing = _sharing_of(tensors, scope)
        members = [] if module is None else part_modules.members_to_copy(module)
    if sharing is None or members is None:
        return entries.run_whole(name, function, arguments, code=code)

    axis, partition = sharing
    values = PartValues(name, scope, axis, partition)
    copies: list[part_modules.ModuleCopies] = []

    def run_part(index: int, numbers: randomness.Numbers) -> Any:
        device = partition.places[index]
        local = copies[index].local(function) if copies else function
        given = map_arguments(lambda tensor: values.for_parts(tensor, is_argument=True)[index], arguments)
        with _torch.on_device(device), _OnDevice(values, index, numbers):
            if index:
                return given.pass_to(local)
            result, amount = scope.log.tally(code, local, given)
        # The first part's work stands for that of all.
        is_half = tensors[0].dtype.itemsize <= 2
        scope.log.add_operator(bytes_in(tensors), amount * partition.total // partition.sizes[0], is_half, partition)
        return result

    with paused():
        try:
            for tensor in tensors:
                values.for_parts(tensor, is_argument=True)
            if members:
                copies += [part_modules.ModuleCopies(members, values, index) for index in range(len(partition.ranks))]
            results = randomness.draw_in_users_code(partition, run_part)
        finally:
            if isinstance(scope, CallScope):
                scope.weights.expose()
        values.write_back()
        result = values.joined(results)
        part_modules.write_back(members, copies, values)
        return result


def _sharing_of(tensors: Tensors, scope: Scope) -> tuple[int, Partition] | None:
    """The axis of the rows, and their partition. Where a tensor happens to be split must not decide what a row is."""
    if _torch.is_transforming() or not all(map(is_dense, tensors)):
        return None
    splitter = scope.splitter
    dim = splitter.dim if splitter else 0
    spread = [parts for parts in map(parts_of, map(uncovered, tensors)) if parts and not parts.partition.is_one_sample]
    if spread:
        lead = max(spread, key=lambda parts: parts.shape.numel())
        partition = lead.partition
        is_batch_first = lead.axis == 0 and splitter and splitter.batch_in(partition.total)
        if lead.axis != dim % len(lead.shape) and not is_batch_first:
            return None
        # As for a plain batch below, so that the function's draws do not depend on how its operands lie.
        if splitter and partition.total in splitter.lengths and partition.devices == splitter.devices:
            partition = splitter.partition_for(partition.total)
        return lead.axis, partition
    for tensor in tensors:
        has_rows = has_axis(tensor, dim) and not scope.is_weight(tensor)
        if splitter and has_rows and tensor.device == splitter.devices[0] and tensor.shape[dim] in splitter.lengths:
            return dim % tensor.ndim, splitter.partition_for(tensor.shape[dim])
    return None


class _OnDevice(TorchFunctionMode):
    """Gives a part its random numbers, and the weights that the function reaches by other ways than its arguments."""

    def __init__(self, values: PartValues, index: int, numbers: randomness.Numbers) -> None:
        self._values = values
        self._index = index
        self._numbers = numbers
        self._device_0 = values.partition.device_0
        self._is_elsewhere = values.partition.ranks[index] > 0

    def local(self, tensor: Tensor) -> Tensor:
        if not self._values.scope.is_weight(tensor) or tensor.device != self._device_0:
            return tensor
        copies = self._values.for_parts(tensor)  # also for the first part, which may be about to edit it
        return copies[self._index] if self._index or self._is_elsewhere else tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The compiler traces this method. It must see nothing of ours, unless an operand is on the wrong device.
        if _torch.is_compiling():
            devices = [tensor.device for tensor in find((args, kwargs), Tensor)]
            if not (self._is_elsewhere and self._device_0 in devices):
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
            self._values.data_aliases.append(result)
        return result


def on_this_device(args: Sequence[Any]) -> Any:
    """Inside a rowwise function, swap weights for this part's copies, for a call that no mode sees."""
    mode = _torch.function_mode_of(_OnDevice)
    if mode is None:
        return args
    with _torch.without_function_mode(mode):
        return map_operands(mode.local, args)
