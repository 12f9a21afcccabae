"""Reversible changes to other libraries."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import wrapt

from dp_patch import _python

AnyFunction = Callable[..., Any]


class Patches:
    """A group of wrappers that are removed together, and can be applied again.

    A wrapper that cannot be removed, because another library has wrapped it in turn, passes calls through.
    """

    def __init__(self) -> None:
        self._undo_steps: list[Callable[[], object]] = []
        self._wrappers: dict[tuple[Any, Any], AnyFunction] = {}
        self._active = set[AnyFunction]()

    def __bool__(self) -> bool:
        return bool(self._undo_steps)

    def wrap(self, owner: object, name: str, replacement: AnyFunction) -> None:
        """Route calls of ``owner.name`` through ``replacement(wrapped, *args, **kwargs)``."""
        if type(static := inspect.getattr_static(owner, name, None)) is staticmethod:  # and it must stay one
            return self.set(owner, name, staticmethod(self._wrapper_for(static.__func__, replacement)))  # type: ignore[arg-type]

        def make_wrapper(wrapped: Any) -> AnyFunction:
            wrapper = self._wrapper_for(wrapped, replacement)
            self.on_undo(functools.partial(_unwrap, owner, name, wrapper))  # before it goes in, in case of Ctrl-C
            return wrapper

        wrapt.wrap_object(owner, name, make_wrapper)  # type: ignore[arg-type]

    def divert(self, module: ModuleType, name: str, replacement: AnyFunction) -> None:
        """Like :meth:`wrap`, but underneath the wrappers that others have put around a function of ``module``.

        They hold the function itself, out of our reach, so it is its code that we exchange.
        """
        for function in _python.functions_of(module):
            if function.__code__.co_name == name and not function.__closure__:
                self.divert_function(function, replacement)

    def divert_function(self, function: Any, replacement: AnyFunction) -> FunctionType:
        """Like :meth:`wrap`, for every name of a function without a closure. Returns a copy of it as it was."""
        original = _python.copy_of_function(function)
        for field in ("__code__", "__kwdefaults__"):
            self.on_undo(functools.partial(setattr, function, field, getattr(function, field)))
        function.__kwdefaults__ = {"_diverted_to": functools.partial(replacement, original)}
        function.__code__ = _diversion.__code__
        return original

    def set(self, owner: Any, name: str, value: object) -> None:
        """Give a class or a function an attribute, in place of one that it has, inherits or lacks."""
        self.on_undo(functools.partial(_restore, owner, name, value, vars(owner).get(name)))
        setattr(owner, name, value)

    def on_undo(self, step: Callable[[], object]) -> None:
        """The step may run twice, if Ctrl-C comes in the middle of :meth:`undo`."""
        self._undo_steps.append(step)

    def undo(self) -> None:
        self._active.clear()
        while self._undo_steps:
            self._undo_steps[-1]()  # listed until it is done, or Ctrl-C would leave its patch in for good
            self._undo_steps.pop()

    def _wrapper_for(self, wrapped: Any, replacement: AnyFunction) -> AnyFunction:
        # Someone may have put back a wrapper of ours that they had saved.
        wrapped = wrapped.__wrapped__ if id(wrapped) in map(id, self._wrappers.values()) else wrapped
        # One wrapper for all bindings and all time: pickle demands the first, and `from ... import` the second.
        key = id(wrapped), replacement
        wrapper = self._wrappers.get(key) or self._wrappers.setdefault(key, self._new_wrapper(wrapped, replacement))
        self._active.add(wrapper)
        return wrapper

    def _new_wrapper(self, wrapped: Any, replacement: AnyFunction) -> AnyFunction:
        # A plain function, because torch.compile and accelerate look through wrapt's proxies and would skip it.
        @functools.wraps(wrapped)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if wrapper in self._active:
                return replacement(wrapped, *args, **kwargs)
            return wrapped(*args, **kwargs)

        return wrapper


class Span:
    """Patches that are in force while something holds them. A lower layer says when, and the patch table which.

    Each method finishes what Ctrl-C has left half done.
    """

    def __init__(self) -> None:
        self.holders: set[object] = set()
        self._patches = Patches()
        self._is_applied = False
        self._apply: Callable[[Patches], None] | None = None
        self._lock = _python.fork_safe_lock()

    def arm(self, apply: Callable[[Patches], None] | None) -> None:
        """Take the patches out. The next :meth:`hold` puts these in."""
        with self._lock:
            self._undo()
            self._apply = apply

    def hold(self, holder: object = None) -> None:
        """Other threads wait until the patches are in."""
        with self._lock:
            self.holders.add(holder)
            if self._apply is not None and not self._is_applied:
                self._undo()
                self._apply(self._patches)
                self._is_applied = True

    def let_go(self, holder: object = None) -> None:
        with self._lock:
            self.holders.discard(holder)
            if not self.holders:
                self._undo()

    def _undo(self) -> None:
        self._is_applied = False
        self._patches.undo()


def _unwrap(owner: object, name: str, wrapper: Any) -> None:
    with contextlib.suppress(wrapt.WrapperNotFoundError, wrapt.WrapperNotOutermostError):
        wrapt.unwrap_object(owner, name, wrapper)


def _restore(owner: type, name: str, value: object, earlier: object) -> None:
    if vars(owner).get(name) is value:
        if earlier is None:
            delattr(owner, name)
        else:
            setattr(owner, name, earlier)


def _diversion(*args: Any, _diverted_to: Any, **kwargs: Any) -> Any:
    return _diverted_to(*args, **kwargs)


def without_our_wrapper(function: Any) -> Any:
    """What ``function`` wraps, if it is a wrapper of ours."""
    is_ours = type(function) is FunctionType and function.__globals__ is globals()
    return vars(function)["__wrapped__"] if is_ours else function
