"""A tensor's version counter, memory and owners, and tensors that have no memory."""

import collections
import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _python
from dp_patch._torch.modes import below_autograd, keeping_history, natively

_C: Any = torch._C
TensorMeta = torch._C._TensorMeta
GROUPED_PRODUCT = "torch._grouped_mm"  # which `F.grouped_mm` calls without asking `__torch_function__`


def version(tensor: Tensor) -> int:
    """How often a tensor was edited in place. Inference tensors keep no count."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:  # without a Python call for each
        return list(map(operator.attrgetter("_version"), tensors))
    except RuntimeError:
        return list(map(version, tensors))


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def base_of(tensor: Tensor) -> Tensor:
    """The tensor of which this is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_batched(tensor: Tensor) -> bool:
    """Whether it is one of many gradients that a backward under ``vmap`` computes at once."""
    return bool(_C._functorch.is_batchedtensor(tensor) or _C._dispatch_keys(tensor).has(_BATCHED))


_BATCHED = _C._parse_dispatch_key("Batched")


def is_from_inference(tensor: Tensor) -> bool:
    """Like ``is_inference``, but also for one that has only been given other memory since."""
    try:
        return tensor._version < 0 or tensor.is_inference()
    except RuntimeError:
        return True


def can_swap_data(old: Tensor, new: Tensor) -> bool:
    """Whether ``old.data = new`` works, and no graph that saved ``old`` would see it."""
    return (
        type(old) is type(new)
        and torch._has_compatible_shallow_copy_type(old, new)
        and not (old.requires_grad or new.requires_grad or old.is_inference())
        and count_owners(old) <= count_owners(old.detach())
    )


def count_owners(tensor: Tensor) -> int:
    """How many references to the tensor there are in C++, where a graph keeps what it has saved."""
    return int(tensor._use_count())  # type: ignore[attr-defined]


def count_holders(reference: Callable[[], Any]) -> int:
    """How many variables and containers hold the tensor behind a weak reference. Graphs and views do not count."""
    count, is_owned_natively = _references_to(reference)
    return count - _references_without_holders()[is_owned_natively]


def _references_to(reference: Callable[[], Any]) -> tuple[int, bool]:
    tensor = reference()
    _C._TensorBase._fix_weakref(tensor)  # older releases pass an object that only C++ holds back to Python by this
    return _python.count_references(tensor), _C._TensorBase._use_count(tensor) > 1


@functools.cache
def _references_without_holders() -> tuple[int, int]:
    """For a tensor alone, and for one that C++ owns too. Some releases then count one reference more."""
    with torch.inference_mode(False):
        tensors = [torch.zeros(1, device="cpu"), torch.zeros(1, device="cpu")]
        tensors.append(tensors[1].view(1))
    references = list(map(weakref.ref, tensors[:2]))
    alone, owned = (_references_to(reference)[0] - 1 for reference in references)
    return alone, owned


def is_uninitialized(kind: type) -> bool:
    return issubclass(kind, nn.parameter.UninitializedTensorMixin)  # type: ignore[attr-defined]


def mark_as_parameter(tensor: Any) -> None:
    """Make a tensor subclass pass ``isinstance(tensor, nn.Parameter)``."""
    tensor._is_param = True


def storage_key(tensor: Tensor) -> int | None:
    """The same number for all tensors on the same memory, while any of them lives."""
    with natively():
        try:
            return int(tensor.untyped_storage()._cdata)
        except RuntimeError:  # sparse, or wrapped by a transform
            return None


def storage_keys(tensors: Sequence[Tensor]) -> list[int | None]:
    try:
        with natively():
            return list(map(operator.attrgetter("_cdata"), map(Tensor.untyped_storage, tensors)))
    except RuntimeError:
        return list(map(storage_key, tensors))


set_data = Tensor.data.__set__  # type: ignore[attr-defined]


def renew_accumulator(leaf: Tensor) -> None:
    """Let later graphs end in a new node for this leaf. torch drops the old one only when the dtype changes."""
    values = leaf.data
    try:
        set_data(leaf, values.new_empty(0, dtype=torch.float32 if values.dtype is torch.float64 else torch.float64))
    finally:
        set_data(leaf, values)


def parse_to(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None, Any]:
    """The device, dtype and memory format that the arguments of ``Tensor.to`` ask for."""
    device, dtype, _, memory_format = _C._nn._parse_to(*args, **kwargs)
    return device, dtype, memory_format


def native_attribute(tensor: Tensor, name: str) -> Any:
    """What torch itself holds for a subclass's instance, whatever the subclass would answer."""
    with natively():
        return getattr(Tensor, name).__get__(tensor)


