"""Python imports this at start-up, because `run` puts its folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

import fakecuda._hook


def _run_the_shadowed_sitecustomize() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    elsewhere = [entry for entry in sys.path if os.path.realpath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


fakecuda._hook.install()
_run_the_shadowed_sitecustomize()
