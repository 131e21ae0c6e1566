"""Recipes and reports."""

import dataclasses
import json

import pytest

from fp8pass import E4M3, E5M2, Cast, Decision, Format, Matmul, Recipe, Report, fp8_backend
from fp8pass.recipes import RECIPES, ROW, ROWWISE, TENSOR, get_recipe


def test_recipes_are_frozen_hashable_values_with_case_insensitive_names():
    rebuilt = Recipe(Matmul(Cast(E4M3), Cast(E4M3), True), Matmul(ROW, TENSOR, True))
    assert {rebuilt} == {get_recipe("RowWise"), get_recipe("rowwise_with_gw_hp")} and rebuilt.name == "rowwise"
    assert dataclasses.replace(rebuilt, grad_input=Matmul(ROW, TENSOR)).name == "custom"
    with pytest.raises(dataclasses.FrozenInstanceError):
        rebuilt.grad_weight = None
    assert all(Recipe.from_dict(json.loads(json.dumps(recipe.to_dict()))) == recipe for recipe in RECIPES.values())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Format(9, 4), "unsupported format e9m4"),
        (lambda: Matmul(ROW, Cast(Format(3, 4))), "no kernel takes e3m4; pass simulated=True"),
        (lambda: Cast(E4M3, (1, 0)), r"unsupported block \(1, 0\)"),
        (lambda: Cast(E4M3, scaling="static"), "is one FP8 scale"),
        (lambda: Cast(E4M3, levels="asymmetric"), "unsupported levels 'asymmetric' for e4m3"),
        (lambda: get_recipe("float8", outlier_threshold=6), "needs INT8 on both sides"),
        (lambda: get_recipe("llm_int8", outlier_threshold=0), "must be a positive number"),
        (lambda: get_recipe("int8_wo", input_format=E5M2), "does not quantize its input"),
        (lambda: get_recipe("float8_static", calibration_calls=0), "above zero"),
        (lambda: fp8_backend(recipe="int4_wo"), "pass it to quantize_"),
        (lambda: Cast("e4m3"), "Cast.format must be a Format"),
        (lambda: fp8_backend(recipe=Recipe(Matmul(ROW, Cast(E5M2)))), "an E5M2 rhs needs an E4M3 lhs"),
        (lambda: Recipe(Matmul(ROW, ROW), Matmul(ROW, ROW)), "must not change along the summed axis"),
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
