"""How the option ``devices`` has run earlier calls. A pass that is repeated must go the same way, to draw the same."""

import collections
import contextlib
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from dp_patch import _torch
from dp_patch._common.arguments import glance_at
from dp_patch._record import find_record
from dp_patch._sharded import parts

_MOST_FORMS = 1024

_trials = WeakIdKeyDictionary()  # by model: for each form of a single sample, whether its first call spread anything
_containers = WeakIdKeyDictionary()  # by a layer: the makeup of each shared model that starts with it
# The latest calls on one device that have added to a graph, each with the numbers of its nodes.
_unshared: collections.deque[tuple[weakref.ref[nn.Module], range]] = collections.deque(maxlen=4096)


def had_nothing_to_share(module: nn.Module, args: Any, kwargs: Any) -> bool:
    """Whether this is a single sample like one for which an exact call has only lost time."""
    outcomes = _trials.get(module)
    return bool(outcomes) and outcomes.get(_form_of_single_sample(module, args, kwargs)) is False


@contextlib.contextmanager
def noting_shared(module: nn.Module, args: Any, kwargs: Any) -> Iterator[None]:
    """For the block that makes an exact call."""
    if not find_record(module):  # a slice such as `layers[:2]` is a new module each time, but of the same makeup
        first, makeup = _makeup_of(module)
        _containers.setdefault(first, set()).add(makeup)
    form, start = _form_of_single_sample(module, args, kwargs), parts.now()
    yield
    if form and len(outcomes := _trials.setdefault(module, {})) < _MOST_FORMS:
        # Each spread tensor moves the clock on. The first outcome stands, since a graph may yet repeat that call.
        outcomes.setdefault(form, parts.now() > start + 1)


def note_unshared(module: nn.Module, first_node: int) -> None:
    if nodes := range(first_node, _torch.next_node_number()):
        _unshared.append((weakref.ref(module), nodes))


def was_shared(module: nn.Module) -> bool:
    """For a call in a backward, such as a checkpoint's: whether the forward's call of this module was an exact one."""
    first, makeup = _makeup_of(module)
    if not (find_record(module) or makeup in _containers.get(first, ())):
        return False
    node = _torch.running_node_number()
    callers = [caller() for caller, nodes in list(_unshared) if node in nodes]
    return not any(caller is not None and caller is not module and _contains(caller, first) for caller in callers)


def _form_of_single_sample(module: nn.Module, args: Any, kwargs: Any) -> Hashable | None:
    """What tells this call from others, if no argument has two rows. The forward may yet make many of the one."""
    values = *args, *kwargs.values()
    tensors = [tensor for value in values for tensor in glance_at(value).tensors]
    if any(tensor.is_nested or (tensor.ndim and tensor.shape[0] > 1) for tensor in tensors):
        return None
    counts = [value for value in values if type(value) is int]
    first = next((tensor.shape for tensor in tensors if tensor.ndim), None)  # masks and caches grow with each token
    return first and (first, len(tensors), module.training, *counts)


def _makeup_of(module: nn.Module) -> tuple[nn.Module, Hashable]:
    layers = [member for member in _torch.modules_of(module) if getattr(member, _torch.PARAMETERS)]
    return layers[0], (weakref.ref(type(module)), *map(id, layers))


def _contains(model: nn.Module, layer: nn.Module) -> bool:
    return id(layer) in _torch.modules_by_id(model)
