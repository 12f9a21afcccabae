"""The check that this torch has the private names that we use, and that they mean what we take them to."""

import functools
import importlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from dp_patch._torch.autograd import (
    OwnFunction,
    gradient_of,
    is_gradient_shared,
    is_in_unseen_function,
    seen_function,
    set_gradient,
)
from dp_patch._torch.modes import natively, outside_inference_mode
from dp_patch._torch.modules import FORWARD_HOOKS, NON_PERSISTENT, REGISTRIES
from dp_patch._torch.tensors import count_owners

_REQUIRED = (
    "torch._C:DisableTorchFunction",
    "torch._C:_AutoDispatchBelowADInplaceOrView",
    "torch._C:_EnableTorchFunction",
    "torch._C:_FunctionBase._sequence_nr",
    "torch._C:_FunctionBase._set_sequence_nr",
    "torch._C:_are_functorch_transforms_active",
    "torch._C:_autograd._get_current_graph_task_keep_graph",
    "torch._C:_autograd._get_sequence_nr",
    "torch._C:_current_graph_task_id",
    "torch._C:_functorch.pop_dynamic_layer_stack",
    "torch._C:_functorch.push_dynamic_layer_stack",
    "torch._C:_get_function_stack_at",
    "torch._C:_is_fwd_grad_enabled",
    "torch._C:_len_torch_function_stack",
    "torch._C:_nn._parse_to",
    "torch._C:_pop_torch_function_stack",
    "torch._C:_push_on_torch_function_stack",
    "torch._C:_set_throw_on_mutable_data_ptr",
    "torch._C:_storage_Use_Count",
    "torch._C:_swap_tensor_impl",
    "torch._C:_will_engine_execute_node",
    "torch:Tensor._backward_hooks",
    "torch:Tensor._fix_weakref",
    "torch:Tensor._make_wrapper_subclass",
    "torch:Tensor._post_accumulate_grad_hooks",
    "torch:Tensor._use_count",
    "torch:Tensor._version",
    "torch:_foreach_add_",
    "torch:_foreach_copy_",
    "torch:_has_compatible_shallow_copy_type",
    "torch:_int_mm",
    "torch:accelerator",
    "torch._utils:ExceptionWrapper",
    "torch._utils:_flatten_dense_tensors",
    "torch._utils:_get_available_device_type",
    "torch._utils:_get_device_index",
    "torch.autograd:Variable._execution_engine.queue_callback",
    "torch.autograd:Variable._execution_engine.is_checkpoint_valid",
    "torch.autograd:_profiler_enabled",
    "torch.autograd.forward_ad:_current_level",
    "torch.autograd.forward_ad:_set_fwd_grad_enabled",
    "torch.autograd.function:_SingleLevelFunction",
    "torch.autograd.grad_mode:_unsafe_preserve_version_counter",
    "torch.compiler:set_stance",
    "torch.cuda:_exchange_device",
    "torch.cuda:_maybe_exchange_device",
    "torch.nn:DataParallel.forward",
    "torch.nn:DataParallel.parallel_apply",
    "torch.nn:DataParallel.replicate",
    "torch.nn:Module._apply",
    "torch.nn:Module._call_impl",
    "torch.nn:Module._replicate_for_data_parallel",
    "torch.nn.modules.batchnorm:_NormBase",
    "torch.nn.parallel._functions:ReduceAddCoalesced",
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
    require(_REQUIRED)
    tables = (*REGISTRIES, NON_PERSISTENT, *FORWARD_HOOKS)
    _refuse_for([f"torch.nn.Module.{name}" for name in tables if name not in vars(nn.Module())])
    _refuse_for(_failed_experiments())


def require(names: Iterable[str]) -> None:
    """Raise unless torch has each of these, which are as :func:`locate` takes them."""
    _refuse_for([name.replace(":", ".") for name in dict.fromkeys(names) if not _exists(name)])


def _refuse_for(missing: list[str]) -> None:
    if missing:
        raise RuntimeError(
            f"dp_patch relies on {', '.join(missing)}, which torch {torch.__version__} lacks. "
            "It needs torch 2.6 or later. Upgrade dp_patch, or install a torch version that its README lists."
        )


@functools.cache
def _failed_experiments() -> list[str]:
    """A name may stay while its meaning changes. With these, that would change a result and raise nothing."""
    experiments = _counts_saved_tensors, _sees_shared_gradients, _marks_function_forwards
    with natively(), outside_inference_mode(grad=True):
        return [str(experiment.__doc__) for experiment in experiments if not experiment()]


def _counts_saved_tensors() -> bool:
    """a count of the graphs that have saved a tensor"""
    saved = torch.zeros(1)
    before = count_owners(saved)
    product = torch.zeros(1, requires_grad=True) * saved
    return count_owners(saved) > before and product.requires_grad


def _sees_shared_gradients() -> bool:
    """a count of the references to a gradient"""
    parameter = torch.zeros(1)
    set_gradient(parameter, torch.zeros(1))
    is_alone = not is_gradient_shared(parameter)
    gradient = gradient_of(parameter)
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


def locate(name: str) -> tuple[Any, str]:
    """The owner and the attribute that ``"module:Class.attribute"`` names."""
    module, _, path = name.partition(":")
    *owners, attribute = path.split(".")
    return functools.reduce(getattr, owners, importlib.import_module(module)), attribute


def _exists(name: str) -> bool:
    try:
        return hasattr(*locate(name))
    except (ImportError, AttributeError):
        return False
