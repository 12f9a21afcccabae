"""The function mode: what Python code sees of a tensor's device, and how it asks for one.

A mode is off while it handles a call. So torch itself only ever sees CPU tensors and CPU devices.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors

from . import _autocast
from ._machine import NO_MACHINE, Machine, device_name
from ._memory import HOST, UNDECIDED, spans_devices, storage_of
from ._operators import tensors_in
from ._transfer import move

_Function = Callable[..., Any]
_handlers: dict[object, _Function] = {}
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, torch.sparse_coo_tensor)
_ARITHMETIC = frozenset(
    getattr(owner, pattern.format(name))
    for owner in (torch, Tensor)
    for name in ("add", "sub", "mul", "div", "truediv", "pow", "lerp", "maximum", "minimum", "where")
    for pattern in ("{}", "{}_", "__{}__", "__i{}__")
    if hasattr(owner, pattern.format(name))
)


class FunctionMode(TorchFunctionMode):
    machine = NO_MACHINE  # later, that of the latest simulation

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        machine = self.machine
        kwargs = kwargs or {}
        if not machine.running:
            return func(*args, **kwargs)
        if types and any(map(spans_devices, types)):
            return NotImplemented
        if (handler := _handlers.get(func)) is not None:
            return handler(machine, func, *args, **kwargs)
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        if (device := _requested_device(machine, func, kwargs)) is not None:
            return _create(machine, device, func, args, {**kwargs, "device": "cpu"})
        return _run(machine, func, args, kwargs)


def _run(machine: Machine, func: _Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.is_autocast_enabled():
        args, kwargs = _autocast.cast_arguments(machine.memory, func, args, kwargs)
    if func in _ARITHMETIC and torch.is_grad_enabled():
        args = _with_scalars_moved(machine, func, args)
    result = func(*args, **kwargs)
    if isinstance(result, (Tensor, tuple, list)):
        _decide(machine, result, args)
    return result


def _requested_device(machine: Machine, func: _Function, kwargs: dict[str, Any]) -> int | None:
    device = kwargs.get("device")
    if device is None and torch._C._len_torch_function_stack() and func in _device_constructors():
        # A default device is a mode too, which torch keeps below all others.
        defaults = [mode.device for mode in _get_current_function_mode_stack() if isinstance(mode, DeviceContext)]
        device = defaults[-1] if defaults else None
    return None if device is None else machine.resolve(device)


def _create(machine: Machine, device: int, func: _Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func not in _FROM_DATA:
        with machine.creating_on(device):
            return func(*args, **kwargs)
    # The result may share memory with the data, so it cannot simply be labelled.
    requires_grad = kwargs.pop("requires_grad", False)
    result = func(*args, **kwargs)
    _decide(machine, result, ())
    result = move(machine, result, device)
    return result.requires_grad_() if requires_grad else result


def _with_scalars_moved(machine: Machine, func: _Function, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A CPU scalar may take part in GPU arithmetic. Moving it there gives its gradient a way back."""
    scalars = [i for i, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad and arg.dim() == 0]
    if not scalars:
        return args
    device_of = machine.memory.device_of
    moved = list(args)
    device = max(map(device_of, tensors_in(args)))
    is_in_place = re.fullmatch(r"__i\w+__|[a-z]+_", func.__name__)
    for position in scalars:
        if device_of(args[position]) == HOST and not (is_in_place and position == 0):
            moved[position] = move(machine, args[position], device)
    return tuple(moved)


def _decide(machine: Machine, result: object, args: tuple[Any, ...]) -> None:
    """Put what torch created on its own on the device of the call's arguments."""
    memory = machine.memory
    with torch._C.DisableTorchFunction():
        for storage in map(storage_of, tensors_in(result)):
            if memory.label(storage) == UNDECIDED:
                labels = [memory.label(storage_of(tensor)) for tensor in tensors_in(args)]
                memory.place(storage, max(labels, default=HOST))


def _handles(*functions: object) -> Callable[[_Function], _Function]:
    def register(handler: _Function) -> _Function:
        _handlers.update(dict.fromkeys(functions, handler))
        return handler

    return register


def _reports(function: object, answer: Callable[[Machine, int], object]) -> None:
    @_handles(function)
    def report(machine: Machine, func: _Function, tensor: Tensor) -> object:
        device = machine.memory.device_of(tensor)
        return func(tensor) if device == HOST else answer(machine, device)


_reports(Tensor.device.__get__, lambda machine, device: machine.devices[device])  # type: ignore[attr-defined]
_reports(Tensor.is_cuda.__get__, lambda machine, device: True)  # type: ignore[attr-defined]
_reports(Tensor.is_cpu.__get__, lambda machine, device: False)  # type: ignore[attr-defined]
_reports(Tensor.get_device, lambda machine, device: device)


