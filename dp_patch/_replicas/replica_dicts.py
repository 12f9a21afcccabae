"""The two dicts of a replica that are no plain ones, so that it looks to libraries as stock's does."""

from collections.abc import Callable, MutableMapping
from typing import Any

from torch import nn

from dp_patch import _torch


class ReplicaDict(dict[str, Any]):
    """A replica's ``__dict__``.

    ``Module.__setattr__`` alone asks for the parameters with ``get``, in order to refuse a tensor under a
    parameter's name. Stock replicas allow that. Answering with none lets the tensor shadow the parameter.
    """

    __slots__ = ("__weakref__", "replica_set")
    replica_set: object  # that a replica keeps alive, for whoever holds it

    def get(self, name: str, default: Any = None, /) -> Any:  # type: ignore[override]
        return {} if name == _torch.PARAMETERS else dict.get(self, name, default)


class Parameters(dict[str, Any]):
    """A replica's ``_parameters``. As in stock, its weights are in its ``vars()`` too, so edits must reach both."""

    __slots__ = ("own_dict",)
    own_dict: Callable[[], Any]

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        if (own_dict := self.own_dict()) is not None:
            own_dict[name] = value

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        dict.pop(self.own_dict() or {}, name, None)

    def pop(self, name: str, /, *default: Any) -> Any:
        if name in self:
            dict.pop(self.own_dict() or {}, name, None)
        return super().pop(name, *default)

    update = MutableMapping.update  # which, unlike dict's, goes through `__setitem__`

    def clear(self) -> None:
        for name in list(self):
            del self[name]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (dict(self),)


def is_replica(module: nn.Module) -> bool:
    return type(vars(module)) is ReplicaDict
