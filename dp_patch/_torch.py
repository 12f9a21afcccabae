"""Every private or version-dependent name of torch that dp_patch uses, and the check that they exist and work."""

import contextlib
import contextvars
import functools
import importlib
import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _device, _python_dispatch

from dp_patch import _python

PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
FORMER_PARAMETERS = "_former_parameters"
NON_PERSISTENT = "_non_persistent_buffers_set"
IS_REPLICA = "_is_replica"
STATE_METADATA = "_metadata"
# The beginnings of names by which torch and accelerate tell what they have done to this very module.
OWN_MARKS = (
    IS_REPLICA,
    FORMER_PARAMETERS,
    "_orig_mod",
    "_torchdynamo",
    "_is_accelerate",
    "_original_forward",
    "_hf_hook",
)
APPLY, REPLICATE = "_apply", "_replicate_for_data_parallel"
FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
HOOKS = tuple(name for name, value in vars(nn.Module()).items() if "_hooks" in name and isinstance(value, dict))
# An RNN derives these from its own weights, so they describe one device only.
FLAT_WEIGHTS = frozenset({"_flat_weights", "_flat_weights_names", "_flat_weight_refs"})

_PARALLEL = "torch.nn.parallel.data_parallel"
# Programs rebind the name, in any of its places, to a subclass of their own.
DataParallel: Any = next(
    (kind for kind in getattr(sys.modules[_PARALLEL], "DataParallel", object).__mro__ if kind.__module__ == _PARALLEL),
    None,
)

_SCRIPT_MODULE: Any = getattr(getattr(torch, "jit", None), "ScriptModule", ())  # newer releases have no TorchScript

_AUTOCAST_TAKES_DEVICE = hasattr(torch, "get_autocast_dtype")
_MODULE_CALL = getattr(getattr(nn.Module, "_call_impl", None), "__code__", None)
_AS_IS = contextlib.nullcontext()

_REQUIRED = (
    "torch._C:DisableTorchFunction",
    "torch._C:_are_functorch_transforms_active",
    "torch._C:_current_graph_task_id",
    "torch._C:_functorch.pop_dynamic_layer_stack",
    "torch._C:_functorch.push_dynamic_layer_stack",
    "torch._C:_get_function_stack_at",
    "torch._C:_is_fwd_grad_enabled",
    "torch._C:_len_torch_function_stack",
    "torch._C:_nn._parse_to",
    "torch._C:_pop_torch_function_stack",
    "torch._C:_push_on_torch_function_stack",
    "torch._C:_will_engine_execute_node",
    "torch:Tensor._backward_hooks",
    "torch:Tensor._make_wrapper_subclass",
    "torch:Tensor._post_accumulate_grad_hooks",
    "torch:Tensor._version",
    "torch:_foreach_add_",
    "torch:_foreach_mul",
    "torch:_foreach_norm",
    "torch:_has_compatible_shallow_copy_type",
    "torch._utils:ExceptionWrapper",
    "torch._utils:_get_available_device_type",
    "torch._utils:_get_device_index",
    "torch.autograd:Variable._execution_engine.queue_callback",
    "torch.autograd:_is_checkpoint_valid",
    "torch.autograd:_profiler_enabled",
    "torch.autograd.forward_ad:_current_level",
    "torch.autograd.forward_ad:_set_fwd_grad_enabled",
    "torch.autograd.function:_SingleLevelFunction",
    "torch.autograd.grad_mode:_unsafe_preserve_version_counter",
    "torch.nn:DataParallel.forward",
    "torch.nn:DataParallel.parallel_apply",
    "torch.nn:DataParallel.replicate",
    "torch.nn:Module._apply",
    "torch.nn:Module._call_impl",
    "torch.nn:Module._replicate_for_data_parallel",
    "torch.nn.modules.batchnorm:_NormBase",
    "torch.nn.parallel._functions:ReduceAddCoalesced",
    "torch.nn.parallel.comm:broadcast_coalesced",
    "torch.nn.parallel.parallel_apply:parallel_apply",
    "torch.nn.parallel.replicate:replicate",
    "torch.nn.parallel.scatter_gather:scatter",
    "torch.nn.parallel.scatter_gather:scatter_kwargs",
    "torch.overrides:enable_reentrant_dispatch",
    "torch.utils._python_dispatch:_disable_current_modes",
    "torch.utils.checkpoint:_checkpoint_hook",
    "torch.utils.hooks:RemovableHandle.remove",
)


