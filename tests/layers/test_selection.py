import re

import pytest
from torch import nn

from fp8pass.layers.selection import Selection
from fp8pass.layers.structure import Structure
from tests.harness import Net, block_layers
from tests.test_backend import Mixture


def selected(model, filter, exclude=None, recipe="rowwise", protect=True):
    selection = Selection(filter, exclude, recipe, protect)
    choices = {name: selection.choose(layer) for name, layer in Structure(model).layers.items()}
    assert all(choice.recipe or choice.reason for choice in choices.values())
    return {name: choice.recipe.name for name, choice in choices.items() if choice.recipe}


@pytest.mark.parametrize(
    ("filter", "exclude", "expected"),
    [
        (None, None, block_layers(0, 1)),
        ("", None, [*block_layers(0, 1), "head"]),
        ([r"0\.a", re.compile("HEAD", re.IGNORECASE)], None, ["blocks.0.a", "head"]),
        (lambda name, module: module.out_features == 64, None, ["blocks.0.a", "blocks.1.a"]),
        ("blocks", [r"\.1\.", "b$"], ["blocks.0.a"]),
        ([], None, []),
    ],
)
def test_filters_and_excludes(filter, exclude, expected):
    assert list(selected(Net(), filter, exclude)) == expected


def test_the_first_matching_key_of_a_recipe_dict_wins():
    found = selected(Net(), None, recipe={r"0\.a": "tensorwise", "a$": "rowwise"})
    assert found == {"blocks.0.a": "tensorwise", "blocks.1.a": "rowwise"}


def test_wrappers_leave_no_trace_in_names():
    assert list(selected(nn.DataParallel(Net(1)), "")) == [*block_layers(0), "head"]


def test_a_router_is_told_by_its_experts_and_protected():
    assert "gate" not in selected(Mixture(), "") and "gate" in selected(Mixture(), "", protect=False)
    assert "gate" in selected(nn.ModuleDict({"gate": nn.Linear(32, 8), "up": nn.Linear(32, 8)}), "")


def test_a_stack_that_ends_at_another_width_has_a_head():
    assert list(selected(nn.Sequential(nn.Linear(64, 128), nn.Linear(128, 64)), None)) == ["0", "1"]
    assert list(selected(nn.Sequential(nn.Linear(64, 128), nn.Linear(128, 10)), None)) == ["0"]