@_handles(torch.device, torch._C._nn._parse_to)
def _parse_device(machine: Machine, func: _Function, /, *args: Any, **kwargs: Any) -> Any:
    for name in kwargs.keys() & {"tensor", "other"}:  # the second is `type_as`'s
        args = (kwargs.pop(name),)
    if args and isinstance(args[0], Tensor) and (index := machine.memory.device_of(args[0])) != HOST:
        args = (machine.devices[index], args[0].dtype, *args[1:])
    # A bare index means the accelerator that torch was built for, which may be none.
    if args and type(args[0]) is int:
        args = (f"cuda:{args[0]}", *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = f"cuda:{kwargs['device']}"
    return func(*args, **kwargs)


def parse_to(machine: Machine, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Split the arguments of `Tensor.to` into the device, if any, and the options that matter on the CPU."""
    kwargs = dict(kwargs)
    copy = kwargs.pop("copy", False)
    if len(args) > 2 and type(args[-1]) is type(args[-2]) is bool:
        copy = args[-1]
        args = args[:-1]
    device, dtype, _, memory_format = _parse_device(machine, torch._C._nn._parse_to, *args, **kwargs)
    return device, {"dtype": dtype, "copy": copy, "memory_format": memory_format or torch.preserve_format}


@_handles(Tensor.to, Tensor.type_as)
def _to(machine: Machine, func: _Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    requested, options = parse_to(machine, args, kwargs)
    device = None if requested is None else machine.resolve(requested)
    return func(tensor, *args, **kwargs) if device is None else move(machine, tensor, device, **options)


@_handles(Tensor.cuda)
def _cuda(
    machine: Machine, func: _Function, tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any
) -> Tensor:
    return move(machine, tensor, machine.index(device), **options)


@_handles(Tensor.cpu)
def _cpu(machine: Machine, func: _Function, tensor: Tensor, **options: Any) -> Tensor:
    return move(machine, tensor, HOST, **options)


@_handles(Tensor.type)
def _type(machine: Machine, func: _Function, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    device = machine.memory.device_of(tensor)
    if dtype is None:
        return func(tensor) if device == HOST else func(tensor).replace("torch.", "torch.cuda.")
    if isinstance(dtype, torch.dtype):
        return func(tensor, dtype, *args, **kwargs)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    if ".cuda." not in name:
        return move(machine, func(tensor, dtype), HOST)
    return move(machine, func(tensor, name.replace(".cuda.", ".")), machine.index() if device == HOST else device)


@_handles(Tensor.copy_, Tensor.__setitem__)
def _copy(machine: Machine, func: _Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    def with_way_back(value: Any) -> Any:
        """Move a value ahead of the copy if its gradient will have to return to another device."""
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled() and tensor.is_cpu:
            return move(machine, value, machine.memory.device_of(tensor))
        return value

    return func(tensor, *map(with_way_back, args), **kwargs)


@_handles(Tensor.grad.__set__)  # type: ignore[union-attr]
def _set_grad(machine: Machine, func: _Function, tensor: Tensor, gradient: Any) -> None:
    if isinstance(gradient, Tensor):
        _decide(machine, gradient, (tensor,))
        expected, got = map(machine.memory.device_of, (tensor, gradient))
        if expected != got:
            raise RuntimeError(
                f"attempting to assign a gradient located on {device_name(got)} to a tensor located on "
                f"{device_name(expected)}. Please ensure that the gradient and the tensor are on the same device"
            )
    func(tensor, gradient)


@_handles(Tensor.grad.__get__)  # type: ignore[union-attr]
def _get_grad(machine: Machine, func: _Function, tensor: Tensor) -> Any:
    gradient = func(tensor)
    _decide(machine, gradient, (tensor,))
    return gradient


@_handles(Tensor.numpy, Tensor.__array__)
def _numpy(machine: Machine, func: _Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    device = machine.memory.device_of(tensor)
    if device != HOST and not kwargs.get("force"):
        raise TypeError(
            f"can't convert cuda:{device} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    return func(tensor if device == HOST else move(machine, tensor, HOST), *args, **kwargs)


@_handles(Tensor.__repr__)
def _repr(machine: Machine, func: _Function, tensor: Tensor, /, **kwargs: Any) -> str:
    text: str = func(tensor, **kwargs)
    device = machine.memory.device_of(tensor)
    if device == HOST:
        return text
    return re.sub(r"(?=,\s+(size|dtype|grad_fn|requires_grad)=|\)\Z)", f", device='cuda:{device}'", text, count=1)


@_handles(Tensor.pin_memory)
def _pin_memory(machine: Machine, func: _Function, tensor: Tensor, device: Any = None) -> Tensor:
    if machine.memory.device_of(tensor) != HOST:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    return tensor.clone()


@_handles(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
def _recurrent(machine: Machine, func: _Function, /, *args: Any, **kwargs: Any) -> Any:
    """cuDNN takes only a contiguous state. That follows the steps, and the batch sizes if those are packed."""
    state = args[2] if isinstance(args[3], (list, tuple)) else args[1]
    if torch.backends.cudnn.enabled and machine.memory.device_of(args[0]) != HOST:
        for name, tensor in zip(("hx", "cx"), tensors_in(state), strict=False):
            if not tensor.is_contiguous():
                raise RuntimeError(f"rnn: {name} is not contiguous")
    return _run(machine, func, args, kwargs)


@_handles(torch._pack_padded_sequence, torch._pad_packed_sequence)
def _pack(machine: Machine, func: _Function, /, *args: Any, **kwargs: Any) -> Any:
    data, sizes = func(*args, **kwargs)
    _decide(machine, data, args)
    machine.memory.place(storage_of(sizes), HOST)
    return data, sizes
