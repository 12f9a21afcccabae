"""The adapters apply whichever comes first, the import or ``enable()``, and ``disable()`` undoes them exactly."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

import dp_patch

PRELUDE = """
import importlib, importlib.util, sys
import dp_patch

CLASSES = {
    "pytorch_lightning": ["LightningModule", "Trainer"],
    "lightning.pytorch": ["LightningModule"],
    "lightning_fabric": ["Fabric"],
    "lightning.fabric": ["Fabric"],
    "torchmetrics": ["Metric", "MetricCollection"],
    "transformers.trainer": ["Trainer"],
}
PACKAGES = [name for name in CLASSES if importlib.util.find_spec(name.partition(".")[0])]

def attributes(name):
    package = importlib.import_module(name)
    classes = [getattr(package, kind) for kind in CLASSES[name]]
    strategies = getattr(package, "strategies", None)
    classes += filter(None, [getattr(strategies, "DataParallelStrategy", None)])
    return [dict(vars(kind)) for kind in classes], list(getattr(strategies, "StrategyRegistry", ()))

def adapted():
    values = {name: [value for own in attributes(name)[0] for value in own.values()] for name in PACKAGES}
    homes = {name: {getattr(value, "__globals__", {}).get("__name__") for value in values[name]} for name in values}
    return [name for name in PACKAGES if "dp_patch._patching" in homes[name]]

def check_cycle():
    assert adapted() == []
    stock = list(map(attributes, PACKAGES))
    for _ in range(2):
        dp_patch.enable()
        dp_patch.enable()
        assert adapted() == PACKAGES
        assert "dp" in attributes("pytorch_lightning")[1]
        dp_patch.disable()
        assert list(map(attributes, PACKAGES)) == stock
"""
ORDERS = {
    "enable, import": """
dp_patch.enable()
assert sys.modules.keys().isdisjoint(["torch", *CLASSES])
assert adapted() == PACKAGES
dp_patch.disable()
check_cycle()
""",
    "import, enable, disable, import": """
import lightning_fabric
PACKAGES = ["lightning_fabric"]
dp_patch.enable()
assert adapted() == PACKAGES
dp_patch.disable()
PACKAGES += ["pytorch_lightning", "torchmetrics"]
check_cycle()
""",
}


def python(script, *paths):
    paths = [*map(str, paths), str(Path(dp_patch.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    environment = {**os.environ, "DP_PATCH": "0", "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)


@pytest.mark.skipif(not importlib.util.find_spec("pytorch_lightning"), reason="needs Lightning")
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.slow
def test_any_order_of_import_enable_and_disable_works(order):
    result = python(PRELUDE + ORDERS[order])
    assert result.returncode == 0, result.stderr
    assert "dp_patch" not in result.stderr


@pytest.mark.skipif(not importlib.util.find_spec("lightning_utilities"), reason="needs what Lightning depends on")
def test_an_unknown_version_is_reported_once_and_left_as_it_is(tmp_path):
    (tmp_path / "pytorch_lightning.py").write_text(
        "__version__ = '99.0'\nclass LightningModule:\n    def log(self): pass\nstock = LightningModule.log\n"
    )
    script = """
import dp_patch
dp_patch.enable()
import pytorch_lightning as pl
assert pl.LightningModule.log is pl.stock and dp_patch.is_enabled()
dp_patch.disable()
dp_patch.enable()
"""
    result = python(script, tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("dp_patch cannot adapt pytorch_lightning 99.0") == 1
    assert "log_dict" in result.stderr
