"""What sees a thread's operators: function modes, dispatch modes and ``torch.func`` transforms."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _device, _python_dispatch

_C: Any = torch._C
Context = contextlib.AbstractContextManager[Any]
_Mode = TypeVar("_Mode")
natively: Callable[[], Context] = _C.DisableTorchFunction
asking_subclasses: Callable[[], Context] = _C._EnableTorchFunction
# For kernels on tensors of our own. It spares them autograd's bookkeeping, which grad mode alone does not.
below_autograd: Callable[[], Context] = _C._AutoDispatchBelowADInplaceOrView
above_autograd = torch.overrides.enable_reentrant_dispatch
SET_GRAD_MODE = _C._set_grad_enabled  # which a function mode sees, as if it were an operator
DispatchMode: Any = _python_dispatch.TorchDispatchMode
outside_dispatch_modes: Callable[[], Context] = _python_dispatch._disable_current_modes


class WatchingMode(DispatchMode):  # type: ignore[misc]
    """Shows each of this thread's kernels to :meth:`note`, and changes nothing. Compiled code stays compiled."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first kernel would import the compiler, which takes seconds

    def note(self, name: str, args: Sequence[Any], result: Any) -> None:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(has_own_dispatch, types)):
            return NotImplemented
        with natively():
            if not isinstance(func, torch._ops.OpOverload):
                return func(*args, **kwargs)
            if torch.is_inference_mode_enabled() and _is_composite(func):  # which autograd would have taken apart
                with self:
                    return func._op_dk(_COMPOSITE, *args, **kwargs)
            result = func(*args, **kwargs)
            self.note(func.overloadpacket.__name__, args, result)
        return result


_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd


@functools.cache
def _is_composite(operator: Any) -> bool:
    """Whether it consists of other operators, and has no kernel of its own."""
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return bool(_C._dispatch_has_kernel(operator.name()) and has(_COMPOSITE) and not (has("CUDA") or has("CPU")))


def overrides_torch_function(kind: Any) -> bool:
    return kind.__torch_function__ is not nn.Parameter.__torch_function__


def has_own_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def function_modes() -> list[Any]:
    """This thread's ``TorchFunctionMode`` objects, from the bottom. One that is handling a call is not among them."""
    return list(map(_C._get_function_stack_at, range(_C._len_torch_function_stack())))


dispatch_modes: Callable[[], list[Any]] = _python_dispatch._get_current_dispatch_mode_stack


def function_mode_of(kind: type[_Mode]) -> _Mode | None:
    """The innermost of them that has this class."""
    for mode in reversed(function_modes()):
        if type(mode) is kind:
            return mode
    return None


push_function_mode: Callable[[object], None] = _C._push_on_torch_function_stack


@contextlib.contextmanager
def without_function_mode(mode: object) -> Iterator[None]:
    """For a block that it must not see. None stands for no mode."""
    try:
        remove_function_mode(mode)
        yield
    finally:
        if mode is not None:
            push_function_mode(mode)


def remove_function_mode(mode: object) -> None:
    """Wherever it stands: ``set_default_device`` may have left a mode above it."""
    modes = function_modes()
    if mode in modes:
        above = [_C._pop_torch_function_stack() for _ in modes[modes.index(mode) :]][:-1]
        for other in reversed(above):
            push_function_mode(other)


def modes_of_the_program() -> list[Any]:
    """This thread's function and dispatch modes, without ours and the one behind ``set_default_device``."""
    modes = function_modes() + dispatch_modes()
    return [mode for mode in modes if not type(mode).__module__.startswith(("dp_patch.", _device.__name__))]


def default_device() -> torch.device | None:
    """The one that this thread has set, if any."""
    return next((mode.device for mode in reversed(function_modes()) if type(mode) is _device.DeviceContext), None)


@contextlib.contextmanager
def with_default_device(device: torch.device) -> Iterator[None]:
    """For this thread alone. torch's own context manager also sets a global."""
    mode = _device.DeviceContext(device)
    try:
        push_function_mode(mode)
        yield
    finally:
        remove_function_mode(mode)


def is_transforming() -> bool:
    """Whether this thread is inside a ``torch.func`` transform, or computes forward-mode derivatives."""
    return _C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0  # type: ignore[no-any-return]


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    layers = []
    try:
        while _C._are_functorch_transforms_active():
            layers.append(_C._functorch.pop_dynamic_layer_stack())
        yield
    finally:
        for layer in reversed(layers):
            _C._functorch.push_dynamic_layer_stack(layer)


def has_outlived_transform(tensor: Tensor) -> bool:
    """Whether this is a ``torch.func`` transform's wrapper around a tensor, and the transform has ended."""
    return _C._functorch.is_functorch_wrapped_tensor(tensor) and not _C._are_functorch_transforms_active()


def without_transforms(tensor: Tensor) -> Tensor | None:
    """The tensor inside such wrappers. None for one that ``vmap`` has batched, which has no value outside it."""
    while has_outlived_transform(tensor):
        if _C._functorch.is_batchedtensor(tensor):
            return None
        if _C._functorch.is_functionaltensor(tensor):
            torch._sync(tensor)  # type: ignore[no-untyped-call]  # edits of its base may be pending
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


# The functions with which `torch.func` wraps the tensors that it is given, or writes back to them.
TRANSFORM_ENTRIES = (
    "torch._functorch.vmap:_add_batch_dim",
    "torch._functorch.eager_transforms:_wrap_for_grad",
    "torch._functorch.eager_transforms:_maybe_wrap_functional_tensor",
    "torch._functorch.eager_transforms:_propagate_functional_input_mutation",
)


def outside_inference_mode(grad: bool) -> Context:
    """For tensors that may outlive the call, and so must be fit for training."""
    if torch.is_inference_mode_enabled():
        return _leave_inference_mode(grad)
    return contextlib.nullcontext() if torch.is_grad_enabled() == grad else torch.set_grad_enabled(grad)


@contextlib.contextmanager
def _leave_inference_mode(grad: bool) -> Iterator[None]:
    with torch.inference_mode(False), torch.set_grad_enabled(grad):
        yield


# For a view that has to lead back to its base in the graph, in whatever mode it is made.
keeping_history = functools.partial(_leave_inference_mode, grad=True)


@functools.cache
def arguments_of(operator: Any) -> tuple[list[str], list[str]]:
    """The names of all its arguments, and of those that it writes to."""
    arguments = operator._schema.arguments if hasattr(operator, "_schema") else ()
    names = [own.name for own in arguments]
    written = [own.name for own in arguments if own.alias_info and own.alias_info.is_write]
    return names, written
