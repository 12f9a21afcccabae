"""How the option ``devices`` has run earlier calls. A pass that is repeated must go the same way, to draw the same."""

import collections
import weakref
from collections.abc import Hashable

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from dp_patch import _torch
from dp_patch._record import find_record

_containers = WeakIdKeyDictionary()  # by a layer: the makeup of each shared model that starts with it
# The latest calls on one device that have added to a graph, each with the numbers of its nodes.
_unshared: collections.deque[tuple[weakref.ref[nn.Module], range]] = collections.deque(maxlen=4096)


def note_shared(module: nn.Module) -> None:
    """Before an exact call. A slice such as ``layers[:2]`` is a new module each time, but of the same makeup."""
    if not find_record(module):
        first, makeup = _makeup_of(module)
        _containers.setdefault(first, set()).add(makeup)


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
    outer = [caller for caller in callers if caller is not None and caller is not module]
    return not any(id(first) in _torch.modules_by_id(caller) for caller in outer)


def _makeup_of(module: nn.Module) -> tuple[nn.Module, Hashable]:
    layers = [member for member in _torch.modules_of(module) if getattr(member, _torch.PARAMETERS)]
    return layers[0], (weakref.ref(type(module)), *map(id, layers))
