"""The benchmark runs, at a tiny size. Its times are not judged; its other figures are exact."""

import gc
import importlib
import importlib.util
from pathlib import Path

import pytest
import torch

# The most that replicas may cost, over stock's.
LIMITS_OF_REPLICAS = {
    "Python calls: a model that is not wrapped": 1.0,
    "Bytes: training": 1.01,
    "Bytes: stored activations that nobody reads": 1.01,
    "Bytes: accumulating 8 batches": 0.14,
    'Bytes: 7 of 8 layers frozen, `broadcast="changed"`': 0.14,
    'Bytes: evaluation, `broadcast="changed"`': 0.01,
    "Peak memory: training": 1.05,
    "Peak memory: accumulating 8 batches": 1.5,
}
# For each model. benchmarks/steps.py says what these are ratios to.
LIMITS_OF_EXACT_CALLS = {"Bytes": 1.5, "Load": 1.15, "Peak memory": 0.5}


def rows_of_table(output):
    header, _, *rows = (line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("|"))
    return [dict(zip(header, row, strict=True)) for row in rows]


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
        rows = rows_of_table(output)
        assert all(row["Figure"] in progress for row in rows)
        assert not can_plot or plot.read_bytes().startswith(b"\x89PNG")
        return output.partition(".")[0], rows

    return bench


def test_on_simulated_devices_it_says_so_and_the_limits_on_bytes_calls_and_memory_hold(bench):
    title, rows = bench(*(["--simulate"] if torch.cuda.device_count() >= 2 else []))
    assert title == "Cost on 4 simulated devices"
    ratios = {row["Figure"]: float(row["dp_patch / stock"]) for row in rows}
    assert len(ratios) == 14
    assert {name: ratios[name] for name, limit in LIMITS_OF_REPLICAS.items() if ratios[name] > limit} == {}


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
    rows = rows_of_table(capsys.readouterr().out)
    assert len(rows) == 9
    assert [row for row in rows if float(row["exact"]) >= LIMITS_OF_EXACT_CALLS[row["Figure"].partition(":")[0]]] == []
