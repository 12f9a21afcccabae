"""What ``torch.jit.trace``, ``torch.jit.script`` and ``torch.export`` are doing with a module."""

import inspect
import sys

import torch
from torch import nn

from dp_patch._torch.compiler import is_recording

# `torch.jit.script` looks it up after it has called every `__prepare_scriptable__`.
SCRIPT_MODULE_BUILDER = "torch.jit._recursive:create_script_module"

_TRACER = sys.modules.get("torch.jit._trace")


def is_recorded(module: nn.Module) -> bool:
    """Whether this call of a module goes into a program, or is the one with which the tracer checks its program."""
    traced = getattr(_TRACER, "_trace_module_map", None)
    return is_recording() or (traced is not None and any(member is module for member in (*traced, *traced.values())))


def is_exporting_strictly() -> bool:
    """Whether the compiler reads this code for ``torch.export``.

    In some releases it takes ``torch.compiler.is_exporting()`` to be true under ``torch.compile`` too.
    torch 2.6 does not tell.
    """
    return bool(torch.compiler.is_dynamo_compiling() and getattr(torch.compiler, "_is_exporting_flag", False))


def is_exported_method(kind: type, name: str) -> bool:
    """Whether it is marked with ``torch.jit.export``."""
    method = inspect.getattr_static(kind, name, None)
    modifier = vars(method).get("_torchscript_modifier") if inspect.isfunction(method) else None
    return modifier is not None and modifier is torch._jit_internal.FunctionModifiers.EXPORT


def has_call_hooks(module: nn.Module) -> bool:
    """Whether it has a forward hook or a forward pre-hook."""
    return bool(module._forward_hooks or module._forward_pre_hooks)
