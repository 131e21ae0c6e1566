"""Recipes and reports."""

import dataclasses
import json

import pytest

from fp8pass import E4M3, E5M2, Cast, Decision, Format, Matmul, Recipe, Report
from fp8pass.recipes import RECIPES, ROW, ROWWISE, TENSOR, get_recipe


def test_recipes_are_frozen_hashable_values_with_case_insensitive_names():
    rebuilt = Recipe(Matmul(Cast(E4M3), Cast(E4M3), True), Matmul(ROW, TENSOR, True))
    assert {rebuilt} == {get_recipe("RowWise"), get_recipe("rowwise_with_gw_hp")} and rebuilt.name == "rowwise"
    assert dataclasses.replace(rebuilt, grad_input=None).name == "custom"
    with pytest.raises(dataclasses.FrozenInstanceError):
        rebuilt.grad_weight = None
    assert all(Recipe.from_dict(json.loads(json.dumps(recipe.to_dict()))) == recipe for recipe in RECIPES.values())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Format(3, 4), "unsupported format e3m4"),
        (lambda: Cast(E4M3, (1, 128)), r"unsupported block \(1, 128\)"),
        (lambda: Cast("e4m3"), "Cast.format must be a Format"),
        (lambda: Matmul(ROW, Cast(E5M2)), "make rhs E4M3"),
        (lambda: Recipe(Matmul(ROW, ROW), Matmul(ROW, ROW)), "grad_input sums over the weight's rows"),
        (lambda: Recipe(None), "Recipe.forward must be a Matmul"),
    ],
)
def test_a_recipe_that_cannot_run_is_refused_when_built(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


REPORT = Report(
    [
        Decision("blocks.10.a", False, "too few tokens", ROWWISE, "2 x 32 x 32", True, 64, 0.5),
        Decision("blocks.10.a", True, "", ROWWISE, "99 x 32 x 32", True, 64, 1.25),
        Decision("blocks.2.[bold]<b>", False, "excluded"),
    ],
    ["a note"],
)


def test_a_layer_counts_as_converted_if_any_graph_converted_it():
    assert (REPORT.converted, REPORT.skipped) == (["blocks.10.a"], {"blocks.2.[bold]<b>": "excluded"})


def test_the_table_is_in_natural_order_and_names_stay_text():
    text = str(REPORT)
    assert text.index("blocks.2.[bold]<b>") < text.index("blocks.10.a")
    assert all(part in text for part in ("too few tokens", "1.25x", "rowwise", "1 of 2 linear layers in FP8", "a note"))
    assert "[bold]&lt;b&gt;" in REPORT.to_html() and "<b>" not in REPORT.to_html()


def test_json_round_trips_and_a_newer_version_is_refused():
    assert Report.from_json(REPORT.to_json()).decisions == REPORT.decisions
    with pytest.raises(ValueError, match="its version is 99"):
        Report.from_json(json.dumps({**json.loads(REPORT.to_json()), "version": 99}))