def check() -> None:
    """Raise unless this torch has all we rely on. Its version number plays no part."""
    missing = [name.replace(":", ".") for name in _REQUIRED if not _exists(name)]
    tables = (PARAMETERS, BUFFERS, CHILDREN, NON_PERSISTENT, *FORWARD_HOOKS)
    missing += [f"torch.nn.Module.{name}" for name in tables if name not in vars(nn.Module())]
    missing = missing or _failed_experiments()
    if missing:
        raise RuntimeError(
            f"dp_patch relies on {', '.join(missing)}, which torch {torch.__version__} lacks. "
            "Nothing was patched. Upgrade dp_patch, or install a torch version that its README lists."
        )


@functools.cache
def _failed_experiments() -> list[str]:
    """A name may stay while its meaning changes. They draw no random number, and need no device."""
    with natively(), _leave_inference_mode(grad=True):
        return _python.failed(_EXPERIMENTS)


def _shadows_a_parameter() -> bool:
    """a module that asks its __dict__ for the parameters with get() when an attribute is set"""

    class Hiding(dict[str, Any]):
        def get(self, name: str, default: Any = None, /) -> Any:  # type: ignore[override]
            return {} if name == PARAMETERS else super().get(name, default)

    module = nn.Module()
    module.register_parameter("weight", None)
    module.__dict__ = Hiding(vars(module))
    module.weight = torch.zeros(1)
    return "weight" in vars(module)


def _changes_class() -> bool:
    """an inner node of a graph that can pass for a parameter"""
    leaf = torch.zeros(1, requires_grad=True)
    inner = leaf * 2
    inner.__class__ = type("Inner", (nn.Parameter,), {})
    return isinstance(inner, nn.Parameter) and inner.grad_fn is not None


def _counts_saved_tensors() -> bool:
    """a count of the graphs that have saved a tensor"""
    saved = torch.zeros(1)
    before, product = _owners(saved), torch.zeros(1, requires_grad=True) * saved
    return _owners(saved) > before and product.requires_grad


def _sees_shared_gradients() -> bool:
    """a count of the references to a gradient"""
    parameter = torch.zeros(1)
    set_gradient(parameter, torch.zeros(1))
    is_alone, gradient = not is_gradient_shared(parameter), gradient_of(parameter)
    return is_alone and is_gradient_shared(parameter) and gradient is not None


def _marks_function_forwards() -> bool:
    """forward-mode derivatives being off inside an autograd.Function"""
    seen = []

    class Probe(OwnFunction):
        @staticmethod
        def forward(ctx: Any) -> None:
            seen.append(is_in_unseen_function())

    with seen_function():
        Probe.apply()
        return seen == [True] and not is_in_unseen_function()


def _copies_its_tables_first() -> bool:
    """a module's own tables coming before the attributes that its class adds"""
    names = list(vars(nn.Flatten()))
    return names.index(NON_PERSISTENT) < names.index("start_dim")


_EXPERIMENTS = (
    _shadows_a_parameter,
    _changes_class,
    _counts_saved_tensors,
    _sees_shared_gradients,
    _marks_function_forwards,
    _copies_its_tables_first,
)


def _exists(name: str) -> bool:
    module, _, path = name.partition(":")
    try:
        functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return False
    return True


def parallel_module(name: str) -> Any:
    """A submodule of ``torch.nn.parallel``, which the package hides behind a function of the same name."""
    return sys.modules[f"torch.nn.parallel.{name}"]


def is_stock(function: Any) -> bool:
    """Whether this is one of the functions of ``torch.nn.parallel`` itself, with nobody's wrapper around it."""
    return type(function) is FunctionType and function.__globals__.get("__package__") == "torch.nn.parallel"


