"""Runs each page's Python snippets in order. `model`, `x` and `batches` stand for the reader's own."""

import re
from pathlib import Path

import pytest
import torch

import fp8pass
from tests.harness import Net

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
SNIPPET = re.compile(r"(?<!<!-- not run -->\n)(?<!<!-- not run -->\n\n)^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if SNIPPET.search(text)])
def test_the_snippets_run_without_warnings(graphs, page, tmp_path, monkeypatch, recwarn):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "snippet", "model": Net(), "x": torch.randn(8, 32), "batches": torch.randn(2, 8, 32)}
    for snippet in SNIPPET.findall(PAGES[page]):
        exec(compile(snippet, page, "exec"), scope)
    ours = [str(warning.message) for warning in recwarn if warning.category is fp8pass.Fp8Warning]
    assert [message for message in ours if "emulated" not in message] == []


def anchors(text):
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target.read_text(encoding="utf-8")), (path, anchor)


def test_every_public_name_and_recipe_is_documented():
    assert [name for name in fp8pass.__all__ if f"`{name}" not in PAGES["docs/api.md"]] == []
    assert [name for name in fp8pass.recipes.RECIPES if f"`{name}`" not in PAGES["docs/recipes.md"]] == []
