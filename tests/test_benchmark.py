"""The benchmark runs, at a tiny size. Its times are not judged; its other figures are exact."""

import gc
import importlib
import importlib.util
from pathlib import Path

import pytest
import torch


@pytest.fixture
def main(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    gc.freeze()  # or each of the benchmark's collections would go through all that the suite has imported
    yield importlib.import_module("benchmarks.__main__").main
    gc.unfreeze()


@pytest.fixture
def bench(main, capsys, tmp_path):
    """Gives the title and the rows of the table, having checked the progress lines and the plot."""

    def bench(*arguments):
        plot = tmp_path / "new" / "plot.png"
        can_plot = importlib.util.find_spec("matplotlib")
        main(["--quick", *arguments, *(["--plot", str(plot)] if can_plot else [])])
        output, progress = capsys.readouterr()
        header, _, *rows = (line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("|"))
        assert all(row[0] in progress for row in rows)
        assert not can_plot or plot.read_bytes().startswith(b"\x89PNG")
        return output.partition(".")[0], [dict(zip(header, row, strict=True)) for row in rows]

    return bench


def test_on_simulated_devices_it_says_so_and_the_limits_on_bytes_calls_and_memory_hold(bench):
    title, rows = bench(*(["--simulate"] if torch.cuda.device_count() >= 2 else []))
    assert title == "Cost on 4 simulated devices"
    exact = [row for row in rows if not row["Figure"].startswith("Host time")]
    assert (len(rows), len(exact)) == (14, 8)
    assert [row for row in exact if row["Holds"] != "yes"] == []


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_on_gpus_it_times_one_device_stock_dp_patch_and_ddp(bench):
    title, rows = bench()
    assert f"on {torch.cuda.device_count()} GPUs" in title and len(rows) == 3
    assert all(row[name].endswith(" ms") for row in rows for name in ("one device", "stock", "dp_patch", "DDP"))


def test_one_gpu_is_listed_several_times_and_both_modes_are_timed(bench, monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    title, rows = bench("--one-gpu")
    assert "one GPU, as device_ids=[0, 0, 0, 0]" in title
    assert all(row[name].endswith(" ms") for row in rows for name in ("stock", "dp_patch", "dp_patch, exact", "DDP"))


def test_a_plot_that_cannot_be_written_is_refused_before_measuring(main, capsys):
    with pytest.raises(SystemExit):
        main(["--plot", "plot.txt"])
    assert "ends in .png, .svg or .pdf" in capsys.readouterr().err


def test_exact_steps_keep_the_limits_on_bytes_load_and_memory(main, capsys):
    importlib.import_module("benchmarks.steps").main(["--quick"])
    lines = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("|")][2:]
    counted = [line for line in lines if "Host time" not in line[0]]
    assert (len(lines), len(counted)) == (12, 9)
    assert [line for line in counted if line[-1] != "yes |"] == []