def devices_of(entries: Sequence[Any], kind: str | None = None) -> list[torch.device]:
    """The accelerators that a ``device_ids`` list names. Finding out their ``kind`` takes a while."""
    kind = kind or torch._utils._get_available_device_type()
    indices = (entry if type(entry) is int else torch._utils._get_device_index(entry, True) for entry in entries)
    return [torch.device(kind, index) for index in indices]


def all_device_ids() -> Sequence[int] | None:
    return parallel_module("data_parallel")._get_all_device_indices()  # type: ignore[no-any-return]


def output_device_of(entry: Any, device_0: torch.device) -> torch.device:
    """As in stock, -1 is the CPU."""
    return device_0 if entry is None else torch.device("cpu") if entry == -1 else devices_of([entry])[0]


def autocast_state(device_type: str) -> tuple[bool, torch.dtype]:
    if _AUTOCAST_TAKES_DEVICE:
        return torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
    if device_type == "cpu":
        return torch.is_autocast_cpu_enabled(), torch.get_autocast_cpu_dtype()
    return torch.is_autocast_enabled(), torch.get_autocast_gpu_dtype()


def profiled(name: str) -> contextlib.AbstractContextManager[Any]:
    """``record_function``, which is not free, only while a profiler is listening."""
    return torch.autograd.profiler.record_function(name) if torch.autograd._profiler_enabled() else _AS_IS


def capture_exception(where: str) -> Callable[[], object]:
    """A function that raises the exception being handled, as stock reports it. It keeps no frame alive."""
    return torch._utils.ExceptionWrapper(where=where).reraise  # type: ignore[no-any-return]


# Modules


def is_scripted(kind: type) -> bool:
    return issubclass(kind, _SCRIPT_MODULE)


def overrides_replication(kind: type[nn.Module]) -> bool:
    method = kind._replicate_for_data_parallel
    # fx overrides it only because its `__new__` makes a class without a forward. We do not call `__new__`,
    # and its copy drops hooks and attributes, and takes the graph away from the source.
    return method is not nn.Module._replicate_for_data_parallel and method.__module__ != "torch.fx.graph_module"


def replicate_one(module: nn.Module) -> nn.Module:
    return module._replicate_for_data_parallel()  # type: ignore[no-any-return]


def never_resizes_buffers(kind: type[nn.Module]) -> bool:
    return issubclass(kind, nn.modules.batchnorm._NormBase) and kind.forward.__module__.startswith("torch.nn.")


def script_attributes(module: Any) -> dict[str, Any]:
    """The numbers, strings and tensors of a TorchScript module, which live outside its ``__dict__``."""
    native = module._c
    declared = torch._C.ConcreteModuleType.from_jit_type(native._type()).get_attributes()  # type: ignore[attr-defined]
    registered = {name for table in (PARAMETERS, BUFFERS) for name, _ in getattr(module, table).items()}
    values = {name: native.getattr(name) for name in declared if name not in registered}
    return {name: value for name, value in values.items() if isinstance(value, Tensor | int | float | str | None)}


def is_compiled(function: Any) -> bool:
    return "_torchdynamo_orig_callable" in vars(function)


def thread_local_reader() -> tuple[object, str] | None:
    """Where a compiled backward gets the caller's ``contextvars.ReplicaSet`` from, in releases that pass one."""
    return (torch._C, "_get_obj_in_tls") if hasattr(torch._C, "_get_obj_in_tls") else None


def read_thread_local(wrapped: Callable[..., Any], /, *args: Any) -> Any:
    """torch 2.13 lets the backward threads of all devices enter one context, which Python refuses. Give each a copy."""
    value = wrapped(*args)
    return value.copy() if type(value) is contextvars.Context else value


def hidden_from_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """``function``, run as plain Python even inside ``torch.compile``, without paying to import the compiler."""
    hidden: list[Callable[..., Any]] = []

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not hidden:
            disable = getattr(sys.modules.get("torch._dynamo"), "disable", None)
            if disable is None:
                return function(*args, **kwargs)
            hidden.append(disable(function))
        return hidden[0](*args, **kwargs)

    return call


