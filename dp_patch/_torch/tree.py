"""The members of a module tree, read from its tables.

``Module.parameters()`` and its kin will not do: a model may override them, or hide one behind an attribute.
"""

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from torch import Tensor, nn

from dp_patch._torch.modules import BUFFERS, PARAMETERS


def modules_by_id(root: nn.Module) -> dict[int, nn.Module]:
    """Each module once, in torch's order."""
    modules: dict[int, nn.Module] = {}
    pending: list[nn.Module | None] = [root]
    while pending:
        module = pending.pop()
        if module is not None and id(module) not in modules:
            modules[id(module)] = module
            if children := module._modules:
                pending += reversed(list(children.values()))
    return modules


def modules_of(root: nn.Module) -> list[nn.Module]:
    return list(modules_by_id(root).values())


def named_modules(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, with its first path."""
    pending: list[tuple[str, nn.Module | None]] = [("", root)]
    seen = set()
    while pending:
        path, module = pending.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            yield path, module
            pending += [(dotted(path, name), child) for name, child in reversed(list(module._modules.items()))]


def weight_names(module: nn.Module, path: str = "") -> Iterator[str]:
    """Every path that leads to a parameter or buffer."""
    yield from (dotted(path, name) for name in own_weights(module))
    for name, child in module._modules.items():
        if child is not None:
            yield from weight_names(child, dotted(path, name))


def dotted(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def own_weights(module: nn.Module, tables: Sequence[str] = (PARAMETERS, BUFFERS)) -> dict[str, Tensor]:
    """The parameters and buffers of this module alone, by name."""
    entries = (entry for table in tables for entry in getattr(module, table).items())
    return {name: tensor for name, tensor in entries if tensor is not None}


def members_by_id(modules: Iterable[nn.Module], table: str) -> dict[int, Tensor]:
    """The parameters or the buffers of these modules, each once."""
    filled = filter(None, map(attrgetter(table), modules))
    return {id(tensor): tensor for own in filled for tensor in own.values() if tensor is not None}


def weights_of(root: nn.Module, tables: Sequence[str] = (PARAMETERS, BUFFERS)) -> list[Tensor]:
    """Each parameter of the tree once, and then each buffer."""
    modules = modules_of(root)
    return [tensor for table in tables for tensor in members_by_id(modules, table).values()]


def parameters_of(root: nn.Module) -> list[Tensor]:
    return weights_of(root, (PARAMETERS,))


def first_weight_of(root: nn.Module, tables: Sequence[str] = (PARAMETERS, BUFFERS)) -> Tensor | None:
    """Any one parameter or buffer of the tree, without a walk through all of it."""
    pending: list[nn.Module | None] = [root]
    seen = set()
    while pending:
        if (module := pending.pop()) is None or id(module) in seen:
            continue
        for table in tables:
            for tensor in getattr(module, table).values():
                if tensor is not None:
                    return tensor  # type: ignore[no-any-return]
        seen.add(id(module))
        pending += module._modules.values()
    return None


def first_parameter_of(root: nn.Module) -> Tensor | None:
    return first_weight_of(root, (PARAMETERS,))
