"""The backward engine, ``autograd.Function``, checkpoints, and where gradients are kept."""

import collections
import contextlib
import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from dp_patch import _python
from dp_patch._torch.modes import Context, keeping_history, natively, outside_dispatch_modes
from dp_patch._torch.tensors import count_owners, set_data

_C: Any = torch._C


class OwnFunction(torch.autograd.Function):
    """The base of dp_patch's own graph nodes, which only ever get plain tensors."""


def apply_outside_transforms(function: type[OwnFunction], *args: Any) -> Any:
    """``function.apply(*args)``, without the Python that serves ``torch.func``."""
    return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]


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
    with torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor):
        _Tie.apply(tensor, source)


def forget_accumulator(tensor: Tensor) -> None:
    """Before :func:`tie`, which would empty that node. Older releases then abort when the tensor dies.

    Data of another dtype is the only way to make torch let go of it, so the tensor is left without values.
    """
    set_data(tensor, torch.empty(0, dtype=torch.int8 if tensor.dtype is torch.bool else torch.bool))


# From 2.14, torch enters an `autograd.Function` in C. So `f = MyFunction.apply`, bound before `enable()`, misses us.
APPLY_IS_NATIVE = hasattr(torch.autograd.function, "_call_custom_function_call")


def has_setup_context(function: Any) -> bool:
    return function.setup_context is not torch.autograd.Function.setup_context


def is_in_unseen_function() -> bool:
    """Whether this is the forward of an ``autograd.Function``, outside :func:`seen_function`.

    Such a forward runs with forward-mode derivatives off, and nothing else does but inference mode.
    """
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def seen_function() -> Context:
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)


def function_of(node: Any) -> type | None:
    """The ``autograd.Function`` that made a graph node, if one did."""
    return getattr(node, "_forward_cls", None)


def leaves_behind(roots: Sequence[Tensor]) -> list[Tensor]:
    """The tensors whose ``.grad`` a backward from these would add to."""
    return [node.variable for node in _nodes_behind(roots) if hasattr(node, "variable")]


def depends_on(roots: Sequence[Tensor], others: Sequence[Any]) -> bool:
    """Whether a gradient of the roots would flow on to one of these tensors or graph edges."""
    keys = set(map(id, others))
    nodes = set(map(_node_of, others))
    behind = (node in nodes or id(getattr(node, "variable", None)) in keys for node in _nodes_behind(roots))
    return not keys.isdisjoint(map(id, roots)) or any(behind)


def edges_behind(roots: Sequence[Any]) -> collections.Counter[tuple[Any, int]]:
    """How many gradients a backward from these would bring to each input of each node."""
    edges = collections.Counter((_node_of(root), root.output_nr) for root in roots)
    for node in _nodes_behind(roots):
        edges.update(node.next_functions)
    return edges


def edge_of(tensor: Tensor) -> tuple[Any, int]:
    """Its key in :func:`edges_behind`."""
    with keeping_history():
        edge = torch.autograd.graph.get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def summed_count(node: Any) -> int:
    """How many elements the node of a sum has had."""
    return math.prod(getattr(node, "_saved_self_sym_sizes", (0,)))


def saved_divisor(node: Any) -> Any:
    """The Python number by which the node of a division has divided, if any, unless a backward has freed it."""
    with natively(), outside_dispatch_modes(), contextlib.suppress(AttributeError, RuntimeError):
        divisor = node._saved_other
        if not isinstance(divisor, Tensor):
            return divisor
        if divisor.is_cpu and not divisor.ndim and not divisor.requires_grad:
            return divisor.item()
    return None


def _node_of(tensor_or_edge: Any) -> Any:
    return tensor_or_edge.grad_fn if isinstance(tensor_or_edge, Tensor) else tensor_or_edge.node


def _nodes_behind(roots: Sequence[Any]) -> Iterator[Any]:
    """The nearest first."""
    pending = collections.deque(map(_node_of, roots))
    seen = set()
    while pending:
        if (node := pending.popleft()) is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [earlier for earlier, _ in node.next_functions]


# Called with the frame of each checkpoint that is not reentrant, to make the hooks for what it saves.
CHECKPOINT_HOOKS = "torch.utils.checkpoint:_checkpoint_hook.__init__"
# Saves such a checkpoint's inputs, unless an `autograd.Function` does, as in torch 2.6 to 2.11.
CHECKPOINT_INPUTS = "torch.utils.checkpoint:_CheckpointFrame.save_inputs"
FUNCTION_SAVES_CHECKPOINT_INPUTS = hasattr(checkpoint, "_NoopSaveInputs")
# Each backward passes through it, with the inputs that it is limited to as its fifth argument.
BACKWARD_ENTRY = "torch.autograd:_engine_run_backward"
# The last `apply` in Python that every `autograd.Function` passes through, unless `APPLY_IS_NATIVE`.
INNER_APPLY = "torch.autograd.function:_SingleLevelFunction.apply"
# Finds the node that a multi-gradient hook waits for.
NODE_OF_TENSOR = "torch.autograd.graph:_get_grad_fn_or_grad_acc"

