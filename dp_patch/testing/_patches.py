"""Replacing attributes of torch, and putting them back."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

_MISSING = object()
_stand_ins: dict[tuple[object, str], Callable[..., Any]] = {}


class Patches(ExitStack):
    """An exit stack that also undoes attribute replacements."""

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute, whether or not this build of torch has it."""
        original = vars(owner).get(name, _MISSING)
        setattr(owner, name, value)
        if original is _MISSING:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, original)

    def replace(self, owner: object, name: str, stand_in: Callable[..., Any]) -> None:
        """Replace a function, if this version of torch has it.

        A module that is first imported during a simulation can keep the replacement for good
        (``from torch.cuda import device_count``), so it falls back on the original afterwards.
        """
        original = getattr(owner, name, None)
        if original is None:
            return
        key = (owner, name)

        @functools.wraps(original, updated=())
        def forward(*args: Any, **kwargs: Any) -> Any:
            return _stand_ins.get(key, original)(*args, **kwargs)

        _stand_ins[key] = stand_in
        self.callback(_stand_ins.pop, key)
        self.set(owner, name, forward)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Like `replace`, with the original passed as the first argument."""
        if hasattr(owner, name):
            self.replace(owner, name, functools.partial(wrapper, getattr(owner, name)))
