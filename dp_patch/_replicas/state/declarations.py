"""Recording declared rules, and finding the ones that apply to a module."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping

from torch import nn

from dp_patch import _torch
from dp_patch._common.lock import LOCK
from dp_patch._replicas.state import module_data
from dp_patch._replicas.state.rules import Rule, Split, parse

Provider = Callable[[nn.Module], Mapping[str, Rule]]

_by_class: weakref.WeakKeyDictionary[type, dict[str, Rule]] = weakref.WeakKeyDictionary()
_providers: list[tuple[type, Provider]] = []


def declare(module_or_class: nn.Module | type[nn.Module], /, **rules: str | Split) -> None:
    """Say how attributes and buffers behave across devices, which also silences their warnings.

    Declarations survive ``deepcopy``, and leave no trace in pickles.

    Args:
        module_or_class: a module, which includes its descendants, or a class, which includes its subclasses.
        **rules: for each name ``"auto"``, ``"first"``, ``"mean"``, ``"min"``, ``"max"``, ``"sum"``,
            ``"local"``, ``"stock"`` or a :class:`Split`.

    Example:
        >>> dp_patch.declare(net, rows="sum", hidden=dp_patch.Split(dim=1))
    """
    target = _torch.model_in(module_or_class)
    if not issubclass(target if isinstance(target, type) else type(target), nn.Module):
        names = ", ".join(f"`{name}`" for name in rules) or "rules"
        raise TypeError(f"Cannot declare {names} on {target!r:.60}. Pass the nn.Module that owns it, or its class.")
    parsed = {name: parse(name, rule) for name, rule in rules.items()}
    with LOCK:
        if isinstance(target, type):
            _by_class.setdefault(target, {}).update(parsed)
        else:
            for module in _torch.modules_of(target):
                own = module_data.own_data(module)
                (own.declared if module is target else own.inherited).update(parsed)
        module_data.announce_change()


def has_declarations(modules: Collection[nn.Module]) -> bool:
    """The rules that adapters provide do not count."""
    if any(own.declared or own.inherited for own in map(module_data.find_data, modules)):
        return True
    return any(rules and any(isinstance(module, kind) for module in modules) for kind, rules in list(_by_class.items()))


def unmatched(model: nn.Module) -> Iterator[tuple[str, str, Rule]]:
    """The module's path, the name and the rule of each declaration in a model that covers no attribute."""
    modules = dict(_torch.named_modules(model))
    for path, module in modules.items():
        for name, rule in module_data.find_data(module).declared.items():
            if not any(_has(member, name) for member in _torch.modules_of(module)):
                yield path, name, rule
    for kind, rules in list(_by_class.items()):
        paths = [path for path, module in modules.items() if isinstance(module, kind)]
        for name, rule in rules.items() if paths else ():
            if not any(_has(modules[path], name) for path in paths):
                yield paths[0], name, rule


def _has(module: nn.Module, name: str) -> bool:
    tables = (vars(module).get(kind, ()) for kind in _torch.REGISTRIES)
    return name in vars(module) or hasattr(type(module), name) or any(name in table for table in tables)


def provide_rules(kind: type, provider: Provider) -> Callable[[], None]:
    """Let ``provider(module)`` give default rules for instances of ``kind``. Returns the function that ends this."""
    entry = (kind, provider)

    def withdraw() -> None:
        if entry in _providers:
            _providers.remove(entry)
        module_data.announce_change()

    _providers.append(entry)
    module_data.announce_change()
    return withdraw


def rules_for(module: nn.Module, from_ancestors: Mapping[str, Rule]) -> tuple[Mapping[str, Rule], Mapping[str, Rule]]:
    """A module's rules, and those that it passes on to its descendants. The nearest declaration wins."""
    own = module_data.find_data(module)
    passed_on = {**own.inherited, **from_ancestors, **own.declared}
    defaults: dict[str, Rule] = {}
    for kind, provider in _providers:
        if isinstance(module, kind):
            defaults.update(provider(module))
    for kind in reversed(type(module).__mro__) if _by_class else ():  # a class can be unhashable
        defaults.update(_by_class.get(kind, ()))
    return {**defaults, **passed_on}, passed_on
