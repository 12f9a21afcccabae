"""Parameters as replicas see them.

A replica's weight is an inner node of the graph, so that its gradient flows to the source. torch refuses
much on such a tensor that it allows on a parameter. The class here lets it pass for one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._common.values import subclass_made_for
from dp_patch._replicas.running import current_replica
from dp_patch._sharded.tensor import whole_of

# Entries in a replica parameter's `__dict__`. They are ours, and are not copied to the source.
WANTS_GRAD = "_replica_requires_grad"  # what `requires_grad` reports, where the real flag may differ
GRADIENT_TARGET = "_replica_gradient_target"  # where gradients go if it is unfrozen
DATA_REPLACED = "_replica_data_replaced"
MARKS = frozenset({WANTS_GRAD, GRADIENT_TARGET, DATA_REPLACED})

_real_requires_grad: Any = Tensor.requires_grad
_real_data: Any = Tensor.data


class ReplicaParameter(nn.Parameter):
    """A replica's copy of a parameter."""

    source_class: type[nn.Parameter] = nn.Parameter

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """``type(p)(data)``, as ``deepcopy`` does it, makes an ordinary parameter."""
        return cls.source_class(*args, **kwargs)

    @property  # type: ignore[override]
    def requires_grad(self) -> bool:
        return self.__dict__[WANTS_GRAD] if WANTS_GRAD in self.__dict__ else _real_requires_grad.__get__(self)  # type: ignore[no-any-return]

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        marks = vars(self)
        with _torch.outside_inference_mode(grad=True):
            if not wanted and not self.is_leaf:
                marks[GRADIENT_TARGET] = self.clone()  # a view would hold its base, in a cycle that nothing collects
                self.detach_()
            elif wanted and self.is_leaf and GRADIENT_TARGET in marks:
                _torch.tie(self, marks.pop(GRADIENT_TARGET).requires_grad_())
            elif self.is_leaf:
                _real_requires_grad.__set__(self, wanted)
        marks[WANTS_GRAD] = wanted

    def requires_grad_(self, mode: bool = True, *, requires_grad: bool | None = None) -> "ReplicaParameter":
        self.requires_grad = mode if requires_grad is None else requires_grad
        return self

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        alias: Tensor = _real_data.__get__(self)
        if running := current_replica():
            running.data_aliases.setdefault(id(self), []).append(alias)
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        _real_data.__set__(self, value)
        vars(self)[DATA_REPLACED] = True
        if running := current_replica():
            running.data_replaced.add(id(self))
            running.data_aliases.pop(id(self), None)  # they would keep the old memory


def replica_class(kind: type) -> type:
    """The class for copies of a parameter of this class. It keeps a subclass's methods where that is safe."""
    is_subclass = kind is not nn.Parameter and issubclass(kind, nn.Parameter)
    if not is_subclass or _torch.overrides_torch_function(kind) or "__slots__" in vars(kind):
        return ReplicaParameter
    made = subclass_made_for(kind, "source_class")
    return made or type(kind.__name__, (ReplicaParameter, kind), {"source_class": kind})


def make_replica_parameters(copies: Sequence[Tensor], classes: Sequence[type]) -> None:
    """Turn plain tensors into replica parameters. Tensor subclasses keep their class."""
    for copy, kind in zip(copies, classes, strict=True):
        if type(copy) is Tensor:
            object.__setattr__(copy, "__class__", kind)  # past ours, which only looks for spread tensors
        else:
            _torch.mark_as_parameter(copy)


def new_parameter(wrapped: Callable[..., Any], cls: type, /, data: Any = None, *args: Any, **kwargs: Any) -> Any:
    """``nn.Parameter(self.weight)`` on a replica, which torch would refuse for the weight's class.

    And one made of a spread tensor, which would stay spread.
    """
    return wrapped(cls, data.data if isinstance(data, ReplicaParameter) else whole_of(data), *args, **kwargs)


def register_parameter(wrapped: Callable[..., None], module: nn.Module, /, name: str, param: Any) -> None:
    """torch refuses a replica's weight for having a ``grad_fn``. On one device, it is a parameter like any other."""
    if not issubclass(type(param), ReplicaParameter):
        return wrapped(module, name, param)
    wrapped(module, name, None)  # for its checks
    getattr(module, _torch.PARAMETERS)[name] = param
    return None


def convert(module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    """What ``to()`` and its like do to a replica's own parameters: they may change dtype, but never device."""
    for parameter in vars(module)[_torch.PARAMETERS].values():
        if parameter is not None:
            with torch.no_grad():
                converted = function(parameter)
                if converted.dtype != parameter.dtype:
                    parameter.data = converted.to(parameter.device)
