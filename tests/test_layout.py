"""The package keeps its shape: imports point one way, and private names of torch and CPython stay in their files."""

import ast
import re
import textwrap
from pathlib import Path

import pytest

import dp_patch

PACKAGE = Path(dp_patch.__file__).parent
# From the top. Those in one set know nothing of each other.
LAYERS = [
    {"__main__"},
    {"__init__"},
    {"_activation"},
    {"_integrations"},
    {"_api"},
    {"_verify"},
    {"_wrapper"},
    {"_choice"},
    {"_exact", "_replicas"},
    {"_sharded", "_record"},
    {"_transport"},
    {"_common"},
    {"_torch", "_patching", "testing"},
    {"_python"},
]
HEIGHTS = {part: -place for place, parts in enumerate(LAYERS) for part in parts}
FILES = sorted(PACKAGE.rglob("*.py"))


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def parts_imported_by(source):
    """Imports of the public package itself, and those for type checkers alone, do not count."""
    tree = ast.parse(re.sub(r"if TYPE_CHECKING:\n(    .*\n)+", "", source))
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("dp_patch"):
            yield from (f"{node.module}.{alias.name}".split(".")[1] for alias in node.names)


def wrong_imports(part, source):
    return [other for other in parts_imported_by(source) if other != part and HEIGHTS[other] >= HEIGHTS[part]]


def test_imports_point_one_way():
    assert {str(path): wrong for path in FILES if (wrong := wrong_imports(part_of(path), path.read_text()))} == {}


@pytest.mark.parametrize("line", ["from dp_patch._replicas import pool", "from dp_patch import _api"])
def test_an_import_that_points_sideways_or_up_is_found(line):
    assert wrong_imports("_exact", line)


def test_few_modules_lie_loose():
    assert len(list(PACKAGE.glob("*.py"))) <= 8


def test_the_simulator_imports_nothing_of_the_rest():
    assert {other for path in FILES if part_of(path) == "testing" for other in parts_imported_by(path.read_text())} <= {
        "testing"
    }


def test_private_names_of_torch_and_cpython_stay_in_their_files():
    private = re.compile(r"\btorch\._(?!_)|\bsys\._|getrefcount|\bctypes\b|\bgc\.")
    others = [path for path in FILES if part_of(path) not in ("_torch", "_python", "testing")]
    assert [str(path) for path in others if private.search(path.read_text())] == []


def test_locks_that_calls_share_are_fork_safe():
    makers = {str(path.relative_to(PACKAGE)) for path in FILES if re.search(r"threading\.R?Lock\b", path.read_text())}
    for_one_graph = {"_sharded/gradients.py", "_transport/reduction.py"}
    assert {path for path in makers if not path.startswith("testing")} == {"_python.py", *for_one_graph}


@pytest.mark.parametrize("way", ["_replicas", "_exact"])
def test_the_manual_shows_each_way_s_function_as_it_is(way):
    body = textwrap.dedent((PACKAGE / way / "call.py").read_text().rpartition('"""\n')[2])
    assert f"```text\n{body}```" in (Path(__file__).parents[1] / "docs/architecture.md").read_text()
