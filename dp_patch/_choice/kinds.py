"""Telling kinds of call apart. Sizes and the values of numbers play no part."""

from collections.abc import Hashable, Iterable
from itertools import chain, compress
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import nn

from dp_patch import _torch
from dp_patch._common.arguments import Arguments, glance_at
from dp_patch._common.placement import Placement
from dp_patch._common.values import compound_mask, is_container, is_dict, is_tensor, items_of, lengths_on
from dp_patch._exact.model import Model

_DEEPEST = 8
_MOST_WORDS = 8
_BULKY = "a large container"
_TORCHS_OWN_HOOKS = ("torch.nn.utils.prune", "torch.nn.utils.spectral_norm", "torch.nn.utils.weight_norm")
_training = attrgetter("training")


class Kind(NamedTuple):
    """It holds ids in place of classes and functions, which could keep a model alive.

    Attributes:
        watchers: the program's hooks and modes. Each set of them may do something else to a call.
        members: how many parameters the model has. A call that adds some is unlike the next.
        is_one_batch: the tensor arguments are distinct, and equally long on ``dim``.
    """

    training: tuple[bool, ...]
    grad_mode: str
    arguments: tuple[Hashable, ...]
    is_one_batch: bool
    watchers: tuple[Hashable, ...]
    members: int
    dim: int
    devices: tuple[torch.device, ...]

    @property
    def doubt(self) -> str | None:
        """Why its calls stay exact, whatever the judge finds."""
        if self.watchers:
            return "a hook or a mode of the program's watches it"
        # The kind then says too little for replicas, and they would copy and watch all of that at each call.
        return "replicas would each copy a large Python argument" if _BULKY in self.arguments else None


def kind_of(model: Model, arguments: Arguments, placement: Placement, words: set[str]) -> tuple[Kind, int]:
    """The kind of a call, and its number of rows, which is 0 without a tensor that has the wrapper's ``dim``.

    Args:
        words: the strings that make kinds of their own, as in ``turn="critic"``. The model's first few are added.
    """
    tensors: list[Any] = []
    forms: list[Hashable] = []
    for value in arguments.values():
        if type(value) is str and value.isidentifier() and (value in words or len(words) < _MOST_WORDS):
            words.add(value)
            forms.append(value)
        elif is_container(value) and not (seen := glance_at(value)).is_complete:
            forms.append(_BULKY)
            tensors += seen.tensors
        else:
            forms.append(_form_of(value, tensors, 0))
    modules = model.modules.values()
    lengths = lengths_on(placement.dim, tensors)
    grad_mode = "" if torch.is_grad_enabled() else "no_grad"
    kind = Kind(
        tuple(map(_training, modules)),
        "inference_mode" if torch.is_inference_mode_enabled() else grad_mode,
        (*forms, *arguments.kwargs),
        len(set(lengths)) == 1 and len(set(map(id, tensors))) == len(tensors),
        (*map(_code_of, hooks_of(modules)), *_watchers_of_thread()),
        len(model.parameters),
        placement.dim,
        placement.devices,
    )
    return kind, next((length for length in lengths if length > 1), max(lengths, default=0))


def name_of(kind: Kind, arguments: Arguments) -> str:
    """Such as ``training (Tensor, mixup=True)``."""
    words = ["training" if kind.training[0] else "evaluation", kind.grad_mode, "watched" if kind.watchers else ""]
    named = (f"{name}={_word_for(value)}" for name, value in arguments.kwargs.items())
    return f"{', '.join(filter(None, words))} ({', '.join([*map(_word_for, arguments.args), *named])})"


def hooks_of(modules: Iterable[nn.Module]) -> list[Any]:
    """The program's hooks on the calls of these modules."""
    tables = chain(_torch.global_call_hooks(), chain.from_iterable(map(_torch.call_hooks_of, modules)))
    return [hook for table in filter(None, tables) for hook in table.values() if not _is_torchs_own(hook)]


def has_torchs_hook(owner: Any) -> bool:
    """Whether it is a module whose weight is pruned or normalized before each call."""
    tables = _torch.call_hooks_of(owner) if isinstance(owner, nn.Module) else ()
    return any(_is_torchs_own(hook) for table in tables for hook in table.values())


def _watchers_of_thread() -> list[Hashable]:
    others = {
        "transform": _torch.is_transforming(),
        "autograd.Function": _torch.is_in_unseen_function(),
        "saved-tensor hooks": _torch.has_saved_tensor_hooks(),
    }
    return [*(id(type(mode)) for mode in _torch.modes_of_the_program()), *filter(others.get, others)]


def _is_torchs_own(hook: object) -> bool:
    return any(base.__module__ in _TORCHS_OWN_HOOKS for base in type(hook).__mro__)


def _code_of(hook: Any) -> int:
    """The same for the closures and partials that a program makes anew for each call."""
    function = getattr(hook, "func", hook)
    return id(getattr(function, "__code__", type(function)))


def _is_flag(value: object) -> bool:
    return value is None or type(value) is bool


def _word_for(value: Any) -> str:
    if _is_flag(value) or (type(value) is str and value.isidentifier()):
        return repr(value)
    return "Tensor" if is_tensor(value) else type(value).__name__


def _form_of(value: Any, tensors: list[Any], depth: int) -> Hashable:
    """Adds its tensors to ``tensors``."""
    if is_tensor(value):
        tensors.append(value)
        return id(type(value)), value.ndim, value.dtype, value.device, value.layout, *vars(value)
    if not is_container(value) or depth > _DEEPEST:
        return value if _is_flag(value) else id(type(value))
    items = items_of(value)
    forms = dict.fromkeys(_form_of(item, tensors, depth + 1) for item in compress(items, compound_mask(items)))
    keys = tuple(compress(value, map(is_tensor, items))) if is_dict(value) else ()
    return id(type(value)), *forms, *keys