COMPILER = "torch._dynamo"


def compiler_switch() -> tuple[object, str] | None:
    """The function through which a compiled function passes the compiler's callback, once that is imported."""
    module = sys.modules.get("torch._dynamo.eval_frame")
    names = ("_callback_from_stance", "_maybe_set_eval_frame", "set_eval_frame")
    return next(((module, name) for name in names if hasattr(module, name)), None)


def count_as_compiled() -> None:
    """With ``fullgraph=True``, newer releases raise if no frame was compiled."""
    set_count = getattr(sys.modules["torch._dynamo.eval_frame"], "set_fullgraph_compiled_frame_count", None)
    if set_count and set_count(-1) >= 0:  # a count that is running has to be ended before it can be set
        set_count(1)


def script_entries() -> list[tuple[object, str]]:
    """The calls that enter TorchScript."""
    return [
        (kind, "__call__") for name in ("ScriptFunction", "ScriptMethod") if (kind := getattr(torch._C, name, None))
    ]


_QUERIES = frozenset({"aten::size", "aten::dim", "aten::len", "aten::numel", "prim::device", "prim::dtype"})


def only_measured_by(script: Any) -> list[bool]:
    """For each parameter of a TorchScript function, whether it does no more than ask for its shape, dtype or device."""
    graph = script.inlined_graph  # a copy, which its values do not keep alive
    return [all(use.user.kind() in _QUERIES for use in value.uses()) for value in graph.inputs()]


def transform_entries() -> list[tuple[object, str]]:
    """The functions with which ``torch.func`` wraps the tensors that it is given."""
    names = (
        ("vmap", "_add_batch_dim"),
        ("eager_transforms", "_wrap_for_grad"),
        ("eager_transforms", "_wrap_functional_tensor"),
    )
    entries = [(importlib.import_module(f"torch._functorch.{module}"), name) for module, name in names]
    return [(module, name) for module, name in entries if hasattr(module, name)]


def checkpoint_entry() -> tuple[object, str]:
    """Called with the frame of each checkpoint that is not reentrant, to make the hooks for what it saves."""
    return importlib.import_module("torch.utils.checkpoint")._checkpoint_hook, "__init__"


def checkpoint_input_entries() -> list[tuple[object, str]]:
    """What saves such a checkpoint's inputs, in the releases where that is no ``autograd.Function``."""
    frame = importlib.import_module("torch.utils.checkpoint")._CheckpointFrame
    return [(frame, "save_inputs")] if hasattr(frame, "save_inputs") else []


def backward_entries() -> list[tuple[object, str]]:
    """What each backward passes through, with the inputs that it is limited to as its fifth argument. Not in 2.1."""
    return [(torch.autograd, "_engine_run_backward")] if hasattr(torch.autograd, "_engine_run_backward") else []


def backward_asks_subclasses() -> bool:
    """Whether ``torch.autograd.backward`` goes through ``__torch_function__``. Older releases leave that out."""
    return "handle_torch_function" in inspect.unwrap(torch.autograd.backward).__code__.co_names


def has_old_backward_hook(module: nn.Module) -> bool:
    """Whether it has one from ``register_backward_hook``, which hangs on the last graph node of its forward."""
    return bool(module._backward_hooks) and not module._is_full_backward_hook


def serves_module_hook(hook: object) -> bool:
    """Whether torch has put this on a graph node, to run a module's backward hook."""
    return getattr(hook, "__module__", None) == "torch.utils.hooks"


def is_tracing() -> bool:
    return torch._C._get_tracing_state() is not None


def running_modules() -> Iterator[nn.Module]:
    """The modules whose calls this thread is in, from the innermost."""
    return (_python.first_argument(frame) for frame in _python.callers() if frame.f_code is _MODULE_CALL)


# Tensors


