"""What releases e95edcd and 72ec0c0 stored opens whole."""

from pathlib import Path

import diffusers
import pytest
import torch
import transformers

import fp8pass
import fp8pass.huggingface
from fp8pass.frozen.calibration import still_calibrating
from tests.frozen.released import models, with_experts
from tests.harness import error

FOLDER = Path(models.__file__).parent
LATER = FOLDER / "72ec0c0"


def assert_gives_the_stored_outputs(model):
    expected = torch.load(FOLDER / "expected.pt")
    found = models.outputs(model, expected.pop("x"))
    assert {name: e for name, want in expected.items() if not (e := error(found[name], want)) < 1e-5} == {}


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_state_dict_loads_strictly(device):
    model = models.build().to(device)
    fp8pass.quantize_(model, models.RECIPES, filter="", exclude=models.SPARED)
    model.load_state_dict(torch.load(FOLDER / "state_dict.pt"), assign=device == "meta")
    assert not still_calibrating(model)
    assert_gives_the_stored_outputs(model)


def test_a_pickle_runs_goes_on_calibrating_and_thaws():
    model = torch.load(FOLDER / "model.pickle", weights_only=False)
    assert still_calibrating(model) == ["calibrating"] and model["calibrating"].calls_left == 22
    assert_gives_the_stored_outputs(model)
    fresh = models.build()
    fp8pass.quantize_(fresh, models.RECIPES, filter="", exclude=models.SPARED)
    fresh.load_state_dict(model.state_dict())
    assert_gives_the_stored_outputs(fresh)
    plain, thawed = (dict(m.named_parameters()) for m in (models.build(), fp8pass.dequantize_(model)))
    assert {key: (p.shape, p.requires_grad) for key, p in thawed.items()} == {
        key: (p.shape, p.requires_grad) for key, p in plain.items()
    }
    assert not model["encoder"]._forward_pre_hooks


@pytest.mark.parametrize("kind", ["state dict", "pickle"])
def test_the_later_releases_state_dict_and_pickle_open(kind):
    if kind == "pickle":
        model = torch.load(LATER / "model.pickle", weights_only=False)
    else:
        fp8pass.quantize_(model := with_experts.build(), models.RECIPES, filter="", exclude=models.SPARED)
        model.load_state_dict(torch.load(LATER / "state_dict.pt"))
    expected = torch.load(LATER / "expected.pt")
    found = with_experts.outputs(model, expected["x"])
    assert model["gated"].experts_call and not still_calibrating(model) and len(found) == 19
    assert {name: e for name, got in found.items() if not (e := error(got, expected[name])) < 1e-5} == {}


@pytest.mark.parametrize("reader", ["from_pretrained", "load_"])
@pytest.mark.parametrize("library", ["transformers", "diffusers"])
@torch.no_grad()
def test_the_later_releases_save_pretrained_folders_open(library, reader):
    folder = LATER / library
    kind = transformers.MixtralForCausalLM if library == "transformers" else diffusers.DiTTransformer2DModel
    if reader == "from_pretrained":
        model = kind.from_pretrained(folder)
    else:
        own = library == "transformers"
        model = kind(kind.config_class.from_pretrained(folder)) if own else kind.from_config(kind.load_config(folder))
        fp8pass.load_(model.eval(), folder)
    got = model(with_experts.TOKENS).logits if library == "transformers" else with_experts.denoise(model)
    assert error(got, torch.load(LATER / "expected.pt")[library]) < 1e-5
    assert library == "diffusers" or model.generation_config.eos_token_id == [5, 6]
