"""Makes a model that works on one GPU work the same under ``torch.nn.DataParallel``.

Importing this package patches nothing and does not import torch.

PYTEST_DONT_REWRITE: ``DP_PATCH=1`` imports it before pytest loads its plugin, which pytest would warn about.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dp_patch._activation.switch import disable, disabled, enable, enabled, is_enabled
from dp_patch._common.warnings import DataParallelWarning

if TYPE_CHECKING:
    from dp_patch import testing as testing
    from dp_patch._api import Split, declare, explain, per_device, release, rowwise, verify

__version__ = "0.4.0"
__all__ = [
    "DataParallelWarning",
    "Split",
    "declare",
    "disable",
    "disabled",
    "enable",
    "enabled",
    "explain",
    "is_enabled",
    "per_device",
    "release",
    "rowwise",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name != "testing" and name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Importing torch may apply a pending patch, which must not find our own modules half imported.
    importlib.import_module("torch")
    if name == "testing":
        return importlib.import_module("dp_patch.testing")
    return getattr(importlib.import_module("dp_patch._api"), name)


def __dir__() -> list[str]:
    return sorted({*__all__, "testing", "__version__"})
