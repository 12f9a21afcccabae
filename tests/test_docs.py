"""Every Python snippet of the manual runs, and every link in it leads somewhere."""

import re
import warnings
from pathlib import Path

import pytest

import dp_patch
from dp_patch.testing import simulated_devices

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FRAMEWORKS = {"lightning", "pytorch_lightning", "torchmetrics", "transformers"}


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_snippets_run_without_a_guess(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    imported = re.findall(r"^(?:import|from) (\w+)", "".join(snippets(page)), re.MULTILINE)
    for framework in FRAMEWORKS.intersection(imported):
        pytest.importorskip(framework)
    namespace = {"__name__": "__main__"}
    with simulated_devices(2), warnings.catch_warnings(), dp_patch.disabled():
        warnings.simplefilter("error", dp_patch.DataParallelWarning)
        warnings.filterwarnings("ignore", ".*differ from stock")
        for number, snippet in enumerate(snippets(page), 1):
            exec(compile(snippet, f"{page.name}, snippet {number}", "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_existing_files(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
