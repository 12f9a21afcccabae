"""Announcing guesses, once each."""

import sys
import warnings
import weakref
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple


class DataParallelWarning(UserWarning):
    """dp_patch had to guess how an attribute behaves across devices."""

    __module__ = "dp_patch"


class Site(NamedTuple):
    """One attribute of one module, in words that outlive the module."""

    owner: type
    path: str  # of the module within the wrapped one, which itself has ""
    name: str

    @property
    def qualified_name(self) -> str:
        return f"{self.path}.{self.name}" if self.path else self.name

    def __str__(self) -> str:
        return f"`{self.qualified_name}` ({self.owner.__name__}.{self.name})"

    def declare_line(self, rule: str) -> str:
        """A line to paste. It targets the class, since we cannot know what the user calls the model."""
        owner = self.owner.__name__
        if getattr(sys.modules.get("torch.nn"), owner, None) is self.owner:
            owner = f"torch.nn.{owner}"
        argument = f"{self.name}={rule}" if self.name.isidentifier() else f"**{{{self.name!r}: {rule}}}"
        return f"dp_patch.declare({owner}, {argument})"


_announced: weakref.WeakKeyDictionary[type, set[tuple[str, str]]] = weakref.WeakKeyDictionary()
_postponed: ContextVar[list[str] | None] = ContextVar("postponed", default=None)


def warn_once(site: Site, problem: str, remedy: str, *, topic: str = "") -> None:
    """Warn unless this attribute of this class has been warned about before, on this topic."""
    names = _announced.setdefault(site.owner, set())
    if (site.name, topic) not in names:
        names.add((site.name, topic))
        warn(f"{site} {problem}. {remedy}")


def warn_guess(site: Site, problem: str, rule: str) -> None:
    warn_once(site, problem, f"To choose, and silence this: {site.declare_line(rule)}")


class Postponed:
    """Holds warnings until the block is done. A filter may make errors of them, with state half written."""

    def __enter__(self) -> None:
        self._messages: list[str] = []
        self._token = _postponed.set(self._messages)

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        _postponed.reset(self._token)
        for message in self._messages if failure is None else ():
            warn(message)


def warn(message: str) -> None:
    messages = _postponed.get()
    if messages is None:
        warnings.warn(message, DataParallelWarning, stacklevel=_depth_of_caller())
    else:
        messages.append(message)


def add_note(error: BaseException, note: str) -> None:
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:  # notes are not printed yet
        vars(error).setdefault("__notes__", []).append(note)
        error.args = (f"{error}\n{note}",)


def _depth_of_caller() -> int:
    """The stack level of the first frame outside dp_patch, torch and the standard helpers between them."""
    frame: FrameType | None = sys._getframe(1)
    depth = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in (
        "dp_patch",
        "torch",
        "contextlib",
        "copy",
    ):
        frame, depth = frame.f_back, depth + 1
    return depth
