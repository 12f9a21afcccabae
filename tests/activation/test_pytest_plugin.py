"""The marker and the fixtures, in a suite of a user's."""

SUITE = """
    import unittest

    import pytest
    import torch

    import dp_patch

    GPUS = torch.cuda.device_count()

    class Counter(torch.nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    @pytest.fixture
    def model():
        return torch.nn.DataParallel(Counter(8, 8).cuda())

    def count(model):
        for _ in range(2):
            model(torch.zeros(8, 8).cuda())
        return len(model.device_ids), model.module.calls

    @pytest.fixture(scope="module", autouse=True)
    def wider_fixtures_stay_outside():
        assert (dp_patch.is_enabled(), torch.cuda.device_count()) == (False, GPUS)

    @pytest.mark.dp_patch(devices=3)
    def test_the_marker_covers_other_fixtures(model):
        assert count(model) == (3, 2)

    @pytest.mark.dp_patch
    def test_the_bare_marker_simulates_nothing():
        assert (dp_patch.is_enabled(), torch.cuda.device_count()) == (True, GPUS)

    def test_devices_alone_are_stock(dp_patch_devices, model):
        assert count(model) == (2, 0) and dp_patch_devices.bytes_moved > 0

    def test_both_fixtures(dp_patch_enabled, dp_patch_devices, model):
        assert count(model) == (2, 2)

    @pytest.mark.parametrize("dp_patch_devices", [4], indirect=True)
    def test_a_parameter_sets_the_number(dp_patch_devices, model):
        assert count(model) == (4, 0)

    @pytest.mark.dp_patch(devices=3, mode="replicas", broadcast="always")
    class TestMarkersCombine:
        @pytest.mark.dp_patch(broadcast="changed")
        def test_the_closest_wins(self, model):
            assert count(model) == (3, 2) and dp_patch.explain(model).bytes_skipped > 0

    @pytest.mark.dp_patch(devices=2)
    class Case(unittest.TestCase):
        def test_unittest(self):
            assert count(torch.nn.DataParallel(Counter(8, 8).cuda())) == (2, 2)

    @pytest.mark.dp_patch(devices=3, brodcast="changed")
    def test_unknown_option():
        pass

    @pytest.mark.dp_patch(2)
    def test_positional_argument():
        pass

    @pytest.mark.dp_patch(devices=0)
    def test_no_devices():
        pass

    def test_everything_is_restored():
        assert (dp_patch.is_enabled(), torch.cuda.device_count()) == (False, GPUS)
"""


def run_pytest(installed, suite, *arguments, **options):
    # The environment borrows other plugins, which are slow to load and import what they like.
    others = [f"-pno:{name}" for name in ("anyio", "hypothesispytest", "xdist", "xdist.looponfail")]
    return installed.run("-m", "pytest", "--strict-markers", *others, *arguments, cwd=suite.parent, **options).stdout


def test_the_marker_and_fixtures_patch_simulate_restore_and_refuse_bad_arguments(installed, write):
    output = run_pytest(installed, write("test_suite.py", SUITE), status=1)
    assert "8 passed, 3 errors" in output, output
    for message in ("has no option 'brodcast'", "takes keywords only", "must be from 1 to"):
        assert any(line.startswith("E ") and message in line for line in output.splitlines())


def test_a_suite_that_does_not_use_the_plugin_imports_neither_torch_nor_wrapt(installed, write):
    suite = """
        import sys

        def test_imports(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("dp_patch")
            assert not {"torch", "wrapt"} & set(sys.modules)
    """
    assert "1 passed" in run_pytest(installed, write("test_suite.py", suite))


def test_a_suite_runs_under_the_variable_without_a_warning(installed, write):
    suite = """
        import dp_patch

        def test_fixture(dp_patch_enabled):
            assert dp_patch.is_enabled()

        def test_afterwards():
            assert dp_patch.is_enabled()
    """
    assert "2 passed in" in run_pytest(installed, write("test_suite.py", suite), "-W", "error", DP_PATCH="1")
