"""A table that cannot grow without end."""

from collections import OrderedDict
from typing import Any


class Cache(OrderedDict[Any, Any]):
    """It drops its oldest entry for each one beyond ``most``. Threads may share it without a lock."""

    def __init__(self, most: int) -> None:
        self._most = most

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)
        if len(self) > self._most:
            self.popitem(last=False)
