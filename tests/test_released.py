"""The converted models, plans and reports that release e95edcd stored open whole."""

import json
import pickle
from pathlib import Path

import pytest
import torch

import fp8pass
from fp8pass._torch import inductor
from fp8pass.cost.cards import named_gpu
from fp8pass.ops import support
from fp8pass.ops.library import source_hash
from fp8pass.recipes import get_recipe
from tests.harness import assert_close
from tests.released import models

FOLDER = Path(models.__file__).parent
RECIPES = {"first": "rowwise_fp8_wgrad", "subclass": "tensorwise", "blocks": "blockwise", "rest": "rowwise"}


def stored(name):
    return torch.load(FOLDER / name, weights_only=False)


def assert_gives_the_stored_results(model):
    expected = stored("expected.pt")
    found = models.results(model, expected.pop("x"))
    assert_close({name.removeprefix("_orig_mod."): value for name, value in found.items()}, expected, 1e-4)


def test_a_converted_models_pickle_trains_as_it_did():
    model = stored("converted.pickle")
    converted = {name: layer for name, layer in model.named_children() if hasattr(layer, "recipe")}
    assert {name: layer.recipe for name, layer in converted.items()} == {n: get_recipe(r) for n, r in RECIPES.items()}
    assert isinstance(model.subclass, models.Subclass)
    assert all(source_hash() in layer.encoded_recipe for layer in converted.values())
    assert_gives_the_stored_results(model)


def test_a_backends_plan_gives_its_recipes_to_a_plain_model(graphs):
    model = models.Chain()
    model.load_state_dict(stored("converted.pickle").state_dict())
    backend = fp8pass.fp8_backend(plan=(FOLDER / "backend_plan.json").read_text())
    assert_gives_the_stored_results(torch.compile(model, backend=backend))
    assert backend.report().converted == list(RECIPES) and list(backend.report().skipped) == ["plain"]


@pytest.mark.parametrize(("tokens", "converted"), [(4140, []), (4141, ["up"])])
def test_a_plan_keeps_its_thresholds(monkeypatch, tokens, converted):
    monkeypatch.setattr(support, "describe", lambda device: named_gpu("L40S"))
    monkeypatch.setattr(inductor, "compile_graph", lambda gm, inputs, settings: lambda *inputs: (None,))
    backend = fp8pass.fp8_backend(plan=(FOLDER / "explain_plan.json").read_text())
    torch.compile(models.wide(), backend=backend)(torch.empty(tokens, 4096, device="meta", dtype=torch.bfloat16))
    assert backend.report().converted == converted and backend.report().total == 2


def holds(new, old):
    """Whether JSON has all that an older one had. It may have gained keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def test_a_report_loses_nothing_from_json_or_from_a_pickle():
    text = (FOLDER / "explain_plan.json").read_text()
    for report in (fp8pass.Report.from_json(text), stored("report.pickle")):
        assert holds(json.loads(report.to_json()), json.loads(text))
        assert "1 of 2 linear layers in FP8" in str(report) and "1.36x" in report.to_html()


def test_the_label_of_a_weight_that_is_marked_for_the_gather_unpickles():
    label = pickle.loads(b"cfp8pass.distributed.shard\nWhole\n(Vup\nI64\nI32\nctorch\nbfloat16\ntR.")
    assert (label.name, label.outputs, label.inputs, label.dtype) == ("up", 64, 32, torch.bfloat16)
