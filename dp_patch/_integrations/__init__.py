"""Adapters for frameworks, each applied once its framework has been imported.

An adapter is a module with a function ``apply(package, patches)``. This one imports neither them nor torch.
"""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dp_patch._patching import Patches

# Each adds an adapter's patches to those that are in force only inside exact calls.
for_exact_calls: list[Callable[["Patches"], None]] = []


@dataclass
class _Integration:
    """One adapter for one package."""

    package: str
    adapter: str
    patches: "Patches | None" = None
    hooked: bool = False
    applied: bool = False
    failed: bool = False

    def activate(self) -> None:
        if not self.hooked:  # import hooks cannot be unregistered, so one serves for good
            import wrapt

            self.hooked = True
            wrapt.register_post_import_hook(self._apply, self.package)
        elif package := sys.modules.get(self.package):
            self._apply(package)

    def undo(self) -> None:
        self.applied = False
        if self.patches:
            self.patches.undo()

    def _apply(self, package: ModuleType) -> None:
        if not _active or self.applied or self.failed:
            return
        from dp_patch._patching import Patches

        self.patches, self.applied = self.patches or Patches(), True
        try:
            importlib.import_module(f"{__name__}.{self.adapter}").apply(package, self.patches)
        except Exception as error:  # raising here would fail the program's import
            self.undo()
            self.failed = True
            version = getattr(sys.modules.get(self.package.partition(".")[0]), "__version__", "of unknown version")
            print(
                f"dp_patch cannot adapt {self.package} {version} and leaves it as it is "
                f"({type(error).__name__}: {error}). Use a version that dp_patch's docs/frameworks.md lists.",
                file=sys.stderr,
            )


_INTEGRATIONS = (
    _Integration("torchmetrics", "torchmetrics.adapter"),
    _Integration("lightning_fabric", "fabric"),
    _Integration("lightning.fabric", "fabric"),
    _Integration("pytorch_lightning", "lightning"),
    _Integration("lightning.pytorch", "lightning"),
    _Integration("transformers.training_args", "huggingface.gpu_count"),
    _Integration("transformers.modeling_utils", "huggingface.attention"),
    _Integration("transformers.trainer", "huggingface.adapter"),
    _Integration("transformers.trainer_seq2seq", "huggingface.adapter"),
    _Integration("transformers.integrations.moe", "huggingface.experts"),
)
_active = False


def activate() -> None:
    """Adapt the frameworks that are imported, now or later. Called on every ``enable()``."""
    global _active
    _active = True
    for integration in _INTEGRATIONS:
        integration.activate()


def deactivate() -> None:
    """Undo every adapter. Called on every ``disable()``."""
    global _active
    _active = False
    for integration in reversed(_INTEGRATIONS):
        integration.undo()
