"""Showing a framework's object to some code with a few attributes changed."""

from typing import Any

import wrapt


class With(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """An object with some other attributes."""

    def __init__(self, wrapped: Any, **attributes: Any) -> None:
        super().__init__(wrapped)
        self._self_attributes = attributes

    def __getattr__(self, name: str) -> Any:
        return self._self_attributes[name] if name in self._self_attributes else getattr(self.__wrapped__, name)
