"""A module's private tables, and the parts of ``torch.nn.parallel`` that have no public name."""

import operator
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _python

PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
REGISTRIES = (CHILDREN, PARAMETERS, BUFFERS)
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
REPLICATE = "_replicate_for_data_parallel"
CONVERT = "torch.nn:Module._apply"  # behind `to()`, `half()` and their like
FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
HOOKS = tuple(name for name, value in vars(nn.Module()).items() if "_hooks" in name and isinstance(value, dict))
# An RNN derives these from its own weights, so they describe one device only.
FLAT_WEIGHTS = frozenset({"_flat_weights", "_flat_weights_names", "_flat_weight_refs"})
# What `flatten_parameters()` calls. It moves the weights, and changes no value.
RNN_FLATTENING = frozenset({Tensor.data_ptr, torch._use_cudnn_rnn_flatten_weight, torch._cudnn_rnn_flatten_weight})

_PARALLEL = "torch.nn.parallel.data_parallel"
# Programs rebind the name, in any of its places, to a subclass of their own.
DataParallel: Any = next(
    (kind for kind in getattr(sys.modules[_PARALLEL], "DataParallel", object).__mro__ if kind.__module__ == _PARALLEL),
    None,
)
_SCRIPT_MODULE: Any = getattr(getattr(torch, "jit", None), "ScriptModule", ())  # newer releases have no TorchScript
_MODULE_CALL = getattr(getattr(nn.Module, "_call_impl", None), "__code__", None)


def parallel_module(name: str) -> Any:
    """A submodule of ``torch.nn.parallel``, which the package hides behind a function of the same name."""
    return sys.modules[f"torch.nn.parallel.{name}"]


def model_in(module: Any) -> Any:
    """What a ``DataParallel`` wraps. Anything else is returned as it is."""
    return module.module if isinstance(module, DataParallel) else module


def is_lazy(module: nn.Module) -> bool:
    """Whether some of its weights do not exist yet."""
    return isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params()


def is_stock(function: Any) -> bool:
    """Whether this is one of the functions of ``torch.nn.parallel`` itself, with nobody's wrapper around it."""
    return type(function) is FunctionType and function.__globals__.get("__package__") == "torch.nn.parallel"


def is_scripted(kind: type) -> bool:
    return issubclass(kind, _SCRIPT_MODULE)


def overrides_replication(kind: type[nn.Module]) -> bool:
    method = kind._replicate_for_data_parallel
    # fx overrides it only because its `__new__` makes a class without a forward. We do not call `__new__`,
    # and its copy drops hooks and attributes, and takes the graph away from the source.
    return method is not nn.Module._replicate_for_data_parallel and method.__module__ != "torch.fx.graph_module"


replicate_one = operator.methodcaller(REPLICATE)


def never_resizes_buffers(kind: type[nn.Module]) -> bool:
    return issubclass(kind, nn.modules.batchnorm._NormBase) and kind.forward.__module__.startswith("torch.nn.")


def script_attributes(module: Any) -> dict[str, Any]:
    """The numbers, strings and tensors of a TorchScript module, which live outside its ``__dict__``."""
    native = module._c
    declared = torch._C.ConcreteModuleType.from_jit_type(native._type()).get_attributes()  # type: ignore[attr-defined]
    registered = {name for table in (PARAMETERS, BUFFERS) for name, _ in getattr(module, table).items()}
    values = {name: native.getattr(name) for name in declared if name not in registered}
    return {name: value for name, value in values.items() if isinstance(value, Tensor | int | float | str | None)}


def has_old_backward_hook(module: nn.Module) -> bool:
    """Whether it has one from ``register_backward_hook``, which hangs on the last graph node of its forward."""
    return bool(module._backward_hooks) and not module._is_full_backward_hook


_CALL_HOOKS = (*FORWARD_HOOKS, "_backward_hooks", "_backward_pre_hooks")
call_hooks_of = operator.attrgetter(*_CALL_HOOKS)


def global_call_hooks() -> list[dict[int, Any]]:
    return [getattr(nn.modules.module, f"_global{name}") for name in _CALL_HOOKS]


def hooks_registered() -> int:
    """How many hooks of any kind the process has registered so far."""
    return torch.utils.hooks.RemovableHandle.next_id


def serves_module_hook(hook: object) -> bool:
    """Whether torch has put this on a graph node, to run a module's backward hook."""
    return getattr(hook, "__module__", None) == "torch.utils.hooks"


def running_modules() -> Iterator[nn.Module]:
    """The modules whose calls this thread is in, from the innermost."""
    return (_python.first_argument(frame) for frame in _python.callers() if frame.f_code is _MODULE_CALL)


def flat_weights_of(layer: nn.Module) -> list[Any]:
    """The weights that an RNN hands to its kernel. While it is being built, some may be missing."""
    return list(getattr(layer, "_flat_weights", ()))
