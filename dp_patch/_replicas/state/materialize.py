"""Giving up the replicas' values, so that the source holds only plain tensors on device 0."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from dp_patch._common.arguments import replace_tensors
from dp_patch._common.values import MISSING
from dp_patch._common.warnings import Site, warn_once
from dp_patch._replicas.state import module_data
from dp_patch._sharded.tensor import Sharded, is_stand_in, whole_of


def materialize(modules: Iterable[nn.Module], *, detach: bool = False) -> None:
    """With ``detach``, the graphs go too, since they hold memory on the other devices."""
    for module in modules:
        stored = module_data.stored_of(module)
        spread = [name for name, value in vars(module).items() if is_stand_in(value)]  # as exact calls leave them
        for name in vars(module).keys() & {*stored, *spread}:
            _make_plain(module, name, detach)
        for name, own in stored.items():  # each replica will get its own again, where others' values are shared
            own.outdate()
            own.note_shown(vars(module).get(name, MISSING))


def join_stored_shards() -> None:
    """For code that takes only plain tensors. No result changes, since the next call splits them as they were."""
    for module in module_data.modules_with_stored():
        for name, stored in module_data.stored_of(module).items():
            shown = [entry.shown() for entry in stored.recent]
            if shown and all(type(tensor) is Sharded for tensor in shown) and not stored.ownership.objects:
                _make_plain(module, name, detach=False)
                stored.outdate()
                stored.note_shown(vars(module)[name])


def _make_plain(module: nn.Module, name: str, detach: bool) -> None:
    attributes = vars(module)
    site = Site(type(module), "", name)
    attributes[name] = replace_tensors(lambda tensor: _plain(tensor, site, detach), attributes[name])


def _plain(tensor: Any, site: Site, detach: bool) -> Tensor:
    try:
        whole: Tensor = whole_of(tensor)
    except Exception as error:  # such as out of memory. The other attributes must still be made plain.
        warn_once(site, f"could not be merged ({error!r})", "It keeps only device 0's value.", topic="merge")
        whole = tensor._parts.tensors[0]
    return whole.detach() if detach and not whole.is_leaf else whole
