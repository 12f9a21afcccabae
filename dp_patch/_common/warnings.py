"""Announcing guesses, once each, with a remedy."""

import contextlib
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

from dp_patch import _python
from dp_patch._common import options

_NOT_THE_USERS = ("dp_patch", "torch", "contextlib", "copy")
EXACT_REMEDY = (
    "For one device's result, use dp_patch's mode=\"exact\" with a plain DataParallel. A subclass that runs the steps "
    "itself, a hand-written loop and a Lightning step with a *_step_end hook stay on replicas in every mode."
)


class DataParallelWarning(UserWarning):
    """dp_patch had to guess how an attribute behaves across devices."""

    __module__ = "dp_patch"


class Site(NamedTuple):
    """One attribute of one module, in words that outlive the module."""

    owner: type
    path: str = ""  # of the module within the wrapped one
    name: str = "forward"

    def __str__(self) -> str:
        qualified = f"{self.path}.{self.name}" if self.path else self.name
        return f"`{qualified}` ({self.owner.__name__}.{self.name})"

    def advice(self, condition: str, rule: str) -> str:
        """A line to paste, after the condition under which it gives the right value.

        It targets the class, since we cannot know what the user calls the model.
        """
        owner = self.owner.__name__
        if getattr(sys.modules.get("torch.nn"), owner, None) is self.owner:
            owner = f"torch.nn.{owner}"
        argument = f"{self.name}={rule}" if self.name.isidentifier() else f"**{{{self.name!r}: {rule}}}"
        return f"If it {condition}: dp_patch.declare({owner}, {argument})"


_announced: weakref.WeakKeyDictionary[type, set[tuple[str, str]]] = weakref.WeakKeyDictionary()
_postponed: ContextVar[list[Callable[[], None]] | None] = ContextVar("postponed", default=None)
_is_rehearsal = ContextVar("is_rehearsal", default=False)


def warn_stays_on_replicas(kind: type, reason: str) -> None:
    """In exact mode, where the user expects one device's result."""
    if options.value_of("mode") == "exact":
        problem = f"stays on replicas in exact mode, because {reason}. What looks across the batch sees one shard"
        warn_once(Site(kind), problem, "For one device's result, do without that.", topic="stays on replicas")


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """Mark calls that must not use up a warning: those that ``verify`` makes on copies, and those of watched replicas.

    A model whose first call is such a one appears in no report either.
    """
    token = _is_rehearsal.set(True)
    try:
        yield
    finally:
        _is_rehearsal.reset(token)


def is_rehearsal() -> bool:
    return _is_rehearsal.get()


def was_announced(site: Site, topic: str = "") -> bool:
    return (site.name, topic) in _announced.get(site.owner, ())


def warn_once(site: Site, problem: str, remedy: str, *, topic: str = "") -> None:
    """Warn unless this attribute of this class has been warned about before, on this topic."""

    def announce() -> None:
        if not was_announced(site, topic):
            warnings.warn(f"{site} {problem}. {remedy}", DataParallelWarning, stacklevel=_depth_of_caller())
            # Only now: a filter that makes an error of it must refuse the guess every time.
            _announced.setdefault(site.owner, set()).add((site.name, topic))

    _now_or_later(announce)


def warn_guess(site: Site, problem: str, advice: str) -> None:
    warn_once(site, problem, f"{EXACT_REMEDY} {advice}")


def _now_or_later(announce: Callable[[], None]) -> None:
    if is_rehearsal():
        return
    postponed = _postponed.get()
    if postponed is None:
        announce()
    else:
        postponed.append(announce)


def stop_postponing() -> None:
    """Give warnings at once again. Ctrl-C may have cut short the end of an earlier :class:`Postponed` block."""
    _postponed.set(None)


class Postponed:
    """Holds warnings until the block is done. A filter may make errors of them, with state half written."""

    def __enter__(self) -> None:
        self._announcements: list[Callable[[], None]] = []
        self._token = _postponed.set(self._announcements)

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        _postponed.reset(self._token)
        if failure is None:
            for announce in self._announcements:
                _now_or_later(announce)


def add_note(error: BaseException, note: str) -> None:
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:  # notes are not printed yet
        vars(error).setdefault("__notes__", []).append(note)
        error.args = (f"{error}\n{note}",)


def _depth_of_caller() -> int:
    """The stack level of the first frame outside dp_patch, torch and the standard helpers between them."""
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in _python.callers())
    return next((depth for depth, name in enumerate(packages) if name not in _NOT_THE_USERS), 1)
