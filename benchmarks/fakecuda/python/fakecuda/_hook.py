"""Steps into `import torch`. Processes that never import torch pay nothing."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Finder:
    """Leaves the search to the other finders, and wraps the loading of `torch` and `torch._C`."""

    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in ("torch", "torch._C") or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is None or spec.loader is None or spec.origin is None:
            return spec
        loader = spec.loader
        execute = loader.exec_module
        folder = os.path.dirname(spec.origin)

        def load_torch(module: ModuleType) -> None:
            del vars(loader)["exec_module"]
            from fakecuda import _build

            _build.load(folder)  # first, because torch looks for CUDA only once, while `torch._C` initialises
            execute(module)
            from fakecuda import _patches

            _patches.apply()

        def load_bindings(module: ModuleType) -> None:
            del vars(loader)["exec_module"]
            execute(module)
            from fakecuda import _runtime

            _runtime.add_cuda_bindings(module)

        vars(loader)["exec_module"] = load_torch if name == "torch" else load_bindings
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