_top_hooks = getattr(_C._autograd, "_top_saved_tensors_default_hooks", None)  # torch 2.6 lacks it
CAN_MAP_UNPACK_HOOKS = _top_hooks is not None


def map_unpack_hooks(function: Callable[[Any], Any]) -> None:
    """Exchange the unpack hook of each pair of saved-tensor hooks that is in force, where torch shows them."""
    pairs = []
    try:
        while _top_hooks and (pair := _top_hooks(True)):
            _C._autograd._pop_saved_tensors_default_hooks()
            pairs.append(pair)
        pairs = [(pack, function(unpack)) for pack, unpack in pairs]
    finally:
        for pair in reversed(pairs):
            _C._autograd._push_saved_tensors_default_hooks(*pair)


def outside_saved_tensor_hooks() -> Context:
    """For a graph that is no part of the program's, which a checkpoint must not count. Only the innermost apply."""
    if has_saved_tensor_hooks():
        return torch.autograd.graph.saved_tensors_hooks(_pack_with_version, _unpack_if_unedited)
    return contextlib.nullcontext()


def _pack_with_version(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), tensor._version


def _unpack_if_unedited(packed: tuple[Tensor, int]) -> Tensor:
    """Under any hooks, torch leaves this check out."""
    tensor, version = packed
    if tensor._version != version:
        raise RuntimeError("a tensor that is needed for gradient computation has been modified by an inplace operation")
    return tensor


def has_saved_tensor_hooks() -> bool:
    if _top_hooks is not None:
        return _top_hooks(True) is not None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):  # which refuses while there are any
            return False
    except RuntimeError:
        return True


def checkpoint_frame_of(unpack: Any) -> Any:
    """What a checkpoint that is not reentrant keeps for its recomputation, if this is the unpack hook of one."""
    is_checkpoints = getattr(unpack, "__qualname__", "").startswith("_checkpoint_hook.")
    return inspect.getclosurevars(unpack).nonlocals.get("frame") if is_checkpoints else None


def ends_recomputation(error: Exception) -> bool:
    """Whether this is how a checkpoint stops, from inside an operator, once it has recomputed all that it needs."""
    return type(error).__name__ == "_StopRecomputationError"


def counts_gradients(hook: object) -> bool:
    """Whether this tensor hook is one with which ``register_multi_grad_hook`` waits for all its tensors."""
    return getattr(hook, "__module__", None) == "torch.autograd.graph"


def backward_asks_subclasses() -> bool:
    """Whether ``torch.autograd.backward`` goes through ``__torch_function__``. In torch 2.6 to 2.8 it does not."""
    return "handle_torch_function" in inspect.unwrap(torch.autograd.backward).__code__.co_names


# The number of the backward that this thread is in, or -1.
current_backward: Callable[[], int] = _C._current_graph_task_id
# Whether the running backward was given `retain_graph`.
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
# The number that this thread's next graph node will get.
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr


def running_node_number() -> int:
    """The number of the node whose backward this thread is in, or -1."""
    node = _C._current_autograd_node()
    return -1 if node is None else int(node._sequence_nr())


def after_backward(callback: Callable[[], None]) -> None:
    """It is let go of when it runs: a device's thread may keep the queue for a while after ``backward`` returns."""
    waiting = [callback]
    torch.autograd.Variable._execution_engine.queue_callback(lambda: waiting.pop()())


def run_when_ready(node: Any) -> None:
    """Put a node ahead of those that are waiting for its thread.

    The newest node goes first, but each thread counts for itself: the caller's nodes seem older than a replica's.
    """
    node._set_sequence_nr(1 << 62)


def will_accumulate(node: Any) -> bool:
    """Whether the running backward writes ``.grad`` through this node. ``autograd.grad`` does not."""
    try:
        return bool(_C._will_engine_execute_node(node))
    except RuntimeError:
        return False


# Whether the running backward is neither `autograd.grad` nor limited to some `inputs`.
is_plain_backward: Callable[[], bool] = torch.autograd.Variable._execution_engine.is_checkpoint_valid


gradient_hooks_of = operator.attrgetter("_backward_hooks")
accumulation_hooks_of = operator.attrgetter("_post_accumulate_grad_hooks")


# One handle for several hooks, which are removed together.
joint_handle: Callable[[Sequence[Any]], Any] = torch.autograd.graph._MultiHandle  # type: ignore[assignment]


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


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
    return _python.count_references(gradient), count_owners(gradient), gradient._base is None


@functools.cache
def _holders_of_own_gradient() -> tuple[int, int, bool]:
    parameter = torch.zeros(1, device="cpu")
    set_gradient(parameter, torch.zeros(1, device="cpu"))
    return _holders_of_gradient(parameter)
