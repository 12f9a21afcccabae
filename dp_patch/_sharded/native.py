"""Native code that meets a spread tensor without passing through ``__torch_function__``.

It gets the right values. But autograd has already tied its result to the empty stand-in and not to the parts, so a
gradient that came this way would be lost. It is refused instead.
"""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._sharded.tensor import Sharded, all_spread, live, map_operands, whole_of

_NATIVE_CODE = (
    "dp_patch: native code called {} on a tensor whose rows lie on several devices, and the gradient cannot return "
    "that way. If that code treats rows independently, wrap its caller in dp_patch.rowwise(). Otherwise pass it "
    'tensor.as_subclass(torch.Tensor), which is whole, or use mode="replicas".'
)
UNSEEN_FUNCTION = (
    "dp_patch: an autograd.Function got a tensor whose rows lie on several devices, through a name that was bound to "
    "its apply() before dp_patch was enabled. The gradient cannot return that way. Call it as MyFunction.apply(...), "
    "or call dp_patch.enable() before that name is bound."
)


def run(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def plain(tensor: Tensor) -> Tensor:
        if type(tensor) is not Sharded:
            return tensor
        with _torch.above_autograd():
            whole: Tensor = whole_of(tensor)
            if whole.requires_grad:
                guard_gradients([tensor], _NATIVE_CODE.format(operator))
                if torch.is_grad_enabled() and not _torch.native_attribute(tensor, "requires_grad"):
                    _refuse(_NATIVE_CODE.format(operator))
        return whole

    plain_args, plain_kwargs = map_operands(plain, (args, kwargs))
    result = operator(*plain_args, **plain_kwargs)
    return args[0] if args and result is plain_args[0] and type(args[0]) is Sharded else result


def guard_gradients(tensors: Sequence[Tensor], refusal: str) -> None:
    """Raise if a gradient ever arrives at the empty stand-in of one of these."""
    for tensor in tensors:
        if type(tensor) is Sharded and _torch.native_attribute(tensor, "requires_grad"):
            with _torch.natively():
                if not (_torch.native_attribute(tensor, "grad_fn") or _torch.gradient_hooks_of(tensor)):
                    Tensor.register_hook(tensor, functools.partial(_refuse, refusal))


def _refuse(refusal: str, gradient: object = None) -> NoReturn:
    raise RuntimeError(refusal)


def set_attribute(tensor: Tensor, name: str, value: Any) -> None:
    """``Tensor.__setattr__``. torch would take the memory of an assigned tensor without asking its class."""
    if type(value) is Sharded and type(tensor) is not Sharded and name in ("data", "grad"):
        value = whole_of(value)
    super(Tensor, tensor).__setattr__(name, value)


def make_all_real() -> None:
    """Give every spread tensor memory and a history of its own, so that it works without any of our patches."""
    for tensor in all_spread():
        whole = whole_of(tensor)
        is_tied = _torch.native_attribute(tensor, "grad_fn") is not None
        with _torch.natively():
            if not is_tied and whole.is_inference() == Tensor.is_inference(tensor):
                with torch.inference_mode(whole.is_inference()), torch.enable_grad():
                    Tensor.requires_grad_(tensor, False)
                    _torch.forget_accumulator(tensor)
                    _torch.set_data(tensor, whole.detach())
                    if whole.requires_grad:
                        _torch.tie(tensor, whole)
        live.pop(id(tensor), None)
