"""`python -m dp_patch`."""

import os
import py_compile
import zipapp

import pytest

import dp_patch

SURROUNDINGS = """
    import atexit, pickle, sys

    class Point:
        pass

    print(sys.argv, sys.path, sorted(globals()), sep="\\n")
    print(__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__), type(__builtins__))
    print(vars(sys.modules["__main__"]) is globals(), "torch" in sys.modules)
    atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Point())))))
"""


def assert_like_python(installed, *arguments, cwd, flags=()):
    expected = installed.run(*flags, *arguments, status=None, cwd=cwd)
    got = installed.run(*flags, "-m", "dp_patch", *arguments, status=expected.returncode, cwd=cwd)
    assert (got.stdout, got.stderr) == (expected.stdout, expected.stderr)
    return got


@pytest.mark.parametrize(
    "program", ["app/__main__.py", "./link.py", "app", "app.pyz", "app.pyc", "-m app", "-mapp.tool", "-- app/tool.py"]
)
def test_a_program_finds_the_surroundings_that_python_gives_it(installed, write, tmp_path, program):
    write("app/__init__.py", "")
    write("app/tool.py", SURROUNDINGS)
    main = write("app/__main__.py", SURROUNDINGS)
    (tmp_path / "link.py").symlink_to(main)
    zipapp.create_archive(main.parent, tmp_path / "app.pyz")
    py_compile.compile(main, tmp_path / "app.pyc")
    own = ["--help", "-m", "two words", "--", "--simulate", ""]
    result = assert_like_python(installed, *program.split(), *own, cwd=tmp_path)
    assert str(own)[1:] in result.stdout
    assert result.stdout.endswith("True False\n<class '__main__.Point'>\n")


def test_isolated_mode_keeps_the_folder_of_the_script_off_the_path(installed, write, tmp_path):
    script = write("app/tool.py", "import sys; print(sys.path)")
    assert str(script.parent) not in assert_like_python(installed, script, cwd=tmp_path, flags=["-I"]).stdout


@pytest.mark.parametrize(
    "ending", ["raise SystemExit(7)", "raise SystemExit('why')", "1 / 0", "raise KeyboardInterrupt", "def"]
)
def test_a_failure_has_the_exit_status_and_traceback_that_python_gives_it(installed, write, tmp_path, ending):
    result = assert_like_python(installed, write("fails.py", ending), cwd=tmp_path)
    assert result.returncode != 0


def test_a_failing_module_has_the_traceback_that_python_gives_it(installed, write, tmp_path):
    write("fails.py", "1 / 0")
    assert "ZeroDivisionError" in assert_like_python(installed, "-m", "fails", cwd=tmp_path).stderr


@pytest.mark.parametrize("program", ["missing.py", "-m missing"])
def test_a_missing_program_is_reported_as_python_reports_it(installed, tmp_path, program):
    assert "missing" in assert_like_python(installed, *program.split(), cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ("", {}, "name a script"),
        ("--explain -m", {}, "name a script"),
        ("--verbose empty.py", {}, "unrecognized arguments: --verbose"),
        ("--broadcast never empty.py", {}, "always"),
        ("empty.py", {"DP_PATCH_BROADCAST": "never"}, "DP_PATCH_BROADCAST='never' is not valid"),
        ("--simulate empty.py", {}, "invalid int value"),
        ("--simulate 0 empty.py", {}, "must be from 1 to"),
    ],
)
def test_bad_usage_is_refused_with_its_cause(installed, write, tmp_path, arguments, variables, message):
    write("empty.py", "")
    result = installed.run("-m", "dp_patch", *arguments.split(), status=2, cwd=tmp_path, **variables)
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_help_and_version(installed):
    assert installed.run("-m", "dp_patch", "--version").stdout == f"dp_patch {dp_patch.__version__}\n"
    text = installed.run("-m", "dp_patch", "--help").stdout
    assert [word for word in ("-m module", "--broadcast", "--explain", "--simulate N") if word not in text] == []


def test_child_processes_are_enabled_and_arguments_win_over_variables(installed, write):
    script = """
        import multiprocessing, os, subprocess, sys

        def state():
            return sys.modules["dp_patch"].is_enabled(), os.environ["DP_PATCH_BROADCAST"]

        if __name__ == "__main__":
            print(state())
            for method in multiprocessing.get_all_start_methods():
                with multiprocessing.get_context(method).Pool(1) as pool:
                    assert pool.apply(state) == state()
            subprocess.run([sys.executable, "-c", "import train; print(train.state())"], cwd=sys.path[0], check=True)
    """
    arguments = ["-m", "dp_patch", "--broadcast=changed", write("train.py", script)]
    result = installed.run(*arguments, DP_PATCH="0", DP_PATCH_BROADCAST="always")
    assert (result.stdout, result.stderr) == ("(True, 'changed')\n" * 2, "")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_explain_speaks_once_when_there_is_nothing_to_report(installed, write):
    script = write("forks.py", "import os, sys; os.fork() and os.wait(); assert 'torch' not in sys.modules")
    [line] = installed.run("-m", "dp_patch", "--explain", script).stderr.splitlines()
    assert "nothing to report" in line


def test_a_simulated_run_reaches_spawned_children_and_is_explained_even_if_it_fails(installed, write):
    script = """
        import gc, multiprocessing, sys

        def train():
            import dp_patch.testing
            import torch

            class Counter(torch.nn.Linear):
                calls = 0

                def forward(self, x):
                    self.calls += 1
                    return super().forward(x)

            model = torch.nn.DataParallel(Counter(2, 2).cuda())
            for _ in range(4):
                model(torch.zeros(6, 2).cuda())
            print(len(model.device_ids), "devices,", model.module.calls, "calls", flush=True)

        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=train)
            child.start(), child.join()
            train(), train()
            gc.collect()  # the report outlives the models
            sys.exit(5)
    """
    options = ["--simulate", "3", "--explain", "--mode", "replicas", "--broadcast", "changed"]
    result = installed.run("-m", "dp_patch", *options, write("train.py", script), status=5)
    assert result.stdout == "3 devices, 4 calls\n" * 3, result.stderr
    summary, _, row, count = result.stderr.splitlines()
    assert summary.startswith("Counter: 4 calls, 3 cache hits") and not summary.endswith(" 0 bytes skipped")
    assert row.startswith("calls ")
    assert count == "(2 such models)"


@pytest.mark.parametrize(
    "flags, variables, rows",
    [
        ([], {}, [4]),
        ([], {"DP_PATCH_MODE": "replicas"}, [2, 2]),
        (["--mode", "exact"], {"DP_PATCH_MODE": "replicas"}, [4]),
        ([], {"DP_PATCH_MODE": "Exact"}, [4]),
    ],
)
def test_the_mode_comes_from_the_flag_or_else_the_variable(flags, variables, rows, installed, write):
    script = """
        import torch

        seen, net = [], torch.nn.Linear(3, 3).cuda()
        net.register_forward_hook(lambda module, args, output: seen.append(len(output)))
        torch.nn.DataParallel(net)(torch.ones(4, 3).cuda())
        print(seen)
    """
    result = installed.run("-m", "dp_patch", "--simulate", "2", *flags, write("train.py", script), **variables)
    assert result.stdout.strip() == str(rows)