def version(tensor: Tensor) -> int:
    """How often a tensor was edited in place. Inference tensors keep no count."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def is_from_inference(tensor: Tensor) -> bool:
    """Like ``is_inference``, but also for one that has only been given other memory since."""
    try:
        return tensor._version < 0 or tensor.is_inference()
    except RuntimeError:
        return True


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(operator.attrgetter("_version"), tensors))
    except RuntimeError:
        return list(map(version, tensors))


def keeping_version(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)


def can_swap_data(old: Tensor, new: Tensor) -> bool:
    """Whether ``old.data = new`` works, and no graph that saved ``old`` would see it."""
    return (
        type(old) is type(new)
        and torch._has_compatible_shallow_copy_type(old, new)
        and not (old.requires_grad or new.requires_grad or old.is_inference())
        and _owners(old) <= _owners(old.detach())
    )


def _owners(tensor: Tensor) -> int:
    """How many references to the tensor there are in C++, where a graph keeps what it has saved."""
    if hasattr(tensor, "_use_count"):
        return int(tensor._use_count())
    # torch 2.1 does not tell. In those releases the count is the first field after the vtable pointer.
    return _python.second_word_at(tensor._cdata)


def is_uninitialized(kind: type) -> bool:
    return issubclass(kind, nn.parameter.UninitializedTensorMixin)  # type: ignore[attr-defined]


def mark_as_parameter(tensor: Any) -> None:
    """Make a tensor subclass pass ``isinstance(tensor, nn.Parameter)``."""
    tensor._is_param = True


def overrides_torch_function(kind: Any) -> bool:
    return kind.__torch_function__ is not nn.Parameter.__torch_function__


def outside_inference_mode(grad: bool) -> contextlib.AbstractContextManager[Any]:
    """For tensors that may outlive the call, and so must be fit for training."""
    if torch.is_inference_mode_enabled():
        return _leave_inference_mode(grad)
    return _AS_IS if torch.is_grad_enabled() == grad else torch.enable_grad() if grad else torch.no_grad()


@contextlib.contextmanager
def _leave_inference_mode(grad: bool) -> Iterator[None]:
    with torch.inference_mode(False), torch.set_grad_enabled(grad):
        yield


def storage_key(tensor: Tensor) -> int | None:
    """The same number for all tensors on the same memory, while any of them lives."""
    with natively():
        try:
            return int(tensor.untyped_storage()._cdata)
        except RuntimeError:  # sparse, or wrapped by a transform
            return None


def set_data(tensor: Tensor, values: Tensor) -> None:
    Tensor.data.__set__(tensor, values)  # type: ignore[attr-defined]


def forget_accumulator(tensor: Tensor) -> None:
    """Before :func:`tie`, which would empty that node. Older releases then abort when the tensor dies.

    Data of another dtype is the only way to make torch let go of it, so the tensor is left without values.
    """
    set_data(tensor, torch.empty(0, dtype=torch.int8 if tensor.dtype is torch.bool else torch.bool))


def parse_to(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None, Any]:
    """The device, dtype and memory format that the arguments of ``Tensor.to`` ask for."""
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    return device, dtype, memory_format


def generator_of(device: torch.device) -> torch.Generator:
    return getattr(torch, device.type).default_generators[device.index]  # type: ignore[no-any-return]


def state_bytes(generator: torch.Generator) -> bytes:
    state = generator.get_state()
    return _python.bytes_at(state.data_ptr(), state.numel())


def generator_key(generator: torch.Generator) -> int:
    """An operator gets a new Python object for it each time."""
    return generator._cdata  # type: ignore[attr-defined, no-any-return]


# Operators below autograd

DispatchMode: Any = _python_dispatch.TorchDispatchMode
outside_dispatch_modes: Callable[[], contextlib.AbstractContextManager[Any]] = _python_dispatch._disable_current_modes


@functools.cache
def arguments_of(operator: Any) -> tuple[list[str], list[str]]:
    """The names of all its arguments, and of those that it writes to."""
    arguments = operator._schema.arguments if hasattr(operator, "_schema") else ()
    names = [own.name for own in arguments]
    written = [own.name for own in arguments if own.alias_info and own.alias_info.is_write]
    if str(operator).startswith(("aten.rrelu_with_noise.", "aten.rrelu_with_noise_.")) and "noise" not in written:
        written.append("noise")  # older releases do not declare it
    return names, written


def is_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.cuda.OutOfMemoryError) or "out of memory" in str(error)


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """A compiled function that meets a dispatch mode is never compiled again, and neither are others."""
    return torch.compiler.set_stance("force_eager") if hasattr(torch.compiler, "set_stance") else _AS_IS


def leaves_behind(roots: Sequence[Tensor]) -> list[Tensor]:
    """The tensors whose ``.grad`` a backward from these would add to."""
    pending, seen = [root.grad_fn for root in roots], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


# Tensor subclasses and modes

_C: Any = torch._C
natively: Callable[[], contextlib.AbstractContextManager[Any]] = _C.DisableTorchFunction
above_autograd = torch.overrides.enable_reentrant_dispatch
_refuse_pointer = getattr(_C, "_set_throw_on_mutable_data_ptr", None)
_refuse_memory = getattr(_C, "_set_storage_access_error_msg", None)
REFUSED_POINTER = "Cannot access data pointer of Tensor"  # what the former makes torch say


def tensor_without_memory(kind: type, shape: Sequence[int], strides: Sequence[int], like: Tensor, refusal: str) -> Any:
    """An instance of a wrapper subclass. Native code that asks for its memory gets an error, not a null pointer."""
    with natively():
        tensor: Any = Tensor._make_wrapper_subclass(  # type: ignore[attr-defined]
            kind, shape, strides=strides, dtype=like.dtype, device=like.device, requires_grad=like.requires_grad
        )
    if _refuse_pointer:
        _refuse_pointer(tensor)
    elif _refuse_memory:
        _refuse_memory(tensor, refusal)
    return tensor


def native_attribute(tensor: Tensor, name: str) -> Any:
    """What torch itself holds for a subclass's instance, whatever the subclass would answer."""
    with natively():
        return getattr(Tensor, name).__get__(tensor)


