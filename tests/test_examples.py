"""The examples that need no framework, run as scripts."""

import contextlib
import re
import runpy
from pathlib import Path

import pytest
import torch

import dp_patch
from benchmarks.unchecked import unchecked_devices

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name):
        monkeypatch.syspath_prepend(EXAMPLES)
        with dp_patch.disabled():
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        output = capsys.readouterr().out
        assert re.match("Running on 2 (GPUs|simulated devices)", output)
        return output

    return run


def test_quickstart_shows_dp_patch_agreeing_with_one_device_wherever_stock_does_not(run):
    rows = [re.split(r"\s{2,}", line.strip()) for line in run("quickstart.py").splitlines() if re.match(r"   \S", line)]
    assert len(rows) == 8
    for label, one_device, stock, patched in rows:
        assert patched == one_device != stock, label


@pytest.mark.filterwarnings("error::dp_patch.DataParallelWarning")
def test_whole_batch_shows_both_ways_agreeing_with_one_device(run):
    rows = [
        re.split(r"\s{2,}", line.strip()) for line in run("whole_batch.py").splitlines() if re.match(r"   \S", line)
    ]
    assert [way for *_, way in rows] == ["exact 50% 50%"] * 4 + ["replicas"]
    for label, one_device, stock, patched, _ in rows:
        assert patched == one_device != stock, label


@pytest.mark.filterwarnings("error::dp_patch.DataParallelWarning")
def test_the_gan_fits_its_data(run):
    # The simulator's checks would take most of the time.
    with contextlib.nullcontext() if torch.cuda.device_count() >= 2 else unchecked_devices(2):
        output = run("gan.py")
    distances = [float(figure) for figure in re.findall(r"distance (\S+)", output)]
    assert distances[0] > 1 and distances[-1] < 0.3  # the nearest that one bell curve gets is about 0.5
    assert "Gan: 240 calls" in output


def test_the_gan_keeps_its_tensors_on_the_right_devices_and_fails_under_stock(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    main = runpy.run_path(str(EXAMPLES / "gan.py"))["main"]
    main.__globals__["STEPS"] = 2
    with dp_patch.disabled():
        main()
    assert "Gan: 4 calls" in capsys.readouterr().out
    with dp_patch.disabled(), monkeypatch.context() as stock:
        stock.setattr(dp_patch, "enable", lambda **options: None)
        with pytest.raises(AttributeError, match="'Gan' object has no attribute 'fake'"):
            main()
