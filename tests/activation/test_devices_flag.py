"""An unedited script for one GPU, under the flags and the variables of an installed wheel."""

import re
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples/one_gpu.py"
ON_TWO = ("-m", "dp_patch", "--simulate", "2")
REPORTING = """
    import runpy, sys

    import dp_patch

    with dp_patch.testing.simulated_devices(2):
        print(dp_patch.explain(runpy.run_path(sys.argv[1])["model"]), file=sys.stderr)
"""


def figures(result):
    return list(map(float, re.findall(r"\d+\.\d+", result.stdout)))


@pytest.fixture(scope="module")
def on_one_device(installed):
    result = installed.run(*ON_TWO, "--mode", "exact", SCRIPT)
    assert len(figures(result)) == 2
    return result


def test_exact_mode_without_a_wrapper_ends_by_naming_the_flag(on_one_device):
    assert "--devices all" in on_one_device.stderr.splitlines()[-1]


def test_the_flags_share_it_out_and_verify_it(installed, on_one_device):
    result = installed.run(*ON_TWO, "--devices", "all", "--shares", "1,3", "--explain", "--verify", SCRIPT)
    assert figures(result) == pytest.approx(figures(on_one_device), abs=2e-4)
    assert "work: cuda:0 25%, cuda:1 75%" in result.stderr and "Sequential: 21 calls" in result.stderr
    assert result.stderr.count("dp_patch.verify") == 2 and "is not one device's" not in result.stderr
    assert "--devices" not in result.stderr


def test_the_variables_share_it_out(installed, on_one_device, write):
    result = installed.run(write("reporting.py", REPORTING), SCRIPT, DP_PATCH="1", DP_PATCH_DEVICES="all")
    assert figures(result) == pytest.approx(figures(on_one_device), abs=2e-4)
    assert "work: cuda:0 50%, cuda:1 50%" in result.stderr


NOTHING_SHARED = "has shared nothing out"
CALLING = """
    import gc, sys

    import torch

    import dp_patch

    if "enable" in sys.argv:
        dp_patch.enable(devices="all")
        dp_patch.enable(devices=[0, 1])
    with dp_patch.testing.simulated_devices(2):
        net = torch.nn.Conv2d(3, 8, 3).cuda()
        model = torch.nn.DataParallel(net) if "wrap" in sys.argv else net
        for _ in range(3):
            model(torch.randn(int(sys.argv[1]), 3, 8, 8).cuda()).sum().backward()
        del net, model
        gc.collect()
"""


def test_a_flag_that_has_shared_nothing_out_says_so(installed):
    assert NOTHING_SHARED in installed.run(*ON_TWO, "--devices", "1", SCRIPT).stderr


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("way", ["flag", "variable", "enable"])
def test_batches_of_one_are_told_once_however_the_option_was_set(installed, write, way, rows):
    launcher = ["-m", "dp_patch", "--devices", "all"] if way == "flag" else []
    variables = {"DP_PATCH": "1", "DP_PATCH_DEVICES": "all"} if way == "variable" else {}
    result = installed.run(*launcher, write("train.py", CALLING), rows, way, **variables)
    assert result.stderr.count(NOTHING_SHARED) == (rows == 1)


def test_what_a_wrapper_has_shared_out_counts(installed, write):
    assert NOTHING_SHARED not in installed.run(write("train.py", CALLING), 4, "enable", "wrap").stderr


def test_workers_crashes_and_programs_without_torch_are_told_nothing(installed, write):
    with_worker = """
        import multiprocessing

        import torch

        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process(target=print)
            worker.start(), worker.join()
    """
    variables = {"DP_PATCH": "1", "DP_PATCH_DEVICES": "all"}
    assert installed.run(write("train.py", with_worker), **variables).stderr.count(NOTHING_SHARED) == 1
    assert NOTHING_SHARED not in installed.execute("import torch; 1 / 0", status=1, **variables).stderr
    assert not installed.execute("pass", **variables).stderr


@pytest.mark.parametrize("flag", ["--devices", "--shares"])
def test_a_bad_value_stops_the_launcher_before_the_script(installed, flag):
    result = installed.run("-m", "dp_patch", flag, "first", SCRIPT, status=2)
    assert f"{flag}='first' is not valid" in result.stderr and not result.stdout


MARKED = """
    import pytest
    import torch

    import dp_patch

    def shares():
        net = torch.nn.Linear(3, 5).cuda()
        net(torch.randn(8, 3).cuda())
        return dp_patch.explain(net).shares

    @pytest.mark.dp_patch(devices=2)
    def test_a_number_only_simulates():
        assert torch.cuda.device_count() == 2 and shares() == ()

    @pytest.mark.dp_patch(devices="all", shares=(1, 3))
    def test_all_is_the_option(dp_patch_devices):
        assert shares() == (0.25, 0.75)

    @pytest.mark.dp_patch(devices=[0, 2])
    @pytest.mark.parametrize("dp_patch_devices", [3], indirect=True)
    def test_a_list_is_the_option(dp_patch_devices):
        assert shares() == (0.5, 0.5) and not torch.cuda.max_memory_allocated(1)
"""


def test_the_marker_takes_both_options_and_a_number_keeps_its_meaning(installed, write):
    assert "3 passed" in installed.run("-m", "pytest", write("test_marked.py", MARKED)).stdout