def function_modes() -> list[Any]:
    """This thread's ``TorchFunctionMode`` objects, from the bottom. One that is handling a call is not among them."""
    return list(map(_C._get_function_stack_at, range(_C._len_torch_function_stack())))


def push_function_mode(mode: object) -> None:
    _C._push_on_torch_function_stack(mode)


def remove_function_mode(mode: object) -> None:
    """Wherever it stands: ``set_default_device`` may have left a mode above it."""
    modes = function_modes()
    if mode in modes:
        above = [_C._pop_torch_function_stack() for _ in modes[modes.index(mode) :]][:-1]
        for other in reversed(above):
            push_function_mode(other)


def keep_function_modes(kept: Sequence[object]) -> None:
    """Remove all others from this thread, such as the one that ``set_default_device`` leaves."""
    for mode in function_modes():
        if mode not in kept:
            remove_function_mode(mode)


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


# Autograd


class OwnFunction(torch.autograd.Function):
    """The base of dp_patch's own graph nodes, which only ever get plain tensors."""


class _Tie(OwnFunction):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, source: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        ctx.device = None if source.device == tensor.device else source.device
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient.to(device=ctx.device)


def tie(tensor: Tensor, source: Tensor) -> None:
    """Send the gradient of ``tensor`` to ``source`` from now on. Graphs that have saved its value stay good."""
    with keeping_version(tensor):
        _Tie.apply(tensor, source)


# Newer releases enter an `autograd.Function` in C. So `f = MyFunction.apply`, bound before `enable()`, misses us.
APPLY_IS_NATIVE = hasattr(torch.autograd.function, "_call_custom_function_call")


def owner_of_apply() -> type:
    """The last class in Python whose ``apply`` every ``autograd.Function`` passes through."""
    return torch.autograd.Function if APPLY_IS_NATIVE else torch.autograd.function._SingleLevelFunction


def has_setup_context(function: Any) -> bool:
    return function.setup_context is not torch.autograd.Function.setup_context


