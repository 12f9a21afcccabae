"""DP_PATCH=1, in each kind of installation."""

import shutil
import subprocess
from pathlib import Path

import pytest

LOADED = "import sys; print(sorted({'dp_patch', 'wrapt', 'torch'} & set(sys.modules)))"
ENABLED = "import sys; print('dp_patch' in sys.modules and sys.modules['dp_patch'].is_enabled())"


def assert_one_message(result, *words):
    assert result.stdout == "False\n"
    [message] = result.stderr.splitlines()
    assert message.startswith("dp_patch is off: ")
    assert [word for word in words if word not in message] == []


def assert_the_variable_works(environment, home):
    assert environment.execute(LOADED).stdout == "[]\n"
    result = environment.execute(f"{ENABLED}; print(sys.modules['dp_patch'].__file__)", DP_PATCH="1")
    enabled, file = result.stdout.splitlines()
    assert (enabled, result.stderr) == ("True", "")
    assert Path(file).is_relative_to(home)


def test_it_works_from_a_wheel_which_ships_its_types(installed):
    assert_the_variable_works(installed, installed.site_packages)
    assert (installed.site_packages / "dp_patch" / "py.typed").exists()


def test_it_works_from_an_editable_install(new_environment, source):
    environment = new_environment()
    environment.install("--editable", source)
    assert_the_variable_works(environment, source)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_it_works_from_a_git_url(new_environment, source, tmp_path):
    repository = shutil.copytree(source, tmp_path / "repository")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Add everything"]):
        subprocess.run([*git, *command], cwd=repository, check=True)
    environment = new_environment()
    environment.install("--no-compile", f"git+{repository.as_uri()}")
    assert_the_variable_works(environment, environment.site_packages)


@pytest.mark.parametrize("value", ["", " ", "0", "false", "FALSE", "F", "No", "n", " off "])
def test_a_false_value_imports_nothing(installed, value):
    result = installed.execute(LOADED, DP_PATCH=value, DP_PATCH_BROADCAST="nonsense")
    assert (result.stdout, result.stderr) == ("[]\n", "")


@pytest.mark.parametrize("value", ["1", "true", "TRUE", "t", "Yes", "y", " oN "])
def test_a_true_value_enables_without_importing_torch(installed, value):
    result = installed.execute(f"{ENABLED}; print('torch' in sys.modules)", DP_PATCH=value)
    assert (result.stdout, result.stderr) == ("True\nFalse\n", "")


def test_a_bad_value_prints_one_message_and_the_program_runs(installed):
    assert_one_message(installed.execute(ENABLED, DP_PATCH="maybe"), "DP_PATCH='maybe'", "true", "false")


def test_a_bad_option_prints_one_message_and_the_program_runs(installed):
    result = installed.execute(ENABLED, DP_PATCH="1", DP_PATCH_BROADCAST="never")
    assert_one_message(result, "DP_PATCH_BROADCAST='never'", "'always'", "'changed'")


def test_a_missing_dependency_prints_one_message_and_the_program_runs(installed, new_environment):
    environment = new_environment(copy_of=installed, borrow_as=None)
    assert_one_message(environment.execute(ENABLED, DP_PATCH="1"), "wrapt", "Reinstall")


def test_a_torch_that_cannot_be_patched_prints_one_message_and_still_imports(installed, new_environment):
    environment = new_environment(copy_of=installed)
    damage = "import wrapt; wrapt.register_post_import_hook(lambda torch: vars(torch).pop('_int_mm', 0), 'torch')"
    (environment.site_packages / "b_damage.pth").write_text(damage)
    script = f"import torch; assert not hasattr(torch.nn.DataParallel.forward, '__wrapped__'); {ENABLED}"
    assert_one_message(environment.execute(script, DP_PATCH="1"), "torch._int_mm", "lacks")


def test_it_works_when_wrapt_is_in_a_folder_that_python_adds_later(installed, new_environment):
    environment = new_environment(copy_of=installed, borrow_as="z_borrowed.pth")
    assert_the_variable_works(environment, environment.site_packages)


def test_reading_the_pth_file_again_does_not_undo_disable(installed):
    again = f"import dp_patch, site; dp_patch.disable(); site.addsitedir({str(installed.site_packages)!r}); {ENABLED}"
    assert installed.execute(again, DP_PATCH="1").stdout == "False\n"


def test_an_unedited_script_is_patched_with_the_options_of_its_variables(installed):
    script = """
        import sys
        from dp_patch.testing import simulated_devices
        import torch

        class Counter(torch.nn.Linear):
            calls = 0

            def forward(self, x):
                self.calls += 1
                return super().forward(x)

        def run():
            net, x = Counter(256, 256).cuda(), torch.zeros(2, 256).cuda()
            model = torch.nn.DataParallel(net)
            with torch.no_grad():
                model(x)
                before = simulation.bytes_moved
                model(x)
            print(net.calls, "sent" if simulation.bytes_moved - before > net.weight.numel() else "skipped")

        with simulated_devices(2) as simulation:
            run()
            sys.modules["dp_patch"].enable(broadcast="always")  # arguments win
            run()
            sys.modules["dp_patch"].disable()
            run()
    """
    result = installed.execute(script, DP_PATCH="1", DP_PATCH_MODE="replicas", DP_PATCH_BROADCAST="Changed")
    assert (result.stdout.splitlines(), result.stderr) == (["2 skipped", "2 sent", "0 sent"], "")
