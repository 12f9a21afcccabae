"""Loading a checkpoint with or without the wrapper's ``module.`` prefix."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from dp_patch import _torch
from dp_patch._patching import AnyFunction

_PREFIX = "module."


def load_state_dict(wrapped: AnyFunction, module: nn.Module, /, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(state_dict, Mapping) and all(isinstance(key, str) for key in state_dict):
        state_dict = _fitted(state_dict, module)
    return wrapped(module, state_dict, *args, **kwargs)


def _fitted(state: Mapping[str, Any], module: nn.Module) -> Mapping[str, Any]:
    """Add or remove the prefix, if no key matches the module as it is and some do afterwards."""
    renamings = [_without_prefix] * any(key.startswith(_PREFIX) for key in state)
    renamings += [_with_prefix] * isinstance(module, _torch.DataParallel)
    if not renamings:
        return state
    names = set(_torch.weight_names(module))
    if names.isdisjoint(state):
        for rename in renamings:
            if not names.isdisjoint(map(rename, state)):
                return _renamed(state, rename)
    return state


def _renamed(state: Mapping[str, Any], rename: Callable[[str], str]) -> Mapping[str, Any]:
    result: Any = OrderedDict((rename(key), value) for key, value in state.items())
    if (versions := getattr(state, _torch.STATE_METADATA, None)) is not None:
        # Its keys are the paths of modules. Where two become one, the model's comes after the wrapper's, and wins.
        renamed = {rename(f"{path}." if path else "").removesuffix("."): entry for path, entry in versions.items()}
        setattr(result, _torch.STATE_METADATA, renamed)
    return result  # type: ignore[no-any-return]


def _with_prefix(key: str) -> str:
    return _PREFIX + key


def _without_prefix(key: str) -> str:
    return key.removeprefix(_PREFIX)
