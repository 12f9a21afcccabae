"""Fresh environments outside the checkout. They borrow torch and the tools from this one, so they need no network."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
BORROWED = ("torch", "wrapt", "pytest", "pip", "build", "hatchling", "editables")


class Environment:
    """A virtual environment. Python reads .pth files in name order, so `borrow_as` says when wrapt can be found."""

    def __init__(self, root, borrow_as="a_borrowed.pth"):
        venv.create(root, symlinks=os.name != "nt")
        self.root = root
        self.site_packages = Path(sysconfig.get_path("purelib", vars={"base": str(root)}))
        self.executable = root / ("Scripts" if os.name == "nt" else "bin") / "python"
        if borrow_as:
            folders = dict.fromkeys(str(Path(importlib.util.find_spec(name).origin).parents[1]) for name in BORROWED)
            (self.site_packages / borrow_as).write_text("\n".join(folders))

    def run(self, *arguments, status=0, cwd=None, **variables):
        """Runs Python, and checks its exit status unless that is None."""
        inherited = {name: value for name, value in os.environ.items() if not ("DP_PATCH" in name or "PYTEST" in name)}
        path = [entry for entry in os.getenv("PYTHONPATH", "").split(os.pathsep) if Path(entry).resolve() != CHECKOUT]
        result = subprocess.run(
            [self.executable, *map(str, arguments)],
            env={**inherited, "PYTHONPATH": os.pathsep.join(filter(None, path)), **variables},
            cwd=cwd or self.root,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert status in (None, result.returncode), f"exit status {result.returncode}\n{result.stdout}\n{result.stderr}"
        return result

    def execute(self, code, **options):
        return self.run("-c", textwrap.dedent(code), **options)

    def install(self, *target):
        self.run(
            "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", *target
        )


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A copy of what goes into a distribution."""
    for name in BORROWED:
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"building and installing needs {name}, from the `test` extra")
    copy = tmp_path_factory.mktemp("source")
    shutil.copytree(CHECKOUT / "dp_patch", copy / "dp_patch", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "dp_patch.pth", ".gitignore"):
        shutil.copy(CHECKOUT / name, copy)
    return copy


@pytest.fixture(scope="session")
def installed(source, tmp_path_factory):
    """An environment with the wheel installed. The wheel is built from the sdist, as a release's is."""
    wheels = tmp_path_factory.mktemp("wheels")
    build = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", "--outdir", wheels, source]
    subprocess.run(build, check=True, cwd=wheels)
    environment = Environment(tmp_path_factory.mktemp("installed"))
    environment.install(*wheels.glob("*.whl"))
    return environment


@pytest.fixture
def new_environment(source, tmp_path):
    """Makes an environment of the test's own, which starts with the dp_patch of `copy_of` if that is given."""

    def make(copy_of=None, **options):
        environment = Environment(tmp_path / "environment", **options)
        if copy_of:
            shutil.copytree(copy_of.site_packages / "dp_patch", environment.site_packages / "dp_patch")
            shutil.copy(copy_of.site_packages / "dp_patch.pth", environment.site_packages)
        return environment

    return make


@pytest.fixture
def write(tmp_path):
    """Writes a file under `tmp_path`, and gives its path."""

    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    return write


def pytest_itemcollected(item):
    if "source" in item.fixturenames:  # it installs the package, and starts interpreters
        item.add_marker(pytest.mark.slow)
