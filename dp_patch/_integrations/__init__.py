"""Adapters for frameworks, each applied once its framework has been imported.

An adapter is a module with a function ``apply(package, patches)``. This one imports neither them nor torch.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from dp_patch._common import options

if TYPE_CHECKING:
    from dp_patch._patching import Patches

# Each adds an adapter's patches to those that are in force only inside exact calls.
for_exact_calls: list[Callable[["Patches"], None]] = []

_ADAPTERS = {  # by the package that each adapts
    "torchmetrics": "torchmetrics.adapter",
    "lightning_fabric": "fabric",
    "lightning.fabric": "fabric",
    "pytorch_lightning": "lightning",
    "lightning.pytorch": "lightning",
    "transformers.training_args": "huggingface.gpu_count",
    "transformers.modeling_utils": "huggingface.attention",
    "transformers.trainer": "huggingface.adapter",
    "transformers.trainer_seq2seq": "huggingface.adapter",
    "transformers.integrations.moe": "huggingface.experts",
}
_patches: dict[str, "Patches"] = {}
_failed: set[str] = set()


def activate() -> None:
    """Adapt the frameworks that are imported, now or later. Called on every ``enable()``."""
    _hook_imports()
    for name in _ADAPTERS:
        if package := sys.modules.get(name):
            _adapt(name, package)


def deactivate() -> None:
    """Undo every adapter. Called on every ``disable()``."""
    for name in reversed(_ADAPTERS):
        if name in _patches:
            _patches[name].undo()


@functools.cache  # import hooks cannot be unregistered, so these serve for good
def _hook_imports() -> None:
    import wrapt

    for name in _ADAPTERS:
        wrapt.register_post_import_hook(functools.partial(_adapt, name), name)


def _adapt(name: str, package: ModuleType) -> None:
    from dp_patch._patching import Patches

    patches = _patches.setdefault(name, Patches())
    if options.current is None or patches or name in _failed:
        return
    try:
        importlib.import_module(f"{__name__}.{_ADAPTERS[name]}").apply(package, patches)
    except Exception as error:  # raising here would fail the program's import
        patches.undo()
        _failed.add(name)
        version = getattr(sys.modules.get(name.partition(".")[0]), "__version__", "of unknown version")
        print(
            f"dp_patch cannot adapt {name} {version} and leaves it as it is "
            f"({type(error).__name__}: {error}). Use a version that dp_patch's docs/frameworks.md lists.",
            file=sys.stderr,
        )
