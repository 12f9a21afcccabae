import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_lightning_gan_fits_its_data(devices, monkeypatch):
    pytest.importorskip("pytorch_lightning")
    monkeypatch.syspath_prepend(EXAMPLES)
    before, after, used = runpy.run_path(str(EXAMPLES / "lightning_gan.py"))["main"]()
    assert after < before / 4
    assert used == {0, 1}