def is_in_unseen_function() -> bool:
    """Whether this is the forward of an ``autograd.Function``, outside :func:`seen_function`.

    Such a forward runs with forward-mode derivatives off, and nothing else does but inference mode.
    """
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def seen_function() -> contextlib.AbstractContextManager[Any]:
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)


def function_of(node: Any) -> type | None:
    """The ``autograd.Function`` that made a graph node, if one did."""
    return getattr(node, "_forward_cls", None)


def broadcast(tensors: Sequence[Tensor], devices: Sequence[int], bucket_bytes: int) -> list[list[Tensor]]:
    """``comm.broadcast_coalesced``, without its slow search for complex tensors. There must be none."""
    function = nn.parallel.comm.broadcast_coalesced
    return (_C._broadcast_coalesced if is_stock(function) else function)(tensors, devices, bucket_bytes)  # type: ignore[no-any-return]


def reduce_add(rows: Sequence[Sequence[Tensor]], destination: int) -> Sequence[Tensor]:
    flat = [gradient for row in rows for gradient in row]
    return parallel_module("_functions").ReduceAddCoalesced.apply(destination, len(rows[0]), *flat)  # type: ignore[no-any-return]


def multiply_bytes(rows: Tensor, columns: Tensor) -> Tensor:
    """The int32 product of int8 matrices. Some devices and releases lack it, so callers try it first."""
    if not hasattr(torch, "_int_mm"):
        raise NotImplementedError
    return torch._int_mm(rows, columns)


gradient_hooks_of = operator.attrgetter("_backward_hooks")


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def will_accumulate(node: Any) -> bool:
    """Whether the running backward writes ``.grad`` through this node. ``autograd.grad`` does not."""
    try:
        return bool(torch._C._will_engine_execute_node(node))  # type: ignore[attr-defined]
    except RuntimeError:
        return False


def is_plain_backward() -> bool:
    """Whether the running backward is neither ``autograd.grad`` nor limited to some ``inputs``."""
    return bool(torch.autograd._is_checkpoint_valid())


# Past the property that held gradients put on `nn.Parameter`.
gradient_of: Callable[[Tensor], Tensor | None] = Tensor.grad.__get__  # type: ignore[union-attr]
set_gradient: Callable[[Tensor, Tensor | None], None] = Tensor.grad.__set__  # type: ignore[union-attr]


def govern_gradients(governor: property | None) -> None:
    """Put a property in place of every parameter's gradient, under both of its names, or take it away."""
    for name in ("grad", "_grad"):
        if governor is not None:
            setattr(nn.Parameter, name, governor)
        elif name in vars(nn.Parameter):
            delattr(nn.Parameter, name)


def is_gradient_shared(parameter: Tensor) -> bool:
    """Whether somebody holds its ``.grad``, a view of that, or a tensor of which that is a view."""
    with natively():
        return gradient_of(parameter) is not None and _holders_of_gradient(parameter) != _holders_of_own_gradient()


def _holders_of_gradient(parameter: Tensor) -> tuple[int, int, bool]:
    gradient: Any = gradient_of(parameter)
    return _python.count_references(gradient), _owners(gradient), gradient._base is None


@functools.cache
def _holders_of_own_gradient() -> tuple[int, int, bool]:
    parameter = torch.zeros(1, device="cpu")
    set_gradient(parameter, torch.zeros(1, device="cpu"))
    return _holders_of_gradient(parameter)


def add_in_place(tensors: list[Tensor], others: list[Tensor]) -> None:
    torch._foreach_add_(tensors, others)


def copies_of(tensors: list[Tensor]) -> list[Tensor]:
    """Like ``clone`` for each, in few kernels."""
    if not tensors or any(tensor.is_sparse for tensor in tensors):
        return [tensor.clone() for tensor in tensors]
    return list(torch._foreach_mul(tensors, 1))


def current_backward() -> int:
    return int(torch._C._current_graph_task_id())


def after_backward(callback: Callable[[], None]) -> None:
    """It is let go of when it runs: a device's thread may keep the queue for a while after ``backward`` returns."""
    waiting = [callback]
    torch.autograd.Variable._execution_engine.queue_callback(lambda: waiting.pop()())
