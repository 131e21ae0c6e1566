"""A report's table, page and JSON."""

import graphlib
import io
from html.parser import HTMLParser
from pathlib import Path

import pytest
from rich.console import Console

import fp8pass
from fp8pass import Decision, Report
from fp8pass.recipes import ROWWISE
from fp8pass.report import Finding, Totals
from tests.test_imports import imported

HOSTILE = '<img src=x onerror="alert(1)">[red]'


def explained(blocks=8, kinds=("q", "up")):
    decisions, findings = [Decision("head", False, "an output head", None, "64 x 32 x 99")], {}
    for block in range(blocks):
        for kind in kinds:
            name, kept = f"blocks.{block}.{kind}", (block, kind) == (3, "q")
            decisions.append(Decision(name, not kept, "excluded" * kept, ROWWISE, "64 x 32 x 32", True, 0, 1.5))
            bad = (block, kind) == (5, "up")
            findings[name] = Finding(
                12 if bad else 30, 28, None, {"input": 0.001}, {"input": 0}, 0.85 if bad else 0.01, None, ["X in norm"]
            )
    totals = Totals(0.031, 0.04, "H100", 0.015, 0.01, 4_000_000, 3_000_000)
    return Report(decisions, ["a note"], 10**6, 10**6, findings=findings, totals=totals)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.cells, self.text = [], {}, ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        if "title" in (attributes := dict(attrs)):
            self.cells.setdefault(attributes["title"].rpartition(": ")[0], []).append(attributes["class"])

    def handle_data(self, data):
        self.text += data


def test_a_deeply_nested_plan_is_refused():
    with pytest.raises(ValueError, match="cannot read"):
        fp8pass.Report.from_json("[" * 200_000)


def test_repeated_blocks_fold_unless_their_verdicts_differ():
    lines = {line.split()[0]: line.split()[1:] for line in str(explained()).splitlines() if line}
    assert [name for name in lines if "blocks" in name] == ["blocks.{0-2,4-7}.q", "blocks.{0-7}.up", "blocks.3.q"]
    assert lines["blocks.{0-7}.up"][6:9] == ["92%", "12", "28"]  # the sum of the shares, and the worst ratios
    alternate = Report(Decision(f"b.{i}.e.{j}", i % 2 == 0, recipe=ROWWISE) for i in range(12) for j in range(2))
    assert "b.{0,2,...,10}.e.{0-1}" in str(alternate) and "b.{1,3,...,11}.e.{0-1}" in str(alternate)


def test_the_summary_has_the_totals_and_the_worst_layer():
    text = str(explained())
    assert "15 of 17 linear layers in FP8" in text and "3.1% (4.0% with when='always')" in text
    assert "H100: 1.50x" in text and "4.0 MB before, 3.0 MB after" in text
    assert "Most sensitive: blocks.5.up (85% of the error, 12 dB)" in text


def test_small_sizes_are_not_rounded_to_zero():
    assert "2.5 MB before, 41.0 kB after" in str(Report([], bytes_before=2_500_000, bytes_after=41_000))


def test_a_narrow_terminal_keeps_each_row_on_one_line():
    screen = io.StringIO()
    Console(file=screen, width=70).print(explained())
    (row,) = (line for line in screen.getvalue().splitlines() if line.startswith("blocks.3.q"))
    assert row.split()[-2:] == ["1.50x", "1,2"] and "[2] excluded" in screen.getvalue()


def test_the_heat_map_has_a_cell_for_each_layer_and_marks_the_worst():
    page = Page(explained(72, "abcdefg").to_html())
    assert len(page.cells) == 72 * 7 + 1
    cells = Page(explained().to_html()).cells
    assert cells["blocks.5.up"][:2] == ["s7", "s7"] and cells["blocks.4.up"][:2] == ["s3", "s3"]
    assert all("off" in classes for classes in cells["blocks.3.q"])


def test_the_page_is_self_contained_and_names_stay_text():
    decisions = [Decision(f"{HOSTILE}.{index}.{HOSTILE}", False, HOSTILE) for index in range(2)]
    findings = {decision.name: Finding(20, fusions=[HOSTILE]) for decision in decisions}
    report = Report(decisions, [HOSTILE], findings=findings, totals=Totals(0.1, 0.1, HOSTILE, 1, 1))
    for text in (report.to_html(), report._repr_html_()):
        page = Page(text)
        assert not {"img", "script", "link", "iframe"} & set(page.tags) and "url(" not in text and "http" not in text
        assert f"{HOSTILE}.1.{HOSTILE}" in page.text
    assert HOSTILE in str(report)


def test_a_notebook_gets_a_fragment_whose_style_stays_inside_it():
    fragment = explained()._repr_html_()
    rules = fragment.partition("</style>")[0].removeprefix("<style>").split("}")[:-1]
    assert "html" not in Page(fragment).tags and rules and all(rule.startswith(".fp8pass") for rule in rules)


def test_findings_survive_json_and_an_empty_report_renders():
    report = explained()
    again = Report.from_json(report.to_json())
    assert (again.findings, again.totals, again.to_html()) == (report.findings, report.totals, report.to_html())
    assert "0 of 0 linear layers" in str(Report()) and "0 of 0 linear layers" in Report().to_html()


def test_a_layer_that_is_in_fp8_for_only_some_token_counts_is_called_that():
    recipe = ROWWISE
    large = Decision("a", True, recipe=recipe, shape="any x 64 x 64", min_tokens=4096)
    small = Decision(
        "a", False, "FP8 is predicted to win only from 4096 tokens", recipe, "any x 64 x 64", min_tokens=4096
    )
    assert "only from 4096 tokens" in str(Report([large])) and Report([large]).partly_converted == {}
    both = Report([large, small, Decision("b", True, recipe=recipe, min_tokens=0)])
    assert both.partly_converted == {"a": 4096}
    assert "2 of 2 linear layers in FP8, 1 of them for only some token counts" in str(both)


def test_the_reports_modules_import_each_other_in_no_circle_even_for_types():
    files = [path for path in Path(fp8pass.report.__file__).parent.glob("*.py") if path.stem != "__init__"]
    needs = {f.stem: {name.split(".")[2] for name in imported(f) if name.startswith("fp8pass.report.")} for f in files}
    order = list(graphlib.TopologicalSorter(needs).static_order())
    assert order[-1] == "reports" and set(order) == set(needs)
