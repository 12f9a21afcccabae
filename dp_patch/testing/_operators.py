"""The dispatch mode: it checks the devices of each operator's operands, and labels its results."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from . import _kernels
from ._machine import NO_MACHINE, device_name
from ._memory import HOST, UNDECIDED, spans_devices, storage_of

_COPIES = frozenset({"copy_", "_foreach_copy_"})
# These read only the shape or type of any tensor but the first.
_ONE_OPERAND = frozenset(
    {
        "_has_compatible_shallow_copy_type",
        "_has_same_storage_numel",
        "expand_as",
        "is_same_size",
        "is_set_to",
        "reshape_as",
        "resize_as_",
        "result_type",
        "unflatten_dense_tensors",
        "view_as",
    }
)
_INDEXING = frozenset({"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index", "_unsafe_index_put"})
_HOST_ARGUMENTS = frozenset(
    {"batch_sizes", "input_lengths", "lengths", "scalars", "target_lengths", "targets", "tensor_indices_or_sections"}
)


class _Schema(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    written: frozenset[str]
    may_be_on_host: frozenset[str]


class _Operand(NamedTuple):
    argument: str
    tensor: Tensor
    storage: UntypedStorage | None
    label: int


@functools.cache
def _schema(operator: Any) -> _Schema:
    arguments = operator._schema.arguments
    name = operator._schema.name.removeprefix("aten::")
    return _Schema(
        name,
        tuple(argument.name for argument in arguments),
        frozenset(argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write),
        frozenset({"indices"}) if name in _INDEXING else _HOST_ARGUMENTS,
    )


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)


class OperatorMode(TorchDispatchMode):
    machine = NO_MACHINE  # later, that of the latest simulation

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Nothing is compiled during a simulation, and the guard against it costs time on each operator.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.machine.running:
            return func(*args, **kwargs)
        if types and any(map(spans_devices, types)):
            return NotImplemented
        with torch._C.DisableTorchFunction():
            return self._run(func, args, kwargs)

    def _run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        machine = self.machine
        schema = _schema(operator)
        if schema.name == "set_" and len(args) > 1:
            return operator(*args, **kwargs)
        if schema.name.startswith("_foreach_"):
            return self._run_foreach(operator, schema, args, kwargs)

        operands = list(self._operands(schema, args, kwargs))
        device = machine.thread.destination
        if (requested := kwargs.get("device")) is not None and requested.type == "cuda":
            # TorchScript does not pass through the function mode.
            device = machine.index(requested)
            kwargs = {**kwargs, "device": torch.device("cpu")}
        if device is None:
            device = self._common_device(schema, operands)
        elif schema.name in ("_to_copy", "to"):
            self._record_copy(operands[0], device)

        result = _kernels.run(machine, device, operator, args, kwargs)
        if schema.name == "lift_fresh":
            # Under a function mode that is still in place, this is `from_numpy` or a legacy constructor.
            if operands[0].label == HOST and not torch._C._len_torch_function_stack():
                machine.memory.place(operands[0].storage, UNDECIDED)
        else:
            self._label(schema, operands, result, device)
        return result

    def _run_foreach(self, operator: Any, schema: _Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Each position in the lists is an operation of its own, with its own device."""
        lists = [value for value in args if isinstance(value, list)]
        rows = []
        for position in range(min(map(len, lists))):
            items = tuple(value[position] if isinstance(value, list) else value for value in args)
            rows.append(list(self._operands(schema, items, kwargs)))
        devices = [self._common_device(schema, row) for row in rows]
        written = args[0] if "self" in schema.written else []
        versions = [(tensor, tensor._version) for tensor in written if not tensor.is_inference()]
        result = _kernels.run(self.machine, max(devices, default=HOST), operator, args, kwargs)
        # These operators leave the version bump to their inner calls, which skip it below a dispatch mode.
        torch.autograd.graph.increment_version([tensor for tensor, version in versions if tensor._version == version])
        for position, (row, device) in enumerate(zip(rows, devices, strict=True)):
            self._label(schema, row, result[position] if result else None, device)
        return result

    def _operands(self, schema: _Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[_Operand]:
        for argument, value in (*zip(schema.arguments, args, strict=False), *kwargs.items()):
            for tensor in tensors_in(value):
                storage = storage_of(tensor)
                yield _Operand(argument, tensor, storage, self.machine.memory.label(storage))

    def _common_device(self, schema: _Schema, operands: list[_Operand]) -> int:
        """The device that an operator runs on. It raises as CUDA would if there are two."""
        if not operands:
            return UNDECIDED
        first = operands[0]
        if len(operands) == 1 or schema.name in _ONE_OPERAND:
            return first.label
        if schema.name in _COPIES:
            device = operands[1].label if first.label == UNDECIDED else first.label
            self._record_copy(operands[1], device)
            return device

        device = UNDECIDED
        for operand in operands:
            if operand.label in (device, UNDECIDED) or self._is_exempt(schema, operand):
                continue
            if device != UNDECIDED:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    f"{device_name(device)} and {device_name(operand.label)}! "
                    f"(when checking argument for argument {operand.argument} in method {schema.name})"
                )
            device = operand.label
        if device == UNDECIDED and all(operand.label == HOST for operand in operands):
            return HOST
        return device

    @staticmethod
    def _is_exempt(schema: _Schema, operand: _Operand) -> bool:
        if operand.label != HOST or operand.argument in schema.written:
            return False
        return operand.storage is None or operand.tensor.dim() == 0 or operand.argument in schema.may_be_on_host

    def _record_copy(self, source: _Operand, device: int) -> None:
        tensor = source.tensor
        parts = (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,)
        self.machine.memory.record_copy(source.label, device, sum(part.nbytes for part in parts))

    def _label(self, schema: _Schema, operands: list[_Operand], result: object, device: int) -> None:
        place = self.machine.memory.place
        known = {operand.storage._cdata: operand.label for operand in operands if operand.storage is not None}
        for tensor in tensors_in(result):
            storage = storage_of(tensor)
            if storage is not None and storage._cdata not in known:
                place(storage, device)
        for operand in operands if schema.written else ():
            if operand.argument in schema.written:
                # A write can also resize the storage, or give a sparse tensor a new one.
                place(storage_of(operand.tensor), device if operand.label == UNDECIDED else operand.label)
