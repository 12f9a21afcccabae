"""Replacing attributes of torch, and putting them back."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

_stand_ins: dict[tuple[object, str], Callable[..., Any]] = {}


class Patches(ExitStack):
    """An exit stack that also undoes attribute replacements."""

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute, whether or not this build of torch has it."""
        self.enter_context(mock.patch.object(owner, name, value, create=True))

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
        self.replace(owner, name, functools.partial(wrapper, getattr(owner, name, None)))
