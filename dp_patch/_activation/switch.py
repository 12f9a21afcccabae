"""Turning dp_patch on and off, before or after torch is imported."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, cast

from dp_patch import _integrations, _python
from dp_patch._activation import at_exit
from dp_patch._common import options as _options
from dp_patch._python import Decorated

_lock = _python.fork_safe_lock()
_patched = False


def enable(**options: Any) -> None:
    """Patch ``DataParallel`` for the whole process. Calling it again only changes the options given.

    Args:
        **options: ``mode="auto"`` (the default), ``"exact"`` or ``"replicas"``;
            ``broadcast="auto"`` (the default), ``"always"`` or ``"changed"``;
            ``overlap="on"`` (the default) or ``"off"``;
            ``devices="all"`` or a list of ids, which shares out the calls of modules that have no wrapper;
            ``shares="even"`` or a number for each device, by which exact calls divide the rows among all devices.

    Raises:
        TypeError: for an unknown option.
        ValueError: for a value that is not valid.
        RuntimeError: if this torch or wrapt lacks something the patch relies on. torch is left untouched.

    Example:
        >>> dp_patch.enable(mode="exact")
    """
    with _lock:
        _switch_to(_options.resolve(options))


def disable() -> None:
    """Leave plain values on the wrapped modules, deliver held gradients, and restore torch."""
    _switch_to(None)


def is_enabled() -> bool:
    """Whether dp_patch is on. If torch has not been imported yet, the patch is applied when it is."""
    return _options.current is not None


@dataclass(eq=False)
class _Entry:
    """One block that a thread is inside, with the state to restore."""

    switch: "Switch"
    thread: int
    earlier: Mapping[str, Any] | None


_entries: list[_Entry] = []


class Switch:
    """Turns dp_patch on or off for a ``with`` block or a decorated function, and then restores the earlier state."""

    def __init__(self, enter: Callable[[], None]) -> None:
        self._enter = enter

    def __enter__(self) -> None:
        with _lock:
            earlier = _options.current
            try:
                self._enter()
            except BaseException:
                _switch_to(earlier)
                raise
            _entries.append(_Entry(self, threading.get_ident(), earlier))

    def __exit__(self, *exception: object) -> None:
        with _lock:
            entered = [entry for entry in _entries if entry.switch is self]
            entry = ([entry for entry in entered if entry.thread == threading.get_ident()] or entered)[-1]
            later = _entries[_entries.index(entry) + 1 :]
            _entries.remove(entry)
            if later:  # another thread's, which goes on, and restores in our place
                later[0].earlier = entry.earlier
            else:
                _switch_to(entry.earlier)

    def __call__(self, function: Decorated) -> Decorated:
        if inspect.isclass(function):
            raise TypeError(f"dp_patch cannot decorate the class {function.__name__}. Decorate its methods instead.")

        def plain(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            with self:
                return (yield from function(*args, **kwargs))

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        wrapper = generator if inspect.isgeneratorfunction(function) else plain
        if inspect.iscoroutinefunction(function):
            wrapper = coroutine
        return cast(Decorated, functools.update_wrapper(wrapper, function))


def enabled(**options: Any) -> Switch:
    """Like :func:`enable`, for one ``with`` block or decorated function.

    Example:
        >>> with dp_patch.enabled(broadcast="changed"):
        ...     predictions = model(batch)
    """
    return Switch(functools.partial(enable, **_options.validate(options)))


def disabled() -> Switch:
    """Like :func:`disable`, for one ``with`` block or decorated function."""
    return Switch(disable)


def _switch_to(options: Mapping[str, Any] | None) -> None:
    global _patched
    with _lock:
        if options is None:
            _options.current = None
            _integrations.deactivate()
            if _patched:
                from dp_patch._activation import patch_table

                _patched = False
                patch_table.undo()
            return
        _check_wrapt()
        if "torch" in sys.modules:
            _patch_torch(options)
        else:
            _await_torch()
        _options.current = options
        _integrations.activate()
        if options["devices"] is not None:
            at_exit.say_if_nothing_was_shared_out()


def _check_wrapt() -> None:
    import wrapt

    if not hasattr(wrapt, "unwrap_object"):
        raise RuntimeError(
            "dp_patch needs wrapt 2.4 or later to take its patches back, and an older one is installed. "
            "Nothing was patched. Run: pip install --upgrade wrapt"
        )


def _patch_torch(options: Mapping[str, Any]) -> None:
    global _patched
    if not _patched:
        from dp_patch import _torch

        _torch.check()  # before importing anything that builds on what it checks
    from dp_patch._activation import patch_table

    if not _patched:
        patch_table.apply()
        _patched = True
    patch_table.follow(options["devices"])


@functools.cache  # import hooks cannot be unregistered, so one serves for good
def _await_torch() -> None:
    import wrapt

    wrapt.register_post_import_hook(_on_torch_import, "torch")


def _on_torch_import(torch: ModuleType) -> None:
    with _lock:
        try:
            if _options.current is not None:
                _patch_torch(_options.current)
        except Exception as error:  # raising here would fail the program's `import torch`
            disable()
            print(f"dp_patch is off: {error}", file=sys.stderr)
