"""The tensor that the model sees. It has the whole batch's shape, and no memory of its own."""

import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._sharded import geometry
from dp_patch._sharded.partition import Partition
from dp_patch._sharded.parts import Parts

NO_MEMORY = (
    "dp_patch: native code asked for the memory of a tensor whose rows lie on several devices. If the kernel treats "
    "rows independently, wrap the function that calls it in dp_patch.rowwise(). Otherwise pass it "
    'tensor.as_subclass(torch.Tensor), which is whole, or use mode="replicas".'
)

# Every spread tensor, by its id. A WeakValueDictionary would add a tenth to the host time of each operator.
live: "dict[int, weakref.ref[Sharded]]" = {}


class Sharded(Tensor):
    """Stands for a tensor on device 0. Operators reach it through ``__torch_function__``, above autograd.

    What models ask for most is answered here at once. All else goes through ``dispatch``.
    """

    __slots__ = ("_parts",)
    _parts: Parts

    # Set by the modules that handle operators, which import this one.
    run_function: ClassVar[Callable[..., Any]]
    run_native: ClassVar[Callable[..., Any]]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls.run_function(func, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.run_native(func, args, kwargs or {})

    @staticmethod
    def _leave_devices() -> None:
        """Make every spread tensor whole. The simulator looks for this name, and calls it before its devices go."""
        for tensor in all_spread():
            tensor._parts.make_whole()

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        parts = self._parts
        return parts.shape if parts.whole is None else parts.whole.shape

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return example_of(self).dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        parts = self._parts
        return parts.partition.device_0 if parts.whole is None else parts.whole.device

    def size(self, dim: Any = None) -> Any:  # type: ignore[override]
        shape = self.shape
        if dim is None:
            return shape
        return shape[dim] if type(dim) is int and -len(shape) <= dim < len(shape) else meta_like(self).size(dim)

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return self.shape.numel()

    def __len__(self) -> int:
        return self.shape[0] if self.shape else len(whole_of(self))

    def as_subclass(self, cls: Any) -> Any:
        return whole_of(self).as_subclass(cls)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        whole = _with_own_attributes(self)
        if self.is_leaf and not self._parts.is_stored:
            whole.grad = None if self.grad is None else whole_of(self.grad)
        return copy.deepcopy(whole, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _with_own_attributes(self).__reduce_ex__(protocol)


def _with_own_attributes(tensor: Sharded) -> Tensor:
    """The plain tensor that is saved or copied in its place."""
    parts = tensor._parts
    if parts.is_stored:  # the graph is the replicas', and stock would have copied nothing of it
        with torch.no_grad():
            whole: Tensor = parts.gather() if parts.whole is None else parts.whole.detach()
    else:
        whole = whole_of(tensor)
        whole = whole.detach().requires_grad_(tensor.requires_grad) if tensor.is_leaf else whole
    vars(whole).update(vars(tensor))
    return whole


def wrap(parts: Parts) -> Sharded:
    # It claims a gradient where the parts need one, so that native code leaves a trace that `native` can refuse.
    tensor: Sharded = _torch.tensor_without_memory(Sharded, parts.shape, parts.strides, parts.tensors[0], NO_MEMORY)
    tensor._parts = parts
    live[id(tensor)] = weakref.ref(tensor, functools.partial(live.pop, id(tensor)))
    return tensor


def all_spread() -> list[Sharded]:
    return [tensor for reference in list(live.values()) if (tensor := reference()) is not None]


def from_parts(tensors: Sequence[Tensor], axis: int, partition: Partition) -> Sharded:
    return wrap(Parts.of(tensors, axis, partition))


def parts_of(value: object) -> Parts | None:
    """Its parts, if this is a tensor that is still spread."""
    return value._parts if type(value) is Sharded and value._parts.whole is None else None


def whole_of(value: Any) -> Any:
    """The plain tensor that stands behind a spread one from now on. Any other value is returned as it is."""
    if type(value) is not Sharded:
        return value
    value._parts.make_whole()
    return value._parts.whole


def plain_tensors_of(value: Any) -> Sequence[Any]:
    """Its parts if it is spread, and otherwise the plain value alone."""
    parts = parts_of(value)
    return parts.tensors if parts else [whole_of(value)]


def example_of(tensor: Sharded) -> Tensor:
    """A plain tensor of the same dtype, layout and kind of device."""
    parts = tensor._parts
    return parts.tensors[0] if parts.whole is None else parts.whole


def meta_like(tensor: Sharded) -> Tensor:
    """A plain tensor of the same shape, strides and dtype, perhaps without memory."""
    parts = tensor._parts
    return geometry.meta_tensor(parts.shape, parts.strides, tensor.dtype) if parts.whole is None else parts.whole


def map_operands(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply ``function`` to the tensors among an operator's arguments. Containers without a change are kept."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_operands(function, item) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return items if isinstance(value, list) else tuple(items)
    elif type(value) is dict:
        return {name: map_operands(function, item) for name, item in value.items()}
    return value


def operands_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = value if isinstance(value, list | tuple) else value.values() if type(value) is dict else ()
    return [tensor for item in items for tensor in operands_in(item)]
