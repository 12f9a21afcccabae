"""``torch.jit.script`` of a wrapper, or of a model with wrappers in it, compiles their models in their place."""

import contextlib
from typing import Any

from torch import nn

from dp_patch import _torch
from dp_patch._patching import AnyFunction, Span
from dp_patch._wrapper.one_device import has_own_scatter

first_script = Span()


def prepare(wrapper: Any) -> Any:
    """The wrapper's ``__prepare_scriptable__``. torch would leave another result in the wrapper's parent for good."""
    first_script.hold()
    return wrapper


def create_script_module(
    wrapped: AnyFunction, /, nn_module: nn.Module, stubs_fn: Any, *args: Any, **kwargs: Any
) -> Any:
    if kwargs.get("is_tracing"):  # the tracer runs the wrapper's forward
        return wrapped(nn_module, stubs_fn, *args, **kwargs)
    model = _unwrapped(nn_module)
    if model is not nn_module and _torch.is_scripted(type(model)):
        return model
    # Inner wrappers give way to their models for as long as the compiler looks.
    tables = [
        getattr(module, _torch.CHILDREN) for module in _torch.modules_of(model) if not _torch.is_scripted(type(module))
    ]
    with contextlib.ExitStack() as stack:
        for table in tables:
            for name, child in list(table.items()):
                if (inner := _unwrapped(child)) is not child:
                    stack.callback(table.__setitem__, name, child)
                    table[name] = inner
        return wrapped(model, stubs_fn, *args, **kwargs)


def _unwrapped(module: Any) -> Any:
    """The model inside all its wrappers. One with a forward of its own is left for TorchScript to compile."""
    while isinstance(module, _torch.DataParallel) and isinstance(module.module, nn.Module):
        if getattr(module.forward, "__func__", None) is not _torch.DataParallel.forward:
            break
        if has_own_scatter(module) or _torch.has_call_hooks(module):
            raise RuntimeError(
                f"torch.jit.script would leave out the forward hooks or the scatter of this {type(module).__name__}. "
                "Script its `module` if they are not needed, or use torch.jit.trace, which runs them."
            )
        module = module.module
    return module
