"""``torch.compile``, TorchScript, and the recorders: the tracer, ``make_fx``, ``torch.export`` and fake mode."""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import _symbolic_trace
from torch.utils import _python_dispatch

from dp_patch import _python
from dp_patch._torch.modes import Context, dispatch_modes, function_modes, push_function_mode

_C: Any = torch._C

COMPILER = "torch._dynamo"


def is_compiled(function: Any) -> bool:
    return "_torchdynamo_orig_callable" in vars(function)


# True while the compiler traces the caller, and not for other threads meanwhile.
is_compiling: Callable[[], bool] = torch.compiler.is_dynamo_compiling


def compiled_call_of(module: Any) -> Any:
    """What ``module.compile()`` has made, if anything. It includes the module's hooks."""
    return vars(module).get("_compiled_call_impl")


def runs_compiled(module: Any) -> bool:
    """Whether a module has been compiled or scripted, in any of the ways to do that."""
    compiled_class = getattr(sys.modules.get(COMPILER), "OptimizedModule", ())
    if isinstance(module, (torch.jit.ScriptModule, compiled_class)) or compiled_call_of(module) is not None:
        return True
    return hasattr(module.forward, "_torchdynamo_orig_callable")


_FRAMES: Any = _C._dynamo.eval_frame


def passed_over_by_compiler(function: Any) -> Any:
    """Keep the compiler from starting at this function, as it does for torch's own ``Module.__call__``.

    Otherwise all modules would share one cache of compiled code. It still compiles what the function calls.
    """
    if hasattr(_FRAMES, "skip_code"):  # as in torch 2.6
        _FRAMES.skip_code(function.__code__)
    else:
        strategy = _FRAMES._FrameExecStrategy(_FRAMES._FrameAction.SKIP, _FRAMES._FrameAction.DEFAULT)
        _FRAMES.set_code_exec_strategy(function.__code__, strategy)
    return function


@passed_over_by_compiler
def is_compiler_on() -> bool:
    """Whether this thread is inside a compiled function, perhaps between two of its graphs."""
    callback = _FRAMES.set_eval_frame(None)
    _FRAMES.set_eval_frame(callback)
    return callback is not None


def is_tracing_symbolically() -> bool:
    """Whether ``torch.fx`` is tracing. Its public function logs a warning in some releases."""
    if hasattr(_symbolic_trace, "_get_is_fx_tracing"):  # from torch 2.14
        return bool(_symbolic_trace._get_is_fx_tracing())
    return bool(_symbolic_trace._is_fx_tracing_flag)  # type: ignore[attr-defined]


def hidden_from_compiler(function: _python.Decorated) -> _python.Decorated:
    """``function``, run as plain Python even inside ``torch.compile``, without paying to import the compiler."""
    hidden: list[Callable[..., Any]] = []

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (is_compiling() or is_compiler_on()):
            return function(*args, **kwargs)
        if not hidden:
            hidden.append(never_compiled(function))
        return hidden[0](*args, **kwargs)

    return call  # type: ignore[return-value]


# Compiled code passes the compiler's callback through it.
COMPILER_SWITCH = "torch._dynamo.eval_frame:_callback_from_stance"
# Every value that a compiled function reads from outside passes through it: arguments, attributes, closures, globals.
COMPILER_INPUT = "torch._dynamo.variables.builder:VariableBuilder.__call__"


