"""Reversible changes to other libraries."""

import functools
from collections.abc import Callable
from typing import Any

import wrapt


class Patches:
    """A group of wrappers that are removed together, and can be applied again."""

    def __init__(self) -> None:
        self._active = False
        self._undo_steps: list[Callable[[], object]] = []
        self._wrappers: dict[tuple[Any, Any], Callable[..., Any]] = {}
        # Wrappers that another library has wrapped in turn. They stay in place, passing calls through.
        self._buried: dict[tuple[object, str], Any] = {}

    def wrap(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        """Route calls of ``owner.name`` through ``replacement(wrapped, *args, **kwargs)``."""
        self._active = True
        wrapper = self._buried.pop((owner, name), None)
        if wrapper is None or wrapt.resolve_path(owner, name)[2] in list(wrapt.wrapper_chain(wrapper.__wrapped__)):
            wrapper = wrapt.wrap_object(owner, name, self._make_wrapper, (replacement,))  # type: ignore[arg-type]
        self.on_undo(functools.partial(self._unwrap, owner, name, wrapper))

    def on_undo(self, step: Callable[[], object]) -> None:
        self._undo_steps.append(step)

    def undo(self) -> None:
        self._active = False
        while self._undo_steps:
            self._undo_steps.pop()()

    def _make_wrapper(self, wrapped: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
        if (wrapped, replacement) in self._wrappers:  # all bindings of a function stay one object, as pickle demands
            return self._wrappers[wrapped, replacement]

        # A plain function, because torch.compile and accelerate look through wrapt's proxies and would skip it.
        @functools.wraps(wrapped)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._active:
                return replacement(wrapped, *args, **kwargs)
            return wrapped(*args, **kwargs)

        self._wrappers[wrapped, replacement] = wrapper
        return wrapper

    def _unwrap(self, owner: object, name: str, wrapper: Any) -> None:
        try:
            wrapt.unwrap_object(owner, name, wrapper)
        except (wrapt.WrapperNotFoundError, wrapt.WrapperNotOutermostError):
            self._buried[owner, name] = wrapper


def without_our_wrapper(function: Any) -> Any:
    """What ``function`` wraps, if it is a wrapper of ours."""
    return function.__wrapped__ if getattr(function, "__globals__", None) is globals() else function