add_in_place = torch._foreach_add_


def copies_of(tensors: list[Tensor], dtypes: list[torch.dtype]) -> list[Tensor]:
    """A copy of each in its dtype, in few kernels."""
    if any(tensor.is_sparse for tensor in tensors):
        return [tensor.to(dtype).clone() for tensor, dtype in zip(tensors, dtypes, strict=True)]
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor, dtype in zip(tensors, dtypes, strict=True)]
    copy_each(copies, tensors)
    return copies


def copy_each(targets: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    """``copy_`` for each pair, in few kernels. Each kernel gets one pair of dtypes, and only those that all have."""
    groups = collections.defaultdict(list)
    for target, source in zip(targets, tensors, strict=True):
        groups[target.dtype, source.dtype].append((target, source))
    for dtypes, pairs in groups.items():
        if len(pairs) > 1 and _COMMON_DTYPES.issuperset(dtypes):
            torch._foreach_copy_(*zip(*pairs, strict=True))  # type: ignore[arg-type]
        else:
            for target, source in pairs:
                target.copy_(source)


_COMMON_DTYPES = frozenset({torch.float32, torch.float16, torch.bfloat16, torch.float64})


# The numbers of all in one row. For a single tensor that is a view.
flattened: Callable[[Sequence[Tensor]], Tensor] = torch._utils._flatten_dense_tensors


def aliases_in(
    buffer: Tensor, shapes: Sequence[Sequence[int]], strides: Sequence[Sequence[int]], offsets: Sequence[int]
) -> list[Tensor]:
    """Tensors on the buffer's memory that are no views to autograd, so each has a version counter of its own."""
    if _C._len_torch_dispatch_stack():  # a mode's own call would make views all the same
        return [view.data for view in map(buffer.as_strided, shapes, strides, offsets)]
    with below_autograd():
        return list(map(buffer.as_strided, shapes, strides, offsets))


# Operators that native code calls without having worked out any argument from the tensor's shape.
SHAPE_BLIND = frozenset(
    getattr(torch.ops.aten, name).default
    for name in ("alias", "clone", "detach", "_to_copy", "_has_compatible_shallow_copy_type")
)


def plain_alias_of(tensor: Tensor) -> Tensor:
    """A plain tensor on the memory of a subclass's instance, with its gradient, and with no reference to it."""
    with natively(), _C._DisableTorchDispatch(), keeping_history():
        if is_view(tensor):
            return Tensor.as_subclass(tensor, Tensor)
        return Tensor.detach(tensor).requires_grad_(tensor.requires_grad)


# Whether operators reach `__torch_function__`. Another subclass may have turned that off.
subclasses_are_asked: Callable[[], bool] = _C._is_torch_function_enabled

# The stronger way to make native code raise when it asks for a tensor's memory. Only builds with CUDA have it.
_refuse_pointers = getattr(_C, "_set_storage_data_ptr_access_error_msg", None)
_make_wrapper: Any = Tensor._make_wrapper_subclass  # type: ignore[attr-defined]
# What torch says in words of its own: under the weaker guard, and when a subclass is made of a wrapper subclass.
REFUSALS = ("Cannot access data pointer of Tensor", "the raw Tensor object is already associated to a python object")


def tensor_without_memory(kind: type, shape: Sequence[int], strides: Sequence[int], like: Tensor, refusal: str) -> Any:
    """An instance of a wrapper subclass. Native code that asks for its memory gets an error, not a null pointer."""
    with natively():
        tensor = _make_wrapper(
            kind, shape, strides, None, None, like.dtype, torch.strided, like.device, False, like.requires_grad
        )
    if _refuse_pointers:
        _refuse_pointers(_C._storage_address(tensor), refusal)
    else:
        _C._set_throw_on_mutable_data_ptr(tensor)  # `const_data_ptr` gets past it
    return tensor


def can_be_replaced(tensors: Sequence[Tensor]) -> bool:
    """Whether these, a tensor and views of it, are all that is on their memory, and no graph or kernel holds one."""
    base, *views = tensors
    with natively():
        storage = base.untyped_storage()  # which counts as a user
        owners = [1 + sum(map(is_view, views)), *[1] * len(views)]
        is_alone = _C._storage_Use_Count(storage._cdata) == 1 + len(tensors)
        return is_alone and list(map(count_owners, tensors)) == owners and not base.requires_grad


def exchange(tensor: Tensor, other: Tensor) -> None:
    """Let two objects swap their classes and all that torch knows of them. They keep their attributes."""
    tensor.__class__, other.__class__ = type(other), type(tensor)
    _C._swap_tensor_impl(tensor, other)