def build_input_from(builder: Any, value: object, attribute: str) -> Any:
    """Have the compiled code read this attribute in place of the value, whenever it is given one that has it.

    There is no guard on the type: that would discard the code at exit, which fails once IPython has cleared its names.
    """
    compiler = sys.modules[COMPILER]
    return type(builder)(builder.tx, compiler.source.AttrSource(builder.source, attribute))(getattr(value, attribute))


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like :func:`hidden_from_compiler`, with no frame of ours around it. The compiler must have been imported."""
    return sys.modules[COMPILER].disable(function)  # type: ignore[no-any-return]


MAKE_SUBCLASS = "torch:Tensor._make_subclass"


def reintroduce_make_subclass() -> None:
    """A compiler that was imported while ``MAKE_SUBCLASS`` was patched knows how to trace only our wrapper."""
    stand_in = getattr(sys.modules.get(f"{COMPILER}.polyfills.tensor"), "make_subclass", None)
    if traceable := getattr(stand_in, "__torch_dynamo_polyfill__", None):
        with contextlib.suppress(ValueError):  # it knows the original already
            torch.compiler.substitute_in_graph(Tensor._make_subclass)(traceable)


# The block in which `torch.cond`, `flex_attention` and their kin compile the functions that they were given.
OPERATOR_COMPILATION = "torch._higher_order_ops.utils:_set_compilation_env"


def count_as_compiled() -> None:
    """With ``fullgraph=True``, newer releases raise if no frame was compiled."""
    set_count = getattr(sys.modules["torch._dynamo.eval_frame"], "set_fullgraph_compiled_frame_count", None)
    if set_count and set_count(-1) >= 0:  # a count that is running has to be ended before it can be set
        set_count(1)


def uncompiled() -> Context:
    """A compiled function that meets a dispatch mode is never compiled again, and neither are others."""
    return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]


# Where a compiled backward gets the caller's `contextvars.Context` from, in releases that pass one.
THREAD_LOCAL_READER = "torch._C:_get_obj_in_tls"


def read_thread_local(wrapped: Callable[..., Any], /, *args: Any) -> Any:
    """torch 2.13 lets the backward threads of all devices enter one context, which Python refuses. Give each a copy."""
    value = wrapped(*args)
    return value.copy() if type(value) is contextvars.Context else value


HAS_TORCHSCRIPT = hasattr(getattr(torch, "jit", None), "script")  # releases after 2.14 drop it
# The calls that enter TorchScript.
SCRIPT_ENTRIES = ("torch._C:ScriptFunction.__call__", "torch._C:ScriptMethod.__call__")
# The calls that hand tensors to TorchScript to keep: as a trace's inputs, or as a module's attributes.
SCRIPT_BUILDERS = (
    "torch._C:_create_function_from_trace",
    "torch._C:_create_function_from_trace_with_dict",
    "torch._C:_create_graph_by_tracing",
    "torch._C:ScriptModule._create_method_from_trace",
    "torch._C:ScriptModule._create_method_from_trace_with_dict",
    "torch._C:ScriptModule.setattr",
)
_QUERIES = frozenset({"aten::size", "aten::dim", "aten::len", "aten::numel", "prim::device", "prim::dtype"})


@functools.lru_cache(maxsize=64)
def only_measured_by(script: Any) -> set[int]:
    """The places of the parameters of which a TorchScript function only asks the shape, the dtype or the device."""
    graph = script.inlined_graph  # a copy, which its values do not keep alive
    inputs = enumerate(graph.inputs())
    return {place for place, value in inputs if all(use.user.kind() in _QUERIES for use in value.uses())}


def is_tracing() -> bool:
    return _C._get_tracing_state() is not None


# Makes the fake tensor that stands for a real one, from what native code says about that.
FAKE_CONVERTER = "torch._subclasses.fake_tensor:FakeTensorConverter.from_real_tensor"
_RECORDING_PACKAGES = ("torch.fx.", "torch._subclasses.", "torch._export.")
_PRE_DISPATCH = _C.DispatchKey.PreDispatch


def is_recording() -> bool:
    """Whether this thread's operators go into a graph, or are only pretended to run."""
    return bool(
        _C._get_tracing_state()
        or _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or (_C._len_torch_dispatch_stack() and any(map(_records, dispatch_modes())))
    )


def can_watch(function: object) -> bool:
    """Whether a dispatch mode can be put around this call without any effect on it."""
    return not (isinstance(function, torch._ops.HigherOrderOperator) or is_recording())


def _records(mode: object) -> bool:
    return any(base.__module__.startswith(_RECORDING_PACKAGES) for base in mode.__class__.__mro__)


@contextlib.contextmanager
def outside_recorders() -> Iterator[None]:
    """For operators that have to run for real, and belong in no graph. Other modes go on seeing them."""
    with contextlib.ExitStack() as stack:
        if is_recording():
            stack.callback(_C._set_tracing_state, _C._get_tracing_state())
            _C._set_tracing_state(None)
            modes = function_modes()
            stack.callback(_set_function_modes, modes)
            _set_function_modes([mode for mode in modes if not _records(mode)])
            stack.enter_context(_leave_dispatch_modes(_records))
        yield


def outside_selective_checkpoints() -> Context:
    """For operators whose results we keep, so that a forward may run them and its recomputation not, or the reverse.

    A selective checkpoint pairs the operators of the two by counting them.
    """
    if _C._len_torch_dispatch_stack() and any(map(_counts_operators, dispatch_modes())):
        return _leave_dispatch_modes(_counts_operators)
    return contextlib.nullcontext()


def _counts_operators(mode: object) -> bool:
    return any(base.__module__ == "torch.utils.checkpoint" for base in mode.__class__.__mro__)


@contextlib.contextmanager
def _leave_dispatch_modes(is_left: Callable[[object], bool]) -> Iterator[None]:
    kept = [mode for mode in dispatch_modes() if not is_left(mode)]
    with _python_dispatch._disable_current_modes(), contextlib.ExitStack() as stack:
        for mode in kept:
            _C._push_on_torch_dispatch_stack(mode)
            stack.callback(_python_dispatch._pop_mode)
        yield


def _set_function_modes(modes: list[Any]) -> None:
    for _ in function_modes():
        _C._pop_torch_function_stack()
    for mode in modes:
        push_function_mode(mode)


def trace_as_same(known: Tensor, other: Tensor) -> None:
    """Let the tracer's value for the first tensor stand for the second too. One that it lacks becomes a constant."""
    _C._set_value_trace(other, _C._get_value_trace(known))


def record_as_same(known: Tensor, other: Tensor) -> None:
    """If ``make_fx`` has a node for the first tensor, let that stand for the second too, which would be a constant."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if proxies and (mode := proxies.get_innermost_proxy_mode()):
        node = proxies.get_proxy_slot(known, mode.tracer, None)
        if node is not None and proxies.get_proxy_slot(other, mode.tracer, None) is None:
            proxies.set_proxy_slot(other, mode.tracer, node)
